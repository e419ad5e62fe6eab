"""Keypoints, turned boxes, LVIS's rules and the AP of each class."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import jaxinput
from jaxinput import ConfigError, Loader, recipes
from jaxinput.evaluation import CocoEvaluator
from jaxinput.ops import quads
from tests.parity.drawn_objects import FREQUENCIES, federated, with_points
from tests.parity.test_detection import RECORDED
from tests.transforms.test_any_list import one_device


def scored(preset, data, change=lambda points: points, *, options=None, **settings):
    """An evaluator that was given the batches' own instances, with their points changed."""
    loader = jaxinput.load(preset, data=data, mode="eval", global_batch_size=8, **settings)
    evaluator = CocoEvaluator(loader, **options or {})
    for batch in loader:
        points = {key: np.asarray(batch[key]) for key in ("keypoints", "quads") if key in batch}
        classes = batch["classes"] * (points["keypoints"][..., 2].any(axis=2) if "keypoints" in points else 1)
        scores = np.random.default_rng(0).random(classes.shape)
        evaluator.add(batch, batch["boxes"], scores, classes, **{key: change(each) for key, each in points.items()})
    return evaluator


def noisy(points):
    return points + np.random.default_rng(0).normal(0, 0.012, points.shape)


def test_keypoint_scores_are_pycocotools_on_the_results(shared):
    path = shared / "data/coco/person_keypoints.json"
    source, truth = jaxinput.open_source(path)[:60], COCO(path)
    assert scored("yolo_pose", source, image_size=256).scores()["keypoint_AP"] > 0.98
    evaluator = scored("yolo_pose", source, noisy, image_size=256)
    theirs = COCOeval(truth, truth.loadRes(json.loads(json.dumps(evaluator.results("keypoints")))), "keypoints")
    theirs.params.imgIds = [source.id_at(record) for record in range(len(source))]
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    assert 0.1 < theirs.stats[0] < 0.9
    ours = [value for name, value in evaluator.scores().items() if name.startswith("keypoint_")]
    np.testing.assert_allclose(ours, theirs.stats, atol=1e-9)


def test_other_keypoints_take_sigmas(shapes):
    data = with_points(shapes[:8])
    loose, strict = (
        scored("yolo_pose", data, noisy, image_size=64, options={"keypoint_sigmas": each}).scores()["keypoint_AP"]
        for each in (None, [0.03] * 3)
    )
    assert strict < 0.7 < loose
    with pytest.raises(ConfigError, match=r"differ in their keypoints: \[2, 3\]"):
        scored("yolo_pose", data, lambda points: points[:, :, :2], image_size=64).scores()
    with pytest.raises(ValueError, match="keypoints must be"):
        scored("yolo_pose", data, lambda points: points[..., 0, :], image_size=64)


def test_turned_boxes_are_scored_by_their_own_overlap(shapes):
    data = with_points(shapes[:8])
    right = scored("yolo_obb", data, lambda quads: quads[:, :, ::-1], image_size=64)
    assert right.scores()["quad_AP"] == pytest.approx(1)
    np.testing.assert_allclose(right.results("quad")[0]["quad"], data[0]["quads"][0, ::-1, ::-1].ravel(), atol=1e-3)
    # Mirrored within their bounds, they overlap by less than three quarters.
    mirrored = scored("yolo_obb", data, lambda q: q + (2 * q.mean(2, keepdims=True) - 2 * q) * (1, 0), image_size=64)
    assert mirrored.scores()["quad_AP75"] == 0
    assert mirrored.scores()["AP"] == pytest.approx(1)


@given(st.integers(0, 999))
def test_shared_areas_are_those_of_the_drawn_polygons(seed):
    rng = np.random.default_rng(seed)
    angles = (np.arange(4) + rng.random((2, 4))) * np.pi / 2 * rng.choice([-1, 1], (2, 1))
    corners = (
        250
        + rng.random((2, 1, 2)) * 100
        + np.stack([np.sin(angles), np.cos(angles)], -1) * rng.uniform(20, 240, (2, 4, 1))
    )
    drawn = coco_mask.frPyObjects(corners.reshape(2, 8).tolist(), 600, 600)
    shared = quads.shared_areas(corners, corners)
    assert shared[0, 1] == pytest.approx(coco_mask.area(coco_mask.merge(drawn, intersect=True)), abs=60)
    np.testing.assert_allclose(shared.diagonal(), quads.areas(corners))


def test_federated_scores_are_the_lvis_apis():
    examples, answers = zip(*map(federated, range(12)), strict=True)
    source = jaxinput.as_source(list(examples))
    source.class_frequencies = FREQUENCIES
    loader = Loader(source, recipes.Detection(image_size=256), mode="eval", global_batch_size=12, sharding=one_device())
    evaluator = CocoEvaluator(loader)
    evaluator.add(loader.batch_at(0), *map(np.array, zip(*answers, strict=True)))
    ours = evaluator.scores(federated=True)
    names = ["AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf", "AR", "ARs", "ARm", "ARl"]
    np.testing.assert_allclose([ours[name] for name in names], RECORDED["lvis/scores"], atol=1e-9)
    assert ours["AP"] > evaluator.scores()["AP"] + 0.02
    assert np.mean(list(evaluator.class_scores(federated=True).values())) == pytest.approx(ours["AP"])


def test_each_class_has_its_own_score(shapes):
    loader = jaxinput.load("rt_detr", data=shapes, mode="eval", global_batch_size=8, image_size=64)
    evaluator = CocoEvaluator(loader)
    for batch in loader:
        evaluator.add(batch, batch["boxes"], np.ones((8, 100)), batch["classes"] * (batch["classes"] != 2))
    assert evaluator.class_scores() == pytest.approx({number: float(number != 2) for number in shapes.class_names})
    with pytest.raises(ConfigError, match="negative_classes"):
        evaluator.scores(federated=True)
    with pytest.raises(ValueError, match="iou_type='keypoints' is not valid"):
        evaluator.class_scores("keypoints")


@pytest.mark.parametrize("preset", ["detr", "rt_detr", "yolo", "fcos", "centernet"])
def test_a_presets_ground_truth_scores_on_photographs(preset, coco):
    assert scored(preset, coco[:16]).scores()["AP"] > 0.98


def test_turned_ground_truth_scores_on_photographs(coco):
    assert scored("yolo_obb", with_points(coco[:8])).scores()["quad_AP"] > 0.98
