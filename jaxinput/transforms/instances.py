"""Steps on the list of instances."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from jaxinput import counters
from jaxinput.errors import MAX_INSTANCES, DataError
from jaxinput.example import SHRUNK, Example, instance_keys, require, select_instances, with_instance_field
from jaxinput.fields import Points
from jaxinput.ops import boxes as box_ops
from jaxinput.ops.deferred import Deferred, Padded
from jaxinput.settings import Count
from jaxinput.transforms.access import image_of, kind_of
from jaxinput.transforms.base import Map

_GROUND_TRUTH_PADDING = (-1, -1, -1, -1, 0, -1, -1)
_INT32 = np.dtype(np.int32)
_TINY_SIDE, _UNIT = 4, 1.05  # Fractions reach a little past 1 in many datasets.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CleanBoxes(Map):
    """Checks the per-instance fields and gives them the contract's types.

    Boxes partly outside the image are clipped. Those without area, inverted or not finite are dropped with their
    instance. Both are counted. A missing `is_crowd` becomes false, and missing `areas` become the boxes' own.

    Attributes:
        instance_keys: Further fields that have one entry per box.
        required: Whether an example without `boxes` is an error, or has no instances.
    """

    name: str = "clean_boxes"
    instance_keys: tuple[str, ...] = ()
    required: bool = True

    def map(self, example: Example) -> Example:
        height, width = image_of(example).size
        if not self.required and "boxes" not in example:
            example = {**example, "boxes": (), "classes": ()}
        boxes = _typed(example, "boxes", np.float64)
        if not boxes.size:
            boxes = boxes.reshape(0, 4)
        if boxes.ndim != 2 or boxes.shape[1] != 4:
            raise DataError(f"`boxes` must be [N, 4], (ymin, xmin, ymax, xmax), but it is {list(boxes.shape)}.")
        count = len(boxes)
        if count > MAX_INSTANCES:
            raise DataError(f"{count:,} instances are past the limit of {MAX_INSTANCES:,} an image.")
        clipped, kept, num_clipped = box_ops.clip(boxes, float(height), float(width))
        example = {
            **example,
            "boxes": clipped,
            "classes": _classes(example),
            "is_crowd": _typed(example, "is_crowd", bool) if "is_crowd" in example else np.zeros(count, bool),
            "areas": _typed(example, "areas", np.float32) if "areas" in example else box_ops.areas(boxes),
        }
        for key in self.instance_keys:
            example = with_instance_field(example, key, require(example, key, "instance_keys="))
        for key in instance_keys(example):
            entries = len(example[key]) if getattr(example[key], "ndim", 1) else "no"
            if entries != count:
                raise DataError(f"There are {count} boxes, but {key!r} has {entries} entries.")
        if count and min(height, width) > _TINY_SIDE and boxes[0, 2] <= _UNIT and boxes.max() <= _UNIT:
            counters.count(
                "boxes_in_fractions",
                f"All boxes lie within the first pixel of the {height} x {width} image, so they are probably fractions "
                "of it. Boxes are (ymin, xmin, ymax, xmax) in pixels: multiply them by the height and the width.",
            )
        if num_clipped:
            counters.count("boxes_clipped", "A box reaches outside the image, and was clipped.", num_clipped)
        if len(kept) == count:
            return example
        first = np.delete(boxes, kept, axis=0)[0].round(2).tolist()
        counters.count(
            "boxes_dropped",
            f"The box {first} has no area inside the {height} x {width} image, and was dropped. Boxes are "
            "(ymin, xmin, ymax, xmax) in pixels; if many are dropped, they may be stored as (x, y, width, height).",
            count - len(kept),
        )
        return select_instances(example, kept)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DropCrowds(Map):
    """Removes the instances marked `is_crowd`."""

    name: str = "drop_crowds"

    def map(self, example: Example) -> Example:
        crowd = example.get("is_crowd")
        if crowd is None or not np.count_nonzero(crowd):
            return example
        return select_instances(example, np.flatnonzero(np.logical_not(crowd)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroundTruth(Map):
    """Adds `groundtruth_data`: per instance, the box times `image_scales`, the crowd flag, the area and the class."""

    name: str = "ground_truth"

    def map(self, example: Example) -> Example:
        boxes = require(example, "boxes", "GroundTruth")
        table = np.empty((len(boxes), 7), np.float32)
        table[:, :4] = np.asarray(boxes, np.float32) * example.get("image_scales", 1)
        for column, key in enumerate(("is_crowd", "areas", "classes"), 4):
            values = require(example, key, "GroundTruth")
            if len(values) != len(boxes):
                raise DataError(f"There are {len(boxes)} boxes, but {key!r} has {len(values)} entries.")
            table[:, column] = values
        if sides := example.get(SHRUNK):
            table[:, 5] *= sides[0] * sides[1] / (sides[2] * sides[3])
        return with_instance_field(example, "groundtruth_data", table)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PadInstances(Map):
    """Brings every per-instance field to one length, so that examples can be stacked.

    Padding is -1, or 0 in flags, visibilities and unsigned fields. Further instances are cut and counted;
    put this step after the labeller, so that the targets use all of them.

    Attributes:
        max_instances_per_image: The length.
        strict: Raise an error instead of cutting.
        fill: The padding of signed fields.
    """

    name: str = "pad_instances"
    max_instances_per_image: Count = 100
    strict: bool = False
    fill: int = -1

    makes_targets: ClassVar[bool] = True
    allows_padding: ClassVar[bool] = True

    def map(self, example: Example) -> Example:
        limit, count = self.max_instances_per_image, len(require(example, "boxes", "PadInstances"))
        if count > limit:
            problem = f"{count} instances do not fit max_instances_per_image={limit}"
            if self.strict:
                raise DataError(f"{problem}. Set it to {count} or more.")
            counters.count("instances_cut", f"{problem}; padded tables keep the first {limit}.", count - limit)
            example = select_instances(example, np.arange(limit))
        padded = dict(example)
        for key in instance_keys(example):
            values = example[key]
            if type(values) is not np.ndarray and not isinstance(values, np.ndarray | Deferred):
                values = _stacked(key, values)
            fill: Any = 0 if values.dtype.kind in "bu" else self.fill
            if values.shape[-1] == 3 and isinstance(kind_of(example, key), Points):
                fill = (fill, fill, 0)  # Not visible.
            padded[key] = Padded(values, limit, _GROUND_TRUTH_PADDING if key == "groundtruth_data" else fill)
        return padded

    def padding(self, key: str) -> Any:
        return {
            "groundtruth_data": np.array(_GROUND_TRUTH_PADDING, np.float32),
            "boxes": self.fill,
            "classes": self.fill,
        }.get(key)


def _typed(example: Example, key: str, dtype: Any) -> np.ndarray:
    values = require(example, key, "A detector")
    try:
        return np.array(values, dtype, order="C")
    except (TypeError, ValueError) as error:
        raise DataError(f"{key!r} is not an array of numbers: {error}") from None


def _classes(example: Example) -> np.ndarray:
    values = example.get("classes")
    if (
        type(values) is np.ndarray
        and values.dtype == _INT32
        and values.ndim == 1
        and min(values.tolist(), default=1) > 0
    ):
        return values.copy()
    values = _typed(example, "classes", np.float64)
    if values.ndim != 1:
        raise DataError(f"`classes` must be [N], but it is {list(values.shape)}.")
    for value in values.tolist():
        if not (1 <= value < 2**31 and value.is_integer()):
            raise DataError(
                f"The class {value:g} is not valid: classes are whole numbers from 1, and 0 is the background. If "
                "the data counts from 0, add 1 (class_offset=1 in open_source)."
            )
    return values.astype(np.int32)


def _stacked(key: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise DataError(f"The entries of {key!r} have different shapes, so it cannot be padded.") from None
