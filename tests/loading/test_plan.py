import collections
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinput.loading import seeds
from jaxinput.loading.plan import Plan, make_lists
from jaxinput.ops import shuffling
from jaxinput.user_source import as_source
from tests.loading.numbered import Numbers


def plan_of(size, batch_size, assignment=None, **options):
    lists = make_lists(as_source(Numbers(size)), assignment, weighted=True, repeat_factor_threshold=None)
    return Plan(lists, batch_size=batch_size, **{"shuffle": True, "seed": 0, **options})


def table(plan, steps):
    return np.array([plan.records(step, np.arange(plan.batch_size)) for step in steps])


@pytest.mark.parametrize("size", [1, 2, 3, 17, 335, 65_536, 65_537, 262_145])
def test_each_epoch_is_a_permutation(size):
    epochs = table(plan_of(size, size), range(3))
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 17 or len({epoch.tobytes() for epoch in epochs}) == 3


def test_the_stream_is_pinned():
    """Saved iterators continue this very stream, so these numbers can never change."""
    assert table(plan_of(1000, 4, seed=7), [0, 10**9]).tolist() == [[799, 615, 853, 47], [498, 26, 399, 662]]
    assert table(plan_of(1000, 4, np.arange(1000) % 3, seed=7, parts=2), [0, 1, 10**9]).tolist() == [
        [872, 134, 518, 26],
        [244, 850, 424, 409],
        [896, 866, 485, 650],
    ]
    assert plan_of(1000, 4, seed=7).other(5, 1, "substitute", 1) == 480
    assert seeds.generator(7, 12, "flip").random(2).tolist() == [0.1482133908610903, 0.8157579464763894]


def test_neighbouring_seeds_share_no_epoch():
    assert len({row.tobytes() for seed in range(3) for row in table(plan_of(50, 50, seed=seed), range(3))}) == 9


def test_small_permutations_are_all_equally_likely():
    counts = collections.Counter(map(tuple, table(plan_of(4, 4), range(12_000)).tolist()))
    assert len(counts) == 24
    assert 400 < min(counts.values()) <= max(counts.values()) < 600


@given(st.lists(st.integers(1, 30), min_size=1, max_size=7), st.integers(0, 10**9), st.integers(0, 3))
def test_a_schedule_gives_each_list_its_share_and_counts_its_turns(weights, rounds, part):
    bounds = np.cumsum([0, *weights])
    taken = [shuffling.schedule(int(rounds * bounds[-1] + turn), bounds, part, 4) for turn in range(bounds[-1])]
    for number, weight in enumerate(weights):
        assert [turn for k, turn in taken if k == number] == list(range(rounds * weight, (rounds + 1) * weight))


@given(st.integers(1, 200), st.sampled_from([1, 2, 4, 12]))
def test_with_locality_each_epoch_is_still_a_permutation(size, parts):
    rows = table(plan_of(size, 12, parts=parts), range(size))
    epochs = rows.reshape(size, parts, -1).swapaxes(1, 2).reshape(12, size)
    assert (np.sort(epochs) == np.arange(size)).all()


def test_with_locality_a_host_keeps_to_its_share_of_the_files():
    size, files, hosts = 25_603, 256, 16
    rows = table(plan_of(size, 64, parts=hosts), range(3 * size // 64))
    for own in np.split(rows, hosts, axis=1):
        assert len(np.unique(own)) <= size // hosts + size % hosts
        assert len(np.unique(own * files // size)) <= 1.4 * files / hosts
        assert np.abs(np.diff(own.ravel())).mean() > 100  # Shuffled, not read in runs.


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=40).filter(lambda values: max(values) >= 0), st.integers(1, 9))
def test_buckets_never_mix_and_every_record_is_drawn_equally_often(assignment, batch_size):
    assignment = np.array(assignment)
    kept = np.flatnonzero(assignment >= 0)
    plan = plan_of(len(assignment), batch_size, assignment)
    rows = table(plan, range(len(kept)))
    assert all((assignment[row] == plan.bucket(step)).all() for step, row in enumerate(rows))
    assert collections.Counter(rows.ravel().tolist()) == dict.fromkeys(kept.tolist(), batch_size)

    plan = plan_of(len(assignment), batch_size, assignment, training=False)
    rows = table(plan, range(plan.num_steps))
    assert rows[rows >= 0].tolist() == sorted(kept, key=assignment.__getitem__)
    assert all(set(assignment[row[row >= 0]]) == {plan.bucket(step)} for step, row in enumerate(rows))
    assert [plan.examples_before(step + 1) for step in range(len(rows))] == (rows >= 0).sum(1).cumsum().tolist()


@pytest.mark.parametrize("parts", [1, 1024])
def test_one_host_of_1024_plans_a_billion_records_in_a_few_kilobytes(parts):
    rows = np.arange(700 * 64, 701 * 64)
    plan_of(10, 1).records(0, np.arange(1))  # Loads the kernels.
    tracemalloc.start()
    plan = plan_of(10**9, 65_536, parts=parts)
    records = [plan.records(step, rows) for step in (0, 10**6, 10**11)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000
    assert len(np.unique(records)) == 3 * 64
    assert 0 <= np.min(records) <= np.max(records) < 10**9


def test_spawned_generators_are_reproducible_and_distinct():
    first, second = ([child.random() for child in seeds.generator(1, 2, "a").spawn(3)] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3
