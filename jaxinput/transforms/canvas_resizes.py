"""Mask R-CNN's four ways to bring an image to its canvas.

Each adds `image_scales`, which leads from canvas pixels back to the original's, and `image_info`: the picture's
height and width on the canvas, that factor, and the original height and width. The arithmetic is float32 and
truncates, as in the references, where a side meant to be 800 can come out as 799.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops.masks import DeferredMasks
from jaxinput.settings import Count, Positive, Settings, Size, height_width
from jaxinput.transforms.base import Map, RandomMap
from jaxinput.transforms.geometry import Interpolation, boxes_of, image_of, resized
from jaxinput.transforms.instances import with_instance_field

Shape = tuple[int, int]
_f32 = np.float32


class Unresized(NamedTuple):
    """What `FitShortLong` leaves for `CropMasks` under the key `_unresized`: the same instances before and after."""

    masks: DeferredMasks
    boxes: np.ndarray
    resized_masks: DeferredMasks
    resized_boxes: np.ndarray


def is_landscape(height: int | np.ndarray, width: int | np.ndarray) -> bool | np.ndarray:
    """The one test of orientation. A square is portrait."""
    return height < width


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Jitter(Settings):
    jitter_min: Positive = 1.0
    jitter_max: Positive = 1.0

    def validate(self) -> None:
        super().validate()
        if self.jitter_min > self.jitter_max:
            raise ConfigError(f"jitter_min={self.jitter_min} is above jitter_max={self.jitter_max}. Swap them.")
        if self.jitter_max > 1000:
            raise ConfigError(f"jitter_max={self.jitter_max} is too large: it is a factor, such as 2.0.")

    def _draw(self, rng: np.random.Generator) -> tuple[np.float32, tuple[float, float]]:
        """The scale's factor, and where the window lies between the two ends of each axis."""
        if self.jitter_min == self.jitter_max == 1:
            return _f32(1), (0.0, 0.0)
        draw, down, across = rng.random(3).tolist()
        return _f32(self.jitter_min + draw * (self.jitter_max - self.jitter_min)), (down, across)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TwoSides(Settings):
    image_size: Size = (832, 1344)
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

    def _canvas(self, example: Example) -> Shape:
        """The bucket's canvas, which stands even if an earlier step has turned the image."""
        return example.get("_canvas") or _turned(height_width(self.image_size), image_of(example).size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SquareCrop(_Jitter, RandomMap):
    """Scales the long side to `image_size` times a draw from [jitter_min, jitter_max), and cuts a random square."""

    name: str = "resize"
    image_size: Size = 1024
    interpolation: Interpolation = "legacy"

    def validate(self) -> None:
        super().validate()
        height, width = height_width(self.image_size)
        if height != width:
            raise ConfigError(f'resize="square" needs a square image_size, not {height} x {width}. Use resize="fit".')

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        (jitter, place), source = self._draw(rng), image_of(example).size
        window = side, _ = height_width(self.image_size)
        scale = jitter * side / max(source)
        size = _scaled(source, scale)
        offset, covered = _cut(size, window, place)
        nominal = (side, covered[1]) if size[0] > size[1] else (covered[0], side)
        example = resized(example, size, self.interpolation, offset, window, limit=(side - 1, side - 1))
        return _described(example, covered if jitter < 1 else nominal, scale, source)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitInside(Map):
    """Scales the whole image to fit `image_size`."""

    name: str = "resize"
    image_size: Size = 1024
    interpolation: Interpolation = "legacy"

    def validate(self) -> None:
        height_width(self.image_size)

    def map(self, example: Example) -> Example:
        source = image_of(example).size
        scale = _fitting(source, height_width(self.image_size))
        size = _scaled(source, scale)
        return _described(resized(example, size, self.interpolation, (0, 0), size, limit=size), size, scale, source)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortSideCrop(_Jitter, _TwoSides, RandomMap):
    """Scales the short side to its size times a draw from [jitter_min, jitter_max), and cuts what is too long.

    `image_size` is the canvas of landscape images; portrait ones have it turned. It is left in `_canvas` for `Pad`.
    """

    name: str = "resize"
    image_size: Size = 1408
    interpolation: Interpolation = "legacy"

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        (jitter, place), source, canvas = self._draw(rng), image_of(example).size, self._canvas(example)
        frame = _turned((self.short_side_image_size, self.long_side_max_image_size), source)
        window = min(frame[0], canvas[0]), min(frame[1], canvas[1])
        scale = _f32(max(int(jitter * self.short_side_image_size), 1)) / min(source)
        size = _scaled(source, scale)
        offset, covered = _cut(size, window, place)
        nominal = (window[0], covered[1]) if is_landscape(*source) else (covered[0], window[1])
        limit = min(nominal[0], canvas[0] - 1), min(nominal[1], canvas[1] - 1)
        example = resized({**example, "_canvas": canvas}, size, self.interpolation, offset, window, limit=limit)
        return _described(example, covered if jitter < 1 else nominal, scale, source)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitShortLong(_TwoSides, Map):
    """Scales the whole image as far as the limits on its short and its long side allow.

    `image_size` is the canvas of landscape images; portrait ones have it turned. It is left in `_canvas` for `Pad`.
    After this step, `CropMasks` samples the masks at their original resolution.
    """

    name: str = "resize"
    interpolation: Interpolation = "legacy"

    def map(self, example: Example) -> Example:
        source, canvas = image_of(example).size, self._canvas(example)
        frame = _turned((self.short_side_image_size, self.long_side_max_image_size), source)
        scale = min(_fitting(source, frame), _fitting(source, canvas))
        size, limit = _scaled(source, scale), (canvas[0] - 1, canvas[1] - 1)
        result = {**example, "_canvas": canvas}
        masked = "masks" in example and "boxes" in example
        if masked:
            result = with_instance_field(result, "_rows", np.arange(len(example["boxes"])))
        result = resized(result, size, self.interpolation, (0, 0), size, limit=limit)
        if masked:
            rows, masks = result.pop("_rows"), DeferredMasks.of(example["masks"], source)
            result["_unresized"] = Unresized(masks[rows], boxes_of(example)[rows], result["masks"], result["boxes"])
        return _described(result, size, scale, source)


def _turned(landscape: Shape, source: Shape) -> Shape:
    return landscape if is_landscape(*source) else (landscape[1], landscape[0])


def _fitting(source: Shape, frame: Shape) -> np.float32:
    return min(_f32(frame[0]) / source[0], _f32(frame[1]) / source[1])


def _scaled(source: Shape, scale: np.float32) -> Shape:
    return max(int(scale * source[0]), 1), max(int(scale * source[1]), 1)


def _cut(size: Shape, window: Shape, place: tuple[float, float]) -> tuple[Shape, Shape]:
    """The window's offset, and how much of the window the picture covers."""
    top, left = (int(_f32(place[axis]) * max(size[axis] - window[axis], 0)) for axis in (0, 1))
    return (top, left), (min(size[0] - top, window[0]), min(size[1] - left, window[1]))


def _described(example: Example, reported: Shape, scale: np.float32, source: Shape) -> Example:
    return {**example, "image_scales": 1 / scale, "image_info": np.array((*reported, 1 / scale, *source), _f32)}
