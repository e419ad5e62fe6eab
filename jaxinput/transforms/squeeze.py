"""Steps that stretch the image, or a window of it, to a fixed size whatever its aspect."""

import dataclasses
from typing import Annotated

import msgspec
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, select_instances
from jaxinput.ops import boxes as box_ops
from jaxinput.ops import iou_crop
from jaxinput.settings import Probability, Size, height_width
from jaxinput.transforms.base import Map, RandomMap
from jaxinput.transforms.geometry import Interpolation, boxes_of, edited, image_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Squeeze(Map):
    """Resizes the whole image to exactly `image_size`. Boxes keep their fractions of it."""

    name: str = "resize"
    image_size: Size
    interpolation: Interpolation = "half_pixel"

    def validate(self) -> None:
        height_width(self.image_size)

    def map(self, example: Example) -> Example:
        old, size = image_of(example).size, height_width(self.image_size)
        example = edited(example, lambda picture: picture.resized(*size, self.interpolation))
        if "boxes" in example:
            example["boxes"] = box_ops.to_pixels(box_ops.to_fractions(boxes_of(example), *old), *size)
        return example


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomIoUCrop(RandomMap):
    """SSD's crop: stretches a random window that overlaps every box to `image_size`, by corner-aligned sampling.

    Each round picks, with equal chances, one of `min_ious` or the whole image. For an IoU it tries
    `num_candidates` windows, and if none passes another round begins. A window passes if its IoU with every box is
    above the pick and it holds a box's centre. Instances whose centres lie outside it are dropped, and the other
    boxes are cut to it. An image without boxes stays whole.

    Attributes:
        min_side: A window's least height and width, as fractions of the image's.
        max_aspect: The ratio of those two fractions stays below this, either way round.
    """

    name: str = "resize"
    image_size: Size
    min_ious: tuple[Probability, ...] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
    num_candidates: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 50
    min_side: Annotated[float, msgspec.Meta(ge=0.001, le=1)] = 0.3
    max_aspect: float = 2.0

    def validate(self) -> None:
        height_width(self.image_size)
        if self.max_aspect <= 1:
            raise ConfigError(f"max_aspect={self.max_aspect} lets no window pass. Give a ratio above 1, such as 2.")

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        size = height_width(self.image_size)
        boxes = box_ops.to_fractions(boxes_of(example), *image_of(example).size)
        window = self._window(boxes, rng)
        example = edited(example, lambda picture: picture.resized(*size, "corners", window or (0, 0, 1, 1)))
        kept = None
        if window is not None:
            boxes, kept = iou_crop.crop_boxes(boxes, window)
        example["boxes"] = box_ops.to_pixels(boxes, *size)
        return example if kept is None or len(kept) == len(boxes) else select_instances(example, kept)

    def _window(self, boxes: np.ndarray, rng: np.random.Generator) -> iou_crop.Window | None:
        while (pick := int(rng.random() * (len(self.min_ious) + 1))) < len(self.min_ious):
            draws = rng.random(4 * self.num_candidates)
            if window := iou_crop.search(draws, boxes, self.min_ious[pick], self.min_side, self.max_aspect):
                return window
        return None
