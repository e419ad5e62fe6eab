"""Mosaic and copy-paste, mostly on shapes, whose classes 1, 2 and 3 are red, green and blue."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinput
from jaxinput import ConfigError, DataError, Loader
from jaxinput import transforms as t
from jaxinput.ops import compositing
from jaxinput.ops.compositing import Tile, TiledImage, Tiles
from jaxinput.ops.image import DeferredImage
from jaxinput.recipes import SSD, EfficientDet, MaskRCNN, RetinaNet
from jaxinput.transforms import CopyPaste, Mosaic
from tests.promises import assert_same, check_promises

RECIPES = {
    "efficientdet": EfficientDet(image_size=128),
    "retinanet": RetinaNet(image_size=128),
    "ssd": SSD(image_size=150),
    "mask_rcnn": MaskRCNN(image_size=128, gt_mask_size=14),
    "mask_rcnn_buckets": MaskRCNN(
        resize="short_long", image_size=(128, 192), short_side_image_size=120, long_side_max_image_size=180
    ),
}


def with_step(recipe, step, *, masks=False):
    if masks and not step.needs_masks:
        recipe = recipe.replace("decode", t.Decode(masks=True), modes="train")
    return recipe.insert(step, after="resize")


def examples_after(name, source, recipe, steps):
    """Each row's example as the named step leaves it."""
    loader = Loader(source, recipe, global_batch_size=8)
    stop = [step.name for step in recipe.transforms("train")].index(name) + 1
    for step in range(steps):
        for row, record in enumerate(loader.builder.plan.records(step, np.arange(8)).tolist()):
            yield loader.builder.run(record, step, row, recipe.transforms("train")[:stop])


def coloured(image, kind):
    return image[..., kind - 1] - np.delete(image, kind - 1, axis=-1).max(axis=-1) > 50


def window(box):
    return slice(int(box[0]), int(np.ceil(box[2]))), slice(int(box[1]), int(np.ceil(box[3])))


@pytest.mark.parametrize("step", [Mosaic(), CopyPaste()], ids=lambda step: step.name)
@pytest.mark.parametrize("name", RECIPES)
def test_every_box_encloses_pixels_of_its_class_and_masks_lie_on_them(shapes, name, step):
    recipe, boxes, on, total = with_step(RECIPES[name], step, masks=True), 0, 0, 0
    for example in examples_after(step.name, shapes, recipe, 10):
        image, masks = np.asarray(example["image"]), np.asarray(example["masks"]) > 0
        assert masks.shape[1:] == image.shape[:2]
        for box, kind, mask in zip(example["boxes"], example["classes"], masks, strict=True):
            assert box.min() >= 0 and (box[2:] <= image.shape[:2]).all()
            assert coloured(image, kind)[window(box)].any()
            assert mask[window(box)].any()
            boxes, on, total = boxes + 1, on + coloured(image, kind)[mask].sum(), total + mask.sum()
    plain = sum(len(example["boxes"]) for example in examples_after("resize", shapes, recipe, 10))
    assert boxes > 1.2 * plain
    assert on > 0.93 * total


def scene(colour, boxes, classes, **fields):
    masks = np.zeros((len(boxes), 20, 20), np.uint8)
    for mask, box in zip(masks, boxes, strict=True):
        mask[window(box)] = 1
    image, boxes = np.full((20, 20, 3), colour, np.uint8), np.array(boxes, float).reshape(-1, 4)
    return {"image": image, "boxes": boxes, "classes": np.int32(classes), "masks": masks, **fields}


def test_copy_paste_cuts_what_it_covers_from_masks_and_boxes():
    under = scene(10, [(0, 0, 10, 10), (12, 12, 16, 16), (14, 0, 18, 4), (0, 2, 4, 8)], [1, 2, 3, 4], is_crowd=[0] * 4)
    under["masks"][3] = 0  # Not annotated.
    over = scene(200, [(0, 6, 20, 20), (0, 0, 5, 5)], [7, 8], is_crowd=[0, 1])
    result = CopyPaste(instance_probability=1).combine(under, np.random.default_rng(0), lambda _: over)
    assert result["classes"].tolist() == [1, 3, 4, 7]
    assert result["boxes"].tolist() == [[0, 0, 10, 6], [14, 0, 18, 4], [0, 2, 4, 6], [0, 6, 20, 20]]
    assert np.asarray(result["masks"]).sum(axis=(1, 2)).tolist() == [60, 16, 0, 280]
    assert (np.asarray(result["image"])[..., 0] == [10] * 6 + [200] * 14).all()
    assert (under["image"] == 10).all()


def test_a_mosaic_at_the_centre_holds_four_halved_images():
    scenes = [
        scene(50 * n, [(4, 8, 12, 20)], [n], tag=np.array([n * 10]), _instance_keys=("tag",)) for n in (1, 2, 3, 4)
    ]
    step = Mosaic(center_range=(0.5, 0.5), scale_range=(0.5, 0.5))
    result = step.combine(scenes[0], np.random.default_rng(0), lambda number: scenes[number + 1])
    image, masks = np.asarray(result["image"]), np.asarray(result["masks"])
    assert sorted(result["boxes"].tolist()) == [[2, 4, 6, 10], [2, 14, 6, 20], [12, 4, 16, 10], [12, 14, 16, 20]]
    assert result["tag"].tolist() == [10, 20, 30, 40]
    for box, kind, mask in zip(result["boxes"], result["classes"], masks, strict=True):
        assert (image == 50 * kind).sum() == 300 and (image[window(box)] == 50 * kind).all()
        assert mask.sum() == mask[window(box)].sum() == 24


@pytest.mark.parametrize("step", [Mosaic(), Mosaic(center_range=(0, 0)), CopyPaste()], ids=str)
def test_examples_without_instances_and_of_one_pixel_combine(step):
    empty = scene(9, [], [])
    dot = {**empty, "image": np.full((1, 1, 3), 9, np.uint8), "masks": []}
    for first, second in ((empty, empty), (dot, empty), (empty, dot), (dot, dot)):
        result = step.combine(first, np.random.default_rng(1), lambda _, second=second: second)
        assert result["boxes"].shape == (0, 4) and len(result["masks"]) == len(result["classes"]) == 0
        assert (np.asarray(result["image"]).round() == 9).all()


@settings(max_examples=60)
@given(st.data())
def test_tiles_drawn_one_by_one_equal_the_whole_image_edited(data):
    pixels = np.random.default_rng(0).integers(0, 255, (9, 11, 3), np.uint8)
    y, x = data.draw(st.integers(1, 8)), data.draw(st.integers(1, 10))
    tiles = [
        Tile(DeferredImage(pixels).cropped(top, left, height, width), top, left)
        for top, height in ((0, y), (y, 9 - y))
        for left, width in ((0, x), (x, 11 - x))
    ]
    images = [TiledImage(Tiles(tiles, (9, 11))), DeferredImage(pixels)]
    for edit in data.draw(st.lists(st.sampled_from(["flipped", "cropped", "padded", "toned", "resized"]), max_size=4)):
        height, width = images[0].size
        arguments = {
            "cropped": (data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1)), 6, 7),
            "padded": (height + 2, width + 3),
            "toned": (np.float32([[2, 2, 2], [1, 2, 3], [0, 0, 0]]),),
            "resized": (7, 13, "half_pixel"),
        }.get(edit, ())
        images = [getattr(image, edit)(*arguments) for image in images]
    np.testing.assert_array_equal(*images)


@pytest.mark.parametrize("name", RECIPES)
def test_a_mosaic_is_never_rendered_before_the_batch_row(shapes, name, monkeypatch):
    monkeypatch.setattr(compositing.Tiles, "write", None)
    recipe = with_step(RECIPES[name], Mosaic(probability=0.7))
    plain = Loader(shapes, recipe, global_batch_size=8).batch_at(0, local=True)
    loader = Loader(shapes, recipe, global_batch_size=8, compact=True)
    compact = loader.batch_at(0, local=True)
    assert compact["images"].dtype == np.uint8
    # Compact pixels are rounded by up to half a grey level. SSD's colour jitter then magnifies some of the errors.
    levels = 57.12 * np.abs(loader.finish(compact)["images"] - plain["images"])
    assert (levels.mean() if name == "ssd" else levels.max()) <= 0.501


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("efficientdet", Mosaic(until_step=2)),
        ("ssd", Mosaic()),
        ("mask_rcnn_buckets", CopyPaste(until_step=2)),
    ],
)
def test_the_promises_hold(shapes, name, step):
    recipe = with_step(RECIPES[name], step)
    batches = check_promises(lambda **options: Loader(shapes, recipe, global_batch_size=8, **options))
    plain = Loader(shapes, RECIPES[name], global_batch_size=8)
    assert not np.array_equal(batches[1]["images"], plain.batch_at(1, local=True)["images"])
    if step.until_step:
        assert_same(batches[2], plain.batch_at(2))


def test_every_way_to_sample_keeps_the_promises_in_worker_processes(shapes):
    source = jaxinput.mix([shapes, shapes], [3, 1])
    recipe = with_step(with_step(RECIPES["retinanet"], Mosaic(until_step=2)), CopyPaste(probability=0.5))
    settings = {"global_batch_size": 8, "repeat_factor_threshold": 0.9, "locality": 2}
    check_promises(lambda **options: Loader(source, recipe, **settings, **options), workers=True)


class Damaged:
    def __init__(self, source, bad):
        self.source, self.bad = source, bad

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return {**self.source[index], **({"image": b"not a picture"} if index == self.bad else {})}


def test_an_unreadable_extra_record_is_named_or_skipped(shapes):
    recipe = with_step(RECIPES["retinanet"], Mosaic())

    def make(bad, **options):
        return Loader(Damaged(shapes, bad), recipe, global_batch_size=8, **options)

    good = make(None)
    bad = good.builder.plan.other(0, 3, "mosaic", 1, 0)
    assert bad not in good.batch_at(0, local=True)["index"]
    with pytest.raises(DataError, match=f"^record {bad}: "):
        make(bad).batch_at(0, local=True)
    first, *_ = check_promises(lambda **options: make(bad, on_error="skip", **options), steps=2)
    assert first["valid"].all()
    assert not np.array_equal(first["images"][3], good.batch_at(0, local=True)["images"][3])


def test_what_cannot_work_is_refused_when_the_loader_is_made(shapes):
    bare = [{key: value for key, value in shapes[0].items() if key != "masks"}]
    for source, recipe, reason in [
        (bare, with_step(RECIPES["retinanet"], CopyPaste()), "by their masks, but this dataset has only"),
        *((shapes, recipe.insert(Mosaic()), 'after="resize"') for recipe in RECIPES.values()),
    ]:
        with pytest.raises(ConfigError, match=reason):
            Loader(source, recipe, global_batch_size=8)
    with pytest.raises(ConfigError, match="runs backwards"):
        Mosaic(scale_range=(1, 0.5))


def test_copy_paste_leaves_the_batchs_form_alone(shapes):
    for recipe in RECIPES.values():
        plain, pasting = (
            Loader(shapes, each, global_batch_size=8) for each in (recipe, with_step(recipe, CopyPaste()))
        )
        assert pasting.element_specs == plain.element_specs


def test_a_config_file_inserts_both(shapes, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "base: mask_rcnn\nimage_size: 128\ngt_mask_size: 14\ninsert:\n"
        "  - {transform: {Mosaic: {until_step: 5}}, after: resize}\n  - {transform: CopyPaste, after: mosaic}\n"
    )
    loader = jaxinput.load(path, data=shapes, global_batch_size=8)
    recipe = RECIPES["mask_rcnn"].insert(Mosaic(until_step=5), after="resize").insert(CopyPaste(), after="mosaic")
    assert_same(loader.batch_at(1, local=True), Loader(shapes, recipe, global_batch_size=8).batch_at(1, local=True))
    assert "mosaic" not in [step.name for step in loader.recipe.transforms("eval")]
