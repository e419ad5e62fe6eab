"""The fused kernel: resample, normalise, pad and convert, touching each output pixel once.

It works a row at a time in buffers that fit the first-level cache. Stored rows are blended first, because that
pass is contiguous and vectorises; the references blend columns first, which differs by float32 rounding only.
"""

import ml_dtypes
import numpy as np

from jaxinput.ops import simd
from jaxinput.ops.jit import kernel

Taps = tuple[np.ndarray, np.ndarray]

_FLOAT32, _BFLOAT16, _FLOAT16, _UINT8 = range(4)
_SPARE = 4
_KINDS = {
    np.dtype(np.float32): _FLOAT32,
    np.dtype(ml_dtypes.bfloat16): _BFLOAT16,
    np.dtype(np.float16): _FLOAT16,
    np.dtype(np.uint8): _UINT8,
}


def render(
    pixels: np.ndarray,
    rows: Taps,
    columns: Taps,
    tone: np.ndarray,
    out: np.ndarray,
    region: tuple[int, int, int, int],
) -> None:
    """Draws `pixels` at the top left of a region of `out`, and pads the rest of that region.

    Args:
        pixels: uint8 or float32 [h, w, 3].
        rows, columns: from `Axis.taps`.
        tone: float32 [3, 3]: per channel a scale, a bias, and the value of padding.
        out: C-contiguous [H, W, 3] of float32, bfloat16, float16 or uint8. Values are rounded to nearest.
        region: (top, left, height, width).
    """
    if out.dtype not in _KINDS or not out.flags.c_contiguous:
        raise ValueError(f"Images are written as contiguous {', '.join(map(str, _KINDS))}, not as {out.dtype}.")
    stored = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    stored.flags.writeable = False  # Numba would compile writable input separately.
    target = out.reshape(len(out), -1).view(np.uint8)
    _render(stored, *rows, *columns, tone, target, _KINDS[out.dtype], out.itemsize, region)


@kernel
def _render(
    pixels: np.ndarray,
    row_index: np.ndarray,
    row_weight: np.ndarray,
    column_index: np.ndarray,
    column_weight: np.ndarray,
    tone: np.ndarray,
    out: np.ndarray,
    kind: int,
    itemsize: int,
    region: tuple[int, int, int, int],
) -> None:
    top, left, height, width = region
    begin, end = 3 * left * itemsize, 3 * (left + width) * itemsize
    first, last = 3 * np.int64(column_index.min()), 3 * np.int64(column_index.max()) + 3
    if min(top, left) < 0 or top + height > out.shape[0] or end > out.shape[1]:
        raise ValueError("The region lies outside the canvas.")
    if len(row_index) > height or len(column_index) > width:
        raise ValueError("The picture is larger than its region.")
    if row_index.max() >= pixels.shape[0] or last > pixels.shape[1]:
        raise ValueError("The sampling reaches outside the stored picture.")

    # Pixels are moved four floats and two pixels at a time, so both buffers have spare floats at the end.
    blended = np.zeros(last - first + _SPARE, np.float32)
    line = np.empty(3 * width + _SPARE, np.float32)
    narrow = np.empty(3 * width * itemsize, np.uint8)
    finished = line.view(np.uint8) if kind == _FLOAT32 else narrow
    offsets, weights = _column_tables(column_index, column_weight, first)

    for x in range(3 * width):
        line[x] = tone[2, x % 3]
    _convert(line[: 3 * width], narrow, kind)
    for y in range(len(row_index), height):
        _copy(finished, out[top + y, begin:end])

    drawn = 3 * len(column_index)
    for y in range(len(row_index)):
        _blend_rows(pixels, row_index[y], row_weight[y], first, blended[: last - first])
        _blend_columns(blended, offsets, weights, column_index.shape[1], tone, line)
        for x in range(_SPARE):
            line[drawn + x] = tone[2, x % 3]
        _convert(line[:drawn], narrow, kind)
        _copy(finished, out[top + y, begin:end])
    simd.fence()


@kernel
def _blend_rows(pixels: np.ndarray, index: np.ndarray, weight: np.ndarray, first: int, out: np.ndarray) -> None:
    a, b, u, v = pixels[index[0], first:], pixels[index[1], first:], weight[0], weight[1]
    for x in range(len(out)):
        out[x] = np.float32(a[x]) * u + np.float32(b[x]) * v
    for k in range(2, len(index)):
        a, u = pixels[index[k], first:], weight[k]
        if u != 0:
            for x in range(len(out)):
                out[x] += np.float32(a[x]) * u


@kernel
def _column_tables(index: np.ndarray, weight: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    """The taps as flat offsets into a blended row, and their weights.

    Two taps are neighbours, and become one offset and the share of the pixel after it, for an even count of pixels.
    """
    count, taps = index.shape
    if taps != 2:
        offsets = np.empty(count * taps, np.uint32)
        for x in range(count):
            for k in range(taps):
                offsets[x * taps + k] = 3 * index[x, k] - first
        return offsets, weight.reshape(-1)
    offsets, shares = np.zeros(count + count % 2, np.uint32), np.zeros(4 * (count + 1), np.float32)
    for x in range(count):
        near, far, share = index[x, 0], index[x, 1], weight[x, 1]
        if near == far:
            share = np.float32(0)
        elif far < near and share != 0:
            near, share = far, weight[x, 0]
        offsets[x] = 3 * near - first
        for lane in range(4):
            shares[4 * x + lane] = share
    return offsets, shares


@kernel
def _blend_columns(
    line: np.ndarray, offsets: np.ndarray, weights: np.ndarray, taps: int, tone: np.ndarray, out: np.ndarray
) -> None:
    scale = (tone[0, 0], tone[0, 1], tone[0, 2], tone[0, 2])
    bias = (tone[1, 0], tone[1, 1], tone[1, 2], tone[1, 2])
    if taps == 2:
        for pair in range(len(offsets) // 2):
            simd.interpolate_two(line, offsets, weights, out, 2 * pair, scale, bias)
        return
    for x in range(len(offsets) // taps):
        at = np.uint64(x * taps)
        pixel = simd.weigh(line, offsets[at], weights[at])
        for k in range(1, taps):
            pixel = simd.add(pixel, simd.weigh(line, offsets[at + np.uint64(k)], weights[at + np.uint64(k)]))
        simd.store(out, 3 * x, pixel, scale, bias)


@kernel
def _convert(line: np.ndarray, out: np.ndarray, kind: int) -> None:
    """Rounds float32 values into the bytes `out`, ties to even. Float32 itself needs no pass."""
    u32 = np.uint32
    if kind == _UINT8:
        for x in range(len(line)):
            value = line[x] if line[x] > 0 else np.float32(0)
            out[x] = np.int32(np.rint(value if value < 255 else np.float32(255)))
    elif kind == _BFLOAT16:
        bits, halves = line.view(u32), out.view(np.uint16)
        for x in range(len(line)):
            halves[x] = u32(bits[x] + u32(0x7FFF) + (u32(bits[x] >> u32(16)) & u32(1))) >> u32(16)
    elif kind == _FLOAT16:
        bits, halves = line.view(u32), out.view(np.uint16)
        for x in range(len(line)):
            size = u32(bits[x] & u32(0x7FFFFFFF))
            # Rebias the exponent by 112 and round 13 bits away; below 2**-14, count steps of 2**-24 instead.
            normal = u32(size - u32(112 << 23) + u32(0xFFF) + (u32(size >> u32(13)) & u32(1))) >> u32(13)
            tiny = u32(np.int32(np.rint(min(abs(line[x]), np.float32(1)) * np.float32(2.0**24))))
            half = tiny if size < u32(113 << 23) else min(u32(normal), u32(0x7C00))
            half = u32(0x7E00) if size > u32(0x7F800000) else half
            halves[x] = half | (u32(bits[x] >> u32(16)) & u32(0x8000))


@kernel
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    """Fills the bytes `out`, bypassing the cache: nothing on this host reads a batch again."""
    head = min(-np.int64(out.ctypes.data) % 64, len(out))
    tail = head + (len(out) - head) // 64 * 64
    for x in range(head):
        out[x] = source[x]
    for x in range(head, tail, 64):
        simd.stream(out, x, source, x)
    rest, into = source[tail:], out[tail:]
    for x in range(len(into)):
        into[x] = rest[x]
