"""A box's best IoU over a whole set of anchors, without visiting them: in each grid, the nearest one is the best."""

from typing import NamedTuple

import numpy as np

from jaxinput.ops.anchors import Anchors


class Grids(NamedTuple):
    """One row per shape of each level, as float32 [G, 2] (y, x) pairs in pixels. Cell i is centred at i + 0.5."""

    sides: np.ndarray
    strides: np.ndarray
    cells: np.ndarray

    @staticmethod
    def of(anchors: Anchors, unit: np.ndarray) -> "Grids":
        table, edges, _ = anchors.grids
        rows, at = table[:, 2], table[:, 4]
        first = np.stack([edges[at], edges[at + rows]], axis=1) * unit[:2, None]
        return Grids(first[..., 1] - first[..., 0], first.sum(axis=2), table[:, 2:4].astype(np.float32))

    def ious(self, boxes: np.ndarray) -> np.ndarray:
        """[G, N]: the best IoU of each pixel box in each grid."""
        boxes, shared = boxes.astype(np.float32), np.float32(1)
        for axis in (0, 1):
            low, high = boxes[:, axis], boxes[:, axis + 2]
            side, stride, cells = (column[:, axis, None] for column in self)
            centre = (np.minimum(np.floor((low + high) / 2 / stride), cells - 1) + 0.5) * stride
            shared = shared * (np.minimum(high, centre + side / 2) - np.maximum(low, centre - side / 2)).clip(0)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        return shared / (areas + self.sides.prod(axis=1)[:, None] - shared)
