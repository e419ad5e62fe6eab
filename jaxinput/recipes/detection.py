"""Images with a padded table of their instances, for the detectors that match boxes in their loss."""

import dataclasses
from collections.abc import Iterable

from jaxinput import transforms as t
from jaxinput.ops.box_formats import Order
from jaxinput.recipes.base import Mode
from jaxinput.recipes.buckets import Buckets
from jaxinput.recipes.detection_styles import DetectionStyle
from jaxinput.recipes.fitting import require_one_of
from jaxinput.settings import Count, height_width
from jaxinput.source import Source
from jaxinput.transforms.base import Transform

_INSTANCE_FIELDS = ("masks", "keypoints", "quads")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detection(DetectionStyle):
    """`images`, `boxes` and `classes` for DETR, RT-DETR, YOLO and their like. Unused slots are 0; crowds are left out.

    `keep=` adds "masks", "keypoints" or "quads".

    Attributes:
        box_format, normalized_boxes: See `transforms.FormatBoxes`.
        mask_stride: `masks` have one sample for each square of this many pixels.
    """

    box_format: Order = "yxyx"
    normalized_boxes: bool = False
    mask_stride: Count = 1

    def validate(self) -> None:
        super().validate()
        self._layout().check_canvas(*height_width(self.image_size))

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, labelled = mode == "train", mode != "predict"
        flip = t.RandomFlip() if train and self.input_rand_hflip else None
        geometry = {"detr": self._detr, "rt_detr": self._rt_detr, "yolo": self._yolo}[self.style]
        return [
            t.Decode(masks="masks" in self.keep, scaled=self.scaled_decoding),
            self._clean_boxes(mode),
            t.DropCrowds(),
            *geometry(flip, train=train),
            t.DownsampleMasks(stride=self.mask_stride) if labelled and self.mask_stride > 1 else None,
            self._pad_instances(fill=0),
            t.FormatBoxes(box_format=self.box_format, normalized_boxes=self.normalized_boxes),
            t.Cast(dtype=self.dtype),
            self._layout(),
        ]

    def make_buckets(self, source: Source, mode: Mode) -> Buckets | None:
        if self.style != "detr" or (mode == "train" and not self.orientation_buckets):
            return None
        short, long = sorted(height_width(self.image_size))
        return Buckets.by_orientation(source, (short, long))

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        for key in _INSTANCE_FIELDS:
            if key in self.keep and mode != "predict":
                require_one_of(source, [key], self, mode)

    def _kept(self, mode: Mode = "train") -> tuple[str, ...]:
        return tuple(key for key in super()._kept(mode) if mode != "predict" or key not in _INSTANCE_FIELDS)
