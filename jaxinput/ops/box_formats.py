"""The forms in which a batch can hold boxes and points."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Order = Literal["yxyx", "xyxy", "cxcywh"]
_SWAPPED = [1, 0, 3, 2]


class BoxFormat(NamedTuple):
    """Converts to and from (ymin, xmin, ymax, xmax) and (y, x) in pixels. Points have x first where boxes do."""

    order: Order = "yxyx"
    #: The pixels, down and across, that one unit of a box stands for; likewise of a point.
    box_unit: Sequence[int] = (1, 1)
    point_unit: Sequence[int] = (1, 1)

    def boxes_from_pixels(self, boxes: np.ndarray) -> np.ndarray:
        boxes = boxes / (*self.box_unit, *self.box_unit)
        if self.order == "yxyx":
            return boxes
        low, high = boxes[..., 1::-1], boxes[..., :1:-1]
        return np.concatenate([low, high] if self.order == "xyxy" else [(low + high) / 2, high - low], axis=-1)

    def boxes_to_pixels(self, boxes: np.ndarray) -> np.ndarray:
        if self.order == "cxcywh":
            centres, halves = boxes[..., :2], boxes[..., 2:] / 2
            boxes = np.concatenate([centres - halves, centres + halves], axis=-1)
        return (boxes if self.order == "yxyx" else boxes[..., _SWAPPED]) * (*self.box_unit, *self.box_unit)

    def points_from_pixels(self, points: np.ndarray) -> np.ndarray:
        """[..., 2], or [..., 3] with a last column that stays."""
        return np.concatenate([self._ordered(points[..., :2] / self.point_unit), points[..., 2:]], axis=-1)

    def points_to_pixels(self, points: np.ndarray) -> np.ndarray:
        return np.concatenate([self._ordered(points[..., :2]) * self.point_unit, points[..., 2:]], axis=-1)

    def _ordered(self, places: np.ndarray) -> np.ndarray:
        return places if self.order == "yxyx" else places[..., ::-1]
