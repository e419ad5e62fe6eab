"""Steps that move pixels, with boxes and masks following."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, require, select_instances
from jaxinput.ops import boxes as box_ops
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.sampling import Method
from jaxinput.settings import Positive, Probability, Size, height_width
from jaxinput.transforms.base import Map, RandomMap

Interpolation = Literal["half_pixel", "legacy", "antialias"]
_f32 = np.float32


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomFlip(RandomMap):
    """Mirrors the image left to right."""

    name: str = "flip"
    probability: Probability = 0.5

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        if rng.random() >= self.probability:
            return example
        example = edited(example, lambda picture: picture.flipped())
        if "boxes" in example:
            example["boxes"] = box_ops.flip(boxes_of(example), example["image"].size[1])
        return example


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaleJitter(RandomMap):
    """Fits the image into a randomly scaled frame, and cuts a random window of at most `image_size` from it.

    The frame is `target_size` (by default `image_size`) times a draw from [jitter_min, jitter_max). With both
    at 1 and no `target_size`, nothing is random. Boxes are limited to the window's last pixel, and those left
    without area are dropped. Adds `image_scales`, which leads from output pixels back to the original's, and
    `image_info`: the scaled height and width, that factor, and the original height and width.
    """

    name: str = "resize"
    image_size: Size
    target_size: Size | None = None
    jitter_min: Positive = 1.0
    jitter_max: Positive = 1.0
    interpolation: Interpolation = "half_pixel"

    def validate(self) -> None:
        frame = max(height_width(self.target_size or self.image_size) + height_width(self.image_size))
        if self.jitter_min > self.jitter_max:
            raise ConfigError(f"jitter_min={self.jitter_min} is above jitter_max={self.jitter_max}. Swap them.")
        if frame * self.jitter_max > 2**24:
            raise ConfigError(f"jitter_max={self.jitter_max} is too large: it is a factor, such as 2.0.")

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        # Every step is float32 and truncates, as in the references: 461 x 614 into 512 must give 384 x 511.
        draw, down, across = rng.random(3).tolist()
        jitter = _f32(self.jitter_min + draw * (self.jitter_max - self.jitter_min))
        window = height_width(self.image_size)
        target = height_width(self.target_size) if self.target_size else window
        height, width = image_of(example).size
        scale = min(_f32(max(int(jitter * target[0]), 1)) / height, _f32(max(int(jitter * target[1]), 1)) / width)
        size = max(int(scale * height), 1), max(int(scale * width), 1)
        offset = (
            int(_f32(down) * max(size[0] - window[0], 0)),
            int(_f32(across) * max(size[1] - window[1], 0)),
        )
        example = resized(example, size, self.interpolation, offset, window, limit=(window[0] - 1, window[1] - 1))
        example["image_scales"] = 1 / scale
        example["image_info"] = np.array((scale * height, scale * width, 1 / scale, height, width), _f32)
        return example


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitLongSide(Map):
    """Scales the image to fit `image_size`, rounding its sides to the nearest pixel. Adds `image_scales`."""

    name: str = "resize"
    image_size: Size
    interpolation: Interpolation = "half_pixel"

    def validate(self) -> None:
        height_width(self.image_size)

    def map(self, example: Example) -> Example:
        frame, (height, width) = height_width(self.image_size), image_of(example).size
        scale = min(_f32(frame[0]) / height, _f32(frame[1]) / width)
        size = max(round(scale * height), 1), max(round(scale * width), 1)
        example = resized(example, size, self.interpolation, (0, 0), size, limit=size)
        example["image_scales"] = _f32(height) / size[0]
        return example


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pad(Map):
    """Puts the image at the top left of a canvas of zeros. After `Normalize`, that is the mean colour.

    Without `image_size`, the canvas is the example's `_canvas`, which its size bucket supplies.
    """

    name: str = "pad"
    image_size: Size | None = None

    def validate(self) -> None:
        height_width(self.image_size or 1)

    def map(self, example: Example) -> Example:
        canvas = height_width(self.image_size) if self.image_size else example.get("_canvas")
        if canvas is None:
            raise ConfigError("Pad needs an image_size, unless its recipe has size buckets.")
        size = image_of(example).size
        if size[0] > canvas[0] or size[1] > canvas[1]:
            raise DataError(
                f"The image is {size[0]} x {size[1]} when it reaches Pad, and does not fit the canvas of "
                f"{canvas[0]} x {canvas[1]}. Resize or crop it in an earlier step."
            )
        return edited(example, lambda picture: picture.padded(*canvas))


def image_of(example: Example) -> DeferredImage:
    return DeferredImage.of(require(example, "image", "An image transform"))


def boxes_of(example: Example) -> np.ndarray:
    """The example's boxes as the kernels take them, whatever a user's step has made of them."""
    boxes = np.array(require(example, "boxes", "A detector"), np.float64, order="C")
    if boxes.size and (boxes.ndim != 2 or boxes.shape[1] != 4):
        raise DataError(f"`boxes` must be [N, 4], (ymin, xmin, ymax, xmax), but it is {list(boxes.shape)}.")
    return boxes.reshape(-1, 4)


def edited(example: Example, edit: Callable[[Any], Any]) -> Example:
    """A new example, with one edit of a `Picture` made to the image and to any masks."""
    image = image_of(example)
    example = {**example, "image": edit(image)}
    if "masks" in example:
        example["masks"] = edit(DeferredMasks.of(example["masks"], image.size))
    return example


def resized(
    example: Example,
    size: tuple[int, int],
    method: Method,
    offset: tuple[int, int],
    window: tuple[int, int],
    *,
    limit: tuple[int, int],
) -> Example:
    """A new example, resized to `size` and cut to `window` at `offset`.

    Boxes are limited to [0, limit], and instances left without area are dropped.
    """
    old = image_of(example).size
    example = edited(example, lambda picture: picture.resized(*size, method).cropped(*offset, *window))
    if "boxes" not in example:
        return example
    boxes = box_ops.rescale(boxes_of(example), old, size, offset)
    example["boxes"], kept, _ = box_ops.clip(boxes, float(limit[0]), float(limit[1]))
    return example if len(kept) == len(boxes) else select_instances(example, kept)
