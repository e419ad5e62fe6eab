"""EfficientDet's input, as in google/automl."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import ClassVar

from jaxinput import transforms as t
from jaxinput.ops.anchors import Anchors
from jaxinput.recipes.base import Mode, require_fields
from jaxinput.recipes.images import Detector
from jaxinput.settings import Positive, Size, height_width
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.geometry import Interpolation
from jaxinput.transforms.labels import Pyramid
from jaxinput.transforms.policies import policy_transform

_TARGETS = ("cls_targets_*", "box_targets_*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EfficientDet(Pyramid, Detector):
    """The defaults are D0's.

    Attributes:
        image_size: The canvas: one side, (height, width), or "WIDTHxHEIGHT".
        target_size: The frame that scale jitter starts from, if not `image_size`.
        jitter_min, jitter_max: The range of the frame's scale in training.
        interpolation: "legacy" gives the resize of the reader before July 2020.
        scale_range: Map the canvas by v * 2 / 255 - 1. Meant for mean_rgb=0 and stddev_rgb=1.
        include_mask: Fill `image_masks` with [M, H, W] masks that follow the image.
        autoaugment_policy, grid_mask: Augmentation of the full-size image in training.
    """

    image_size: Size = 512
    target_size: Size | None = None
    jitter_min: Positive = 0.1
    jitter_max: Positive = 2.0
    interpolation: Interpolation = "half_pixel"
    skip_crowd_during_training: bool = True
    scale_range: bool = False
    include_mask: bool = False
    autoaugment_policy: str | None = None
    grid_mask: bool = False

    spellings: ClassVar[Mapping[str, str]] = {
        **Detector.spellings,
        "use_augmix": 'recipe.insert(transforms.AugMix(), before="flip")',
        "heads": "include_mask=True for the segmentation head",
        "regenerate_source_id": "no setting: source_ids holds the record's index wherever the ids do not fit",
    }

    @property
    def anchors(self) -> Anchors:
        return self.anchors_for(height_width(self.image_size))

    def validate(self) -> None:
        super().validate()
        self._shared(t.Layout).check_canvas(*height_width(self.image_size))

    def _transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, labelled = mode == "train", mode != "predict"
        fit = {} if train else {"target_size": None, "jitter_min": 1, "jitter_max": 1}
        return [
            t.Decode(masks=self.include_mask or "masks" in self.keep, scaled=self.scaled_decoding),
            self._shared(t.CleanBoxes, required=labelled),
            t.DropCrowds() if train and self.skip_crowd_during_training else None,
            t.GridMask() if train and self.grid_mask else None,
            policy_transform(self.autoaugment_policy) if train and self.autoaugment_policy else None,
            t.RandomFlip() if train and self.input_rand_hflip else None,
            self._shared(t.ScaleJitter, **fit),
            self._shared(t.Normalize),
            self._shared(t.Pad),
            t.Normalize(name="scale_range", mean_rgb=127.5, stddev_rgb=127.5) if self.scale_range else None,
            self._shared(t.LabelAnchors) if labelled else None,
            t.GroundTruth() if labelled else None,
            self._shared(t.ImageMasks) if labelled else None,
            self._shared(t.PadInstances, strict=self.strict_instances),
            self._shared(t.Cast, keys=("image", "box_targets_*")),
            t.GlobalMeans() if labelled else None,
            self._shared(t.Layout, grid_keys=_TARGETS, batch_last_keys=_TARGETS if self.transpose_labels else ()),
        ]

    def _outputs(self, mode: Mode) -> tuple[str, ...]:
        return (
            "images",
            *_TARGETS,
            "mean_num_positives",
            "source_ids",
            "image_scales",
            "groundtruth_data",
            "image_masks",
        )

    def _check(self, source: Source, mode: Mode) -> None:
        super()._check(source, mode)
        if self.include_mask and mode != "predict":
            require_fields(source, ["masks"], "include_mask=True", "Turn it off, or use a dataset with masks.")
