"""DETR's geometry: a short side drawn from a list, and a window of random size."""

import dataclasses

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, geometry_of
from jaxinput.ops.picture import Size
from jaxinput.ops.warp import Warp
from jaxinput.settings import Count, Probability, check_range
from jaxinput.transforms.resizes import Interpolation
from jaxinput.transforms.warping import Geometric


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiScale(Geometric):
    """Scales the short side to one of `short_sides`, or less if the long one would pass `max_side`.

    The sides are rounded as by Hugging Face's DETR processor. An image that would not fit the canvas of its size
    bucket is scaled to fit it.
    """

    name: str = "resize"
    short_sides: tuple[Count, ...] = (800,)
    max_side: Count = 1333
    interpolation: Interpolation = "antialias"

    def validate(self) -> None:
        if not self.short_sides or max(self.short_sides) > self.max_side:
            raise ConfigError(f"short_sides={self.short_sides} must list sides of at most max_side={self.max_side}.")

    @property
    def is_random(self) -> bool:
        return len(self.short_sides) > 1

    def warp(self, size: Size, example: Example, rng: np.random.Generator) -> Warp:
        short, long = sorted(size)
        wanted: float = _one_of(self.short_sides, rng.random())
        if long / short * wanted > self.max_side:
            wanted = self.max_side * short / long
        sides = max(round(wanted), 1), long if round(wanted) == short and long <= self.max_side else 0
        sides = sides[0], sides[1] or int(wanted * long / short)
        height, width = sides if size[0] <= size[1] else sides[::-1]
        canvas = geometry_of(example).canvas or (height, width)
        if (scale := min(canvas[0] / height, canvas[1] / width)) < 1:
            height, width = max(round(height * scale), 1), max(round(width * scale), 1)
        return Warp(size).resize((height, width), self.interpolation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomSizeCrop(Geometric):
    """Cuts a window whose height and width are drawn apart. It resamples nothing, so a resize follows it.

    Attributes:
        probability: The share of examples that are cut.
        short_sides: The window is measured as if the image's short side had been scaled to one of these.
        side_range: The range of each of its sides in those pixels, as far as the image reaches.
    """

    name: str = "crop"
    probability: Probability = 0.5
    short_sides: tuple[Count, ...] = (400, 500, 600)
    side_range: tuple[Count, Count] = (384, 600)

    def validate(self) -> None:
        check_range(self, "side_range")
        if not self.short_sides:
            raise ConfigError("short_sides is empty. Give at least one, such as [600].")

    def warp(self, size: Size, example: Example, rng: np.random.Generator) -> Warp:
        chance, pick, *draws = rng.random(6).tolist()
        if chance >= self.probability:
            return Warp(size)
        scale, corner, window = _one_of(self.short_sides, pick) / min(size), [], []
        for side, length, place in zip(size, draws[:2], draws[2:], strict=True):
            least, most = (min(limit / scale, side) for limit in self.side_range)
            window.append(max(round(least + length * (most - least)), 1))
            corner.append(int(place * (side - window[-1] + 1)))
        return Warp(size).crop(*corner, *window)


def _one_of(sides: tuple[int, ...], draw: float) -> int:
    return sides[int(draw * len(sides))]
