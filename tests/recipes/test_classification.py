import functools

import grain
import jax
import numpy as np
import pytest
from PIL import Image

import jaxinput
from jaxinput import DataError, Loader, transforms
from jaxinput.errors import ConfigError
from jaxinput.recipes import Classification
from jaxinput.transforms import RandomResizedCrop, ResizedCenterCrop
from tests.promises import assert_same, built_by_hosts, check_promises

MEAN, STDDEV = np.array([123.675, 116.28, 103.53]), np.array([58.395, 57.12, 57.375])
RAW = {"mean_rgb": 0, "stddev_rgb": 1}
# Pillow rounds to bytes after each of its two passes.
PILLOW_ROUNDING = 1.01


def records(*sizes):
    rng = np.random.default_rng(0)
    return [{"image": rng.integers(0, 256, (*size, 3), np.uint8), "label": n} for n, size in enumerate(sizes)]


MIXED = records(*[(20, 60), (18, 57), (64, 24), (61, 30)] * 2, (5, 7))


def first(source, recipe, size=8, **options):
    return Loader(source, recipe, global_batch_size=size, **options).batch_at(0, local=True)


@pytest.mark.parametrize(
    ("size", "resized", "corner"),
    [((480, 640), (256, 341), (16, 58)), ((1001, 333), (769, 256), (272, 16)), ((90, 100), (256, 284), (16, 30))],
)
def test_evaluation_is_pillows_resize_and_a_centre_crop(size, resized, corner):
    source = records(size)
    batch = first(source, Classification(), mode="eval")
    expected = np.asarray(Image.fromarray(source[0]["image"]).resize(resized[::-1], Image.BILINEAR))
    expected = expected[corner[0] : corner[0] + 224, corner[1] : corner[1] + 224]
    np.testing.assert_allclose(batch["images"][0] * STDDEV + MEAN, expected, atol=PILLOW_ROUNDING)
    assert batch.keys() == {"images", "labels", "valid", "index"}
    assert batch["labels"].tolist() == [0] + [-1] * 7


def test_the_training_crop_is_pillows_crop_and_resize():
    (example,) = records((300, 420))
    for seed in range(8):
        image = RandomResizedCrop(image_size=(64, 96)).random_map(example, np.random.default_rng(seed))["image"]
        window = Image.fromarray(example["image"][np.ix_(image.rows.source, image.columns.source)])
        np.testing.assert_allclose(image, np.asarray(window.resize((96, 64), Image.BILINEAR)), atol=PILLOW_ROUNDING)


def test_training_windows_span_their_ranges():
    (example,), rng = records((200, 200)), np.random.default_rng(0)
    images = [RandomResizedCrop().random_map(example, rng)["image"] for _ in range(2000)]
    top, bottom, left, right = np.array(
        [(*(i.rows.source[e] for e in (0, -1)), *(i.columns.source[e] for e in (0, -1))) for i in images]
    ).T
    heights, widths = bottom + 1 - top, right + 1 - left
    areas, aspects = heights * widths / 200**2, np.log(widths / heights)
    np.testing.assert_allclose([areas.min(), areas.max()], [0.08, 1], atol=0.02)
    np.testing.assert_allclose(np.percentile(aspects, [0, 50, 100]), np.log([3 / 4, 1, 4 / 3]), atol=0.02)
    assert (top.min(), left.min(), bottom.max(), right.max()) == (0, 0, 199, 199)
    np.testing.assert_allclose([(top + bottom).mean(), (left + right).mean()], 199, atol=4)


def test_a_strip_falls_back_to_a_central_window():
    image = RandomResizedCrop().random_map(records((3, 1000))[0], np.random.default_rng(0))["image"]
    assert (image.rows.source, image.columns.source) == (range(3), range(498, 502))


@pytest.mark.parametrize("crop", [RandomResizedCrop(area_range=(0.7, 1)), ResizedCenterCrop()])
def test_boxes_follow_the_crops_in_a_plain_grain_chain(crop):
    image = np.zeros((100, 120, 3), np.uint8)
    image[40:60, 45:80] = 255
    dataset = grain.MapDataset.source([{"image": image, "boxes": np.array([[40.0, 45, 60, 80]])}]).seed(0).repeat(4)
    for example in dataset.apply([crop, transforms.Render()]):
        rows, columns = np.nonzero(example["image"][..., 0] > 127)
        found = rows.min(), columns.min(), rows.max() + 1, columns.max() + 1
        np.testing.assert_allclose(example["boxes"][0], found, atol=0.6)


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (500, 2)])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_degenerate_images_keep_their_colour(size, mode):
    source = [{"image": np.full((*size, 3), (10, 20, 30), np.uint8), "label": 0}]
    image = first(source, Classification(image_size=16, **RAW), mode=mode)["images"][0]
    np.testing.assert_allclose(image, np.broadcast_to((10, 20, 30), (16, 16, 3)), atol=1e-3)


@pytest.mark.parametrize("image_size", [32, None])
def test_promises(image_size):
    check_promises(functools.partial(Loader, MIXED, Classification(image_size=image_size), global_batch_size=8))


@pytest.mark.parametrize("compact", [False, True])
def test_bgr_reverses_the_channels_before_the_layout(compact):
    rgb = first(MIXED, Classification(image_size=None))["images"]
    recipe = Classification(image_size=None, channel_order="BGR", layout="NCHW")
    loader = Loader(MIXED, recipe, global_batch_size=8, compact=compact)
    bgr = jax.jit(loader.finish)(loader.batch_at(0))["images"]
    np.testing.assert_allclose(bgr, rgb[..., ::-1].transpose(0, 3, 1, 2), atol=1e-6)


@pytest.mark.parametrize("compact", [False, True])
def test_unresized_images_keep_their_pixels_and_are_marked(compact):
    recipe = Classification(image_size=None, pixel_mask=True, max_shapes=2, **RAW)
    loader = Loader(MIXED, recipe, global_batch_size=8, mode="eval", compact=compact)
    assert [spec["images"].shape for spec in loader.element_specs] == [(8, 32, 64, 3), (8, 64, 32, 3)]
    assert ("pixel_mask" in loader.element_specs[0]) != compact
    seen = []
    for batch in map(jax.device_get, map(loader.finish, loader)):
        assert batch.keys() == {"images", "labels", "image_sizes", "pixel_mask", "valid", "index"}
        assert batch["pixel_mask"].dtype == bool
        for row, index in enumerate(batch["index"]):
            stored = MIXED[index]["image"] if index >= 0 else np.zeros((0, 0, 3))
            height, width, _ = stored.shape
            image, mask = np.zeros_like(batch["images"][row]), np.zeros_like(batch["pixel_mask"][row])
            image[:height, :width], mask[:height, :width] = stored, True
            np.testing.assert_array_equal(batch["images"][row], image)
            np.testing.assert_array_equal(batch["pixel_mask"][row], mask)
            assert (*batch["image_sizes"][row], batch["labels"][row]) == (height, width, index)
        seen += batch["index"][batch["valid"]].tolist()
    assert sorted(seen) == list(range(len(MIXED)))


def test_an_images_tensor_does_not_depend_on_its_batch():
    def tensors(size):
        loader = Loader(MIXED, Classification(image_size=None), global_batch_size=size, mode="eval")
        batches = map(jax.device_get, loader)
        return {n: image for b in batches for n, image in zip(b["index"], b["images"], strict=True) if n >= 0}

    assert_same(tensors(8), tensors(16))


def test_a_giant_is_shrunk_to_the_cap_and_counted(caplog):
    source = records((301, 1000), (19, 64), (900, 1))
    recipe = Classification(image_size=None, max_side=64, max_shapes=1, size_multiple=3, space_to_depth=2, **RAW)
    batch = first(source, recipe.remove("layout"), mode="eval")
    assert batch["image_sizes"][:3].tolist() == [[19, 64], [19, 64], [64, 1]]
    assert batch["images"].shape == (8, 66, 66, 3)
    expected = np.asarray(Image.fromarray(source[0]["image"]).resize((64, 19), Image.BILINEAR))
    np.testing.assert_allclose(batch["images"][0, :19, :64], expected, atol=PILLOW_ROUNDING)
    assert "record 0: An image of 301 x 1000 was shrunk" in caplog.text


def test_an_image_of_unknown_size_fails_at_its_own_step():
    source, recipe = (
        [*records((9, 9), (40, 9)), {"image": b"not an image", "label": 0}],
        Classification(image_size=None),
    )
    with pytest.raises(DataError, match="record 2"):
        list(Loader(source, recipe, global_batch_size=8, mode="eval"))
    with pytest.raises(DataError, match="record 0"):
        list(Loader(source[2:], recipe, global_batch_size=8, mode="eval"))


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ({}, "no label"),
        ({"label": None}, "no label"),
        ({"label": []}, "empty"),
        ({"label": ""}, "empty"),
        ({"label": np.int32(-1)}, "stands for none"),
        ({"label": "cat"}, "'cat', not a class"),
        ({"label": 0.5}, "0.5, not a class"),
        ({"label": np.nan}, "nan, not a class"),
        ({"label": 2**31}, "not a class"),
    ],
)
def test_a_bad_label_names_its_record_and_is_fine_for_prediction(label, cause):
    source, recipe = [*MIXED[:3], {"image": MIXED[3]["image"], **label}], Classification(image_size=8)
    with pytest.raises(DataError, match=f"record 3: .*{cause}"):
        first(source, recipe)
    batch = first(source, recipe, mode="predict")
    assert batch.keys() == {"images", "valid", "index"} and batch["valid"].sum() == 4


def test_labels_of_other_types_and_from_a_step():
    source = [{**MIXED[0], "label": label} for label in (np.uint8(3), 4.0, [5], True)]
    labels = first(source, Classification(image_size=8), mode="eval")["labels"]
    assert (labels.dtype, labels[:4].tolist()) == (np.int32, [3, 4, 5, 1])
    one_hot = transforms.Apply(lambda label: np.eye(9)[label], key="label")
    batch = first(MIXED, Classification(image_size=8).insert(one_hot, before="label"))
    np.testing.assert_array_equal(batch["labels"], np.eye(9)[batch["index"]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pixel_mask": True}, "needs image_size=None"),
        ({"image_size": None, "crop_fraction": 0.9}, "needs an image_size"),
        ({"area_range": (1, 0.5)}, "runs backwards"),
        ({"crop_pct": 0.9, "crop_fraction": 0.9}, "Give one of them"),
        ({"space_to_depth": 5}, "does not divide"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        Classification(**settings)


@pytest.mark.parametrize("data", ["foreign/imagefolder", "coco/images"])
def test_real_photographs_load_unresized_and_alike_on_one_and_two_hosts(shared, data):
    source = jaxinput.open_source(shared / "data" / data)
    mode = "eval" if "label" in source.fields else "predict"
    loader = jaxinput.load("classification_any_size", data=source, global_batch_size=8, mode=mode, compact=True)
    assert len(loader.element_specs) <= 8
    seen, shown, canvas, whole = [], 0, 0, 0
    for step in range(loader.num_steps):
        batch = built_by_hosts(loader, step, 2)
        assert_same(batch, loader.batch_at(step, local=True))
        assert any(batch["images"].shape == spec["images"].shape for spec in loader.element_specs)
        indices = batch["index"][batch["valid"]]
        np.testing.assert_array_equal(batch["image_sizes"][batch["valid"]], source.image_sizes()[indices])
        seen += indices.tolist()
        shown += batch["image_sizes"].prod(axis=1).sum()
        canvas, whole = canvas + len(indices) * batch["images"][0, ..., 0].size, whole + batch["images"][..., 0].size
    assert sorted(seen) == list(range(len(source)))
    assert 1 - shown / canvas < 0.15
    if data == "coco/images":  # Even with the rows that fill each shape's last step.
        assert 1 - shown / whole < 0.15
