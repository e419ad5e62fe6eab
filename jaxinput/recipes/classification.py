"""Image classification: ImageNet's usual crops, or every image at its own size."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops import canvases
from jaxinput.recipes.base import Mode, require_fields
from jaxinput.recipes.buckets import Buckets
from jaxinput.recipes.images import ImageRecipe
from jaxinput.settings import Positive, Size, Threshold, height_width
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.resizes import Interpolation

_FOR_CROPS = ("area_range", "aspect_range", "crop_fraction")
_FOR_ANY_SIZE = ("max_side", "max_shapes", "size_multiple", "pixel_mask")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(ImageRecipe):
    """Gives `images`, and `labels` except in predict mode.

    Attributes:
        image_size: The crop: one side, or (height, width). With None, images keep their size and are padded to one
            of a few shapes, and `image_sizes` holds their heights and widths.
        area_range, aspect_range: Of the training crop; see `transforms.RandomResizedCrop`.
        crop_fraction: The share of the short side that the evaluation crop covers.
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
    interpolation: Interpolation = "antialias"
    channel_order: Literal["RGB", "BGR"] = "RGB"
    max_side: Annotated[int, msgspec.Meta(ge=1, le=2**16)] = 2048
    max_shapes: Annotated[int, msgspec.Meta(ge=1, le=32)] = 8
    size_multiple: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 32
    pixel_mask: bool = False

    spellings: ClassVar[Mapping[str, str]] = {
        **ImageRecipe.spellings,
        "scale": "area_range",
        "ratio": "aspect_range",
        "crop_pct": "crop_fraction",
        "crop_size": "image_size",
        "to_rgb": 'channel_order="RGB" or channel_order="BGR"',
        "num_classes": "no setting: the input does not depend on it, and source.class_names lists the classes",
    }

    def validate(self) -> None:
        super().validate()
        idle, needed = (_FOR_CROPS, "an image_size") if self.image_size is None else (_FOR_ANY_SIZE, "image_size=None")
        for name in self.changed_settings():
            if name in idle:
                raise ConfigError(f"{name} has no effect with image_size={self.image_size}. It needs {needed}.")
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
            return t.ResizedCenterCrop(image_size=size, interpolation=method, crop_fraction=self.crop_fraction)
        return t.RandomResizedCrop(
            image_size=size, interpolation=method, area_range=self.area_range, aspect_range=self.aspect_range
        )

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ("images",) if mode == "predict" else ("images", "labels")

    def make_buckets(self, source: Source, mode: Mode) -> Buckets | None:
        if self.image_size is not None:
            return None
        sizes = source.image_sizes()
        known = np.minimum(*sizes.T) > 0
        sizes = sizes[known].astype(np.int64) if known.any() else np.ones((1, 2), np.int64)
        longest = np.maximum(*sizes.T)
        giants = np.flatnonzero(longest > self.max_side)
        sizes[giants] = canvases.shrunk(sizes[giants], longest[giants, None], self.max_side)
        multiple = math.lcm(self.size_multiple, self.space_to_depth)
        chosen, shapes = canvases.choose(sizes, count=self.max_shapes, multiple=multiple)
        # An unreadable record stays in the plan, to fail or be skipped at its step, where most substitutes are.
        assignment = np.full(len(source), np.bincount(chosen).argmax(), np.int8)
        assignment[known] = chosen
        return Buckets.with_canvases(assignment, shapes)
