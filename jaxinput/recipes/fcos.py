"""FCOS's input."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops import locations
from jaxinput.recipes.base import Mode
from jaxinput.recipes.buckets import Buckets
from jaxinput.recipes.detectors import Detector
from jaxinput.settings import Count, Size, height_width, settings_of
from jaxinput.source import Source
from jaxinput.transforms.anchor_free import Locations
from jaxinput.transforms.base import Transform


@dataclasses.dataclass(frozen=True, kw_only=True)
class FCOS(Detector, Locations):
    """FCOS's images and per-location targets, with `boxes` and `classes` that are padded with 0.

    Attributes:
        image_size: The canvas of landscape images. Portrait ones have it turned, and steps of their own.
        short_sides, max_side: Training draws one of the short sides, and evaluation takes the greatest. The image is
            scaled less if it would pass `max_side` or the canvas.
    """

    image_size: Size = (800, 1344)
    short_sides: tuple[Count, ...] = (800,)
    max_side: Count = 1333

    def validate(self) -> None:
        super().validate()
        self._layout().check_canvas(*height_width(self.image_size))

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, labelled = mode == "train", mode != "predict"
        sides = self.short_sides if train else tuple(sorted(self.short_sides)[-1:])
        return [
            t.Decode(masks="masks" in self.keep, scaled=self.scaled_decoding),
            self._clean_boxes(mode),
            t.DropCrowds(),
            t.RandomFlip() if train and self.input_rand_hflip else None,
            t.MultiScale(short_sides=sides, max_side=self.max_side),
            self._normalize(),
            t.PadWithSizes(),
            t.LabelLocations(**settings_of(self, Locations)) if labelled else None,
            self._pad_instances(fill=0),
            t.Cast(dtype=self.dtype),
            t.GlobalMeans() if labelled else None,
            self._layout(("*_targets_*",)),
        ]

    def make_buckets(self, source: Source, mode: Mode) -> Buckets:
        height, width = height_width(self.image_size)
        if height == width:
            return Buckets.with_canvases(np.zeros(len(source), np.int8), [(height, width)])
        return Buckets.by_orientation(source, (min(height, width), max(height, width)))

    def decode_boxes(self, distances: Any, canvas: tuple[int, int]) -> Any:
        """[..., A, 4] box targets or predictions as boxes in the pixels of a canvas of (height, width).

        The levels must be flattened and joined in order. It works in NumPy and JAX.
        """
        for each in self.transforms("train"):
            if isinstance(each, t.LabelLocations):
                return locations.decode(distances, each.locations_for((canvas[0], canvas[1])).boxes)
        raise ConfigError("decode_boxes takes its locations from LabelLocations, and this recipe's list has none.")
