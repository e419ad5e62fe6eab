"""Images with a padded table of their instances, for the detectors that match boxes in their loss."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops.box_formats import Order
from jaxinput.recipes.base import Mode
from jaxinput.recipes.buckets import Buckets
from jaxinput.recipes.detectors import Detector
from jaxinput.recipes.fitting import require_one_of
from jaxinput.settings import Count, Natural, Probability, Size, height_width
from jaxinput.source import Source
from jaxinput.transforms.affine import Degrees
from jaxinput.transforms.base import Transform

_INSTANCE_FIELDS = ("masks", "keypoints", "quads")
_OWN_SETTINGS = {
    "detr": ("pixel_mask", "orientation_buckets"),
    "yolo": ("degrees", "mixup", "mosaic_until_step", "partner_group"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detection(Detector):
    """`images`, `boxes` and `classes` for DETR, RT-DETR, YOLO and their like. Unused slots are 0; crowds are left out.

    `keep=` adds "masks", "keypoints" or "quads".

    Attributes:
        style: Whose resize and augmentation.
        image_size: The canvas. For "detr", the short side and the most that the long one may be.
        box_format, normalized_boxes: See `transforms.FormatBoxes`.
        mask_stride: `masks` have one sample for each square of this many pixels.
        pixel_mask: For "detr": add `pixel_mask`, which is false on the padding.
        orientation_buckets: For "detr": train on landscape and portrait canvases, and not on a square.
        degrees, mixup, mosaic_until_step: For "yolo": the largest turn, the share of examples that are blended, and the
            first step without mosaics and blends.
        partner_group: For "yolo": see `transforms.Combine`. Blends take groups of twice the size.
    """

    style: Literal["detr", "rt_detr", "yolo"] = "yolo"
    image_size: Size = 640
    box_format: Order = "yxyx"
    normalized_boxes: bool = False
    mask_stride: Count = 1
    pixel_mask: bool = False
    orientation_buckets: bool = False
    degrees: Degrees = 0.0
    mixup: Probability = 0.0
    mosaic_until_step: Natural | None = None
    partner_group: Count | None = 4

    def validate(self) -> None:
        super().validate()
        self._layout().check_canvas(*height_width(self.image_size))
        for style, names in _OWN_SETTINGS.items():
            for name in sorted(self.changed_settings().keys() & names) if style != self.style else ():
                raise ConfigError(f'{name} is for style="{style}", not "{self.style}". Insert a transform instead.')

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

    def _detr(self, flip: Transform | None, *, train: bool) -> Iterable[Transform | None]:
        short, long = sorted(height_width(self.image_size))
        sides = tuple(max(short * share // 25, 1) for share in range(15 if train else 25, 26))
        yield flip
        yield t.RandomSizeCrop() if train else None
        yield t.MultiScale(short_sides=sides, max_side=long)
        yield self._normalize()
        square = train and not self.orientation_buckets
        yield t.PadWithSizes(image_size=long if square else None, pixel_mask=self.pixel_mask)

    def _rt_detr(self, flip: Transform | None, *, train: bool) -> Iterable[Transform | None]:
        yield t.PhotometricDistort() if train else None
        yield flip
        yield (t.RandomZoomCrop if train else t.Squeeze)(image_size=self.image_size, interpolation="antialias")
        yield t.DropSmallBoxes(min_side=1) if train else None
        yield self._normalize()

    def _yolo(self, flip: Transform | None, *, train: bool) -> Iterable[Transform | None]:
        size, group, until = height_width(self.image_size), self.partner_group, self.mosaic_until_step
        if train:
            yield t.FitLongSide(name="fit", image_size=size)
            yield t.YoloMosaic(image_size=(2 * size[0], 2 * size[1]), partner_group=group, until_step=until)
            least = 0.01 if "masks" in self.keep or "quads" in self.keep else 0.1
            view = {"degrees": self.degrees, "scale_range": (0.5, 1.5), "translate": 0.1, "min_visibility": least}
            yield t.RandomAffine(name="resize", image_size=size, fit=False, **view)  # type: ignore[arg-type]
            yield t.DropSmallBoxes(min_side=2, max_aspect=100)
            if self.mixup:
                yield t.BoxMixUp(probability=self.mixup, partner_group=group and 2 * group, until_step=until)
            yield from (t.RandomHSV(), flip)
        else:
            yield t.Letterbox(image_size=size, round_up=True)
        yield self._normalize()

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
