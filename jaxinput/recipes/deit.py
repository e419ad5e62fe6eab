"""DeiT's training recipe, which most classifiers since have taken over."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import ClassVar

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.recipes.base import Mode
from jaxinput.recipes.classification import Classification
from jaxinput.recipes.fitting import require_one_of
from jaxinput.settings import Count, Probability
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.resizes import Interpolation
from jaxinput.transforms.timm_rand_augment import Magnitude


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeiT(Classification):
    """`Classification` with RandAugment, random erasing, MixUp and CutMix. Training also gives `soft_labels`.

    Attributes:
        num_classes: The length of `soft_labels`.
        label_smoothing: The share of their weight that is spread over all classes.
        magnitude: Of RandAugment, in 0..10.
        erase_probability: The share of images that get a rectangle of noise.
        mix_probability: The share that are mixed with another row of the batch.
    """

    interpolation: Interpolation = "bicubic"
    num_classes: Count = 1000
    label_smoothing: Probability = 0.1
    magnitude: Magnitude = 9.0
    erase_probability: Probability = 0.25
    mix_probability: Probability = 1.0

    spellings: ClassVar[Mapping[str, str]] = {
        **Classification.spellings,
        "smoothing": "label_smoothing",
        "reprob": "erase_probability",
        "re_prob": "erase_probability",
        "mixup_prob": "mix_probability",
    }

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        if mode != "train":
            return super().make_transforms(mode)
        mean = self.mean_rgb if isinstance(self.mean_rgb, tuple) else (self.mean_rgb,) * 3
        red, green, blue = (min(max(round(level), 0), 255) for level in mean)
        return [
            t.Decode(scaled=self.scaled_decoding),
            self._resize(train=True),
            t.RandomFlip() if self.input_rand_hflip else None,
            t.TimmRandAugment(magnitude=self.magnitude, fill=(red, green, blue)),
            self._normalize(),
            t.RandomErasing(probability=self.erase_probability, area_range=(0.02, 1 / 3), fill="noise"),
            t.Cast(dtype=self.dtype),
            t.RequireLabel(),
            t.SoftLabels(num_classes=self.num_classes, smoothing=self.label_smoothing),
            *([t.DrawMix(probability=self.mix_probability), t.MixRows()] if self.mix_probability else []),
            t.ToBGR() if self.channel_order == "BGR" else None,
            self._layout(),
        ]

    def validate(self) -> None:
        if self.image_size is None:
            raise ConfigError("DeiT mixes images of one size. Give an image_size, or use Classification.")
        super().validate()

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        if mode != "predict":
            require_one_of(source, ("label",), self, mode)
        if mode == "train" and (count := max(source.class_names, default=0) + 1) > self.num_classes:
            raise ConfigError(f"The dataset's labels reach {count - 1}. Give num_classes={count}.")
