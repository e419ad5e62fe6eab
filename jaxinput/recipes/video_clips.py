"""Short clips for action recognition, as C3D and its successors take them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import ClassVar

from jaxinput import transforms as t
from jaxinput.recipes.base import Mode, Recipe, require_fields
from jaxinput.settings import Channels, Count, Size
from jaxinput.source import Source
from jaxinput.transforms.base import Transform


@dataclasses.dataclass(frozen=True, kw_only=True)
class VideoClips(Recipe):
    """Gives `videos`, [B, T, H, W, C], and `labels` except in predict mode.

    Training draws one start, one crop and one flip for each clip. The other modes take the middle and the centre.

    Attributes:
        crop_size: One side, or (height, width). None keeps the whole frame.
        num_frames, frame_stride: See `transforms.SampleFrames`.
        short_side: Resize the frames to this short side before the crop.
        mean_rgb, stddev_rgb: Values become (value - mean) / stddev. The defaults divide by 255.
        input_rand_hflip: Mirror half of the training clips.
    """

    crop_size: Size | None = 112
    num_frames: Count | None = None
    frame_stride: Count = 1
    short_side: Count | None = None
    mean_rgb: Channels = 0.0
    stddev_rgb: Channels = 255.0
    input_rand_hflip: bool = True

    spellings: ClassVar[Mapping[str, str]] = {
        **Recipe.spellings,
        "image_size": "crop_size",
        "stride": "frame_stride",
        "sampling_rate": "frame_stride",
        "clip_len": "num_frames",
    }

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train = mode == "train"
        sample = t.SampleFrames(num_frames=self.num_frames, frame_stride=self.frame_stride, random=train)
        return [
            sample if self.num_frames or self.frame_stride > 1 else None,
            t.ResizeVideo(short_side=self.short_side) if self.short_side else None,
            t.CropVideo(crop_size=self.crop_size, random=train) if self.crop_size is not None else None,
            t.FlipVideo() if train and self.input_rand_hflip else None,
            t.NormalizeVideo(mean_rgb=self.mean_rgb, stddev_rgb=self.stddev_rgb),
            t.Cast(dtype=self.dtype, keys=("video",)),
            t.RequireLabel() if mode != "predict" else None,
        ]

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ("videos",) if mode == "predict" else ("videos", "labels")

    def check_source(self, source: Source, mode: Mode) -> None:
        way_out = 'If each HDF5 file is one clip, open them with axes="THWC". For still images, use Classification.'
        require_fields(source, ["video"], "VideoClips", way_out)
