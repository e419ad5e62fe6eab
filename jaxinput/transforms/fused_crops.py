"""A classifier's usual list, for many rows at once.

On a small picture, the transforms' Python costs several times what the pixels do. This writes the same bytes without
an example, a warp or a generator for each row. A record that it does not take goes through the list.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.ops import jpeg
from jaxinput.ops.crop_windows import NUM_DRAWS, random_windows
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.picture import Size
from jaxinput.ops.render import render
from jaxinput.ops.sampling import Axis, Method
from jaxinput.ops.scanlines import Taps
from jaxinput.transforms.base import Transform
from jaxinput.transforms.classification import RequireLabel
from jaxinput.transforms.crops import RandomResizedCrop, ResizedCenterCrop
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.flips import RandomFlip
from jaxinput.transforms.values import Cast, Normalize

_LISTS = (
    [Decode, RandomResizedCrop, RandomFlip, Normalize, Cast, RequireLabel],
    [Decode, RandomResizedCrop, Normalize, Cast, RequireLabel],
    [Decode, ResizedCenterCrop, Normalize, Cast, RequireLabel],
)
_KEYS = frozenset({"image", "label", "orientation"})
_INTEGERS = frozenset({int, np.uint8, np.int16, np.int32, np.int64})
_SMALL = 64  # Up to this side, windows recur often, and a row is too short to be written past the cache.
_UINT8 = np.dtype(np.uint8)


class FusedCrops:
    """
    Attributes:
        fields: Those that `write` fills.
    """

    fields = frozenset({"images", "labels"})

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.decode, self._crop, *flips, normalize, _, _ = transforms
        self._flip = flips[0] if flips else None
        self._tone = normalize.map({"image": np.zeros((1, 1, 3), np.uint8)})["image"].tone

    @classmethod
    def of(cls, transforms: Sequence[Transform]) -> Self | None:
        """None for a list that it cannot stand for."""
        if list(map(type, transforms)) not in _LISTS:
            return None
        unusual = ("until_step", "scaled", "vertical", "keys")
        return None if any(each.changed_settings().keys() & unusual for each in transforms) else cls(transforms)

    def pixels(self, example: Example) -> Any:
        """The record's uint8 pixels, or None if it has more than an image and a class.

        A JPEG is read only as it is written, so that it is still in the processor's cache then.
        """
        image, label = example.get("image"), example.get("label", -1)
        if not (_KEYS.issuperset(example) and type(label) in _INTEGERS and 0 <= int(label) < 2**31):
            return None
        if type(image) is np.ndarray and image.dtype == _UINT8:
            return image if image.shape[2:] == (3,) and image.size else DeferredImage.of(image).pixels
        if type(image) is not bytes:
            return None
        upright = len(image) >= jpeg.MIN_BYTES and example.get("orientation", 1) == 1
        return (upright and jpeg.Unread.of(image)) or self.decode.map(example)["image"].pixels

    def write(
        self,
        pictures: Sequence[Any],
        labels: Sequence[int],
        uniform: Callable[[str, int], np.ndarray],
        out: Mapping[str, np.ndarray],
        places: Sequence[int],
        reading: Callable[[int, Callable[[], Any]], Any],
    ) -> list[int]:
        """Writes the rows `places` of `out`, and returns those that it could write.

        `uniform(name, count)` gives the first numbers of each row's generator for that transform.
        `reading(place, read)` calls `read`, which is the rest of that row's decoding.
        """
        images, (height, width), written = out["images"], self._crop.output_size, []
        region, stream, clip = (0, 0, height, width), width > _SMALL, self._crop.interpolation == "bicubic"
        for pixels, (rows, columns), at in zip(pictures, self._taps(pictures, uniform), places, strict=True):
            if type(pixels) is jpeg.Unread and (pixels := reading(at, pixels.read)) is None:
                continue
            try:
                render(pixels, rows, columns, self._tone, images[at], region, stream=stream, clip=clip)
            except DataError:
                continue
            written.append(at)
        out["labels"][places] = labels
        return written

    def _taps(self, pictures: Sequence[Any], uniform: Callable[[str, int], np.ndarray]) -> list[tuple[Taps, Taps]]:
        crop, sizes = self._crop, [pixels.shape[:2] for pixels in pictures]
        if type(crop) is ResizedCenterCrop:
            return [_central_taps(crop, size) for size in sizes]
        windows = random_windows(np.array(sizes), uniform(crop.name, NUM_DRAWS), crop.area_range, crop.aspect_range)
        flips = uniform(self._flip.name, 1)[:, 0] < self._flip.probability if self._flip else np.zeros(len(sizes), bool)
        (height, width), method = crop.output_size, crop.interpolation
        taps = _recurring_taps if max(height, width, *sizes[0]) <= _SMALL else _window_taps
        return [
            (taps(top, rows, height, method, False), taps(left, columns, width, method, flip))
            for (top, left, rows, columns), flip in zip(windows.tolist(), flips.tolist(), strict=True)
        ]


def _window_taps(start: int, length: int, size: int, method: Method, flip: bool) -> Taps:
    return Axis(range(start, start + length), size, range(size)[:: -1 if flip else 1], method).taps()


_recurring_taps = functools.lru_cache(maxsize=8192)(_window_taps)


@functools.lru_cache(maxsize=256)
def _central_taps(crop: ResizedCenterCrop, size: Size) -> tuple[Taps, Taps]:
    image = crop.map({"image": np.broadcast_to(np.uint8(0), (*size, 3))})["image"]
    return image.rows.taps(), image.columns.taps()
