"""The resizes and augmentation of DETR, RT-DETR and YOLO, each from the decoded image to the normalised canvas."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from jaxinput import transforms as t
from jaxinput.recipes.detectors import Detector
from jaxinput.settings import Count, Natural, Probability, Size, height_width, refuse_unused
from jaxinput.transforms.affine import Degrees
from jaxinput.transforms.base import Transform

_OWN_SETTINGS = {
    "detr": ("pixel_mask", "orientation_buckets"),
    "yolo": ("degrees", "mixup", "mosaic_until_step", "partner_group"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetectionStyle(Detector):
    """The part of `Detection` that makes its pictures.

    Attributes:
        style: Whose resize and augmentation.
        image_size: The canvas. For "detr", the short side and the most that the long one may be.
        pixel_mask: For "detr": add `pixel_mask`, which is false on the padding.
        orientation_buckets: For "detr": train on landscape and portrait canvases, and not on a square.
        degrees, mixup, mosaic_until_step: For "yolo": the largest turn, the share of examples that are blended, and the
            first step without mosaics and blends.
        partner_group: For "yolo": see `transforms.Combine`. Blends take groups of twice the size.
    """

    style: Literal["detr", "rt_detr", "yolo"] = "yolo"
    image_size: Size = 640
    pixel_mask: bool = False
    orientation_buckets: bool = False
    degrees: Degrees = 0.0
    mixup: Probability = 0.0
    mosaic_until_step: Natural | None = None
    partner_group: Count | None = 4

    def validate(self) -> None:
        super().validate()
        for style in _OWN_SETTINGS.keys() - {self.style}:
            refuse_unused(self, _OWN_SETTINGS[style], f'with style="{self.style}". It needs style="{style}"')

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
