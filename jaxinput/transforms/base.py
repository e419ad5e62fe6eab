"""The kinds of built-in transform."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import grain
import msgspec
import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops.deferred import Deferred
from jaxinput.settings import Natural, Settings
from jaxinput.source import Source

Batch = dict[str, Any]
#: For each axis of a field, the mesh axes that it is split over, as in a `PartitionSpec`.
Axes = tuple[Any, ...]
#: The example's fields that are plural in a batch.
BATCH_NAMES = {"image": "images", "label": "labels", "video": "videos", "spectrogram": "spectrograms"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transform(Settings):
    """A transform with settings. Images, masks and maps reach it deferred: they have a `shape`, and `np.asarray`
    gives their pixels.

    Attributes:
        name: Identifies the transform in its recipe, and keys its random draws. A subclass need not give one.
        until_step: The first training step at which a `Loader` leaves this transform out.
    """

    name: str
    until_step: Natural | None = None

    #: Whether a recipe's `Decode` must keep the masks for this step.
    needs_masks: ClassVar[bool] = False
    #: Whether a built-in transform wraps the user's code, and so is held to the same checks.
    runs_users_code: ClassVar[bool] = False
    #: The annotations that it needs of those that a source gives only on request, such as "label_map" or "text".
    reads: ClassVar[tuple[str, ...]] = ()
    #: Whether it works out something that later geometry would leave behind, so that a loader refuses that.
    makes_targets: ClassVar[bool] = False
    #: Whether those targets still hold after a `Pad`.
    allows_padding: ClassVar[bool] = False
    #: Whether it leaves the batch's boxes in fractions of the canvas, and not in pixels.
    fractional_boxes: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "name", self.name or type(self).__name__)

    @property
    def is_random(self) -> bool:
        """Whether it augments, so that inserting it into evaluation by default gets a warning."""
        return False

    def check(self, source: Source, earlier: Sequence["Transform"]) -> None:
        """Raises `ConfigError` if this step cannot work on `source` after the `earlier` steps."""

    def outputs(self) -> tuple[str, ...]:
        """The fields that this step adds to the batch of any recipe."""
        return ()

    def padding(self, key: str) -> Any:
        """What the batch field `key` holds in padding rows, if this transform makes it and that is not 0."""
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Map(Transform, grain.transforms.Map):
    """A transform that implements `map(example)`. It returns a new dict, and changes no array in place."""

    name: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomMap(Transform, grain.transforms.RandomMap):
    """A transform that implements `random_map(example, rng)`. NumPy may change any stream but `rng.random`'s."""

    name: str = ""

    @property
    def is_random(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Combine(Transform, abc.ABC):
    """A step that needs further records. It runs in a `Loader` only, since the plan chooses them.

    Attributes:
        partner_group: Take them from the row's group of this many neighbouring rows, which then reads and decodes
            each of its records once. By default they come from the whole dataset.
    """

    partner_group: Annotated[int, msgspec.Meta(ge=2, le=256)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partner_group is not None and self.partner_group <= self.num_extra:
            raise ConfigError(
                f"{type(self).__name__} joins {self.num_extra + 1} records, and partner_group={self.partner_group} "
                f"holds fewer. Give at least {self.num_extra + 1}."
            )

    @property
    @abc.abstractmethod
    def num_extra(self) -> int:
        """The most records that one example asks for."""

    @abc.abstractmethod
    def combine(self, example: Example, rng: np.random.Generator, extra: Callable[[int], Example]) -> Example:
        """`extra(k)`, for k below `num_extra`, is another record after the transforms that precede this one."""


class BatchStep(Map):
    """A transform of the whole global batch. A `Loader` runs it on the devices, after all those on examples."""

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        if self.until_step is not None:
            counters.logger.warning(
                "until_step has no effect on %r, which is compiled once for all batches. To end it, make a second "
                "loader without it.",
                self.name,
            )

    def map(self, example: Example) -> Example:
        if any(self.touches(BATCH_NAMES.get(key, key)) for key in example):
            counters.count(
                f"{self.name}_skipped",
                f"{type(self).__name__} works on whole batches in a Loader, and does nothing in a Grain chain. Call "
                "its finish(batch) there, on a batch with a Loader's keys.",
            )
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
