"""Counting, renumbering and widening maps of whole numbers."""

from typing import Any

import numpy as np

from jaxinput.ops.deferred import Deferred, Expander, widening
from jaxinput.ops.jit import kernel, small_kernel
from jaxinput.ops.maps import DeferredMap


class Int32Map(Deferred):
    """A map as int32. One of uint8 travels as such in a compact batch."""

    def __init__(self, values: np.ndarray | Deferred) -> None:
        self.values, self.shape, self.dtype = values, values.shape, np.dtype(np.int32)

    def write(self, out: np.ndarray) -> None:
        out[...] = np.asarray(self.values)

    def compact(self, key: str, capacity: int) -> dict[str, Any] | None:
        return {key: self.values} if self.values.dtype == np.uint8 else None

    def expander(self, key: str) -> Expander:
        return widening(key, self.dtype)


def strided(values: Any, step: int) -> np.ndarray:
    """`values[::step, ::step]`, without rendering the rest of a deferred map."""
    if not isinstance(values, DeferredMap) or values.extent != values.size or values.projection is not None:
        return np.asarray(values)[::step, ::step]
    rows, columns = values.rows.nearest(as_image=True)[::step], values.columns.nearest(as_image=True)[::step]
    return values.values.take(rows, axis=0).take(columns, axis=1)


def largest_share(labels: np.ndarray, ignored: Any) -> float:
    """Of the commonest label among those that are not `ignored`; 1 if there are none."""
    if labels.dtype == np.uint8:
        return _largest_share(labels, -1 if ignored is None else int(ignored))
    counts = np.unique(labels[labels != ignored], return_counts=True)[1]
    return float(counts.max() / counts.sum()) if len(counts) else 1.0


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the length of each run of equal values, row by row."""
    flat = values.reshape(-1)
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return flat[starts], np.diff(starts, append=len(flat))


@kernel
def filled(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The inverse of `runs`, flat. `np.repeat` copies one element at a time."""
    out, start = np.empty(lengths.sum(), values.dtype), 0
    for n in range(len(values)):
        run, value = out[start : start + lengths[n]], values[n]
        for x in range(len(run)):
            run[x] = value
        start += lengths[n]
    return out


def numbered(values: np.ndarray, ids: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's place in the distinct `ids`, from 1, or 0 if it is none of them; and the pixels at each number."""
    (found, lengths), order = runs(values), np.argsort(ids)
    places = np.searchsorted(ids[order], found.astype(np.int64))
    numbers = np.append(order + 1, 0)[places] * (np.append(ids[order], 0)[places] == found)
    areas = np.bincount(numbers, lengths, len(ids) + 1).astype(np.int64)
    return filled(numbers.astype(dtype), lengths).reshape(values.shape), areas


@small_kernel
def _largest_share(labels: np.ndarray, ignored: int) -> float:
    counts = np.zeros((4, 256), np.int32)  # Four tables, so that equal neighbours do not wait for each other.
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            counts[x & 3, labels[y, x]] += 1
    totals = counts[0] + counts[1] + counts[2] + counts[3]
    if 0 <= ignored < 256:
        totals[ignored] = 0
    return totals.max() / totals.sum() if totals.any() else 1.0
