import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import jaxinput
from jaxinput import ConfigError, Loader, counters, recipes, transforms
from jaxinput.evaluation import CocoEvaluator
from tests.sources.records import coco_records, write_tfrecord

SMALL = recipes.EfficientDet(image_size=128)


def own_detections(recipe, batch):
    """A batch's ground truth as a model would give it: boxes in the anchors' units, scores and classes."""
    batch = {key: np.asarray(value) for key, value in batch.items() if key != "images"}
    if isinstance(recipe, recipes.SSD):
        boxes, classes = batch["boxes"], batch["classes"][..., 0]
    else:
        scales = batch["image_scales"] if "image_scales" in batch else batch["image_info"][:, 2]
        boxes = batch["groundtruth_data"][..., :4] / np.where(batch["valid"], scales, 1)[:, None, None]
        classes = batch["groundtruth_data"][..., 6]
    return boxes, np.ones(classes.shape), classes


def evaluated(source, recipe=SMALL, change=lambda *detections: detections, **options):
    loader = Loader(source, recipe, global_batch_size=8, mode="eval", **options)
    evaluator = CocoEvaluator(loader)
    for batch in loader:
        evaluator.add(batch, *change(*own_detections(recipe, batch)))
    return evaluator


def dataset_of(source):
    return json.loads(Path(source.name).read_text())


def reopened(source, dataset, folder, **options):
    (folder / "changed.json").write_text(json.dumps(dataset))
    return jaxinput.open_source(folder / "changed.json", images=Path(source.path(0)).parent, **options)


@pytest.mark.parametrize(
    "recipe",
    [
        recipes.EfficientDet(),
        recipes.RetinaNet(),
        recipes.SSD(),
        recipes.MaskRCNN(
            resize="short_long",
            image_size=(448, 704),
            short_side_image_size=420,
            long_side_max_image_size=700,
            include_mask=False,
        ),
    ],
    ids=["efficientdet", "retinanet", "ssd", "mask_rcnn"],
)
def test_a_detectors_own_ground_truth_scores_full_marks_on_coco(coco, recipe, capsys):
    scores = evaluated(coco, recipe).scores()
    assert scores["AP50"] >= 0.99
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("recipe", [SMALL, recipes.SSD(class_ids=(3, 2, 1))], ids=["efficientdet", "ssd"])
def test_merged_classes_are_scored_as_one(shapes, recipe):
    merged = recipe.insert(jaxinput.transforms.MergeClasses(), after="resize")
    assert evaluated(shapes, merged).scores()["AP50"] >= 0.99


def test_records_score_as_pycocotools_scores_the_annotation_file(shared, tmp_path):
    path, rng = shared / "data/coco/instances.json", np.random.default_rng(0)
    write_tfrecord(tmp_path / "val.tfrecord", itertools.islice(coco_records(path, path.parent / "images"), 60))
    source = jaxinput.open_source(tmp_path / "val.tfrecord")
    assert evaluated(source, recipes.EfficientDet()).scores()["AP50"] >= 0.99

    def blurred(boxes, scores, classes):  # Scores tie often, which makes the order of the images matter.
        return boxes + rng.normal(0, 1, boxes.shape), rng.integers(1, 4, scores.shape) / 4, classes

    evaluator = evaluated(source, change=blurred)
    truth = COCO(path)
    truth.dataset.setdefault("info", {})
    official = COCOeval(truth, truth.loadRes(evaluator.results()), "bbox")
    official.params.imgIds = [image["id"] for image in truth.dataset["images"][:60]]
    official.evaluate(), official.accumulate(), official.summarize()
    assert 0.2 < official.stats[0] < 0.8
    np.testing.assert_allclose(list(evaluator.scores().values()), official.stats, atol=1e-9)


@pytest.mark.parametrize("categories", [(0, 1, 7), ("cat", "dog", "owl"), (2**40, 5, 2**70)])
def test_results_have_the_original_ids_and_pixels_and_no_padding(shapes, tmp_path, categories):
    dataset = dataset_of(shapes)
    image_ids = {n: (f"photo {n}.tif", 2**70 + n, n)[n % 3] for n in range(1, 38)}
    for image in dataset["images"]:
        image["id"] = image_ids[image["id"]]
    for category, number in zip(dataset["categories"], categories, strict=True):
        category["id"] = number
    for each in dataset["annotations"]:
        each["image_id"], each["category_id"] = image_ids[each["image_id"]], categories[each["category_id"] - 1]

    def everywhere(boxes, scores, classes):  # A model also finds things in padding rows.
        classes = classes.copy()
        classes[classes[:, 0] < 1] = 1
        return boxes, scores, classes

    evaluator = evaluated(reopened(shapes, dataset, tmp_path), change=everywhere)
    results, expected = json.loads(json.dumps(evaluator.results())), dataset["annotations"]
    assert [(r["image_id"], r["category_id"]) for r in results] == [(a["image_id"], a["category_id"]) for a in expected]
    np.testing.assert_allclose([r["bbox"] for r in results], [a["bbox"] for a in expected], atol=2.5)
    assert evaluator.scores()["AP50"] == pytest.approx(1)


def test_a_class_that_the_dataset_lacks_never_takes_anothers_id(shapes, tmp_path):
    source = reopened(shapes, dataset_of(shapes), tmp_path, class_names=["star", "circle", "square", "triangle"])
    evaluator = evaluated(source, change=lambda boxes, scores, classes: (boxes, scores, classes.clip(max=1)))
    with counters.collecting() as tally:
        assert evaluator.results() == []
    assert tally.counts == {"detections_without_category": len(dataset_of(shapes)["annotations"])}


def test_masks_are_pasted_and_scored_as_pycocotools_scores_them(shapes):
    recipe = recipes.MaskRCNN(image_size=256, gt_mask_size=28, max_instances_per_image=6)
    loader = Loader(shapes, recipe, global_batch_size=8, mode="eval")
    evaluator = CocoEvaluator(loader)
    for batch in loader:
        evaluator.add(batch, *own_detections(recipe, batch), np.asarray(batch["cropped_gt_masks"])[..., 2:-2, 2:-2])
    scores, truth = evaluator.scores(), COCO(shapes.name)
    assert min(scores["AP50"], scores["mask_AP50"], scores["mask_AP75"]) >= 0.99
    truth.dataset["info"] = {}
    results = evaluator.results("segm")
    official = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), "segm")
    official.evaluate(), official.accumulate(), official.summarize()
    np.testing.assert_allclose([value for name, value in scores.items() if "mask" in name], official.stats)


@pytest.mark.parametrize("turn", [transforms.RandomFlip(vertical=True), transforms.RandomQuarterTurn()])
def test_masks_come_back_through_mirrors_and_turns(shapes, turn):
    recipe = recipes.MaskRCNN(image_size=256, gt_mask_size=28, max_instances_per_image=6)
    loader = Loader(shapes, recipe.insert(turn, before="resize", modes="eval"), global_batch_size=8, mode="eval")
    evaluator, batch = CocoEvaluator(loader), loader.batch_at(0)
    evaluator.add(batch, *own_detections(recipe, batch), np.asarray(batch["cropped_gt_masks"])[..., 2:-2, 2:-2])
    assert evaluator.scores()["mask_AP75"] >= 0.99


@pytest.mark.parametrize("recipe", [SMALL, recipes.SSD()], ids=["efficientdet", "ssd"])
def test_predictions_on_folders_take_the_classes_of_the_training_source(shapes, tmp_path, recipe):
    for folder in ("monday", "tuesday", "wednesday"):
        (tmp_path / "new" / folder).mkdir(parents=True)
        Image.new("RGB", (64, 64)).save(tmp_path / "new" / folder / "0.png")
    dataset = dataset_of(shapes)
    for each, key in [
        *((c, "id") for c in dataset["categories"]),
        *((a, "category_id") for a in dataset["annotations"]),
    ]:
        each[key] = 10 * (each[key] - 1)
    loader = Loader(jaxinput.open_source(tmp_path / "new"), recipe, global_batch_size=8, mode="predict")
    trained_on = reopened(shapes, dataset, tmp_path)
    number = 2 if isinstance(recipe, recipes.SSD) else sorted(trained_on.class_names)[1]
    for classes, expected, warnings in ((trained_on, 10, {}), (None, number, {"categories_unknown": 1})):
        evaluator = CocoEvaluator(loader, classes=classes)
        evaluator.add(loader.batch_at(0), np.tile([0, 0, 1, 1], (8, 1, 1)), np.ones((8, 1)), np.full((8, 1), number))
        with counters.collecting() as tally:
            assert [each["category_id"] for each in evaluator.results()] == [expected] * 3
        assert tally.counts == warnings


def test_a_recipes_own_way_back_is_used(shapes):
    class Halved(recipes.EfficientDet):
        def original_boxes(self, boxes, batch):
            return super().original_boxes(2 * boxes, batch)

    halved = evaluated(shapes, Halved(image_size=128), lambda boxes, *rest: (boxes / 2, *rest))
    assert halved.scores()["AP50"] >= 0.99


def test_a_recipe_without_categories_is_scored_without_them(shapes):
    recipe = recipes.MaskRCNN(image_size=128, include_mask=False, use_category=False)
    assert evaluated(shapes, recipe).scores()["AP50"] == pytest.approx(1)


def test_only_the_images_that_came_are_scored(shapes):
    assert evaluated(shapes, max_examples=11).scores()["AP50"] == pytest.approx(1)


def test_a_model_that_has_diverged_scores_zero_and_is_counted(shapes):
    with counters.collecting() as tally:
        evaluator = evaluated(shapes, change=lambda boxes, scores, classes: (boxes, scores * np.nan, classes))
    assert tally.counts["detections_not_finite"] == len(dataset_of(shapes)["annotations"])
    assert (evaluator.results(), evaluator.scores()["AP"]) == ([], 0)


def test_bare_images_give_results_but_no_scores(tmp_path):
    Image.new("RGB", (256, 64)).save(tmp_path / "wide.png")
    loader = Loader(jaxinput.open_source(tmp_path), SMALL, global_batch_size=8, mode="predict")
    evaluator = CocoEvaluator(loader)
    evaluator.add(loader.batch_at(0), np.tile([1, 2, 4, 8], (8, 1, 1)), np.full((8, 1), 0.5), np.full((8, 1), 3))
    assert evaluator.results() == [{"image_id": "wide.png", "category_id": 3, "bbox": [4, 2, 12, 6], "score": 0.5}]
    with pytest.raises(ConfigError, match=r"Scoring needs 'boxes'.*results\(\)"):
        evaluator.scores()


def test_misuse_is_refused_and_loses_nothing(shapes):
    with pytest.raises(ConfigError, match='mode="eval"'):
        CocoEvaluator(Loader(shapes, SMALL, global_batch_size=8))
    loader = Loader(shapes, SMALL, global_batch_size=8, mode="eval")
    evaluator, batch = CocoEvaluator(loader), loader.batch_at(0)
    boxes, scores, classes = own_detections(SMALL, batch)
    for detections, message in (
        ((boxes[:4], scores[:4], classes[:4]), r"boxes must be \[8, K, 4\]"),
        ((boxes, scores[:, :3], classes), r"scores must be \[8, 100\]"),
        ((boxes, scores, classes, scores), r"masks must be \[8, 100, h, w\]"),
        ((boxes, classes, scores / 2), "whole numbers"),
    ):
        with pytest.raises(ValueError, match=message):
            evaluator.add(batch, *detections)
    with pytest.raises(ValueError, match="nothing to score"):
        evaluator.scores()
    evaluator.add(batch, boxes, scores, classes)
    with pytest.raises(ValueError, match="Record 0 was added before"):
        evaluator.add(batch, boxes, scores, classes)
    assert evaluator.scores()["AP50"] == pytest.approx(1)
