"""Counting, renumbering and widening maps of whole numbers."""

from typing import Any

import numpy as np

from jaxinput.ops.deferred import Deferred, Expander, widening
from jaxinput.ops.jit import kernel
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
    rows, columns = values.rows.nearest()[::step], values.columns.nearest()[::step]
    return values.values.take(rows, axis=0).take(columns, axis=1)


def largest_share(labels: np.ndarray, ignored: Any) -> float:
    """Of the commonest label among those that are not `ignored`; 1 if there are none."""
    if not len(counted := labels[labels != ignored]):
        return 1.0
    counts = np.bincount(counted) if counted.dtype == np.uint8 else np.unique(counted, return_counts=True)[1]
    return float(counts.max() / len(counted))


def numbered(values: np.ndarray, ids: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's place in the distinct `ids`, from 1, or 0 if it is none of them; and the pixels at each number."""
    order, out = np.argsort(ids), np.empty(values.shape, dtype)
    flat = np.require(values, None, ["C", "W"]).reshape(-1)
    return out, _number(flat, ids[order].astype(np.int64), order + 1, out.reshape(-1))


@kernel
def _number(values: np.ndarray, ids: np.ndarray, numbers: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Neighbours are mostly equal, so each run is looked up once."""
    areas, start = np.zeros(len(ids) + 1, np.int64), 0
    while start < len(values):
        value, stop = values[start], start + 1
        while stop < len(values) and values[stop] == value:
            stop += 1
        at = np.searchsorted(ids, np.int64(value))
        number = numbers[at] if at < len(ids) and ids[at] == value else 0
        out[start:stop] = number
        areas[number] += stop - start
        start = stop
    return areas
