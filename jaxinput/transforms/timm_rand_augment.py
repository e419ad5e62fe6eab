"""RandAugment for classifiers."""

import dataclasses
from typing import Annotated

import msgspec
import numpy as np

from jaxinput.example import Example
from jaxinput.ops.augment import timm
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.projection import inverse
from jaxinput.ops.warp import Warp
from jaxinput.settings import Colour, Probability
from jaxinput.transforms.base import RandomMap
from jaxinput.transforms.policies import Repeats, pixels_of, repainted
from jaxinput.transforms.warping import warped

Magnitude = Annotated[float, msgspec.Meta(ge=0, le=10)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimmRandAugment(RandomMap):
    """RandAugment as timm defines it. The defaults are its "rand-m9-mstd0.5-inc1" with bicubic sampling, as in DeiT.

    It comes before `Normalize`. Every field follows its turns, shears and shifts.

    Attributes:
        num_layers: How many of the fifteen operations are picked, uniformly and with repeats.
        probability: The chance that a picked one is applied.
        magnitude, magnitude_stddev: Each operation's level is drawn from this normal distribution, and cut to 0..10.
        fill: The colour of what a move uncovers: a grey level or RGB in 0..255.
    """

    name: str = "rand_augment"
    num_layers: Repeats = 2
    probability: Probability = 0.5
    magnitude: Magnitude = 9.0
    magnitude_stddev: Magnitude = 0.5
    fill: Colour = (124.0, 116.0, 104.0)

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        draws = Draws(rng)
        for _ in range(self.num_layers):
            if draws.chance(self.probability):
                level = min(max(self.magnitude + self.magnitude_stddev * draws.normal(), 0), 10)
                name = timm.NAMES[draws.integer(0, len(timm.NAMES) - 1)]
                example = self._applied(example, name, draws.sign() * level / 10)
        return example

    def _applied(self, example: Example, name: str, strength: float) -> Example:
        pixels = pixels_of(example, self.name)
        if name in timm.COLOURS:
            return {**example, "image": repainted(example, timm.COLOURS[name](pixels, strength))}
        size, fill = pixels.shape[:2], self.fill if isinstance(self.fill, tuple) else (self.fill,) * 3
        sources = np.array([*timm.MOVES[name](strength, *size), (0, 0, 1)], np.float64)
        image = repainted(example, timm.move_image(pixels, sources, fill))
        return warped(example, Warp(size).projective(inverse(sources), interpolation="bicubic"), moved=image)
