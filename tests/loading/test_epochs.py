"""What an epoch holds, with every way to end, order, resize and resume it."""

import collections
import dataclasses
import functools
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinput
from jaxinput import ConfigError, recipes, transforms
from tests.loading.numbered import Numbers, column, numbers
from tests.loading.test_plan import plan_of, table
from tests.parity.replay import one_device
from tests.promises import assert_same, fits

assignments = st.lists(st.integers(0, 4), min_size=2, max_size=90).filter(lambda each: len(set(each)) > 1)


@given(assignments, st.integers(1, 6), st.sampled_from([1, 2, 3]), st.booleans())
def test_each_padded_epoch_has_each_record_once(assignment, height, parts, shuffle):
    assignment, parts = np.array(assignment), parts if shuffle else 1
    options = {"parts": parts, "shuffle": shuffle, "num_epochs": 3, "padded_epochs": True}
    plan = plan_of(len(assignment), height * parts, assignment, **options)
    steps = table(plan, range(plan.num_steps))
    for epoch in np.split(steps, 3):
        assert sorted(epoch[epoch >= 0]) == list(range(len(assignment)))
    for step, records in enumerate(steps):
        assert set(assignment[records[records >= 0]]) == {plan.bucket(step)}
        assert plan.examples_before(step) == (steps[:step] >= 0).sum()


@given(assignments, st.integers(1, 9), st.none() | st.integers(1, 200), st.booleans(), st.booleans())
def test_limits_and_drop_remainder_with_buckets(assignment, size, limit, drop, training):
    options = {"num_epochs": 2, "max_examples": limit, "padded_epochs": True} if training else {"training": False}
    plan = plan_of(len(assignment), size, np.array(assignment), drop_remainder=drop, **options)
    steps = table(plan, range(plan.num_steps)).reshape(-1, size)
    sizes = np.bincount(assignment)
    whole = (sizes // size * size if drop else sizes).sum() * (2 if training else 1)
    expected = min(whole, limit or whole) if training else whole
    assert (steps >= 0).sum() == plan.examples_before(plan.num_steps) == (expected // size * size if drop else expected)
    assert (steps >= 0).all() if drop else (steps >= 0).any(axis=1).all()
    for step, row in np.argwhere(steps >= 0) if not training else ():
        assert plan.place_of(steps[step, row]) == (step, row)


@given(
    st.integers(1, 200), st.sampled_from([1, 2]), st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4)), max_size=5)
)
def test_any_changes_of_batch_size_keep_epochs_exact(size, parts, stretches):
    step, position, drawn = 0, 0, []
    for height, count in [*stretches, (5, 10**6)]:
        plan = plan_of(size, height * parts, parts=parts, num_epochs=2, offset=position - step * height * parts)
        end = min(step + count, plan.num_steps)
        drawn += table(plan, range(step, end)).ravel().tolist()
        step, position = end, plan.examples_before(end)
    assert sorted(record for record in drawn if record >= 0) == sorted([*range(size)] * 2)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("size", [8, 32])
def test_resuming_with_another_batch_size_reads_each_record_once(mode, size):
    options = {"mode": mode, "num_epochs": 1}
    with iter(numbers(335, global_batch_size=16, **options)) as iterator:
        batches, state = list(itertools.islice(iterator, 11)), iterator.get_state()
    assert (state["version"], state["step"], state["position"]) == (2, 11, 176)
    with pytest.raises(ConfigError, match="keep_position=True"):
        iter(numbers(335, global_batch_size=size, **options)).set_state(state)
    with iter(numbers(335, global_batch_size=size, keep_position=True, **options)) as iterator:
        iterator.set_state(state)
        batches += [next(iterator)]
        state = json.loads(json.dumps(iterator.get_state()))
    with iter(numbers(335, global_batch_size=size, **options)) as iterator:
        iterator.set_state(state)
        assert iterator.step == 12
        batches += iterator
    whole = list(numbers(335, global_batch_size=16, **options))
    for key in ("index", "noise"):
        assert column(batches, key)[:335] == column(whole, key)[:335]
    assert sorted(index for index in column(batches) if index >= 0) == list(range(335))


def test_without_keeping_the_position_the_warning_says_what_is_lost(caplog):
    state = {**iter(numbers(335, global_batch_size=16)).get_state(), "step": 10, "position": 160}
    iter(numbers(335, global_batch_size=32)).set_state(state, strict=False)
    iter(numbers(335, global_batch_size=8)).set_state(state, strict=False)
    assert "skips 160 examples" in caplog.messages[0] and "repeats 80 examples" in caplog.messages[1]


class Pictures(list):
    def __init__(self):
        self.image_sizes = [(8, 8)] * 30 + [(512, 512)] * 3
        super().__init__({"image": np.zeros((*size, 3), np.uint8), "label": 1} for size in self.image_sizes)


def bucketed(**options):
    options = {"global_batch_size": 8, "sharding": one_device(), **options}
    return jaxinput.Loader(Pictures(), recipes.Classification(image_size=None), **options)


def test_one_epoch_with_buckets_gives_each_record_once(caplog):
    assert sorted(index for index in column(bucketed(num_epochs=1)) if index >= 0) == list(range(33))
    assert not caplog.messages
    bucketed()
    assert "1 of the 2 size buckets have fewer records than the batch of 8" in caplog.text
    with pytest.raises(ConfigError, match="position cannot be kept"):
        iter(bucketed(global_batch_size=4, keep_position=True)).set_state(iter(bucketed()).get_state())


def test_a_version_1_run_with_buckets_and_epochs_goes_on_in_its_own_order(caplog):
    endless = bucketed()
    state = {"version": 1, "step": 1, "fingerprint": iter(endless).get_state()["fingerprint"]}
    with iter(bucketed(num_epochs=2)) as iterator:
        iterator.set_state(state)
        iterator.set_state(iterator.get_state())
        assert column(iterator)[:58] == column(endless.batch_at(step) for step in range(1, 9))[:58]
    assert "in the order in which it began" in caplog.text


def test_drop_remainder():
    assert column(numbers(mode="eval", drop_remainder=True)) == list(range(32))
    assert column(numbers(num_epochs=2, drop_remainder=True)) == column(numbers(max_steps=9))
    with pytest.raises(ConfigError, match="no step of 64 rows"):
        numbers(mode="eval", drop_remainder=True, global_batch_size=64)


def test_training_without_shuffling_keeps_the_order_and_still_draws():
    batches = list(numbers(12, shuffle=False, num_epochs=2))
    assert column(batches) == [*range(12)] * 2
    assert len(np.unique(column(batches, "noise"))) == 48
    mixed = jaxinput.mix([Numbers(4), Numbers(40)], [1, 1])
    drawn = np.array(column(numbers(mixed, shuffle=False, max_steps=2)))
    assert (drawn[drawn < 4].tolist(), drawn[drawn >= 4].tolist()) == ([0, 1, 2, 3] * 2, [*range(4, 12)])
    with pytest.raises(ConfigError, match="source order"):
        numbers(mode="eval", shuffle=True)


def test_locality_holds_within_each_microbatch():
    batches = [
        np.asarray(batch["index"])
        for batch in numbers(64, global_batch_size=16, microbatches=2, locality=4, num_epochs=2)
    ]
    parts = np.reshape(batches, (-1, 4, 2)).swapaxes(0, 1).reshape(4, -1)
    assert [set(collections.Counter(part.tolist()).values()) for part in parts] == [{2}] * 4


def test_each_step_of_a_canvas_schedule_is_that_of_the_recipe_at_its_size(shapes):
    recipe = recipes.RetinaNet(image_size=128, max_level=4)
    schedule = {0: 32, 2: [48, (32, 64), "64x64"]}
    loader = jaxinput.Loader(shapes, recipe, global_batch_size=8, canvas_sizes=schedule, max_steps=10)
    sizes = []
    for step, batch in enumerate(loader):
        sizes.append(batch["images"].shape[1:3])
        assert any(fits(batch, spec) for spec in loader.element_specs)
        fixed = jaxinput.Loader(shapes, dataclasses.replace(recipe, image_size=sizes[-1]), global_batch_size=8)
        assert_same(batch, fixed.batch_at(step, local=True))
    assert sizes[:2] == [(32, 32)] * 2 and set(sizes[2:]) == {(48, 48), (32, 64), (64, 64)}
    assert len(loader.element_specs) == 4
    evaluation = jaxinput.Loader(shapes, recipe, global_batch_size=8, canvas_sizes=schedule, mode="eval")
    assert evaluation.element_spec["images"].shape == (8, 128, 128, 3)


def test_a_plain_list_finds_the_steps_canvas_in_the_example():
    source, options = [{"image": np.ones((4, 4, 3), np.uint8)}], {"global_batch_size": 8, "canvas_sizes": {0: 8, 1: 16}}
    loader = jaxinput.Loader(source, [transforms.Pad()], **options)
    assert [loader.batch_at(step)["images"].shape[1] for step in range(2)] == [8, 16]
    with pytest.raises(ConfigError, match="the same shapes"):
        jaxinput.Loader(source, [transforms.Pad(image_size=8)], **options).batch_at(0)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({0: [48, 64]}, "one size or two"), ({5: 64}, "from step 0"), (64, "a list"), ([0], "not valid")],
)
def test_unclear_canvas_sizes_are_refused(sizes, message):
    with pytest.raises(ConfigError, match=message):
        numbers(canvas_sizes=sizes)


def scaled(example, factor, log_to="/tmp"):
    return example


class Scaled:
    def __init__(self, factor):
        self.twice = 2 * factor

    def __call__(self, example):
        return example


def test_the_fingerprint_has_a_transforms_arguments_and_one_spelling_of_each_setting(shapes, tmp_path):
    def state(recipe):
        return iter(jaxinput.Loader(shapes, recipe, global_batch_size=8)).get_state()

    assert state(recipes.EfficientDet(image_size=(512, 512))) == state(recipes.EfficientDet())
    assert state(recipes.SSD(mean_rgb=3)) == state(recipes.SSD(mean_rgb=(3, 3, 3)))
    assert state(recipes.EfficientDet(image_size="64x32")) == state(recipes.EfficientDet(image_size=(32, 64)))
    assert state([functools.partial(scaled, factor=1, log_to="/a")]) == state([functools.partial(scaled, factor=1)])

    def configured(kind, factor):
        (tmp_path / "own.yaml").write_text(f"transforms: {{train: [own: {{factor: {factor}}}]}}")
        return iter(
            jaxinput.load(tmp_path / "own.yaml", custom_transforms={"own": kind}, data=shapes, global_batch_size=8)
        )

    for kind in scaled, Scaled:
        saved = configured(kind, 1).get_state()
        with pytest.raises(ConfigError, match=r"'factor': 1.*'factor': 2"):
            configured(kind, 2).set_state(saved)
        del saved["fingerprint"]["step own"]["arguments"]
        configured(kind, 2).set_state({"version": 1, "step": 3, "fingerprint": saved["fingerprint"]})


def test_a_version_1_state_is_held_to_the_datas_former_fingerprint(caplog):
    class Renamed(jaxinput.Source):
        fingerprint, fingerprint_v1 = "new", "old"

        def __len__(self):
            return 8

        def read(self, index):
            return {"x": index}

    source = Renamed()
    fingerprint = iter(numbers(source)).get_state()["fingerprint"]
    iter(numbers(source)).set_state({"version": 1, "step": 3, "fingerprint": {**fingerprint, "data": "old"}})
    assert not caplog.messages
    other = {"version": 1, "step": 3, "fingerprint": {**fingerprint, "data": "other"}}
    with pytest.raises(ConfigError, match="data was 'other' and is now 'old'"):
        iter(numbers(source)).set_state(other)
    source.fingerprint_v1 = None
    iter(numbers(source)).set_state(other)
    assert "cannot be checked" in caplog.text


@pytest.mark.parametrize("keep_position", [False, True])
def test_a_finished_run_that_is_given_another_epoch_skips_nothing_or_says_so(keep_position, caplog):
    with iter(numbers(num_epochs=1)) as first, iter(numbers(num_epochs=2, keep_position=keep_position)) as second:
        list(first)
        second.set_state(first.get_state())
        assert len(set(column(second)) - {-1}) == (37 if keep_position else 34)
    assert ("skips the 3 examples" in caplog.text) != keep_position
