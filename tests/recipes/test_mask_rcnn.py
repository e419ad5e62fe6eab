import collections
import io
import json

import grain
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pycocotools import mask as coco_mask

import jaxinput
from jaxinput import ConfigError, DataError
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.recipes import MaskRCNN
from tests.parity.replay import one_device
from tests.promises import assert_same, check_promises

SMALL = {"min_level": 3, "max_level": 5, "anchor_scale": 3, "gt_mask_size": 12, "max_instances_per_image": 8}
SIDES = {"image_size": (96, 160), "short_side_image_size": 90, "long_side_max_image_size": 130}
SIZES = {"square": {"image_size": 128}, "fit": {"image_size": (100, 120)}, "short_crop": SIDES, "short_long": SIDES}


def small(resize="square", **settings):
    return MaskRCNN(resize=resize, **SMALL | SIZES[resize] | settings)


def load(source, recipe, size=1, **options):
    return jaxinput.Loader(source, recipe, global_batch_size=size, sharding=one_device(), **options)


def batches(loader, steps=None):
    return [loader.batch_at(step, local=True) for step in range(steps or loader.num_steps)]


def row_of(example, recipe, mode="eval"):
    return {key: value[0] for key, value in load([example], recipe, mode=mode).batch_at(0, local=True).items()}


def example_of(height=60, width=80, boxes=((10, 20, 50, 60),)):
    """White objects on black, each the lower left half of its box."""
    y, x = np.mgrid[:height, :width] + 0.5
    masks = np.array([(y < d) & (x > b) & ((y - a) * (e - b) > (x - b) * (d - a)) for a, b, d, e in boxes])
    image = np.repeat(masks.any(axis=0)[..., None], 3, axis=2) * np.uint8(255)
    return {"image": image, "boxes": np.array(boxes, float), "classes": np.arange(len(boxes)) + 2, "masks": masks}


def joined(batch, name, width):
    levels = [batch[key] for key in sorted(batch) if key.startswith(name)]
    return np.concatenate([level.reshape(len(level), -1, width) for level in levels], axis=1)


def test_promises_hold_with_two_canvases(shapes):
    recipe = small("short_crop", jitter_min=0.7, jitter_max=1.4, dtype="bfloat16")
    seen = check_promises(lambda **options: jaxinput.Loader(shapes, recipe, global_batch_size=8, **options), steps=4)
    assert {batch["images"].shape[1:3] for batch in seen} == set(recipe.canvases)
    assert {key for key, value in seen[0].items() if value.dtype.name == "bfloat16"} == {"images"}


@pytest.mark.parametrize(
    ("preset", "canvases", "mask_size"),
    [
        ("mask_rcnn", [(1024, 1024)], 112),
        ("mask_rcnn_fit", [(1024, 1024)], 112),
        ("mask_rcnn_short_crop", [(896, 1408), (1408, 896)], 224),
        ("mask_rcnn_short_long", [(832, 1344), (1344, 832)], 112),
        ("faster_rcnn", [(1024, 1024)], None),
    ],
)
def test_presets(shapes, preset, canvases, mask_size):
    specs = jaxinput.load(preset, data=shapes, global_batch_size=8).element_specs
    assert [spec["images"].shape[1:3] for spec in specs] == canvases
    assert (specs[0]["cropped_gt_masks"].shape[-1] - 4 if "cropped_gt_masks" in specs[0] else None) == mask_size


def test_a_bucket_smaller_than_a_batch_is_drawn_as_often_as_the_other():
    source = [example_of(*((80, 60) if index in (3, 7) else (60, 80))) for index in range(14)]
    loader = load(source, small("short_long", include_mask=False), 4)
    counts = collections.Counter()
    for batch in batches(loader, 35):
        landscape = batch["image_info"][:, 3] < batch["image_info"][:, 4]
        assert batch["valid"].all()
        assert (landscape == (batch["images"].shape[1:3] == (96, 160))).all()
        counts.update(batch["index"].tolist())
    assert counts == dict.fromkeys(range(14), 10)


def test_evaluation_gives_each_record_once_and_pads_with_no_targets(shapes):
    seen = batches(load(shapes, small("short_long"), 8, mode="eval"))
    heights, widths = shapes.image_sizes().T
    order = [index for batch in seen for index in batch["index"][batch["valid"]]]
    assert order == [*np.flatnonzero(heights < widths), *np.flatnonzero(heights >= widths)]
    padding = next({key: value[-1] for key, value in batch.items()} for batch in seen if not batch["valid"].all())
    for key in ("score_targets_3", "gt_boxes", "gt_classes", "cropped_gt_masks", "source_ids"):
        assert (padding[key] == -1).all()
    assert not padding["box_targets_3"].any()


def test_element_specs_list_each_shape_once(shapes):
    loader = load(shapes, small("short_crop"), 2)
    assert [spec["score_targets_5"].shape for spec in loader.element_specs] == [(2, 3, 5, 3), (2, 5, 3, 3)]
    with pytest.raises(ConfigError, match="element_specs"):
        _ = loader.element_spec
    merged = load(shapes, small("short_long", merge_rows=True, space_to_depth=2, layout="HWNC"), 2)
    assert merged.element_spec["images"].shape == (48 * 80, 2, 12)
    assert len(load([example_of()], small("short_long")).element_specs) == 1


def test_a_nearly_square_image_keeps_its_orientation():
    row = row_of(example_of(300, 301), small("short_long"))
    assert row["image_info"][0] == row["image_info"][1]
    assert row["images"].shape == (96, 160, 3)
    assert row_of(example_of(80, 80), small("short_long"))["images"].shape == (160, 96, 3)


def test_an_unreadable_record_makes_no_bucket_of_its_own():
    source = [example_of(), {**example_of(), "image": b"not an image"}, example_of()]
    (batch,) = batches(load(source, small("short_long"), 3, mode="eval", on_error="skip"))
    assert batch["valid"].tolist() == [True, False, True]


@pytest.mark.parametrize("resize", SIZES)
def test_targets_and_masks_sit_on_the_objects(resize):
    jitter = {"jitter_min": 0.8, "jitter_max": 1.5} if resize in ("square", "short_crop") else {}
    recipe = small(resize, mean_rgb=0, stddev_rgb=255, keep=["boxes"], **jitter)
    for batch in batches(load([example_of(), example_of(90, 64)], recipe, 2), 4):
        anchors = recipe.anchors_for(batch["images"].shape[1:3])
        decoded = recipe.decode_boxes(joined(batch, "box_targets", 4), anchors)
        assert_allclose(recipe.original_boxes(batch["boxes"], batch)[:, 0], batch["gt_boxes"][:, 0], rtol=1e-6)
        for row, scores in enumerate(joined(batch, "score_targets", 1)[..., 0]):
            box = batch["boxes"][row, 0]
            assert (scores == 1).any()
            assert np.abs(decoded[row, scores == 1] - box).max() < 1e-3
            y, x = (np.linspace(box[axis], box[axis + 2] - 1, 12).round().astype(int) for axis in (0, 1))
            picture, mask = batch["images"][row, :, :, 0][y][:, x], batch["cropped_gt_masks"][row, 0, 2:-2, 2:-2]
            assert np.abs(picture - mask).mean() < 0.17 < 0.3 < np.abs(picture - mask[:, ::-1]).mean()


def test_every_encoding_of_a_mask_gives_the_same_crop():
    polygons = [[20, 10, 60.5, 18, 41, 50], [50, 40, 60, 40, 60, 50]]
    mask, file = decode_mask(polygons, 60, 80), io.BytesIO()
    Image.fromarray(mask * 200).save(file, "PNG")
    rle = coco_mask.encode(np.asfortranarray(mask))
    masks = [mask, polygons, json.dumps(polygons).encode(), file.getvalue(), rle]
    example = {**example_of(boxes=[(10, 20, 50, 60)] * 5), "masks": masks}
    first, *others = row_of(example, small())["cropped_gt_masks"][:5]
    assert 0.3 < first[2:-2, 2:-2].mean() < 0.7
    assert_array_equal(others, [first] * 4)


def test_a_box_that_ends_at_the_edge_loses_no_row_or_column():
    boxes = [(start, start, 61, 83) for start in np.linspace(0, 50, 100)]
    example = {**example_of(61, 83, boxes), "masks": np.ones((100, 61, 83), bool)}
    masks = row_of(example, small("short_long", max_instances_per_image=100))["cropped_gt_masks"]
    assert_array_equal(masks, np.pad(np.ones((100, 12, 12)), [(0, 0), (2, 2), (2, 2)]))


def test_instances_past_the_table_still_give_targets():
    example = example_of(boxes=[(4, 4, 30, 30), (30, 40, 58, 70), (2, 44, 26, 78)])
    whole, cut = row_of(example, small()), row_of(example, small(max_instances_per_image=2))
    tables = ("gt_boxes", "gt_classes", "groundtruth_data", "cropped_gt_masks")
    assert_same(cut, whole | {key: whole[key][:2] for key in tables})
    with pytest.raises(DataError, match="max_instances_per_image=2"):
        row_of(example, small(max_instances_per_image=2, strict_instances=True))


@pytest.mark.parametrize("resize", SIZES)
@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 2)])
def test_slivers(resize, size):
    row = row_of({**example_of(*size, [(0, 0, *size)]), "masks": [np.ones(size)]}, small(resize))
    assert row["gt_classes"][0] == 2
    assert row["cropped_gt_masks"][0].max() == 1


def test_faster_rcnn_decodes_no_mask_and_changes_nothing_else():
    example = example_of()
    expected = {key: value for key, value in row_of(example, small()).items() if key != "cropped_gt_masks"}
    example["masks"] = [b"damaged"]
    assert_same(row_of(example, small(include_mask=False)), expected)
    with pytest.raises(DataError, match="record 0"):
        row_of(example, small())


def test_prediction_needs_only_images():
    row = row_of({"image": example_of()["image"]}, small(), "predict")
    assert row["image_info"].tolist() == [96, 128, 0.625, 60, 80]
    assert (row["groundtruth_data"][:, 6] == -1).all()


@pytest.mark.parametrize("resize", ["square", "short_long"])
def test_a_step_that_changes_nothing_may_go_anywhere(resize):
    recipe, example = small(resize), example_of()
    expected = row_of(example, recipe, "train")
    for step in recipe.transforms("train"):
        row = row_of(example, recipe.insert(lambda example: example, after=step.name), "train")
        for key, value in expected.items():
            assert_allclose(row[key], value, rtol=0, atol=1e-5 * (key == "images"), err_msg=f"{key}, {step.name}")


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_users_change_to_the_masks_reaches_the_crops(place):
    recipe = small("short_long").insert(lambda each: {**each, "masks": each["masks"] * 0}, **{place: "resize"})
    assert not row_of(example_of(), recipe)["cropped_gt_masks"][0].any()


def test_an_image_that_a_step_turns_still_fits_its_buckets_canvas():
    turn = jaxinput.transforms.Apply(np.rot90, key="image")
    row = row_of(example_of(), small("short_long").insert(turn, after="decode"), "predict")
    assert row["images"].shape == (96, 160, 3)
    assert row["image_info"][:2].tolist() == [96, 72]


def test_the_transforms_work_in_a_plain_grain_chain():
    recipe, dataset = small("short_long"), grain.MapDataset.source([example_of(90, 64)]).seed(0)
    result = dataset.apply([*recipe.transforms("eval"), jaxinput.transforms.Render()])[0]
    row = row_of(example_of(90, 64), recipe)
    assert_array_equal(result["image"], row["images"])
    assert_array_equal(result["cropped_gt_masks"], row["cropped_gt_masks"])


@pytest.mark.parametrize(
    ("recipe", "mode"), [(small("short_long", merge_rows=True), "eval"), (small(jitter_max=2), "train")]
)
def test_compact_batches_finish_to_the_dense_ones(shapes, recipe, mode):
    dense, compact = (load(shapes, recipe, 24, mode=mode, compact=compact, max_steps=2) for compact in (False, True))
    finish = jax.jit(compact.finish)
    for expected, batch in zip(batches(dense), batches(compact), strict=True):
        kinds = {key: batch[key].dtype.name for key in ("images", "cropped_gt_masks", "anchor_matches")}
        assert kinds == {"images": "uint8", "cropped_gt_masks": "uint8", "anchor_matches": "int8"}
        finished = finish(batch)
        assert finished.keys() == expected.keys()
        for key, value in expected.items():
            tolerance = {"images": 1 / 57, "cropped_gt_masks": 2e-3}.get(key, 1e-5 * key.startswith("box_targets"))
            assert_allclose(finished[key], value, rtol=0, atol=tolerance, strict=True, err_msg=key)
        whole = np.isin(expected["cropped_gt_masks"], (-1, 0, 1))
        assert_array_equal(np.asarray(finished["cropped_gt_masks"])[whole], expected["cropped_gt_masks"][whole])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": 1000}, "not a multiple"),
        ({"image_size": (512, 1024)}, "square image_size"),
        ({"resize": "short_long", "image_size": (1344, 832)}, "canvas of landscape"),
        ({"resize": "short_crop", "image_size": 1024}, "cannot hold"),
        ({"resize": "short_long", "short_side_image_size": 1340}, "Swap"),
        ({"resize": "fit", "jitter_max": 2}, "no scale jitter"),
        ({"short_side_image_size": 600}, "image_size alone"),
        ({"jitter_min": 2}, "Swap"),
        ({"rpn_negative_overlap": 0.8}, "above rpn_positive_overlap"),
        ({"rpn_fg_fraction": 1.5}, "rpn_fg_fraction"),
        ({"gt_mask_size": 1}, "gt_mask_size"),
        ({"space_to_depth": 3}, "does not divide"),
        ({"train_scale_min": 0.5}, "jitter_min"),
        ({"style": "split"}, "both styles"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        MaskRCNN(**settings)


def test_decoding_boxes_of_two_canvases_needs_the_anchors():
    recipe = small("short_long")
    with pytest.raises(ConfigError, match="anchors_for"):
        recipe.decode_boxes(np.zeros((len(recipe.anchors), 4)))


def test_masks_are_refused_of_a_dataset_without_any(tmp_path):
    path = jaxinput.write_shapes(tmp_path, 2, image_sides=(96, 160), object_sides=(16, 64))
    data = json.loads((tmp_path / "annotations.json").read_text())
    for annotation in data["annotations"]:
        annotation["segmentation"] = []
    (tmp_path / "annotations.json").write_text(json.dumps(data))
    source = jaxinput.open_source(path)
    with pytest.raises(ConfigError, match="include_mask=False"):
        load(source, small())
    assert load(source, small(include_mask=False)).batch_at(0)["gt_classes"].max() > 0
    assert load(source, small(), mode="predict").num_steps == 2
    with pytest.raises(DataError, match="include_mask=False"):
        row_of({key: value for key, value in example_of().items() if key != "masks"}, small())
