"""The right result for each fault of the reference reader, and for bad boxes."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput import ConfigError, DataError
from jaxinput.recipes import EfficientDet, RetinaNet
from tests.parity.replay import one_device

STILL = {"image_size": 64, "jitter_min": 1, "jitter_max": 1, "input_rand_hflip": False}


def example(boxes, classes=None, size=(64, 64), **fields):
    classes = range(1, len(boxes) + 1) if classes is None else classes
    return {"image": np.zeros((*size, 3), np.uint8), "boxes": boxes, "classes": list(classes), **fields}


def run(record, mode="train", kind=EfficientDet, **settings):
    """The record's row, and the counters."""
    before = copy.deepcopy(record)
    recipe = kind(**STILL | settings)
    with iter(jaxinput.Loader([record], recipe, global_batch_size=1, mode=mode, sharding=one_device())) as iterator:
        row = {key: np.asarray(value)[0] for key, value in next(iterator).items()}
    np.testing.assert_equal(record, before)
    return row, iterator.counters


def classes_matched(row):
    return {value + 1 for key in row if key.startswith("cls_targets") for value in row[key].ravel() if value >= 0}


def test_all_instance_fields_are_filtered_alike():
    boxes = [[1, 1, 20, 20], [5, 5, 5, 9], [30, 30, 60, 50]]
    record = example(boxes, is_crowd=[1, 0, 0], areas=[10, 20, 30], track=np.array([[1, 2], [3, 4], [5, 6]]))
    row, _ = run(record, instance_keys=["track"], max_instances_per_image=2)
    assert row["groundtruth_data"].tolist() == [[30, 30, 60, 50, 0, 30, 3], [-1, -1, -1, -1, 0, -1, -1]]
    assert row["track"].tolist() == [[5, 6], [-1, -1]]
    assert run(record, "eval")[0]["groundtruth_data"][:3, 4].tolist() == [1, 0, 0]


def test_bad_boxes_are_clipped_or_dropped_counted_and_warned_of_once(caplog):
    boxes = [[-0.2, 8, 30, 64.2], [9, 9, 3, 20], [1, 1, np.nan, 5], [1, 1, np.inf, 5], [70, 0, 90, 9], [5, 5, 5, 9]]
    row, counters = run(example(boxes))
    assert row["groundtruth_data"][:2, :4].tolist() == [[0, 8, 30, 63], [-1] * 4]
    assert classes_matched(row) == {1}
    assert counters == {"boxes_clipped": 1, "boxes_dropped": 5}
    assert len(caplog.messages) == 2
    assert all(message.startswith("record 0: ") for message in caplog.messages)
    assert "(x, y, width, height)" in caplog.text


def test_an_image_without_objects_is_all_background():
    row, _ = run(example([]))
    assert (row["cls_targets_3"] == -1).all()
    assert not row["box_targets_3"].any()
    assert row["mean_num_positives"] == 0


def test_a_full_table_fits_and_targets_use_what_is_cut():
    boxes = [[0, 0, 30, 30], [32, 32, 62, 62], [0, 32, 30, 62]]
    assert run(example(boxes), max_instances_per_image=3, strict_instances=True)[1] == {}
    row, counters = run(example(boxes), max_instances_per_image=2)
    assert row["groundtruth_data"][:, 6].tolist() == [1, 2]
    assert classes_matched(row) == {1, 2, 3}
    assert counters == {"instances_cut": 1}
    with pytest.raises(DataError, match=r"record 0: 3 instances do not fit max_instances_per_image=2. Set it to 3"):
        run(example(boxes), max_instances_per_image=2, strict_instances=True)


def test_a_missing_area_is_the_boxes_own_in_original_pixels():
    assert run(example([[10, 20, 110, 70]], size=(200, 300)))[0]["groundtruth_data"][0, 5] == 5000


def test_a_sliver_keeps_one_pixel():
    row, _ = run(example([[0, 0, 1, 3000]], size=(1, 3000)), jitter_min=0.001, jitter_max=0.001, mean_rgb=1)
    assert np.count_nonzero(row["images"]) == 3


def test_a_tiny_object_still_gets_its_best_anchor():
    assert run(example([[500, 500, 504, 504]], size=(1024, 1024)))[0]["mean_num_positives"] == 1


def test_masks_follow_the_image(shapes):
    recipe = EfficientDet(image_size=96, include_mask=True, max_instances_per_image=5, jitter_min=0.7, mean_rgb=0)
    batch = jaxinput.Loader(shapes, recipe, global_batch_size=16).batch_at(0, local=True)
    assert (batch["image_masks"].shape, batch["image_masks"].dtype) == ((16, 5, 96, 96), np.float32)
    coloured, masked = np.ptp(batch["images"] * 57.6, axis=-1) > 90, batch["image_masks"].any(axis=1)
    assert (coloured & masked).sum() / (coloured | masked).sum() > 0.9
    assert not batch["image_masks"][batch["groundtruth_data"][..., 6] < 0].any()


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["122.tif", "0016777217"], [122, 16777217]),
        (["a.jpg", "7"], [0, 1]),
        ([10236529664, 5], [0, 1]),
        ([4, "4"], [0, 1]),
    ],
)
def test_ids_are_exact_or_give_way_to_the_index(ids, expected, caplog):
    class Records(list):
        id_at = ids.__getitem__

    loader = jaxinput.Loader(Records([example([])] * 2), EfficientDet(**STILL), global_batch_size=8, mode="eval")
    assert loader.batch_at(0, local=True)["source_ids"][:2].tolist() == expected
    assert len(caplog.messages) == (expected == [0, 1])
    assert [loader.source.id_at(index) for index in range(2)] == ids


def test_prediction_needs_no_annotations():
    row, _ = run({"image": np.zeros((32, 128), np.uint8)}, "predict")
    assert row.keys() == {"images", "image_scales", "source_ids", "valid", "index"}
    assert row["image_scales"] == 2


@pytest.mark.parametrize("dtype", [jnp.bfloat16, "float16"])
def test_narrow_dtypes_round_images_and_box_targets_only(dtype):
    record = example([[3, 3, 40, 50]]) | {"image": np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)}
    wide, narrow = run(record)[0], run(record, dtype=dtype)[0]
    for key, value in wide.items():
        expected = value.astype(dtype) if key.startswith(("images", "box_targets")) else value
        assert_array_equal(narrow[key], expected, strict=True)


@pytest.mark.parametrize("kind", [EfficientDet, RetinaNet])
def test_decoded_targets_sit_on_their_objects(shapes, kind):
    recipe = kind(image_size=128, jitter_min=0.8, jitter_max=1.2, mean_rgb=0, stddev_rgb=1)
    batch = jaxinput.Loader(shapes, recipe, global_batch_size=8).batch_at(0, local=True)
    classes = np.concatenate([batch[f"cls_targets_{level}"].reshape(8, -1) for level in range(3, 8)], axis=1)
    targets = np.concatenate([batch[f"box_targets_{level}"].reshape(8, -1, 4) for level in range(3, 8)], axis=1)
    boxes = recipe.decode_boxes(targets)
    assert_allclose(recipe.decode_boxes(jnp.asarray(targets)), boxes, atol=1e-3)
    whole = (classes >= 0) & (boxes.min(axis=-1) > 1) & (boxes.max(axis=-1) < 126)
    assert whole.sum() > 20
    for row, anchor in np.argwhere(whole):
        top, left, bottom, right = boxes[row, anchor].round().astype(int)
        inside = batch["images"][row, top:bottom, left:right]
        assert (inside[..., classes[row, anchor]] - inside.min(axis=-1) > 90).mean() > 0.4


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (example([[1, 1, 9, 9]], [0]), "class 0 is not valid.*class_offset"),
        (example([[1, 1, 9, 9]], [1, 2]), "1 boxes, but 'classes' has 2"),
        (example([[1, 1, 9]]), r"must be \[N, 4\]"),
        (example(np.ones((100_001, 4))), "limit of 100,000"),
        ({"image": np.zeros((9, 9, 3))}, "needs the field 'boxes'"),
        (example([]) | {"image": b"junk"}, "record 0: "),
    ],
)
def test_bad_examples_are_named(record, message):
    with pytest.raises(DataError, match=message):
        run(record)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (EfficientDet, {"train_scale_min": 0.5}, "Use jitter_min"),
        (EfficientDet, {"imagesize": 5}, "Did you mean 'image_size'"),
        (EfficientDet, {"image_size": "big"}, "WIDTHxHEIGHT"),
        (EfficientDet, {"image_size": 0}, ">= 1"),
        (EfficientDet, {"image_size": 10**5}, "past the limit"),
        (EfficientDet, {"jitter_min": 3}, "above jitter_max"),
        (EfficientDet, {"jitter_max": float("nan")}, "finite"),
        (EfficientDet, {"anchor_scale": [4, 4]}, "2 entries for 5 levels"),
        (EfficientDet, {"dtype": "int8"}, "'float32', 'bfloat16', 'float16'"),
        (RetinaNet, {"image_size": 600}, r"image_size=\(640, 640\)"),
        (RetinaNet, {"unmatched_threshold": 0.6}, "above matched_threshold"),
    ],
)
def test_bad_settings_are_refused_with_the_way_out(kind, settings, message):
    with pytest.raises(ConfigError, match=message):
        kind(**settings)


def test_every_form_of_a_size_and_an_aspect_is_accepted():
    forms = [((48, 80), (1.4, 0.7)), ([48, 80], [1.4, 0.7]), ("80X48", np.array([1.4, 0.7]))]
    rows = [run(example([[3, 3, 40, 50]]), image_size=size, aspect_ratios=[1, pair])[0] for size, pair in forms]
    assert rows[0]["images"].shape == (48, 80, 3)
    np.testing.assert_equal(rows[1:], rows[:1] * 2)
