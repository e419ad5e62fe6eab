"""Per-anchor targets: scattered into the batch row on the host, or rebuilt on the devices from the matches."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.ops.anchors import Anchors
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.ops.deferred import Deferred, Expander, Padded, Scatter, scatter
from jaxinput.ops.lookup import lookup
from jaxinput.ops.matching import BACKGROUND, IGNORED
from jaxinput.ops.reshaping import reshaped


class Assignment(NamedTuple):
    """One example's matches: anchor `index[k]` belongs to box `owner[k]`, or is IGNORED; the rest are background."""

    anchors: Anchors
    boxes: np.ndarray  # float32 [N, 4]
    classes: np.ndarray  # int32 [N]
    index: np.ndarray  # type: ignore[assignment]  # int32 [P]
    owner: np.ndarray  # int32 [P]


class Matches(NamedTuple):
    """A batch's matches as [B, A] arrays. The coordinates are apart, since a TPU pads a short last axis."""

    owner: Any
    boxes: list[Any]  # ymin, xmin, ymax and xmax, where `owner` is not negative.
    classes: Any


class Coding(Protocol):
    """One kind of target, stated twice: for the few anchors that are not background, and for whole batches."""

    dtype: ClassVar[np.dtype]
    width: ClassVar[int]  # C, the values of one anchor.

    @property
    def background(self) -> float: ...

    def sparse(self, assignment: Assignment) -> np.ndarray:
        """[P, C]: the targets of `assignment.index`."""

    def dense(self, matches: Matches, anchors: np.ndarray) -> list[Any]:
        """C arrays of [B, A]: the targets of [A, 4] anchors."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassTargets:
    """The matched box's class plus `offset`."""

    dtype: ClassVar[np.dtype] = np.dtype(np.int32)
    width: ClassVar[int] = 1
    offset: int = -1
    background: int = BACKGROUND
    ignored: int = IGNORED

    def sparse(self, assignment: Assignment) -> np.ndarray:
        # The two entries at the end are what the owners IGNORED and BACKGROUND pick.
        table = np.empty(len(assignment.classes) + 2, np.int32)
        table[:-2], table[IGNORED] = assignment.classes + self.offset, self.ignored
        return table[assignment.owner][:, None]

    def dense(self, matches: Matches, anchors: np.ndarray) -> list[Any]:
        owner, xp = matches.owner, matches.owner.__array_namespace__()
        unmatched = xp.where(owner == IGNORED, self.ignored, self.background)
        return [xp.where(owner >= 0, matches.classes + self.offset, unmatched)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoxTargets:
    """The matched box in `coder`'s terms, and zeros elsewhere."""

    dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    width: ClassVar[int] = 4
    coder: BoxCoder
    background: float = 0.0

    def sparse(self, assignment: Assignment) -> np.ndarray:
        anchors, boxes, _, index, owner = assignment
        return self.coder.encode_matches(boxes, anchors.boxes, index, owner)

    def dense(self, matches: Matches, anchors: np.ndarray) -> list[Any]:
        xp = matches.owner.__array_namespace__()
        return [xp.where(matches.owner >= 0, each, 0) for each in self.coder.encode(matches.boxes, anchors)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    """1 for matched anchors, 0 for ignored ones."""

    dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    width: ClassVar[int] = 1
    background: float

    def sparse(self, assignment: Assignment) -> np.ndarray:
        return (assignment.owner >= 0).astype(np.float32)[:, None]

    def dense(self, matches: Matches, anchors: np.ndarray) -> list[Any]:
        owner = matches.owner
        return [owner.__array_namespace__().where(owner == BACKGROUND, self.background, owner >= 0)]


class Coded:
    """An example's matches in one coding. The levels share it, and a compact batch never asks for its values."""

    def __init__(self, assignment: Assignment, coding: Coding) -> None:
        self.assignment, self.coding = assignment, coding
        self._values: np.ndarray | None = None

    def values(self) -> np.ndarray:
        if self._values is None:
            self._values = self.coding.sparse(self.assignment)
        return self._values


class AnchorTargets(Deferred):
    """The targets of the anchors from `start` on, in any `shape` that keeps their order."""

    def __init__(self, coded: Coded, shape: tuple[int, ...], start: int = 0) -> None:
        self.coded, self.shape, self.start, self.dtype = coded, shape, start, coded.coding.dtype

    def write(self, out: np.ndarray) -> None:
        coded = self.coded
        scatter(out, coded.coding.background, coded.assignment.index, coded.values(), self.start)

    def compact(self, key: str, capacity: int) -> dict[str, Any]:
        anchors, boxes, classes, index, owner = self.coded.assignment
        if len(boxes) > capacity:
            raise ConfigError(
                f"The example has {len(boxes)} boxes, but compact batches were sized from the dataset for "
                f"{capacity}. A step that adds this many boxes needs compact=False."
            )
        narrow = owner.astype(np.int8 if capacity <= 127 else np.int16 if capacity <= 32767 else np.int32)
        return {
            "anchor_matches": Scatter((len(anchors),), BACKGROUND, index, narrow[:, None]),
            "match_boxes": Padded(boxes, capacity, 0),
            "match_classes": Padded(classes, capacity, 0),
        }

    def expander(self, key: str) -> Expander:
        stop = self.start + math.prod(self.shape) // self.coded.coding.width
        anchors = self.coded.assignment.anchors.boxes[self.start : stop]
        return _ExpandTargets(self.coded.coding, anchors, self.start, self.shape, self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class _ExpandTargets:
    coding: Coding
    anchors: np.ndarray
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, parts: Mapping[str, Any]) -> Any:
        owner = parts["anchor_matches"][:, self.start : self.start + len(self.anchors)].astype(np.int32)
        # Every field of a level asks for the same, so that the compiler looks it up once.
        *boxes, classes = lookup([*(parts["match_boxes"][..., c] for c in range(4)), parts["match_classes"]], owner)
        targets = self.coding.dense(Matches(owner, boxes, classes), self.anchors)
        xp, lead = owner.__array_namespace__(), (len(owner), len(targets))
        planes = xp.stack(targets, axis=1)
        if len(self.shape) == 3:  # A grid. Its rows are split off first, and then each row's cells.
            height, width, _ = self.shape
            planes = reshaped(planes, (*lead, height, len(self.anchors) // height)).reshape(*lead, height, width, -1)
        return xp.moveaxis(planes, 1, -1).reshape(len(owner), *self.shape).astype(self.dtype)


def level_targets(name: str, assignment: Assignment, coding: Coding, *, flat: bool = False) -> dict[str, AnchorTargets]:
    """A field `name_<level>` per level: [H, W, A * C], or with `flat` [H * W * A, C]."""
    coded, fields = Coded(assignment, coding), _level_fields(name, assignment.anchors, coding.width, flat)
    return {key: AnchorTargets(coded, shape, start) for key, shape, start in fields}


@functools.lru_cache(maxsize=64)
def _level_fields(name: str, anchors: Anchors, width: int, flat: bool) -> list[tuple[str, tuple[int, ...], int]]:
    return [
        (
            f"{name}_{level}",
            (rows * columns * slots, width) if flat else (rows, columns, slots * width),
            anchors.level_starts[level],
        )
        for level, (rows, columns, slots) in anchors.level_shapes.items()
    ]
