"""RetinaNet's input, as in tensorflow/tpu."""

import dataclasses
from collections.abc import Iterable
from typing import ClassVar, Literal

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops.anchors import Anchors
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.recipes.base import Mode
from jaxinput.recipes.images import Detector
from jaxinput.settings import Positive, Size, Threshold, height_width
from jaxinput.transforms.base import Transform
from jaxinput.transforms.geometry import Interpolation
from jaxinput.transforms.labels import Aspects, Pyramid

_TARGETS = ("cls_targets_*", "box_targets_*", "cls_weights_*", "box_weights_*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetinaNet(Pyramid, Detector):
    """
    Attributes:
        image_size: The canvas. Each side must be a multiple of 2 ** max_level.
        resize: "jitter" scales by a draw from [jitter_min, jitter_max) and crops. "fit" fits the long side.
        matched_threshold, unmatched_threshold: Anchors whose IoU lies between them are ignored.
        anchor_weights: Add per-anchor weights, and the counts of negative and ignored anchors.
        skip_crowd_during_evaluation: Remove crowds in evaluation too, as the early readers did.
    """

    image_size: Size = 640
    aspect_ratios: Aspects = ((1.0, 1.0), (1.4, 0.7), (0.7, 1.4))
    resize: Literal["jitter", "fit"] = "jitter"
    jitter_min: Positive = 1.0
    jitter_max: Positive = 1.0
    interpolation: Interpolation = "legacy"
    matched_threshold: Threshold = 0.5
    unmatched_threshold: Threshold = 0.5
    anchor_weights: bool = False
    skip_crowd_during_training: bool = True
    skip_crowd_during_evaluation: bool = False

    box_coder: ClassVar[BoxCoder] = BoxCoder(add_epsilon=True)

    @property
    def anchors(self) -> Anchors:
        return self.anchors_for(height_width(self.image_size))

    def validate(self) -> None:
        super().validate()
        self.check_strides(*height_width(self.image_size))
        self._shared(t.Layout).check_canvas(*height_width(self.image_size))
        if self.resize == "fit" and (self.jitter_min, self.jitter_max) != (1, 1):
            raise ConfigError('resize="fit" has no scale jitter. Use resize="jitter" with jitter_min and jitter_max.')

    def _transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, labelled, jitter = mode == "train", mode != "predict", self.resize == "jitter"
        skip_crowd = self.skip_crowd_during_training if train else self.skip_crowd_during_evaluation
        fit = {} if train else {"jitter_min": 1, "jitter_max": 1}
        return [
            t.Decode(masks="masks" in self.keep, scaled=self.scaled_decoding),
            self._shared(t.CleanBoxes, required=labelled),
            t.DropCrowds() if skip_crowd else None,
            t.RandomFlip() if train and self.input_rand_hflip else None,
            self._shared(t.ScaleJitter, **fit) if jitter else self._shared(t.FitLongSide),
            self._shared(t.Normalize),
            self._shared(t.Pad),
            self._shared(t.LabelAnchors, weights=self.anchor_weights, add_epsilon=True) if labelled else None,
            t.GroundTruth() if labelled and (jitter or "groundtruth_data" in self.keep) else None,
            self._shared(t.PadInstances, strict=self.strict_instances),
            self._shared(t.Cast),
            t.GlobalMeans() if labelled else None,
            self._shared(t.Layout, grid_keys=_TARGETS, batch_last_keys=_TARGETS if self.transpose_labels else ()),
        ]

    def _outputs(self, mode: Mode) -> tuple[str, ...]:
        return (
            "images",
            *_TARGETS,
            "mean_num_*",
            "source_ids",
            "image_scales",
            "image_info",
            "groundtruth_data",
        )
