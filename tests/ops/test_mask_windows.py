"""The short ways of decoding must agree with the full decoder, on sound masks and on damaged ones."""

import io
import json
import struct
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image
from pycocotools import mask as coco_mask

from jaxinput import DataError
from jaxinput.ops import codecs, mask_codecs
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.ops.mask_windows import decode_window

HEIGHT, WIDTH = 11, 17
WHOLE = (0, 0, HEIGHT, WIDTH)
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def random_window(rng, height=HEIGHT, width=WIDTH):
    (top, bottom), (left, right) = (sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in (height, width))
    return top, left, bottom, right


def assert_short_way_agrees(encoded, rng, size=(HEIGHT, WIDTH)):
    top, left, bottom, right = window = random_window(rng, *size)
    expected = decode_mask(encoded, *size)[top:bottom, left:right]
    with mock.patch.object(mask_codecs, "decode_mask", side_effect=AssertionError("It took the long way.")):
        assert_array_equal(decode_window(encoded, *size, window), expected, strict=True)


def png_of_lines(lines):
    packed = zlib.compress(lines.astype(np.uint8).tobytes())
    chunks = [b"IHDR" + struct.pack(">IIB4x", WIDTH, HEIGHT, 8), b"IDAT" + packed[:5], b"IDAT" + packed[5:], b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def saved(image, kind="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def rle_of(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


@given(seeds)
def test_png_with_every_filter(rng):
    lines = rng.choice([0, 1, 255], (HEIGHT, WIDTH + 1), p=[0.8, 0.1, 0.1])
    lines[:, 0] = rng.integers(5, size=HEIGHT)
    assert_short_way_agrees(png_of_lines(lines), rng)


@given(seeds, st.sampled_from([0, 0.03, 0.5, 0.97, 1]))
def test_rle(rng, density):
    rle = rle_of(rng.random((HEIGHT, WIDTH)) < density)
    assert_short_way_agrees(rle, rng)
    assert_short_way_agrees(json.dumps(rle).encode(), rng)


@given(seeds, st.lists(st.integers(3, 8), max_size=3))
def test_polygons_that_overlap_and_leave_the_image(rng, corners):
    polygons = [rng.uniform(-4, WIDTH + 4, 2 * count).tolist() for count in corners]
    assert_short_way_agrees(polygons, rng)
    assert_short_way_agrees(json.dumps(polygons).encode(), rng)


def test_real_polygons(coco):
    rng = np.random.default_rng(0)
    for example in (coco[index] for index in range(40)):
        for mask, crowd in zip(example["masks"], example["is_crowd"], strict=True):
            if not crowd:
                assert_short_way_agrees(mask, rng, codecs.image_size(example["image"]))


def test_other_encodings_take_the_long_way():
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[:4, :1] = 1
    image = Image.fromarray(mask * 255)
    files = [saved(image.convert(mode)) for mode in ("1", "P", "RGB", "LA", "I;16")] + [saved(image, "BMP")]
    for encoded in [*files, memoryview(saved(image)), {"counts": [0, 4, mask.size - 4]}, [0, 0, 1, 0, 1, 4, 0, 4]]:
        assert_array_equal(decode_window(encoded, HEIGHT, WIDTH, (1, 0, 6, 3)), mask[1:6, :3])
    for nothing in (None, b"", b"null", {}):
        assert not decode_window(nothing, HEIGHT, WIDTH, WHOLE).any()


@pytest.mark.parametrize(
    "encoded",
    [
        [[0, 0, 5, float("nan"), 5, 5]],
        [[0, 0, 5, 1e12, 5, 5]],
        [[0, 0, 5, 0, 5, 5, 1]],
        rle_of(np.ones((WIDTH, HEIGHT))),
        saved(Image.new("L", (HEIGHT, WIDTH))),
        png_of_lines(np.full((HEIGHT, WIDTH + 1), 5)),
        b"[[0, 0, 5",
    ],
    ids=range(7),
)
def test_bad_masks_are_refused(encoded):
    with pytest.raises(DataError):
        decode_window(encoded, HEIGHT, WIDTH, WHOLE)


@given(seeds, st.booleans())
def test_damage_has_the_full_decoders_outcome(rng, as_png):
    def outcome(decode, *window):
        try:
            return decode(bytes(data), HEIGHT, WIDTH, *window).tolist()
        except DataError:
            return "refused"

    mask = rng.random((HEIGHT, WIDTH)) < 0.2
    data = bytearray(saved(Image.fromarray(mask.view(np.uint8))) if as_png else json.dumps(rle_of(mask)).encode())
    at = rng.integers(len(data))
    if rng.random() < 0.3:
        del data[at:]
    else:
        data[at] = rng.integers(40, 120)
    assert outcome(decode_window, WHOLE) == outcome(decode_mask)
