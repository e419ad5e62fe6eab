import colorsys
import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinput
from jaxinput import ConfigError, Loader, recipes
from jaxinput import transforms as t
from jaxinput.evaluation import CocoEvaluator
from jaxinput.ops.box_formats import BoxFormat
from jaxinput.ops.collage import CollageImage
from jaxinput.ops.hsv import change_hsv
from tests.promises import check_promises
from tests.transforms.scenes import FIELDS, SCENES, assert_on_objects, rows_of
from tests.transforms.test_any_list import one_device

STYLES = {"detr": (96, 160), "rt_detr": 128, "yolo": 128}


def loader_of(style, data=SCENES, mode="train", options=None, **settings):
    recipe = recipes.Detection(style=style, **{"image_size": STYLES[style]} | settings)
    return Loader(data, recipe, mode=mode, global_batch_size=4, sharding=one_device(), **options or {})


def test_the_formats_by_hand():
    example = {"image": np.zeros((50, 100, 3), np.uint8), "boxes": [[10, 20, 30, 80]], "classes": [7]}
    example |= {"keypoints": [[[10, 20, 2]]], "quads": [[[10, 20], [10, 80], [30, 80], [30, 20]]]}
    for order, normalized, box, point in [
        ("yxyx", False, [35, 20, 55, 80], [35, 20]),
        ("xyxy", False, [20, 35, 80, 55], [20, 35]),
        ("cxcywh", True, [0.5, 0.45, 0.6, 0.2], [0.2, 0.35]),
    ]:
        settings = {"box_format": order, "normalized_boxes": normalized, "keep": ["keypoints", "quads"]}
        batch = loader_of("yolo", [example], "eval", image_size=100, **settings).batch_at(0, local=True)
        np.testing.assert_allclose(batch["boxes"][0, 0], box, 1e-6)
        np.testing.assert_allclose(batch["keypoints"][0, 0, 0], [*point, 2], 1e-6)
        np.testing.assert_allclose(batch["quads"][0, 0, 0], point, 1e-6)
        for key in "boxes", "classes", "keypoints", "quads":
            assert not batch[key][0, 1:].any()
            assert not batch[key][1:].any()


@given(st.sampled_from(["yxyx", "xyxy", "cxcywh"]), st.integers(1, 2000), st.integers(1, 2000), st.integers(0, 99))
def test_a_format_leads_back(order, height, width, seed):
    form, values = BoxFormat(order, (height, width), (height, width)), np.random.default_rng(seed).random((2, 3, 4))
    np.testing.assert_allclose(form.boxes_to_pixels(form.boxes_from_pixels(values)), values, atol=1e-9)
    np.testing.assert_allclose(form.points_to_pixels(form.points_from_pixels(values[..., :3])), values[..., :3])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("order", "normalized"), [("yxyx", True), ("xyxy", False), ("cxcywh", True)])
def test_predictions_in_the_batchs_format_lead_back(style, order, normalized):
    loader = loader_of(style, mode="eval", box_format=order, normalized_boxes=normalized, fields=FIELDS)
    evaluator, in_pixels = CocoEvaluator(loader), BoxFormat(order)
    for batch in loader:
        evaluator.add(batch, batch["boxes"], np.ones(batch["classes"].shape), batch["classes"])
        boxes, tips = loader.to_original(batch, batch["boxes"], batch["tips"])
        for row in np.flatnonzero(batch["valid"]):
            scene = SCENES[int(batch["index"][row])]
            count = len(scene["boxes"])
            np.testing.assert_allclose(boxes[row, :count], in_pixels.boxes_from_pixels(scene["boxes"]), atol=1e-3)
            np.testing.assert_allclose(tips[row, :count], in_pixels.points_from_pixels(scene["tips"]), atol=1e-3)
    assert evaluator.scores()["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("style", "settings"),
    [("detr", {}), ("detr", {"orientation_buckets": True}), ("rt_detr", {}), ("yolo", {}), ("yolo", {"degrees": 30})],
)
def test_every_field_stays_on_its_object_and_travels_compactly(style, settings):
    recipe = recipes.Detection(style=style, image_size=STYLES[style], keep=["masks"], fields=FIELDS, **settings)
    recipe = dataclasses.replace(recipe, max_instances_per_image=16)
    plain = recipe if style == "detr" else recipe.remove("hsv" if style == "yolo" else "distort")
    options, seen = {"global_batch_size": 4, "sharding": one_device()}, 0
    loader = Loader(SCENES, plain, **options)
    for step in range(4):
        rows = rows_of(loader.batch_at(step, local=True))
        seen += sum(assert_on_objects(row, tight="degrees" not in settings, whole=False) for row in rows)
    assert seen > 15
    compact = Loader(SCENES, recipe, compact=True, **options)
    packed = compact.batch_at(0, local=True)
    assert packed["images"].dtype == np.uint8
    for key, value in Loader(SCENES, recipe, **options).batch_at(0, local=True).items():
        np.testing.assert_allclose(compact.finish(packed)[key], value, atol=0.51 / 57, err_msg=key)


def test_a_mosaic_is_drawn_the_same_with_and_without_its_canvas(shapes, monkeypatch):
    recipe = recipes.Detection(image_size=160, mean_rgb=0, stddev_rgb=1).remove("hsv")
    loader = Loader(
        shapes, recipe.insert(t.RandomFlip(vertical=True), after="flip", modes="train"), global_batch_size=8
    )
    direct = loader.batch_at(0, local=True)["images"].copy()
    monkeypatch.setattr(CollageImage, "_only_scaled", False)
    assert 0 < np.abs(loader.batch_at(0, local=True)["images"] - direct).mean() < 1.5


def test_a_mosaic_has_the_same_boxes_and_pixels_with_and_without_masks(shapes):
    recipe = recipes.Detection(image_size=64).replace("mosaic", t.YoloMosaic(image_size=90, center_range=(0, 1)))
    recipe = recipe.replace("resize", t.RandomAffine(image_size=64, min_visibility=0.1), modes="train")
    alone, with_masks = (
        Loader(shapes, dataclasses.replace(recipe, keep=keep), global_batch_size=16).batch_at(0, local=True)
        for keep in ([], ["masks"])
    )
    assert np.count_nonzero(alone["classes"]) > 16
    for key in "images", "boxes", "classes":
        np.testing.assert_array_equal(alone[key], with_masks[key])


@pytest.mark.parametrize(
    ("later", "dtype"),
    [
        ([], "float32"),
        ([t.RandomFlip(vertical=True, probability=1), t.RandomCrop(image_size=(37, 50))], "bfloat16"),
        ([t.Pad(image_size=80, fill=(9, 0, 200))], "float32"),
        ([t.Squeeze(image_size=40), t.RandomHSV()], "float32"),
    ],
    ids=["plain", "cut", "padded", "again"],
)
def test_hsv_in_the_mosaics_own_pass_equals_hsv_after_it(shapes, later, dtype, monkeypatch):
    recipe = recipes.Detection(image_size=64, mean_rgb=0, stddev_rgb=1, dtype=dtype)
    recipe = recipe.replace("hsv", t.RandomHSV(hue=0.5, saturation=0.3, value=0.3))
    recipe = recipe.replace("mosaic", t.YoloMosaic(image_size=128, fill=(200, 90, 10)))
    view = t.RandomAffine(image_size=64, fit=False, scale_range=(0.3, 1.5), fill=(200, 90, 10))
    recipe = recipe.replace("resize", view, modes="train")
    for step in later:
        recipe = recipe.insert(step, before="normalize", modes="train")
    loader = Loader(shapes, recipe, global_batch_size=8)
    fused = loader.batch_at(0, local=True)["images"].astype(np.float32)
    monkeypatch.setattr(CollageImage, "with_hsv", lambda image, change: None)
    apart = np.abs(loader.batch_at(0, local=True)["images"].astype(np.float32) - fused)
    assert 0 < apart.mean() < 0.5
    assert apart.max() <= 4  # One rounding less.


def test_mixup_keeps_the_instances_of_both_and_stops_with_the_mosaic():
    data = [
        {"image": np.full((64, 64, 3), 200 * n, "u1"), "boxes": [[24, 24, 40, 40]], "classes": [n + 1]} for n in (0, 1)
    ]
    recipe = recipes.Detection(image_size=64, mixup=1, mosaic_until_step=5, mean_rgb=0, stddev_rgb=1, keep=["masks"])
    data = [each | {"masks": np.ones((1, 64, 64), bool)} for each in data]
    loader = Loader(data, recipe.remove("mosaic").remove("hsv"), global_batch_size=16)
    batch = loader.batch_at(4, local=True)
    assert (np.count_nonzero(batch["classes"], axis=1) == 2).all()
    assert batch["masks"][:, :2, 32, 32].all()
    mixed = batch["images"][batch["classes"].sum(axis=1) == 3, 32, 32, 0]
    assert len(mixed) > 3
    assert (np.abs(mixed - 100) < 45).all()
    assert (np.count_nonzero(Loader(data, recipe, global_batch_size=8).batch_at(5)["classes"], axis=1) == 1).all()
    check_promises(lambda **options: Loader(data, recipe, global_batch_size=8, **options), steps=2)


@pytest.mark.parametrize(("style", "mode"), [("yolo", "train"), ("yolo", "eval"), ("detr", "train")])
def test_downsampled_masks_are_samples_of_the_whole_ones(style, mode):
    settings = {"keep": ["masks"], "max_instances_per_image": 16}
    whole, small = (loader_of(style, mode=mode, mask_stride=n, **settings).batch_at(0, local=True) for n in (1, 4))
    assert small["masks"].sum() > 100
    assert (small["masks"] != whole["masks"][..., 2::4, 2::4]).sum() < 0.1 * small["masks"].sum()


@given(st.floats(-0.5, 0.5), st.floats(0, 2), st.floats(0, 2))
def test_hsv_is_the_textbooks(hue, saturation, value):
    pixels = np.random.default_rng(0).choice(np.array([0, 1, 60, 128, 200, 255], np.uint8), (1, 40, 3))
    hsv = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in pixels[0] / 255])
    expected = [colorsys.hsv_to_rgb((h + hue) % 1, min(s * saturation, 1), min(v * value, 1)) for h, s, v in hsv]
    np.testing.assert_allclose(change_hsv(pixels, hue, saturation, value)[0], np.array(expected) * 255, atol=0.51)


@pytest.mark.parametrize("style", STYLES)
def test_odd_images_pass(style):
    sizes = [(1, 1), (1, 300), (300, 2), (40, 40)]
    data = [{"image": np.zeros((*size, 3), np.uint8), "boxes": [[0, 0, *size]], "classes": [1]} for size in sizes]
    data[-1] |= {"boxes": np.zeros((0, 4)), "classes": []}
    loader = loader_of(style, data, normalized_boxes=True)
    for step in range(20):
        boxes = loader.batch_at(step, local=True)["boxes"]
        assert 0 <= boxes.min() <= boxes.max() <= 1.00001
    assert loader_of(style, data, "eval").batch_at(0)["valid"].any()


@pytest.mark.parametrize("name", ["detr", "yolo_pose"])
def test_bare_images_are_predicted_on(name):
    data = [{"image": np.zeros((50, 100, 3), np.uint8)}]
    loader = jaxinput.load(name, data=data, mode="predict", global_batch_size=1, sharding=one_device())
    box = [[[0.5, 0.5, 1, 1 if name == "detr" else 0.5]]]
    np.testing.assert_allclose(loader.to_original(loader.batch_at(0), box), [[[50, 25, 100, 50]]], atol=1e-3)


def test_what_cannot_work_is_refused(shapes):
    with pytest.raises(ConfigError, match=r"needs 'keypoints'.*would fit: yolo"):
        jaxinput.load("yolo_pose", data=shapes, global_batch_size=8)
    labelled = jaxinput.as_source([{"image": shapes[0]["image"], "label": 0}])
    labelled.known_to_lack = lambda field: field not in labelled.fields
    for preset, data, fitting in ("detr", labelled, "deit"), ("centernet", labelled, "deit"), ("deit", shapes, "yolo"):
        with pytest.raises(ConfigError, match=f"would fit: .*{fitting}"):
            jaxinput.load(preset, data=data, mode="eval", global_batch_size=8)
    with pytest.raises(ConfigError, match='mixup has no effect with style="detr"'):
        recipes.Detection(style="detr", mixup=0.1)
    for step, words in [
        (t.RandomFlip(), "comes after"),
        (t.FormatBoxes(), "has converted them"),
        (t.LabelAnchors(), "has converted them"),
        (t.GroundTruth(), "has converted them"),
    ]:
        with pytest.raises(ConfigError, match=words):
            Loader(shapes, recipes.Detection(box_format="xyxy").insert(step, after="format_boxes"), global_batch_size=8)
    with pytest.raises(ConfigError, match="For boxes, use"):
        Loader(shapes, recipes.Detection().insert(t.MixUp(), before="flip"), global_batch_size=8)
