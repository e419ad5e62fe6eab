"""RetinaNet's input, as in tensorflow/tpu."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.recipes.base import Mode
from jaxinput.recipes.detectors import AnchorDetector
from jaxinput.settings import Positive, Size, Threshold, height_width, settings_of
from jaxinput.transforms.base import Transform
from jaxinput.transforms.labels import Aspects, Pyramid
from jaxinput.transforms.resizes import Interpolation

_TARGETS = ("cls_targets_*", "box_targets_*", "cls_weights_*", "box_weights_*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetinaNet(AnchorDetector, Pyramid):
    """RetinaNet's images and per-anchor targets, as in tensorflow/tpu.

    Attributes:
        jitter_min, jitter_max: The range of the random factor of the scale in training.
        interpolation: As in `transforms.ScaleJitter`.
        skip_crowd_during_training: Remove the instances marked `is_crowd` in training.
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
    def _canvas(self) -> tuple[int, int]:
        return height_width(self.image_size)

    def validate(self) -> None:
        super().validate()
        self.check_strides(*self._canvas)
        self._layout().check_canvas(*self._canvas)
        if self.resize == "fit" and (self.jitter_min, self.jitter_max) != (1, 1):
            raise ConfigError('resize="fit" has no scale jitter. Use resize="jitter" with jitter_min and jitter_max.')

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, labelled, jitter = mode == "train", mode != "predict", self.resize == "jitter"
        skip_crowd = self.skip_crowd_during_training if train else self.skip_crowd_during_evaluation
        sampling: dict[str, Any] = {"image_size": self.image_size, "interpolation": self.interpolation}
        least, most = (self.jitter_min, self.jitter_max) if train else (1, 1)
        return [
            t.Decode(masks="masks" in self.keep, scaled=self.scaled_decoding),
            self._clean_boxes(mode),
            t.DropCrowds() if skip_crowd else None,
            t.RandomFlip() if train and self.input_rand_hflip else None,
            t.ScaleJitter(**sampling, jitter_min=least, jitter_max=most) if jitter else t.FitLongSide(**sampling),
            self._normalize(),
            t.Pad(image_size=self.image_size),
            self._labeller() if labelled else None,
            t.GroundTruth() if labelled and (jitter or "groundtruth_data" in self.keep) else None,
            self._pad_instances(),
            t.Cast(dtype=self.dtype),
            t.GlobalMeans() if labelled else None,
            self._layout(_TARGETS, _TARGETS if self.transpose_labels else ()),
        ]

    def _labeller(self) -> t.LabelAnchors:
        return t.LabelAnchors(
            **settings_of(self, Pyramid),
            matched_threshold=self.matched_threshold,
            unmatched_threshold=self.unmatched_threshold,
            weights=self.anchor_weights,
            add_epsilon=True,
        )

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return (
            "images",
            *_TARGETS,
            "mean_num_*",
            "source_ids",
            "image_scales",
            "image_info",
            "groundtruth_data",
        )
