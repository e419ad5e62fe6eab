"""An example's fields as the transforms need them, whatever a source or a user's function has made of them."""

import fnmatch
import functools

import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import Example, geometry_of, require
from jaxinput.fields import STANDARD, Kind
from jaxinput.ops.image import DeferredImage


def image_of(example: Example) -> DeferredImage:
    if type(image := example.get("image")) is DeferredImage:
        return image
    return DeferredImage.of(require(example, "image", "An image transform"))


def boxes_of(example: Example) -> np.ndarray:
    """A float64 [N, 4] copy."""
    boxes = np.array(require(example, "boxes", "A detector"), np.float64, order="C")
    if boxes.shape[1:] == (4,):
        return boxes
    if boxes.size:
        raise DataError(f"`boxes` must be [N, 4], (ymin, xmin, ymax, xmax), but it is {list(boxes.shape)}.")
    return boxes.reshape(-1, 4)


def frames_of(example: Example) -> np.ndarray:
    frames = np.asarray(require(example, "video", "A video transform"))
    if frames.ndim != 4 or not frames.size or frames.dtype.kind in "OSUc":
        raise DataError(f"`video` must be [T, H, W, C] numbers, but it is {frames.dtype} {list(frames.shape)}.")
    return frames


def kind_of(example: Example, key: str) -> Kind | None:
    return geometry_of(example).kinds.get(key) or STANDARD.get(key)


@functools.lru_cache(maxsize=256)
def matching(patterns: tuple[str, ...], keys: tuple[str, ...]) -> tuple[str, ...]:
    """The keys that match any of the shell-style patterns."""
    return tuple(key for key in keys if any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns))
