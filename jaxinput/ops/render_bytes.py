"""The renderer's sums for a compact image: bilinear, from bytes to bytes, with no tone.

With so little to write, blending the columns is the cost. So a vector holds one value of eight rows, and each pixel's
offset and share serve all eight.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from jaxinput.ops import simd
from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.scanlines import Taps, checked_span, neighbours, send
from jaxinput.ops.vectors import Emitter, Vector, intrinsic, transposed, vector_type

#: Values that are read, and pixels that are written, at once. A stored row must have as many values.
RUN = 16
_ROWS = 8
_FLOATS, _WORD = ir.VectorType(ir.FloatType(), _ROWS), ir.IntType(64)


@kernel
def render_bytes(
    pixels: np.ndarray, rows: Taps, columns: Taps, out: np.ndarray, region: tuple[int, int, int, int], stream: bool
) -> None:
    """`pixels` and `out` are uint8 [H, 3 * W], and each axis has two taps. Padding is 0."""
    (top, left, height, width), count = region, len(columns[0])
    first, last = checked_span(pixels, rows, columns, out, region, 1)
    first, size = min(first, pixels.shape[1] - RUN), count + -count % RUN
    offsets, shares = np.empty(size, np.uint32), np.empty(size, np.float32)
    for x in range(size):
        near, shares[x] = neighbours(columns, min(x, count - 1))
        offsets[x] = _ROWS * (3 * near - first)
    blended = np.zeros(_ROWS * (last - first + RUN + 3), np.float32)
    lines = np.zeros((_ROWS + 1, 3 * (width + RUN)), np.uint8)  # The last stays padding.
    buffers = np.empty(4 * _ROWS, np.int64), np.empty(2 * _ROWS, np.float32), blended, lines
    written = 3 * left, 3 * (left + count), 3 * (left + width)
    _draw(pixels, (first, last), rows, (offsets, shares), buffers, out[top : top + height], written, stream)
    simd.fence()


@inner_kernel
def _draw(
    pixels: np.ndarray,
    read: tuple[int, int],
    rows: Taps,
    columns: tuple[np.ndarray, np.ndarray],
    buffers: tuple[np.ndarray, ...],
    out: np.ndarray,
    written: tuple[int, int, int],
    stream: bool,
) -> None:
    (first, last), (index, weight), (offsets, shares), (begin, shown, end) = read, rows, columns, written
    starts, weights, blended, lines = buffers
    for y in range(0, len(index), _ROWS):
        for n in range(4 * _ROWS):  # The rows above and below each of these eight, and then of the next.
            row, tap = min(y + n % _ROWS + n // (2 * _ROWS) * _ROWS, len(index) - 1), n // _ROWS % 2
            starts[n] = index[row, tap] * pixels.shape[1]
            if n < 2 * _ROWS:
                weights[n] = weight[row, tap]
        for x in range(first, last, RUN):
            at = min(x, pixels.shape[1] - RUN)
            _blend_rows(pixels, starts, at, weights, blended, _ROWS * (at - first))
            for n in range(4):
                simd.prefetch(pixels, starts[np.uint64(2 * _ROWS + (x >> 2 & 12) + n)] + x)
        for x in range(0, len(offsets), RUN):
            _blend_columns(blended, offsets, shares, x, lines, lines.shape[1])
        for n in range(min(_ROWS, len(index) - y)):
            lines[n, shown - begin : 3 * len(offsets)] = 0
            send(lines[n, :], out[y + n, begin:end], 0, stream)
    for y in range(len(index), len(out)):
        send(lines[_ROWS, :], out[y, begin:end], 0, stream)


@intrinsic(types.void)
def _blend_rows(e: Emitter, pixels: int, starts: int, at: Any, weights: int, out: int, to: Any) -> None:
    """Blends 16 values, from `at` on, of eight pairs of rows."""
    builder, terms = e.builder, []
    for tap in range(2):
        begins = (e.load(starts, _WORD(_ROWS * tap + n), _WORD).value for n in range(_ROWS))
        rows = [e.load(pixels, builder.add(begin, at), vector_type(32, 4)) for begin in begins]
        words = transposed([rows[n].picked(range(8), rows[n + 4]) for n in range(4)])
        terms.append((words, e.load(weights, _WORD(_ROWS * tap), _FLOATS).value))
    for n in range(RUN):
        upper, lower = (
            builder.fmul(builder.sitofp((words[n // 4] >> 8 * (n % 4) & 255).value, _FLOATS), weight)
            for words, weight in terms
        )
        e.store(out, to, Vector(e, builder.fadd(upper, lower)), 32 * n)


@intrinsic(types.void)
def _blend_columns(e: Emitter, blended: int, offsets: int, shares: int, x: Any, out: int, stride: Any) -> None:
    """Makes 16 pixels, from `x` on, of the eight rows of `out`."""
    builder = e.builder

    def values() -> Any:
        for pixel in range(RUN):
            at = builder.zext(e.load(offsets, x, ir.IntType(32), 4 * pixel).value, _WORD)
            share = e.load(shares, x, ir.VectorType(ir.FloatType(), 1), 4 * pixel).picked([0] * _ROWS).value
            for channel in range(3):
                near, far = (e.load(blended, at, _FLOATS, 32 * (channel + gap)).value for gap in (0, 3))
                yield _rounded(e, builder.fadd(near, builder.fmul(builder.fsub(far, near), share)))

    def word() -> Vector:
        lower, upper = (next(each).packed(next(each), signed=True) for _ in range(2))
        return lower.packed(upper, signed=False).picked([n // 16 * 16 + n % 4 * 4 + n // 4 % 4 for n in range(32)])

    each = values()
    for third in range(3):
        for row, halves in enumerate(transposed([word() for _ in range(4)])):
            for half in range(2):
                to = builder.add(builder.mul(x, _WORD(3)), builder.mul(stride, _WORD(row + 4 * half)))
                e.store(out, to, halves.picked(range(16 * half, 16 * half + 16)), 16 * third)


def _rounded(e: Emitter, levels: Any) -> Vector:
    """Floats from 0 to 255 as integers, ties to even."""
    if e.has_avx2:
        return e.call("llvm.x86.avx.cvt.ps2dq.256", vector_type(32), levels)
    return Vector(e, e.builder.bitcast(e.builder.fadd(levels, _FLOATS([2.0**23] * _ROWS)), vector_type(32))) & 255
