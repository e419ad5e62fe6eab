"""A label for each pixel: semantic segmentation, panoptic segmentation and depth."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import ClassVar, Literal

from jaxinput import transforms as t
from jaxinput.recipes.base import Mode
from jaxinput.recipes.buckets import Buckets, MaxShapes
from jaxinput.recipes.fitting import require_one_of
from jaxinput.recipes.images import ImageRecipe
from jaxinput.recipes.pixel_tasks import FIELDS, PixelTask
from jaxinput.settings import Count, Positive, Size, Threshold, height_width, refuse_unused
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.resizes import Interpolation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segmentation(ImageRecipe, PixelTask):
    """Gives `images` and, by `task`, `label_maps`, or `segment_maps` and `segment_classes`, or `depths`.

    Attributes:
        image_size: The training crop, and the canvas of "fit" and "squeeze".
        resize: "short_side" scales that side to `short_side`, and evaluates whole images in a few padded shapes.
            "squeeze" trains alike, and evaluates images stretched to the canvas. "fit" scales them to fit it.
        short_side: By default the canvas's. The long side is at most `max_side`, or four times that.
        jitter_min, jitter_max: The range of the random factor of the scale, in training.
        max_shapes: The most padded shapes in evaluation by "short_side". Their sides are multiples of 32.
        max_class_share: See `transforms.RandomCrop`. 1 takes any window.
    """

    image_size: Size = 512
    resize: Literal["short_side", "squeeze", "fit"] = "short_side"
    short_side: Count | None = None
    max_side: Count | None = None
    jitter_min: Positive = 0.5
    jitter_max: Positive = 2.0
    interpolation: Interpolation = "antialias"
    max_shapes: MaxShapes = 4
    max_class_share: Threshold = 0.75

    spellings: ClassVar[Mapping[str, str]] = {
        **ImageRecipe.spellings,
        "crop_size": "image_size",
        "cat_max_ratio": "max_class_share",
        "do_reduce_labels": "reduce_zero_label",
        "ignore_index": "ignore_value for the batch, and ignored_labels for the stored maps",
    }

    def validate(self) -> None:
        super().validate()
        self._layout().check_canvas(*height_width(self.image_size))
        if self.resize == "fit":
            refuse_unused(self, ("short_side", "max_side", "max_class_share"), 'with resize="fit"')

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, (labels, targets) = mode == "train", (None, None) if mode == "predict" else self._labelling()
        share = self.max_class_share if self.task == "semantic" else 1.0
        return [
            t.Decode(scaled=self.scaled_decoding),
            labels,
            self._resize(train),
            t.RandomCrop(image_size=self.image_size, max_class_share=share) if train and self.resize != "fit" else None,
            t.RandomFlip() if train and self.input_rand_hflip else None,
            self._normalize(),
            t.Pad(image_size=self.image_size if train or self.resize != "short_side" else None),
            t.Cast(dtype=self.dtype),
            targets,
            self._layout(),
        ]

    def _resize(self, train: bool) -> Transform:
        low, high = (self.jitter_min, self.jitter_max) if train else (1.0, 1.0)
        size, method = self.image_size, self.interpolation
        if self.resize == "fit":
            return t.ScaleJitter(image_size=size, jitter_min=low, jitter_max=high, interpolation=method)
        if self.resize == "squeeze" and not train:
            return t.Squeeze(image_size=size, interpolation=method)
        short = self.short_side or min(height_width(size))
        long = self.max_side or 4 * short
        return t.ScaleShortSide(short_side=short, max_side=long, jitter_min=low, jitter_max=high, interpolation=method)

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ("images",)

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        if mode != "predict":
            require_one_of(source, FIELDS[self.task], self, mode)

    def make_buckets(self, source: Source, mode: Mode) -> Buckets | None:
        resize = next((each for each in self.transforms(mode) if isinstance(each, t.ScaleShortSide)), None)
        if mode == "train" or resize is None:
            return None
        return Buckets.by_size(source, resize.sizes, self.max_shapes, math.lcm(32, self.space_to_depth))
