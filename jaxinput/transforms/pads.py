"""Transforms that put the image on a canvas."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, geometry_of, noted
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.deferred import Deferred, Expander
from jaxinput.ops.picture import Size as Shape
from jaxinput.ops.warp import Warp
from jaxinput.settings import Colour, Size, height_width
from jaxinput.transforms.access import image_of
from jaxinput.transforms.resizes import Resize
from jaxinput.transforms.warping import Deterministic


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pad(Deterministic):
    """Puts the image at the top left of a canvas.

    Attributes:
        image_size: The canvas. By default it is that of the example's size bucket.
        fill: A grey level or RGB in 0..255, which is normalised like the pixels. By default the padding is 0 as the
            image stands: black before `Normalize`, and the mean colour after it.
    """

    name: str = "pad"
    image_size: Size | None = None
    fill: Colour | None = None

    def validate(self) -> None:
        height_width(self.image_size or 1)

    @property
    def output_size(self) -> Shape | None:
        return height_width(self.image_size) if self.image_size else None

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        canvas = self.output_size or geometry_of(example).canvas
        if canvas is None:
            raise ConfigError("Pad needs an image_size, unless its recipe has size buckets.")
        if size[0] > canvas[0] or size[1] > canvas[1]:
            raise DataError(
                f"The image is {size[0]} x {size[1]} when it reaches Pad, and does not fit the canvas of "
                f"{canvas[0]} x {canvas[1]}. Resize or crop it in an earlier step."
            )
        return Warp(size, (parts.Pad(size, canvas, (0, 0), self.fill),))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Letterbox(Resize, Deterministic):
    """Scales the whole image to fit `image_size`, and centres it there. Adds `image_scales` and `image_info`.

    Attributes:
        fill: As in `Pad`.
        scale_up: Also enlarge an image that is smaller than the canvas.
        round_up: Round the scaled sides up, as Ultralytics does in validation, and not to the nearest pixel.
    """

    fill: Colour | None = 114.0
    scale_up: bool = True
    round_up: bool = False

    @property
    def output_size(self) -> Shape:
        return height_width(self.image_size)

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        canvas = self.output_size
        scale = min(canvas[0] / size[0], canvas[1] / size[1], np.inf if self.scale_up else 1)
        new = max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
        if self.round_up:
            new = min(math.ceil(size[0] * scale), canvas[0]), min(math.ceil(size[1] * scale), canvas[1])
        top, left = (canvas[0] - new[0]) // 2, (canvas[1] - new[1]) // 2
        warp = Warp(size).resize(new, self.interpolation).pad(canvas, top, left, fill=self.fill)
        return warp._replace(reported_scale=np.float32(1 / scale), reported_size=(top + new[0], left + new[1]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PadWithSizes(Pad):
    """`Pad`, which also gives the height and width before padding as `image_sizes`.

    Attributes:
        pixel_mask: Add `pixel_mask`, bool [H, W], which is true on the image and false on the padding.
    """

    pixel_mask: bool = False

    makes_targets: ClassVar[bool] = True

    def outputs(self) -> tuple[str, ...]:
        return ("image_sizes", "pixel_mask") if self.pixel_mask else ("image_sizes",)

    def map(self, example: Example) -> Example:
        image = image_of(example)
        example = super().map({**example, "image": image})
        example = noted(example, labelled_by=self.name)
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
