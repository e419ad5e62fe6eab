import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxinput
from jaxinput import ConfigError, DataError, Loader, counters
from jaxinput import transforms as t
from jaxinput.evaluation import DepthEvaluator, PanopticEvaluator, SegmentationEvaluator
from jaxinput.recipes import Segmentation
from tests.transforms.scenes import SCENES, core, found_by_colour, rows_of

SOURCE = [
    {
        **{key: scene[key] for key in ("image", "boxes", "classes")},
        "label_map": scene["parts"],
        "segment_map": scene["parts"].astype(np.int64) * 100_000,
        "segment_ids": scene["classes"] * 100_000,
        "depth": (scene["parts"].astype(np.uint16) + 1) * 1000,
    }
    for scene in SCENES[:6]
]
WITH_MASKS = [{key: scene[key] for key in ("image", "boxes", "classes", "masks")} for scene in SCENES[:6]]
EVALUATORS = {
    "semantic": (SegmentationEvaluator, ["label_maps"], "mIoU"),
    "panoptic": (PanopticEvaluator, ["segment_maps", "segment_classes"], "PQ"),
    "depth": (DepthEvaluator, ["depths"], "delta1"),
}


def one(task="semantic", settings=None, **fields):
    """The evaluation batch of a row of four pixels, without its padding."""
    recipe = Segmentation(task=task, image_size=(1, 4), resize="squeeze", **settings or {})
    batch = recipe.apply({"image": np.zeros((1, 4, 3), np.uint8), **fields}, mode="eval")
    return [batch[key].ravel().tolist() for key in EVALUATORS[task][1]]


def own_scores(loader, change=lambda *values: values):
    kind, keys, _ = EVALUATORS[loader.recipe.task]
    evaluator = kind(loader)
    for batch in loader:
        evaluator.add(batch, *change(*(np.asarray(batch[key]) for key in keys)))
    return evaluator.scores()


def classes_shown(row):
    """-1 where there is no label."""
    if "label_maps" in row:
        return np.where(row["label_maps"] == 255, -1, row["label_maps"])
    if "depths" in row:
        return np.rint(row["depths"] / 1000) - 1
    assert np.unique(row["segment_maps"][row["segment_maps"] > 0]).tolist() == [
        *np.flatnonzero(row["segment_classes"]) + 1
    ]
    return np.append(-1, row["segment_classes"])[row["segment_maps"]]


@pytest.mark.parametrize("resize", ["short_side", "fit"])
@pytest.mark.parametrize(
    ("task", "source"), [*((task, SOURCE) for task in EVALUATORS), ("semantic", WITH_MASKS), ("panoptic", WITH_MASKS)]
)
def test_labels_lie_on_their_pixels_in_plain_and_compact_batches(task, source, resize):
    recipe = Segmentation(task=task, image_size=96, resize=resize)
    recipe = recipe.insert(t.RandomAffine(degrees=30, fill=None), before="resize") if resize == "fit" else recipe
    plain, compact = (Loader(source, recipe, global_batch_size=8, num_epochs=1, compact=each) for each in (False, True))
    batch, finished = plain.batch_at(0, local=True), compact.finish(compact.batch_at(0, local=True))
    for row in rows_of(batch):
        found, shown = found_by_colour(row["images"]), classes_shown(row)
        assert not any(core((found == number) != (shown == number), 2).any() for number in range(task == "panoptic", 5))
        assert (shown[(row["images"] == 0).all(axis=2)] == -1).all()
    for key in EVALUATORS[task][1]:
        np.testing.assert_array_equal(finished[key], batch[key], strict=True)
        assert (batch[key][6:] == (255 if task == "semantic" else 0)).all()


def test_a_mosaic_joins_label_maps_on_a_canvas_that_changes():
    recipe = Segmentation(image_size=96, resize="fit", jitter_min=1, ignore_value=-1).insert(t.Mosaic(), after="resize")
    loader = Loader(SOURCE, recipe, global_batch_size=8, canvas_sizes=[128])
    for row in rows_of(loader.batch_at(0, local=True)):
        found, shown = found_by_colour(row["images"]), row["label_maps"]
        assert shown.shape == (128, 128)
        assert not any(core((found == number) != (shown == number), 2).any() for number in range(5))


def test_labels_are_reduced_and_ignored():
    labels = np.uint8([[0, 1, 150, 255]])
    assert one(label_map=labels) == [[0, 1, 150, 255]]
    assert one(settings={"reduce_zero_label": True, "num_classes": 150}, label_map=labels) == [[255, 0, 149, 255]]
    assert one(settings={"ignored_labels": [1, 255], "ignore_value": -1}, label_map=labels) == [[0, -1, 150, -1]]
    many = {"ignored_labels": [65535], "ignore_value": -100, "num_classes": 847}
    assert one(settings=many, label_map=np.uint16([[255, 256, 846, 65535]])) == [[255, 256, 846, -100]]
    assert one(label_map=[[True, False, True, True]]) == [[1, 0, 1, 1]]


@pytest.mark.parametrize(
    ("settings", "labels", "words"),
    [
        ({"num_classes": 19}, [[0, 1, 19, 255]], "holds 19, but the classes are 0 to 18"),
        ({"num_classes": 19}, [[0, 1, 257, 2]], "holds 257"),
        ({}, [[0, -1, 0, 0]], "holds -1"),
        ({}, [[0, 2**32, 0, 0]], "holds 4294967296"),
        ({"ignored_labels": []}, [[0, 255, 0, 0]], "would be taken for ignore_value=255"),
        ({}, [[0.0, 1.0, 0.5, 0.0]], "Give integers"),
        ({}, [[0, 1]], "the image is"),
        ({}, b"\x89PNG", "it is bytes"),
    ],
)
def test_a_bad_label_map_is_named(settings, labels, words):
    with pytest.raises(DataError, match=words):
        one(settings=settings, label_map=labels)


def test_the_datasets_names_bound_the_labels():
    source = type("Named", (list,), {"class_names": {0: "sky", 1: "a", 2: "b", 255: "void"}})(SOURCE)
    with pytest.raises(DataError, match=r"record \d.*the classes are 0 to 2"):
        Loader(source, Segmentation(image_size=32), global_batch_size=8).batch_at(0)


def test_masks_are_painted():
    masks = np.array([[[1, 1, 0, 0]], [[0, 1, 0, 0]], [[0, 0, 0, 0]]], bool)
    fields = {"masks": masks, "classes": [7, 300, 2], "boxes": [[0, 0, 1, 2], [0, 1, 1, 2], [0, 3, 1, 4]]}
    with counters.collecting() as tally:
        assert one(**fields) == [[7, 255, 0, 255]]
        assert one("panoptic", {"max_segments": 3}, **fields) == [[1, 2, 0, 0], [7, 300, 0]]
    assert tally.counts == {"instances_without_masks": 2}


def test_crowds_and_the_smallest_of_too_many_segments_become_void():
    fields = {"segment_map": [[9, 5, 5, 2**24]], "segment_ids": [2**24, 9, 4, 5], "classes": [1, 2, 3, 4]}
    assert one("panoptic", {"max_segments": 3}, **fields, is_crowd=[1, 0, 0, 0]) == [[1, 2, 2, 0], [2, 4, 0]]
    with counters.collecting() as tally:
        assert one("panoptic", {"max_segments": 1}, **fields) == [[0, 1, 1, 0], [4]]
    assert tally.counts == {"segments_dropped": 2}
    for ids, words in (
        ([2**24, 9, 4, 6], "holds the id 5"),
        ([2**24, 9, 5, 5], "distinct"),
        ([2**24, 9, 5], "each of"),
    ):
        with pytest.raises(DataError, match=words):
            one("panoptic", **fields | {"segment_ids": ids})


def test_more_segments_than_a_byte_holds():
    ids = np.arange(1, 401)
    example = {"image": np.zeros((20, 20, 3), np.uint8), "segment_map": ids.reshape(20, 20), "segment_ids": ids}
    recipe = Segmentation(task="panoptic", image_size=20, resize="fit", max_segments=400)
    batch = recipe.apply({**example, "classes": ids}, mode="eval")
    np.testing.assert_array_equal([batch["segment_maps"].ravel(), batch["segment_classes"][0]], [ids, ids])


def test_depth_is_converted_and_cleaned():
    settings = {"depth_unit": 0.001, "max_depth": 10}
    assert one("depth", settings, depth=np.uint16([[0, 500, 10_000, 65535]])) == [[0, 0.5, 10, 0]]
    assert one("depth", depth=[[[np.nan], [np.inf], [-1], [2]]]) == [[0, 0, 0, 2]]


def test_a_crop_avoids_windows_that_one_class_fills():
    labels = np.zeros((200, 600), np.uint8)
    labels[:, 400:], labels[:100] = 1, 255
    example, rng = {"image": np.zeros((200, 600, 3), np.uint8), "label_map": labels}, np.random.default_rng(0)

    def balanced(crop):
        shares = [2 * np.mean(np.asarray(crop.random_map(example, rng)["label_map"]) == 1) for _ in range(300)]
        return np.mean([0.23 < share < 0.77 for share in shares])

    assert balanced(t.RandomCrop(image_size=200)) == pytest.approx(0.27, abs=0.08)
    assert balanced(t.RandomCrop(image_size=200, max_class_share=0.75)) == pytest.approx(1 - 0.75**11, abs=0.04)


def test_what_cannot_work_is_refused(shapes):
    with pytest.raises(ConfigError, match=r"needs 'depth'.*would fit: .*mask_rcnn, segmentation, panoptic"):
        jaxinput.load("depth", data=shapes, global_batch_size=8)
    with pytest.raises(ConfigError, match='It needs task="semantic"'):
        Segmentation(task="depth", reduce_zero_label=True)
    with pytest.raises(ConfigError, match="comes after 'targets'"):
        Loader(shapes, Segmentation().insert(t.RandomFlip(), modes="train"), global_batch_size=8)
    with pytest.raises(ConfigError, match='task="panoptic"'):
        PanopticEvaluator(Loader(shapes, Segmentation(), global_batch_size=8, mode="eval"))


@pytest.mark.parametrize("resize", ["short_side", "squeeze", "fit"])
@pytest.mark.parametrize("task", EVALUATORS)
def test_the_ground_truth_scores_in_full_and_its_mirror_does_not(task, resize):
    recipe = Segmentation(task=task, image_size=160, resize=resize, max_shapes=2)
    recipe = recipe.insert(t.RandomFlip(), before="normalize", modes="eval")
    loader, name = Loader(SOURCE, recipe, global_batch_size=8, mode="eval"), EVALUATORS[task][2]
    assert own_scores(loader)[name] > (0.97 if task == "depth" else 0.9999)
    assert own_scores(loader, lambda maps, *rest: (maps[:, :, ::-1], *rest))[name] < 0.7


def test_scores_follow_the_users_labels_and_count_hidden_pixels_as_wrong():
    merge = t.Apply(lambda labels: np.minimum(labels, 1), key="label_map")
    recipe = Segmentation(image_size=128, resize="squeeze").insert(merge, before="normalize", modes="eval")
    assert own_scores(Loader(SOURCE, recipe, global_batch_size=8, mode="eval"))["mIoU"] == 1
    recipe = recipe.replace("resize", t.ResizedCenterCrop(image_size=128, crop_fraction=0.5))
    assert 0.15 < own_scores(Loader(SOURCE, recipe, global_batch_size=8, mode="eval"))["pixel_accuracy"] < 0.25


def test_depth_errors():
    source = [{"image": np.zeros((1, 4, 3), np.uint8), "depth": [[1.0, 2.0, 4.0, 0.0]]}]
    recipe = Segmentation(task="depth", image_size=(1, 4), resize="squeeze")
    scores = own_scores(Loader(source, recipe, global_batch_size=8, mode="eval"), lambda d: [d * (1, 1.5, 0.5, 1)])
    expected = [1 / 3, (5 / 3) ** 0.5, np.hypot(np.log(1.5), np.log(2)) / 3**0.5, 1 / 3, 2 / 3, 2 / 3]
    assert list(scores.values()) == pytest.approx(expected)


def test_predictions_of_the_wrong_form_are_refused():
    loader = Loader(SOURCE, Segmentation(image_size=32, resize="fit"), global_batch_size=8, mode="eval")
    evaluator, batch = SegmentationEvaluator(loader), loader.batch_at(0)
    for shape, words in [
        ((8, 5, 32, 32), "do not span"),
        ((8, 32, 32), "must be integers"),
        ((8, 32, 32, 1), "single logit"),
        ((4, 32, 32, 5), "a row for each"),
        ((8, 32, 32, 2), "the logits have 2 classes"),
    ]:
        with pytest.raises(ValueError, match=words):
            evaluator.add(batch, np.zeros(shape, np.float32))
    evaluator.add(batch, np.full((8, 8, 8, 5), np.nan))
    assert evaluator.scores()["mIoU"] == 0
    with pytest.raises(ValueError, match="added before"):
        evaluator.add(batch, batch["label_maps"])


def test_predictions_on_bare_images_go_back_to_their_size():
    bare, recipe = [{"image": each["image"]} for each in SOURCE], Segmentation(image_size=160, resize="fit")
    loader = Loader(bare, recipe, global_batch_size=8, mode="predict")
    answers = Loader(SOURCE, recipe, global_batch_size=8, mode="eval").batch_at(0)["label_maps"]
    maps = SegmentationEvaluator(loader).to_original(loader.batch_at(0), answers)
    np.testing.assert_equal(maps, {record: each["label_map"] for record, each in enumerate(SOURCE)})


@pytest.mark.parametrize("preset", ["segmentation", "panoptic"])
def test_the_presets_ground_truth_scores_in_full_on_photographs(preset, coco):
    loader = jaxinput.load(preset, data=coco, global_batch_size=8, mode="eval", max_examples=16)
    assert own_scores(loader)[EVALUATORS[loader.recipe.task][2]] >= 0.98


@pytest.mark.parametrize(
    ("preset", "data", "settings"),
    [
        ("segmentation", "semantic/ade20k", {"reduce_zero_label": True}),
        ("segmentation", "semantic/cityscapes_mmseg", {}),
        ("segmentation", "panoptic/panopticapi", {"split": "panoptic_examples"}),
        ("panoptic", "panoptic/panopticapi", {"split": "panoptic_examples"}),
        ("depth", "depth/seven_scenes", {"depth_unit": 0.001}),
    ],
)
def test_the_presets_ground_truth_scores_in_full_on_stored_maps(preset, data, settings, shared):
    loader = jaxinput.load(preset, data=shared / "data/foreign" / data, global_batch_size=8, mode="eval", **settings)
    assert own_scores(loader)[EVALUATORS[loader.recipe.task][2]] >= 0.98


def test_the_example_learns(shapes, monkeypatch, capsys):
    arguments = ["--data", shapes.name, "--eval-data", shapes.name, "--steps=80", "--batch-size=8", "--image-size=64"]
    monkeypatch.setattr("sys.argv", ["example", *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_segmenter.py"), run_name="__main__")
    assert float(re.search(r"mIoU ([\d.]+)", capsys.readouterr().out)[1]) > 0.8
