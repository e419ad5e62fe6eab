"""Anchor boxes, and the grids that they form."""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np

Aspect = float | tuple[float, float]


class Anchors:
    """A set of anchors.

    Attributes:
        boxes: float32 [N, 4], (ymin, xmin, ymax, xmax). Read-only.
        level_shapes: for each pyramid level, (rows, columns, anchors per cell).
        level_starts: for each level, its first row of `boxes`.
    """

    def __init__(
        self,
        boxes: np.ndarray,
        level_shapes: Mapping[int, tuple[int, int, int]],
        *,
        shape_major: bool = False,
    ) -> None:
        """Within a level, `boxes` go by row, column and shape, or with `shape_major` by shape, row and column."""
        self.boxes = np.array(boxes, np.float32)
        self.boxes.flags.writeable = False
        self.level_shapes = dict(level_shapes)
        starts = np.cumsum([0, *map(math.prod, self.level_shapes.values())]).tolist()
        if starts.pop() != len(self.boxes):
            raise ValueError(f"Levels of {self.level_shapes} do not add up to {len(self.boxes)} anchors.")
        self.level_starts = dict(zip(self.level_shapes, starts, strict=True))
        self._index_grids(shape_major)

    def __len__(self) -> int:
        return len(self.boxes)

    def _index_grids(self, shape_major: bool) -> None:
        """Describes each shape of each level as a grid, whose rows share their y and columns their x."""
        grids, edges, sizes, at = [], [], [], 0
        for level, (rows, columns, shapes) in self.level_shapes.items():
            for shape in range(shapes):
                first = self.level_starts[level] + shape * (rows * columns if shape_major else 1)
                across = 1 if shape_major else shapes
                y = self.boxes[first + across * columns * np.arange(rows)][:, [0, 2]]
                x = self.boxes[first + across * np.arange(columns)][:, [1, 3]]
                grids.append((first, across, rows, columns, at))
                edges += [y, x]
                heights, widths = np.diff(y).astype(np.float64), np.diff(x).astype(np.float64)
                sizes.append((heights.max(), widths.max(), heights.min() * widths.min()))
                at += rows + columns
        #: For the matcher: (first anchor, step per column, rows, columns, first edge), the edges, and
        #: (greatest height, greatest width, least area).
        self.grids = np.array(grids, np.int64), np.ascontiguousarray(np.concatenate(edges)), np.array(sizes)


@functools.lru_cache(maxsize=16)
def pyramid_anchors(
    size: tuple[int, int],
    *,
    min_level: int,
    max_level: int,
    num_scales: int,
    aspect_ratios: tuple[Aspect, ...],
    anchor_scale: float | tuple[float, ...],
) -> Anchors:
    """Feature-pyramid anchors in pixels, ordered by level, row, column, scale and aspect.

    An aspect is width / height, or a pair of factors (x, y). `anchor_scale` is one number or one per level. The
    corners are computed in float64 and rounded once.
    """
    levels = range(min_level, max_level + 1)
    scales = anchor_scale if isinstance(anchor_scale, tuple) else (anchor_scale,) * len(levels)
    factors = np.array([_factors(aspect) for aspect in aspect_ratios])
    octaves = np.array([2 ** (k / num_scales) for k in range(num_scales)])
    boxes, level_shapes = [], {}
    for level, scale in zip(levels, scales, strict=True):
        cells = [-(-side // 2**level) for side in size]
        strides = np.divide(size, cells)
        radii = (scale * strides * octaves[:, None, None] * factors / 2).reshape(-1, 2)
        centres = _grid((np.arange(count) + 0.5) * stride for count, stride in zip(cells, strides, strict=True))
        boxes.append(np.concatenate([centres - radii, centres + radii], axis=-1).reshape(-1, 4))
        level_shapes[level] = (cells[0], cells[1], len(radii))
    return Anchors(np.concatenate(boxes), level_shapes)


def _factors(aspect: Aspect) -> tuple[float, float]:
    """The (y, x) factors of an aspect."""
    if isinstance(aspect, tuple):
        return aspect[1], aspect[0]
    return 1 / math.sqrt(aspect), math.sqrt(aspect)


def _grid(axes: Iterable[np.ndarray]) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)[:, :, None]
