"""The input of Mask R-CNN and Faster R-CNN, as in tensorflow/tpu and Google's MLPerf submissions."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops.anchors import Anchors
from jaxinput.ops.box_coding import BoxCoder
from jaxinput.recipes.base import Mode, require_fields
from jaxinput.recipes.buckets import Buckets
from jaxinput.recipes.detectors import AnchorDetector
from jaxinput.settings import Count, Positive, Size, height_width, settings_of
from jaxinput.source import Source
from jaxinput.transforms.base import Batch, Transform
from jaxinput.transforms.head_targets import MaskSide, SplitGroundTruth
from jaxinput.transforms.proposals import RPN_BOX_CODER, Proposals
from jaxinput.transforms.resizes import Interpolation

_TARGETS = ("score_targets_*", "box_targets_*")
#: Each resize's transform, whose default `image_size` is the recipe's.
_RESIZES: Mapping[str, Any] = {
    "square": t.SquareCrop,
    "fit": t.FitInside,
    "short_crop": t.ShortSideCrop,
    "short_long": t.FitShortLong,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskRCNN(AnchorDetector, Proposals):
    """The input of Mask R-CNN and Faster R-CNN: images, proposal targets, and the heads' ground truth.

    Attributes:
        jitter_min, jitter_max: The range of the random factor of the scale in training.
        interpolation: As in `transforms.ScaleJitter`.
        skip_crowd_during_training: Remove the instances marked `is_crowd` in training.
        resize: "square" scales the long side to the canvas, with jitter. "fit" fits the image into `image_size`.
            "short_crop" scales the short side, with jitter, and cuts the long one. "short_long" scales as far as
            both sides' limits allow.
        image_size: The canvas; by default 1024, 1024, 1408 and (832, 1344) for those four. "fit" rounds it up to a
            multiple of 2 ** max_level. The last two turn it for portrait images, which then have their own steps.
        short_side_image_size, long_side_max_image_size: The sides for "short_crop" and "short_long".
        use_category: If off, every class is 1.
        include_mask: If off, no mask is decoded and `cropped_gt_masks` is absent, which is Faster R-CNN's input.
        gt_mask_size: The side of a cropped mask, without its border.
        flat_targets: One row of targets per anchor, in place of grids. By default, for "short_long" only.
    """

    resize: Literal["square", "fit", "short_crop", "short_long"] = "square"
    image_size: Size | None = None
    short_side_image_size: Count = 800
    long_side_max_image_size: Count = 1333
    jitter_min: Positive = 1.0
    jitter_max: Positive = 1.0
    interpolation: Interpolation = "legacy"
    skip_crowd_during_training: bool = True
    use_category: bool = True
    include_mask: bool = True
    gt_mask_size: MaskSide = 112
    flat_targets: bool | None = None

    spellings: ClassVar[Mapping[str, str]] = {
        **AnchorDetector.spellings,
        "style": "no setting: a batch has the keys of both styles",
        "jitter": "jitter_min and jitter_max",
        "use_instance_mask": "include_mask",
        "mask_crop_size": "gt_mask_size",
        "matched_threshold": "rpn_positive_overlap",
        "unmatched_threshold": "rpn_negative_overlap",
        "replicas_per_worker": "no setting: a whole global batch has one orientation",
        "eval_samples": "no setting: evaluation gives each record once, and `valid` marks the padding",
    }
    box_coder: ClassVar[BoxCoder] = RPN_BOX_CODER

    @property
    def canvases(self) -> tuple[tuple[int, int], ...]:
        """The (height, width) that images can have: one, or the landscape and the portrait canvas."""
        height, width = height_width(self._size)
        if self.resize == "fit":
            stride = 2**self.max_level
            return ((height + -height % stride, width + -width % stride),)
        return ((height, width),) if height == width else ((height, width), (width, height))

    @property
    def _canvas(self) -> tuple[int, int]:
        return self.canvases[0]

    def decode_boxes(self, targets: Any, anchors: Anchors | None = None) -> Any:
        if anchors is None and len(self.canvases) > 1 and self._labelling[1] is None:
            raise ConfigError(
                "Landscape and portrait batches have different anchors. Pass the batch's: "
                "decode_boxes(targets, recipe.anchors_for(canvas)), with its canvas from recipe.canvases."
            )
        return super().decode_boxes(targets, anchors)

    def _scales(self, batch: Batch) -> Any:
        return batch["image_info"][:, 2, None, None]

    def validate(self) -> None:
        super().validate()
        self.check_strides(*self.canvases[0])
        self._layout().check_canvas(*self.canvases[0])
        if self.resize in ("fit", "short_long") and (self.jitter_min, self.jitter_max) != (1, 1):
            raise ConfigError(f'resize="{self.resize}" has no scale jitter. Use resize="square" or "short_crop".')
        sides = self.short_side_image_size, self.long_side_max_image_size
        if self.resize in ("square", "fit") and sides != (800, 1333):
            raise ConfigError(
                f'resize="{self.resize}" goes by image_size alone. For short_side_image_size and '
                'long_side_max_image_size, use resize="short_long" or "short_crop".'
            )

    @property
    def _size(self) -> Size:
        return self.image_size or _RESIZES[self.resize].image_size

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, labelled, keep_masks = mode == "train", mode != "predict", "masks" in self._kept()
        masked = labelled and self.include_mask
        count = self.max_instances_per_image
        crops = t.CropMasks(gt_mask_size=self.gt_mask_size, max_instances_per_image=count, keep_masks=keep_masks)
        return [
            t.Decode(masks=masked or keep_masks, scaled=self.scaled_decoding),
            self._clean_boxes(mode),
            None if self.use_category else t.MergeClasses(),
            t.DropCrowds() if train and self.skip_crowd_during_training else None,
            t.RandomFlip() if train and self.input_rand_hflip else None,
            self._resize(train),
            self._normalize(),
            t.Pad(image_size=self.canvases[0] if len(self.canvases) == 1 else None),
            self._labeller() if labelled else None,
            crops if masked else None,
            t.GroundTruth(),
            SplitGroundTruth() if labelled else None,
            self._pad_instances(),
            t.Cast(dtype=self.dtype),
            self._layout(_TARGETS, _TARGETS if self.transpose_labels else ()),
        ]

    def _resize(self, train: bool) -> Transform:
        settings: dict[str, Any] = {"image_size": self._size, "interpolation": self.interpolation}
        if train and self.resize in ("square", "short_crop"):
            settings |= {"jitter_min": self.jitter_min, "jitter_max": self.jitter_max}
        if self.resize in ("short_crop", "short_long"):
            settings["short_side_image_size"] = self.short_side_image_size
            settings["long_side_max_image_size"] = self.long_side_max_image_size
        return _RESIZES[self.resize](**settings)

    def _labeller(self) -> t.LabelProposals:
        flat = self.resize == "short_long" if self.flat_targets is None else self.flat_targets
        return t.LabelProposals(**settings_of(self, Proposals), flat_targets=flat)

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return (
            "images",
            "image_info",
            "source_ids",
            *_TARGETS,
            "gt_boxes",
            "gt_classes",
            "groundtruth_data",
            "cropped_gt_masks",
        )

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        if self.include_mask and mode != "predict":
            way_out = "Set include_mask=False (the preset faster_rcnn), or use a dataset with masks."
            require_fields(source, ["masks"], "MaskRCNN", way_out)

    def make_buckets(self, source: Source, mode: Mode) -> Buckets | None:
        return Buckets.by_orientation(source, self._canvas) if len(self.canvases) > 1 else None
