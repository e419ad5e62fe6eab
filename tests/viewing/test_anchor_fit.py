import dataclasses

import numpy as np
import pytest

import jaxinput
from jaxinput import Loader, recipes
from jaxinput.ops import jpeg
from jaxinput.viewing.anchor_fit import measure_fit
from jaxinput.viewing.grids import Grids
from jaxinput.viewing.labellers import Labeller

DETECTORS = [
    recipes.EfficientDet(image_size=(200, 256)),
    recipes.RetinaNet(image_size=256),
    recipes.SSD(),
    recipes.MaskRCNN(image_size=256),
]
each_detector = pytest.mark.parametrize("recipe", DETECTORS, ids=lambda recipe: type(recipe).__name__)


@pytest.fixture(scope="module")
def specks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specks")
    return jaxinput.open_source(jaxinput.write_shapes(folder, 40, image_sides=(200, 300), object_sides=(6, 6)))


def best_ious(boxes, anchors):
    low, high = np.maximum(boxes[:, None, :2], anchors[:, :2]), np.minimum(boxes[:, None, 2:], anchors[:, 2:])
    shared = (high - low).clip(0).prod(axis=2)
    areas = [(each[:, 2:] - each[:, :2]).prod(axis=1) for each in (boxes, anchors)]
    return (shared / (areas[0][:, None] + areas[1] - shared)).max(axis=1)


@each_detector
def test_the_nearest_anchor_of_each_grid_gives_the_best_iou_of_all(recipe):
    anchors, unit = Labeller.among(recipe.transforms("train")).anchors((200, 256))
    corners = np.random.default_rng(0).random((40, 2, 2)) ** 2 * (200, 256)
    boxes = np.sort(corners, axis=1).reshape(-1, 4)
    expected = best_ious(boxes, anchors.boxes * unit)
    np.testing.assert_allclose(Grids.of(anchors, unit).ious(boxes).max(axis=0), expected, atol=1e-4)


@each_detector
def test_six_pixel_objects_do_not_fit_and_the_suggestion_helps(specks, recipe):
    fit = measure_fit(Loader(specks, recipe, global_batch_size=8))
    assert fit.verdict == "The anchors don't fit this data."
    assert fit.matched_share < 0.1
    best = fit.suggestions[-1]
    assert best.matched_share > fit.matched_share + 0.4

    # Measured apart from the report: on other batches of the changed recipe, against every anchor.
    changed = dataclasses.replace(recipe, **best.settings)
    report = jaxinput.show(Loader(specks, changed, global_batch_size=16, seed=1))
    cards = report._batches[0].cards
    ious = np.concatenate([best_ious(card.instances.boxes, card.anchors.boxes) for card in cards if card.tags])
    assert np.mean(ious >= fit.threshold) > fit.matched_share + 0.4
    assert best.num_anchors == len(changed.anchors)


def test_the_counts_are_those_of_the_real_batches_and_no_pixel_is_decoded(shapes, monkeypatch):
    loader = Loader(shapes, recipes.EfficientDet(image_size=128), global_batch_size=8)
    batches = [loader.batch_at(step, local=True) for step in range(5)]
    rows = {key: np.concatenate([batch[key] for batch in batches])[:37] for key in batches[0]}
    monkeypatch.setattr(jpeg, "decode", None)
    fit = measure_fit(loader)

    assert fit.examples == 37
    assert fit.positives == pytest.approx(
        {level: (rows[f"cls_targets_{level}"] >= 0).sum() / 37 for level in range(3, 8)}
    )
    table = rows["groundtruth_data"]
    used = table[..., 6] > 0
    boxes, classes = (table[..., :4] / rows["image_scales"][:, None, None])[used], table[used, 6]
    missed = best_ious(boxes, loader.recipe.anchors.boxes) < 0.5
    assert 0 < missed.mean() == pytest.approx(1 - fit.matched_share)
    assert set(fit.by_class) == {
        (name, (classes == number).sum(), missed[classes == number].sum())
        for number, name in shapes.class_names.items()
    }
    sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    middling = (sizes >= 16) & (sizes < 32)
    assert ("16 to 32", middling.sum(), missed[middling].sum()) in fit.by_size


def test_anchors_that_fit_get_no_suggestion_and_big_data_is_sampled():
    class Endless:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return {"image": np.zeros((128, 128, 3), np.uint8), "boxes": [[20, 20, 84, 84]], "classes": [1]}

    fit = measure_fit(Loader(Endless(), recipes.RetinaNet(image_size=128), global_batch_size=8))
    assert (fit.examples, fit.matched_share, fit.grade, fit.suggestions) == (1000, 1, "good", [])


def test_there_is_no_fit_without_anchors_or_without_boxes(shapes):
    assert measure_fit(Loader(shapes, DETECTORS[0], global_batch_size=8, mode="predict")) is None
    empty = [{"image": np.zeros((9, 9, 3), np.uint8), "boxes": [], "classes": []}]
    assert "Do the anchors fit" not in jaxinput.show(Loader(empty, DETECTORS[0], global_batch_size=8)).html()


def test_a_published_detector_fits_coco_and_the_page_says_what_is_normal(coco):
    report = jaxinput.show(jaxinput.load("efficientdet_d0", data=coco, global_batch_size=8), rows=range(1))
    assert (report.anchor_fit.grade, round(report.anchor_fit.matched_share, 2)) == ("good", 0.59)
    assert "published detectors reach 53% to 85%" in report.html()
