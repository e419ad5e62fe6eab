"""Deferred instance masks, which follow the image's geometry and stay encoded until they are written."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxinput import counters
from jaxinput.errors import DataError
from jaxinput.ops.maps import gathered
from jaxinput.ops.mask_windows import Window, decode_window
from jaxinput.ops.picture import Picture, Region, fill_outside
from jaxinput.ops.sampling import Axis


class DeferredMasks(Picture):
    """[N, H, W] zeros and ones, resized by nearest neighbour."""

    def __init__(self, masks: Sequence[Any] | np.ndarray, size: tuple[int, int]) -> None:
        """`masks` are [h, w] arrays or encoded masks, for an image of `size`."""
        self.masks, self.stored_size, self.size, self.dtype = list(masks), size, size, np.dtype(np.uint8)
        self.rows, self.columns = Axis.of(range(size[0])), Axis.of(range(size[1]))

    @staticmethod
    def of(masks: Any, size: tuple[int, int]) -> "DeferredMasks":
        return masks if isinstance(masks, DeferredMasks) else DeferredMasks(masks, size)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.masks), *self.size)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return self._changed(masks=[self.masks[row] for row in rows.tolist()])

    def stored(self, row: int, window: Window | None = None) -> np.ndarray:
        """One instance's mask before any edit, or a window of it, as C-contiguous uint8 [h, w]."""
        mask, (top, left, bottom, right) = self.masks[row], window or (0, 0, *self.stored_size)
        if not isinstance(mask, np.ndarray):
            return decode_window(mask, *self.stored_size, (top, left, bottom, right))
        if mask.shape != self.stored_size:
            raise DataError(f"Mask {row} is {list(mask.shape)}, but its image is {list(self.stored_size)}.")
        part = mask[top:bottom, left:right]
        flags = np.not_equal(part, 0, order="C")
        if mask.dtype != bool and np.count_nonzero(part == (part.max() or 1)) != np.count_nonzero(flags):
            counters.count(
                "masks_with_several_values",
                "A mask has several values besides 0, and all became 1. `masks` holds one outline per box. Give a "
                "label map or a depth map a key of its own, and declare it as fields.LabelMap() or fields.Dense().",
            )
        return flags.view(np.uint8)

    def shown(self, row: int, rows: slice = slice(None), columns: slice = slice(None)) -> np.ndarray:
        """Part of one mask, counted from the end of the padding. No more is decoded than that needs."""
        if self.projection is not None:
            part = self._changed(rows=self.rows.sliced(rows), columns=self.columns.sliced(columns))
            sources = self.projection.shown(part.rows, part.columns).sources(self.stored_size, part.extent)
            return gathered(self.stored(row), sources, 0)
        y, x = self.rows.nearest()[rows], self.columns.nearest()[columns]
        top, left = int(y.min()), int(x.min())
        stored = self.stored(row, (top, left, int(y.max()) + 1, int(x.max()) + 1))
        return stored.take(x - left, axis=1).take(y - top, axis=0)

    def write(self, out: np.ndarray) -> None:
        inside = self.inside
        for row, canvas in enumerate(out):
            fill_outside(canvas, inside, 0)
            canvas[inside] = self.shown(row)

    def rearranged(self, region: Region, sources: np.ndarray) -> Self:
        masks = np.asarray(self.astype(np.uint8))
        for mask in masks:
            mask[region] = gathered(mask[region], sources, 0)
        return type(self)(masks.view(bool), self.size)

    def axis_aligned(self) -> Self:
        """The same masks, described by their axes alone."""
        return self if self.projection is None and self.origin == (0, 0) else self._flattened()

    def _flattened(self) -> Self:
        return type(self)(np.asarray(self.astype(np.uint8)).view(bool), self.size)
