"""Soft labels for classification, and the steps that blend two images and their labels."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated

import msgspec
import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, geometry_of, noted
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.compositing import retoned, untoned
from jaxinput.ops.image import DeferredImage
from jaxinput.settings import Probability
from jaxinput.source import Source
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import Combine, Map, Transform
from jaxinput.transforms.classification import RequireLabel
from jaxinput.transforms.pads import PadWithSizes
from jaxinput.transforms.warping import is_kept, located_fields

Alpha = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
_KEY = "soft_labels"
_REQUIRE_LABEL = RequireLabel()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftLabels(Map):
    """Adds `soft_labels`, float32 [num_classes]: `label` as a distribution. A vector of that length passes.

    `MixUp` and `CutMix` blend it. Being a step of its own, it keeps the batch's form when those are turned off.

    Attributes:
        smoothing: The share of the weight that is spread evenly over all classes.
    """

    name: str = "soft_labels"
    num_classes: Annotated[int, msgspec.Meta(ge=1, le=10**7)]
    smoothing: Probability = 0.0

    def validate(self) -> None:
        if self.until_step is not None:
            raise ConfigError("SoftLabels cannot stop at a step, since the batch needs it. Stop MixUp or CutMix.")

    def outputs(self) -> tuple[str, ...]:
        return (_KEY,)

    def map(self, example: Example) -> Example:
        label = np.asarray(_REQUIRE_LABEL.map(example)["label"])
        if label.shape == (self.num_classes,):
            weights: np.ndarray = label.astype(np.float32)
        elif label.ndim == 0 and label < self.num_classes:
            weights = np.zeros(self.num_classes, np.float32)
            weights[label] = 1
        else:
            raise DataError(
                f"The label {label!s:.40} does not fit num_classes={self.num_classes}. Labels count from 0."
            )
        if self.smoothing:
            weights = weights * (1 - self.smoothing) + self.smoothing / self.num_classes
        return {**example, _KEY: weights}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blend(Combine):
    """`label` stays this example's own, and `soft_labels` gives each image its share."""

    probability: Probability = 1.0
    alpha: Alpha

    @property
    def num_extra(self) -> int:
        return 1

    @abc.abstractmethod
    def _blend(self, pixels: np.ndarray, other: DeferredImage, share: float, draws: Draws) -> float:
        """Puts about `share` of `other` into `pixels`, and returns the exact share."""

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        check_blendable(self, source, earlier)

    def combine(self, example: Example, rng: np.random.Generator, extra: Callable[[int], Example]) -> Example:
        draws = Draws(rng)
        refuse_located_fields(self, example)
        if not draws.chance(self.probability):
            return example
        other, original = extra(0), image_of(example)
        (first, second), tone = untoned([original, image_of(other)])
        if first.size != second.size:
            raise ConfigError(
                f"{type(self).__name__} was given images of {first.size} and {second.size}. Put it after the step "
                "that brings them to one size."
            )
        pixels = np.asarray(first)
        share = np.float32(self._blend(pixels, second, draws.dirichlet(self.alpha, 2)[0], draws))
        labels = (1 - share) * example[_KEY] + share * other[_KEY]
        image = retoned(pixels, tone, [first, second], original)
        return {**noted(example, combined_by=self.name), "image": image, _KEY: labels}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixUp(Blend):
    """Takes a weighted mean of this image and another, and of their `soft_labels`.

    Attributes:
        probability: The share of examples that are blended.
        alpha: The weight is drawn from Beta(alpha, alpha).
    """

    name: str = "mix_up"
    alpha: Alpha = 0.2

    def _blend(self, pixels: np.ndarray, other: DeferredImage, share: float, draws: Draws) -> float:
        mean = np.asarray(other.astype(np.float32))
        mean -= pixels
        mean *= np.float32(share)
        mean += pixels
        pixels[...] = np.rint(mean, out=mean) if pixels.dtype == np.uint8 else mean
        return share


@dataclasses.dataclass(frozen=True, kw_only=True)
class CutMix(Blend):
    """Replaces a random rectangle by that of another image, and weighs their `soft_labels` by the areas.

    Attributes:
        probability: The share of examples that are blended.
        alpha: The rectangle's share of the image is drawn from Beta(alpha, alpha), before the edges cut it.
    """

    name: str = "cut_mix"
    alpha: Alpha = 1.0

    def _blend(self, pixels: np.ndarray, other: DeferredImage, share: float, draws: Draws) -> float:
        spans = []
        for side in other.size:
            center, half = draws.uniform(0, side), side * math.sqrt(share) / 2
            spans.append(range(max(round(center - half), 0), min(round(center + half), side)))
        rows, columns = spans
        if rows and columns:
            other.cropped(rows.start, columns.start, len(rows), len(columns)).draw(pixels, rows.start, columns.start)
        return len(rows) * len(columns) / math.prod(other.size)


def check_blendable(blend: Transform, source: Source, earlier: Sequence[Transform]) -> None:
    kind = type(blend).__name__
    if source.known_to_lack("label"):
        raise ConfigError(f"{kind} needs a label per image, and this dataset has none. For boxes, use Mosaic.")
    if source.known_to_lack("image"):
        raise ConfigError(f"{kind} blends still images, and this dataset has none. Leave the step out.")
    if any(isinstance(step, PadWithSizes) for step in earlier):
        raise ConfigError(f"{kind} blends images of one size, and these keep their own. Set an image_size.")
    if not any(isinstance(step, SoftLabels) for step in earlier):
        count = max(source.class_names) + 1 if source.class_names else "..."
        raise ConfigError(
            f"{kind} blends soft labels, which no earlier step makes. Add one: "
            f'recipe.insert(transforms.SoftLabels(num_classes={count}), before="{blend.name}").'
        )


def refuse_located_fields(blend: Transform, example: Example) -> None:
    for key in ("boxes", "masks", *located_fields(example, image_of(example).size)):
        if key in ("boxes", "masks") and key not in geometry_of(example).kept:
            continue  # They have no fixed shape until PadInstances, which a loader refuses after a blend.
        if key in example and is_kept(example, key):
            raise ConfigError(
                f"{type(blend).__name__} blends images and their labels, and cannot blend {key!r}. Leave that "
                "field out, or use Mosaic or CopyPaste."
            )
