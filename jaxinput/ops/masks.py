"""Deferred instance masks, which follow the image's geometry and stay encoded until they are written."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxinput.errors import DataError
from jaxinput.ops.mask_windows import Window, decode_window
from jaxinput.ops.picture import Picture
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
        return np.not_equal(mask[top:bottom, left:right], 0, order="C").view(np.uint8)

    def write(self, out: np.ndarray) -> None:
        rows, columns = self.rows.nearest(), self.columns.nearest()
        out[:, len(rows) :] = 0
        out[:, :, len(columns) :] = 0
        for n, canvas in enumerate(out):
            canvas[: len(rows), : len(columns)] = self.stored(n)[rows][:, columns]

    def _flattened(self) -> Self:
        return type(self)(np.asarray(self.astype(np.uint8)), self.size)
