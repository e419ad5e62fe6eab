"""Removes what the geometry has left too little of."""

import dataclasses

import numpy as np

from jaxinput.example import Example, select_instances
from jaxinput.settings import Positive
from jaxinput.transforms.access import boxes_of
from jaxinput.transforms.base import Map


@dataclasses.dataclass(frozen=True, kw_only=True)
class DropSmallBoxes(Map):
    """Removes the instances whose boxes are too thin to learn from. It comes after the resize.

    Attributes:
        min_side: The least height and width, in pixels.
        max_aspect: The most that the longer side may be, as a multiple of the shorter.
    """

    name: str = "drop_small_boxes"
    min_side: Positive = 1.0
    max_aspect: Positive | None = None

    def map(self, example: Example) -> Example:
        boxes = boxes_of(example)
        short, long = np.sort(boxes[:, 2:] - boxes[:, :2], axis=1).T
        kept = short >= np.maximum(self.min_side, long / (self.max_aspect or np.inf))
        return example if kept.all() else select_instances(example, np.flatnonzero(kept))
