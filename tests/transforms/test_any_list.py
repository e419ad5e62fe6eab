"""Any geometric and combining transforms, in any order and place, are refused or leave every field on its object."""

import collections
import itertools
import os
import random

import jax
import numpy as np
import pytest

from jaxinput import ConfigError, DataError, Loader, recipes
from jaxinput import transforms as t
from jaxinput.example import geometry_of
from jaxinput.ops.augment.operations import Step
from jaxinput.ops.augment.tables import POLICIES
from tests.transforms.scenes import FIELDS, SCENES, assert_on_objects, rows_of

SIDES = {"image_size": (128, 128), "short_side_image_size": 96, "long_side_max_image_size": 128}


def darken_a_corner(example):
    example["image"][0, 0] = 0
    return example


UPRIGHT = [
    t.RandomFlip(),
    t.RandomFlip(vertical=True),
    t.RandomQuarterTurn(),
    t.ScaleJitter(image_size=128, jitter_min=0.7, jitter_max=1.4),
    t.FitLongSide(image_size=100, interpolation="bicubic"),
    t.Squeeze(image_size=(96, 128), interpolation="nearest"),
    t.LimitSize(max_side=120),
    t.ScaleShortSide(short_side=90, max_side=110, jitter_min=0.9, jitter_max=1.1),
    t.SquareCrop(image_size=128, jitter_min=0.8, jitter_max=1.3),
    t.FitInside(image_size=110),
    t.ShortSideCrop(**SIDES, jitter_min=0.9, jitter_max=1.2),
    t.FitShortLong(**SIDES),
    t.RandomCrop(image_size=(80, 90)),
    t.RandomResizedCrop(image_size=96, area_range=(0.5, 1)),
    t.ResizedCenterCrop(image_size=96),
    t.Pad(image_size=128),
    t.Pad(image_size=128, fill=114),
    t.PadWithSizes(image_size=128),
    t.Letterbox(image_size=128),
    t.Letterbox(image_size=(96, 112), fill=None),
    t.RandomAffine(scale_range=(0.8, 1.3), translate=0.2),
    t.RandomAffine(image_size=128, fit=False, scale_range=(0.8, 1.2)),
    t.MultiScale(short_sides=(80, 96), max_side=128),
    t.RandomSizeCrop(short_sides=(100,), side_range=(80, 100)),
    darken_a_corner,
]
TURNING = [
    t.RandomAffine(image_size=128, degrees=180, shear=10, perspective=0.2, translate=0.1),
    t.RandomAffine(degrees=30, interpolation="bicubic", fill=None),
    t.RandomAffine(degrees=30, interpolation="nearest"),
    t.AutoAugment(policy="test"),
]
DROPPING = [t.RandomIoUCrop(image_size=112, min_side=0.6), t.RandomZoomCrop(image_size=80, zoom_range=(1, 1.3))]
COMBINING = [t.Mosaic(scale_range=(0.7, 1)), t.Mosaic(probability=0.5), t.CopyPaste(), t.MixUp(), t.CutMix()]
COMBINING += [t.YoloMosaic(image_size=128), t.BoxMixUp()]
POOL = [*UPRIGHT, *TURNING, *DROPPING, *COMBINING]

KEPT = {"fields": FIELDS, "keep": ["boxes", "classes", "masks"], "max_instances_per_image": 24}
RECIPES = [
    recipes.EfficientDet(image_size=128, jitter_min=0.8, jitter_max=1.3, **KEPT),
    recipes.RetinaNet(image_size=128, resize="fit", **KEPT),
    recipes.MaskRCNN(resize="short_long", **SIDES | {"image_size": (128, 192)}, gt_mask_size=8, **KEPT),
]


@pytest.fixture(autouse=True)
def only_moves(monkeypatch):
    """A policy that leaves the colours alone."""
    names = ["TranslateX", "TranslateY", "ShearX", "ShearY", "Rotate", "in:Flip"]
    levels = {"TranslateX": 1, "TranslateY": 1}
    monkeypatch.setitem(POLICIES, "test", [(Step(name, 2, levels.get(name, 6)),) for name in names])


def test_the_pool_has_every_public_geometric_and_combining_transform():
    public = [getattr(t, name) for name in t.__all__]
    kinds = {each for each in public if isinstance(each, type) and issubclass(each, t.Geometric | t.Combine)}
    assert kinds - set(map(type, POOL)) == {t.Geometric, t.Combine, t.CropVideo, t.FlipVideo, t.ResizeVideo}


def drawn_recipe(seed):
    rng = random.Random(seed)
    recipe, chosen = rng.choice(RECIPES), [POOL[seed % len(POOL)], *rng.choices(POOL, k=rng.randint(0, 2))]
    for transform in chosen:
        names = [each.name for each in recipe.transforms("train")]
        last = names.index("label_anchors") if rng.random() < 0.9 else len(names) - 1
        recipe = recipe.insert(transform, before=rng.choice(names[names.index("clean_boxes") + 1 : last + 1]))
    return recipe, chosen


def assert_leads_back(loader, batch, *, tight):
    boxes, tips = loader.to_original(batch, boxes=batch["boxes"], points=batch["tips"], field="tips")
    for at, record in enumerate(batch["index"]):
        original = SCENES[record]
        for slot in np.flatnonzero(batch["classes"][at] > 0):
            own = original["classes"].tolist().index(batch["classes"][at, slot])
            visible = tips[at, slot, :, 2] > 0
            # The inside of a box may have been mirrored, and the pair with it.
            apart = np.abs(tips[at, slot, :, None, :2] - original["tips"][own, :, :2]).max(axis=-1)
            assert ((apart.diagonal() if tight else apart.min(axis=1))[visible] < 1).all()
            if tight:
                assert ((boxes[at, slot] - original["boxes"][own]) * (1, 1, -1, -1) > -1).all()
                rows, columns = np.nonzero(batch["masks"][at, slot])
                shown = loader.to_original(
                    {"index": batch["index"]}, points=np.stack([rows, columns], -1)[None].repeat(2, 0) + 0.5
                )[at]
                assert len(rows) < 50 or np.abs(np.r_[shown.min(0), shown.max(0)] - boxes[at, slot]).max() < 5


def blur_of(loader, record, step, row):
    """Each resampling moves an edge by up to one of the pixels that it reads, and later ones magnify that."""
    blur = 0
    for warp in geometry_of(loader.builder.run(record, step, row)).warps:
        for part in warp.parts:
            matrix = part.matrix()
            resamples = getattr(part, "method", None) is not None or hasattr(part, "move")
            blur = (blur + resamples) * np.linalg.norm(matrix[:2, :2] / matrix[2, 2], 2)
    return blur


def cuts_covered_objects(steps):
    """What a paste leaves of an object is no rectangle, so a later cut can leave its box too large."""
    later = list(itertools.dropwhile(lambda each: not isinstance(each, t.CopyPaste), steps))[1:]
    return any(
        isinstance(each, t.Geometric | t.Combine) and not isinstance(each, t.Pad | t.RandomFlip) for each in later
    )


def check(seed):
    recipe, chosen = drawn_recipe(seed)
    options = {"global_batch_size": 2, "seed": seed, "sharding": one_device()}
    try:
        loader = Loader(SCENES, recipe, **options)
        batch = loader.batch_at(seed, local=True)
    except (ConfigError, DataError) as error:
        assert any(words in str(error) for words in REFUSALS), error
        return {"refused": 1}
    tight, combined = not any(each in TURNING for each in chosen), any(each in COMBINING for each in chosen)
    whole = not combined and not any(each in DROPPING for each in chosen)
    tight, seen = tight and not cuts_covered_objects(recipe.transforms("train")), 0
    for at, row in enumerate(rows_of(batch)):
        seen += assert_on_objects(row, tight=tight, whole=whole, blur=blur_of(loader, int(row["index"]), seed, at))
    if not combined:
        assert_leads_back(loader, batch, tight=tight)
    compact = Loader(SCENES, recipe, compact=True, **options)
    expanded = compact.finish(compact.batch_at(seed, local=True))
    assert expanded.keys() == batch.keys()
    for key, value in batch.items():
        tolerance = {"images": 0.51 / 57, "cropped_gt_masks": 1 / 255}.get(key, 1e-4)
        np.testing.assert_allclose(expanded[key], value, atol=tolerance, err_msg=key)
    return {"right": 1, "instances": seen}


REFUSALS = (
    "comes after",
    "does not fit the canvas",
    "the image is normalised",
    "blends",
    "set the batch's shapes",
    "needs uint8",
)


def one_device():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("data",)), jax.P("data"))


@pytest.mark.parametrize("part", range(4))
def test_a_list_is_refused_or_right(part):
    """FIRST_SEED in the environment draws other lists."""
    totals, first = collections.Counter(), int(os.environ.get("FIRST_SEED", "0")) + 2 * len(POOL) * part
    for seed in range(first, first + 2 * len(POOL)):
        try:
            totals.update(check(seed))
        except AssertionError as error:
            error.add_note(f"Seed {seed}: {drawn_recipe(seed)[0].transforms('train')}")
            raise
    assert totals["right"] > totals["refused"] > 0
    assert totals["instances"] > 3 * totals["right"]


@pytest.mark.parametrize("interpolation", ["legacy", "half_pixel"])
def test_a_label_map_takes_the_sample_that_weighs_most_in_the_image(interpolation):
    ramp = np.tile(np.arange(0, 200, 10, dtype=np.uint8), (4, 1))
    example = {"image": np.stack([ramp] * 3, axis=-1), "label_map": ramp}
    moved = t.Squeeze(image_size=(4, 67), interpolation=interpolation).map(example)
    assert np.abs(np.asarray(moved["image"], np.float32)[..., 0] - np.asarray(moved["label_map"])).max() <= 5
