"""Steps that change values and leave every pixel in its place."""

import dataclasses
import functools

import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.ops.deferred import Deferred
from jaxinput.ops.image import DeferredImage
from jaxinput.settings import Channels, FloatName
from jaxinput.transforms.access import image_of, matching
from jaxinput.transforms.base import Map

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STDDEV = (58.395, 57.12, 57.375)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Normalize(Map):
    """(pixel - mean_rgb) / stddev_rgb, for pixels in 0..255. One number serves all three channels."""

    name: str = "normalize"
    mean_rgb: Channels = IMAGENET_MEAN
    stddev_rgb: Channels = IMAGENET_STDDEV

    def validate(self) -> None:
        if np.min(self.stddev_rgb) <= 0:
            raise ConfigError(f"stddev_rgb={self.stddev_rgb} must be positive. Use 1 to leave the scale alone.")

    def map(self, example: Example) -> Example:
        image = image_of(example)
        if not image.from_bytes and not image.normalized and np.min(self.stddev_rgb) > 2:
            note_fractional_pixels(image.pixels)
        return {**example, "image": image.toned(self._tone)}

    @functools.cached_property
    def _tone(self) -> np.ndarray:
        mean, stddev = np.broadcast_to(self.mean_rgb, 3), np.broadcast_to(self.stddev_rgb, 3)
        return np.array([1 / stddev, -mean / stddev, np.zeros(3)], np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cast(Map):
    """Rounds the fields that match `keys` (shell-style patterns) to `dtype`, ties to even.

    Attributes:
        dtype: A float type.
        keys: Shell-style patterns of the fields.
    """

    name: str = "cast"
    dtype: FloatName = "float32"
    keys: tuple[str, ...] = ("image",)

    def map(self, example: Example) -> Example:
        example, dtype = dict(example), np.dtype(self.dtype)
        for key in matching(self.keys, tuple(example)):
            value = example[key]
            if key == "image" and isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,):
                value = DeferredImage(value)
            if not isinstance(value, Deferred):
                example[key] = np.asarray(value).astype(dtype, copy=False)
            elif value.dtype != dtype:
                example[key] = value.astype(dtype)
        return example


def note_fractional_pixels(pixels: object) -> None:
    """Counts an array of float pixels that all lie in 0..1, and are not all black."""
    floats = isinstance(pixels, np.ndarray) and pixels.dtype.kind == "f" and pixels.ndim > 1 and pixels.size
    if floats and pixels[::16, ::16].max() <= 1 and 0 < pixels.max() <= 1:  # type: ignore[index,attr-defined]
        counters.count(
            "pixels_in_fractions",
            "The image's pixels lie in 0..1, but are taken as 0..255, so all would normalise to about the same value. "
            "Multiply them by 255, or give mean_rgb and stddev_rgb in 0..1.",
        )
