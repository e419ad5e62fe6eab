"""GridMask: erases the squares between the bands of a tilted grid."""

from typing import NamedTuple

import numpy as np

from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.augment.geometry import Rotate
from jaxinput.ops.jit import kernel


class Grid(NamedTuple):
    """Bands every `period` pixels from `start_y` and `start_x` of a square canvas, turned by `degrees`."""

    period: int
    start_y: int
    start_x: int
    degrees: float


def draw_grid(height: int, width: int, degrees: float, draws: Draws) -> Grid | None:
    """A grid for an image of this size, or None if the image is too small for a band and a gap."""
    shortest, longest = sorted((height // 2, 3 * width // 10))
    if shortest < 2:
        return None
    period = draws.integer(shortest, longest)
    return Grid(period, draws.integer(0, period), draws.integer(0, period), degrees)


def grid_mask(image: np.ndarray, grid: Grid, *, ratio: float) -> np.ndarray:
    """Blackens a C-contiguous uint8 [H, W, 3] image outside the bands, which cover `ratio` of a period."""
    height, width = image.shape[:2]
    side = 3 * max(height, width) // 2
    band = min(max(int(grid.period * ratio + 0.5), 1), grid.period - 1)
    offsets = np.arange(side) - np.array([[grid.start_y], [grid.start_x]])
    bands = (offsets >= 0) & (offsets // grid.period < side // grid.period) & (offsets % grid.period < band)
    # The reference turns the canvas bilinearly and truncates, so a position between two lines of the canvas
    # is in a band only if both are. Entry 2i is line i, and entry 2i + 1 all that lies before the next line.
    halves = np.repeat(bands, 2, axis=1)
    halves[:, 1:-1:2] &= bands[:, 1:]
    matrix = Rotate(grid.degrees).matrix(side, side)
    top, left = (side - height) // 2, (side - width) // 2
    return _erase(image.reshape(height, -1), halves, matrix, top, left).reshape(image.shape)


@kernel
def _erase(rows: np.ndarray, halves: np.ndarray, matrix: np.ndarray, top: int, left: int) -> np.ndarray:
    """Looks each pixel of [H, 3 * W] values up in the bands, so the canvas is never built."""
    result = rows.copy()
    last = halves.shape[1] - 2
    (yy, yx, y1), (xy, xx, x1) = matrix[0], matrix[1]
    for y in range(len(rows)):
        row = result[y]
        for x in range(len(row) // 3):
            down = yx * np.float32(x + left) + yy * np.float32(y + top) + y1
            across = xx * np.float32(x + left) + xy * np.float32(y + top) + x1
            i, j = int(np.floor(down) + np.ceil(down)), int(np.floor(across) + np.ceil(across))
            if not (0 <= i <= last and 0 <= j <= last and (halves[0, i] or halves[1, j])):
                row[3 * x] = row[3 * x + 1] = row[3 * x + 2] = 0
    return result
