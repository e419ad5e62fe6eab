"""A prediction for each pixel of the canvas, at the pixels of the original image."""

import numpy as np

from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.projection import product
from jaxinput.ops.warp import Warp


def nearest_back(warp: Warp, values: np.ndarray, fill: int) -> np.ndarray:
    """[h, w] values that span the warp's output, by nearest neighbour. What the output does not show is `fill`."""
    out = np.full(warp.size, fill, values.dtype)
    _nearest(np.require(values, None, ["C", "W"]), _matrix(warp, values), out)
    return out


def blended_back(warp: Warp, values: np.ndarray) -> np.ndarray:
    """Likewise by bilinear sampling, as float32. What the output does not show is NaN."""
    best, out = np.empty(warp.size, np.int32), np.full(warp.size, np.nan, np.float32)
    _largest(np.require(values[..., None], np.float32, ["C", "W"]), _matrix(warp, values), best, out)
    return out


def best_back(warp: Warp, scores: np.ndarray) -> np.ndarray:
    """The best channel of [h, w, C] scores after bilinear sampling, or -1. They are never held at the original size."""
    out, largest = np.full(warp.size, -1, np.int32), np.empty(warp.size, np.float32)
    _largest(np.require(scores, np.float32, ["C", "W"]), _matrix(warp, scores), out, largest)
    return out


def _matrix(warp: Warp, values: np.ndarray) -> np.ndarray:
    height, width = warp.output_size
    return product(np.diag([values.shape[0] / height, values.shape[1] / width, 1.0]), warp.matrix)


@inner_kernel
def _place(matrix: np.ndarray, y: int, x: int, height: int, width: int) -> tuple[float, float, bool]:
    depth = matrix[2, 0] * (y + 0.5) + matrix[2, 1] * (x + 0.5) + matrix[2, 2]
    down = (matrix[0, 0] * (y + 0.5) + matrix[0, 1] * (x + 0.5) + matrix[0, 2]) / depth
    across = (matrix[1, 0] * (y + 0.5) + matrix[1, 1] * (x + 0.5) + matrix[1, 2]) / depth
    return down, across, depth > 0 and 0 <= down < height and 0 <= across < width


@kernel
def _nearest(values: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            down, across, inside = _place(matrix, y, x, values.shape[0], values.shape[1])
            if inside:
                out[y, x] = values[int(down), int(across)]


@kernel
def _largest(scores: np.ndarray, matrix: np.ndarray, best: np.ndarray, largest: np.ndarray) -> None:
    height, width, channels = scores.shape
    blend = np.empty(channels, np.float32)
    for y in range(best.shape[0]):
        for x in range(best.shape[1]):
            down, across, inside = _place(matrix, y, x, height, width)
            if not inside:
                continue
            down, across = max(down - 0.5, 0.0), max(across - 0.5, 0.0)
            top, left = int(down), int(across)
            blend[:] = 0
            for i in range(2):
                for j in range(2):
                    weight = np.float32(abs(1 - i - (down - top)) * abs(1 - j - (across - left)))
                    if weight != 0:  # A score may be infinite.
                        row, column = min(top + i, height - 1), min(left + j, width - 1)
                        for c in range(channels):
                            blend[c] += weight * scores[row, column, c]
            found, value = -1, np.float32(-np.inf)
            for c in range(channels):
                if blend[c] > value:
                    found, value = c, blend[c]
            best[y, x], largest[y, x] = found, value
