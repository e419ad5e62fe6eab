"""The deferred image: stored pixels plus a description of every edit, rendered in one pass."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxinput.errors import DataError
from jaxinput.ops import codecs, colour_jitter
from jaxinput.ops.deferred import Deferred, Expander
from jaxinput.ops.picture import Picture
from jaxinput.ops.render import PLAIN, render
from jaxinput.ops.sampling import Axis
from jaxinput.ops.scratch import is_scratch, scratch

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


class Encoded(NamedTuple):
    """An image that is decoded only once its output size is known, so that it can be decoded smaller."""

    data: bytes
    orientation: int


class DeferredImage(Picture):
    """An [H, W, 3] image. It is uint8 until it is resized or normalised, and float32 from then on."""

    def __init__(self, pixels: np.ndarray | Encoded) -> None:
        if isinstance(pixels, Encoded):
            self.size = codecs.image_size(pixels.data, orientation=pixels.orientation)
            self.dtype = _UINT8
        else:
            self.size, self.dtype = pixels.shape[:2], pixels.dtype
        self.pixels, self.stored_size, self.tone = pixels, self.size, PLAIN
        self.rows, self.columns = Axis.of(range(self.size[0])), Axis.of(range(self.size[1]))

    @staticmethod
    def of(image: Any) -> "DeferredImage":
        """Wraps an array of grey or RGB pixels; a deferred image is returned as it is."""
        if isinstance(image, DeferredImage):
            return image
        if isinstance(image, bytes | bytearray | memoryview | str):
            raise DataError(f"`image` is {type(image).__name__}, not pixels. Decode must come before this step.")
        pixels = np.asarray(image)
        if pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] == 1):
            pixels = np.repeat(np.atleast_3d(pixels), 3, axis=2)
        if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size or pixels.dtype.kind in "OSUc":
            raise DataError(f"`image` must be [H, W, 3] numbers, but it is {pixels.dtype} {list(pixels.shape)}.")
        return DeferredImage(pixels if pixels.dtype == _UINT8 else pixels.astype(_FLOAT32, copy=False))

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (*self.size, 3)

    def resized(self, *args: Any, **kwargs: Any) -> Self:
        resized = super().resized(*args, **kwargs)
        resized.dtype = _FLOAT32
        return resized

    def padded(self, height: int, width: int) -> Self:
        if self.extent != self.size and self.tone[2].any():
            return self._flattened().padded(height, width)
        padded = super().padded(height, width)
        padded.tone = PLAIN if self.tone is PLAIN else _without_fill(self.tone.tobytes())
        return padded

    def toned(self, tone: np.ndarray) -> Self:
        """Every value, padding included, times `tone[0]` plus `tone[1]`. Padding added later is still 0."""
        return self._changed(
            tone=_composed(self.tone.tobytes(), tone.astype(_FLOAT32, copy=False).tobytes()), dtype=_FLOAT32
        )

    @property
    def variant(self) -> bytes:
        return self.tone.tobytes()

    def write(self, out: np.ndarray) -> None:
        self.draw(out, 0, 0)

    def draw(self, out: np.ndarray, top: int, left: int) -> None:
        """Writes the canvas into a larger one."""
        self._render(*self._stored(), out, top, left)

    def compact(self, key: str, capacity: int) -> dict[str, Any] | None:
        if not isinstance(self.pixels, Encoded) and self.pixels.dtype != _UINT8:
            return None
        return {
            key: self._changed(tone=PLAIN, dtype=_UINT8),
            f"{key}_regions": np.array([(0, 0, *self.extent)], np.int32),
        }

    def expander(self, key: str) -> Expander:
        return ExpandImage(key, self.tone, self.dtype)

    def _flattened(self) -> Any:
        return DeferredImage(np.asarray(self if self.dtype == _UINT8 else self.astype(_FLOAT32)))

    def _render(self, pixels: np.ndarray, reduction: int, out: np.ndarray, top: int, left: int) -> None:
        rows, columns = self.rows.taps(reduction), self.columns.taps(reduction)
        render(pixels, rows, columns, self.tone, out, (top, left, *self.size), stream=not is_scratch(out))

    def _stored(self) -> tuple[np.ndarray, int]:
        """The pixels, and how many times smaller than full size they were decoded."""
        if not isinstance(self.pixels, Encoded):
            return self.pixels, 1
        height, width = (
            math.ceil(full * axis.size / max(len(axis.source) * (axis.window[1] - axis.window[0]), axis.size))
            for full, axis in zip(self.stored_size, (self.rows, self.columns), strict=True)
        )
        pixels = codecs.decode(self.pixels.data, orientation=self.pixels.orientation, min_size=(height, width))
        for reduction in (1, 2, 4, 8):
            if pixels.shape[:2] == tuple(-(-side // reduction) for side in self.stored_size):
                return pixels, reduction
        raise DataError(f"The image's header says {self.stored_size}, but it decodes to {pixels.shape[:2]}.")


@functools.lru_cache(maxsize=64)
def _composed(first: bytes, second: bytes) -> np.ndarray:
    (scale, bias, fill), (factor, shift, _) = (np.frombuffer(tone, _FLOAT32).reshape(3, 3) for tone in (first, second))
    return np.stack([scale * factor, bias * factor + shift, fill * factor + shift])


@functools.lru_cache(maxsize=64)
def _without_fill(tone: bytes) -> np.ndarray:
    return np.vstack([np.frombuffer(tone, _FLOAT32, 6).reshape(2, 3), PLAIN[2]])


class JitteredImage(DeferredImage):
    """An image whose stored pixels are another image with its colours jittered. Further edits come after that."""

    pixels: Any

    def __init__(self, image: DeferredImage, amounts: np.ndarray) -> None:
        """`amounts` is as in `colour_jitter`, and `image` is not normalised."""
        super().__init__(_Jitter(image, amounts))  # type: ignore[arg-type]

    def draw(self, out: np.ndarray, top: int, left: int) -> None:
        whole = out.shape[:2] == self.size == self.stored_size and (top, left) == (0, 0)
        if whole and out.dtype == _FLOAT32 and self._unmoved():
            return self.pixels.write(out, self.tone)
        with scratch(self.pixels.shape) as pixels:
            self.pixels.write(pixels)
            self._render(pixels, 1, out, top, left)

    def compact(self, key: str, capacity: int) -> dict[str, Any] | None:
        """The image before its jitter, and the amounts. Of later edits, only flips and padding can go before it."""
        image = self.pixels.image
        if not self._unmoved():
            if not self._changed(columns=self.columns.sliced(slice(None, None, -1)))._unmoved():
                return None
            image = image.flipped()
        if isinstance(image, JitteredImage) or image.compact(key, capacity) is None:
            return None
        return {
            key: image.padded(*self.size).astype(_UINT8),
            f"{key}_regions": np.array([(0, 0, *self.extent)], np.int32),
            f"{key}_jitter": self.pixels.amounts,
        }

    def _unmoved(self) -> bool:
        height, width = self.stored_size
        return self.rows == Axis.of(range(height)) and self.columns == Axis.of(range(width))


class _Jitter(Deferred):
    def __init__(self, image: DeferredImage, amounts: np.ndarray) -> None:
        self.image, self.amounts, self.shape, self.dtype = image, amounts, image.shape, _FLOAT32

    def write(self, out: np.ndarray, tone: np.ndarray = PLAIN) -> None:
        with scratch(self.shape) as pixels:  # Contrast needs the mean of the whole image first.
            self.image.write(pixels)
            colour_jitter.jitter(pixels, self.amounts, tone, out)


@dataclasses.dataclass(frozen=True, eq=False)
class ExpandImage:
    """Jitters uint8 images if they come with amounts, normalises them, and pads outside their regions.

    The regions are [B, R, 4] boxes of whole pixels.
    """

    key: str
    tone: np.ndarray
    dtype: np.dtype

    def __call__(self, parts: Mapping[str, Any]) -> Any:
        pixels = parts[self.key]
        xp = pixels.__array_namespace__()
        top, left, bottom, right = (parts[f"{self.key}_regions"][:, :, c, None, None] for c in range(4))
        y, x = xp.arange(pixels.shape[1])[:, None], xp.arange(pixels.shape[2])
        inside = ((top <= y) & (y < bottom) & (left <= x) & (x < right)).any(axis=1)
        if f"{self.key}_jitter" in parts:
            areas = ((bottom - top) * (right - left)).sum(axis=(1, 2, 3))
            pixels = colour_jitter.jitter_batch(pixels, parts[f"{self.key}_jitter"], areas)
        scale, bias, fill = self.tone
        return xp.where(inside[..., None], pixels.astype(_FLOAT32) * scale + bias, fill).astype(self.dtype)
