import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pycocotools import mask as coco_mask

from jaxinput import counters
from jaxinput.errors import DataError
from jaxinput.ops.mask_codecs import bounds, decode_mask
from jaxinput.ops.mask_windows import decode_window
from tests.sources.loose_files import encode

BLOCK = np.zeros((4, 6), np.uint8)
BLOCK[1:3, 2:5] = 1
POLYGON = [2, 1, 5, 1, 5, 3, 2, 3]
RUNS = {"size": [4, 6], "counts": [9, 2, 2, 2, 2, 2, 5]}
STRING = {"size": [4, 6], "counts": coco_mask.encode(np.asfortranarray(BLOCK))["counts"].decode()}


@pytest.mark.parametrize("parsed", [[POLYGON], POLYGON, [[[2, 1], [5, 1], [5, 3], [2, 3]]], RUNS, STRING])
def test_every_form_of_one_mask_agrees(parsed):
    for encoded in (parsed, json.dumps(parsed, indent=1).encode()):
        np.testing.assert_array_equal(decode_mask(encoded, 4, 6), BLOCK)
    assert bounds(parsed) == (2, 1, 5, 3)


def test_image_files_and_arrays_are_masks():
    for encoded in (encode(BLOCK, "PNG"), encode(BLOCK * 255, "PNG"), BLOCK * 7.0):
        np.testing.assert_array_equal(decode_mask(encoded, 4, 6), BLOCK)


@pytest.mark.parametrize("encoded", [None, [], {}, b"", b"null", b"[ ]", [[]]])
def test_no_annotation_is_an_empty_mask(encoded):
    with counters.collecting() as tally:
        np.testing.assert_array_equal(decode_mask(encoded, 4, 6), 0 * BLOCK)
    assert not tally.counts


def test_a_two_point_polygon_is_dropped_and_counted():
    with counters.collecting() as tally:
        np.testing.assert_array_equal(decode_mask([[0, 0, 3, 3], POLYGON], 4, 6), BLOCK)
        assert not decode_mask([[355, 205, 355, 208]], 400, 400).any()
    assert tally.counts == {"short_polygons": 2}


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        ({**RUNS, "size": [6, 4]}, "size"),
        (encode(BLOCK.T, "PNG"), "size"),
        ({**RUNS, "counts": [9, 2]}, "add up"),
        ({**RUNS, "counts": [30, -6]}, "add up"),
        ({**RUNS, "counts": "o" * 40}, "damaged"),
        ({"size": [4, 6]}, "finite"),
        ([[*POLYGON, 1]], "odd number"),
        ([[0, 0, 1e9, 0, 5, 5]], "far larger"),
        ([[0, 0, float("nan"), 0, 5, 5]], "finite"),
        (b"[[1, 2", "valid JSON"),
        (7, "not polygons"),
    ],
)
def test_bad_masks_are_refused(encoded, cause):
    with pytest.raises(DataError, match=cause):
        decode_mask(encoded, 4, 6)


@given(arrays.arrays(bool, arrays.array_shapes(min_dims=2, max_dims=2, max_side=60)))
def test_compressed_rle_round_trips(mask):
    np.testing.assert_array_equal(decode_mask(coco_mask.encode(np.asfortranarray(mask, np.uint8)), *mask.shape), mask)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@settings(max_examples=50)
@given(st.integers(0, 2**32), st.lists(st.integers(3, 9), min_size=1, max_size=3))
def test_polygons_are_drawn_as_pycocotools_draws_them(seed, corners):
    polygons = [np.random.default_rng([seed, n]).uniform(-10, 50, 2 * n).tolist() for n in corners]
    expected = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, 30, 40)))
    np.testing.assert_array_equal(decode_mask(polygons, 30, 40), expected)


@settings(max_examples=200)
@given(
    st.recursive(
        st.none() | st.floats() | st.integers() | st.text("0123o?P", max_size=9),
        lambda inner: st.lists(inner, max_size=8) | st.fixed_dictionaries({"counts": inner}),
    )
)
def test_any_value_gives_a_mask_or_a_data_error(encoded):
    try:
        mask = decode_mask(encoded, 4, 6)
    except DataError:
        return
    assert mask.shape == (4, 6) and mask.dtype == np.uint8 and mask.max() <= 1


@pytest.mark.parametrize(("size", "count", "reach"), [(32, 1, 400_000), (32, 100, 400_000), (4000, 100, 100_000)])
def test_the_limit_on_outlines_is_on_their_sum_and_follows_the_image(size, count, reach):
    polygons = [[0, 0, reach, 0, 0, 9]] * count
    for decode in (decode_mask, lambda *arguments: decode_window(*arguments, (0, 0, 8, 8))):
        with pytest.raises(DataError, match="far larger than its image"):
            decode(polygons, size, size)
    assert decode_mask([[0, 0, 99_999, 0, 0, 9]], 480, 640)[:8].all()
