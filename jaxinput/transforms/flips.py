"""Mirrors and quarter turns."""

import dataclasses

import numpy as np

from jaxinput.example import Example
from jaxinput.ops.picture import Size
from jaxinput.ops.warp import Warp
from jaxinput.settings import Probability
from jaxinput.transforms.warping import Geometric


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomFlip(Geometric):
    """Mirrors the image left to right.

    Attributes:
        probability: The share of examples that are mirrored.
        vertical: Mirror top to bottom instead.
    """

    name: str = "flip"
    probability: Probability = 0.5
    vertical: bool = False

    def warp(self, size: Size, example: Example, rng: np.random.Generator) -> Warp:
        return Warp(size).flip(vertical=self.vertical) if rng.random() < self.probability else Warp(size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomQuarterTurn(Geometric):
    """Turns the image by one, two or three quarters. Height and width may swap, so it comes before the resize.

    Attributes:
        probability: The share of examples that are turned. The default makes all four directions equally likely.
    """

    name: str = "quarter_turn"
    probability: Probability = 0.75

    def warp(self, size: Size, example: Example, rng: np.random.Generator) -> Warp:
        chance, count = rng.random(2).tolist()
        return Warp(size).quarter_turns(1 + int(3 * count) if chance < self.probability else 0)
