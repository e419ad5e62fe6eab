"""The affine moves of the policies.

Corners snap to whole pixels in float32 as the reference's do; another order of operations is off by a pixel.
"""

import abc
import dataclasses
import math

import numpy as np

from jaxinput.ops.augment.colour import GREY
from jaxinput.ops.jit import kernel

_HALF = np.float32(0.5)


class Move(abc.ABC):
    """Where each output pixel comes from, and where the corners of a box go."""

    @abc.abstractmethod
    def matrix(self, height: int, width: int) -> np.ndarray:
        """float32 [2, 3]: the source (y, x) of an output pixel is this times (y, x, 1)."""

    @abc.abstractmethod
    def corners(self, points: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Moves float32 [..., 2] points (y, x), which are fractions of the float32 `size` (height, width)."""


@dataclasses.dataclass(frozen=True)
class Translate(Move):
    """Moves the content `pixels` toward the start of `axis` (0 is y)."""

    axis: int
    pixels: float

    def matrix(self, height: int, width: int) -> np.ndarray:
        matrix = np.eye(2, 3, dtype=np.float32)
        matrix[self.axis, 2] = self.pixels
        return matrix

    def corners(self, points: np.ndarray, size: np.ndarray) -> np.ndarray:
        pixels = np.trunc(points * size)
        pixels[..., self.axis] -= np.trunc(np.float32(self.pixels))
        return pixels / size


@dataclasses.dataclass(frozen=True)
class Shear(Move):
    """Shears along `axis` (0 is y), about the top-left corner."""

    axis: int
    slope: float

    def matrix(self, height: int, width: int) -> np.ndarray:
        matrix = np.eye(2, 3, dtype=np.float32)
        matrix[self.axis, 1 - self.axis] = self.slope
        return matrix

    def corners(self, points: np.ndarray, size: np.ndarray) -> np.ndarray:
        pixels = np.trunc(points * size)
        pixels[..., self.axis] -= np.float32(self.slope) * pixels[..., 1 - self.axis]
        return np.trunc(pixels) / size


@dataclasses.dataclass(frozen=True)
class Rotate(Move):
    """Turns anticlockwise about the centre."""

    degrees: float

    def matrix(self, height: int, width: int) -> np.ndarray:
        cos, sin = self._cos_sin()
        bottom, right = np.float32(height - 1), np.float32(width - 1)
        down = (bottom - (sin * right + cos * bottom)) / 2
        across = (right - (cos * right - sin * bottom)) / 2
        return np.array([[cos, sin, down], [-sin, cos, across]], np.float32)

    def corners(self, points: np.ndarray, size: np.ndarray) -> np.ndarray:
        cos, sin = self._cos_sin()
        centred = np.trunc((points - _HALF) * size)
        y, x = centred[..., 0], centred[..., 1]
        return np.trunc(np.stack([cos * y - sin * x, cos * x + sin * y], axis=-1)) / size + _HALF

    def _cos_sin(self) -> tuple[np.float32, np.float32]:
        radians = np.float32(self.degrees) * np.float32(math.pi / 180)
        return np.float32(math.cos(radians)), np.float32(math.sin(radians))


@dataclasses.dataclass(frozen=True)
class Mirror(Move):
    """Swaps left and right."""

    def matrix(self, height: int, width: int) -> np.ndarray:
        return np.array([[1, 0, 0], [0, -1, width - 1]], np.float32)

    def corners(self, points: np.ndarray, size: np.ndarray) -> np.ndarray:
        return np.stack([points[..., 0], 1 - points[..., 1]], axis=-1)


def sources(move: Move, height: int, width: int) -> np.ndarray:
    """int32 [H, W]: the flat index of each pixel's source, or -1."""
    return _nearest_sources(move.matrix(height, width), height, width)


def move_image(image: np.ndarray, move: Move) -> np.ndarray:
    """Moves a C-contiguous uint8 [H, W, 3] image by nearest pixels, and fills the gaps with grey."""
    return _gather(image.reshape(-1), sources(move, *image.shape[:2]).reshape(-1), GREY).reshape(image.shape)


@kernel
def _nearest_sources(matrix: np.ndarray, height: int, width: int) -> np.ndarray:
    """Halves round away from zero."""
    found = np.empty((height, width), np.int32)
    (yy, yx, y1), (xy, xx, x1) = matrix[0], matrix[1]
    for y in range(height):
        row = found[y]
        for x in range(width):
            down = np.float64(yx * np.float32(np.int32(x)) + yy * np.float32(y) + y1) + 0.5
            across = np.float64(xx * np.float32(np.int32(x)) + xy * np.float32(y) + x1) + 0.5
            inside = (down > 0) & (down < height) & (across > 0) & (across < width)
            row[x] = np.int32(np.floor(down) * width + np.floor(across) if inside else -1.0)
    return found


@kernel
def _gather(values: np.ndarray, index: np.ndarray, fill: int) -> np.ndarray:
    result = np.empty_like(values)
    for n in range(len(index)):
        source = index[n]
        if source >= 0:
            for c in range(3):
                result[3 * n + c] = values[3 * source + c]
        else:
            for c in range(3):
                result[3 * n + c] = fill
    return result
