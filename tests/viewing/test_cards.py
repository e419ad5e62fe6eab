"""What is drawn, on shapes, whose classes 1, 2 and 3 are red, green and blue."""

import dataclasses

import numpy as np
import pytest

import jaxinput
from jaxinput import ConfigError, Loader, recipes
from jaxinput import transforms as t
from tests.transforms.scenes import FIELDS, SCENES, found_by_colour, rows_of

STILL = {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}
DETECTORS = {
    "efficientdet": recipes.EfficientDet(
        image_size=128, jitter_min=0.8, jitter_max=1, include_mask=True, scale_range=True, max_instances_per_image=6
    ),
    "retinanet_without_a_table": recipes.RetinaNet(image_size=128, resize="fit"),
    "ssd": recipes.SSD(label_order="cell_major", class_ids=(3, 1, 2), min_ious=(), **STILL),
    "mask_rcnn": recipes.MaskRCNN(
        resize="short_long", image_size=(128, 192), short_side_image_size=120, long_side_max_image_size=180
    ),
}


def cards(loader, step=0, **options):
    return [card for batch in jaxinput.show(loader, step, **options)._batches for card in batch.cards]


def painted(card, name):
    pixels, channel = np.asarray(card.picture, int), ["circle", "square", "triangle"].index(name)
    return pixels[..., channel] - np.delete(pixels, channel, axis=-1).max(axis=-1) > 50


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("name", DETECTORS)
def test_boxes_names_masks_and_decoded_targets_sit_on_their_objects(shapes, name, mode):
    loader = Loader(shapes, DETECTORS[name], global_batch_size=8, mode=mode)
    for card, index in zip(cards(loader, 1), loader.batch_at(1, local=True)["index"], strict=True):
        assert card.where == shapes.locate(index)
        assert sorted(tag.text for tag in card.tags) == sorted(shapes.class_names[c] for c in shapes[index]["classes"])
        for tag in card.tags:
            (box,) = card.instances.boxes[(card.instances.boxes[:, :2] == (tag.top, tag.left)).all(axis=1)]
            top, left, bottom, right = box.round().astype(int).clip(0)
            inside = painted(card, tag.text)[top:bottom, left:right]
            assert inside.mean() > 0.35 and inside.any(axis=0).mean() > 0.8 and inside.any(axis=1).mean() > 0.8
        if name in ("efficientdet", "mask_rcnn"):
            masked = np.asarray(card.masks)[..., 3] > 0
            objects = sum(painted(card, each) for each in shapes.class_names.values()) > 0
            assert (masked & objects).sum() > 0.8 * (masked | objects).sum()
        if (name, mode) != ("ssd", "eval"):
            assert len(card.anchors.boxes) >= len(card.targets.boxes) == len(card.instances.boxes)
            apart = np.abs(card.targets.boxes[:, None] - card.instances.boxes).max(axis=2)
            assert apart.min(axis=1).max() < 0.01
            np.testing.assert_array_equal(card.targets.classes, card.instances.classes[apart.argmin(axis=1)])


def test_a_step_shows_that_steps_pixels_and_positives(shapes):
    loader = Loader(shapes, recipes.EfficientDet(image_size=128), global_batch_size=16, seed=5)
    batch, shown = loader.batch_at(123_456, local=True), cards(loader, 123_456, rows=range(9, 99))
    assert len(shown) == 7
    for row, card in enumerate(shown, 9):
        pixels = batch["images"][row] * loader.recipe.stddev_rgb + loader.recipe.mean_rgb
        np.testing.assert_allclose(card.picture, pixels, atol=0.501)
        positive = np.concatenate([batch[f"cls_targets_{level}"][row].ravel() for level in range(3, 8)]) >= 0
        np.testing.assert_array_equal(card.anchors.boxes, loader.recipe.anchors.boxes[positive])


@pytest.mark.parametrize("name", DETECTORS)
def test_layouts_dtypes_and_compact_batches_are_drawn_alike(shapes, name):
    recipe = dataclasses.replace(
        DETECTORS[name], layout="HWCN", space_to_depth=2, merge_rows=True, transpose_labels=True, dtype="bfloat16"
    )
    plain = cards(Loader(shapes, DETECTORS[name], global_batch_size=8), rows=range(3))
    for a, b in zip(
        plain, cards(Loader(shapes, recipe, global_batch_size=8, compact=True), rows=range(3)), strict=True
    ):
        # scale_range on top of the usual normalisation leaves bfloat16 a step of 29 grey levels.
        np.testing.assert_allclose(np.int32(a.picture), np.int32(b.picture), atol=30 if name == "efficientdet" else 1)
        np.testing.assert_array_equal(a.anchors.boxes, b.anchors.boxes)
        np.testing.assert_allclose(a.targets.boxes, b.targets.boxes, atol=0.5)


def test_labels_padding_rows_and_a_users_own_scale_are_shown():
    class Pictures(list):
        class_names = {0: "dark", 1: "light"}  # noqa: RUF012

    source = Pictures({"image": np.full((8, 8, 3), 200 * n, np.uint8), "label": n} for n in (0, 1))
    recipe = recipes.Classification(image_size=8)
    shown = cards(Loader(source, recipe, global_batch_size=8, mode="eval"), rows=range(3))
    assert [card.detail for card in shown] == ["dark", "light", "padding"]
    loader = Loader(source, recipe.insert(t.SoftLabels(num_classes=2)).insert(t.CutMix()), global_batch_size=8)
    for card in cards(loader):
        assert f"light ({np.mean(card.picture) / 200:.0%})" in card.detail or card.detail == "dark (100%)"
    ramp = [{"image": np.linspace(-1, 1, 16).reshape(4, 4)}]
    np.testing.assert_array_equal(
        np.array(cards(Loader(ramp, [], global_batch_size=8))[0].picture)[..., 1].ravel(), range(0, 256, 17)
    )


def test_video_shows_its_frames_and_a_spectrogram_both_channels():
    video = np.arange(31, dtype=np.uint8)[:, None, None, None] * np.ones((20, 20, 3), np.uint8)
    (card,) = cards(
        Loader([{"video": video, "label": 0}], recipes.VideoClips(crop_size=16), global_batch_size=8), rows=range(1)
    )
    assert [(tag.text, card.picture.getpixel((tag.left, tag.top))) for tag in card.tags] == [
        (str(frame), (frame,) * 3) for frame in range(0, 31, 2)
    ]
    wave = np.sin(2 * np.pi * 2000 * np.arange(2000) / 16000).astype(np.float32)
    recipe = recipes.Spectrogram(data_type="phase", audio_length=2000, spec_shape=(64, 64), data_normalizer="none")
    (card,) = cards(Loader([{"audio": wave, "sample_rate": 16000}], recipe, global_batch_size=8), rows=range(1))
    assert [tag.text for tag in card.tags] == ["log magnitude", "phase"]
    assert card.canvas == (64, 130)
    # 2 kHz is a quarter of the way up.
    assert np.asarray(card.picture, int)[:, 30].sum(axis=1).argmax() == 48


def test_what_cannot_be_shown_is_refused(shapes, tmp_path):
    loader = Loader(
        shapes,
        [t.Decode(), t.ScaleJitter(image_size=32), t.Pad(image_size=32), lambda e: {"image": e["image"]}],
        global_batch_size=8,
        mode="eval",
    )
    for call, reason in [
        (lambda: jaxinput.show(loader, 5), "has the steps 0 to 4"),
        (lambda: jaxinput.show(loader, -1), "step=-1 is not valid"),
        (lambda: jaxinput.show(loader, rows=range(8, 16)), "rows 0 to 7"),
        (lambda: jaxinput.show({"images": None}), "no images, videos or spectrograms"),
        (lambda: jaxinput.show(loader).save(tmp_path / "notes.txt"), "ends in .html or .png"),
        (lambda: jaxinput.show(loader).sheet(columns=100), "do not suit a width"),
        (lambda: jaxinput.show(Loader([{"label": 1}], [], global_batch_size=8)), "no image, video or spectrogram"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            call()


@pytest.mark.parametrize("key", ["parts", "heat", "tips"])
def test_a_field_is_drawn_by_its_kind(key):
    recipe = recipes.RetinaNet(image_size=128, fields={key: FIELDS[key]})
    loader = Loader(SCENES, recipe, global_batch_size=8)
    card, row = cards(loader)[0], rows_of(loader.batch_at(0, local=True))[0]
    drawn, objects = np.asarray(card.masks)[..., 3] > 0, found_by_colour(row["images"]) > 0
    if key == "heat":
        bright = np.asarray(card.masks)[96:, 96:, :3].sum(axis=2) > 150
        assert (drawn.sum(), (bright == objects[2::4, 2::4]).mean() > 0.9) == (32 * 32, True)
    else:
        assert drawn[objects].sum() > 0.9 * drawn.sum() > (0.8 * objects.sum() if key == "parts" else 50)
