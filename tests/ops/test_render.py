import io

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from jaxinput.ops.deferred import Padded, Scatter
from jaxinput.ops.image import PLAIN, DeferredImage, Encoded
from jaxinput.ops.render import render
from jaxinput.ops.sampling import Axis

sides = st.integers(1, 40)
edits = st.one_of(
    st.tuples(st.just("flip")),
    st.tuples(st.just("crop"), st.floats(0, 0.99), st.floats(0, 0.99), sides, sides),
    st.tuples(st.just("resize"), sides, sides, st.sampled_from(["half_pixel", "legacy", "corners"])),
    st.tuples(st.just("pad"), st.integers(0, 9), st.integers(0, 9)),
    st.tuples(st.just("tone"), st.sampled_from([0.5, -1.0]), st.sampled_from([0.0, 3.0])),
)


def resample(array, size, method):
    """Bilinear resizing of the first axis, written out."""
    n, d = len(array), np.arange(size)
    at = {"half_pixel": (d + 0.5) * n / size - 0.5, "legacy": d * n / size, "corners": d * (n - 1) / max(size - 1, 1)}
    at = at[method].clip(0, n - 1)
    low, share = at.astype(int), (at % 1)[:, None, None]
    return array[low] * (1 - share) + array[np.minimum(low + 1, n - 1)] * share


def guarded(shape, dtype, offset):
    """An array at any alignment, and a check that nothing around it was written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    start = 64 + offset * np.dtype(dtype).itemsize
    memory = np.full(start + size + 64, 0xA5, np.uint8)
    return memory[start : start + size].view(dtype).reshape(
        shape
    ), lambda: (memory[:start] == 0xA5).all() and (memory[start + size :] == 0xA5).all()


@given(sides, sides, st.lists(edits, max_size=6), st.integers(0, 15))
def test_any_chain_of_edits_equals_doing_them_one_by_one(height, width, chain, offset):
    pixels = np.random.default_rng(height * width).integers(0, 256, (height, width, 3), np.uint8)
    image, expected = DeferredImage(pixels), pixels.astype(np.float64)
    for name, *values in chain:
        h, w = expected.shape[:2]
        if name == "flip":
            image, expected = image.flipped(), expected[:, ::-1]
        elif name == "crop":
            top, left = int(values[0] * h), int(values[1] * w)
            image = image.cropped(top, left, *values[2:])
            expected = expected[top : top + values[2], left : left + values[3]]
        elif name == "resize":
            image = image.resized(*values)
            expected = resample(resample(expected, values[0], values[2]).swapaxes(0, 1), *values[1:]).swapaxes(0, 1)
        elif name == "pad":
            image = image.padded(h + values[0], w + values[1])
            expected = np.pad(expected, ((0, values[0]), (0, values[1]), (0, 0)))
        else:
            image = image.toned(np.float32([[values[0]] * 3, [values[1]] * 3, [0] * 3]))
            expected = expected * values[0] + values[1]
    out, untouched = guarded(expected.shape, image.dtype, offset)
    image.write(out)
    assert_allclose(out, expected, rtol=0, atol=5e-3)
    assert untouched()


@given(sides, sides, sides, sides)
def test_antialiasing_is_pillows(height, width, new_height, new_width):
    grey = np.random.default_rng(0).uniform(0, 255, (height, width)).astype(np.float32)
    expected = Image.fromarray(grey).resize((new_width, new_height), Image.Resampling.BILINEAR)
    actual = np.asarray(DeferredImage.of(grey).resized(new_height, new_width, "antialias"))
    assert_allclose(actual[..., 1], expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_floats_are_rounded_as_numpy_rounds_them(dtype):
    exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    exact = np.sort(exact[np.isfinite(exact) & (np.abs(exact) < 1e30)])
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2), [65520, -1e9]])
    pixels = np.repeat(values.astype(np.float32), 3).reshape(1, -1, 3)
    with np.errstate(over="ignore"):
        assert_array_equal(np.asarray(DeferredImage(pixels).astype(dtype)), pixels.astype(dtype))


def test_uint8_is_rounded_and_limited():
    pixels = np.float32([[[-7, 0.5, 1.5], [254.4, 254.6, 999]]])
    assert np.asarray(DeferredImage(pixels).astype(np.uint8)).tolist() == [[[0, 0, 2], [254, 255, 255]]]


@given(st.floats(width=32), st.floats(width=32), sides, sides)
def test_any_window_samples_inside_the_picture(first, last, count, size):
    index, weight = Axis(range(count), size, range(size), "corners", (first, last)).taps()
    assert index.max() < count
    assert_allclose(weight.sum(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("stored", "region", "message"),
    [(4, (0, 0, 5, 5), "stored picture"), (5, (1, 0, 5, 5), "outside the canvas"), (5, (0, 0, 5, 4), "larger")],
)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_the_kernel_refuses_to_leave_its_arrays(stored, region, message, dtype):
    taps = Axis.of(range(5)).taps()
    with pytest.raises(ValueError, match=message):
        render(np.zeros((stored, 6, 3), np.uint8), taps, taps, PLAIN, np.zeros((5, 5, 3), dtype), region)


@pytest.mark.parametrize("size", [(640, 800), (643, 797)])
def test_scaled_decoding_shows_the_same_place(size):
    y, x = np.mgrid[: size[0], : size[1]]
    ramps = np.stack([y * 255 / size[0], x * 255 / size[1], 0 * x + 128], axis=-1).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(ramps).save(file, "JPEG", quality=98, subsampling=0)
    full, scaled = (
        image.cropped(13, 27, 600, 700).flipped().resized(60, 70, "half_pixel")
        for image in (DeferredImage(ramps), DeferredImage(Encoded(file.getvalue(), 1)))
    )
    assert scaled._stored()[1] == 8
    # The ramps rise by 3 levels per output pixel, so this bounds any shift to a tenth of one.
    assert np.abs((np.asarray(full) - np.asarray(scaled)).mean(axis=(0, 1))).max() < 0.3
    assert_allclose(scaled, full, atol=2.5)


@given(st.integers(0, 70), st.integers(1, 4), st.integers(0, 9), st.sampled_from(["i1", "f2", "f4"]), st.data())
def test_scatter_fills_its_rows_and_no_others(rows, width, start, dtype, data):
    index = np.array(data.draw(st.lists(st.integers(-5, 90), unique=True)), np.int32)
    values = (np.arange(len(index) * width) % 100).reshape(-1, width).astype(dtype)
    table = np.full((100, width), -1, dtype)
    table[index[index >= 0]] = values[index >= 0]
    out, untouched = guarded((rows, width), dtype, data.draw(st.integers(0, 63)))
    Scatter((rows, width), -1, index, values, start).write(out)
    assert_array_equal(out, table[start : start + rows])
    assert untouched()


@pytest.mark.parametrize("count", [0, 3, 100])
def test_large_padding(count):
    values = np.ones((count, 33, 33), np.float32)
    assert_array_equal(Padded(values, 100, -1), np.concatenate([values, np.full((100 - count, 33, 33), -1)]))


def test_bytes_are_the_rounded_floats_at_any_size_and_leave_the_rest_of_the_canvas():
    rng = np.random.default_rng(0)
    for _ in range(400):
        height, width, *size = rng.integers(1, 70, 4).tolist()
        image = DeferredImage(rng.integers(0, 256, (height, width, 3), np.uint8))
        image = image.cropped(int(rng.integers(height)), int(rng.integers(width)), *rng.integers(1, 70, 2).tolist())
        image = image.flipped(int(rng.integers(2))).resized(*size, rng.choice(["half_pixel", "legacy", "nearest"]))
        image = image.flipped(int(rng.integers(2))).padded(*(np.array(size) + rng.integers(0, 20, 2)).tolist())
        canvas = np.full((100, 100, 3), 7, np.uint8)
        expected = canvas.copy()
        expected[3 : 3 + image.size[0], 5 : 5 + image.size[1]] = np.rint(np.asarray(image))
        image.astype(np.uint8).draw(canvas, 3, 5)
        assert_array_equal(canvas, expected)
