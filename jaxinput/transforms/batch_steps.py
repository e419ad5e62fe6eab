"""Steps on the whole global batch, which run on the devices."""

import dataclasses
from typing import Any, Literal

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.ops.division import corrected
from jaxinput.settings import Count
from jaxinput.transforms.access import matching
from jaxinput.transforms.base import Axes, Batch, BatchStep

LayoutName = Literal["NHWC", "NCHW", "HWCN", "HWNC"]
_LIMB_BITS = 11  # Sums of 11-bit limbs stay within int32 for up to 2**20 rows.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GlobalMeans(BatchStep):
    """Replaces int32 [B, 1] counts by their float32 mean over the valid rows, and by 0 in padding rows.

    The counts are summed as integers and divided once, so the result does not depend on the devices.
    """

    name: str = "global_means"
    keys: tuple[str, ...] = ("mean_num_positives", "mean_num_negatives", "mean_num_ignored")

    def touches(self, key: str) -> bool:
        return key in self.keys

    def finish(self, batch: Batch) -> Batch:
        valid = batch["valid"][:, None]
        xp = valid.__array_namespace__()
        rows = xp.maximum(valid.sum(dtype=np.int32, keepdims=True), 1)
        means = {}
        for key in filter(self.touches, batch):
            counts = xp.where(valid, batch[key].astype(np.int32), 0)
            total = sum(
                ((counts >> shift) & (2**_LIMB_BITS - 1)).sum(dtype=np.int32).astype(np.float32) * 2.0**shift
                for shift in range(0, 32, _LIMB_BITS)
            )
            means[key] = xp.where(valid, corrected(total / rows.astype(np.float32), total, rows), np.float32(0))
        return {**batch, **means}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout(BatchStep):
    """Lays out `images`: space-to-depth, then merging, then the order of the axes.

    Attributes:
        layout: The order of batch, rows, columns and channels. With "NCHW", `grid_keys` are transposed alike.
        space_to_depth: The side of the pixel blocks that move into the channels, row by row; 1 for none.
        merge_rows: Merge rows and columns into one axis, which takes the place of both in `layout`.
        grid_keys: Patterns of the other [B, H, W, C] fields.
        batch_last_keys: Patterns of the fields whose batch axis moves to the end.
    """

    name: str = "layout"
    layout: LayoutName = "NHWC"
    space_to_depth: Count = 1
    merge_rows: bool = False
    grid_keys: tuple[str, ...] = ()
    batch_last_keys: tuple[str, ...] = ()

    def touches(self, key: str) -> bool:
        if key == "images":
            return self.layout != "NHWC" or self.space_to_depth > 1 or self.merge_rows
        return bool(matching(self.batch_last_keys + (self.grid_keys if self.layout == "NCHW" else ()), (key,)))

    def finish(self, batch: Batch) -> Batch:
        batch = dict(batch)
        for key in filter(self.touches, list(batch)):
            value = self._folded(batch[key]) if key == "images" else batch[key]
            batch[key] = value.transpose(self._order(key, value.ndim))
        return batch

    def axes(self, key: str, axes: Axes) -> Axes:
        if key == "images" and self.merge_rows:
            axes = (axes[0], axes[1] or axes[2], axes[3])
        return tuple(axes[axis] for axis in self._order(key, len(axes)))

    def check_canvas(self, height: int, width: int) -> None:
        if height % self.space_to_depth or width % self.space_to_depth:
            raise ConfigError(
                f"space_to_depth={self.space_to_depth} does not divide a canvas of {height} x {width}. Choose an "
                "image size that it divides."
            )

    def _folded(self, images: Any) -> Any:
        (count, height, width, channels), block = images.shape, self.space_to_depth
        self.check_canvas(height, width)
        rows, columns = height // block, width // block
        blocks = images.reshape(count, rows, block, columns, block, channels).transpose(0, 1, 3, 2, 4, 5)
        return blocks.reshape(count, *((rows * columns,) if self.merge_rows else (rows, columns)), -1)

    def _order(self, key: str, rank: int) -> tuple[int, ...]:
        if key == "images":
            present = "NHC" if self.merge_rows else "NHWC"
            return tuple(present.index(letter) for letter in self.layout if letter in present)
        order = (
            (0, 3, 1, 2)
            if self.layout == "NCHW" and rank == 4 and matching(self.grid_keys, (key,))
            else tuple(range(rank))
        )
        return (*order[1:], 0) if matching(self.batch_last_keys, (key,)) else order
