"""Sampling through a projective matrix. Positions here count samples, so a pixel's centre is a whole number."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxinput.ops.jit import kernel, small_kernel
from jaxinput.ops.sampling import Axis, Method

#: The lowest y and x, then the highest.
Bounds = tuple[float, float, float, float]


class Projection(NamedTuple):
    """Sample (y, x) lies at `matrix @ (y, x, 1)` of the stored picture, or is `fill` if that is outside `bounds`."""

    matrix: np.ndarray
    bounds: Bounds
    method: Method
    fill: tuple[float, ...] = (0.0, 0.0, 0.0)

    @staticmethod
    def through(rows: Axis, columns: Axis, sources: np.ndarray, method: Method) -> "Projection":
        """`sources` leads to the samples that the two axes show."""
        (top, bottom), (left, right) = (
            sorted((start - step / 2, start + step * (len(axis.shown) - 0.5)))
            for axis, (step, start) in ((rows, rows.positions()), (columns, columns.positions()))
        )
        return Projection(product(_positions(rows, columns), sources), (top, left, bottom, right), method)

    def shown(self, rows: Axis, columns: Axis, reduction: int = 1) -> "Projection":
        """The projection of what the axes show of this one, from a picture stored `reduction` times smaller."""
        shift = (1 / reduction - 1) / 2
        reduced = np.array([[1 / reduction, 0, shift], [0, 1 / reduction, shift], [0, 0, 1]])
        top, left, bottom, right = (bound / reduction + shift for bound in self.bounds)
        return self._replace(
            matrix=product(product(reduced, self.matrix), _positions(rows, columns)), bounds=(top, left, bottom, right)
        )

    @property
    def least_step(self) -> float:
        """The fewest stored samples that lie between two neighbours; 1 where perspective makes that vary."""
        if self.matrix[2, :2].any():
            return 1.0
        (a, b), (c, d) = (self.matrix[:2, :2] / self.matrix[2, 2]).tolist()
        return abs(math.hypot(a + d, b - c) - math.hypot(a - d, b + c)) / 2  # The lesser singular value.

    def reach(self, size: tuple[int, int], stored: tuple[int, ...]) -> tuple[int, int, int, int]:
        """A box around all that a picture of `size` reads of one of the `stored` size, with any method."""
        rows = self.matrix.tolist()
        ys, xs, depths = ([a * y + b * x + c for y in (0, size[0]) for x in (0, size[1])] for a, b, c in rows)
        if not min(depths) > 0:  # The horizon is in view.
            return 0, 0, stored[0], stored[1]
        ends = []
        for axis, places in enumerate((ys, xs)):
            low, high = max(self.bounds[axis], 0), min(self.bounds[axis + 2], stored[axis])
            inside = [max(low, min(high, place / depth)) for place, depth in zip(places, depths, strict=True)]
            ends.append((int(min(inside)) - 3, int(max(inside)) + 4))
        (top, bottom), (left, right) = ends
        return top, left, bottom, right

    def sources(self, stored: tuple[int, ...], size: tuple[int, int]) -> np.ndarray:
        """int32 `size`: the flat index of each sample's nearest in a picture of the `stored` size, or -1."""
        return _nearest(self.matrix, self.bounds, (stored[0], stored[1]), size)

    def sample(self, pixels: np.ndarray, size: tuple[int, int], fill: Any) -> np.ndarray:
        """float32 [*size, C] from [h, w, C] `pixels`."""
        out = np.empty((*size, pixels.shape[2]), np.float32)
        out[0] = fill
        out[1:] = out[0]
        taps = {"nearest": 1, "bicubic": 4}.get(self.method, 2)
        _sample(np.require(pixels, np.float32, ["C", "W"]), self.matrix, self.bounds, taps, out)
        return out


@small_kernel
def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of two float64 [3, 3] matrices. NumPy's own goes through BLAS, whose rounding depends on the processor."""
    result = np.empty((3, 3))
    for i in range(3):
        for j in range(3):
            result[i, j] = a[i, 0] * b[0, j] + a[i, 1] * b[1, j] + a[i, 2] * b[2, j]
    return result


@small_kernel
def inverse(m: np.ndarray) -> np.ndarray:
    """Likewise. It is not finite for a matrix that has none."""
    result = np.empty((3, 3))
    for i in range(3):
        for j in range(3):
            a, b, c, d = (j + 1) % 3, (j + 2) % 3, (i + 1) % 3, (i + 2) % 3
            result[i, j] = m[a, c] * m[b, d] - m[a, d] * m[b, c]
    return result / (m[0, 0] * result[0, 0] + m[0, 1] * result[1, 0] + m[0, 2] * result[2, 0])


def _positions(rows: Axis, columns: Axis) -> np.ndarray:
    (a, b), (c, d) = rows.positions(), columns.positions()
    return np.array([[a, 0, b], [0, c, d], [0, 0, 1]])


@kernel
def _position(matrix: np.ndarray, bounds: Bounds, y: int, x: int) -> tuple[float, float, bool]:
    depth = matrix[2, 0] * y + matrix[2, 2] + matrix[2, 1] * x
    down = (matrix[0, 0] * y + matrix[0, 2] + matrix[0, 1] * x) / depth
    across = (matrix[1, 0] * y + matrix[1, 2] + matrix[1, 1] * x) / depth
    inside = (depth > 0) & (down >= bounds[0]) & (down < bounds[2]) & (across >= bounds[1]) & (across < bounds[3])
    return down, across, inside


@kernel
def _nearest(matrix: np.ndarray, bounds: Bounds, stored: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
    sources = np.empty(size, np.int32)
    for y in range(size[0]):
        line = sources[y]
        for x in range(size[1]):
            down, across, inside = _position(matrix, bounds, y, x)
            row = min(max(np.floor(down + 0.5), 0.0), stored[0] - 1.0)
            column = min(max(np.floor(across + 0.5), 0.0), stored[1] - 1.0)
            line[x] = np.int32(row * stored[1] + column if inside else -1.0)
    return sources


@kernel
def _sample(pixels: np.ndarray, matrix: np.ndarray, bounds: Bounds, taps: int, out: np.ndarray) -> None:
    height, width, channels = pixels.shape
    vertical, horizontal = np.ones(4), np.ones(4)
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            down, across, inside = _position(matrix, bounds, y, x)
            if not inside:
                continue
            top, left = _weigh(down, taps, vertical), _weigh(across, taps, horizontal)
            for c in range(channels):
                total = 0.0
                for i in range(taps):
                    for j in range(taps):
                        weight = vertical[i] * horizontal[j]
                        if weight != 0:
                            row, column = min(max(top + i, 0), height - 1), min(max(left + j, 0), width - 1)
                            total += weight * pixels[row, column, c]
                out[y, x, c] = total


@kernel
def _weigh(position: float, taps: int, weights: np.ndarray) -> int:
    """Sets the weights of the samples around `position`, and returns the first of them."""
    if taps == 1:
        return int(np.floor(position + 0.5))
    first = int(np.floor(position))
    t = position - first
    if taps == 2:
        weights[0], weights[1] = 1 - t, t
        return first
    weights[0], weights[1] = ((1 - 0.5 * t) * t - 0.5) * t, (1.5 * t - 2.5) * t * t + 1
    weights[2], weights[3] = ((2 - 1.5 * t) * t + 0.5) * t, (0.5 * t - 0.5) * t * t
    return first - 1
