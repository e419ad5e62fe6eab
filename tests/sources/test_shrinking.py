"""`convert(max_side=)`."""

import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, JpegImagePlugin
from pycocotools import mask as coco_mask

import jaxinput
from jaxinput import ConfigError, DataError, convert, evaluation, fields, open_source, recipes
from jaxinput.measuring.profile import profile
from jaxinput.ops import codecs
from jaxinput.ops.mask_codecs import decode_mask, resized_mask
from jaxinput.source import image_size
from jaxinput.sources.shrinking import Shrink, shrinking_advice
from tests.parity.drawn_objects import with_points
from tests.sources.records import assert_same_example
from tests.sources.test_conversion import Listed, run

SIDE = 200


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Pictures with small, medium and large objects, and the same after shrinking. A few are small enough already."""
    folder = tmp_path_factory.mktemp("large")
    path = jaxinput.write_shapes(folder / "a", 16, image_sides=(130, 500), object_sides=(20, 130))
    assert "16 records" in run("convert", "--data", path, "--output", folder / "b", "--max-side", SIDE).output
    return open_source(path), open_source(folder / "b")


def shrunk(folder, data, **options):
    convert(data, folder, **{"max_side": SIDE, **options})
    return open_source(folder)


def evaluated(preset, data, **options):
    return jaxinput.load(preset, data=data, mode="eval", global_batch_size=8, image_size=128, **options)


def test_large_images_become_baseline_jpegs_and_small_ones_stay(pair):
    original, small = pair
    assert (small.fields, small.class_names) == (original.fields, original.class_names)
    fits = original.image_sizes().max(axis=1) <= SIDE
    assert 0 < fits.sum() < len(fits)
    for index, size in enumerate(small.image_sizes()):
        if fits[index]:
            assert_same_example(small[index], original[index])
            continue
        image = Image.open(io.BytesIO(small[index]["image"]))
        assert (max(size), JpegImagePlugin.get_sampling(image), image.info.get("progressive")) == (SIDE, 2, None)
        factors = size / original.image_sizes()[index]
        np.testing.assert_allclose(small[index]["boxes"], original[index]["boxes"] * np.tile(factors, 2), atol=1e-3)
        np.testing.assert_allclose(small[index]["areas"], original[index]["areas"] * factors.prod(), rtol=1e-6)


@settings(max_examples=25)
@given(st.integers(1, 8), st.integers(65, 700), st.integers(1, 700), st.sampled_from(["JPEG", "PNG"]))
def test_the_pixels_stay_where_the_annotations_are(orientation, height, width, format):
    ramps = np.stack(np.broadcast_arrays(*np.ogrid[0 : 1 : height * 1j, 0 : 1 : width * 1j], 0.5), axis=-1)
    Image.fromarray((255 * ramps).astype(np.uint8)).save(file := io.BytesIO(), format, quality=98)
    upright = codecs.decode(file.getvalue(), orientation=orientation)
    result = Shrink(64, 100, {})({"image": file.getvalue(), "orientation": orientation, "depth": upright[..., 0]})
    pixels = codecs.decode(result["image"])
    assert "orientation" not in result
    assert result["_shrunk"] == [*upright.shape[:2], *pixels.shape[:2]]
    expected = np.asarray(Image.fromarray(upright).resize(pixels.shape[1::-1], Image.Resampling.BICUBIC))
    grey = [np.asarray(Image.fromarray(each).convert("L"), int) for each in (pixels, expected)]
    assert min(pixels.shape[:2]) < 16 or np.abs(grey[0] - grey[1]).mean() < 0.8
    assert np.abs(result["depth"] - expected[..., 0].astype(int)).max() <= 3 + 255 / width


@pytest.mark.parametrize("form", ["array", "rle", "png"])
def test_masks_of_pixels_are_resampled_and_never_vanish(form):
    block, dot = np.zeros((2, 40, 80), np.uint8)
    block[8:20, 16:60], dot[33, 5] = 1, 1
    for mask, expected in ((block, block[::4, ::4]), (dot, np.pad([[1]], ((8, 1), (1, 18))))):
        Image.fromarray(mask).save(file := io.BytesIO(), "PNG")
        stored = {"array": mask, "rle": coco_mask.encode(np.asfortranarray(mask)), "png": file.getvalue()}[form]
        np.testing.assert_array_equal(decode_mask(resized_mask(stored, (40, 80), (10, 20)), 10, 20), expected)


def test_results_and_scores_are_those_of_the_originals(pair):
    evaluators = []
    for source in (pair[0], pair[1].map(lambda example: {key: example[key] for key in pair[0].fields})):
        loader = evaluated("rt_detr", source)
        evaluators.append(evaluation.CocoEvaluator(loader))
        for batch in loader:
            noise = np.random.default_rng(0).normal(0, 0.005, (8, 100, 5))
            masks = np.ones((8, 100, 2, 2))
            evaluators[-1].add(batch, batch["boxes"] + noise[..., :4], noise[..., 4], batch["classes"], masks)
    expected, found = (each.scores() for each in evaluators)
    assert all(0.2 < expected[name] < 1 for name in ("APs", "APm", "APl", "mask_AP"))
    assert found == pytest.approx(expected, abs=1e-6)
    for theirs, ours in zip(*(each.results() for each in evaluators), strict=True):
        assert ours["image_id"] == theirs["image_id"]
        assert ours["segmentation"]["size"] == theirs["segmentation"]["size"]
        np.testing.assert_allclose(ours["bbox"], theirs["bbox"], atol=1e-3)


@pytest.mark.parametrize("preset", ["efficientdet_d0", "mask_rcnn", "ssd"])
def test_the_references_own_ways_back_lead_to_the_originals(pair, preset):
    size = {} if preset == "ssd" else {"image_size": 128}
    loaders = [jaxinput.load(preset, data=each[:8], mode="eval", global_batch_size=8, **size) for each in pair]
    theirs, ours = (each.batch_at(0) for each in loaders)
    tolerances = {"image_scales": 0.02, "image_info": 1, "raw_shape": 0, "groundtruth_data": 4}
    assert tolerances.keys() & ours.keys()
    for key in tolerances.keys() & ours.keys():
        np.testing.assert_allclose(ours[key], theirs[key], atol=tolerances[key])


@pytest.mark.parametrize(("preset", "key"), [("yolo_pose", "keypoints"), ("yolo_obb", "quads")])
def test_points_come_back_even_from_two_shrinkings(pair, tmp_path, preset, key):
    data = with_points(pair[0][:8])
    loader = evaluated(preset, shrunk(tmp_path / "b", shrunk(tmp_path / "a", data), max_side=150))
    batch, evaluator = loader.batch_at(0), evaluation.CocoEvaluator(loader)
    for example, points in zip(data, loader.to_original(batch, points=batch[key]), strict=True):
        np.testing.assert_allclose(points[: len(example[key]), :, 1::-1], example[key][..., :2], atol=1e-2)
    evaluator.add(batch, batch["boxes"], np.ones(batch["classes"].shape), batch["classes"], **{key: batch[key]})
    assert evaluator.scores()[f"{key[:-1]}_AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("task", "evaluator", "targets", "score"),
    [
        ("semantic", evaluation.SegmentationEvaluator, ["label_maps"], "mIoU"),
        ("panoptic", evaluation.PanopticEvaluator, ["segment_maps", "segment_classes"], "PQ"),
        ("depth", evaluation.DepthEvaluator, ["depths"], "delta1"),
    ],
)
def test_maps_are_scored_at_the_original_size(pair, tmp_path, task, evaluator, targets, score):
    def with_maps(example):
        masks = np.array([decode_mask(mask, *image_size(example)) for mask in example["masks"]])
        ids = np.arange(1, len(masks) + 1, dtype=np.int32)
        segments, labels = ((masks * each[:, None, None]).max(axis=0) for each in (ids, example["classes"]))
        return example | {"segment_ids": ids, "segment_map": segments, "label_map": labels, "depth": labels + 1.0}

    original, scores = pair[0][:8].map(with_maps), []
    for source in (original, shrunk(tmp_path, original)):
        recipe = recipes.Segmentation(task=task, image_size=160)
        loader = jaxinput.Loader(source, recipe, mode="eval", global_batch_size=8)
        scoring, maps = evaluator(loader), {}
        for batch in loader:
            scoring.add(batch, *(batch[key] for key in targets))
            maps |= scoring.to_original(batch, batch[targets[0]])
        scores.append(scoring.scores()[score])
        np.testing.assert_array_equal([maps[record].shape for record in range(8)], original.image_sizes())
    assert scores[0] > 0.9
    assert scores[1] == pytest.approx(scores[0], abs=0.03)


def test_fields_of_ones_own_need_a_kind(tmp_path):
    heat = np.arange(400 * 40 * 2, dtype=np.float32).reshape(400, 40, 2)
    data = [{"image": np.zeros((400, 40, 3), np.uint8), "heat": heat, "tip": np.array([100.0, 10])}]
    with pytest.raises(ConfigError, match="'heat' seems to lie on the image"):
        convert(data, tmp_path / "a", max_side=SIDE)
    for width in (2, 3, 4):
        with pytest.raises(ConfigError, match="'marks' seems to lie on the image"):
            Shrink(SIDE, 85, {})({"image": data[0]["image"], "marks": np.ones((5, width))})
    example = shrunk(tmp_path / "b", data, fields={"heat": fields.Dense(), "tip": fields.Points()})[0]
    np.testing.assert_array_equal(example["heat"], heat[1::2, 1::2])
    assert example["tip"].tolist() == [50, 5]
    with pytest.raises(DataError, match=r"'depth' cannot be shrunk.*\[400, 40\]"):
        convert([{"image": data[0]["image"], "depth": np.ones((9, 9))}], tmp_path / "c", max_side=SIDE)


def test_a_conversion_continues_only_with_its_own_settings(pair, tmp_path):
    original, whole = pair
    convert(original, tmp_path, max_side=SIDE, num_shards=2, part=(0, 2))
    assert json.loads((tmp_path / "jaxinput-plan.json").read_text())["version"] == 2
    for options, name in (({}, "max_side"), ({"max_side": 99}, "max_side"), ({"max_side": SIDE, "quality": 9}, "qual")):
        with pytest.raises(ConfigError, match=f"another conversion: its {name}"):
            convert(original, tmp_path, num_shards=2, **options)
    assert shrunk(tmp_path, original, num_shards=2).fingerprint == whole.fingerprint
    convert(original, tmp_path / "plain")
    with pytest.raises(ConfigError, match="its max_side was None"):
        convert(original, tmp_path / "plain", max_side=SIDE)


def test_a_conversion_of_shrunk_records_leads_back_and_says_so(pair, tmp_path):
    order = np.argsort(pair[0].image_sizes().max(axis=1))  # The first is not shrunk.
    for name, rows, version in (("all", order, 2), ("small", order[:1], 1)):
        convert(pair[1].select(rows), tmp_path / name, num_shards=min(len(rows), 4))
        assert json.loads((tmp_path / name / "jaxinput-manifest.json").read_text())["version"] == version
    loaders = [evaluated("rt_detr", each) for each in (pair[0].select(order), open_source(tmp_path / "all"))]
    theirs, ours = (each.to_original(batch := each.batch_at(1), boxes=batch["boxes"]) for each in loaders)
    real = batch["classes"] > 0
    np.testing.assert_allclose(ours[real], theirs[real], atol=1e-2)


def test_bad_input_is_refused_or_skipped(pair, tmp_path):
    large = next(example for example in pair[0] if max(image_size(example)) > SIDE)
    data = Listed([large, {**large, "image": large["image"][:-900]}])
    with pytest.raises(DataError, match=r"record 1.*truncated"):
        convert(data, tmp_path, max_side=SIDE)
    assert len(shrunk(tmp_path, data, on_error="skip")) == 1
    for options in ({"quality": 80}, {"max_side": 0}, {"max_side": 9, "quality": 101}, {"max_side": 10**6}):
        with pytest.raises(ConfigError, match=list(options)[-1]):
            convert(data, tmp_path / "other", **options)
    with pytest.raises(ConfigError, match="max_side shrinks images"):
        convert([{"audio": np.zeros(9)}], tmp_path / "other", max_side=SIDE)


def test_bench_suggests_it_only_where_it_pays(pair, monkeypatch):
    Image.new("RGB", (2048, 1024)).save(file := io.BytesIO(), "JPEG")
    loader = evaluated("efficientdet_d0", [{**pair[0][0], "image": file.getvalue()}] * 8)
    for bottleneck in ("decoding", "transfer"):  # Which of them it is would depend on the machine's timing.
        monkeypatch.setitem(profile.__globals__, "diagnose", lambda *_, found=bottleneck: (found, ""))
        suggested = "`jaxinput convert --max-side 512` would leave 6% of the pixels" in profile(loader, 0).advice
        assert suggested == (bottleneck == "decoding")
    assert shrinking_advice(loader.source, 800) == shrinking_advice(pair[0], 64) == ""
