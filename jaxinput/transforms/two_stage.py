"""Training targets for two-stage detectors: the region proposal network's, and the heads' ground truth."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, require
from jaxinput.ops import boxes as box_ops
from jaxinput.ops.anchor_sampling import sample_balanced
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.ops.deferred import Expander, Scatter
from jaxinput.ops.mask_crops import UNUSED, MaskCrops, MaskCropTable
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.targets import BoxTargets, level_targets
from jaxinput.settings import Count, Positive, Probability, Threshold
from jaxinput.transforms.base import Map, RandomMap
from jaxinput.transforms.canvas_resizes import Unresized
from jaxinput.transforms.geometry import boxes_of, image_of
from jaxinput.transforms.instances import with_instance_field
from jaxinput.transforms.labels import Aspects, Level, Pyramid, assign

MaskSide = Annotated[int, msgspec.Meta(ge=2, le=4096)]

RPN_BOX_CODER = BoxCoder(add_epsilon=True)
_BOX_TARGETS = BoxTargets(coder=RPN_BOX_CODER)
_NOT_SAMPLED = -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Proposals(Pyramid):
    """The settings of a region proposal network, which its labeller and recipes share.

    Attributes:
        rpn_positive_overlap, rpn_negative_overlap: Anchors whose best IoU lies between them are never sampled.
        rpn_batch_size_per_im: How many anchors of an image are sampled.
        rpn_fg_fraction: The most of those that may be positive.
    """

    min_level: Level = 2
    max_level: Level = 6
    num_scales: Count = 1
    aspect_ratios: Aspects = ((1.0, 1.0), (1.4, 0.7), (0.7, 1.4))
    anchor_scale: Positive | tuple[Positive, ...] = 8.0
    rpn_positive_overlap: Threshold = 0.7
    rpn_negative_overlap: Threshold = 0.3
    rpn_batch_size_per_im: Count = 256
    rpn_fg_fraction: Probability = 0.5

    def validate(self) -> None:
        super().validate()
        if self.rpn_negative_overlap > self.rpn_positive_overlap:
            raise ConfigError(
                f"rpn_negative_overlap={self.rpn_negative_overlap} is above "
                f"rpn_positive_overlap={self.rpn_positive_overlap}. Lower it to that at most."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelProposals(Proposals, RandomMap):
    """Matches boxes to the anchors of the image's canvas, so it comes after `Pad`, and samples those anchors.

    Adds, per level, `score_targets_<l>` (1 for a sampled positive, 0 for a sampled negative, otherwise -1) and
    `box_targets_<l>`, which is set for every positive, sampled or not.

    Attributes:
        flat_targets: One row per anchor, in place of the level's grid.
    """

    name: str = "label_anchors"
    flat_targets: bool = False

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        anchors = self.anchors_for(image_of(example).size)
        matches = assign(example, boxes_of(example), anchors, self.rpn_positive_overlap, self.rpn_negative_overlap)
        positive = matches.owner >= 0
        positives = matches._replace(index=matches.index[positive], owner=matches.owner[positive])
        foreground, background = sample_balanced(
            positives.index,
            matches.index,
            len(anchors),
            count=self.rpn_batch_size_per_im,
            positive_share=self.rpn_fg_fraction,
            uniform=rng.random,
        )
        sampled = np.concatenate([foreground, background])
        scores = np.zeros((len(sampled), 1), np.int32)
        scores[: len(foreground)] = 1
        example = {**example, **level_targets("box_targets", positives, _BOX_TARGETS, flat=self.flat_targets)}
        for level, (rows, columns, slots) in anchors.level_shapes.items():
            shape = (rows * columns * slots, 1) if self.flat_targets else (rows, columns, slots)
            start = anchors.level_starts[level]
            example[f"score_targets_{level}"] = _Scores(shape, _NOT_SAMPLED, sampled, scores, start)
        return example

    def padding(self, key: str) -> int | None:
        return _NOT_SAMPLED if key.startswith("score_targets_") else None


class _Scores(Scatter):
    """Score targets, which travel as int8 in compact batches."""

    def compact(self, key: str, capacity: int) -> dict[str, Any]:
        return {key: self.astype(np.int8)}

    def expander(self, key: str) -> Expander:
        return functools.partial(_widened, key, self.dtype)


def _widened(key: str, dtype: np.dtype, parts: Mapping[str, Any]) -> Any:
    return parts[key].astype(dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeClasses(Map):
    """Gives every instance the class 1."""

    name: str = "merge_classes"

    def map(self, example: Example) -> Example:
        return {**example, "classes": np.ones(len(require(example, "classes", "MergeClasses")), np.int32)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitGroundTruth(Map):
    """Adds the columns of `groundtruth_data` that the heads take: `gt_boxes` [N, 4] and `gt_classes` [N, 1]."""

    name: str = "split_ground_truth"

    def map(self, example: Example) -> Example:
        table = require(example, "groundtruth_data", "SplitGroundTruth")
        example = with_instance_field(example, "gt_boxes", table[:, :4])
        return with_instance_field(example, "gt_classes", table[:, 6:])

    def padding(self, key: str) -> int | None:
        return UNUSED if key in ("gt_boxes", "gt_classes") else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class CropMasks(Map):
    """Adds `cropped_gt_masks`: each mask inside its own box, `gt_mask_size` a side, in a border of two zeros.

    The table has `max_instances_per_image` slots, and the unused ones are all -1. It comes after `Pad`.

    Attributes:
        keep_masks: Leave `masks` in the example.
    """

    name: str = "crop_masks"
    gt_mask_size: MaskSide = 112
    max_instances_per_image: Count = 100
    keep_masks: bool = False

    def map(self, example: Example) -> Example:
        boxes, limit = boxes_of(example), self.max_instances_per_image
        if len(boxes) and "masks" not in example:
            raise DataError("The example has boxes but no `masks`. For boxes alone, set include_mask=False.")
        masks = DeferredMasks.of(example.get("masks", ()), image_of(example).size)
        if len(masks) != len(boxes):
            raise DataError(f"There are {len(boxes)} boxes, but 'masks' has {len(masks)} entries.")
        example = dict(example)
        unresized = example.pop("_unresized", None)
        if unresized and _still_holds(unresized, masks, boxes):
            masks, boxes = unresized.masks, unresized.boxes
        crops = MaskCrops(masks, box_ops.to_fractions(boxes[:limit], *masks.size), self.gt_mask_size)
        example["cropped_gt_masks"] = MaskCropTable(crops, limit)
        if not self.keep_masks:
            example.pop("masks", None)
        return example

    def padding(self, key: str) -> int | None:
        return UNUSED if key == "cropped_gt_masks" else None


def _still_holds(unresized: Unresized, masks: DeferredMasks, boxes: np.ndarray) -> bool:
    """Whether the steps since the resize have left the instances as they were, padding aside."""
    then = unresized.resized_masks
    if (
        not np.array_equal(boxes, unresized.resized_boxes)
        or masks.size[0] < then.size[0]
        or masks.size[1] < then.size[1]
    ):
        return False
    if masks.masks is then.masks:
        return (masks.rows, masks.columns) == (then.rows, then.columns)
    return np.array_equal(masks, then.padded(*masks.size))
