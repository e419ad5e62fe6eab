"""Mask R-CNN's four ways to bring an image to its canvas.

Each adds `image_scales`, which leads from canvas pixels back to the original's, and `image_info`: the picture's
height and width on the canvas, that factor, and the original height and width. The arithmetic is float32 and
truncates, as in the references, where a side meant to be 800 can come out as 799.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, geometry_of, noted
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.picture import Size as Shape
from jaxinput.ops.warp import Warp, move_boxes
from jaxinput.settings import Count, Size, height_width
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.resizes import Interpolation, Jitter, Resize, fitting, placed, scaled
from jaxinput.transforms.warping import Deterministic


class Unresized(NamedTuple):
    """What `FitShortLong` leaves for `CropMasks`: the same instances before and after."""

    masks: DeferredMasks
    boxes: np.ndarray
    resized_masks: DeferredMasks
    resized_boxes: np.ndarray


def is_landscape(height: int | np.ndarray, width: int | np.ndarray) -> bool | np.ndarray:
    """The one test of orientation. A square is portrait."""
    return height < width


@dataclasses.dataclass(frozen=True, kw_only=True)
class SquareCrop(Jitter, Resize):
    """Scales the long side to `image_size` times a draw from [jitter_min, jitter_max), and cuts a random square."""

    image_size: Size = 1024
    interpolation: Interpolation = "legacy"

    def validate(self) -> None:
        super().validate()
        height, width = height_width(self.image_size)
        if height != width:
            raise ConfigError(f'resize="square" needs a square image_size, not {height} x {width}. Use resize="fit".')

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        jitter, place = self._draw(rng)
        window = side, _ = height_width(self.image_size)
        new = scaled(size, scale := jitter * side / max(size))
        corner, covered = _window(new, window, place)
        nominal = (side, covered[1]) if new[0] > new[1] else (covered[0], side)
        reported = covered if jitter < 1 else nominal
        return self._cut(size, new, window, corner, limit=(side - 1, side - 1), scale=1 / scale, reported=reported)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitInside(Resize, Deterministic):
    """Scales the whole image to fit `image_size`, rounding its sides down."""

    image_size: Size = 1024
    interpolation: Interpolation = "legacy"

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        new = scaled(size, scale := fitting(size, height_width(self.image_size)))
        return self._cut(size, new, scale=1 / scale, reported=new)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TwoSides(Resize):
    """
    Attributes:
        image_size: The canvas of landscape images, which a later `Pad()` pads to. Portrait ones have it turned, so
            unless it is square the recipe needs `Buckets.by_orientation`.
        short_side_image_size, long_side_max_image_size: The short side, and the most that the long one may be.
    """

    image_size: Size = (832, 1344)
    interpolation: Interpolation = "legacy"
    short_side_image_size: Count = 800
    long_side_max_image_size: Count = 1333

    def validate(self) -> None:
        super().validate()
        short, long = self.short_side_image_size, self.long_side_max_image_size
        height, width = height_width(self.image_size)
        if short > long:
            raise ConfigError(f"short_side_image_size={short} is above long_side_max_image_size={long}. Swap them.")
        if height < short or width < long:
            raise ConfigError(
                f"image_size is the canvas of landscape images, and {height} x {width} cannot hold "
                f"short_side_image_size={short} by long_side_max_image_size={long}. Enlarge it, or lower those two."
            )

    def _canvas(self, size: Shape, example: Example) -> Shape:
        """The bucket's canvas, which stands even if an earlier transform has turned the image."""
        return geometry_of(example).canvas or _turned(height_width(self.image_size), size)

    def _frame(self, size: Shape) -> Shape:
        return _turned((self.short_side_image_size, self.long_side_max_image_size), size)

    def _with_canvas(self, example: Example) -> Example:
        return noted(example, canvas=self._canvas(image_of(example).size, example))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortSideCrop(Jitter, _TwoSides):
    """Scales the short side to its size times a draw from [jitter_min, jitter_max), and cuts what is too long."""

    image_size: Size = 1408

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        (jitter, place), canvas, frame = self._draw(rng), self._canvas(size, example), self._frame(size)
        window = min(frame[0], canvas[0]), min(frame[1], canvas[1])
        new = scaled(size, scale := np.float32(max(int(jitter * self.short_side_image_size), 1)) / min(size))
        corner, covered = _window(new, window, place)
        nominal = (window[0], covered[1]) if is_landscape(*size) else (covered[0], window[1])
        limit, reported = (
            (min(nominal[0], canvas[0] - 1), min(nominal[1], canvas[1] - 1)),
            covered if jitter < 1 else nominal,
        )
        return self._cut(size, new, window, corner, limit=limit, scale=1 / scale, reported=reported)

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        return super().random_map(self._with_canvas(example), rng)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitShortLong(_TwoSides, Deterministic):
    """The short-side resize: scales the whole image as far as the limits on its short and its long side allow.

    After it, `CropMasks` samples the masks at their original resolution.
    """

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        canvas = self._canvas(size, example)
        new = scaled(size, scale := min(fitting(size, self._frame(size)), fitting(size, canvas)))
        return self._cut(size, new, limit=(canvas[0] - 1, canvas[1] - 1), scale=1 / scale, reported=new)

    def map(self, example: Example) -> Example:
        result = super().map(self._with_canvas(example))
        if "masks" not in example or "boxes" not in example:
            return result
        warp, boxes = geometry_of(result).warps[-1], boxes_of(example)
        masks, rows = DeferredMasks.of(example["masks"], warp.size), move_boxes(warp, boxes)[1]
        before = (masks, boxes) if rows is None else (masks[rows], boxes[rows])
        return noted(result, unresized=Unresized(*before, result["masks"], result["boxes"]))


def _turned(landscape: Shape, size: Shape) -> Shape:
    return landscape if is_landscape(*size) else (landscape[1], landscape[0])


def _window(size: Shape, window: Shape, place: tuple[float, float]) -> tuple[Shape, Shape]:
    """The window's corner, and how much of the window the picture covers."""
    top, left = placed(size, window, place)
    return (top, left), (min(size[0] - top, window[0]), min(size[1] - left, window[1]))
