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
from jaxinput.ops.jpeg import Jpeg
from jaxinput.ops.picture import Picture, Size, fill_outside
from jaxinput.ops.render import render
from jaxinput.ops.render_projected import render_projected
from jaxinput.ops.sampling import Axis, Method
from jaxinput.ops.scanlines import PLAIN
from jaxinput.ops.scratch import is_scratch, scratch

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
#: The colour of padding before any tone: a grey level or RGB. None is 0 after the tone so far.
Fill = float | tuple[float, ...] | None


class Encoded(NamedTuple):
    """An image that is decoded only once its output size is known, so that it can be decoded smaller."""

    data: bytes
    orientation: int


class DeferredImage(Picture):
    """An [H, W, 3] image. It is uint8 until it is resized or normalised, and float32 from then on.

    Attributes:
        from_bytes: Whether the stored pixels are uint8, or were resampled from such. They then have a compact form.
    """

    def __init__(self, pixels: np.ndarray | Jpeg | Encoded) -> None:
        if isinstance(pixels, Encoded):
            self.size = codecs.image_size(pixels.data, orientation=pixels.orientation)
            self.dtype = _UINT8
        else:
            self.size, self.dtype = pixels.shape[:2], pixels.dtype
        self.pixels, self.stored_size, self.tone, self.from_bytes = pixels, self.size, PLAIN, self.dtype == _UINT8
        self.rows, self.columns = Axis.of(range(self.size[0])), Axis.of(range(self.size[1]))

    @staticmethod
    def of(image: Any) -> "DeferredImage":
        """Wraps an array of grey or RGB pixels; a deferred image is returned as it is."""
        if isinstance(image, DeferredImage):
            return image
        if isinstance(image, (bytes, bytearray, memoryview, str)):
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

    @property
    def normalized(self) -> bool:
        return self.tone is not PLAIN and not np.array_equal(self.tone[:2], PLAIN[:2])

    @property
    def stored_as_bytes(self) -> bool:
        return isinstance(self.pixels, Encoded) or self.pixels.dtype == _UINT8

    @property
    def unmoved(self) -> bool:
        """Whether the stored pixels are shown as they are, padding aside."""
        height, width = self.stored_size
        return self.projection is None and self.rows == Axis.of(range(height)) and self.columns == Axis.of(range(width))

    def resized(self, *args: Any, **kwargs: Any) -> Self:
        resized = super().resized(*args, **kwargs)
        resized.dtype = _FLOAT32
        return resized

    def padded(self, height: int, width: int, origin: Size = (0, 0), fill: Fill = None) -> Self:
        tone = self.tone if self.tone is PLAIN and fill is None else _filled(self.tone.tobytes(), fill)
        refilled = self.extent != self.size and not np.array_equal(tone[2], self.tone[2])
        padded = Picture.padded(self._flattened() if refilled else self, height, width, origin)
        padded.tone = tone
        return padded

    def projected(self, sources: np.ndarray, size: Size, method: Method | None, fill: Fill = None) -> Self:
        projected = super().projected(sources, size, method)
        assert projected.projection is not None
        stored = tuple(_untoned(self.tone, np.zeros(3)).tolist()) if fill is None else fill
        projected.projection = projected.projection._replace(
            fill=stored if isinstance(stored, tuple) else (stored,) * 3
        )
        projected.dtype = _FLOAT32 if method else self.dtype
        return projected

    def showing(self, pixels: np.ndarray) -> "DeferredImage":
        """Other stored `pixels`, for the whole canvas, under this image's tone."""
        return DeferredImage(pixels)._changed(tone=self.tone, dtype=self.dtype, from_bytes=self.from_bytes)

    def toned(self, tone: np.ndarray) -> Self:
        """Every value, padding included, times `tone[0]` plus `tone[1]`. Padding added later is still 0."""
        return self._changed(
            tone=_composed(self.tone.tobytes(), tone.astype(_FLOAT32, copy=False).tobytes()), dtype=_FLOAT32
        )

    @property
    def variant(self) -> bytes:
        return _compact_tones(self.tone.tobytes())[1].tobytes()

    def write(self, out: np.ndarray) -> None:
        self.draw(out, 0, 0)

    def draw(self, out: np.ndarray, top: int, left: int) -> None:
        """Writes the canvas into a larger one."""
        self._render(*self._stored(), out, top, left)

    def compact(self, key: str, capacity: int) -> dict[str, Any] | None:
        if not self.from_bytes:
            return None
        tone = _compact_tones(self.tone.tobytes())[0]
        regions = self._regions() if tone is PLAIN else np.array([(0, 0, *self.size)], np.int32)
        return {key: self._changed(tone=tone, dtype=_UINT8), f"{key}_regions": regions}

    def expander(self, key: str) -> Expander:
        return ExpandImage(key, _compact_tones(self.tone.tobytes())[1], self.dtype)

    def _regions(self) -> np.ndarray:
        rows, columns = self.inside
        return np.array([(rows.start, columns.start, rows.stop, columns.stop)], np.int32)

    def _flattened(self) -> Any:
        """The tone stays pending, so that an edit which only some examples get leaves all with one compact form."""
        tone = np.vstack([PLAIN[:2], _untoned(self.tone, self.tone[2])]) if self.extent != self.size else PLAIN
        return self.showing(np.asarray(self._changed(tone=tone, dtype=_UINT8 if self.dtype == _UINT8 else _FLOAT32)))

    def _render(self, pixels: np.ndarray | Jpeg, reduction: int, out: np.ndarray, top: int, left: int) -> None:
        (height, width), (down, across), stream = self.size, self.origin, not is_scratch(out)
        if down or across or self.projection is not None:
            if self.extent != self.size:
                fill = np.rint(self.tone[2]).clip(0, 255) if out.dtype == _UINT8 else self.tone[2]
                fill_outside(out[top : top + height, left : left + width], self.inside, fill)
            (height, width), top, left = self.extent, top + down, left + across
        region = top, left, height, width
        if self.projection is None:
            rows, columns = self.rows.taps(reduction), self.columns.taps(reduction)
            clip = {"bicubic": self.from_bytes, "antialias": False}.get(self.rows.method or "")
            return render(pixels, rows, columns, self.tone, out, region, stream=stream, clip=clip)
        projection = self.projection.shown(self.rows, self.columns, reduction)
        if isinstance(pixels, Jpeg):
            pixels = pixels.region(*projection.reach(self.extent, pixels.shape))
        if projection.method == "bilinear" and pixels.dtype == _UINT8 and min(pixels.shape[:2]) > 1:
            return render_projected(pixels, projection, self.tone, out, region, stream=stream)
        pixels = projection.sample(pixels, self.extent, projection.fill)
        rows, columns = Axis.of(range(height)).taps(), Axis.of(range(width)).taps()
        render(pixels, rows, columns, self.tone, out, region, stream=stream, clip=self.from_bytes)

    def _stored(self) -> tuple[np.ndarray | Jpeg, int]:
        """The pixels, and how many times smaller than full size they were decoded."""
        if not isinstance(self.pixels, Encoded):
            return self.pixels, 1
        if self.projection is not None:
            step = max(self.projection.shown(self.rows, self.columns).least_step, 1.0)
            height, width = (math.ceil(full / step) for full in self.stored_size)
        else:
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
def _filled(tone: bytes, fill: Fill) -> np.ndarray:
    scale, bias = np.frombuffer(tone, _FLOAT32, 6).reshape(2, 3)
    filled = np.stack([scale, bias, PLAIN[2] if fill is None else np.array(fill, _FLOAT32) * scale + bias])
    return PLAIN if np.array_equal(filled, PLAIN) else filled


@functools.lru_cache(maxsize=64)
def _compact_tones(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The host's tone and the device's. A colour of padding travels as pixels, since only some examples may have it."""
    tone = np.frombuffer(data, _FLOAT32).reshape(3, 3)
    levels = _untoned(tone, tone[2])
    whole = np.rint(levels).clip(0, 255)
    if not tone[2].any() or not whole.any() or not np.allclose(levels, whole, 0, 0.01):
        return PLAIN, tone
    return np.vstack([PLAIN[:2], whole]), tone[[0, 1, 1]]


def _untoned(tone: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The stored pixel that `tone` turns into `values`."""
    return ((values - tone[1].astype(np.float64)) / tone[0]).astype(_FLOAT32)


class JitteredImage(DeferredImage):
    """An image whose stored pixels are another image with its colours jittered. Further edits come after that."""

    pixels: Any

    def __init__(self, image: DeferredImage, amounts: np.ndarray, *, on_host: bool = False) -> None:
        """`amounts` is as in `colour_jitter`, and `image` is not normalised. `on_host` rules out a compact form."""
        super().__init__(_Jitter(image, amounts))  # type: ignore[arg-type]
        self._on_host = on_host

    def draw(self, out: np.ndarray, top: int, left: int) -> None:
        whole = out.shape[:2] == self.size == self.stored_size and (top, left) == (0, 0)
        if whole and out.dtype == _FLOAT32 and self.unmoved:
            return self.pixels.write(out, self.tone)
        with scratch(self.pixels.shape) as pixels:
            self.pixels.write(pixels)
            self._render(pixels, 1, out, top, left)

    def compact(self, key: str, capacity: int) -> dict[str, Any] | None:
        """The image before its jitter, and the amounts. Of later edits, only flips and padding can go before it."""
        jittered, image = self, self.pixels.image
        if self._on_host or not image.from_bytes or _compact_tones(self.tone.tobytes())[0] is not PLAIN:
            return None
        if self.rows.source.step < 0:
            jittered, image = jittered.unpadded().flipped(0), image.flipped(0)
        if self.columns.source.step < 0:
            jittered, image = jittered.unpadded().flipped(1), image.flipped(1)
        if not jittered.unmoved:
            return None
        return {
            key: image.padded(*self.size, self.origin).astype(_UINT8),
            f"{key}_regions": self._regions(),
            f"{key}_jitter": self.pixels.amounts,
        }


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
