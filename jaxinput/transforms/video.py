"""Steps on `video`, [T, H, W, C]. Each draws once for the whole clip. Sampling, crops and flips only make views."""

import dataclasses
import functools
from typing import ClassVar

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.ops.picture import Size as Shape
from jaxinput.ops.stored_video import StoredVideo
from jaxinput.ops.video import DeferredClip, Scaling
from jaxinput.ops.warp import Warp
from jaxinput.settings import Channels, Count, Size, height_width
from jaxinput.transforms.access import frames_of
from jaxinput.transforms.base import Map, RandomMap
from jaxinput.transforms.flips import RandomFlip
from jaxinput.transforms.resizes import covering
from jaxinput.transforms.warping import Deterministic, Geometric


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleFrames(RandomMap):
    """Takes `num_frames` frames, `frame_stride` apart, from a random place or else from the middle.

    Without `num_frames` it takes every `frame_stride`-th frame from the first on.
    """

    name: str = "sample"
    num_frames: Count | None = None
    frame_stride: Count = 1
    random: bool = False

    @property
    def is_random(self) -> bool:
        return self.random

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        frames = example["video"] if isinstance(example.get("video"), StoredVideo) else frames_of(example)
        span = len(frames) if self.num_frames is None else (self.num_frames - 1) * self.frame_stride + 1
        if span > len(frames):
            raise DataError(
                f"The clip has {len(frames)} frames, but num_frames={self.num_frames} with frame_stride="
                f"{self.frame_stride} spans {span}. Lower one of them."
            )
        first = _offset(len(frames) - span, rng if self.random else None)
        return {**example, "video": frames[first : first + span : self.frame_stride]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeVideo(Deterministic):
    """Scales the frames, antialiased, until their short side is `short_side`. uint8 frames stay uint8."""

    name: str = "resize"
    short_side: Count

    subject: ClassVar[str] = "video"

    def validate(self) -> None:
        height_width(self.short_side)

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        new = covering(size, (self.short_side, self.short_side))
        return Warp(size) if new == size else Warp(size).resize(new, "antialias")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CropVideo(Geometric):
    """Cuts the same window from every frame, at a random place or else in the centre."""

    name: str = "crop"
    crop_size: Size = 112
    random: bool = False

    subject: ClassVar[str] = "video"

    def validate(self) -> None:
        height_width(self.crop_size)

    @property
    def is_random(self) -> bool:
        return self.random

    def warp(self, size: Shape, example: Example, rng: np.random.Generator) -> Warp:
        height, width = height_width(self.crop_size)
        spare = size[0] - height, size[1] - width
        if min(spare) < 0:
            raise DataError(
                f"The frames are {size[0]} x {size[1]}, too small for a crop of {height} x {width}. "
                f"Lower crop_size, or scale them up with short_side={max(height, width)}."
            )
        top, left = (_offset(room, rng if self.random else None) for room in spare)
        return Warp(size).crop(top, left, height, width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlipVideo(RandomFlip):
    """Mirrors all frames left to right, or none."""

    subject: ClassVar[str] = "video"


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
        frames = frames_of(example)
        if frames.shape[3] != 3 and tuple in (type(self.mean_rgb), type(self.stddev_rgb)):
            raise DataError(
                f"The clip has {frames.shape[3]} channels, not 3. Give one number for mean_rgb and for stddev_rgb."
            )
        return {**example, "video": DeferredClip(frames, self._scaling)}

    @functools.cached_property
    def _scaling(self) -> Scaling:
        return Scaling(self.mean_rgb, self.stddev_rgb)


def _offset(room: int, rng: np.random.Generator | None) -> int:
    """One of 0 to `room`: the middle one, or any with equal chance."""
    return room // 2 if rng is None else int(rng.random() * (room + 1))
