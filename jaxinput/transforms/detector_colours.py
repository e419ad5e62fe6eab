"""The random changes of colour that YOLO and RT-DETR train with."""

import dataclasses
import itertools

import numpy as np

from jaxinput.example import Example
from jaxinput.ops.clipped_jitter import clipped_jitter
from jaxinput.ops.collage import CollageImage
from jaxinput.ops.compositing import retoned, untoned
from jaxinput.ops.hsv import Change, change_hsv
from jaxinput.settings import Probability
from jaxinput.transforms.base import RandomMap
from jaxinput.transforms.colour_jitter import HueShift, _unnormalised

_CHANNEL_ORDERS = list(itertools.permutations(range(3)))
#: Of brightness, contrast, saturation and hue: contrast comes second or last.
_CHANGE_ORDERS = np.array([(0, 1, 2, 3), (0, 2, 3, 1)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomHSV(RandomMap):
    """Shifts the hue, and scales HSV's saturation and value, as Ultralytics does with `hsv_h`, `hsv_s` and `hsv_v`.

    The result is rounded to whole levels. It comes before `Normalize`, and leaves the padding of a `Pad` alone.

    Attributes:
        hue: The largest shift, in turns.
        saturation, value: How far each factor may be from 1.
    """

    name: str = "hsv"
    hue: HueShift = 0.015
    saturation: Probability = 0.7
    value: Probability = 0.4

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        image, (a, b, c) = _unnormalised(example, self.name), (2 * rng.random(3) - 1).tolist()
        change = Change(a * self.hue, 1 + b * self.saturation, 1 + c * self.value)
        if isinstance(image, CollageImage) and (changed := image.with_hsv(change)) is not None:
            return {**example, "image": changed}
        (plain,), tone = untoned([image])
        pixels = change_hsv(np.asarray(plain.astype(np.uint8)), *change)
        return {**example, "image": retoned(pixels, tone, [plain], image)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhotometricDistort(RandomMap):
    """torchvision's `RandomPhotometricDistort`: four changes of colour and a shuffle of the channels, each by chance.

    It comes before `Normalize`, and leaves padding alone.

    Attributes:
        brightness, contrast, saturation: How far each factor may be from 1.
        hue: The largest shift, in turns.
        probability: Of each of the five.
    """

    name: str = "distort"
    brightness: Probability = 0.125
    contrast: Probability = 0.5
    saturation: Probability = 0.5
    hue: HueShift = 0.05
    probability: Probability = 0.5

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        image, draws = _unnormalised(example, self.name), rng.random(11)
        taken, spreads = draws[:5] < self.probability, (self.brightness, self.contrast, self.saturation, self.hue)
        amounts = (1, 1, 1, 0) + taken[:4] * (2 * draws[5:9] - 1) * spreads
        (plain,), tone = untoned([image])
        pixels = clipped_jitter(np.asarray(plain.astype(np.float32)), amounts, _CHANGE_ORDERS[int(2 * draws[9])])
        if taken[4]:
            pixels = pixels.take(_CHANNEL_ORDERS[int(6 * draws[10])], axis=2)
        return {**example, "image": retoned(pixels, tone, [plain], image)}
