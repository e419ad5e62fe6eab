"""Resizes of the whole image. Each works out its sizes with its reference's rounding, and shares the rest."""

import dataclasses
from typing import Any, Literal

import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops import canvases
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.picture import Size as Shape
from jaxinput.ops.warp import Warp
from jaxinput.settings import Count, Positive, Settings, Size, height_width
from jaxinput.transforms.warping import Deterministic, Geometric

Interpolation = Literal["half_pixel", "bilinear", "legacy", "antialias", "bicubic", "nearest"]
_f32 = np.float32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resize(Geometric):
    """
    Attributes:
        image_size: One side, (height, width), or "WIDTHxHEIGHT".
        interpolation: "half_pixel" or "bilinear" as in TensorFlow 2 and OpenCV, "legacy" as in TensorFlow 1,
            "antialias" and "bicubic" as Pillow's bilinear and bicubic filters, or "nearest".
    """

    name: str = "resize"
    image_size: Size
    interpolation: Interpolation = "half_pixel"

    def validate(self) -> None:
        super().validate()
        height_width(self.image_size)

    def _cut(
        self,
        size: Shape,
        new: Shape,
        window: Shape | None = None,
        corner: Shape = (0, 0),
        *,
        limit: Shape | None = None,
        scale: np.float32 | None = None,
        reported: tuple[Any, Any] | None = None,
    ) -> Warp:
        """A resize to `new`, and as much of `window` as there is. The keywords are as in `parts.Crop` and `Warp`."""
        window = window or new
        shown = min(window[0], new[0] - corner[0]), min(window[1], new[1] - corner[1])
        moves = parts.Resize(size, new, self.interpolation), parts.Crop(new, corner, shown, limit or window)
        return Warp(size, moves, scale, reported)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Jitter(Settings):
    """
    Attributes:
        jitter_min, jitter_max: The range of the random factor of the scale.
    """

    jitter_min: Positive = 1.0
    jitter_max: Positive = 1.0

    def validate(self) -> None:
        super().validate()
        if self.jitter_min > self.jitter_max:
            raise ConfigError(f"jitter_min={self.jitter_min} is above jitter_max={self.jitter_max}. Swap them.")
        if self.jitter_max > self._most_jitter:
            raise ConfigError(f"jitter_max={self.jitter_max} is too large: it is a factor, such as 2.0.")

    @property
    def is_random(self) -> bool:
        return (self.jitter_min, self.jitter_max) != (1, 1)

    @property
    def _most_jitter(self) -> float:
        return 1000

    def _draw(self, rng: np.random.Generator) -> tuple[np.float32, tuple[float, float]]:
        """The scale's factor, and where the window lies between the two ends of each axis."""
        if not self.is_random:
            return _f32(1), (0.0, 0.0)
        draw, down, across = rng.random(3).tolist()
        return _f32(self.jitter_min + draw * (self.jitter_max - self.jitter_min)), (down, across)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaleJitter(Jitter, Resize):
    """Fits the image into a randomly scaled frame, and cuts a random window of at most `image_size` from it.

    The frame is `target_size` times a draw from [jitter_min, jitter_max). With both at 1 and no `target_size`,
    nothing is random. Boxes are limited to the window's last pixel, and those left without area are dropped. Adds
    `image_scales`, which leads from output pixels back to the original's, and `image_info`: the scaled height and
    width, that factor, and the original height and width.

    Attributes:
        target_size: The frame before its scaling, if not `image_size`.
    """

    target_size: Size | None = None

    @property
    def is_random(self) -> bool:
        return super().is_random or self.target_size is not None

    @property
    def _most_jitter(self) -> float:
        return 2**24 / max(height_width(self.target_size or self.image_size) + height_width(self.image_size))

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        # Every step is float32 and truncates, as in the references: 461 x 614 into 512 must give 384 x 511.
        (jitter, place), window = self._draw(rng), height_width(self.image_size)
        target = height_width(self.target_size) if self.target_size else window
        scale = fitting(size, (max(int(jitter * target[0]), 1), max(int(jitter * target[1]), 1)))
        new, limit, reported = scaled(size, scale), (window[0] - 1, window[1] - 1), (scale * size[0], scale * size[1])
        return self._cut(size, new, window, placed(new, window, place), limit=limit, scale=1 / scale, reported=reported)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitLongSide(Resize, Deterministic):
    """Scales the image to fit `image_size`, rounding its sides to the nearest pixel. Adds `image_scales`."""

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        scale = fitting(size, height_width(self.image_size))
        new = max(round(scale * size[0]), 1), max(round(scale * size[1]), 1)
        return self._cut(size, new, scale=_f32(size[0]) / new[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Squeeze(Resize, Deterministic):
    """Resizes the whole image to exactly `image_size`. Boxes keep their fractions of it.

    It adds no `image_scales`, since each axis has a factor of its own. `Loader.to_original` undoes it.
    """

    @property
    def output_size(self) -> Shape:
        return height_width(self.image_size)

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        return Warp(size, (parts.Stretch(size, self.output_size, self.interpolation),))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LimitSize(Deterministic):
    """Shrinks an image whose longest side is above `max_side`, and counts it. Other images pass untouched.

    Attributes:
        interpolation: As in `transforms.ScaleJitter`.
    """

    name: str = "limit_size"
    max_side: Count = 2048
    interpolation: Interpolation = "antialias"

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        if max(size) <= self.max_side:
            return Warp(size)
        height, width = (int(canvases.shrunk(side, max(size), self.max_side)) for side in size)
        counters.count("images_shrunk", f"An image of {size[0]} x {size[1]} was shrunk to max_side={self.max_side}.")
        return Warp(size).resize((height, width), self.interpolation).crop(0, 0, height, width)


def fitting(size: Shape, frame: Shape) -> np.float32:
    """The scale at which `size` just fits into `frame`."""
    return min(_f32(frame[0]) / size[0], _f32(frame[1]) / size[1])


def covering(size: Shape, frame: Shape) -> Shape:
    """`size` scaled until it just covers `frame`, with the overhanging side rounded down."""
    height, width = size
    return max(frame[0], frame[1] * height // width), max(frame[1], frame[0] * width // height)


def scaled(size: Shape, scale: np.float32) -> Shape:
    return max(int(scale * size[0]), 1), max(int(scale * size[1]), 1)


def placed(size: Shape, window: Shape, place: tuple[float, float]) -> Shape:
    """The corner of a window that lies at the fractions `place` of the room that it has."""
    return int(_f32(place[0]) * max(size[0] - window[0], 0)), int(_f32(place[1]) * max(size[1] - window[1], 0))
