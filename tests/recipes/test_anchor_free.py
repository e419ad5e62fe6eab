import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinput import ConfigError, DataError, Loader, recipes
from jaxinput import transforms as t
from jaxinput.evaluation import CocoEvaluator
from jaxinput.ops.heatmaps import gaussian_radii

LEVELS = range(3, 8)
SMALL = {
    "fcos": recipes.FCOS(image_size=(128, 192), short_sides=(96, 128), max_side=192),
    "centernet": recipes.CenterNet(image_size=(96, 128)),
}


def joined(fields, name, levels=LEVELS):
    arrays = [np.asarray(fields[f"{name}_{level}"]) for level in levels]
    return np.concatenate([each.reshape(*each.shape[:-3], -1, each.shape[-1]) for each in arrays], axis=-2)


def random_example(seed, size):
    rng = np.random.default_rng(seed)
    corners = np.sort(np.rint(rng.random((rng.integers(0, 12), 2, 2)) * size / 2) * 2, axis=1)
    boxes = corners.reshape(-1, 4)[(corners[:, 0] < corners[:, 1]).all(axis=1)]
    return {"image": np.zeros((*size, 3), np.uint8), "boxes": boxes, "classes": rng.integers(1, 4, len(boxes))}


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from([None, 0.5, 1.5]), st.sampled_from([0, 0.5]))
def test_fcos_targets_are_those_of_trying_every_pair(seed, radius, offset):
    example, levels = random_example(seed, (150, 200)), range(2, 6)
    labeller = t.LabelLocations(min_level=2, max_level=5, center_radius=radius, location_offset=offset)
    result, cells = labeller.map(example), labeller.locations_for((150, 200)).boxes
    boxes, classes = np.vstack([example["boxes"], np.zeros(4)]), np.append(example["classes"], 0)
    places, strides = (cells[:, None, :2] + cells[:, None, 2:]) / 2, cells[:, 2:3] - cells[:, :1]
    distances = np.concatenate([places - boxes[:, :2], boxes[:, 2:] - places], axis=2)
    allowed = np.abs(places - (boxes[:, :2] + boxes[:, 2:]) / 2).max(axis=2) < (radius or np.inf) * strides
    allowed &= (distances.min(axis=2) > 0) & (distances.max(axis=2) > 4 * strides * (strides > 4))
    allowed &= (distances.max(axis=2) < 8 * strides) | (strides == 32)
    owner, matched = np.where(allowed, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1), np.inf).argmin(1), allowed.any(1)
    own = (distances[np.arange(len(cells)), owner] / strides * matched[:, None]).reshape(-1, 2, 2)
    np.testing.assert_array_equal(joined(result, "cls_targets", levels)[:, 0], classes[owner] * matched - 1)
    np.testing.assert_allclose(joined(result, "box_targets", levels), own.reshape(-1, 4))
    centerness = np.sqrt((own.min(axis=1) / own.max(axis=1).clip(1e-9)).prod(axis=1))
    np.testing.assert_allclose(joined(result, "centerness_targets", levels)[:, 0], centerness, 1e-6)
    assert result["mean_num_positives"] == matched.sum()


@settings(max_examples=25)
@given(st.integers(0, 999))
def test_heatmaps_are_the_papers_gaussians(seed):
    example = random_example(seed, (150, 202))
    result, expected = t.LabelCenters(num_classes=3).map(example), np.zeros((38, 51, 3))
    for box, number in zip(example["boxes"] / 4, example["classes"], strict=True):
        (radius,) = gaussian_radii(np.ceil(box[None, 2:] - box[:2]), 0.7)
        apart = np.moveaxis(np.mgrid[:38, :51], 0, -1) - (box[:2] + box[2:]) // 2
        bell = np.exp(-(apart**2).sum(axis=2) / (2 * ((2 * radius + 1) / 6) ** 2)) * (abs(apart).max(axis=2) <= radius)
        expected[..., number - 1] = np.maximum(expected[..., number - 1], bell)
    heatmaps = np.asarray(result["heatmaps"])
    np.testing.assert_allclose(heatmaps, expected, atol=1e-6)
    assert (heatmaps.reshape(-1, 3)[result["center_indices"], example["classes"] - 1] == 1).all()


def test_radii_by_hand():
    # For a square of side s the least root is (sqrt(1.96 + 0.84) - 1.4) * s = 0.273 s.
    assert gaussian_radii(np.array([[1.0, 1], [10, 10], [100, 100]]), 0.7).tolist() == [0, 2, 27]


def decoded(name, recipe, batch):
    """The boxes and classes that a batch's targets stand for, each once."""
    if name == "centernet":
        return recipe.decode_boxes(batch["center_indices"], batch["center_offsets"], batch["box_sizes"]), batch[
            "classes"
        ]
    boxes = recipe.decode_boxes(joined(batch, "box_targets"), batch["images"].shape[1:3])
    classes = joined(batch, "cls_targets")[..., 0] + 1
    for row, own in enumerate(classes):
        at = np.flatnonzero(own > 0)
        repeats = np.tril(np.abs(boxes[row, at, None] - boxes[row, at]).max(axis=2) < 0.01, -1).any(axis=1)
        own[at[repeats]] = 0
    return boxes, classes


@pytest.mark.parametrize("name", SMALL)
def test_the_targets_decode_to_the_ground_truth(name, shapes):
    loader = Loader(shapes, SMALL[name], mode="eval", global_batch_size=8)
    evaluator = CocoEvaluator(loader)
    for batch in loader:
        boxes, classes = decoded(name, SMALL[name], batch)
        evaluator.add(batch, boxes, np.ones(classes.shape), classes)
    assert evaluator.scores()["AP"] > 0.98


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_compact_batches_expand_to_the_same_targets(name, mode, shapes):
    options = {"mode": mode, "global_batch_size": 8}
    plain, compact = (Loader(shapes[:5], SMALL[name], compact=each, **options) for each in (False, True))
    assert not any("targets" in key or key == "heatmaps" for key in compact.batch_at(0))
    for local in False, True:
        expanded = compact.finish(compact.batch_at(0, local=local))
        for key, value in plain.batch_at(0).items():
            np.testing.assert_allclose(expanded[key], value, atol=0.01 if key == "images" else 1e-5, err_msg=key)


def test_heatmaps_have_a_channel_for_each_class(shapes):
    def channels(recipe, data=shapes):
        return Loader(data, recipe, global_batch_size=8).batch_at(0)["heatmaps"].shape[-1]

    recipe, data = SMALL["centernet"], [{"image": np.zeros((9, 9, 3), "u1"), "boxes": [[1, 1, 8, 8]], "classes": [5]}]
    assert channels(recipe) == max(shapes.class_names)
    assert channels(recipe.insert(t.MergeClasses(), after="clean_boxes")) == 1
    assert channels(recipe.insert(t.MapClasses(class_ids=(9, 5)), after="clean_boxes"), data) == 2
    with pytest.raises(ConfigError, match="Give num_classes"):
        channels(recipe, data)
    with pytest.raises(DataError, match=r"record 0.*class 5 has no heat map"):
        channels(recipes.CenterNet(num_classes=4), data)
    with pytest.raises(ConfigError, match="must be 4 rising numbers"):
        recipes.FCOS(size_limits=(64, 32, 256, 512))
