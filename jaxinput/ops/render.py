"""The fused kernel: resample, normalise, pad and convert, touching each output pixel once.

It works a row at a time in buffers that fit the first-level cache. Stored rows are blended first, because that
pass is contiguous and vectorises; the references blend columns first, which differs by float32 rounding only.
While it blends a row's columns it sends the last row out and fetches the next, so memory and arithmetic overlap.
"""

from typing import Any

import numpy as np

from jaxinput.ops import simd
from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.jpeg import Jpeg
from jaxinput.ops.render_bytes import RUN, render_bytes
from jaxinput.ops.scanlines import (
    CHUNK,
    FLOAT32,
    PLAIN_UINT8,
    SPARE,
    Taps,
    checked_span,
    convert,
    neighbours,
    prepared,
    send,
)


def render(
    pixels: np.ndarray | Jpeg,
    rows: Taps,
    columns: Taps,
    tone: np.ndarray,
    out: np.ndarray,
    region: tuple[int, int, int, int],
    *,
    stream: bool = True,
    clip: bool | None = None,
) -> None:
    """Draws `pixels` at the top left of a region of `out`, and pads the rest of that region.

    Args:
        pixels: uint8 or float32 [h, w, 3].
        rows, columns: from `Axis.taps`.
        tone: See `scanlines.PLAIN`.
        out: C-contiguous [H, W, 3] of float32, bfloat16, float16 or uint8. Values are rounded to nearest.
        region: (top, left, height, width).
        stream: Write past the cache. It pays unless `out` is about to be read.
        clip: Keep the pixels within 0..255, which a filter of more than two taps may overshoot. Leave it None where
            there are never more than two, and less is compiled.
    """
    if isinstance(pixels, Jpeg):
        (top, bottom), (left, right) = _span(rows[0]), _span(columns[0])
        pixels = pixels.region(top, left, bottom, right)
    stored, tone, target, kind = prepared(pixels, tone, out)
    if clip is None and not rows[0].shape[1] == columns[0].shape[1] == 2:
        clip = False
    if kind == PLAIN_UINT8 and clip is None and stored.shape[1] >= RUN:
        render_bytes(stored, rows, columns, target, region, stream)
    else:
        _render(stored, rows, columns, tone, target, kind, out.itemsize, region, stream, clip)


def _span(index: np.ndarray) -> tuple[int, int]:
    """The first stored sample that the taps read, and one past the last. They run in one direction."""
    ends = index.item(0, 0), index.item(0, -1), index.item(-1, 0), index.item(-1, -1)
    return min(ends), max(ends) + 1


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
    clip: bool | None,
) -> None:
    """With None for `clip`, both axes have two taps, and Numba leaves out the longer filters' code."""
    top, left, height, width = region
    begin, end = 3 * left * itemsize, 3 * (left + width) * itemsize
    first, last = checked_span(pixels, rows, columns, out, region, itemsize)

    # Two rows take turns: one is being made while the other is being sent.
    length = (3 * width + SPARE + 15) // 16 * 16
    lines = np.empty((2, length), np.float32)
    finished = simd.seen_as(lines, np.uint8) if kind == FLOAT32 else np.empty((2, length * itemsize), np.uint8)
    count, taps = columns[0].shape
    margin = 0 if taps == 2 else 3 * taps  # Where a long filter's taps past the edges fall. They have no weight.
    blended = np.zeros(last - first + 2 * margin + SPARE, np.float32)
    size = count + -count % (CHUNK if taps == 2 else 2)
    offsets, weights = np.empty(size, np.uint32), np.empty(4 * size * (1 if taps == 2 else taps), np.float32)
    gap = _fill_column_tables(columns[0], columns[1], first - margin, offsets, weights)
    buffers, tables = (blended, lines, finished), (offsets, weights, (count, taps, gap, margin))
    _draw(pixels, (first, last), rows, tables, tone, buffers, kind, out[top : top + height], (begin, end), stream, clip)
    simd.fence()


@inner_kernel
def _fill_column_tables(
    index: np.ndarray, weight: np.ndarray, first: int, offsets: np.ndarray, weights: np.ndarray
) -> int:
    """Turns each pixel's taps, which are neighbours, into one offset into a blended row, and their weights.

    Two taps have just the share of the pixel after the offset. For more, it gives the way from one to the next.
    """
    count, taps = index.shape
    if taps != 2:
        gap = 3
        for x in range(count):
            gap = -3 if index[x, 0] > index[x, taps - 1] else gap
        for x in range(len(offsets)):
            last = min(x, count - 1)
            for tap in range(taps):
                if tap == 0 or weight[last, tap] != 0:
                    offsets[x] = 3 * index[last, tap] - gap * tap - first
                for lane in range(4):
                    weights[8 * (x // 2 * taps + tap) + 4 * (x % 2) + lane] = weight[last, tap]
        return gap
    for x in range(len(offsets)):
        near, share = neighbours((index, weight), min(x, count - 1))
        offsets[x] = 3 * near - first
        for lane in range(4):
            weights[4 * x + lane] = share
    return 3


@inner_kernel
def _draw(
    pixels: np.ndarray,
    read: tuple[int, int],
    rows: Taps,
    columns: tuple[np.ndarray, np.ndarray, tuple[int, int, int, int]],
    tone: np.ndarray,
    buffers: tuple[np.ndarray, np.ndarray, np.ndarray],
    kind: int,
    out: np.ndarray,
    written: tuple[int, int],
    stream: bool,
    clip: bool | None,
) -> None:
    (first, last), (begin, end), (index, weight) = read, written, rows
    (offsets, weights, (count, taps, gap, margin)), (with_margin, lines, finished) = columns, buffers
    blended = with_margin[margin:]
    scale = (tone[0, 0], tone[0, 1], tone[0, 2], tone[0, 2])
    bias = (tone[1, 0], tone[1, 1], tone[1, 2], tone[1, 2])
    for turn in range(2):
        for x in range(lines.shape[1] // 3):
            for c in range(3):
                lines[turn, 3 * x + c] = tone[2, c]
        convert(lines[turn, :], finished[turn, :], kind)
    for y in range(len(index), len(out)):
        send(finished[0, :], out[y, begin:end], 0, stream)

    stride = 3 * CHUNK * (last - first) // (3 * count) + 1  # The stored values that one chunk takes.
    for y in range(len(index)):
        if index.shape[1] == 2:
            a, b, u, v = pixels[index[y, 0], first:], pixels[index[y, 1], first:], weight[y, 0], weight[y, 1]
            for x in range(last - first):
                blended[x] = np.float32(a[x]) * u + np.float32(b[x]) * v
        elif clip is not None:
            _filter_rows(pixels, index[y, :], weight[y, :], first, blended[: last - first])
        line, made, previous = lines[y % 2, :], finished[y % 2, :], finished[1 - y % 2, :]
        target, sent = out[max(y - 1, 0), begin : end if y else begin], 0
        if taps == 2:
            at = head = simd.to_boundary(target)
            coming = min(y + 1, len(index) - 1)
            upper, lower = pixels[index[coming, 0], first:], pixels[index[coming, 1], first:]
            for chunk in range(len(offsets) // CHUNK):
                for x in range(0, CHUNK, 2):
                    simd.interpolate_two(blended, offsets, weights, line, chunk * CHUNK + x, scale, bias)
                simd.prefetch(upper, chunk * stride)
                simd.prefetch(lower, chunk * stride)
                if stream and at + 192 <= len(target):
                    for part in range(0, 192, 64):
                        simd.stream(target, at + part, previous, at + part)
                    at += 192
            sent = at - head
        if clip is not None:
            if taps != 2:
                _filter_columns((with_margin, offsets, weights, line), taps, gap, scale, bias)
            if clip:
                _clip(line[: 3 * count], tone)
        send(previous, target, sent, stream)
        padding = line[3 * count :]
        for x in range(CHUNK + 1):
            for c in range(3):
                padding[3 * x + c] = tone[2, c]
        convert(line[: 3 * count], made, kind)
    send(finished[(len(index) - 1) % 2, :], out[len(index) - 1, begin:end], 0, stream)


@inner_kernel
def _filter_rows(pixels: np.ndarray, index: np.ndarray, weight: np.ndarray, first: int, out: np.ndarray) -> None:
    a, b, u, v = pixels[index[0], first:], pixels[index[1], first:], weight[0], weight[1]
    done = min(len(index), 4)
    if done == 3 or weight[3] == 0:
        c, w = pixels[index[2], first:], weight[2]
        for x in range(len(out)):
            out[x] = np.float32(a[x]) * u + np.float32(b[x]) * v + np.float32(c[x]) * w
    else:
        c, d, w, z = pixels[index[2], first:], pixels[index[3], first:], weight[2], weight[3]
        for x in range(len(out)):
            out[x] = np.float32(a[x]) * u + np.float32(b[x]) * v + np.float32(c[x]) * w + np.float32(d[x]) * z
    while done + 2 < len(index):  # The same sums in the same order, in fewer passes.
        a, b, c = pixels[index[done], first:], pixels[index[done + 1], first:], pixels[index[done + 2], first:]
        u, v, w = weight[done], weight[done + 1], weight[done + 2]
        if u == 0 or v == 0 or w == 0:
            break
        for x in range(len(out)):
            out[x] = out[x] + np.float32(a[x]) * u + np.float32(b[x]) * v + np.float32(c[x]) * w
        done += 3
    for k in range(done, len(index)):
        a, u = pixels[index[k], first:], weight[k]
        if u != 0:
            for x in range(len(out)):
                out[x] += np.float32(a[x]) * u


@inner_kernel
def _filter_columns(arrays: tuple[np.ndarray, ...], taps: int, gap: int, scale: Any, bias: Any) -> None:
    line, offsets, weights, out = arrays
    if taps == 3:  # A constant count of taps lets the compiler unroll the sum.
        for x in range(0, len(offsets), 2):
            simd.filter_two(line, offsets, weights, out, x, scale, bias, 3, gap)
    elif taps == 4:
        for x in range(0, len(offsets), 2):
            simd.filter_two(line, offsets, weights, out, x, scale, bias, 4, gap)
    elif taps == 5:
        for x in range(0, len(offsets), 2):
            simd.filter_two(line, offsets, weights, out, x, scale, bias, 5, gap)
    else:
        for x in range(0, len(offsets), 2):
            simd.filter_two(line, offsets, weights, out, x, scale, bias, taps, gap)


@inner_kernel
def _clip(line: np.ndarray, tone: np.ndarray) -> None:
    lows, top = (tone[1, 0], tone[1, 1], tone[1, 2]), np.float32(255)
    highs = top * tone[0, 0] + lows[0], top * tone[0, 1] + lows[1], top * tone[0, 2] + lows[2]
    for x in range(len(line) // 3):
        for c in range(3):
            value = lows[c] if line[3 * x + c] < lows[c] else line[3 * x + c]
            line[3 * x + c] = highs[c] if value > highs[c] else value
