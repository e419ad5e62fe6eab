"""Each instance's mask inside its own box, sampled straight from the stored mask."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinput.ops.deferred import Deferred, Expander, Padded
from jaxinput.ops.jit import kernel, small_kernel
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.sampling import Axis

BORDER = 2
UNUSED = -1
_LEVELS = 255


class MaskCrops(Deferred):
    """float32 [N, side + 4, side + 4]: corner-aligned bilinear samples, in a border of zeros.

    As uint8, the values count steps of 1 / 255.
    """

    def __init__(self, masks: DeferredMasks, fractions: np.ndarray, side: int) -> None:
        """`fractions` are float32 [N, 4] boxes, in fractions of the masks' canvas."""
        self.masks, self.fractions, self.side = masks, fractions, side
        self.shape, self.dtype = (len(fractions), side + 2 * BORDER, side + 2 * BORDER), np.dtype(np.float32)

    def write(self, out: np.ndarray) -> None:
        masks, side = self.masks.axis_aligned(), self.side
        (height, width), stored_rows, stored_columns = masks.size, masks.rows.nearest(), masks.columns.nearest()
        scratch = np.empty(self.shape[1:], np.float32) if out.dtype == np.uint8 else None
        for n, (top, left, bottom, right) in enumerate(self.fractions.tolist()):
            rows = Axis(range(height), side, range(side), "corners", (top, bottom)).taps()
            columns = Axis(range(width), side, range(side), "corners", (left, right)).taps()
            (first_row, last_row), (first_column, last_column) = (
                _trace(*rows, stored_rows),
                _trace(*columns, stored_columns),
            )
            window = masks.stored(n, (first_row, first_column, last_row + 1, last_column + 1))
            _sample(window, *rows, *columns, out[n] if scratch is None else scratch)
            if scratch is not None:
                _quantize(scratch.reshape(-1), out[n].reshape(-1))


class MaskCropTable(Padded):
    """`length` slots of `MaskCrops`, the unused ones all -1. In compact batches they travel as uint8."""

    def __init__(self, crops: MaskCrops, length: int) -> None:
        super().__init__(crops, length, UNUSED)

    def compact(self, key: str, capacity: int) -> dict[str, Any]:
        levels = Padded(self.values.astype(np.uint8), len(self), 0)
        return {key: levels, f"{key}_count": np.array([len(self.values)], np.int32)}

    def expander(self, key: str) -> Expander:
        return functools.partial(_expanded, key, self.dtype)


def _expanded(key: str, dtype: np.dtype, parts: Mapping[str, Any]) -> Any:
    levels = parts[key]
    xp = levels.__array_namespace__()
    used = xp.arange(levels.shape[1]) < parts[f"{key}_count"]
    return xp.where(used[:, :, None, None], levels.astype(np.float32) * np.float32(1 / _LEVELS), UNUSED).astype(dtype)


@small_kernel
def _trace(index: np.ndarray, weight: np.ndarray, stored: np.ndarray) -> tuple[int, int]:
    """Follows taps on the canvas back to `stored` samples, in place; those on padding lose their weight.

    Returns the first and the last stored sample that is needed. The taps then count from the first.
    """
    first, last = stored[min(int(index[0, 0]), len(stored) - 1)], 0
    for n in range(len(index)):
        for k in range(2):
            if index[n, k] >= len(stored):
                weight[n, k] = 0
            sample = stored[min(int(index[n, k]), len(stored) - 1)]
            index[n, k], first, last = sample, min(first, sample), max(last, sample)
    for n in range(len(index)):
        for k in range(2):
            index[n, k] -= first
    return first, last


@kernel
def _sample(
    mask: np.ndarray,
    row_index: np.ndarray,
    row_weight: np.ndarray,
    column_index: np.ndarray,
    column_weight: np.ndarray,
    out: np.ndarray,
) -> None:
    side = len(column_index)
    lines = np.empty((len(mask), side), np.float32)  # The mask's rows, blended across once each if they are needed.
    ready = np.zeros(len(mask), np.bool_)
    out[:] = 0
    for y in range(len(row_index)):
        for k in range(2):
            row = row_index[y, k]
            if not ready[row]:
                ready[row] = True
                stored, line = mask[row], lines[row]
                for x in range(side):
                    left, right = np.float32(stored[column_index[x, 0]]), np.float32(stored[column_index[x, 1]])
                    line[x] = left * column_weight[x, 0] + right * column_weight[x, 1]
        above, below, into = lines[row_index[y, 0]], lines[row_index[y, 1]], out[BORDER + y, BORDER:]
        u, v = row_weight[y, 0], row_weight[y, 1]
        for x in range(side):
            into[x] = above[x] * u + below[x] * v


@small_kernel
def _quantize(values: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(values)):
        out[n] = np.int32(values[n] * np.float32(_LEVELS) + np.float32(0.5))
