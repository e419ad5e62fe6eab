"""What the recorded outputs cannot show: the distributions, the faults put right, and awkward inputs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinput.ops.augment import colour, geometry, gridmask, operations, policies, tables
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.augment.operations import Scene, Step
from jaxinput.ops.maps import DeferredMap
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.warp import Warp, move_boxes, move_picture
from jaxinput.ops.warp_parts import PolicyMove

NAMES = sorted({step.name for policy in tables.POLICIES.values() for steps in policy for step in steps})


class OnlyRandom:
    """A generator with no method but the one whose stream is stable."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed).random


def draws(seed=0):
    return Draws(OnlyRandom(seed))


def scene(boxes, size=(40, 60), **settings):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    return Scene(image, np.float32(boxes).reshape(-1, 4), **settings)


def test_integers_and_orders_are_uniform():
    source = draws()
    assert np.bincount([source.integer(2, 4) for _ in range(3000)]) == pytest.approx([0, 0, 1e3, 1e3, 1e3], abs=90)
    counts = np.unique([source.order(3) for _ in range(3000)], axis=0, return_counts=True)[1]
    assert counts == pytest.approx([500] * 6, abs=70)


@pytest.mark.parametrize("alpha", [0.001, 0.3, 1, 5])
def test_dirichlet_has_its_mean_and_variance(alpha):
    source = draws()
    weights = np.array([source.dirichlet(alpha, 3) for _ in range(4000)])
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    np.testing.assert_allclose(weights.mean(axis=0), 1 / 3, atol=0.025)
    np.testing.assert_allclose(weights.var(axis=0), (2 / 9) / (3 * alpha + 1), rtol=0.08)


def test_contrast_pivots_on_the_mean_grey():
    image = np.uint8([[[40] * 3, [120] * 3]])
    np.testing.assert_array_equal(colour.contrast(image, 1.5), [[[20] * 3, [140] * 3]])


@pytest.mark.parametrize(
    ("level", "expected"), [(0, [255, 128, 127, 0]), (10, [0, 127, 128, 255]), (15, [0, 127, 127, 0])]
)
def test_solarize_inverts_nothing_at_full_strength_and_half_at_level_15(level, expected):
    start = Scene(np.uint8([[0, 127, 128, 255]])[..., None].repeat(3, axis=2), np.zeros((0, 4), "f"))
    assert operations.apply(start, Step("Solarize", 1, level), 1, draws()).image[0, :, 0].tolist() == expected


def test_a_box_moved_out_of_the_image_is_dropped_unless_strips_are_asked_for():
    boxes, step = [[0.25, 0.1, 0.5, 0.3], [0.25, 0.5, 0.5, 1]], Step("TranslateX", 1, 1)
    dropped = operations.apply(scene(boxes), step, 1, draws())
    assert len(dropped.boxes) == 1
    np.testing.assert_allclose(dropped.boxes, [[0.25, 5 / 60, 0.5, 35 / 60]], atol=1e-7)
    kept = operations.apply(scene(boxes, keep_border_strips=True), step, 1, draws())
    assert len(kept.boxes) == 2
    np.testing.assert_allclose(kept.boxes[0], [0.25, 0, 0.5, 0.05], atol=1e-7)


@pytest.mark.parametrize("name", ["BoxCutout", "in:Equalize", "in:Rotate", "in:Cutout"])
@pytest.mark.parametrize("box", [[1, 0, 1, 1], [0, 1, 1, 1], [0.8, 0, 0.2, 1], [np.nan, 0, 1, 1]])
def test_a_box_without_pixels_is_skipped(name, box):
    start = scene([box])
    np.testing.assert_array_equal(operations.apply(start, Step(name, 3, 10), 1, draws()).image, start.image)


def test_each_box_is_visited_with_a_third_of_the_probability():
    start, source = scene([[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1]]), draws()
    visits = [len(operations.apply(start, Step("in:Flip", 0.9, 0), 1, source).moves) for _ in range(1500)]
    assert np.bincount(visits) / 1500 == pytest.approx([0.49, 0.42, 0.09], abs=0.035)


def test_aug_mix_draws_its_depth_for_each_example():
    start = Scene(np.zeros((1, 1, 3), np.uint8), np.zeros((0, 4), np.float32))
    source, policy = draws(), [(Step("SolarizeAdd", 1, 1),)]
    source.dirichlet = lambda alpha, size: [1.0]
    mixed = [policies.aug_mix(start, policy, source, width=1, depth=-1, alpha=1)[0, 0, 0] for _ in range(300)]
    values, counts = np.unique(mixed, return_counts=True)
    assert values.tolist() == [11, 22, 33]
    assert counts.min() > 70


def test_grid_periods_span_both_ends_and_tiny_images_get_no_grid():
    source = draws()
    grids = [gridmask.draw_grid(12, 30, 0, source) for _ in range(400)]
    assert {grid.period for grid in grids} == {6, 7, 8, 9}
    assert {grid.start_x for grid in grids if grid.period == 6} == set(range(7))
    assert [gridmask.draw_grid(*size, 0, source) for size in [(1, 50), (3, 50), (50, 3)]] == [None] * 3


@pytest.mark.parametrize("move", [geometry.Mirror(), geometry.Rotate(90), geometry.Translate(0, -5)])
def test_a_moved_box_bounds_its_moved_mask(move):
    mask = np.zeros((1, 32, 32), bool)
    mask[0, 4:12, 8:28] = True
    part = PolicyMove((32, 32), move)
    rows, columns = np.nonzero(np.asarray(part.picture(DeferredMasks(mask, (32, 32))))[0])
    box = part.boxes(np.float64([[4, 8, 12, 28]]))[0][0]
    snap = 1 if isinstance(move, geometry.Rotate) else 0  # Turned corners are truncated to whole pixels.
    assert box.tolist() == pytest.approx([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1], abs=snap)


@given(
    name=st.sampled_from(NAMES),
    level=st.floats(0, 30),
    sign=st.sampled_from([1, -1]),
    size=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    corners=st.lists(st.tuples(*[st.floats(0, 1)] * 4), max_size=3),
)
def test_any_operation_leaves_its_input_alone_and_masks_follow_the_pixels(name, level, sign, size, corners):
    start = scene(np.sort(np.reshape(corners, (-1, 2, 2)), axis=1), size)
    image, boxes = start.image.copy(), start.boxes.copy()
    result = operations.apply(start, Step(name, 3, level), sign, draws())
    np.testing.assert_array_equal(start.image, image)
    np.testing.assert_array_equal(start.boxes, boxes)
    assert (result.image.shape, result.image.dtype) == (image.shape, np.uint8)
    assert ((result.boxes >= 0) & (result.boxes <= 1)).all()
    assert len(result.boxes) == len(move_boxes(Warp(size, result.moves), boxes * np.float64(size * 2))[0])
    if result.moves:
        followed = move_picture(Warp(size, result.moves), DeferredMap(image, colour.GREY, nearest=True))
        np.testing.assert_array_equal(followed, result.image)
