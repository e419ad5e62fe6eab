"""EfficientDet's input, as in google/automl."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import ClassVar

from jaxinput import transforms as t
from jaxinput.recipes.base import Mode, require_fields
from jaxinput.recipes.detectors import AnchorDetector
from jaxinput.settings import Positive, Size, height_width, settings_of
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.labels import Pyramid
from jaxinput.transforms.policies import policy_transform
from jaxinput.transforms.resizes import Interpolation

_TARGETS = ("cls_targets_*", "box_targets_*")
_AUGMIX = (
    'insert(transforms.AugMix(policy="v0"), before="resize", modes="train") on a recipe without autoaugment_policy, '
    "which would augment a second time"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EfficientDet(AnchorDetector, Pyramid):
    """The defaults are D0's.

    Attributes:
        skip_crowd_during_training: Remove the instances marked `is_crowd` in training.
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
        **AnchorDetector.spellings,
        "use_augmix": _AUGMIX,
        "augmix_params": _AUGMIX + "; the three numbers are its width, depth and alpha",
        "heads": "include_mask=True for the segmentation head",
        "regenerate_source_id": "no setting: source_ids holds the record's index wherever the ids do not fit",
    }

    @property
    def _canvas(self) -> tuple[int, int]:
        return height_width(self.image_size)

    def validate(self) -> None:
        super().validate()
        self._layout().check_canvas(*self._canvas)

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, labelled = mode == "train", mode != "predict"
        resize = t.ScaleJitter(image_size=self.image_size, interpolation=self.interpolation)
        jitter = dataclasses.replace(
            resize, target_size=self.target_size, jitter_min=self.jitter_min, jitter_max=self.jitter_max
        )
        masks = t.ImageMasks(max_instances_per_image=self.max_instances_per_image, include_mask=self.include_mask)
        return [
            t.Decode(masks=self.include_mask or "masks" in self.keep, scaled=self.scaled_decoding),
            self._clean_boxes(mode),
            t.DropCrowds() if train and self.skip_crowd_during_training else None,
            t.GridMask() if train and self.grid_mask else None,
            policy_transform(self.autoaugment_policy) if train and self.autoaugment_policy else None,
            t.RandomFlip() if train and self.input_rand_hflip else None,
            jitter if train else resize,
            self._normalize(),
            t.Pad(image_size=self.image_size),
            t.Normalize(name="scale_range", mean_rgb=127.5, stddev_rgb=127.5) if self.scale_range else None,
            self._labeller() if labelled else None,
            t.GroundTruth() if labelled else None,
            masks if labelled else None,
            self._pad_instances(),
            t.Cast(dtype=self.dtype, keys=("image", "box_targets_*")),
            t.GlobalMeans() if labelled else None,
            self._layout(_TARGETS, _TARGETS if self.transpose_labels else ()),
        ]

    def _labeller(self) -> t.LabelAnchors:
        return t.LabelAnchors(**settings_of(self, Pyramid))

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return (
            "images",
            *_TARGETS,
            "mean_num_positives",
            "source_ids",
            "image_scales",
            "groundtruth_data",
            "image_masks",
        )

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        if self.include_mask and mode != "predict":
            require_fields(source, ["masks"], "include_mask=True", "Turn it off, or use a dataset with masks.")
