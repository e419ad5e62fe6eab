"""Random changes of colour."""

import dataclasses
from typing import Annotated

import msgspec
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops.image import PLAIN, JitteredImage
from jaxinput.settings import Probability
from jaxinput.transforms.base import RandomMap
from jaxinput.transforms.geometry import image_of

HueShift = Annotated[float, msgspec.Meta(ge=0, le=0.5)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColorJitter(RandomMap):
    """Changes brightness, contrast, saturation and hue, in that order, by one uniform draw each.

    It takes pixels in 0..255, so it comes before `Normalize`. Nothing is clipped: the result is float32 and may
    leave that range. It is fastest, and fits compact batches, after the image has its final size.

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

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        image = image_of(example)
        if image.tone is not PLAIN:
            raise ConfigError(
                f"The step {self.name!r} needs pixels in 0..255, but the image is normalised. Put the step earlier, "
                'as with insert(step, before="normalize", modes="train").'
            )
        a, b, c, d = (2 * draw - 1 for draw in rng.random(4).tolist())
        amounts = np.array((a * self.brightness, 1 + b * self.contrast, 1 + c * self.saturation, d * self.hue), "f4")
        jittered = JitteredImage(image, amounts)
        # A compact batch has the same parts at every step, so a jitter that ends must stay on the host.
        return {**example, "image": jittered if self.until_step is None else np.asarray(jittered)}
