"""SSD against the MLPerf readers' recorded outputs, at the recordings' tolerances."""

import json
import re
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput.ops import boxes as box_ops
from jaxinput.ops import codecs, colour_jitter
from jaxinput.ops.image import PLAIN
from jaxinput.recipes import SSD
from jaxinput.transforms import RandomIoUCrop
from tests.parity.replay import Pinned, one_device, recorded_example, replay

WHOLE = 0.99  # The draw that ends the crop's search with the whole image.
BLANK = np.zeros((8, 8, 3), np.uint8)


@pytest.fixture
def golden(recording):
    return lambda name: dict(np.load(recording(f"ssd/{name}.npz")))


def recipe_of(case, **settings):
    return SSD(**({} if case["variant"] == "v0.5" else {"mean_rgb": 0, "stddev_rgb": 255}), **settings)


def window_draws(windows):
    """The uniform numbers from which the crop makes these candidates."""
    windows = np.asarray(windows, np.float64).reshape(-1, 4)
    sides = windows[:, 2:] - windows[:, :2]
    return np.hstack([(sides - 0.3) / 0.7, windows[:, :2] / (1 - sides)]).ravel().tolist()


def blank_example(fractions):
    return {"image": BLANK, "boxes": box_ops.to_pixels(fractions, 8, 8), "classes": np.arange(len(fractions)) + 1}


def assert_image(image, case):
    assert_array_equal(image.shape, case["image_shape"])
    assert_allclose(image[case["image_rows"]][:, case["image_cols"]], case["image_sample"], rtol=0, atol=1e-4)
    assert_allclose(image.mean((0, 1), np.float64), case["image_mean"], rtol=0, atol=2e-4)


def assert_labels(row, case, prefix=""):
    index = case[f"{prefix}pos_index"]
    assert_array_equal(np.flatnonzero(row["classes"]), index)
    assert_array_equal(row["classes"][index], case[f"{prefix}pos_classes"])
    assert_allclose(row["boxes"][index], case[f"{prefix}pos_boxes"], rtol=0, atol=1e-4)
    assert not np.delete(row["boxes"], index, axis=0).any()
    assert row["num_matched_boxes"] == len(index)


def test_the_class_map_of_the_real_coco(golden, coco):
    assert_array_equal(SSD().original_classes(np.arange(81), coco), golden("constants")["class_inverse_map"])


def test_constants(golden):
    case, recipe = golden("constants"), SSD()
    boxes = recipe.anchors.boxes
    assert_array_equal(boxes, case["default_boxes"])
    assert_array_equal(SSD(label_order="cell_major").anchors.boxes, boxes[case["cell_major_source"]])
    centred = np.hstack(recipe.box_coder._centred(boxes[:, :2], boxes[:, 2:]))
    assert_allclose(centred, case["default_boxes_centre"], rtol=0, atol=1e-7)
    assert_array_equal(recipe.original_classes(np.arange(81), [{}]), case["class_inverse_map"])
    step = next(step for step in recipe.transforms("train") if step.name == "map_classes")
    for value, expected in list(enumerate(case["class_map"]))[1:]:
        if expected > 0:
            assert step.map({"classes": [value]})["classes"] == [expected]
        else:
            with pytest.raises(jaxinput.DataError, match=f"class id {value} "):
                step.map({"classes": [value]})


@pytest.mark.parametrize("number", range(12))
def test_training(shared, golden, number):
    case = golden(f"train_{number:02}")
    example = recorded_example(shared, case, case["in_shape"][:2])
    assert zlib.crc32(codecs.decode(example["image"]).tobytes()) == case["in_pixels_crc32"]
    example["row"] = np.arange(len(example["boxes"])) + 1
    window = case["crop_window"]
    shifts = [case["brightness"] / 0.25, case["contrast"] - 1, case["saturation"] - 1, case["hue"] / 0.1]
    draws = {
        "resize": [WHOLE] if window.tolist() == [0, 0, 1, 1] else [0.0, *window_draws([window] * 50)],
        "flip": [0.0 if case["flip"] else 0.9],
        "color_jitter": [0.5 + float(shift) for shift in shifts],
    }
    row = replay(example, recipe_of(case, decoded_boxes=True, instance_keys=("row",)), "train", draws)
    assert_image(row["images"], case)
    assert_labels(row, case)
    assert row["num_matched_boxes"] == case["num_matched_boxes"]
    assert_array_equal(np.trim_zeros(row["row"]) - 1, np.flatnonzero(case["crop_kept"]))
    assert_allclose(row["decoded_boxes"][case["pos_index"]], case["pos_decoded"], rtol=0, atol=1e-5)
    assert_allclose(row["decoded_boxes"][case["pos_index"]], case["aug_boxes"][case["pos_gt"]], rtol=0, atol=1e-6)

    recipe = recipe_of(case, decoded_boxes=True, label_order="cell_major")
    turned = replay(example, recipe, "train", draws)
    assert_labels(turned, case, "cell_major_")
    assert_array_equal(turned["decoded_boxes"], row["decoded_boxes"][golden("constants")["cell_major_source"]])
    assert_allclose(recipe.decode_boxes(turned["boxes"]), turned["decoded_boxes"], rtol=0, atol=1e-5)

    unlabelled = replay(example, recipe_of(case).remove("label_anchors").remove("targets_as_boxes"), "train", draws)
    assert_allclose(unlabelled["boxes"] / 300, case["aug_boxes"], rtol=0, atol=1e-6)
    assert_array_equal(unlabelled["classes"], case["aug_classes"])


@pytest.mark.parametrize("number", range(5))
def test_evaluation(shared, golden, number):
    case = golden(f"eval_{number:02}")

    class OneRecord(list):
        def id_at(self, index):
            return str(case["source_id"])

    source = OneRecord([recorded_example(shared, case, case["in_shape"][:2])])
    loader = jaxinput.Loader(source, recipe_of(case), global_batch_size=1, mode="eval", sharding=one_device())
    row = {key: value[0] for key, value in loader.batch_at(0, local=True).items()}
    assert_image(row["images"], case)
    for ours, theirs in [("boxes",) * 2, ("classes",) * 2, ("raw_shape",) * 2, ("source_ids", "out_source_id")]:
        assert_array_equal(row[ours], case[theirs], strict=True)


def test_colour_steps(golden):
    """The recordings are of single steps on pixels below 0, which saturation changes even at a factor of 1."""
    case = golden("colour")
    pixels = case.pop("input")

    def jittered(pixels, **changes):
        amounts = {"brightness": 0, "contrast": 1, "saturation": 1, "hue": 0} | changes
        out = np.empty_like(pixels)
        colour_jitter.jitter(pixels * 255, np.float32(list(amounts.values())), PLAIN, out)
        return out / 255

    assert len(case) == 7
    for name, expected in case.items():
        step, draw = name.split("_")
        lift = np.float32(step != "saturation")  # These steps commute with a shift, which takes every pixel above 0.
        assert_allclose(jittered(pixels + lift, **{step: float(draw)}) - lift, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["duplicate", "tiny", "whole_image", "shared_best", "zero_area"])
def test_labeller(golden, name):
    case = golden("labeler_cases")
    row = replay(blank_example(case[f"{name}_boxes"]), SSD(), "train", {"resize": [WHOLE], "flip": [0.9]})
    assert_labels(row, case, f"{name}_")


def test_crop_rounds(golden):
    case = golden("crop_rounds")
    for k in range(case["num_rounds"]):
        boxes, windows, threshold = case[f"{k}_boxes"], case[f"{k}_candidates"], float(case[f"{k}_threshold"])
        accepted = case[f"{k}_accepted"]
        draws = Pinned([0.0, *window_draws(windows), WHOLE])
        cropped = RandomIoUCrop(image_size=300, min_ious=(threshold,)).random_map(blank_example(boxes), draws)
        assert_array_equal(window_of(cropped), case[f"{k}_window"] if accepted else [0, 0, 1, 1])
        assert_array_equal(cropped["classes"] - 1, np.flatnonzero(case[f"{k}_kept"] | ~accepted))


def window_of(example):
    (top, bottom), (left, right) = example["image"].rows.window, example["image"].columns.window
    return top, left, bottom, right


@pytest.mark.parametrize("k", range(6))
def test_crop_statistics(golden, k):
    case, rng = golden("crop_statistics"), np.random.default_rng(k)
    example, count = blank_example(case[f"{k}_boxes"]), len(case[f"{k}_boxes"])
    crop = next(step for step in SSD().transforms("train") if step.name == "resize")
    windows, kept = np.empty((5000, 4)), np.zeros((5000, count), bool)
    for n in range(5000):
        cropped = crop.random_map(example, rng)
        windows[n], kept[n, cropped["classes"] - 1] = window_of(cropped), True
    whole = (windows == [0, 0, 1, 1]).all(axis=1)
    assert_allclose(whole.mean(), case[f"{k}_no_crop_share"], rtol=0, atol=0.04)
    assert_allclose(kept.mean(axis=0), case[f"{k}_box_kept_share"], rtol=0, atol=0.04)
    counts = np.bincount(kept.sum(axis=1), minlength=count + 1) / 5000
    assert_allclose(counts, case[f"{k}_kept_count_share"], rtol=0, atol=0.04)
    top, left, bottom, right = windows[~whole].T
    aspect = (right - left) / (bottom - top)
    assert aspect.min() > 0.5 and aspect.max() < 2
    measures = {"area": (bottom - top) * (right - left), "aspect": aspect}
    for name, values in (measures | {"centre_y": (top + bottom) / 2, "centre_x": (left + right) / 2}).items():
        shares = (values[:, None] <= case[f"{k}_{name}_q"]).mean(axis=0)
        assert_allclose(shares, case["quantile_levels"], rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("name", "layout", "result"),
    [("n8", "NHWC", "s2d"), ("n9", "NHWC", "s2d"), ("n8", "HWNC", "s2d_transposed"), ("n9", "HWCN", "s2d_transposed")],
)
def test_layouts(golden, name, layout, result):
    case = golden("layouts")
    step = SSD(space_to_depth=2, layout=layout).transforms("train")[-1]
    assert_array_equal(step.finish({"images": case[f"{name}_input"]})["images"], case[f"{name}_{result}"])


def test_signatures(shared):
    """v0.5's training signatures are left out: its `classes` have a further axis."""
    signatures = json.loads((shared / "golden/ssd/stream.json").read_text())["signatures"]
    source = [blank_example(np.float32([[0, 0, 1, 1]]))]
    for case in signatures:
        train, size = case["training"], case["batch_size"]
        if train and case["variant"] == "v0.5":
            continue
        layout = ("HWCN" if size > 8 else "HWNC") if train and case["transpose"] else "NHWC"
        recipe = SSD(
            layout=layout,
            transpose_labels=case["transpose"] and (size > 8 or not train),
            space_to_depth=1 + case["space_to_depth"],
            decoded_boxes=True,
        )
        mode = "train" if train else "eval"
        spec = jaxinput.Loader(source, recipe, global_batch_size=size, mode=mode, sharding=one_device()).element_spec
        outputs = {"image": case["outputs"][0], **case["outputs"][1]} if train else case["outputs"]
        expected = {re.sub("^(image|source_id)$", r"\1s", key): value for key, value in outputs.items()}
        expected |= {"valid": f"bool[{size}]", "index": f"int32[{size}]", "source_ids": f"int32[{size}]"}
        assert {key: f"{value.dtype}{list(value.shape)}" for key, value in spec.items()} == expected


def test_evaluation_stream(shared):
    """The recorded streams hold the same real images. Here they come in source order, and padding is marked."""
    stream = json.loads((shared / "golden/ssd/stream.json").read_text())
    ids = [value for file in stream["files"] for value in file]

    class Records(list):
        def id_at(self, index):
            return ids[index]

    source = Records([blank_example(np.zeros((0, 4)))] * len(ids))
    for case in (case for case in stream["eval"] if case["num_shards"] == 1):
        size = case["batch_size"]
        loader = jaxinput.Loader(source, SSD(), global_batch_size=size, mode="eval", sharding=one_device())
        batches = [loader.batch_at(step, local=True) for step in range(loader.num_steps)]
        valid, given = (np.array([batch[key] for batch in batches]) for key in ("valid", "source_ids"))
        assert_array_equal(~valid, case["is_padded"] or np.zeros_like(case["source_id"], bool))
        assert given[valid].tolist() == ids
        assert sorted(ids) == sorted(np.array(case["source_id"])[valid])
