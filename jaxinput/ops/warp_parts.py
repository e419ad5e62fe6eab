"""The parts of a warp, and how each moves boxes, points and pictures. No other code moves a box.

Coordinates are (y, x) in pixels, and the first pixel spans 0 to 1. Boxes follow the references' float32 steps.
"""

import abc
import dataclasses
from typing import TypeVar

import numpy as np

from jaxinput.ops import boxes as box_ops
from jaxinput.ops.augment import geometry as policy
from jaxinput.ops.image import Fill
from jaxinput.ops.jit import small_kernel
from jaxinput.ops.picture import Picture, Region, Size
from jaxinput.ops.projection import inverse, product
from jaxinput.ops.sampling import Method

P = TypeVar("P", bound=Picture)
#: All the boxes after a move, and the rows that are left; None stands for all.
Moved = tuple[np.ndarray, np.ndarray | None]

_f32 = np.float32
_TO_CENTRES = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])  # From pixels to the numbers of samples.
_FROM_CENTRES = np.abs(_TO_CENTRES)


@dataclasses.dataclass(frozen=True, slots=True)
class Part(abc.ABC):
    """One move of a picture of `size`."""

    size: Size

    @property
    def output(self) -> Size:
        return self.size

    @abc.abstractmethod
    def matrix(self) -> np.ndarray:
        """[3, 3]: takes (y, x, 1) to a multiple of its new place."""

    @abc.abstractmethod
    def picture(self, picture: P) -> P: ...

    @abc.abstractmethod
    def boxes(self, boxes: np.ndarray) -> Moved: ...

    def points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """float64 [..., 2] points in their new places, which of them are in view, and which were mirrored."""
        matrix = self.matrix()
        moved = projected(matrix, points)
        return moved, _within(moved, self.output), np.full(points.shape[:-1], np.linalg.det(matrix) < 0)

    def points_back(self, points: np.ndarray) -> np.ndarray:
        return projected(inverse(self.matrix()), points)


@dataclasses.dataclass(frozen=True, slots=True)
class Flip(Part):
    axis: int

    def matrix(self) -> np.ndarray:
        matrix = np.eye(3)
        matrix[self.axis, self.axis], matrix[self.axis, 2] = -1, self.size[self.axis]
        return matrix

    def picture(self, picture: P) -> P:
        return picture.flipped(self.axis)

    def boxes(self, boxes: np.ndarray) -> Moved:
        return _flipped(boxes, self.axis, self.size[self.axis]), None


@dataclasses.dataclass(frozen=True, slots=True)
class Crop(Part):
    """Boxes are cut to [0, limit], which some references set a pixel short, and dropped if nothing is left."""

    corner: Size
    window: Size
    limit: Size

    @property
    def output(self) -> Size:
        return self.window

    def matrix(self) -> np.ndarray:
        return _scaling((1, 1), (-self.corner[0], -self.corner[1]))

    def picture(self, picture: P) -> P:
        return picture if self.window == self.size else picture.cropped(*self.corner, *self.window)

    def boxes(self, boxes: np.ndarray) -> Moved:
        shifted = boxes if self.corner == (0, 0) else _shifted(boxes, -self.corner[0], -self.corner[1])
        return box_ops.clip(shifted, float(self.limit[0]), float(self.limit[1]))[:2]


@dataclasses.dataclass(frozen=True, slots=True)
class CentreKeepingCrop(Crop):
    """A crop that also drops the boxes whose centres lie outside it."""

    def boxes(self, boxes: np.ndarray) -> Moved:
        cut, kept = Crop.boxes(self, boxes)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2 - self.corner
        return cut, np.intersect1d(kept, np.flatnonzero(((centres > 0) & (centres < self.window)).all(axis=1)))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, slots=True)
class Unpad(Crop):
    """A crop that writes no pixels out where it only removes padding."""

    def picture(self, picture: P) -> P:
        is_padding = (picture.origin, picture.extent) == (self.corner, self.window)
        return picture.unpadded() if is_padding else Crop.picture(self, picture)


@dataclasses.dataclass(frozen=True, slots=True)
class Resize(Part):
    new: Size
    method: Method

    @property
    def output(self) -> Size:
        return self.new

    def matrix(self) -> np.ndarray:
        return _scaling((self.new[0] / self.size[0], self.new[1] / self.size[1]), (0, 0))

    def picture(self, picture: P) -> P:
        return picture.resized(*self.new, self.method)

    def boxes(self, boxes: np.ndarray) -> Moved:
        return _rescaled(boxes, self.size, self.new), None


@dataclasses.dataclass(frozen=True, slots=True)
class Zoom(Resize):
    """A resize that takes the place of an earlier one, so that a tile of a mosaic is resampled once."""

    def picture(self, picture: P) -> P:
        return picture.zoomed(*self.new) if picture.extent == picture.size else Resize.picture(self, picture)


@dataclasses.dataclass(frozen=True, slots=True)
class Stretch(Resize):
    """SSD's resize, of the whole picture or of a `window` in fractions. Boxes are float32 fractions throughout.

    A box is dropped unless its centre lies inside the window.
    """

    window: tuple[float, float, float, float] | None = None

    def matrix(self) -> np.ndarray:
        top, left, bottom, right = self.window or (0, 0, 1, 1)
        height, width = self.new[0] / (bottom - top), self.new[1] / (right - left)
        return _scaling((height / self.size[0], width / self.size[1]), (-top * height, -left * width))

    def picture(self, picture: P) -> P:
        return picture.resized(*self.new, self.method, self.window or (0, 0, 1, 1))

    def boxes(self, boxes: np.ndarray) -> Moved:
        fractions, kept = box_ops.to_fractions(boxes, *self.size), None
        if self.window is not None:
            fractions, kept = _in_window(fractions, self.window)
        return box_ops.to_pixels(fractions, *self.new), kept


@dataclasses.dataclass(frozen=True, slots=True)
class Pad(Part):
    canvas: Size
    corner: Size
    fill: Fill

    @property
    def output(self) -> Size:
        return self.canvas

    def matrix(self) -> np.ndarray:
        return _scaling((1, 1), self.corner)

    def picture(self, picture: P) -> P:
        return picture.padded(*self.canvas, self.corner, self.fill)

    def boxes(self, boxes: np.ndarray) -> Moved:
        return boxes if self.corner == (0, 0) else _shifted(boxes, *self.corner), None


@dataclasses.dataclass(frozen=True, slots=True)
class Projective(Part):
    """A box becomes the bounds of as much of its moved outline as stays in view."""

    entries: tuple[float, ...]  # The matrix, row by row.
    canvas: Size
    method: Method | None
    fill: Fill

    @property
    def output(self) -> Size:
        return self.canvas

    def matrix(self) -> np.ndarray:
        return np.array(self.entries).reshape(3, 3)

    def picture(self, picture: P) -> P:
        sources = product(product(_TO_CENTRES, inverse(self.matrix())), _FROM_CENTRES)
        return picture.projected(sources, self.canvas, self.method, self.fill)

    def boxes(self, boxes: np.ndarray) -> Moved:
        height, width = map(float, self.canvas)
        return box_ops.clip(_outline_bounds(boxes, self.matrix(), height, width), height, width)[:2]


@dataclasses.dataclass(frozen=True, slots=True)
class PolicyMove(Part):
    """A policy's move of the whole picture, by nearest pixels. A box becomes the bounds of its moved corners."""

    move: policy.Move
    #: Whether a box that leaves comes back as a strip 5% wide on the border, as in the reference.
    keep_border_strips: bool = False

    def matrix(self) -> np.ndarray:
        return _policy_matrix(self.move, self.size)

    def picture(self, picture: P) -> P:
        return picture.rearranged((slice(None), slice(None)), policy.sources(self.move, *self.size))

    def boxes(self, boxes: np.ndarray) -> Moved:
        fractions, kept = self.fractions(box_ops.to_fractions(boxes, *self.size))
        return box_ops.to_pixels(fractions, *self.size), kept

    def fractions(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`boxes` for float32 fractions of the picture."""
        corners = self.move.corners(boxes[:, [[0, 1], [0, 3], [2, 1], [2, 3]]], np.array(self.size, _f32))
        low, high = corners.min(axis=1).clip(0, 1), corners.max(axis=1).clip(0, 1)
        if self.keep_border_strips:
            low, high = np.where(low == high, low.clip(max=0.95), low), np.where(low == high, high.clip(min=0.05), high)
        kept = np.flatnonzero((high > low).all(axis=1) | self.keep_border_strips)
        return np.concatenate([low, high], axis=1), kept


@dataclasses.dataclass(frozen=True, slots=True)
class InsideMove(Part):
    """A policy's move of what lies inside one box. Every box stays, and the picture as a whole."""

    move: policy.Move
    region: Region

    def matrix(self) -> np.ndarray:
        return np.eye(3)

    def picture(self, picture: P) -> P:
        return picture.rearranged(self.region, policy.sources(self.move, *self._window()[1]))

    def boxes(self, boxes: np.ndarray) -> Moved:
        return boxes, None

    def points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        corner, size = self._window()
        matrix, inside = _policy_matrix(self.move, size), _within(points - corner, size)
        moved = projected(matrix, points - corner)
        mirrored = inside & (np.linalg.det(matrix) < 0)
        return np.where(inside[..., None], moved + corner, points), ~inside | _within(moved, size), mirrored

    def points_back(self, points: np.ndarray) -> np.ndarray:
        corner, size = self._window()
        moved = projected(inverse(_policy_matrix(self.move, size)), points - corner) + corner
        return np.where(_within(points - corner, size)[..., None], moved, points)

    def _window(self) -> tuple[Size, Size]:
        rows, columns = (range(side)[part] for side, part in zip(self.size, self.region, strict=True))
        return (rows.start, columns.start), (len(rows), len(columns))


def projected(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """[..., 2] points through a [3, 3] matrix. One that falls behind the horizon lands far outside."""
    y, x = points[..., :1], points[..., 1:]
    moved = y * matrix[:, 0] + x * matrix[:, 1] + matrix[:, 2]  # A matrix product may round by the processor.
    return moved[..., :2] / np.maximum(moved[..., 2:], 1e-12)


def corner_bounds(matrix: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The bounds of the moved corners of [..., 4] boxes. Nothing is cut or dropped."""
    corners = projected(matrix, boxes[..., [[0, 1], [0, 3], [2, 1], [2, 3]]])
    return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)


def _scaling(factors: tuple[float, float], shift: tuple[float, float]) -> np.ndarray:
    return np.array([[factors[0], 0, shift[0]], [0, factors[1], shift[1]], [0, 0, 1]], np.float64)


def _policy_matrix(move: policy.Move, size: Size) -> np.ndarray:
    return product(product(_FROM_CENTRES, inverse(np.vstack([move.matrix(*size), (0.0, 0.0, 1.0)]))), _TO_CENTRES)


def _within(points: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(((points >= 0) & (points <= size)).all(axis=-1))


@small_kernel
def _flipped(boxes: np.ndarray, axis: int, side: int) -> np.ndarray:
    flipped = boxes.copy()
    for n in range(len(boxes)):
        flipped[n, axis] = side - boxes[n, axis + 2]
        flipped[n, axis + 2] = side - boxes[n, axis]
    return flipped


@small_kernel
def _shifted(boxes: np.ndarray, down: int, across: int) -> np.ndarray:
    shifted = np.empty_like(boxes)
    for n in range(len(boxes)):
        for c in range(4):
            shifted[n, c] = boxes[n, c] + (across if c % 2 else down)
    return shifted


@small_kernel
def cropped_and_padded(boxes: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `Crop.boxes` and then `Pad.boxes`, for the boxes of several pictures in turn.

    Each row of `moves` has a picture's count of boxes, the crop's corner and window, and the pad's corner.
    """
    moved, kept, first, count = np.empty_like(boxes), np.empty(len(boxes), np.int64), 0, 0
    for move in moves:
        for n in range(first, first + move[0]):
            finite = True
            for c in range(4):
                finite &= np.isfinite(boxes[n, c])
                moved[n, c] = min(max(boxes[n, c] - move[1 + c % 2], 0.0), move[3 + c % 2]) + move[5 + c % 2]
            if finite and moved[n, 2] > moved[n, 0] and moved[n, 3] > moved[n, 1]:
                kept[count], count = n, count + 1
        first += move[0]
    return moved, kept[:count]


@small_kernel
def _rescaled(boxes: np.ndarray, old: Size, new: Size) -> np.ndarray:
    scaled = np.empty_like(boxes)
    for n in range(len(boxes)):
        for c in range(4):
            scaled[n, c] = _f32(boxes[n, c] / old[c % 2]) * _f32(new[c % 2])
    return scaled


@small_kernel
def _in_window(boxes: np.ndarray, window: tuple[float, float, float, float]) -> tuple[np.ndarray, np.ndarray]:
    """All the boxes, cut to the window and as fractions of it, and the rows whose centres lie inside it."""
    cropped = np.empty_like(boxes)
    kept = np.empty(len(boxes), np.int64)
    count = 0
    for n in range(len(boxes)):
        inside = True
        for axis in range(2):
            start, stop = _f32(window[axis]), _f32(window[axis + 2])
            inside &= start < _f32(0.5) * (boxes[n, axis] + boxes[n, axis + 2]) < stop
            for c in (axis, axis + 2):
                cropped[n, c] = (min(max(boxes[n, c], start), stop) - start) / (stop - start)
        if inside:
            kept[count] = n
            count += 1
    return cropped, kept[:count]


@small_kernel
def _outline_bounds(boxes: np.ndarray, matrix: np.ndarray, height: float, width: float) -> np.ndarray:
    """Cuts each moved outline at the canvas's four edges before dividing, which also removes what lies behind."""
    bounds = np.zeros_like(boxes)
    outline, cut = np.empty((16, 3)), np.empty((16, 3))
    for n in range(len(boxes)):
        count = 4
        for k in range(4):
            y, x = boxes[n, 2 * (k // 2)], boxes[n, 3 if k in (1, 2) else 1]
            for c in range(3):
                outline[k, c] = matrix[c, 0] * y + matrix[c, 1] * x + matrix[c, 2]
        for edge in range(4):
            axis, kept = edge % 2, 0
            sign, side = (1.0, 0.0) if edge < 2 else (-1.0, width if axis else height)
            for k in range(count):
                this, following = outline[k], outline[(k + 1) % count]
                here, there = sign * this[axis] + side * this[2], sign * following[axis] + side * following[2]
                for wanted, share in ((here >= 0, 0.0), (here * there < 0, here / (here - there))):
                    if wanted and kept < len(cut):
                        for c in range(3):
                            cut[kept, c] = this[c] + share * (following[c] - this[c])
                        kept += 1
            outline, cut, count = cut, outline, kept
        for k in range(count):
            for axis in range(2):
                value = outline[k, axis] / outline[k, 2]
                bounds[n, axis] = min(bounds[n, axis], value) if k else value
                bounds[n, axis + 2] = max(bounds[n, axis + 2], value)
    return bounds
