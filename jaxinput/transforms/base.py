"""The kinds of built-in transform."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import grain
import numpy as np

from jaxinput.example import Example
from jaxinput.ops.deferred import Deferred
from jaxinput.settings import Natural, Settings
from jaxinput.source import Source

Batch = dict[str, Any]
#: For each axis of a field, the mesh axes that it is split over, as in a `PartitionSpec`.
Axes = tuple[Any, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transform(Settings):
    """A step that understands deferred arrays.

    Attributes:
        name: Identifies the step in its recipe, and keys its random draws.
        until_step: The first training step at which a `Loader` leaves this transform out.
    """

    name: str
    until_step: Natural | None = None

    #: Whether a recipe's `Decode` must keep the masks for this step.
    needs_masks: ClassVar[bool] = False

    def check(self, source: Source, earlier: Sequence["Transform"]) -> None:
        """Raises `ConfigError` if this step cannot work on `source` after the `earlier` steps."""

    def outputs(self) -> tuple[str, ...]:
        """The fields that this step adds to the batch of any recipe."""
        return ()

    def padding(self, key: str) -> Any:
        """What the batch field `key` holds in padding rows, if this transform makes it and that is not 0."""
        return None


class Map(Transform, grain.transforms.Map):
    """Implements `map(example)`."""


class RandomMap(Transform, grain.transforms.RandomMap):
    """Implements `random_map(example, rng)`, drawing by `rng.random` alone: NumPy may change its other streams."""


class Combine(Transform, abc.ABC):
    """A step that needs further records. It runs in a `Loader` only, since the plan chooses them."""

    @property
    @abc.abstractmethod
    def num_extra(self) -> int:
        """The most records that one example asks for."""

    @abc.abstractmethod
    def combine(self, example: Example, rng: np.random.Generator, extra: Callable[[int], Example]) -> Example:
        """`extra(k)`, for k below `num_extra`, is another record after the transforms that precede this one."""


class BatchStep(Map):
    """A step on the whole global batch. A `Loader` runs it on the devices, after every step on examples."""

    def map(self, example: Example) -> Example:
        return example

    @abc.abstractmethod
    def touches(self, key: str) -> bool:
        """Whether `finish` changes the field. It is given only the fields that some step touches, and `valid`."""

    @abc.abstractmethod
    def finish(self, batch: Batch) -> Batch:
        """Pure, and the same for NumPy and JAX arrays."""

    def axes(self, key: str, axes: Axes) -> Axes:
        """Where `finish` moves the axes of a touched field."""
        return axes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Render(Map):
    """Turns deferred arrays into NumPy arrays. A `Loader` does not need it; a plain Grain chain ends with it."""

    name: str = "render"

    def map(self, example: Example) -> Example:
        return {key: value for key, value in rendered(example).items() if not key.startswith("_")}


def rendered(example: Mapping[str, Any]) -> Example:
    return {key: np.asarray(value) if isinstance(value, Deferred) else value for key, value in example.items()}
