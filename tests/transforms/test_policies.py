import pickle
import typing

import numpy as np
import pytest

from jaxinput.errors import ConfigError
from jaxinput.example import EXTRA_INSTANCE_KEYS, GEOMETRY
from jaxinput.ops.augment.tables import POLICIES
from jaxinput.transforms import AugMix, AutoAugment, FitLongSide, GridMask, Normalize, RandAugment, RandomFlip, policies
from jaxinput.transforms.policies import policy_transform
from tests.ops.test_augment import OnlyRandom

EVERY = [
    *(AutoAugment(policy=name) for name in POLICIES),
    RandAugment(num_layers=2),
    AugMix(policy="v1"),
    GridMask(),
]
BOXES = np.array([[20, 10, 60, 50], [100, 150, 180, 230], [30, 200, 70, 300]], np.float64)


def example():
    """Three white rectangles on black."""
    masks = np.zeros((3, 200, 320), np.uint8)
    for mask, (top, left, bottom, right) in zip(masks, BOXES.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    return {
        "image": np.repeat(masks.max(axis=0)[..., None] * 255, 3, axis=2),
        "boxes": BOXES.copy(),
        "classes": np.int32([1, 2, 3]),
        "masks": masks,
        "tags": ["a", "b", "c"],
        EXTRA_INSTANCE_KEYS: ("tags",),
    }


def assert_same(a, b):
    assert a.keys() == b.keys()
    for key in a:
        if key != GEOMETRY:
            np.testing.assert_array_equal(a[key], b[key], err_msg=key)


@pytest.mark.parametrize("transform", EVERY, ids=lambda step: step.name)
def test_the_seed_alone_decides_and_the_input_stays(transform):
    given, copy, pictures = example(), pickle.loads(pickle.dumps(transform)), set()
    for seed in range(8):
        result = transform.random_map(given, OnlyRandom(seed))
        assert_same(result, copy.random_map(given, OnlyRandom(seed)))
        assert (result["image"].shape, result["image"].dtype) == ((200, 320, 3), np.uint8)
        assert result["tags"] == ["abc"[number - 1] for number in result["classes"]]
        assert len(result["boxes"]) == len(result["masks"]) == len(result["classes"])
        pictures.add(result["image"].tobytes())
    assert len(pictures) > 1
    assert_same(given, example())


@pytest.mark.parametrize("transform", EVERY, ids=lambda step: step.name)
def test_a_tiny_picture_needs_no_boxes(transform):
    for seed in range(20):
        result = transform.random_map({"image": np.full((1, 2, 3), 200, np.uint8)}, OnlyRandom(seed))
        assert result.keys() - {GEOMETRY} == {"image"}
        assert result["image"].shape == (1, 2, 3)


def test_boxes_and_masks_sit_on_their_objects():
    counts = set()
    for seed in range(60):
        result = RandAugment(magnitude=8).random_map(example(), OnlyRandom(seed))
        masks = np.asarray(result["masks"])
        counts.add(len(masks))
        if not np.array_equal(result["boxes"], BOXES):
            np.testing.assert_array_equal(masks.any(axis=0), result["image"][..., 0] == 255)
        for mask, (top, left, bottom, right) in zip(masks, result["boxes"].round().astype(int), strict=True):
            assert mask[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2].sum() == mask.sum()
    assert {1, 2, 3} <= counts


def test_a_flip_and_encoded_masks_are_followed():
    polygons = [[[left, top, right, top, right, bottom, left, bottom]] for top, left, bottom, right in BOXES.tolist()]
    flipped = RandomFlip(probability=1).random_map({**example(), "masks": polygons}, OnlyRandom(0))
    result = AutoAugment(policy="test").random_map(flipped, OnlyRandom(1))  # Moves by 100 pixels, to the right.
    np.testing.assert_allclose(result["boxes"], [[100, 190, 180, 270], [30, 120, 70, 220]], atol=1)
    np.testing.assert_array_equal(np.asarray(result["masks"]).any(axis=0), result["image"][..., 0] == 255)
    assert result["tags"] == ["b", "c"]


def test_border_strips_are_there_for_those_who_ask():
    result = AutoAugment(policy="test", keep_border_strips=True).random_map(example(), OnlyRandom(2))
    np.testing.assert_allclose(result["boxes"][0], [20, 0, 60, 16], atol=1e-4)


def test_aug_mix_moves_no_box():
    given = example()
    for seed in range(10):
        assert AugMix(policy="v3").random_map(given, OnlyRandom(seed))["boxes"] is given["boxes"]


@pytest.mark.parametrize(
    ("transform", "share", "mean", "deviation"),
    [
        (GridMask(), 0.691, -10, 10),
        (GridMask(probability=0.5, angle_distribution="uniform"), 0.5, 0, 10 / 3**0.5),
    ],
)
def test_grid_mask_has_its_probability_and_its_angles(monkeypatch, transform, share, mean, deviation):
    angles, rng = [], OnlyRandom(0)
    monkeypatch.setattr(policies.gridmask, "grid_mask", lambda image, grid, ratio: angles.append(grid.degrees))
    for _ in range(2000):
        transform.random_map({"image": np.zeros((8, 8, 3), np.uint8)}, rng)
    assert len(angles) / 2000 == pytest.approx(share, abs=0.03)
    assert (np.mean(angles), np.std(angles)) == pytest.approx((mean, deviation), abs=0.7)


def test_the_stream_is_pinned():
    """A checkpoint must resume the same stream in later releases."""
    sums = [sum(int(t.random_map(example(), OnlyRandom(seed))["image"].sum()) for seed in range(4)) for t in EVERY]
    assert sums == [52558176, 40771878, 56265135, 36720000, 68628000, 82908000, 37547937, 30090510]


def test_a_resized_image_is_rounded_to_uint8_first():
    smaller = FitLongSide(image_size=100).map({"image": example()["image"]})
    rounded = {**smaller, "image": np.asarray(smaller["image"]).round().astype(np.uint8)}
    step = GridMask(probability=1)
    assert_same(step.random_map(smaller, OnlyRandom(0)), step.random_map(rounded, OnlyRandom(0)))


def test_a_normalised_image_is_refused():
    with pytest.raises(ConfigError, match="'auto_augment' needs uint8 pixels"):
        AutoAugment().random_map(Normalize().map(example()), OnlyRandom(0))
    with pytest.raises(ConfigError, match="has become float32"):
        AugMix().random_map({"image": np.zeros((4, 4, 3))}, OnlyRandom(0))


def test_policies_by_the_readers_names():
    assert policy_transform("v2") == AutoAugment(policy="v2")
    assert policy_transform("randaug") == RandAugment(num_layers=1, magnitude=15)
    assert list(typing.get_args(policies.Policy)) == list(POLICIES)
    with pytest.raises(ConfigError, match="The choices are: randaug, test, v0, v1, v2, v3"):
        policy_transform("v4")
