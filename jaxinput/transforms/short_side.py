"""The resize of segmentation models: by the short side, with a continuous jitter."""

import dataclasses
from typing import Any

import numpy as np

from jaxinput.errors import MAX_PIXELS, ConfigError
from jaxinput.example import Example
from jaxinput.ops.picture import Size as Shape
from jaxinput.ops.warp import Warp
from jaxinput.settings import Count
from jaxinput.transforms.resizes import Interpolation, Jitter
from jaxinput.transforms.warping import Geometric


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaleShortSide(Jitter, Geometric):
    """Scales the short side to `short_side` times a draw from [jitter_min, jitter_max), rounding as torchvision does.

    Attributes:
        max_side: The most that the long side may be, before that draw. The short side gives way.
    """

    name: str = "resize"
    short_side: Count = 512
    max_side: Count = 2048
    interpolation: Interpolation = "antialias"

    def validate(self) -> None:
        super().validate()
        if self.short_side > self.max_side:
            raise ConfigError(f"short_side={self.short_side} is above max_side={self.max_side}. Raise max_side.")
        if self.short_side * self.max_side * self.jitter_max**2 > MAX_PIXELS:
            raise ConfigError(f"These sides and this jitter give images past the limit of {MAX_PIXELS:,} pixels.")

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        return Warp(size).resize(self.sizes(np.array(size), float(self._draw(rng)[0])).tolist(), self.interpolation)

    def sizes(self, sizes: np.ndarray, jitter: float = 1.0) -> Any:
        """What integer [..., 2] sizes become."""
        short, most = max(int(self.short_side * jitter), 1), max(int(self.max_side * jitter), 1)
        new = sizes * short // sizes.min(axis=-1, keepdims=True)
        long = new.max(axis=-1, keepdims=True)
        return np.where(long > most, np.maximum(new * most // long, 1), new)
