"""Changes of hue, saturation and value that stay within 0..255. `colour_jitter` explains how they avoid leaving RGB.

`draw_scaled` makes such a change in the same pass that scales a picture, tones it and writes it out.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from jaxinput.ops import simd
from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.scanlines import send

_f32 = np.float32
_Amounts = tuple[np.float32, np.float32, np.float32]
#: (top, left, height, width)
Rectangle = tuple[int, int, int, int]
#: Sample n lies at `step * n + start` of the stored ones, and within `first` to `last`: (step, start, first, last).
Line = tuple[float, float, int, int]


class Change(NamedTuple):
    """`hue` is a shift in turns, and the other two are factors."""

    hue: float = 0.0
    saturation: float = 1.0
    value: float = 1.0

    def parts(self) -> tuple[int, _Amounts]:
        """The whole thirds of a turn, which only move the channels, and the rest, with the hue in sixths."""
        thirds = round(3 * self.hue)
        return thirds, (_f32(6 * self.hue - 2 * thirds), _f32(self.saturation), _f32(self.value))


def change_hsv(pixels: np.ndarray, hue: float, saturation: float, value: float) -> np.ndarray:
    """New uint8 [H, W, 3] pixels from contiguous ones."""
    thirds, amounts = Change(hue, saturation, value).parts()
    pixels, out = np.roll(pixels, thirds, axis=2) if thirds else pixels, np.empty_like(pixels)
    _change(pixels.reshape(-1), amounts, out.reshape(-1))
    return out


def draw_scaled(
    tiles: list[tuple[np.ndarray, Line, Line, Rectangle]],
    fill: tuple[float, ...],
    change: Change,
    tone: np.ndarray,
    out: np.ndarray,
    canvas: Rectangle,
) -> None:
    """Draws uint8 pictures bilinearly into rectangles of `canvas`, and `fill` around them, changed and then toned.

    Args:
        tiles: Each picture, where its rows and its columns are sampled, and its rectangle of `out`. None overlap.
        tone: As in `render`. It is applied to whole levels, and must keep them within 0..255 for uint8.
        out: C-contiguous [H, W, 3] of float32 or uint8.
    """
    (thirds, amounts), rows, stream = change.parts(), out.reshape(len(out), -1), out.itemsize > 1
    for pixels, down, across, rectangle in tiles:
        stored = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
        stored.flags.writeable = False  # Numba would compile writable input separately.
        _draw(stored, down, across, thirds, amounts, tone, rows, rectangle, stream)
    covered = np.array(sorted((tile[3] for tile in tiles), key=lambda each: each[1]), np.int64).reshape(-1, 4)
    colour = _f32(fill[-thirds % 3]), _f32(fill[(1 - thirds) % 3]), _f32(fill[(2 - thirds) % 3])
    _surround(covered, colour, amounts, tone, rows, canvas, stream)


@kernel
def _change(pixels: np.ndarray, amounts: _Amounts, out: np.ndarray) -> None:
    for x in range(len(pixels) // 3):
        r, g, b = _changed(_f32(pixels[3 * x]), _f32(pixels[3 * x + 1]), _f32(pixels[3 * x + 2]), amounts)
        out[3 * x], out[3 * x + 1], out[3 * x + 2] = r, g, b


@kernel
def _draw(
    pixels: np.ndarray,
    down: Line,
    across: Line,
    thirds: int,
    amounts: _Amounts,
    tone: np.ndarray,
    out: np.ndarray,
    rectangle: Rectangle,
    stream: bool,
) -> None:
    """Each stored row is scaled once, into a plane for each channel, so that all the arithmetic is on whole vectors."""
    _check(rectangle, out)
    if not (0 <= down[2] <= down[3] < len(pixels) and 0 <= across[2] <= across[3] < pixels.shape[1] // 3):
        raise ValueError("The sampling reaches outside the stored picture.")
    padded = rectangle[3] + -rectangle[3] % 16
    offsets, shares = np.empty(padded, np.uint32), np.empty(padded, _f32)
    for x in range(padded):
        place = _place(across, x)
        offsets[x], shares[x] = 3 * (int(place) - across[2]), place - int(place)
    begin, end = 3 * across[2], 3 * across[3] + 3
    stored, pairs = np.zeros(end - begin + 5, np.uint8), np.empty(2 * padded, np.uint32)
    planes, held, line = np.empty((2, 3, padded), _f32), np.full(2, -1), np.empty(3 * padded, out.dtype)
    columns, buffers = (begin, end, offsets, shares), (stored, pairs, planes, held, line)
    _draw_rows(pixels, down, columns, thirds, amounts, tone, buffers, out, rectangle, stream)
    simd.fence()


@inner_kernel  # Counting a reference would wait for every streamed write.
def _draw_rows(
    pixels: np.ndarray,
    down: Line,
    columns: tuple[int, int, np.ndarray, np.ndarray],
    thirds: int,
    amounts: _Amounts,
    tone: np.ndarray,
    buffers: tuple[np.ndarray, ...],
    out: np.ndarray,
    rectangle: Rectangle,
    stream: bool,
) -> None:
    (begin, end, offsets, shares), (stored, pairs, planes, held, line) = columns, buffers
    top, left, height, width = rectangle
    for y in range(height):
        place = _place(down, y)
        upper, lower = int(place), min(int(place) + 1, down[3])
        for row in (upper, lower):
            if held[row % 2] != row:
                held[row % 2] = row
                _scale(pixels[row, begin:end], stored, offsets, shares, thirds, pairs, planes[row % 2])
        _finish(planes[upper % 2], planes[lower % 2], _f32(place - upper), amounts, tone, line)
        send(line.view(np.uint8), out[top + y, 3 * left : 3 * (left + width)].view(np.uint8), 0, stream)


@kernel
def _surround(
    covered: np.ndarray,
    colour: _Amounts,
    amounts: _Amounts,
    tone: np.ndarray,
    out: np.ndarray,
    canvas: Rectangle,
    stream: bool,
) -> None:
    """Paints `canvas` but for the `covered` rectangles, which are in order from the left."""
    _check(canvas, out)
    levels, line = _changed(colour[0], colour[1], colour[2], amounts), np.empty(3 * canvas[3], out.dtype)
    for x in range(len(line)):
        line[x] = _f32(levels[x % 3]) * tone[0, x % 3] + tone[1, x % 3]
    _surround_rows(covered, line, out, canvas, stream)
    simd.fence()


@inner_kernel
def _surround_rows(covered: np.ndarray, line: np.ndarray, out: np.ndarray, canvas: Rectangle, stream: bool) -> None:
    top, left, height, width = canvas
    for y in range(top, top + height):
        x, row = left, out[y, : 3 * (left + width)]
        for n in range(len(covered)):
            if covered[n, 0] <= y < covered[n, 0] + covered[n, 2]:
                send(line.view(np.uint8), row[3 * x : 3 * covered[n, 1]].view(np.uint8), 0, stream)
                x = max(x, covered[n, 1] + covered[n, 3])
        send(line.view(np.uint8), row[3 * x :].view(np.uint8), 0, stream)


@inner_kernel
def _check(rectangle: Rectangle, out: np.ndarray) -> None:
    top, left, height, width = rectangle
    if min(rectangle) < 0 or top + height > out.shape[0] or 3 * (left + width) > out.shape[1]:
        raise ValueError("The region lies outside the canvas.")


@inner_kernel
def _place(line: Line, n: int) -> float:
    place = line[0] * n + line[1]
    return min(place if place > line[2] else float(line[2]), float(line[3]))


@inner_kernel
def _scale(
    row: np.ndarray,
    stored: np.ndarray,
    offsets: np.ndarray,
    shares: np.ndarray,
    thirds: int,
    pairs: np.ndarray,
    planes: np.ndarray,
) -> None:
    """`stored` takes a copy of the row, with room for reading past its last pixel."""
    for x in range(len(row)):
        stored[x] = row[x]
    for x in range(len(offsets)):
        _copy_pair(stored, offsets[x], pairs, 2 * x)
    red, green, blue = planes[thirds % 3], planes[(thirds + 1) % 3], planes[(thirds + 2) % 3]
    for x in range(len(shares)):
        first, second, share = pairs[2 * x], pairs[2 * x + 1], shares[x]
        r, g, b = _byte(first, 0), _byte(first, 8), _byte(first, 16)
        red[x] = r + (_byte(first, 24) - r) * share
        green[x] = g + (_byte(second, 0) - g) * share
        blue[x] = b + (_byte(second, 8) - b) * share


@inner_kernel
def _byte(word: np.uint32, shift: int) -> np.float32:
    return _f32(np.int32(word >> shift & 255))


@inner_kernel
def _finish(
    upper: np.ndarray, lower: np.ndarray, share: np.float32, amounts: _Amounts, tone: np.ndarray, line: np.ndarray
) -> None:
    scale, bias = (tone[0, 0], tone[0, 1], tone[0, 2]), (tone[1, 0], tone[1, 1], tone[1, 2])
    for x in range(upper.shape[1]):
        r, g, b = upper[0, x], upper[1, x], upper[2, x]
        r, g, b = r + (lower[0, x] - r) * share, g + (lower[1, x] - g) * share, b + (lower[2, x] - b) * share
        red, green, blue = _changed(r, g, b, amounts)
        line[3 * x] = _f32(red) * scale[0] + bias[0]
        line[3 * x + 1] = _f32(green) * scale[1] + bias[1]
        line[3 * x + 2] = _f32(blue) * scale[2] + bias[2]


@simd.intrinsic
def _copy_pair(_: Any, source: Any, at: Any, out: Any, to: Any) -> Any:
    """Copies eight bytes from `source[at]` to `out[to]`: a pixel, the next, and two spare ones."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def pointer(kind: Any, array: Any, index: Any) -> Any:
            start = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
            return builder.bitcast(start, ir.IntType(64).as_pointer())

        builder.store(builder.load(pointer(source, *args[:2]), align=1), pointer(out, *args[2:]), align=1)

    return types.void(source, types.intp, out, types.intp), emit


@inner_kernel
def _changed(r: np.float32, g: np.float32, b: np.float32, amounts: _Amounts) -> tuple[np.int32, np.int32, np.int32]:
    sixths, saturation, value = amounts
    high, low = _larger(r, g), _smaller(r, g)
    top, middle, bottom = _larger(high, b), _larger(low, _smaller(high, b)), _smaller(low, b)
    span = top - bottom
    down, up = middle + sixths * span, middle - sixths * span
    # The new top, and the new distance below it for each old one: as far as takes the bottom to 0.
    new = _smaller(top * value, _f32(255))
    gain = new * saturation / _larger(_larger(top, span * saturation), _f32(1e-6))
    base = new + _f32(0.5)
    return (
        np.int32(base - gain * _below(top, span, r + r - (down if g > b else up))),
        np.int32(base - gain * _below(top, span, g + g - (down if b > r else up))),
        np.int32(base - gain * _below(top, span, b + b - (down if r > g else up))),
    )


@inner_kernel
def _below(top: np.float32, span: np.float32, turned: np.float32) -> np.float32:
    return _smaller(_larger(top - turned, _f32(0)), span)


@inner_kernel
def _larger(a: np.float32, b: np.float32) -> np.float32:
    return a if a > b else b


@inner_kernel
def _smaller(a: np.float32, b: np.float32) -> np.float32:
    return a if a < b else b
