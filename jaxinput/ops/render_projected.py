"""The fused kernel of `render`, for a picture that is seen through a projection."""

import numpy as np

from jaxinput.ops import simd
from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.projection import Bounds, Projection
from jaxinput.ops.scanlines import CHUNK, FLOAT32, SPARE, convert, prepared, send

_WHOLE = 2**14  # The sum of a projection's four weights, which are integers.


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
    stored, tone, target, kind = prepared(pixels, tone, out)
    fill, written = np.array(projection.fill, np.float32), (3 * left * out.itemsize, 3 * (left + width) * out.itemsize)
    place = projection.matrix, projection.bounds
    _project(stored, *place, fill, tone, target[top : top + height], kind, width, written, stream)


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
    length, padded = (3 * width + SPARE + 15) // 16 * 16, width + -width % CHUNK
    lines = np.empty((3, length), np.float32)  # Two take turns, and the third holds the fill.
    finished = simd.seen_as(lines, np.uint8) if kind == FLOAT32 else np.empty((2, 4 * length), np.uint8)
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
        start, stop = first - first % CHUNK, last + -last % CHUNK
        _locate(matrix, y, start, pixels.shape, offsets[start:stop], upper[start:stop], lower[start:stop])
        line, previous, target = lines[y % 2], finished[1 - y % 2], out[max(y - 1, 0), begin : end if y else begin]
        at = head = simd.to_boundary(target)
        for chunk in range(start, stop, CHUNK):
            for x in range(0, CHUNK, 2):
                simd.blend_two(pixels, offsets, (upper, lower), line, chunk + x, scale, bias)
            if stream and at + 192 <= len(target):
                for part in range(0, 192, 64):
                    simd.stream(target, at + part, previous, at + part)
                at += 192
        send(previous, target, at - head, stream)
        _copy(lines[2], line[: 3 * first])
        _copy(lines[2], line[3 * last : 3 * width])
        convert(line[: 3 * width], finished[y % 2], kind)
    send(finished[(len(out) - 1) % 2], out[len(out) - 1, begin:end], 0, stream)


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
