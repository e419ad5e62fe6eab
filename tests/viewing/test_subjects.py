"""Sources, batches that the user holds, and the recipes without boxes."""

import numpy as np
import pytest

import jaxinput
from jaxinput import ConfigError, Loader, recipes
from tests.transforms.scenes import COLOURS, SCENES
from tests.viewing.test_page import NAME, Parsed

NAMES = {1: "red", 2: "green", 3: "yellow", 4: "pink"}
SOURCE = type("Named", (list,), {"class_names": NAMES})(
    {**scene, "label_map": scene["parts"], "depth": scene["parts"], "label": n % 5, "text": [NAME, f"scene {n}"]}
    for n, scene in enumerate(SCENES)
)


def cards(*arguments, **options):
    return jaxinput.show(*arguments, **options)._batches[0].cards


def switches(report):
    return {each["value"]: "checked" in each for tag, each in Parsed(report.html()).elements if tag == "input"}


def test_a_source_is_drawn_as_it_is_stored():
    broken = {"image": b"junk"}
    first, second = cards([SOURCE[0], broken])
    np.testing.assert_array_equal(first.picture, SCENES[0]["image"])
    np.testing.assert_array_equal(first.instances.boxes, SCENES[0]["boxes"])
    assert first.masks is not None
    assert "scene 0" in first.detail
    assert second.detail.startswith("record 1: ")
    (large,) = cards([{"image": np.zeros((1600, 800, 3), np.uint8), "boxes": [[0, 0, 800, 800]], "classes": [1]}])
    assert (large.canvas, large.instances.boxes.tolist()) == ((800, 400), [[0, 0, 400, 400]])
    assert any(NAME in text for text in Parsed(jaxinput.show(SOURCE).html()).texts)


@pytest.mark.parametrize("settings", [{}, {"layout": "NCHW", "space_to_depth": 2}, {"layout": "HWCN", "compact": True}])
def test_a_batch_with_its_loader_is_drawn_as_its_step_is(settings, shapes):
    loader = jaxinput.load("efficientdet_d0", data=shapes, image_size=128, global_batch_size=8, **settings)
    expected, batch = jaxinput.show(loader, 2).sheet().tobytes(), loader.batch_at(2)
    for given in (batch, loader.finish(batch)):
        assert jaxinput.show(loader, given).sheet().tobytes() == expected


def test_a_bare_batch_is_drawn_or_refused():
    images, boxes = np.stack([SCENES[0]["image"]] * 2), np.stack([SCENES[0]["boxes"]] * 2)
    _, card = cards({"images": images, "boxes": boxes, "classes": np.ones(boxes.shape[:2], int)})
    np.testing.assert_array_equal(card.picture, images[1])
    np.testing.assert_array_equal(card.instances.boxes, boxes[1])
    with pytest.raises(ConfigError, match="Give its loader too"):
        jaxinput.show({"images": images.transpose(0, 3, 1, 2)})
    with pytest.raises(ConfigError, match="Only a Loader has steps"):
        jaxinput.show(SOURCE, 3)


@pytest.mark.parametrize("settings", [{}, {"reduce_zero_label": True, "ignore_value": -1}, {"task": "panoptic"}])
def test_each_region_is_covered_and_named(settings):
    loader = Loader(SOURCE, recipes.Segmentation(image_size=96, **settings), global_batch_size=8, mode="eval")
    for card in cards(loader, rows=range(3)):
        assert len(card.tags) >= 2
        for text, top, left, _ in card.tags:
            assert NAMES[COLOURS.tolist().index(list(card.picture.getpixel((left, top))))] == text
            assert card.masks.getpixel((left, top))[3]
        assert not card.masks.getpixel((0, 0))[3]


def test_depth_views_and_captions_are_drawn():
    def first(preset, **settings):
        return cards(jaxinput.load(preset, data=SOURCE, global_batch_size=8, **settings), rows=range(1))[0]

    assert first("depth").masks is not None
    assert first("clip", mode="eval", eval_caption=1).detail == "scene 0 · 9 tokens"
    assert first("dino", image_size=64, local_size=30).canvas == (64 + 2 + 62, 130)
    central = first("simclr", mode="eval", image_size=64, crop_fraction=1)
    assert np.mean((np.asarray(central.picture)[:, :, None] == COLOURS).all(axis=-1).any(axis=-1)) > 0.5


def test_captions_that_a_source_gives_only_on_request_are_drawn(shared):
    source = jaxinput.open_source(shared / "data/coco/captions.json")
    card = cards(jaxinput.load("clip", data=source, mode="eval", global_batch_size=8), rows=range(1))[0]
    assert card.detail.startswith(source[0]["text"][0][:20])


def test_mixed_rows_are_drawn_mixed():
    loader = jaxinput.load("deit", data=SOURCE, global_batch_size=8, image_size=32, num_classes=5)
    for card, expected in zip(cards(loader), cards(loader, loader.batch_at(0)), strict=True):
        assert (card.picture.tobytes(), card.detail) == (expected.picture.tobytes(), expected.detail)


def test_the_page_starts_with_only_the_boxes_or_else_with_everything():
    assert switches(jaxinput.show(SOURCE)) == {"boxes": True, "names": False, "masks": False}
    assert switches(jaxinput.show(Loader(SOURCE, recipes.Segmentation(image_size=32), global_batch_size=8))) == {
        "names": True,
        "masks": True,
    }
