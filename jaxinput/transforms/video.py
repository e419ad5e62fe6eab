"""Steps on `video`, [T, H, W, C]. Each draws once for the whole clip. Sampling, crops and flips only make views."""

import dataclasses
import functools

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, require
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.video import DeferredClip, Scaling
from jaxinput.settings import Channels, Count, Probability, Size, height_width
from jaxinput.transforms.base import Map, RandomMap
from jaxinput.transforms.crops import covering


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleFrames(RandomMap):
    """Takes `num_frames` frames, `frame_stride` apart, from a random place or else from the middle.

    Without `num_frames` it takes every `frame_stride`-th frame from the first on.
    """

    name: str = "sample"
    num_frames: Count | None = None
    frame_stride: Count = 1
    random: bool = False

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        frames = _frames(example)
        span = len(frames) if self.num_frames is None else (self.num_frames - 1) * self.frame_stride + 1
        if span > len(frames):
            raise DataError(
                f"The clip has {len(frames)} frames, but num_frames={self.num_frames} with frame_stride="
                f"{self.frame_stride} spans {span}. Lower one of them."
            )
        first = _offset(len(frames) - span, rng if self.random else None)
        return {**example, "video": frames[first : first + span : self.frame_stride]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeVideo(Map):
    """Scales the frames, antialiased, until their short side is `short_side`. uint8 frames stay uint8."""

    name: str = "resize"
    short_side: Count

    def validate(self) -> None:
        height_width(self.short_side)

    def map(self, example: Example) -> Example:
        frames = _frames(example)
        size = height_width(covering(frames.shape[1:3], (self.short_side, self.short_side)))
        if size == frames.shape[1:3]:
            return example
        if frames.shape[3] not in (1, 3):
            raise DataError(f"Only grey and RGB clips can be resized, and this one has {frames.shape[3]} channels.")
        out = np.empty((len(frames), *size, 3), np.uint8 if frames.dtype == np.uint8 else np.float32)
        for frame, into in zip(frames, out, strict=True):
            DeferredImage.of(frame).resized(*size, "antialias").astype(out.dtype).write(into)
        return {**example, "video": out[..., : frames.shape[3]]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CropVideo(RandomMap):
    """Cuts the same window from every frame, at a random place or else in the centre."""

    name: str = "crop"
    crop_size: Size = 112
    random: bool = False

    def validate(self) -> None:
        height_width(self.crop_size)

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        frames, (height, width) = _frames(example), height_width(self.crop_size)
        spare = frames.shape[1] - height, frames.shape[2] - width
        if min(spare) < 0:
            raise DataError(
                f"The frames are {frames.shape[1]} x {frames.shape[2]}, too small for a crop of {height} x {width}. "
                f"Lower crop_size, or scale them up with short_side={max(height, width)}."
            )
        top, left = (_offset(room, rng if self.random else None) for room in spare)
        return {**example, "video": frames[:, top : top + height, left : left + width]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlipVideo(RandomMap):
    """Mirrors all frames left to right, or none."""

    name: str = "flip"
    probability: Probability = 0.5

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        return {**example, "video": _frames(example)[:, :, ::-1]} if rng.random() < self.probability else example


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormalizeVideo(Map):
    """(value - mean_rgb) / stddev_rgb. One number serves all channels, and the defaults bring bytes to 0..1."""

    name: str = "normalize"
    mean_rgb: Channels = 0.0
    stddev_rgb: Channels = 255.0

    def validate(self) -> None:
        if np.min(self.stddev_rgb) <= 0:
            raise ConfigError(f"stddev_rgb={self.stddev_rgb} must be positive. Use 1 to leave the scale alone.")

    def map(self, example: Example) -> Example:
        frames = _frames(example)
        if frames.shape[3] != 3 and tuple in (type(self.mean_rgb), type(self.stddev_rgb)):
            raise DataError(
                f"The clip has {frames.shape[3]} channels, not 3. Give one number for mean_rgb and for stddev_rgb."
            )
        return {**example, "video": DeferredClip(frames, self._scaling)}

    @functools.cached_property
    def _scaling(self) -> Scaling:
        return Scaling(self.mean_rgb, self.stddev_rgb)


def _frames(example: Example) -> np.ndarray:
    frames = np.asarray(require(example, "video", "A video transform"))
    if frames.ndim != 4 or not frames.size or frames.dtype.kind in "OSUc":
        raise DataError(f"`video` must be [T, H, W, C] numbers, but it is {frames.dtype} {list(frames.shape)}.")
    return frames


def _offset(room: int, rng: np.random.Generator | None) -> int:
    """One of 0 to `room`: the middle one, or any with equal chance."""
    return room // 2 if rng is None else int(rng.random() * (room + 1))
