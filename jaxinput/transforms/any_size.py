"""Steps for images that keep their own size."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinput import counters
from jaxinput.example import Example
from jaxinput.ops import canvases
from jaxinput.ops.deferred import Deferred, Expander
from jaxinput.settings import Count
from jaxinput.transforms.base import Map
from jaxinput.transforms.geometry import Interpolation, Pad, image_of, resized


@dataclasses.dataclass(frozen=True, kw_only=True)
class LimitSize(Map):
    """Shrinks an image whose longest side is above `max_side`, and counts it. Other images pass untouched."""

    name: str = "limit_size"
    max_side: Count = 2048
    interpolation: Interpolation = "antialias"

    def map(self, example: Example) -> Example:
        old = image_of(example).size
        if max(old) <= self.max_side:
            return example
        height, width = (int(canvases.shrunk(side, max(old), self.max_side)) for side in old)
        counters.count("images_shrunk", f"An image of {old[0]} x {old[1]} was shrunk to max_side={self.max_side}.")
        return resized(example, (height, width), self.interpolation, (0, 0), (height, width), limit=(height, width))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PadWithSizes(Pad):
    """`Pad`, which also gives the height and width before padding as `image_sizes`.

    Attributes:
        pixel_mask: Add `pixel_mask`, bool [H, W], which is true on the image and false on the padding.
    """

    pixel_mask: bool = False

    def outputs(self) -> tuple[str, ...]:
        return ("image_sizes", "pixel_mask") if self.pixel_mask else ("image_sizes",)

    def map(self, example: Example) -> Example:
        image = image_of(example)
        example = super().map({**example, "image": image})
        example["image_sizes"] = np.array(image.size, np.int32)
        if self.pixel_mask:
            example["pixel_mask"] = _PixelMask(example["image"].size, image.size)
        return example


class _PixelMask(Deferred):
    def __init__(self, canvas: tuple[int, int], extent: tuple[int, int]) -> None:
        self.shape, self.dtype, self.extent = canvas, np.dtype(bool), extent

    def write(self, out: np.ndarray) -> None:
        height, width = self.extent
        out[:height] = np.arange(self.shape[1]) < width
        out[height:] = False

    def compact(self, key: str, capacity: int) -> dict[str, Any]:
        return {f"{key}_extents": np.array(self.extent, np.int32)}

    def expander(self, key: str) -> Expander:
        return _ExpandMask(f"{key}_extents", self.shape, self.dtype)


@dataclasses.dataclass(frozen=True)
class _ExpandMask:
    part: str
    canvas: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, parts: Mapping[str, Any]) -> Any:
        extents = parts[self.part][:, :, None, None]
        xp = extents.__array_namespace__()
        rows, columns = xp.arange(self.canvas[0])[:, None], xp.arange(self.canvas[1])
        return ((rows < extents[:, 0]) & (columns < extents[:, 1])).astype(self.dtype)
