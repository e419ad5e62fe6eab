"""Which records of its parent a selection has, in a form that costs a worker little memory."""

import hashlib
from typing import Protocol

import numpy as np

from jaxinput.sources.indexing import index_store

# Up to so many rows travel to each worker as an array.
_FEW = 1 << 18
_BLOCK_BYTES = 64


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> int: ...

    def __array__(self) -> np.ndarray: ...


class _Marked:
    """Rising rows, as one bit for each of the parent's records."""

    def __init__(self, marks: np.ndarray) -> None:
        bits = np.packbits(marks)
        self._blocks = np.pad(bits, (0, -len(bits) % _BLOCK_BYTES)).reshape(-1, _BLOCK_BYTES)
        counts = np.bitwise_count(self._blocks.view(np.uint64)).sum(axis=1, dtype=np.int64)
        self._before = np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, index: int) -> int:
        block = int(self._before.searchsorted(index, "right")) - 1
        inside = np.unpackbits(self._blocks[block]).nonzero()[0]
        return block * _BLOCK_BYTES * 8 + int(inside[index - self._before[block]])

    def __array__(self, dtype: None = None, copy: None = None) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(self._blocks).view(bool))


class _Mapped:
    """Rows in any order, in a file of the cache that all workers map."""

    def __init__(self, rows: np.ndarray) -> None:
        self._index = index_store.share("rows-1", checksum(rows), {"rows": rows})

    def __len__(self) -> int:
        return len(self._index["rows"])

    def __getitem__(self, index: int) -> int:
        return int(self._index["rows"][index])

    def __array__(self, dtype: None = None, copy: None = None) -> np.ndarray:
        return self._index["rows"]


def compact(chosen: range | np.ndarray, size: int) -> Rows | range:
    """From a range, from valid rows, or from a bool for each of `size` records."""
    if isinstance(chosen, range):
        return chosen
    if chosen.dtype == bool:
        return _Marked(chosen) if np.count_nonzero(chosen) > _FEW else np.flatnonzero(chosen).astype(np.int32)
    if len(chosen) <= _FEW:
        return chosen.astype(np.int32)
    if (chosen[1:] > chosen[:-1]).all():
        marks = np.zeros(size, bool)
        marks[chosen] = True
        return _Marked(marks)
    return _Mapped(chosen.astype(np.int32))


def as_array(rows: Rows | range) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else np.asarray(rows)


def checksum(rows: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(rows, "<i4").data).hexdigest()[:20]
