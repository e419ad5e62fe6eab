"""The fused kernel: resample, normalise, pad and convert, touching each output pixel once.

It works a row at a time in buffers that fit the first-level cache. Stored rows are blended first, because that
pass is contiguous and vectorises; the references blend columns first, which differs by float32 rounding only.
While it blends a row's columns it sends the last row out and fetches the next, so memory and arithmetic overlap.
"""

from typing import Any

import ml_dtypes
import numpy as np

from jaxinput.ops import simd
from jaxinput.ops.jit import inner_kernel, kernel

Taps = tuple[np.ndarray, np.ndarray]

_FLOAT32, _BFLOAT16, _FLOAT16, _UINT8, _PLAIN_UINT8 = range(5)
_KINDS = {
    np.dtype(np.float32): _FLOAT32,
    np.dtype(ml_dtypes.bfloat16): _BFLOAT16,
    np.dtype(np.float16): _FLOAT16,
    np.dtype(np.uint8): _UINT8,
}
#: A tone is float32 [3, 3]: per channel a scale and a bias for the pixels, and the value of padding.
PLAIN = np.array([[1, 1, 1], [0, 0, 0], [0, 0, 0]], np.float32)
# Adding 2**23 to a float32 in 0..255 rounds it, and leaves the result in its lowest byte.
_ROUNDING = PLAIN + np.array([[0], [2**23], [2**23]], np.float32)
_CHUNK = 16  # Pixels that are blended between two looks at memory.
_SPARE = 3 * _CHUNK + 4  # Floats past the end of a row that a chunk may touch.


def render(
    pixels: np.ndarray,
    rows: Taps,
    columns: Taps,
    tone: np.ndarray,
    out: np.ndarray,
    region: tuple[int, int, int, int],
    *,
    stream: bool = True,
) -> None:
    """Draws `pixels` at the top left of a region of `out`, and pads the rest of that region.

    Args:
        pixels: uint8 or float32 [h, w, 3].
        rows, columns: from `Axis.taps`.
        tone: See `PLAIN`.
        out: C-contiguous [H, W, 3] of float32, bfloat16, float16 or uint8. Values are rounded to nearest.
        region: (top, left, height, width).
        stream: Write past the cache. It pays unless `out` is about to be read.
    """
    if out.dtype not in _KINDS or not out.flags.c_contiguous:
        raise ValueError(f"Images are written as contiguous {', '.join(map(str, _KINDS))}, not as {out.dtype}.")
    kind = _KINDS[out.dtype]
    if kind == _UINT8 and tone is PLAIN and pixels.itemsize == 1:
        kind, tone = _PLAIN_UINT8, _ROUNDING
    stored = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    stored.flags.writeable = False  # Numba would compile writable input separately.
    target = out.reshape(len(out), -1).view(np.uint8)
    _render(stored, rows, columns, tone, target, kind, out.itemsize, region, stream)


@kernel
def _render(
    pixels: np.ndarray,
    rows: Taps,
    columns: Taps,
    tone: np.ndarray,
    out: np.ndarray,
    kind: int,
    itemsize: int,
    region: tuple[int, int, int, int],
    stream: bool,
) -> None:
    top, left, height, width = region
    begin, end = 3 * left * itemsize, 3 * (left + width) * itemsize
    first, last = 3 * int(columns[0].min()), 3 * int(columns[0].max()) + 3
    if min(top, left) < 0 or top + height > out.shape[0] or end > out.shape[1]:
        raise ValueError("The region lies outside the canvas.")
    if len(rows[0]) > height or len(columns[0]) > width:
        raise ValueError("The picture is larger than its region.")
    if rows[0].max() >= pixels.shape[0] or last > pixels.shape[1]:
        raise ValueError("The sampling reaches outside the stored picture.")

    # Two rows take turns: one is being made while the other is being sent.
    length = (3 * width + _SPARE + 15) // 16 * 16
    lines = np.empty((2, length), np.float32)
    finished = lines.view(np.uint8) if kind == _FLOAT32 else np.empty((2, length * itemsize), np.uint8)
    blended = np.zeros(last - first + _SPARE, np.float32)
    offsets, weights = _column_tables(columns[0], columns[1], first)
    buffers, tables = (blended, lines, finished), (offsets, weights, columns[0].shape)
    _draw(pixels, (first, last), rows, tables, tone, buffers, kind, out[top : top + height], (begin, end), stream)
    simd.fence()


@kernel
def _column_tables(index: np.ndarray, weight: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    """The taps as flat offsets into a blended row, and their weights.

    Two taps are neighbours, and become one offset and the share of the pixel after it, for whole chunks of pixels.
    """
    count, taps = index.shape
    if taps != 2:
        offsets = np.empty(count * taps, np.uint32)
        for x in range(count):
            for k in range(taps):
                offsets[x * taps + k] = 3 * index[x, k] - first
        return offsets, weight.reshape(-1)
    offsets = np.zeros(count + -count % _CHUNK, np.uint32)
    shares = np.zeros(4 * len(offsets), np.float32)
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


@inner_kernel
def _draw(
    pixels: np.ndarray,
    read: tuple[int, int],
    rows: Taps,
    columns: tuple[np.ndarray, np.ndarray, tuple[int, int]],
    tone: np.ndarray,
    buffers: tuple[np.ndarray, np.ndarray, np.ndarray],
    kind: int,
    out: np.ndarray,
    written: tuple[int, int],
    stream: bool,
) -> None:
    (first, last), (begin, end), (index, weight) = read, written, rows
    (offsets, weights, (count, taps)), (blended, lines, finished) = columns, buffers
    scale = (tone[0, 0], tone[0, 1], tone[0, 2], tone[0, 2])
    bias = (tone[1, 0], tone[1, 1], tone[1, 2], tone[1, 2])
    for turn in range(2):
        for x in range(lines.shape[1] // 3):
            for c in range(3):
                lines[turn, 3 * x + c] = tone[2, c]
        _convert(lines[turn], finished[turn], kind)
    for y in range(len(index), len(out)):
        _send(finished[0], out[y, begin:end], 0, stream)

    stride = 3 * _CHUNK * (last - first) // (3 * count) + 1  # The stored values that one chunk takes.
    for y in range(len(index)):
        _blend_rows(pixels, index[y], weight[y], first, blended[: last - first])
        line, previous, target = lines[y % 2], finished[1 - y % 2], out[max(y - 1, 0), begin : end if y else begin]
        sent = 0
        if taps == 2:
            at = head = simd.to_boundary(target)
            coming = min(y + 1, len(index) - 1)
            upper, lower = pixels[index[coming, 0], first:], pixels[index[coming, 1], first:]
            for chunk in range(len(offsets) // _CHUNK):
                for x in range(0, _CHUNK, 2):
                    simd.interpolate_two(blended, offsets, weights, line, chunk * _CHUNK + x, scale, bias)
                simd.prefetch(upper, chunk * stride)
                simd.prefetch(lower, chunk * stride)
                if stream and at + 192 <= len(target):
                    for part in range(0, 192, 64):
                        simd.stream(target, at + part, previous, at + part)
                    at += 192
            sent = at - head
        elif taps == 3:  # A constant count of taps lets the compiler unroll the sum.
            _blend_columns(blended, offsets, weights, 3, scale, bias, line)
        elif taps == 4:
            _blend_columns(blended, offsets, weights, 4, scale, bias, line)
        else:
            _blend_columns(blended, offsets, weights, taps, scale, bias, line)
        _send(previous, target, sent, stream)
        padding = line[3 * count :]
        for x in range(_CHUNK + 1):
            for c in range(3):
                padding[3 * x + c] = tone[2, c]
        _convert(line[: 3 * count], finished[y % 2], kind)
    _send(finished[(len(index) - 1) % 2], out[len(index) - 1, begin:end], 0, stream)


@inner_kernel
def _blend_rows(pixels: np.ndarray, index: np.ndarray, weight: np.ndarray, first: int, out: np.ndarray) -> None:
    a, b, u, v = pixels[index[0], first:], pixels[index[1], first:], weight[0], weight[1]
    done = min(len(index), 4)
    if done == 2:
        for x in range(len(out)):
            out[x] = np.float32(a[x]) * u + np.float32(b[x]) * v
    elif done == 3 or weight[3] == 0:
        c, w = pixels[index[2], first:], weight[2]
        for x in range(len(out)):
            out[x] = np.float32(a[x]) * u + np.float32(b[x]) * v + np.float32(c[x]) * w
    else:
        c, d, w, z = pixels[index[2], first:], pixels[index[3], first:], weight[2], weight[3]
        for x in range(len(out)):
            out[x] = np.float32(a[x]) * u + np.float32(b[x]) * v + np.float32(c[x]) * w + np.float32(d[x]) * z
    for k in range(done, len(index)):
        a, u = pixels[index[k], first:], weight[k]
        if u != 0:
            for x in range(len(out)):
                out[x] += np.float32(a[x]) * u


@inner_kernel
def _blend_columns(
    line: np.ndarray, offsets: np.ndarray, weights: np.ndarray, taps: int, scale: Any, bias: Any, out: np.ndarray
) -> None:
    for x in range(len(offsets) // taps):
        at = np.uint64(x * taps)
        pixel = simd.weigh(line, offsets[at], weights[at])
        for k in range(1, taps):
            pixel = simd.add(pixel, simd.weigh(line, offsets[at + np.uint64(k)], weights[at + np.uint64(k)]))
        simd.store(out, 3 * x, pixel, scale, bias)


@inner_kernel
def _convert(line: np.ndarray, out: np.ndarray, kind: int) -> None:
    """Rounds float32 values into the bytes `out`, ties to even. Float32 itself needs no pass."""
    u32 = np.uint32
    if kind == _PLAIN_UINT8:
        bits = line.view(u32)
        for x in range(len(line)):
            out[x] = bits[x]
    elif kind == _UINT8:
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


@inner_kernel
def _send(source: np.ndarray, out: np.ndarray, sent: int, stream: bool) -> None:
    """Fills the bytes `out`, but for the first `sent` after its first 64-byte boundary."""
    head = min(simd.to_boundary(out), len(out)) if stream else len(out)
    tail = head + (len(out) - head) // 64 * 64
    for x in range(head):
        out[x] = source[x]
    for x in range(head + sent, tail, 64):
        simd.stream(out, x, source, x)
    rest, into = source[tail:], out[tail:]
    for x in range(len(into)):
        into[x] = rest[x]
