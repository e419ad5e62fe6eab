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
from jaxinput.ops.jpeg import Jpeg
from jaxinput.ops.projection import Bounds, Projection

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
_WHOLE = 2**14  # The sum of a projection's four weights, which are integers.
_SPARE = 3 * _CHUNK + 4  # Values past the end of a row that a chunk may touch.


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
        tone: See `PLAIN`.
        out: C-contiguous [H, W, 3] of float32, bfloat16, float16 or uint8. Values are rounded to nearest.
        region: (top, left, height, width).
        stream: Write past the cache. It pays unless `out` is about to be read.
        clip: Keep the pixels within 0..255, which a filter of more than two taps may overshoot. Leave it None where
            there are never more than two, and less is compiled.
    """
    if isinstance(pixels, Jpeg):
        (top, bottom), (left, right) = _span(rows[0]), _span(columns[0])
        pixels = pixels.region(top, left, bottom, right)
    stored, tone, target, kind = _prepared(pixels, tone, out)
    if clip is None and not rows[0].shape[1] == columns[0].shape[1] == 2:
        clip = False
    _render(stored, rows, columns, tone, target, kind, out.itemsize, region, stream, clip)


def render_projected(
    pixels: np.ndarray,
    projection: Projection,
    tone: np.ndarray,
    out: np.ndarray,
    region: tuple[int, int, int, int],
    *,
    stream: bool = True,
) -> None:
    """Draws all of the region by bilinear sampling. `pixels` is uint8, at least 2 x 2; the rest is as in `render`."""
    top, left, height, width = region
    if pixels.dtype != np.uint8 or min(pixels.shape[:2]) < 2:
        raise ValueError(f"Cannot project {pixels.dtype} {list(pixels.shape)}.")
    if min(top, left) < 0 or top + height > out.shape[0] or left + width > out.shape[1]:
        raise ValueError("The region lies outside the canvas.")
    stored, tone, target, kind = _prepared(pixels, tone, out)
    fill, written = np.array(projection.fill, np.float32), (3 * left * out.itemsize, 3 * (left + width) * out.itemsize)
    place = projection.matrix, projection.bounds
    _project(stored, *place, fill, tone, target[top : top + height], kind, width, written, stream)


def _span(index: np.ndarray) -> tuple[int, int]:
    """The first stored sample that the taps read, and one past the last. They run in one direction."""
    ends = index.item(0, 0), index.item(0, -1), index.item(-1, 0), index.item(-1, -1)
    return min(ends), max(ends) + 1


def _prepared(pixels: np.ndarray, tone: np.ndarray, out: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The three as the kernels take them, and the kind of rounding."""
    if out.dtype not in _KINDS or not out.flags.c_contiguous:
        raise ValueError(f"Images are written as contiguous {', '.join(map(str, _KINDS))}, not as {out.dtype}.")
    kind = _KINDS[out.dtype]
    if kind == _UINT8 and tone is PLAIN and pixels.itemsize == 1:
        kind, tone = _PLAIN_UINT8, _ROUNDING
    stored = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    stored.flags.writeable = False  # Numba would compile writable input separately.
    return stored, tone, out.reshape(len(out), -1).view(np.uint8), kind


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
    (low, high), (_, lowest_row) = _extremes(columns[0]), _extremes(rows[0])
    first, last = 3 * low, 3 * high + 3
    if min(top, left) < 0 or top + height > out.shape[0] or end > out.shape[1]:
        raise ValueError("The region lies outside the canvas.")
    if len(rows[0]) > height or len(columns[0]) > width:
        raise ValueError("The picture is larger than its region.")
    if lowest_row >= pixels.shape[0] or last > pixels.shape[1]:
        raise ValueError("The sampling reaches outside the stored picture.")

    # Two rows take turns: one is being made while the other is being sent.
    length = (3 * width + _SPARE + 15) // 16 * 16
    lines = np.empty((2, length), np.float32)
    finished = lines.view(np.uint8) if kind == _FLOAT32 else np.empty((2, length * itemsize), np.uint8)
    blended, (count, taps) = np.empty(last - first + _SPARE, np.float32), columns[0].shape
    for x in range(last - first, len(blended)):
        blended[x] = 0
    size = count + -count % _CHUNK if taps == 2 else count * taps
    offsets, weights = np.empty(size, np.uint32), np.empty(4 * size if taps == 2 else size, np.float32)
    _fill_column_tables(columns[0], columns[1], first, offsets, weights)
    buffers, tables = (blended, lines, finished), (offsets, weights, (count, taps))
    _draw(pixels, (first, last), rows, tables, tone, buffers, kind, out[top : top + height], (begin, end), stream, clip)
    simd.fence()


@inner_kernel
def _extremes(index: np.ndarray) -> tuple[int, int]:
    low, high = 1 << 32, 0
    for at in range(index.size):
        value = int(index.flat[at])
        low, high = min(low, value), max(high, value)
    return low, high


@inner_kernel
def _fill_column_tables(
    index: np.ndarray, weight: np.ndarray, first: int, offsets: np.ndarray, weights: np.ndarray
) -> None:
    """Turns the taps into flat offsets into a blended row, and their weights.

    Two taps are neighbours, and become one offset and the share of the pixel after it, for whole chunks of pixels.
    """
    count, taps = index.shape
    if taps != 2:
        for at in range(len(offsets)):
            offsets[at], weights[at] = 3 * index.flat[at] - first, weight.flat[at]
        return
    for x in range(len(offsets)):
        last = min(x, count - 1)
        near, far, share = index[last, 0], index[last, 1], weight[last, 1]
        if near == far:
            share = np.float32(0)
        elif far < near and share != 0:
            near, share = far, weight[last, 0]
        offsets[x] = 3 * near - first
        for lane in range(4):
            weights[4 * x + lane] = share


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
    clip: bool | None,
) -> None:
    (first, last), (begin, end), (index, weight) = read, written, rows
    (offsets, weights, (count, taps)), (blended, lines, finished) = columns, buffers
    scale = (tone[0, 0], tone[0, 1], tone[0, 2], tone[0, 2])
    bias = (tone[1, 0], tone[1, 1], tone[1, 2], tone[1, 2])
    nothing: Any = np.int64(0)  # Numba would compile `_send` anew for a literal.
    for turn in range(2):
        for x in range(lines.shape[1] // 3):
            for c in range(3):
                lines[turn, 3 * x + c] = tone[2, c]
        _convert(lines[turn, :], finished[turn, :], kind)
    for y in range(len(index), len(out)):
        _send(finished[0, :], out[y, begin:end], nothing, stream)

    stride = 3 * _CHUNK * (last - first) // (3 * count) + 1  # The stored values that one chunk takes.
    as_bytes = kind == _PLAIN_UINT8 and taps == 2 and clip is None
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
            for chunk in range(len(offsets) // _CHUNK):
                if as_bytes:
                    for x in range(0, _CHUNK, 8):
                        simd.interpolate_eight_bytes(blended, offsets, weights, made, chunk * _CHUNK + x)
                else:
                    for x in range(0, _CHUNK, 2):
                        simd.interpolate_two(blended, offsets, weights, line, chunk * _CHUNK + x, scale, bias)
                simd.prefetch(upper, chunk * stride)
                simd.prefetch(lower, chunk * stride)
                if stream and at + 192 <= len(target):
                    for part in range(0, 192, 64):
                        simd.stream(target, at + part, previous, at + part)
                    at += 192
            sent = at - head
        if clip is not None:
            if taps != 2:
                _filter_columns(blended, offsets, weights, taps, scale, bias, line)
            if clip:
                _clip(line[: 3 * count], tone)
        _send(previous, target, sent, stream)
        if as_bytes:
            spilled = made[3 * count :]
            for x in range(_SPARE):
                spilled[x] = 0
            continue
        padding = line[3 * count :]
        for x in range(_CHUNK + 1):
            for c in range(3):
                padding[3 * x + c] = tone[2, c]
        _convert(line[: 3 * count], made, kind)
    _send(finished[(len(index) - 1) % 2, :], out[len(index) - 1, begin:end], nothing, stream)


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
def _filter_columns(
    line: np.ndarray, offsets: np.ndarray, weights: np.ndarray, taps: int, scale: Any, bias: Any, out: np.ndarray
) -> None:
    if taps == 3:  # A constant count of taps lets the compiler unroll the sum.
        _blend_columns(line, offsets, weights, 3, scale, bias, out)
    elif taps == 4:
        _blend_columns(line, offsets, weights, 4, scale, bias, out)
    elif taps == 5:
        _blend_columns(line, offsets, weights, 5, scale, bias, out)
    elif taps == 6:
        _blend_columns(line, offsets, weights, 6, scale, bias, out)
    elif taps == 7:
        _blend_columns(line, offsets, weights, 7, scale, bias, out)
    elif taps == 8:
        _blend_columns(line, offsets, weights, 8, scale, bias, out)
    else:
        _blend_columns(line, offsets, weights, taps, scale, bias, out)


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
def _clip(line: np.ndarray, tone: np.ndarray) -> None:
    lows, top = (tone[1, 0], tone[1, 1], tone[1, 2]), np.float32(255)
    highs = top * tone[0, 0] + lows[0], top * tone[0, 1] + lows[1], top * tone[0, 2] + lows[2]
    for x in range(len(line) // 3):
        for c in range(3):
            value = lows[c] if line[3 * x + c] < lows[c] else line[3 * x + c]
            line[3 * x + c] = highs[c] if value > highs[c] else value


@kernel
def _project(
    pixels: np.ndarray,
    matrix: np.ndarray,
    bounds: Bounds,
    fill: np.ndarray,
    tone: np.ndarray,
    out: np.ndarray,
    kind: int,
    width: int,
    written: tuple[int, int],
    stream: bool,
) -> None:
    length, padded = (3 * width + _SPARE + 15) // 16 * 16, width + -width % _CHUNK
    lines = np.empty((3, length), np.float32)  # Two take turns, and the third holds the fill.
    finished = lines.view(np.uint8) if kind == _FLOAT32 else np.empty((2, 4 * length), np.uint8)
    for x in range(3 * width):
        lines[2, x] = fill[x % 3] * tone[0, x % 3] + tone[1, x % 3]
    places = np.empty(padded, np.uint32), np.empty(padded, np.uint32), np.empty(padded, np.uint32)
    _draw_projected(pixels, matrix, bounds, tone, places, (lines, finished), kind, out, width, written, stream)
    simd.fence()


@inner_kernel
def _draw_projected(
    pixels: np.ndarray,
    matrix: np.ndarray,
    bounds: Bounds,
    tone: np.ndarray,
    places: tuple[np.ndarray, np.ndarray, np.ndarray],
    buffers: tuple[np.ndarray, np.ndarray],
    kind: int,
    out: np.ndarray,
    width: int,
    written: tuple[int, int],
    stream: bool,
) -> None:
    (offsets, upper, lower), (lines, finished), (begin, end) = places, buffers, written
    red, green, blue = tone[0, 0] / np.float32(_WHOLE), tone[0, 1] / np.float32(_WHOLE), tone[0, 2] / np.float32(_WHOLE)
    scale, bias = (red, green, blue, blue), (tone[1, 0], tone[1, 1], tone[1, 2], tone[1, 2])
    for y in range(len(out)):
        first, last = _crossing(matrix, bounds, y, width)
        start, stop = first - first % _CHUNK, last + -last % _CHUNK
        _locate(matrix, y, start, pixels.shape, offsets[start:stop], upper[start:stop], lower[start:stop])
        line, previous, target = lines[y % 2], finished[1 - y % 2], out[max(y - 1, 0), begin : end if y else begin]
        at = head = simd.to_boundary(target)
        for chunk in range(start, stop, _CHUNK):
            for x in range(0, _CHUNK, 2):
                simd.blend_two(pixels, offsets, (upper, lower), line, chunk + x, scale, bias)
            if stream and at + 192 <= len(target):
                for part in range(0, 192, 64):
                    simd.stream(target, at + part, previous, at + part)
                at += 192
        _send(previous, target, at - head, stream)
        _copy(lines[2], line[: 3 * first])
        _copy(lines[2], line[3 * last : 3 * width])
        _convert(line[: 3 * width], finished[y % 2], kind)
    _send(finished[(len(out) - 1) % 2], out[len(out) - 1, begin:end], 0, stream)


@inner_kernel
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(out)):
        out[x] = source[x]


@inner_kernel
def _crossing(matrix: np.ndarray, bounds: Bounds, y: int, width: int) -> tuple[int, int]:
    """The run of a row that shows the picture. Each of the four edges limits it at one end."""
    first, last = 0.0, float(width)
    for edge in range(4):
        axis, sign = edge % 2, 1 if edge < 2 else -1
        slope = sign * (matrix[axis, 1] - bounds[edge] * matrix[2, 1])
        level = sign * (matrix[axis, 0] * y + matrix[axis, 2] - bounds[edge] * (matrix[2, 0] * y + matrix[2, 2]))
        if slope > 0:
            first = max(first, np.ceil(-level / slope) if edge < 2 else np.floor(-level / slope) + 1)
        elif slope < 0:
            last = min(last, np.floor(-level / slope) + 1 if edge < 2 else np.ceil(-level / slope))
        elif not (level >= 0 if edge < 2 else level > 0):
            last = 0.0
    return (int(first), int(last)) if 0 <= first < last <= width else (0, 0)


@inner_kernel
def _locate(
    matrix: np.ndarray,
    y: int,
    start: int,
    stored: tuple[int, int],
    offsets: np.ndarray,
    upper: np.ndarray,
    lower: np.ndarray,
) -> None:
    """For the pixels of a row from `start` on, their places and weights as `simd.blend_two` takes them."""
    f32, i32 = np.float32, np.int32
    y0, dy = f32(matrix[0, 0] * y + matrix[0, 1] * start + matrix[0, 2]), f32(matrix[0, 1])
    x0, dx = f32(matrix[1, 0] * y + matrix[1, 1] * start + matrix[1, 2]), f32(matrix[1, 1])
    z0, dz = f32(matrix[2, 0] * y + matrix[2, 1] * start + matrix[2, 2]), f32(matrix[2, 1])
    bottom, right, zero, whole = f32(stored[0] - 1), f32(stored[1] // 3 - 1), f32(0), f32(_WHOLE)
    last_row, last_column, stride = i32(stored[0] - 2), i32(stored[1] // 3 - 2), i32(stored[1])
    for n in range(len(offsets)):
        x = f32(i32(n))
        down, across = y0 + dy * x, x0 + dx * x
        if dz != 0 or z0 != 1:
            down, across = down / (z0 + dz * x), across / (z0 + dz * x)
        down, across = down if down > 0 else zero, across if across > 0 else zero  # Also catches NaN.
        down, across = down if down < bottom else bottom, across if across < right else right
        row, column = i32(min(i32(down), last_row)), i32(min(i32(across), last_column))
        offsets[n] = i32(i32(row * stride) + i32(column * i32(3)))
        below, beside = (down - f32(row)) * whole, across - f32(column)
        under, corner, side = i32(below), i32(below * beside), i32((whole - below) * beside)
        upper[n] = i32(i32(i32(_WHOLE) - under) - side) | i32(side << i32(16))
        lower[n] = i32(under - corner) | i32(corner << i32(16))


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
