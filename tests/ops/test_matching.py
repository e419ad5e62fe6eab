import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxinput.ops import boxes as box_ops
from jaxinput.ops.anchors import pyramid_anchors
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.ops.matching import match
from jaxinput.ops.warp_parts import Flip

ANCHORS = pyramid_anchors(
    (75, 100), min_level=2, max_level=5, num_scales=2, aspect_ratios=(1.0, 2.0, (0.7, 1.4)), anchor_scale=4.0
)


def dense_match(boxes, low, high):
    """The references' way: every box against every anchor."""
    owner = np.full(len(ANCHORS), -1)
    if not len(boxes):
        return owner
    g, a = boxes[:, None], ANCHORS.boxes[None]
    shared = (np.minimum(g[..., 2:], a[..., 2:]) - np.maximum(g[..., :2], a[..., :2])).clip(0).prod(-1)
    union = ((g[..., 2:] - g[..., :2]).prod(-1) + (a[..., 2:] - a[..., :2]).prod(-1)) - shared
    iou = np.where(shared == 0, np.float32(0), shared / union)
    best = iou.max(axis=0)
    owner = np.where(best >= np.float32(high), iou.argmax(axis=0), np.where(best < np.float32(low), -1, -2))
    for box in reversed(range(len(boxes))):
        owner[iou[box].argmax()] = box
    return owner


def sparse_match(boxes, low, high):
    index, owners = match(boxes, ANCHORS, matched_threshold=high, unmatched_threshold=low)
    assert len(set(index)) == len(index)
    owner = np.full(len(ANCHORS), -1)
    owner[index] = owners
    return owner


@given(st.integers(0, 2**32), st.integers(0, 12), st.sampled_from([(0.5, 0.5), (0.3, 0.7), (0.01, 1.0)]), st.booleans())
def test_equals_the_dense_matcher(seed, count, thresholds, whole_pixels):
    rng = np.random.default_rng(seed)
    corner, sides = rng.uniform(-30, 110, (count, 2)), np.exp(rng.uniform(-4, 5.5, (count, 2)))
    boxes = np.concatenate([corner, corner + sides], axis=1).astype(np.float32)
    boxes = boxes.round() if whole_pixels else boxes
    boxes = np.concatenate([boxes, boxes[:1], ANCHORS.boxes[rng.integers(len(ANCHORS), size=count // 6)]])
    assert_array_equal(sparse_match(boxes, *thresholds), dense_match(boxes, *thresholds))


@given(st.lists(st.tuples(*[st.floats(width=32)] * 4), min_size=1, max_size=4))
def test_any_floats_give_anchors_and_boxes_that_exist(corners):
    index, owner = match(np.float32(corners), ANCHORS, matched_threshold=0.5, unmatched_threshold=0.4)
    assert 0 <= index.min() <= index.max() < len(ANCHORS)
    assert -2 <= owner.min() <= owner.max() < len(corners)


@pytest.mark.parametrize("coder", [BoxCoder(), BoxCoder(scales=(10.0, 10.0, 5.0, 5.0), add_epsilon=True)])
def test_decoding_undoes_both_encoders(coder):
    boxes = np.float32([[3, 4, 50, 30], [20, 60, 22, 99]])
    index, owner = match(boxes, ANCHORS, matched_threshold=0.5, unmatched_threshold=0.5)
    targets = coder.encode_matches(boxes, ANCHORS.boxes, index, owner)
    assert_allclose(coder.encode(list(boxes[owner].T), ANCHORS.boxes[index]), targets.T, atol=1e-6)
    assert_allclose(coder.decode(targets, ANCHORS.boxes[index]), boxes[owner], atol=1e-4)


@given(st.integers(1, 9999), st.integers(0, 2**32))
def test_fractions_come_back_exactly_also_after_a_flip(width, seed):
    fractions = np.random.default_rng(seed).random((50, 4), np.float32)
    pixels = box_ops.to_pixels(fractions, 77, width)
    assert_array_equal(box_ops.to_fractions(pixels, 77, width), fractions)
    assert_array_equal(
        box_ops.to_fractions(Flip((77, width), 1).boxes(pixels)[0], 77, width)[:, 1], 1 - fractions[:, 3]
    )
