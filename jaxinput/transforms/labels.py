"""Training targets for detectors on a feature pyramid."""

import abc
import dataclasses
import functools
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, noted, require
from jaxinput.ops import boxes as box_ops
from jaxinput.ops import matching
from jaxinput.ops.anchors import Anchors, pyramid_anchors
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.ops.deferred import Deferred, Expander, Padded, widening
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.targets import Assignment, BoxTargets, ClassTargets, Weights, level_targets
from jaxinput.settings import Count, Positive, Settings, Threshold, settings_of
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import Map, Transform

Level = Annotated[int, msgspec.Meta(ge=0, le=16)]
#: Width / height, or the factors (x, y).
Aspects = tuple[Positive | tuple[Positive, Positive], ...]

_CLASSES, _CLASS_WEIGHTS, _BOX_WEIGHTS = ClassTargets(), Weights(background=1.0), Weights(background=0.0)
_NO_MASKS = np.zeros(0, np.float32)


class Labeller(Transform, abc.ABC):
    """A transform that matches boxes to anchors. A detector takes its anchors and its box coding from it."""

    makes_targets: ClassVar[bool] = True

    @abc.abstractmethod
    def anchors_for(self, size: tuple[int, int]) -> Anchors:
        """The anchors of a canvas of (height, width)."""

    @property
    @abc.abstractmethod
    def box_coder(self) -> BoxCoder:
        """How boxes become targets, and back."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pyramid(Settings):
    """The settings of feature-pyramid anchors, which labellers and recipes share.

    Attributes:
        min_level, max_level: The levels of the pyramid. Level l has a stride of 2 ** l.
        num_scales, aspect_ratios: Each cell has an anchor for each scale within the octave and each ratio.
        anchor_scale: The base anchor's side in strides: one number, or one per level.
    """

    min_level: Level = 3
    max_level: Level = 7
    num_scales: Count = 3
    aspect_ratios: Aspects = (1.0, 2.0, 0.5)
    anchor_scale: Positive | tuple[Positive, ...] = 4.0

    def validate(self) -> None:
        super().validate()
        if not self.aspect_ratios:
            raise ConfigError("aspect_ratios is empty. Give at least one, such as [1.0].")
        count = self.max_level - self.min_level + 1
        if count < 1:
            raise ConfigError(f"min_level={self.min_level} is above max_level={self.max_level}. Swap them.")
        if isinstance(self.anchor_scale, tuple) and len(self.anchor_scale) != count:
            raise ConfigError(
                f"anchor_scale has {len(self.anchor_scale)} entries for {count} levels. Give one, or one per level."
            )

    def anchors_for(self, size: tuple[int, int]) -> Anchors:
        """The anchors of a canvas of (height, width)."""
        return pyramid_anchors(size, **self._pyramid)

    def check_strides(self, height: int, width: int) -> None:
        """Refuses a canvas that the coarsest level does not divide, for the models that need it to."""
        stride = 2**self.max_level
        if height % stride or width % stride:
            raise ConfigError(
                f"A canvas of {height} x {width} is not a multiple of 2 ** max_level = {stride}. Use image_size="
                f"({height + -height % stride}, {width + -width % stride}), or a lower max_level."
            )

    @functools.cached_property
    def _pyramid(self) -> dict[str, Any]:
        return settings_of(self, Pyramid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelAnchors(Pyramid, Labeller, Map):
    """Matches boxes to the anchors of the image's canvas, so it comes after `Pad`.

    Adds, per level, `cls_targets_<l>` (class - 1; -1 for background, -2 for ignored) and `box_targets_<l>`, and
    the count `mean_num_positives`, which `GlobalMeans` turns into the mean.

    Attributes:
        matched_threshold, unmatched_threshold: The IoUs from which an anchor is positive, and no longer negative.
        weights: Also add `cls_weights_<l>`, `box_weights_<l>`, `mean_num_negatives` and `mean_num_ignored`.
        add_epsilon: Add 1e-8 to sides in the box coding, as RetinaNet does, in place of taking a maximum.
    """

    name: str = "label_anchors"
    matched_threshold: Threshold = 0.5
    unmatched_threshold: Threshold = 0.5
    weights: bool = False
    add_epsilon: bool = False

    def validate(self) -> None:
        super().validate()
        if self.unmatched_threshold > self.matched_threshold:
            raise ConfigError(
                f"unmatched_threshold={self.unmatched_threshold} is above matched_threshold={self.matched_threshold}. "
                "Lower it to that at most."
            )

    def map(self, example: Example) -> Example:
        anchors = self.anchors_for(image_of(example).size)
        assignment = assign(example, boxes_of(example), anchors, self.matched_threshold, self.unmatched_threshold)
        positives = np.count_nonzero(assignment.owner >= 0)
        example = {
            **noted(example, labelled_by=self.name),
            **level_targets("cls_targets", assignment, _CLASSES),
            **level_targets("box_targets", assignment, self._box_targets),
            "mean_num_positives": np.array([positives], np.int32),
        }
        if self.weights:
            example |= level_targets("cls_weights", assignment, _CLASS_WEIGHTS)
            example |= level_targets("box_weights", assignment, _BOX_WEIGHTS)
            example["mean_num_negatives"] = np.array([len(anchors) - len(assignment.index)], np.int32)
            example["mean_num_ignored"] = np.array([len(assignment.index) - positives], np.int32)
        return example

    def padding(self, key: str) -> float | None:
        return matching.IGNORED if key.startswith("cls_targets_") else None

    @property
    def box_coder(self) -> BoxCoder:
        return BoxCoder(add_epsilon=self.add_epsilon)

    @functools.cached_property
    def _box_targets(self) -> BoxTargets:
        return BoxTargets(coder=self.box_coder)


def assign(example: Example, boxes: np.ndarray, anchors: Anchors, matched: float, unmatched: float) -> Assignment:
    """Matches the example's `boxes`, given in the anchors' units."""
    boxes, classes = boxes.astype(np.float32), np.array(require(example, "classes", "A labeller"), np.int32)
    if classes.shape != (len(boxes),):
        raise DataError(f"There are {len(boxes)} boxes, but `classes` is {list(classes.shape)}.")
    if unusable := box_ops.count_off_canvas(boxes_of(example), *image_of(example).size):
        advice = "Insert CleanBoxes after the step that moved it."
        if not np.isfinite(boxes).all():
            raise DataError(f"A box is not finite when it reaches the labeller. {advice}")
        counters.count("boxes_off_canvas", f"A box with no area on the canvas was given an anchor. {advice}", unusable)
    index, owner = matching.match(boxes, anchors, matched_threshold=matched, unmatched_threshold=unmatched)
    return Assignment(anchors, boxes, classes, index, owner)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageMasks(Map):
    """Adds EfficientDet's `image_masks`: float32 [M, H, W] padded with 0, or empty without masks or `include_mask`.

    Attributes:
        max_instances_per_image: M, the length of the table.
    """

    name: str = "image_masks"
    max_instances_per_image: Count = 100
    include_mask: bool = True

    makes_targets: ClassVar[bool] = True
    allows_padding: ClassVar[bool] = True

    def map(self, example: Example) -> Example:
        if not self.include_mask or "masks" not in example:
            return {**example, "image_masks": _NO_MASKS}
        masks, limit = (
            DeferredMasks.of(example["masks"], image_of(example).size),
            self.max_instances_per_image,
        )
        table = _MaskTable(masks[np.arange(min(len(masks), limit))], limit, 0)
        return {**example, "image_masks": table.astype(np.float32)}


class _MaskTable(Padded):
    """Padded masks, which travel as uint8 in compact batches."""

    def compact(self, key: str, capacity: int) -> dict[str, Deferred]:
        return {key: self.astype(np.uint8)}

    def expander(self, key: str) -> Expander:
        return widening(key, self.dtype)
