"""What is learned for each pixel: its class, its segment or its depth."""

import dataclasses
from typing import Literal

from jaxinput import transforms as t
from jaxinput.settings import Count, Positive, Settings, refuse_unused
from jaxinput.transforms.base import Transform
from jaxinput.transforms.label_maps import Label
from jaxinput.transforms.segments import MaxSegments

#: For each task, the fields of which a dataset needs one.
FIELDS = {"semantic": ("label_map", "masks"), "panoptic": ("segment_map", "masks"), "depth": ("depth",)}
_OWN_SETTINGS = {
    "semantic": ("num_classes", "reduce_zero_label", "ignored_labels", "ignore_value", "max_class_share"),
    "panoptic": ("max_segments",),
    "depth": ("depth_unit", "max_depth"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PixelTask(Settings):
    """The settings of `Segmentation`'s targets.

    Attributes:
        task: Gives `label_maps`, or `segment_maps` and `segment_classes`, or `depths`.
        num_classes, reduce_zero_label, ignored_labels, ignore_value: See `transforms.CleanLabelMap`.
        max_segments: The length of `segment_classes`.
        depth_unit, max_depth: See `transforms.CleanDepth`.
    """

    task: Literal["semantic", "panoptic", "depth"] = "semantic"
    num_classes: Count | None = None
    reduce_zero_label: bool = False
    ignored_labels: tuple[Label, ...] = (255,)
    ignore_value: Label = 255
    max_segments: MaxSegments = 100
    depth_unit: Positive = 1.0
    max_depth: Positive | None = None

    def validate(self) -> None:
        super().validate()
        for task in _OWN_SETTINGS.keys() - {self.task}:
            refuse_unused(self, _OWN_SETTINGS[task], f'with task="{self.task}". It needs task="{task}"')

    def _labelling(self) -> tuple[Transform, Transform]:
        """The transforms before the geometry and after it."""
        if self.task == "panoptic":
            return t.CleanSegments(), t.SegmentTargets(max_segments=self.max_segments)
        if self.task == "depth":
            return t.CleanDepth(depth_unit=self.depth_unit, max_depth=self.max_depth), t.DepthTargets()
        settings = {name: getattr(self, name) for name in _OWN_SETTINGS["semantic"][:-1]}
        return t.CleanLabelMap(**settings), t.LabelMapTargets(ignore_value=self.ignore_value)
