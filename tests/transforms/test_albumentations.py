"""Albumentations: its draws depend on the position alone, and every field follows its geometry."""

import albumentations as A
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput import ConfigError, fields, recipes
from jaxinput import transforms as t
from tests.promises import assert_same, check_promises

EYES = fields.Points(flip_pairs=[(0, 1)], per_instance=True)


def scene():
    """Two bright rectangles, each with all that can describe it."""
    boxes = np.array([[10.0, 8, 30, 24], [34, 50, 54, 76]])
    masks = np.zeros((2, 64, 80), np.uint8)
    for mask, (top, left, bottom, right) in zip(masks, boxes.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    label_map = (masks[0] + 2 * masks[1]).astype(np.uint8)
    eyes = [[(top + 6, left + 4, 2), (top + 6, right - 4, 2)] for top, left, _, right in boxes]
    example = {"image": np.repeat(label_map[..., None] * 100, 3, 2), "boxes": boxes, "classes": np.int32([1, 2])}
    example |= {
        "masks": masks,
        "label_map": label_map,
        "keypoints": np.float32(eyes),
        "depth": label_map * np.float32(1.5),
    }
    return t.DeclareFields(fields={"keypoints": EYES}).map(example)


def run(compose, example=None, seed=0):
    return t.Albumentations(compose).random_map(example or scene(), np.random.default_rng(seed))


def test_its_flip_is_ours():
    theirs, ours = run(A.HorizontalFlip(p=1)), t.RandomFlip(probability=1).random_map(scene(), np.random.default_rng(0))
    for key in ("image", "boxes", "classes", "masks", "label_map", "keypoints", "depth"):
        assert_allclose(np.asarray(theirs[key], float), np.asarray(ours[key], float), atol=1e-4, err_msg=key)


@pytest.mark.parametrize("seed", range(8))
def test_every_field_follows_a_random_pipeline(seed):
    spatial = [A.D4(), A.RandomCrop(56, 56), A.Affine(scale=(0.7, 1.2), translate_percent=0.1, p=1), A.Resize(70, 60)]
    params = A.BboxParams("coco", label_fields=["labels"], min_visibility=0.3)
    result = run(A.Compose(spatial, bbox_params=params), seed=seed)
    label_map = result["label_map"]
    assert set(np.unique(label_map)) <= {0, 1, 2, 255}
    assert_array_equal(result["depth"], np.where(label_map == 255, 0, label_map * 1.5))
    assert np.mean(np.abs(result["image"][..., 0] / 100 - label_map % 255) < 0.5) > 0.93
    for box, kind, mask, eyes in zip(*(result[key] for key in ("boxes", "classes", "masks", "keypoints")), strict=True):
        assert_array_equal(mask, label_map == kind)
        rows, columns = np.nonzero(mask)
        assert_allclose(box, [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1], atol=2)
        for y, x, visible in eyes:
            assert bool(visible) == (0 <= y <= 70 and 0 <= x <= 60)
            assert not visible or label_map[min(int(y), 69), min(int(x), 59)] in (kind, 255)


def test_a_crop_drops_an_instance_from_every_field_and_padding_takes_each_fields_fill():
    result = run(A.Compose([A.Crop(40, 32, 80, 64), A.PadIfNeeded(40, 40, position="top_left")]))
    assert result["classes"].tolist() == [2] and len(result["masks"]) == len(result["keypoints"]) == 1
    assert_allclose(result["boxes"], [[2, 10, 22, 36]], atol=1e-4)
    assert (result["label_map"][32:] == 255).all() and (result["depth"][32:] == 0).all()
    empty = run(A.Crop(30, 0, 45, 8))
    assert (empty["boxes"].shape, empty["masks"].shape) == ((0, 4), (0, 8, 15))
    assert run(A.HorizontalFlip(p=1), empty)["keypoints"].shape == (0, 2, 3)


def test_colour_transforms_touch_only_the_image_and_take_resized_pixels_in_their_range():
    example = t.Squeeze(image_size=32).random_map(scene(), np.random.default_rng(0))
    result = run(A.InvertImg(p=1), example)
    assert result["boxes"] is example["boxes"]
    assert_allclose(result["image"], 255 - np.asarray(example["image"]), atol=0.5)


def detector(shapes, compose, **options):
    recipe = recipes.EfficientDet(image_size=64, max_level=4)
    recipe = recipe.insert(t.Albumentations(compose), before="resize", modes="train")
    return jaxinput.Loader(shapes, recipe, global_batch_size=8, **options)


def test_threads_and_workers_give_the_same_batches(shapes):
    compose = A.Compose([A.Affine(rotate=(-20, 20)), A.OneOf([A.GaussNoise(), A.RandomBrightnessContrast()], p=1)])
    batches = check_promises(lambda **options: detector(shapes, compose, **options), workers=True)
    assert_same(detector(shapes, compose, num_threads=8).batch_at(1), batches[1])
    assert not np.array_equal(detector(shapes, A.NoOp()).batch_at(1)["images"], batches[1]["images"])
    with pytest.raises(ConfigError, match="step albumentations was"):
        iter(detector(shapes, A.NoOp())).set_state(iter(detector(shapes, compose)).get_state())


def test_what_would_be_wrong_is_refused(shapes):
    with pytest.raises(ConfigError, match="cannot come after"):
        recipe = recipes.EfficientDet().insert(t.Albumentations(A.HorizontalFlip()), modes="train")
        jaxinput.Loader(shapes, recipe, global_batch_size=8)
    with pytest.raises(ConfigError, match="normalised them already"):
        detector(shapes, A.Compose([A.HorizontalFlip(), A.Normalize()]))
    with pytest.raises(ConfigError, match="ReplayCompose"):
        t.Albumentations(A.ReplayCompose([A.HorizontalFlip()]))
    with pytest.raises(ConfigError, match="takes a Compose"):
        t.Albumentations([A.HorizontalFlip()])
    with pytest.raises(ConfigError, match="reflected border"):
        run(A.PadIfNeeded(200, 200, border_mode=4))
    loader = detector(shapes, A.HorizontalFlip(p=1))
    with pytest.raises(ConfigError, match="without a warp"):
        loader.to_original(loader.batch_at(0), boxes=np.zeros((8, 1, 4)))
