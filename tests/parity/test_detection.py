"""`Detection` and FCOS against Hugging Face's processors, torchvision and Ultralytics, on drawn pictures."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jaxinput
from jaxinput import transforms as t
from jaxinput.config import resolve
from tests.parity.drawn_objects import COLOURS, QUANTILES, SAMPLED, SIZES, drawn, measures
from tests.recipes.test_anchor_free import joined
from tests.transforms.test_any_list import one_device

RECORDED = np.load(Path(__file__).parent / "peers/detection.npz")
EXAMPLES = [drawn(number) for number in range(len(SIZES))]
DRAWS = 2000


def evaluated(name):
    loader = jaxinput.load(name, data=EXAMPLES, mode="eval", global_batch_size=1, sharding=one_device())
    for step in range(len(EXAMPLES)):
        row = {key: value[0] for key, value in loader.batch_at(step, local=True).items()}
        yield row, lambda key, row=row: RECORDED[f"{name.removesuffix('_pose')}/{row['index']}/{key}"]


@pytest.mark.parametrize(("name", "level"), [("detr", 1 / 58.395), ("rt_detr", 1 / 255), ("yolo_pose", 1 / 255)])
def test_evaluation_batches_equal_the_references(name, level):
    for row, recorded in evaluated(name):
        height, width = row.get("image_sizes", row["images"].shape[:2])
        assert [height, width] == recorded("size").tolist()
        count = len(recorded("boxes"))
        assert np.count_nonzero(row["classes"]) == count
        assert np.abs((row["boxes"][:count] - recorded("boxes")) * (width, height, width, height)).max() < 0.01
        theirs = recorded("pixels") / (255 if recorded("pixels").dtype == np.uint8 else 1)
        assert np.abs(row["images"][:height, :width][SAMPLED] - theirs).mean() < 0.5 * level
        if name == "detr":
            assert row["pixel_mask"].sum() == row["pixel_mask"][:height, :width].sum() == height * width
        if name == "yolo_pose":
            assert np.abs((row["keypoints"][:count] - recorded("keypoints")) * (width, height, 1)).max() < 0.01


def test_detr_rounds_sizes_as_its_processor_does():
    for height, width, *new in RECORDED["detr/sizes"].tolist():
        assert t.MultiScale().warp((height, width), {}, np.random.default_rng(0)).output_size == tuple(new)


def assert_alike(values, quantiles, name):
    """No quantile is further than 5 points from the reference's. Chance alone gives 5 once in a hundred times."""
    slack = 0.003 * np.abs(quantiles)  # For values that many draws share, and that are rounded otherwise.
    below, up_to = (
        np.mean(values[:, None] <= quantiles + side * slack - 1e-9 * (side < 0), axis=0) for side in (-1, 1)
    )
    assert max((below - QUANTILES).max(), (QUANTILES - up_to).max()) < 0.05, name


@pytest.mark.parametrize(
    ("name", "preset", "settings"),
    [
        ("detr", "detr", {}),
        ("rt_detr", "rt_detr", {"remove": ["distort"]}),
        ("yolo", "yolo", {"remove": ["hsv"]}),
        ("yolo_no_mosaic", "yolo", {"remove": ["hsv", "mosaic"]}),
        ("yolo_mixup", "yolo", {"remove": ["hsv"], "mixup": 0.5}),
    ],
)
def test_training_draws_match_in_distribution(name, preset, settings, monkeypatch):
    monkeypatch.setattr("jaxinput.transforms.yolo_mixes._blended", lambda own, other, weight: own)  # No pixels.
    recipe = resolve(preset, settings).recipe
    builder = jaxinput.Loader(EXAMPLES, recipe, global_batch_size=8, sharding=one_device()).builder
    draws, steps = [], recipe.transforms("train")
    for count in range(DRAWS):
        example = builder.run(count % 8, count // 8, count % 8, steps)
        draws.append((example.get("image_sizes", (640, 640)), example["boxes"].values))
    for key, values in measures(draws).items():
        assert_alike(values, RECORDED[f"{name}/train/{key}"], key)


def test_hsv_equals_ultralytics_but_for_its_8_bit_hues():
    for draw, theirs in zip(RECORDED["hsv/draws"], RECORDED["hsv/pixels"], strict=True):
        rng = SimpleNamespace(random=lambda count, draw=draw: draw)
        ours = np.asarray(t.RandomHSV().random_map({"image": COLOURS}, rng)["image"])
        apart = np.abs(ours.astype(int) - theirs)
        assert apart.mean() < 2
        assert apart.max() < 16


def test_photometric_distortion_matches_in_distribution():
    rng, example = np.random.default_rng(0), {"image": (COLOURS // (1, 2, 3)).astype(np.uint8)}
    changed = np.array([t.PhotometricDistort().random_map(example, rng)["image"] for _ in range(DRAWS)], np.float64)
    for key, values in ("red", changed[..., 0].mean(axis=(1, 2))), ("spread", changed.std(axis=(1, 2, 3))):
        # The reference rounds down after each change, which darkens by up to two levels.
        assert np.abs(np.quantile(values, QUANTILES) / RECORDED[f"photometric/{key}"] - 1)[5:96:10].mean() < 0.04


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_fcos_targets_equal_torchvisions(number):
    example = EXAMPLES[number] | {"classes": 1 + np.arange(len(EXAMPLES[number]["boxes"]))}
    result = t.LabelLocations(location_offset=0).map(t.Pad(image_size=(1024, 1408)).map(example))
    owners = joined(result, "cls_targets")[:, 0]
    np.testing.assert_array_equal(owners, RECORDED[f"fcos/{number}/owners"])
    distances = joined(result, "box_targets")[owners >= 0][:, [1, 0, 3, 2]]
    np.testing.assert_allclose(distances, RECORDED[f"fcos/{number}/distances"], 1e-6)
