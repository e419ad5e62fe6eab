"""The labels of panoptic segmentation: a map of segments, and each segment's class."""

import dataclasses
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from jaxinput import counters, fields
from jaxinput.errors import MAX_INSTANCES, DataError
from jaxinput.example import Example, require, with_instance_field
from jaxinput.ops.label_maps import Int32Map, numbered
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import Map
from jaxinput.transforms.label_maps import classes_of, instance_masks, map_of

MaxSegments = Annotated[int, msgspec.Meta(ge=1, le=MAX_INSTANCES)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CleanSegments(Map):
    """Checks that `segment_ids` lists every id in `segment_map` but 0, which is void, and numbers them from 1.

    Without a `segment_map`, one is painted from `masks`, with smaller objects on top and the background void.
    """

    name: str = "labels"

    needs_masks: ClassVar[bool] = True
    reads: ClassVar[tuple[str, ...]] = ("segment_map", "segment_ids")

    def map(self, example: Example) -> Example:
        if "segment_map" in example or "masks" not in example:
            stored, ids = segments_of(example)
            segments, areas = numbered(stored, ids, np.uint8 if len(ids) < 256 else np.int32)
            if areas[0] != stored.size - np.count_nonzero(stored):
                unlisted = stored[(segments == 0) & (stored != 0)][0]
                raise DataError(f"`segment_map` holds the id {unlisted}, which `segment_ids` lacks. List it, or use 0.")
            count = len(ids)
        else:
            segments, count = _painted(example), len(example["masks"])
        ids = np.arange(1, count + 1, dtype=np.int32)
        return with_instance_field({**example, "segment_map": segments}, "segment_ids", ids)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentTargets(Map):
    """Adds `segment_maps`, int32 [H, W], and `segment_classes`, int32 [max_segments], of the segments in view.

    The pixels of value k have the class `segment_classes[k - 1]`. 0 is void in the first, and pads the second. Crowds
    become void, and so do the smallest segments of an image that has too many, which is counted.
    """

    name: str = "targets"
    max_segments: MaxSegments = 100

    makes_targets: ClassVar[bool] = True
    reads: ClassVar[tuple[str, ...]] = CleanSegments.reads

    def outputs(self) -> tuple[str, ...]:
        return ("segment_maps", "segment_classes")

    def map(self, example: Example) -> Example:
        stored, ids = segments_of(example)
        dtype = np.uint8 if self.max_segments < 256 else np.int32
        segments, areas = numbered(stored, ids, np.uint8 if len(ids) < 256 else np.int32)
        rows = np.flatnonzero((areas[1:] > 0) & ~crowds_of(example, len(ids)))
        if (extra := len(rows) - self.max_segments) > 0:
            message = f"There are {len(rows)} segments, so the smallest became void. Raise max_segments."
            counters.count("segments_dropped", message, extra)
            rows = np.sort(rows[np.argsort(areas[1:][rows], kind="stable")[extra:]])
        if len(rows) < len(ids) or segments.dtype != dtype:
            segments, _ = numbered(segments, rows + 1, dtype)
        classes = np.zeros(self.max_segments, np.int32)
        classes[: len(rows)] = classes_of(example, len(ids), "segments")[rows]
        return {**example, "segment_maps": Int32Map(segments), "segment_classes": classes}


def segments_of(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """`segment_map` and `segment_ids`."""
    stored = np.asarray(map_of(example, "segment_map", fields.LabelMap(fill=0), "Panoptic segmentation"))
    ids = np.asarray(require(example, "segment_ids", "Panoptic segmentation"))
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu") or len(set(ids.tolist()) - {0}) < len(ids):
        raise DataError(f"`segment_ids` must be distinct whole numbers other than 0, not {ids!s:.60}.")
    return stored, ids.astype(np.int64)


def crowds_of(example: Example, count: int) -> np.ndarray:
    crowds = np.asarray(example.get("is_crowd", np.zeros(count)), bool)
    if crowds.shape != (count,):
        raise DataError(f"There are {count} segments, but `is_crowd` is {list(crowds.shape)}.")
    return crowds


def _painted(example: Example) -> np.ndarray:
    segments, areas = np.zeros(image_of(example).size, np.int32), [2**62]
    for number, (mask, _, outlined) in enumerate(instance_masks(example), 1):
        areas.append(int(np.count_nonzero(mask)))
        if outlined:
            below = segments[mask]
            segments[mask] = np.where(np.array(areas)[below] >= areas[-1], number, below)
    return segments
