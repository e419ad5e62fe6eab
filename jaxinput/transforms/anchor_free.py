"""Training targets for the detectors that predict from locations, without anchors."""

import dataclasses
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, noted, require, with_instance_field
from jaxinput.ops import locations
from jaxinput.ops.anchors import Anchors
from jaxinput.ops.heatmaps import Heatmaps, gaussian_radii
from jaxinput.ops.matching import IGNORED
from jaxinput.ops.targets import Assignment, ClassTargets, level_targets
from jaxinput.settings import Count, Positive, Probability, Settings
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import Map
from jaxinput.transforms.labels import Level

_CODINGS = {
    "cls_targets": ClassTargets(),
    "box_targets": locations.Distances(),
    "centerness_targets": locations.Centerness(),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Locations(Settings):
    """The settings of FCOS's locations, which the labeller and the recipe share.

    Attributes:
        min_level, max_level: The levels of the pyramid. Level l has a stride of 2 ** l.
        size_limits: Between each level and the next, the limit of a location's greatest distance to its box's sides.
            By default it is 8 strides of the lower level: 64, 128, 256 and 512.
        center_radius: A location must lie this many strides from its box's centre at most. None allows the whole box.
        location_offset: Where a location lies in its cell, in strides. The paper has 0.5, and torchvision 0.
    """

    min_level: Level = 3
    max_level: Level = 7
    size_limits: tuple[Positive, ...] | None = None
    center_radius: Positive | None = 1.5
    location_offset: Probability = 0.5

    def validate(self) -> None:
        super().validate()
        if self.min_level > self.max_level:
            raise ConfigError(f"min_level={self.min_level} is above max_level={self.max_level}. Swap them.")
        count, limits = self.max_level - self.min_level, self.size_limits
        if limits is not None and (len(limits) != count or list(limits) != sorted(set(limits))):
            raise ConfigError(f"size_limits={limits} must be {count} rising numbers, one between each two levels.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelLocations(Locations, Map):
    """Gives each location of the image's canvas to the smallest box that it may have, so it comes after `Pad`.

    Adds, per level, `cls_targets_<l>` (class - 1; -1 for background), `box_targets_<l>` (the distances to the top,
    left, bottom and right, in strides) and `centerness_targets_<l>`, and the count `mean_num_positives`.
    """

    name: str = "label_locations"

    makes_targets: ClassVar[bool] = True

    def locations_for(self, size: tuple[int, int]) -> Anchors:
        """The locations of a canvas of (height, width), each as the square of one stride around it."""
        return locations.pyramid_locations(size, self.min_level, self.max_level, self.location_offset)

    def map(self, example: Example) -> Example:
        (boxes, classes), places = _instances(example), self.locations_for(image_of(example).size)
        limits = self.size_limits or tuple(8.0 * 2**level for level in range(self.min_level, self.max_level))
        index, owner = locations.match(boxes, places, (0, *limits, np.inf), self.center_radius or np.inf)
        example = {**noted(example, labelled_by=self.name), "mean_num_positives": np.array([len(index)], np.int32)}
        for name, coding in _CODINGS.items():
            example |= level_targets(name, Assignment(places, boxes, classes, index, owner), coding)  # type: ignore[arg-type]
        return example

    def outputs(self) -> tuple[str, ...]:
        return (*(f"{name}_*" for name in _CODINGS), "mean_num_positives")

    def padding(self, key: str) -> int | None:
        return IGNORED if key.startswith("cls_targets_") else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelCenters(Map):
    """Adds CenterNet's targets for the image's canvas. It comes after `Pad` and before `PadInstances`.

    `heatmaps` is [H / stride, W / stride, num_classes], and channel c is class c + 1. Each instance gets
    `center_indices` (its cell, counted row by row), and in cells and as (y, x), `center_offsets` and `box_sizes`.

    Attributes:
        num_classes: The highest class. By default a loader takes it from the source's `class_names`.
        min_overlap: Sets each Gaussian's radius from its box's size.
    """

    name: str = "label_centers"
    num_classes: Count | None = None
    stride: Count = 4
    min_overlap: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.7

    makes_targets: ClassVar[bool] = True

    def map(self, example: Example) -> Example:
        (boxes, classes), channels = _instances(example), self.num_classes
        if channels is None:
            raise ConfigError("The heat maps need the number of classes, and the dataset names none. Give num_classes.")
        for number in classes[(classes < 1) | (classes > channels)]:
            raise DataError(f"The class {number} has no heat map: num_classes={channels} allows 1 to {channels}.")
        height, width = (-(-side // self.stride) for side in image_of(example).size)
        boxes = boxes / np.float32(self.stride)
        centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        cells = centres.astype(np.int32).clip(np.int32(0), np.array([height - 1, width - 1], np.int32))
        peaks = np.column_stack(
            [cells, gaussian_radii(np.ceil(sizes.clip(0), dtype=float), self.min_overlap), classes - 1]
        )
        example = {**noted(example, labelled_by=self.name), "heatmaps": Heatmaps(peaks, (height, width, channels))}
        example = with_instance_field(example, "center_indices", cells[:, 0] * width + cells[:, 1])
        example = with_instance_field(example, "center_offsets", centres - cells.astype(np.float32))
        return with_instance_field(example, "box_sizes", sizes)

    def outputs(self) -> tuple[str, ...]:
        return ("heatmaps", "center_indices", "center_offsets", "box_sizes")


def _instances(example: Example) -> tuple[np.ndarray, np.ndarray]:
    boxes, classes = (
        boxes_of(example).astype(np.float32),
        np.asarray(require(example, "classes", "A labeller"), np.int32),
    )
    if classes.shape != (len(boxes),):
        raise DataError(f"There are {len(boxes)} boxes, but `classes` is {list(classes.shape)}.")
    if not np.isfinite(boxes).all():
        raise DataError(
            "A box is not finite when it reaches the labeller. Insert CleanBoxes after the step that moved it."
        )
    return boxes, classes
