"""EfficientDet and RetinaNet against their references' recorded outputs, at the recordings' tolerances."""

import hashlib
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput import transforms
from jaxinput.recipes import EfficientDet, RetinaNet
from tests.parity.replay import one_device, recorded_example, replay, settings_of


def recordings(root, folder, *prefixes):
    for path in sorted((root / folder).glob("*.npz")):
        if path.name.startswith(prefixes):
            case = dict(np.load(path))
            yield path.stem, case, json.loads(str(case["config"]))


def flat(row, name, width=1):
    levels = sorted((key for key in row if key.startswith(name)), key=lambda key: int(key.rsplit("_", 1)[1]))
    return np.concatenate([np.asarray(row[key]).reshape(-1, width) for key in levels])


def assert_targets(row, case):
    classes, boxes = flat(row, "cls_targets")[:, 0], flat(row, "box_targets", 4)
    expected_classes, expected_boxes = np.full(len(classes), -1), np.zeros_like(boxes)
    expected_classes[case["pos_index"]], expected_boxes[case["pos_index"]] = case["pos_cls"], case["pos_box"]
    expected_classes[case.get("ignored_index", [])] = -2
    assert_array_equal(classes, expected_classes)
    assert_allclose(boxes, expected_boxes, rtol=0, atol=1e-5)
    assert row["mean_num_positives"][0] == case["num_positives"]
    if "level_shapes" in case:
        shapes = [np.shape(row[key]) for key in sorted(row) if key.startswith("cls_targets")]
        assert_array_equal(shapes, case["level_shapes"])


def assert_example(shared, case, config, recipe):
    example = recorded_example(shared, case, case["image_hw"])
    example["row"] = np.arange(len(example["boxes"]))
    train, draws = config["is_training"], {}
    if train:
        draws["flip"] = [0.0 if case["flip"] else 0.9]
    if train and "scale" in case:
        span = recipe.jitter_max - recipe.jitter_min
        draws["resize"] = [(float(case["scale"]) - recipe.jitter_min) / (span or 1), case["u_y"], case["u_x"]]
    row = replay(example, recipe, "train" if train else "eval", draws)

    count = len(case["kept_index"])
    assert_array_equal(row["row"][: count + 1], [*case["kept_index"], -1])
    assert_array_equal(row["boxes"][:count], case["out_boxes"].reshape(-1, 4))
    assert row["image_scales"] == case["image_scale"]
    assert_targets(row, case)
    assert_allclose(row["images"][case["pixel_rows"]][:, case["pixel_cols"]], case["pixels"], rtol=0, atol=5e-4)
    assert_allclose(row["images"].mean((0, 1), np.float64), case["pixel_mean"], rtol=0, atol=5e-4)
    assert ("groundtruth_data" in row) == ("groundtruth_data" in case)
    if "groundtruth_data" in case:
        assert_allclose(row["groundtruth_data"], case["groundtruth_data"], rtol=0, atol=1e-3)
    if "image_info" in case:
        assert_array_equal(row["image_info"], case["image_info"])


def label(case, config, **settings):
    recipe = EfficientDet(**settings_of(EfficientDet, config))
    labeller = transforms.LabelAnchors(**settings_of(transforms.LabelAnchors, config), **settings)
    canvas = transforms.Pad(image_size=recipe.image_size).map({"image": np.zeros((1, 1, 3), np.uint8)})
    return labeller.map({**canvas, "boxes": case["boxes"], "classes": case["classes"]})


@pytest.mark.parametrize(
    ("place", "folder", "kind", "count"),
    [
        ("bundled", "efficientdet", EfficientDet, 5),
        ("bundled", "retinanet", RetinaNet, 1),
        ("shared", "efficientdet", EfficientDet, 9),
        ("shared", "retinanet", RetinaNet, 2),
    ],
)
def test_anchors(recordings_in, subtests, place, folder, kind, count):
    cases = list(recordings(recordings_in(place), folder, "anchors_"))
    assert len(cases) == count
    for name, case, config in cases:
        with subtests.test(name):
            anchors = kind(**config).anchors
            assert len(anchors) == case["num_anchors"]
            assert_array_equal(list(anchors.level_shapes.values()), case["level_shapes"])
            assert_array_equal(anchors.boxes[case.get("index", slice(None))], case["boxes"])
            assert hashlib.sha256(anchors.boxes.tobytes()).hexdigest() == str(case["sha256"])


@pytest.mark.parametrize(("place", "count"), [("bundled", 10), ("shared", 17)])
def test_efficientdet_labeller(recordings_in, subtests, place, count):
    cases = list(recordings(recordings_in(place), "efficientdet", "labeler_"))
    assert len(cases) == count
    for name, case, config in cases:
        with subtests.test(name):
            row = label(case, config)
            assert_targets(row, case)
            assignment = row[f"cls_targets_{config['min_level']}"].coded.assignment
            assert_array_equal(assignment.owner[np.argsort(assignment.index)], case["pos_match"])


def test_efficientdet_examples(shared, subtests):
    cases = list(recordings(shared / "golden", "efficientdet", "train_", "eval_", "legacy_"))
    assert len(cases) == 24
    for name, case, config in cases:
        with subtests.test(name):
            interpolation = "legacy" if name.startswith("legacy") else "half_pixel"
            settings = settings_of(EfficientDet, config)
            recipe = EfficientDet(**settings, interpolation=interpolation, instance_keys=["row", "boxes"])
            assert_example(shared, case, config, recipe)


def test_efficientdet_batch_channels_first_in_bfloat16(shared):
    ((_, case, config),) = recordings(shared / "golden", "efficientdet", "batch_")

    class Records(list):
        def id_at(self, index):
            return str(case[f"ex{index}_source_id"])

    source = Records(recorded_example(shared, case, case[f"ex{n}_image_hw"], f"ex{n}_") for n in range(3))
    recipe = EfficientDet(**settings_of(EfficientDet, config), layout="NCHW")
    (batch,) = jaxinput.Loader(source, recipe, global_batch_size=3, mode="eval", sharding=one_device())
    expected = {key: value for key, value in case.items() if not key.startswith(("ex", "config"))}
    assert batch.keys() == expected.keys() | {"valid", "index"}
    for key, value in expected.items():
        narrow = key.startswith(("images", "box_targets"))
        integer = key.startswith(("cls_targets", "source_ids"))
        assert batch[key].dtype.name == ("bfloat16" if narrow else "int32" if integer else "float32")
        tolerance = {"images": 5e-4, "groundtruth_data": 1e-3, "image_scales": 0}.get(key, 1e-5)
        assert_allclose(np.asarray(batch[key], np.float32), value, rtol=narrow * 2**-7, atol=tolerance, strict=False)


def test_retinanet_examples(shared, subtests):
    cases = list(recordings(shared / "golden", "retinanet", "jitter_", "fit_"))
    assert len(cases) == 13
    for name, case, config in cases:
        with subtests.test(name):
            if "boxes_outside" in name:  # These recordings keep boxes without area, which then seize anchor 0.
                has_area = (case["out_boxes"][:, 2:] > case["out_boxes"][:, :2]).all(axis=1)
                case |= {key: case[key][has_area] for key in ("out_boxes", "kept_index")}
                case |= {key: case[key][case["pos_index"] != 0] for key in ("pos_index", "pos_cls", "pos_box")}
                case["num_positives"] = case["num_positives"] - 1
            settings = settings_of(RetinaNet, config)
            if "skip_crowd" in config:
                settings["skip_crowd_during_training"] = settings["skip_crowd_during_evaluation"] = config["skip_crowd"]
            if "scale" in case:
                settings["jitter_min"] = settings["jitter_max"] = float(case["scale"])
            recipe = RetinaNet(**settings, resize=name.split("_")[0], instance_keys=["row", "boxes"])
            assert_example(shared, case, config, recipe)


@pytest.mark.parametrize(("place", "count"), [("bundled", 3), ("shared", 6)])
def test_retinanet_weights_and_counts(recordings_in, subtests, place, count):
    cases = list(recordings(recordings_in(place), "retinanet", "weights_"))
    assert len(cases) == count
    for name, case, config in cases:
        with subtests.test(name):
            row = label(case, config, weights=True, add_epsilon=True)
            assert_targets(row, case)
            assert_array_equal(flat(row, "cls_weights")[:, 0], case["cls_weights"])
            assert_array_equal(flat(row, "box_weights")[:, 0], case["box_weights"])
            assert row["mean_num_negatives"] == case["num_negatives"]
            assert row["mean_num_ignored"] == case["num_ignored"]
