"""Partner groups and repeated augmentation: neighbouring rows that share their reads and decodes."""

import collections
import dataclasses

import numpy as np
import pytest

import jaxinput
from jaxinput import ConfigError, DataError, Loader, recipes
from jaxinput import transforms as t
from tests.promises import assert_same, check_promises


class Numbers:
    def __init__(self, size=96, bad=None):
        self.size, self.bad, self.reads = size, bad, collections.Counter()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads[index] += 1
        if index == self.bad:
            raise DataError("It is damaged.")
        return {"seen": np.array([index])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gather(t.Combine):
    name: str = "gather"
    count: int = 3

    @property
    def num_extra(self):
        return self.count

    def combine(self, example, rng, extra):
        return {"seen": np.concatenate([example["seen"], *(extra(k)["seen"] for k in range(self.count))])}


def stream(steps, size, count, source=None, **options):
    loader = Loader(source or Numbers(), steps, global_batch_size=size, **options)
    return np.concatenate([loader.batch_at(step, local=True)["seen"] for step in range(count)])


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"locality": 2}, {"mode": "eval"}], ids=str)
def test_each_row_keeps_its_record_and_sees_the_rest_of_its_group(options):
    seen = stream([Gather(partner_group=4)], 8, 12, **options)
    np.testing.assert_array_equal(seen[:, :1], stream([], 8, 12, **options))
    for group in seen.reshape(-1, 4, 4):
        assert all(sorted(row) == sorted(group[:, 0]) for row in group.tolist())
    assert len({tuple(np.argsort(row[1:])) for row in seen}) == 6


def test_groups_follow_the_position_and_not_the_batch_size():
    steps, options = [Gather(partner_group=6)], {"repeated_augmentation": 2}
    seen = stream(steps, 8, 6, **options)
    np.testing.assert_array_equal(stream(steps, 16, 3, **options), seen)
    for group in seen.reshape(-1, 12, 4):
        assert set(group.ravel()) == set(group[:, 0])
        assert all(len(set(row)) == 4 for row in group)


def test_a_partners_own_partners_come_from_its_group():
    seen = stream([Gather(partner_group=4), Gather(name="again", count=1, partner_group=8)], 8, 6)
    groups = [set(group) for group in seen[:, 0].reshape(-1, 4)]
    for number, row in enumerate(seen):
        assert row[4] != row[0]
        assert set(row[4:]) in groups[number // 8 * 2 :][:2]


def test_repeats_stretch_the_order_and_draw_on_their_own():
    def noise(example, rng):
        example["seen"] += 1000 * (1 + int(rng.random() * 10**6))
        return example

    seen = stream([noise], 8, 36, repeated_augmentation=3)
    np.testing.assert_array_equal(seen % 1000, stream([], 8, 12).repeat(3, axis=0))
    assert len(np.unique(seen)) == len(seen)
    assert Loader(Numbers(), [], global_batch_size=8, repeated_augmentation=3, num_epochs=1).num_steps == 12
    np.testing.assert_array_equal(stream([], 8, 12, mode="eval", repeated_augmentation=3).ravel(), range(96))


def test_a_transform_that_changes_an_array_in_place_changes_no_other_row():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Negate(t.Map):
        def map(self, example):
            example["seen"] *= -1
            return example

    assert (stream([Negate()], 8, 2, repeated_augmentation=4) <= 0).all()


@pytest.mark.parametrize(
    ("steps", "options", "reads"),
    [([Gather(partner_group=4)], {}, 48), ([], {"repeated_augmentation": 3}, 16)],
    ids=["partners", "repeats"],
)
@pytest.mark.parametrize("delivery", [{}, {"prefetch_bytes": 1}, {"reads_in_flight": 4}], ids=str)
def test_a_group_reads_each_record_once(steps, options, reads, delivery):
    source = Numbers()
    loader = Loader(source, steps, global_batch_size=24, max_steps=2, num_workers=0, **options, **delivery)
    loader.element_spec  # noqa: B018
    source.reads.clear()
    assert len(list(loader)) == 2
    assert source.reads.total() == len(source.reads) == reads


def test_a_bad_record_costs_only_its_own_row():
    steps = [Gather(partner_group=4)]
    good = stream(steps, 8, 1)
    bad = int(good[2, 0])
    with pytest.raises(DataError, match=f"^record {bad}: It is damaged"):
        stream(steps, 8, 1, Numbers(bad=bad))

    def make(**options):
        return Loader(Numbers(bad=bad), steps, global_batch_size=8, on_error="skip", **options)

    seen = np.asarray(check_promises(make)[0]["seen"])
    kept = (good != bad) & (good[:, :1] != bad)
    assert bad not in seen
    np.testing.assert_array_equal(seen[kept], good[kept])


def test_repairs_count_alike_however_the_rows_are_split(shapes):
    source = [{**shapes[n], "boxes": shapes[n]["boxes"] - 20} for n in range(8)]
    builder = jaxinput.load("yolo", data=source, image_size=64, global_batch_size=8).builder
    builder.learn(0, np.arange(8))
    together = builder.build(0, np.arange(8))[1].repairs.counts
    apart = [builder.build(0, np.array([row]))[1].repairs.counts for row in range(8)]
    assert together and together == sum(apart, collections.Counter())


def test_shared_images_keep_the_promises_with_any_cache(shapes):
    recipe = recipes.EfficientDet(image_size=128).insert(t.Mosaic(partner_group=4), after="resize")

    def make(**options):
        return Loader(shapes, recipe, global_batch_size=16, repeated_augmentation=2, **options)

    first, *_ = check_promises(make, steps=2)
    for cache in ("encoded", "decoded"):
        assert_same(make(cache=cache).batch_at(0, local=True), first)


def test_a_state_tells_the_settings_apart_and_small_groups_are_refused():
    with iter(Loader(Numbers(), [Gather(partner_group=4)], global_batch_size=8, repeated_augmentation=2)) as batches:
        state = batches.get_state()
    other = Loader(Numbers(), [Gather()], global_batch_size=8)
    with iter(other) as batches, pytest.raises(ConfigError, match=r"repeated_augmentation was 2.*partner_group"):
        batches.set_state(state)
    with pytest.raises(ConfigError, match="Give at least 4"):
        t.Mosaic(partner_group=3)
