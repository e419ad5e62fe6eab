"""SSD's labels: targets for its default boxes in training, and the ground truth in evaluation."""

import dataclasses
from typing import ClassVar, Literal

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, geometry_of, noted, original_size, require
from jaxinput.ops import boxes as box_ops
from jaxinput.ops.anchors import Anchors
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.ops.default_boxes import DecodedTargets, DefaultBoxSet, default_boxes
from jaxinput.ops.targets import AnchorTargets, BoxTargets, ClassTargets, Coded
from jaxinput.settings import Count, Positive, Settings, Threshold, height_width
from jaxinput.transforms.access import boxes_of, image_of
from jaxinput.transforms.base import Map
from jaxinput.transforms.labels import Labeller, assign

BOX_CODER = BoxCoder(scales=(10.0, 10.0, 5.0, 5.0), add_epsilon=True)
_BOXES, _CLASSES = BoxTargets(coder=BOX_CODER), ClassTargets(offset=0, background=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DefaultBoxes(Settings):
    """The settings of SSD's anchors, which its labeller and its recipe share. The defaults give SSD-300's 8732.

    Attributes:
        image_size: The side of the square image, in whose pixels `steps` and `scales` are given.
        steps: Per level, the distance between cells. A level has ceil(image_size / step) cells a side.
        scales: Per level the side of its square box, and one more. A second square lies between each and the next.
        aspect_ratios: Per level, the ratios that each add a wide and a tall box.
        label_order: Within a level, "shape_major" goes by shape, row and column, "cell_major" by row, column, shape.
    """

    image_size: Count = 300
    steps: tuple[Count, ...] = (8, 16, 32, 64, 100, 300)
    scales: tuple[Positive, ...] = (21.0, 45.0, 99.0, 153.0, 207.0, 261.0, 315.0)
    aspect_ratios: tuple[tuple[Positive, ...], ...] = ((2.0,), (2.0, 3.0), (2.0, 3.0), (2.0, 3.0), (2.0,), (2.0,))
    label_order: Literal["shape_major", "cell_major"] = "shape_major"

    def validate(self) -> None:
        super().validate()
        height_width(self.image_size)
        if not 0 < len(self.steps) == len(self.aspect_ratios) == len(self.scales) - 1:
            raise ConfigError(
                f"There are {len(self.steps)} steps, {len(self.aspect_ratios)} lists of aspect_ratios and "
                f"{len(self.scales)} scales. Give one of each per level, and one more scale."
            )

    @property
    def anchors(self) -> Anchors:
        """The default boxes in fractions of the image, in `label_order`."""
        return self._set.cell_major if self.label_order == "cell_major" else self._set.shape_major

    @property
    def _set(self) -> DefaultBoxSet:
        return default_boxes(self.image_size, self.steps, self.scales, self.aspect_ratios)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelDefaultBoxes(DefaultBoxes, Labeller, Map):
    """Matches boxes to the default boxes, and ignores none of those.

    Adds `box_targets` [A, 4], `cls_targets` [A] (the class, or 0 for background) and `num_matched_boxes`.

    Attributes:
        matched_threshold: The least IoU at which a default box is positive.
        decoded_boxes: Also add `decoded_boxes` [A, 4]: a matched row's box, and any other row's default box.
    """

    name: str = "label_anchors"
    matched_threshold: Threshold = 0.5
    decoded_boxes: bool = False

    fractional_boxes: ClassVar[bool] = True

    def anchors_for(self, size: tuple[int, int]) -> Anchors:
        return self.anchors

    @property
    def box_coder(self) -> BoxCoder:
        return BOX_CODER

    def map(self, example: Example) -> Example:
        boxes = box_ops.to_fractions(boxes_of(example), *image_of(example).size)
        # Matching is always shape-major, so that both orders break ties alike.
        shape_major, cell_major, cell_major_row = self._set
        assignment = assign(example, boxes, shape_major, self.matched_threshold, self.matched_threshold)
        if self.label_order == "cell_major":
            assignment = assignment._replace(anchors=cell_major, index=cell_major_row[assignment.index])
        example = {
            **noted(example, labelled_by=self.name),
            "box_targets": AnchorTargets(Coded(assignment, _BOXES), (len(shape_major), 4)),
            "cls_targets": AnchorTargets(Coded(assignment, _CLASSES), (len(shape_major),)),
            "num_matched_boxes": np.float32(len(assignment.index)),
        }
        if self.decoded_boxes:
            example["decoded_boxes"] = DecodedTargets(assignment)
        return example


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetsAsBoxes(Map):
    """Moves `box_targets` to `boxes` and `cls_targets` to `classes`, where SSD's loss looks. No box step may follow."""

    name: str = "targets_as_boxes"

    def map(self, example: Example) -> Example:
        moved = {key: value for key, value in example.items() if key not in ("box_targets", "cls_targets")}
        moved["boxes"] = require(example, "box_targets", "TargetsAsBoxes")
        moved["classes"] = require(example, "cls_targets", "TargetsAsBoxes")
        return moved


@dataclasses.dataclass(frozen=True, kw_only=True)
class FractionalGroundTruth(Map):
    """Makes `boxes` float32 fractions of the image, and `classes` float32 [N, 1]. Only padding may follow."""

    name: str = "ground_truth"

    makes_targets: ClassVar[bool] = True
    fractional_boxes: ClassVar[bool] = True

    def map(self, example: Example) -> Example:
        return {
            **noted(example, labelled_by=self.name),
            "boxes": box_ops.to_fractions(boxes_of(example), *image_of(example).size),
            "classes": np.asarray(require(example, "classes", "FractionalGroundTruth"), np.float32).reshape(-1, 1),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class RawShape(Map):
    """Adds `raw_shape`: the image's height, width and channels before any warp, as int32."""

    name: str = "raw_shape"

    def map(self, example: Example) -> Example:
        warps = geometry_of(example).warps
        size = original_size(example, (warps[0] if warps else image_of(example)).size)
        return {**example, "raw_shape": np.array((*size, 3), np.int32)}
