"""The ground truth that the box and mask heads of a two-stage detector take."""

import dataclasses
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import Example, geometry_of, require, with_instance_field
from jaxinput.ops import boxes as box_ops
from jaxinput.ops.mask_crops import UNUSED, MaskCrops, MaskCropTable
from jaxinput.ops.masks import DeferredMasks
from jaxinput.settings import Count
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import Map
from jaxinput.transforms.canvas_resizes import Unresized

MaskSide = Annotated[int, msgspec.Meta(ge=2, le=4096)]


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

    needs_masks: ClassVar[bool] = True
    makes_targets: ClassVar[bool] = True
    allows_padding: ClassVar[bool] = True

    def map(self, example: Example) -> Example:
        boxes, limit = boxes_of(example), self.max_instances_per_image
        if len(boxes) and "masks" not in example:
            raise DataError("The example has boxes but no `masks`. For boxes alone, set include_mask=False.")
        masks = DeferredMasks.of(example.get("masks", ()), image_of(example).size)
        if len(masks) != len(boxes):
            raise DataError(f"There are {len(boxes)} boxes, but 'masks' has {len(masks)} entries.")
        example, unresized = dict(example), geometry_of(example).unresized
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
        return (masks.rows, masks.columns) == (then.rows, then.columns) and masks.projection is then.projection
    return np.array_equal(masks, then.padded(*masks.size))
