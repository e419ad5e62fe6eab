"""FCOS's targets: each location of a feature pyramid belongs to the smallest box that it is near the centre of."""

import dataclasses
import functools
from typing import Any, ClassVar

import numpy as np

from jaxinput.ops.anchors import Anchors
from jaxinput.ops.jit import small_kernel
from jaxinput.ops.targets import Assignment, Matches


@functools.lru_cache(maxsize=16)
def pyramid_locations(size: tuple[int, int], min_level: int, max_level: int, offset: float) -> Anchors:
    """Each location as the square of one stride around it. It lies `offset` strides into its cell."""
    boxes, shapes = [], {}
    for level in range(min_level, max_level + 1):
        rows, columns = (-(-side // 2**level) for side in size)
        centres = np.mgrid[:rows, :columns].reshape(2, -1).T + offset
        boxes.append(np.concatenate([centres - 0.5, centres + 0.5], axis=1) * 2**level)
        shapes[level] = (rows, columns, 1)
    return Anchors(np.concatenate(boxes), shapes)


def match(boxes: np.ndarray, locations: Anchors, limits: tuple[float, ...], radius: float) -> tuple[Any, Any]:
    """int32 [P] each: the locations that belong to one of the float32 `boxes`, and to which.

    `limits` bounds the greatest distance to a box's sides, and has one entry more than there are levels.
    """
    levels = [(2**level, locations.level_starts[level], *shape[:2]) for level, shape in locations.level_shapes.items()]
    return _match(boxes, locations.boxes, np.array(levels, np.int64), np.array(limits, np.float64), radius)


@small_kernel
def _match(boxes: np.ndarray, cells: np.ndarray, levels: np.ndarray, limits: np.ndarray, radius: float) -> Any:
    owners, least = np.full(len(cells), -1, np.int32), np.empty(len(cells), np.float32)
    for n in range(len(boxes)):
        top, left, bottom, right = boxes[n]
        area, down, across = (bottom - top) * (right - left), (top + bottom) / 2, (left + right) / 2
        for level in range(len(levels)):
            stride, start, rows, columns = levels[level]
            reach = radius * stride
            for row in range(max(int(max(down - reach, top) / stride) - 1, 0), rows):
                y = cells[start + row * columns, 0] + stride / 2
                if y >= min(down + reach, bottom):
                    break
                for column in range(max(int(max(across - reach, left) / stride) - 1, 0), columns):
                    at = start + row * columns + column
                    x = cells[at, 1] + stride / 2
                    if x >= min(across + reach, right):
                        break
                    near = y > max(down - reach, top) and x > max(across - reach, left)
                    fits = limits[level] < max(y - top, x - left, bottom - y, right - x) < limits[level + 1]
                    if near and fits and (owners[at] < 0 or area < least[at]):
                        owners[at], least[at] = n, area
    index = np.flatnonzero(owners >= 0).astype(np.int32)
    return index, owners[index]


@dataclasses.dataclass(frozen=True)
class Distances:
    """From the location to its box's top, left, bottom and right, in strides; zeros elsewhere."""

    dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    width: ClassVar[int] = 4
    background: float = 0.0

    def sparse(self, assignment: Assignment) -> np.ndarray:
        locations, boxes, _, index, owner = assignment
        return np.stack(self._of(_distances(list(boxes[owner].T), locations.boxes[index])), axis=1)

    def dense(self, matches: Matches, anchors: np.ndarray) -> list[Any]:
        xp, matched = matches.owner.__array_namespace__(), matches.owner >= 0
        distances = [xp.where(matched, each, 1) for each in _distances(matches.boxes, anchors)]
        return [xp.where(matched, each, 0) for each in self._of(distances)]

    def _of(self, distances: list[Any]) -> list[Any]:
        return distances


class Centerness(Distances):
    """float32: 1 at the centre of the location's box, and 0 on its sides and in the background."""

    width: ClassVar[int] = 1

    def _of(self, distances: list[Any]) -> list[Any]:
        (top, left, bottom, right), xp = distances, distances[0].__array_namespace__()
        down, across = (xp.minimum(a, b) / xp.maximum(a, b) for a, b in ((top, bottom), (left, right)))
        return [xp.sqrt(down * across)]


def decode(distances: Any, cells: np.ndarray) -> Any:
    """[..., A, 4] boxes in pixels."""
    centres, strides = (cells[:, :2] + cells[:, 2:]) / 2, cells[:, 2:3] - cells[:, :1]
    return distances * (strides * np.array([-1, -1, 1, 1], np.float32)) + np.tile(centres, 2)


def _distances(boxes: list[Any], cells: np.ndarray) -> list[Any]:
    y, x, stride = (cells[:, 0] + cells[:, 2]) / 2, (cells[:, 1] + cells[:, 3]) / 2, cells[:, 2] - cells[:, 0]
    return [(y - boxes[0]) / stride, (x - boxes[1]) / stride, (boxes[2] - y) / stride, (boxes[3] - x) / stride]
