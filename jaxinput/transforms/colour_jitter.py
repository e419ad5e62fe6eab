"""Random changes of colour."""

import dataclasses
from typing import Annotated

import msgspec
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops.clipped_jitter import clipped_jitter
from jaxinput.ops.compositing import retoned, untoned
from jaxinput.ops.image import DeferredImage, JitteredImage
from jaxinput.settings import Probability
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import RandomMap

HueShift = Annotated[float, msgspec.Meta(ge=0, le=0.5)]
Spread = Annotated[float, msgspec.Meta(ge=0, le=100)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColorJitter(RandomMap):
    """Changes brightness, contrast, saturation and hue, in that order, by one uniform draw each.

    It takes pixels in 0..255, so it comes before `Normalize`. Nothing is clipped: the result is float32 and may
    leave that range. It is fastest, and fits compact batches, after the image has its final size. This is SSD's
    jitter; for torchvision's numbers, use `TorchvisionColorJitter`.

    Attributes:
        brightness: The largest shift, as a share of 255.
        contrast: How far the factor about each channel's mean may be from 1.
        saturation: How far the factor of HSV saturation may be from 1.
        hue: The largest shift, in turns.
    """

    name: str = "color_jitter"
    brightness: Probability = 0.125
    contrast: Probability = 0.5
    saturation: Probability = 0.5
    hue: HueShift = 0.05
    #: A loader sets it where a later transform may rule out the compact form, which all examples must share.
    _on_host: bool = dataclasses.field(default=False, repr=False)

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        image = _unnormalised(example, self.name)
        a, b, c, d = (2 * draw - 1 for draw in rng.random(4).tolist())
        amounts = np.array((a * self.brightness, 1 + b * self.contrast, 1 + c * self.saturation, d * self.hue), "f4")
        return {**example, "image": JitteredImage(image, amounts, on_host=self._on_host or self.until_step is not None)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TorchvisionColorJitter(RandomMap):
    """Changes brightness, contrast, saturation and hue as torchvision's `ColorJitter` does with the same numbers.

    The four come in a random order, each keeps the pixels within 0..255, and the result is rounded to whole
    levels. It comes before `Normalize`, and leaves padding alone.

    Attributes:
        brightness, contrast, saturation: Each factor is drawn from [max(0, 1 - value), 1 + value].
        hue: The largest shift, in turns.
        probability: The share of images that are changed.
    """

    name: str = "color_jitter"
    brightness: Spread = 0.0
    contrast: Spread = 0.0
    saturation: Spread = 0.0
    hue: HueShift = 0.0
    probability: Probability = 1.0

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        image, draws = _unnormalised(example, self.name), rng.random(8)
        if rng.random() >= self.probability:
            return example
        spreads = np.array([self.brightness, self.contrast, self.saturation])
        lows, highs = np.append(np.maximum(1 - spreads, 0), -self.hue), np.append(1 + spreads, self.hue)
        amounts = lows + draws[:4] * (highs - lows)
        (plain,), tone = untoned([image])
        pixels = clipped_jitter(np.asarray(plain.astype(np.float32)), amounts, np.argsort(draws[4:]))
        return {**example, "image": retoned(pixels, tone, [plain], image)}


def _unnormalised(example: Example, step: str) -> DeferredImage:
    image = image_of(example)
    if image.normalized:
        raise ConfigError(
            f"The step {step!r} needs pixels in 0..255, but the image is normalised. Put the step earlier, "
            'as with insert(step, before="normalize", modes="train").'
        )
    return image
