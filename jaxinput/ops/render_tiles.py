"""Draws a mosaic in one pass, which scales its pictures bilinearly, changes their colours, tones and writes them.

Each row of the canvas is made as bytes, in the cache, while the row above it is streamed to memory.
"""

from collections.abc import Sequence

import numpy as np

from jaxinput.ops import simd
from jaxinput.ops import tile_instructions as instructions
from jaxinput.ops.hsv import Change
from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.tile_instructions import FACTOR_ONE, RUN, TERMS, TONES, VALUES, WEIGHT_ONE

MOST_TILES = 4
#: The columns of `lines`. Along one axis, a tile covers the canvas from START to before STOP. Its sample n lies at
#: `STEP * n + ORIGIN` of the stored ones, but within FIRST to LAST.
START, STOP, STEP, ORIGIN, FIRST, LAST = range(6)
#: (top, left, height, width)
Rectangle = tuple[int, int, int, int]
#: The whole thirds of a turn, and the hue, saturation and value as `tile_instructions` takes them.
_Amounts = tuple[int, int, int, int]

_NO_PIXELS = np.frombuffer(bytes(3), np.uint8).reshape(1, 1, 3)
_OVERREAD = 5  # Bytes past the last pixel that is sampled.


def render_tiles(
    pictures: Sequence[np.ndarray],
    lines: np.ndarray,
    fill: tuple[float, ...],
    change: Change,
    tone: np.ndarray,
    out: np.ndarray,
    canvas: Rectangle,
) -> None:
    """Draws uint8 `pictures` on the `canvas` of `out`, and `fill` around them. Levels are rounded before the tone.

    Args:
        lines: float64 [N, 2, 6], for each picture's rows and columns. Tiles do not overlap.
        change: Its factors are at most 2.
        tone: As in `render`. Bytes are written without it.
        out: C-contiguous [H, W, 3] of float32 or uint8.
    """
    stored = [_NO_PIXELS] * MOST_TILES
    for number, pixels in enumerate(pictures):
        stored[number] = view = np.ascontiguousarray(pixels).view()
        view.setflags(write=False)  # Numba would compile writable input separately.
    thirds = round(3 * change.hue)
    hue = min(round((6 * change.hue - 2 * thirds) * 2**15), 2**15 - 1)
    amounts = thirds, hue, round(change.saturation * FACTOR_ONE), round(change.value * FACTOR_ONE)
    rows = out.reshape(len(out), -1).view(np.uint8)
    _draw(
        tuple(stored),
        lines,
        (float(fill[0]), float(fill[1]), float(fill[2])),
        amounts,
        tone,
        rows,
        out.itemsize,
        canvas,
    )


@kernel
def _draw(
    pictures: tuple[np.ndarray, ...],
    lines: np.ndarray,
    fill: tuple[float, float, float],
    amounts: _Amounts,
    tone: np.ndarray,
    out: np.ndarray,
    itemsize: int,
    canvas: Rectangle,
) -> None:
    top, left, height, width = canvas
    if min(canvas) < 0 or top + height > len(out) or 3 * itemsize * (left + width) > out.shape[1]:
        raise ValueError("The region lies outside the canvas.")
    count, runs, widest = len(lines), width // RUN + 1, 0
    order, held = np.empty(count, np.int64), np.empty(2 * count, np.int64)
    offsets, weights = np.empty(count * runs * RUN, np.uint32), np.empty(count * runs * RUN, np.uint16)
    for n in range(count):
        for axis in range(2):
            line = lines[n, axis]
            if not 0 <= line[START] < line[STOP] <= canvas[2 + axis]:
                raise ValueError("A tile lies outside the canvas.")
            if not 0 <= line[FIRST] <= line[LAST] <= pictures[n].shape[axis] - 1:
                raise ValueError("The sampling reaches outside the stored picture.")
        _column_taps(lines[n, 1], offsets[n * runs * RUN :], weights[n * runs * RUN :])
        widest, held[2 * n], held[2 * n + 1], at = max(widest, pictures[n].shape[1]), -1, -1, n
        while at and lines[order[at - 1], 1, START] > lines[n, 1, START]:
            order[at], at = order[at - 1], at - 1
        order[at] = n
    scaled, terms = np.empty((2 * count + 1) * runs * VALUES, np.int16), np.empty(runs * TERMS, np.int16)
    plain, levels = np.empty(runs * VALUES, np.uint8), np.empty((2, (runs + 1) * VALUES), np.uint8)
    spare, tones = np.empty(3 * widest + _OVERREAD, np.uint8), np.empty((2, TONES), np.float32)
    for x in range(VALUES):
        scaled[x] = -int(fill[(x // RUN - amounts[0]) % 3] * WEIGHT_ONE + 0.5)
    instructions.blend_run(scaled, 0, 0, 0, amounts[1], amounts[2], amounts[3], terms, 0)
    for run in range(runs):
        instructions.recolour_run(terms, 0, amounts[2], plain, run * VALUES)
    for x in range(TONES):
        tones[0, x], tones[1, x] = tone[0, x % 3], tone[1, x % 3]
    tiles, buffers = (pictures, lines, order, offsets, weights), (held, scaled, terms, spare, plain, levels)
    _draw_rows(tiles, amounts, tones, buffers, out, itemsize, canvas)
    simd.fence()


@inner_kernel  # Counting a reference would wait for every streamed write.
def _draw_rows(
    tiles: tuple,
    amounts: _Amounts,
    tones: np.ndarray,
    buffers: tuple,
    out: np.ndarray,
    itemsize: int,
    canvas: Rectangle,
) -> None:
    """Each tile keeps two `scaled` rows, an even and an odd one, whose numbers are `held`. `plain` is a row of fill."""
    (pictures, lines, order, offsets, weights), (held, scaled, terms, spare, plain, levels) = tiles, buffers
    (top, left, height, width), (thirds, hue, saturation, value) = canvas, amounts
    for y in range(height + 1):
        line, ready = levels[y & 1], levels[~y & 1]
        row = out[top + max(y - 1, 0), 3 * itemsize * left : 3 * itemsize * (left + width * min(y, 1))]
        head = sent = min(simd.to_boundary(row), len(row)) // 4
        last, phase, x = len(row) // 4 - VALUES if itemsize == 4 else -1, head % 3, 0
        for rank in range(len(order)):  # From the left, since a tile's last run spills over.
            n = order[rank]
            down, start, stop = lines[n, 0], int(lines[n, 1, START]), int(lines[n, 1, STOP])
            if not down[START] <= y < down[STOP]:
                continue
            place, runs = _place(down, y - int(down[START])), (stop - start + RUN - 1) // RUN
            upper, lower = int(place), min(int(place) + 1, int(down[LAST]))
            for source in (upper, lower):
                slot = 2 * n + (source & 1)
                if held[slot] != source:
                    held[slot], taps, ahead = source, n * len(plain) // 3, 2 if down[STEP] > 0 else -2
                    places = taps, slot * len(plain), runs, thirds
                    _scale(pictures[n], source, ahead, offsets, weights, spare, scaled, places)
            above, below = (2 * n + (upper & 1)) * len(plain), (2 * n + (lower & 1)) * len(plain)
            share = int((place - upper) * 2**15)
            _copy(plain[: 3 * max(start - x, 0)], line[3 * x :])
            for run in range(runs):
                at = run * VALUES
                instructions.blend_run(
                    scaled, above + at, below + at, share, hue, saturation, value, terms, run * TERMS
                )
                if run & 1 and sent <= last:
                    instructions.stream_toned(ready, sent, tones, phase, row, 4 * sent)
                    sent += VALUES
            for run in range(runs):
                instructions.recolour_run(terms, run * TERMS, saturation, line, 3 * start + run * VALUES)
                if run & 1 and sent <= last:
                    instructions.stream_toned(ready, sent, tones, phase, row, 4 * sent)
                    sent += VALUES
            x = stop
        _copy(plain[: 3 * (width - x)], line[3 * x :])
        if itemsize == 1:
            _copy(ready[: len(row)], row)
            continue
        while sent <= last:
            instructions.stream_toned(ready, sent, tones, phase, row, 4 * sent)
            sent += VALUES
        floats = simd.seen_as(row, np.float32)
        for first, end in ((0, head), (sent, len(floats))):
            for x in range(first, end):
                floats[x] = np.float32(ready[x]) * tones[0, x % 3] + tones[1, x % 3]


@inner_kernel
def _column_taps(across: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> None:
    for x in range((int(across[STOP] - across[START]) + RUN - 1) // RUN * RUN):
        place = _place(across, x)
        share = int((place - int(place)) * WEIGHT_ONE + 0.5)
        offsets[x], weights[x] = 3 * int(place), (share - WEIGHT_ONE & 255) | (-share & 255) << 8


@inner_kernel
def _scale(
    picture: np.ndarray,
    row: int,
    ahead: int,
    offsets: np.ndarray,
    weights: np.ndarray,
    spare: np.ndarray,
    scaled: np.ndarray,
    places: tuple[int, int, int, int],
) -> None:
    """Scales one stored row, and moves its channels by the whole thirds of the hue."""
    (taps, to, runs, thirds), stride = places, 3 * picture.shape[1]
    red, green, blue = to + thirds % 3 * RUN, to + (thirds + 1) % 3 * RUN, to + (thirds + 2) % 3 * RUN
    if (len(picture) - 1 - row) * stride >= _OVERREAD:
        for run in range(runs):
            x, at = taps + run * RUN, run * VALUES
            simd.prefetch(picture, (row + ahead) * stride + offsets[np.uint64(x)])
            instructions.scale_run(picture, row * stride, offsets, weights, x, scaled, red + at, green + at, blue + at)
        return
    for x in range(picture.shape[1]):
        for c in range(3):
            spare[3 * x + c] = picture[row, x, c]
    for run in range(runs):
        x, at = taps + run * RUN, run * VALUES
        instructions.scale_run(spare, 0, offsets, weights, x, scaled, red + at, green + at, blue + at)


@inner_kernel
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(source)):
        out[x] = source[x]


@inner_kernel
def _place(line: np.ndarray, n: int) -> float:
    place = line[STEP] * n + line[ORIGIN]
    return min(place if place > line[FIRST] else line[FIRST], line[LAST])
