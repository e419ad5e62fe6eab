"""Image classification: ImageNet's usual crops, or every image at its own size."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
import numpy as np

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops import canvases
from jaxinput.recipes.base import Mode, require_fields
from jaxinput.recipes.buckets import Buckets, MaxShapes
from jaxinput.recipes.images import ImageRecipe
from jaxinput.recipes.timm_configs import timm_settings
from jaxinput.settings import Positive, Size, Threshold, height_width, refuse_unused
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.resizes import Interpolation

_FOR_CROPS = ("area_range", "aspect_range", "crop_fraction", "crop_pct", "crop_mode")
_FOR_ANY_SIZE = ("max_side", "max_shapes", "size_multiple", "pixel_mask")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(ImageRecipe):
    """Gives `images`, and `labels` except in predict mode.

    Attributes:
        image_size: The crop: one side, or (height, width). With None, images keep their size and are padded to one
            of a few shapes, and `image_sizes` holds their heights and widths.
        area_range, aspect_range: Of the training crop; see `transforms.RandomResizedCrop`.
        crop_fraction: The share of the short side that the evaluation crop covers.
        crop_pct, crop_mode: As in timm, whose `crop_pct` is `crop_fraction` with the resized side rounded down.
        interpolation: Of every resize; see `transforms.Squeeze`.
        channel_order: Of `images`. `mean_rgb` and `stddev_rgb` are in RGB order either way.
        max_side: Without `image_size`, larger images are shrunk to this longest side.
        max_shapes: The most padded shapes, and so the most times that a step is compiled.
        size_multiple: Divides the sides of every padded shape.
        pixel_mask: Add `pixel_mask`, bool [B, H, W], which is false on the padding.
    """

    image_size: Size | None = 224
    area_range: tuple[Threshold, Threshold] = (0.08, 1.0)
    aspect_range: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    crop_fraction: Threshold = 0.875
    crop_pct: Threshold | None = None
    crop_mode: Literal["center", "squash"] = "center"
    interpolation: Interpolation = "antialias"
    channel_order: Literal["RGB", "BGR"] = "RGB"
    max_side: Annotated[int, msgspec.Meta(ge=1, le=2**16)] = 2048
    max_shapes: MaxShapes = 8
    size_multiple: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 32
    pixel_mask: bool = False

    spellings: ClassVar[Mapping[str, str]] = {
        **ImageRecipe.spellings,
        "scale": "area_range",
        "ratio": "aspect_range",
        "crop_size": "image_size",
        "to_rgb": 'channel_order="RGB" or channel_order="BGR"',
        "num_classes": "no setting: the input does not depend on it, and source.class_names lists the classes",
    }

    @classmethod
    def from_timm(cls, config: Mapping[str, Any], **settings: Any) -> Self:
        """The recipe that a timm checkpoint expects, from its `config.json` or the `pretrained_cfg` in that."""
        return cls(**timm_settings(config) | settings)

    def validate(self) -> None:
        super().validate()
        if {"crop_pct", "crop_fraction"} <= self.changed_settings().keys():
            raise ConfigError("crop_pct and crop_fraction both set the evaluation crop. Give one of them.")
        idle, needed = (_FOR_CROPS, "an image_size") if self.image_size is None else (_FOR_ANY_SIZE, "image_size=None")
        refuse_unused(self, idle, f"with image_size={self.image_size}. It needs {needed}")
        if self.image_size is not None:
            self._layout().check_canvas(*height_width(self.image_size))

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        if mode != "predict" and not self._edits and source.unread_labels():  # An added transform may label it.
            require_fields(source, ["label"], type(self).__name__, "")

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, any_size = mode == "train", self.image_size is None
        return [
            t.Decode(scaled=self.scaled_decoding),
            self._resize(train),
            t.RandomFlip() if train and self.input_rand_hflip else None,
            self._normalize(),
            t.PadWithSizes(pixel_mask=self.pixel_mask) if any_size else None,
            t.Cast(dtype=self.dtype),
            t.RequireLabel() if mode != "predict" else None,
            t.ToBGR() if self.channel_order == "BGR" else None,
            self._layout(),
        ]

    def _resize(self, train: bool) -> Transform:
        size, method = self.image_size, self.interpolation
        if size is None:
            return t.LimitSize(max_side=self.max_side, interpolation=method)
        if not train:
            return t.ResizedCenterCrop(
                image_size=size,
                interpolation=method,
                crop_fraction=self.crop_pct or self.crop_fraction,
                rounding="timm" if self.crop_pct else "torchvision",
                squash=self.crop_mode == "squash",
            )
        return t.RandomResizedCrop(
            image_size=size, interpolation=method, area_range=self.area_range, aspect_range=self.aspect_range
        )

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ("images",) if mode == "predict" else ("images", "labels")

    def make_buckets(self, source: Source, mode: Mode) -> Buckets | None:
        if self.image_size is not None:
            return None
        return Buckets.by_size(
            source, self._limited, self.max_shapes, math.lcm(self.size_multiple, self.space_to_depth)
        )

    def _limited(self, sizes: np.ndarray) -> np.ndarray:
        longest = np.maximum(*sizes.T)
        giants = np.flatnonzero(longest > self.max_side)
        sizes[giants] = canvases.shrunk(sizes[giants], longest[giants, None], self.max_side)
        return sizes
