"""The deferred clip: a view of stored frames, which is normalised as it is written into its row."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.ops import simd
from jaxinput.ops import warp_parts as parts
from jaxinput.ops.deferred import Deferred, Expander
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.jit import kernel
from jaxinput.ops.warp import Warp, move_picture

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Scaling:
    """(value - mean) / stddev in float32, with one number or one for each channel."""

    mean: float | tuple[float, ...] = 0.0
    stddev: float | tuple[float, ...] = 1.0

    @property
    def levels(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The same as a scale and a bias for each of three channels."""
        mean, stddev = np.broadcast_to(self.mean, 3), np.broadcast_to(self.stddev, 3)
        return tuple((1 / stddev).tolist()), tuple((-mean / stddev).tolist())

    def __call__(self, values: Any, dtype: np.dtype) -> Any:
        mean, stddev = np.array(self.mean, _FLOAT32), np.array(self.stddev, _FLOAT32)
        return ((values.astype(_FLOAT32) - mean) / stddev).astype(dtype)


class DeferredClip(Deferred):
    """[T, H, W, C] `frames`, with any strides, after `scaling`."""

    def __init__(self, frames: np.ndarray, scaling: Scaling, dtype: np.dtype = _FLOAT32) -> None:
        self.frames, self.scaling, self.shape, self.dtype = frames, scaling, frames.shape, dtype

    def write(self, out: np.ndarray) -> None:
        if self.frames.dtype != _UINT8:
            out[...] = self.scaling(self.frames, self.dtype)
            return
        if self.dtype == _UINT8 and self.scaling == Scaling() and self.frames.strides[2:] == out.strides[2:]:
            out[...] = self.frames  # Whole rows are copied, which is faster still.
            return
        frames = self.frames.view()
        frames.flags.writeable = False  # Numba would compile writable input separately.
        is_packed_rgb = frames.shape[3] == 3 and frames.strides[2:] in ((3, 1), (-3, 1))
        if self.dtype == _FLOAT32 and is_packed_rgb and frames.shape[2] >= 8:
            _standardize(frames, _levels(self.scaling), out.reshape(-1))
        else:
            table = _table(self.scaling, self.shape[3], self.dtype)
            _look_up(frames, table, out.reshape(-1).view(table.dtype))

    def compact(self, key: str, capacity: int) -> dict[str, Any] | None:
        return {key: DeferredClip(self.frames, Scaling(), _UINT8)} if self.frames.dtype == _UINT8 else None

    def expander(self, key: str) -> Expander:
        return functools.partial(_expand, key, self.scaling, self.dtype)


def move_frames(frames: np.ndarray, warp: Warp) -> np.ndarray:
    """[T, H, W, C] frames after a warp. Flips and crops give a view; otherwise they are uint8 or float32."""
    if all(isinstance(part, parts.Flip | parts.Crop) for part in warp.parts):
        for part in warp.parts:
            if isinstance(part, parts.Crop):
                (top, left), (height, width) = part.corner, part.window
                frames = frames[:, top : top + height, left : left + width]
            elif isinstance(part, parts.Flip):
                frames = frames[:, :, ::-1] if part.axis else frames[:, ::-1]
        return frames
    if frames.shape[3] not in (1, 3):
        raise DataError(f"Only grey and RGB clips can be resized, and this one has {frames.shape[3]} channels.")
    out = np.empty((len(frames), *warp.output_size, 3), _UINT8 if frames.dtype == _UINT8 else _FLOAT32)
    for frame, into in zip(frames, out, strict=True):
        move_picture(warp, DeferredImage.of(frame)).astype(out.dtype).write(into)
    return out[..., : frames.shape[3]]


def _expand(key: str, scaling: Scaling, dtype: np.dtype, parts: Mapping[str, Any]) -> Any:
    return scaling(parts[key], dtype)


@functools.lru_cache(maxsize=64)
def _table(scaling: Scaling, channels: int, dtype: np.dtype) -> np.ndarray:
    """[C, 256]: the bits of each byte's result. One kernel then serves every dtype, and rounds as NumPy does."""
    values = scaling(np.arange(256).repeat(channels).reshape(256, channels), dtype)
    return np.ascontiguousarray(values.T).view(f"u{dtype.itemsize}")


@functools.lru_cache(maxsize=64)
def _levels(scaling: Scaling) -> np.ndarray:
    """[2, 24]: the mean and the deviation for each byte of eight pixels."""
    return np.array([np.resize(scaling.mean, 24), np.resize(scaling.stddev, 24)], _FLOAT32)


@kernel
def _standardize(frames: np.ndarray, levels: np.ndarray, out: np.ndarray) -> None:
    """The usual case of `_look_up`, with vector instructions: RGB pixels side by side, in either order, to float32."""
    count, height, width, _ = frames.shape
    if len(out) != frames.size:
        raise ValueError("The clip does not fit its row.")
    frame_stride, row_stride, pixel_stride, _ = frames.strides
    mirrored = pixel_stride < 0
    for t in range(count):
        for y in range(height):
            row, line = t * frame_stride + y * row_stride + 7 * pixel_stride * mirrored, (t * height + y) * width
            for start in range(0, width, 8):
                x = min(start, width - 8)  # The last eight may overlap those before.
                simd.standardize_eight(frames, row + x * pixel_stride, mirrored, levels, out, 3 * (line + x))


@kernel
def _look_up(frames: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    count, height, width, channels = frames.shape
    if len(out) != frames.size or len(table) != channels:
        raise ValueError("The clip does not fit its row.")
    length = width * channels
    for t in range(count):
        for y in range(height):
            start = (t * height + y) * length
            pixels, line = frames[t, y], out[start : start + length]
            if channels == 3:
                red, green, blue = table[0], table[1], table[2]
                for x in range(width):
                    line[3 * x] = red[pixels[x, 0]]
                    line[3 * x + 1] = green[pixels[x, 1]]
                    line[3 * x + 2] = blue[pixels[x, 2]]
            else:
                for c in range(channels):
                    for x in range(width):
                        line[x * channels + c] = table[c, pixels[x, c]]
