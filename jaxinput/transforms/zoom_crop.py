"""RT-DETR's geometry: zoom out, crop by overlap, and stretch."""

import dataclasses
from typing import Annotated

import msgspec
import numpy as np

from jaxinput.example import Example
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.picture import Size
from jaxinput.ops.warp import Warp
from jaxinput.settings import Colour, Probability, check_range, height_width
from jaxinput.transforms.access import boxes_of
from jaxinput.transforms.resizes import Interpolation, Resize

Zoom = Annotated[float, msgspec.Meta(ge=1, le=100)]
_TRIES, _MIN_SHARE, _MAX_ASPECT = 40, 0.3, 2.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomZoomCrop(Resize):
    """torchvision's `RandomZoomOut`, `RandomIoUCrop` and `Resize` in one resampling, without the large canvas between.

    The image is put at a random place on a larger canvas. Then each round picks one of `min_ious` or no crop, and
    tries 40 windows whose sides are 0.3 to 1 of the canvas's and at most 2 to 1. A window passes if some box has its
    centre inside and at least that IoU with it. Instances whose centres lie outside are dropped.

    Attributes:
        zoom_probability, crop_probability: The shares of examples that are zoomed out, and that enter the rounds.
        zoom_range: The range of the canvas's sides, as multiples of the image's.
        fill: Of the canvas, as in `Pad`.
    """

    interpolation: Interpolation = "antialias"
    zoom_probability: Probability = 0.5
    zoom_range: tuple[Zoom, Zoom] = (1.0, 4.0)
    crop_probability: Probability = 0.8
    min_ious: tuple[Probability, ...] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
    fill: Colour | None = 0.0

    def validate(self) -> None:
        super().validate()
        check_range(self, "zoom_range")

    @property
    def output_size(self) -> Size:
        return height_width(self.image_size)

    def warp(self, size: Size, example: Example, rng: np.random.Generator) -> Warp:
        draws, (least, most), sides = rng.random(5), self.zoom_range, np.array(size)
        zoom = least + draws[1] * (most - least) if draws[0] < self.zoom_probability else 1
        window = (sides * zoom).astype(int)
        corner = -((window - sides) * draws[2:4]).astype(int)  # Of the window, in the image's pixels.
        if draws[4] < self.crop_probability and "boxes" in example:
            corner, window = self._cropped(corner, window, boxes_of(example).clip(0, size * 2), rng)
        low, high, output = corner.clip(0), np.minimum(corner + window, sides), np.array(self.output_size)
        start = np.minimum(np.rint((low - corner) * output / window).astype(int), output - 1)
        stop = np.maximum(np.rint((high - corner) * output / window).astype(int), start + 1)
        shown = tuple((high - low).tolist())
        warp = Warp(size, (parts.CentreKeepingCrop(size, tuple(low.tolist()), shown, shown),))
        return warp.resize(tuple(stop - start), self.interpolation).pad(self.output_size, *start, fill=self.fill)

    def _cropped(
        self, corner: np.ndarray, canvas: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The corner and the size of a window of the canvas."""
        lows, highs = boxes[:, :2], boxes[:, 2:]
        centres, areas = (lows + highs) / 2, (highs - lows).prod(axis=1)
        while len(boxes) and (pick := int(rng.random() * (len(self.min_ious) + 1))) < len(self.min_ious):
            shares, places = rng.random((2, _TRIES, 1, 2))
            sizes = (canvas * (_MIN_SHARE + (1 - _MIN_SHARE) * shares)).astype(int).clip(1)
            starts = corner + ((canvas - sizes) * places).astype(int)
            inside = ((starts < centres) & (centres < starts + sizes)).all(axis=2) & (areas > 0)
            shared = (np.minimum(highs, starts + sizes) - np.maximum(lows, starts)).clip(0).prod(axis=2)
            enough = shared >= self.min_ious[pick] * (areas + sizes.prod(axis=2) - shared)
            passes = (inside & enough).any(axis=1) & (sizes.max(axis=(1, 2)) <= _MAX_ASPECT * sizes.min(axis=(1, 2)))
            if passes.any():
                return starts[passes.argmax(), 0], sizes[passes.argmax(), 0]
        return corner, canvas
