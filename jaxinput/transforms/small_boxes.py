"""Removes what the geometry has left too little of."""

import dataclasses

import numpy as np

from jaxinput.example import Example, select_instances
from jaxinput.ops.boxes import thick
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
        kept = thick(boxes_of(example), self.min_side, self.max_aspect or np.inf)
        return example if np.count_nonzero(kept) == len(kept) else select_instances(example, kept.nonzero()[0])
