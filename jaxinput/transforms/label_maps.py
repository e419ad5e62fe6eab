"""The labels of semantic segmentation and of depth estimation: made ready before the geometry, and targets after it."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

import msgspec
import numpy as np

from jaxinput import counters, fields
from jaxinput.errors import DataError
from jaxinput.example import Example, geometry_of, noted, require
from jaxinput.ops.label_maps import Int32Map, filled, runs
from jaxinput.ops.masks import DeferredMasks
from jaxinput.settings import Count, Positive
from jaxinput.source import Source
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import Map

Label = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CleanLabelMap(Map):
    """Checks `label_map` against the classes, and marks the pixels to ignore.

    Without a `label_map`, one is painted from `masks` and `classes`. Its background is 0, and pixels where objects of
    two classes overlap are ignored.

    Attributes:
        num_classes: The labels that come out are below it. A loader takes it from the dataset's class names.
        reduce_zero_label: Ignore the stored 0, and lower the other labels by 1, as ADE20K needs.
        ignored_labels: The stored values to ignore.
        ignore_value: What ignored pixels become, and padding too.
    """

    name: str = "labels"
    num_classes: Count | None = None
    reduce_zero_label: bool = False
    ignored_labels: tuple[Label, ...] = (255,)
    ignore_value: Label = 255

    needs_masks: ClassVar[bool] = True
    reads: ClassVar[tuple[str, ...]] = ("label_map",)

    def for_source(self, source: Source) -> Self:
        named = [number for number in source.class_names if number not in self.ignored_labels]
        if self.num_classes or not named:
            return self
        return dataclasses.replace(self, num_classes=max(max(named) + 1 - self.reduce_zero_label, 1))

    def map(self, example: Example) -> Example:
        if "label_map" in example or "masks" not in example:
            labels = self._cleaned(np.asarray(map_of(example, "label_map", fields.LabelMap(fill=0), "Segmentation")))
        else:
            painted, ignored = _painted(example)
            np.copyto(labels := self._cleaned(painted), self.ignore_value, where=ignored)
        kinds = {**geometry_of(example).kinds, "label_map": fields.LabelMap(fill=self.ignore_value)}
        return {**noted(example, kinds=kinds), "label_map": labels}

    def _cleaned(self, stored: np.ndarray) -> np.ndarray:
        """Neighbours are mostly equal, so each run is looked at once."""
        (values, lengths), first = runs(stored), int(self.reduce_zero_label)
        ignored = np.zeros(len(values), bool)
        for value in (*self.ignored_labels, *[0] * first):
            ignored |= values == value
        bad = (values < 0) | (values >= first + (self.num_classes or 2**31 - 2)) | (values == first + self.ignore_value)
        if (bad := bad & ~ignored).any():
            raise DataError(self._complaint(int(values[bad][0])))
        dtype = np.uint8 if (self.num_classes or 257) <= 256 and 0 <= self.ignore_value < 256 else np.int32
        labels = np.where(ignored, self.ignore_value, values.astype(np.int64) - first).astype(dtype)
        return filled(labels, lengths).reshape(stored.shape)

    def _complaint(self, value: int) -> str:
        last = (self.num_classes or 2**31 - 2) - 1 + self.reduce_zero_label
        if 0 <= value <= last:
            return (
                f"The label {value} is a class, but would be taken for ignore_value={self.ignore_value}. Choose "
                "another ignore_value, such as -1, or add the label to ignored_labels."
            )
        return (
            f"The label map holds {value}, but the classes are 0 to {last}. If that marks pixels to ignore, add it to "
            "ignored_labels; otherwise correct num_classes or the map."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelMapTargets(Map):
    """Adds `label_maps`, int32 [H, W]: `label_map` as it stands.

    Attributes:
        ignore_value: What the batch's padding rows hold.
    """

    name: str = "targets"
    ignore_value: Label = 255

    makes_targets: ClassVar[bool] = True
    reads: ClassVar[tuple[str, ...]] = ("label_map",)

    def outputs(self) -> tuple[str, ...]:
        return ("label_maps",)

    def padding(self, key: str) -> Any:
        return self.ignore_value if key == "label_maps" else None

    def map(self, example: Example) -> Example:
        labels = map_of(example, "label_map", fields.LabelMap(fill=0), "LabelMapTargets")
        return {**example, "label_maps": Int32Map(labels)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CleanDepth(Map):
    """Makes `depth` float32 [H, W], with 0 where it is not finite, not positive or beyond `max_depth`.

    Attributes:
        depth_unit: Multiplies the stored values: 0.001 turns millimetres into metres.
        max_depth: After that.
    """

    name: str = "labels"
    depth_unit: Positive = 1.0
    max_depth: Positive | None = None

    reads: ClassVar[tuple[str, ...]] = ("depth",)

    def map(self, example: Example) -> Example:
        stored = np.asarray(map_of(example, "depth", fields.Dense(), "Depth estimation"))
        if stored.shape[2:] not in ((), (1,)):
            raise DataError(f"`depth` is {list(stored.shape)}. Give one value for each pixel.")
        with np.errstate(over="ignore"):
            depth = (stored.reshape(stored.shape[:2]) * self.depth_unit).astype(np.float32, copy=False)
        known = (depth > 0) & (depth <= (self.max_depth or np.finfo(np.float32).max))
        if not known.any():
            message = "No pixel of the depth map is a reading. If that is common, look at depth_unit and max_depth."
            counters.count("depth_maps_empty", message)
        np.copyto(depth, 0, where=~known)
        return {**example, "depth": depth}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DepthTargets(Map):
    """Adds `depths`: `depth` as it stands."""

    name: str = "targets"

    makes_targets: ClassVar[bool] = True
    reads: ClassVar[tuple[str, ...]] = ("depth",)

    def outputs(self) -> tuple[str, ...]:
        return ("depths",)

    def map(self, example: Example) -> Example:
        return {**example, "depths": map_of(example, "depth", fields.Dense(), "DepthTargets")}


def map_of(example: Example, key: str, kind: fields.Kind, user: str) -> Any:
    """The field, which must be a map of that kind on the image. It may be deferred."""
    value = require(example, key, user)
    if problem := kind.problem(value, image_of(example).size):
        raise DataError(f"The field {key!r} is no {type(kind).__name__}: {problem}.")
    return value if hasattr(value, "dtype") else np.asarray(value)


def classes_of(example: Example, count: int, of: str) -> np.ndarray:
    classes = np.asarray(require(example, "classes", "Segmentation"))
    if classes.shape != (count,) or (
        count and (classes.dtype.kind not in "iu" or not 0 < classes.min() <= classes.max() < 2**31)
    ):
        raise DataError(f"`classes` must be a whole number from 1 for each of the {count} {of}, not {classes!s:.60}.")
    return classes.astype(np.int32)


def instance_masks(example: Example) -> Iterator[tuple[np.ndarray, int, bool]]:
    """Each instance's bool [H, W] mask, its class, and whether it has an outline. If not, the mask is its box."""
    masks = DeferredMasks.of(example["masks"], image_of(example).size)
    for row, number in enumerate(classes_of(example, len(masks), "masks").tolist()):
        whole = masks.size == masks.stored_size and not geometry_of(example).warps
        mask = (masks.stored(row) if whole else np.asarray(masks[np.array([row])])[0]).view(bool)
        if not (outlined := bool(mask.any())) and "boxes" in example:
            counters.count("instances_without_masks", "An instance has an empty mask or none, so its box is ignored.")
            top, left, bottom, right = (
                np.nan_to_num(np.asarray(example["boxes"][row])).clip(0, 2**30).round().astype(int)
            )
            mask = np.zeros(mask.shape, bool)
            mask[top:bottom, left:right] = True
        yield mask, number, outlined


def _painted(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and the pixels to ignore."""
    labels, ignored = np.zeros(image_of(example).size, np.int32), np.zeros(image_of(example).size, bool)
    for mask, number, outlined in instance_masks(example):
        if len(rows := np.flatnonzero(mask.any(axis=1))):
            band = slice(rows[0], rows[-1] + 1)
            ignored[band] |= mask[band] & (labels[band] != 0) & (labels[band] != number) if outlined else mask[band]
            np.copyto(labels[band], number, where=mask[band])
    return labels, ignored
