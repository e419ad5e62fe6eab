"""Classification, segmentation, CLIP and DINO against what `benchmarks/peers/record_pixels.py` recorded."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from jaxinput import Loader, recipes
from jaxinput import transforms as t
from jaxinput.config import resolve
from jaxinput.evaluation import PanopticEvaluator, SegmentationEvaluator
from jaxinput.ops.augment import timm
from jaxinput.ops.clipped_jitter import clipped_jitter
from tests.parity import drawn_pictures as drawn

RECORDED = dict(np.load(Path(__file__).parent / "peers/pixels.npz"))
PICTURES = [drawn.picture(seed, size) for seed, size in enumerate(drawn.SIZES)]
MAPS = [drawn.labels(seed, size) for seed, size in enumerate(drawn.SIZES)]
SMALL = drawn.picture(7, (30, 40))
LEVELS = {"mean_rgb": 0, "stddev_rgb": 1}


def distance(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.float32(ours) - theirs).mean()


def sampled(image):
    return image[:: drawn.STRIDE, :: drawn.STRIDE]


def through(transforms, example, rng):
    for each in transforms:
        example = each.random_map(example, rng) if isinstance(each, t.RandomMap) else each.map(example)
    return example


def painted(transforms, image, rng=None):
    return np.asarray(through(transforms, {"image": image}, rng or np.random.default_rng(0))["image"])


@pytest.mark.parametrize("number", range(len(drawn.CHECKPOINTS)))
def test_evaluation_crops_are_timms(number):
    size, crop_pct, method, mode = drawn.CHECKPOINTS[number]
    config = {"input_size": [3, *size], "crop_pct": crop_pct, "interpolation": method, "crop_mode": mode}
    recipe = recipes.Classification.from_timm({"pretrained_cfg": {**config, "mean": [0] * 3, "std": [1 / 255] * 3}})
    for picture, theirs in zip(PICTURES, RECORDED[f"timm/{number}"], strict=True):
        assert distance(sampled(recipe.apply(picture)["images"][0]), theirs) < 0.5


def test_crop_fraction_still_rounds_to_the_nearest_pixel():
    recipe = recipes.Classification(crop_fraction=0.95, interpolation="bicubic", **LEVELS)
    assert distance(sampled(recipe.apply(PICTURES[0])["images"][0]), RECORDED["timm/0"][0]) > 1


@pytest.mark.parametrize(
    ("name", "crop"), [("clip/torchvision", "torchvision"), ("clip", "transformers"), ("siglip", "squash")]
)
def test_evaluation_crops_are_clips(name, crop):
    for picture, theirs in zip(PICTURES, RECORDED[name], strict=True):
        assert distance(sampled(recipes.ImageText(eval_crop=crop, **LEVELS).apply(picture)["images"][0]), theirs) < 0.5
    recipe = recipes.ImageText()
    np.testing.assert_allclose([recipe.mean_rgb, recipe.stddev_rgb], 255 * RECORDED["clip/tone"])


def test_squeezed_evaluation_is_segformers():
    recipe = recipes.Segmentation(resize="squeeze", reduce_zero_label=True, **LEVELS)
    for number, (picture, labels) in enumerate(zip(PICTURES, MAPS, strict=True)):
        batch = recipe.apply({"image": picture, "label_map": labels}, mode="eval")
        assert distance(sampled(batch["images"][0]), RECORDED["segformer/images"][number]) < 0.5
        np.testing.assert_array_equal(batch["label_maps"][0], RECORDED["segformer/labels"][number])


def test_evaluation_by_the_short_side_is_torchvisions():
    recipe = recipes.Segmentation(short_side=260, max_side=380, **LEVELS)
    for number, (picture, labels) in enumerate(zip(PICTURES, MAPS, strict=True)):
        batch, theirs = recipe.apply({"image": picture, "label_map": labels}, mode="eval"), f"short_side/%s/{number}"
        ours, (height, width) = batch["label_maps"][0], RECORDED[theirs % "labels"].shape
        assert np.count_nonzero(ours != 255) == height * width
        assert np.mean(ours[:height, :width] != RECORDED[theirs % "labels"]) < 0.001  # Places between two pixels.
        assert distance(sampled(batch["images"][0, :height, :width]), RECORDED[theirs % "images"]) < 0.5


@pytest.mark.parametrize("change", range(4))
def test_colour_changes_are_torchvisions(change):
    for amount, theirs in zip((0.4, 1.7) if change < 3 else (-0.2, 0.07), RECORDED[f"jitter/{change}"], strict=True):
        amounts = np.where(np.arange(4) == change, amount, (1, 1, 1, 0))
        assert distance(clipped_jitter(np.float32(SMALL), amounts, np.arange(4)), theirs) < 0.05


def test_blur_grey_and_solarize_are_torchvisions():
    for (size, sigma), theirs in zip([(23, 1.7), (3, 0.6)], RECORDED["blur"], strict=True):
        blur = t.GaussianBlur(probability=1, kernel_size=size, sigma_range=(sigma, sigma))
        assert distance(painted([blur], SMALL), theirs) < 0.01
        assert distance(painted([blur], np.float32(SMALL)), theirs) < 0.3
    assert distance(painted([t.GaussianBlur(probability=1, sigma_range=(1.7, 1.7))], SMALL), RECORDED["blur"][0]) < 0.05
    assert distance(painted([t.RandomGrayscale(probability=1)], SMALL), RECORDED["grey"]) < 0.05
    for image in (SMALL, np.float32(SMALL)):
        np.testing.assert_array_equal(painted([t.RandomSolarize(probability=1)], image), RECORDED["solarize"])


@pytest.mark.parametrize("level", drawn.LEVELS)
def test_the_operations_of_rand_augment_are_timms(level):
    assert {name.split("/")[1] for name in RECORDED if name.startswith("operation/")} == set(timm.NAMES)
    for name in timm.NAMES:
        ours = [t.TimmRandAugment()._applied({"image": SMALL}, name, sign * level / 10)["image"] for sign in (1, -1)]
        apart = np.array([[distance(own, theirs) for own in ours] for theirs in RECORDED[f"operation/{name}/{level}"]])
        assert max(apart.min(axis=0).max(), apart.min(axis=1).max()) < 0.5, name


def steps(preset, *names, **settings):
    return [each for each in resolve(preset, settings).recipe.transforms("train") if each.name in names]


def mix(rng, transforms=steps("deit", "soft_labels", "draw_mix", num_classes=2)):  # noqa: B008
    images = np.stack([np.zeros((32, 32, 3), np.float32), np.ones((32, 32, 3), np.float32)])
    rows = [through(transforms, {"image": images[label], "label": label}, rng) for label in (0, 1)]
    batch = {key: np.stack([row[key] for row in rows]) for key in ("soft_labels", "mix_shares", "mix_boxes")}
    batch = t.MixRows().finish({**batch, "images": images, "valid": np.ones(2, bool)})
    return [batch["soft_labels"][0, 1], np.mean(batch["images"][0] == 1)]


def measured(measure, transforms, image):
    return lambda rng: measure(painted(transforms, image, rng))


def erased(pixels):
    return drawn.rectangle((pixels != 255).any(axis=2))


RAMP, PICTURE = drawn.ramp((90, 140)), drawn.picture(7, (60, 80))
DINO = steps("dino", "views", image_size=32, **LEVELS)[0].views
TRAINING = {
    "deit/window": measured(drawn.window, steps("deit", "crop", "flip", image_size=32), RAMP),
    "deit/looks": measured(drawn.looks, steps("deit", "crop", "flip", "rand_augment", image_size=32), PICTURE),
    "deit/erasing": measured(erased, steps("deit", "erase"), np.full((32, 32, 3), 255, np.uint8)),
    "deit/mix": mix,
    "erasing": measured(erased, [t.RandomErasing()], np.full((30, 40, 3), 255, np.uint8)),
    "clip/window": measured(drawn.window, steps("clip", "crop", "flip", image_size=32), RAMP),
    "segmentation/window": measured(
        drawn.window, steps("segmentation", "resize", "crop", "flip", "pad", image_size=64), RAMP
    ),
    "dino/first": measured(drawn.looks, DINO[0], PICTURE),
    "dino/second": measured(drawn.looks, DINO[1], PICTURE),
}


@pytest.mark.parametrize("name", TRAINING)
def test_training_draws_have_the_references_distribution(name):
    rng = np.random.default_rng(0)
    ours = np.array([TRAINING[name](rng) for _ in range(drawn.DRAWS)], np.float16)
    # Equal distributions are further apart than this once in a thousand times.
    assert stats.ks_2samp(np.float64(ours), np.float64(RECORDED[name]), method="asymp").statistic.max() < 0.062


def test_iou_is_torchmetrics_on_logits_that_segformers_processor_resized():
    maps, logits = zip(*map(drawn.semantic_case, range(8)), strict=True)
    source = [{"image": np.zeros((*labels.shape, 3), np.uint8), "label_map": labels} for labels in maps]
    loader = Loader(source, recipes.Segmentation(image_size=64, resize="squeeze"), global_batch_size=8, mode="eval")
    evaluator = SegmentationEvaluator(loader)
    evaluator.add(loader.batch_at(0), np.stack(logits))
    np.testing.assert_allclose(list(evaluator.class_scores().values()), RECORDED["iou"], atol=1e-6)
    assert 0.2 < evaluator.scores()["mIoU"] == pytest.approx(RECORDED["iou"].mean()) != 1


def test_panoptic_quality_is_that_of_cityscapes_scripts():
    maps, classes, crowds, found, guesses = map(np.stack, zip(*map(drawn.panoptic_case, range(24)), strict=True))
    image, ids = np.zeros((64, 64, 3), np.uint8), 70_000 * np.arange(1, 13)
    source = [
        {"image": image, "segment_map": 70_000 * np.int32(a), "segment_ids": ids, "classes": b, "is_crowd": c}
        for a, b, c in zip(maps, classes, crowds, strict=True)
    ]
    recipe = recipes.Segmentation(task="panoptic", image_size=64, resize="fit")
    loader = Loader(source, recipe, global_batch_size=24, mode="eval")
    loader.source.thing_classes = frozenset({1, 2, 3})
    evaluator = PanopticEvaluator(loader)
    evaluator.add(loader.batch_at(0), found, guesses)
    np.testing.assert_allclose(list(evaluator.scores().values()), RECORDED["pq"].ravel(), atol=1e-12)
