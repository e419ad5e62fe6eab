"""Arrays that are described now and written later, straight into their row of the batch."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from jaxinput.ops import simd
from jaxinput.ops.jit import kernel, small_kernel

#: Rebuilds one field of a whole batch from compact parts. Pure, and works on NumPy and JAX arrays alike.
Expander = Callable[[Mapping[str, Any]], Any]


class Deferred:  # No ABC, whose `isinstance` is slow, and is asked a dozen times for each example.
    """An array that knows its shape and dtype and can write itself. Never changed once made."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abc.abstractmethod
    def write(self, out: np.ndarray) -> None:
        """Sets every element of `out`, which is C-contiguous and has this shape and dtype."""

    def astype(self, dtype: DTypeLike) -> Self:
        return self._changed(dtype=np.dtype(dtype))

    def compact(self, key: str, capacity: int) -> dict[str, Any] | None:
        """Smaller arrays, by name, from which `expander` rebuilds the field `key`; None if there are none.

        Fields that give a part of the same name share it. `capacity` is the most instances an example can have.
        """
        return None

    def expander(self, key: str) -> Expander:
        """The inverse of `compact`. It is made from one example and serves all."""
        raise NotImplementedError

    @property
    def variant(self) -> object:
        """What `expander` depends on besides the shape. Examples that differ in it cannot share one."""
        return None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        self.write(out)
        return out if dtype is None else out.astype(dtype, copy=False)

    def __len__(self) -> int:
        return self.shape[0]

    def _changed(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))
        changed.__dict__ = self.__dict__ | changes
        return changed


def widening(key: str, dtype: np.dtype) -> Expander:
    """The expander of a field that merely travels in a narrower dtype."""
    return functools.partial(_widened, key, dtype)


def _widened(key: str, dtype: np.dtype, parts: Mapping[str, Any]) -> Any:
    return parts[key].astype(dtype)


class Padded(Deferred):
    """At most `length` rows of `values`, followed by rows of `fill`."""

    def __init__(self, values: np.ndarray | Deferred, length: int, fill: Any) -> None:
        self.values, self.fill = values, fill
        self.shape, self.dtype = (length, *values.shape[1:]), values.dtype

    def write(self, out: np.ndarray) -> None:
        values, count, fill = self.values, len(self.values), self.fill
        if type(values) is np.ndarray or not isinstance(values, Deferred):
            out[:count] = values
        else:
            values.astype(self.dtype).write(out[:count])
        if out.nbytes > _LARGE and np.ndim(fill) == 0:
            _scatter(out[count:].reshape(-1).view(np.uint8), _pattern(fill, self.dtype), _NO_ROWS, _NO_VALUES, 0)
        elif type(fill) is tuple and out.nbytes <= _LARGE:  # Broadcasting a short row is slow.
            out[count:] = _filled(out.shape, fill, out.dtype)[count:]
        else:
            out[count:] = fill


class Scatter(Deferred):
    """`fill` everywhere but for a few rows.

    Seen as rows of `values.shape[1]` elements, the array is rows `start` onwards of a longer table, whose rows
    `index` hold `values`.
    """

    def __init__(
        self, shape: tuple[int, ...], fill: float, index: np.ndarray, values: np.ndarray, start: int = 0
    ) -> None:
        self.shape, self.dtype = shape, values.dtype
        self.fill, self.index, self.values, self.start = fill, index, values, start

    def write(self, out: np.ndarray) -> None:
        scatter(out, self.fill, self.index, self.values, self.start)


def scatter(out: np.ndarray, fill: float, index: np.ndarray, values: np.ndarray, start: int) -> None:
    """Writes what `Scatter` describes."""
    values = values if values.dtype is out.dtype else values.astype(out.dtype)
    write = _scatter if out.nbytes > _LARGE else _scatter_briefly
    write(out.ravel().view(_BYTE), _pattern(fill, out.dtype), index, values.view(_BYTE), start)


_LARGE = 1 << 20  # Bytes that take long enough to fill for another thread to gain from the GIL.
_BYTE = np.dtype(np.uint8)
_NO_ROWS, _NO_VALUES = np.zeros(0, np.int32), np.zeros((0, 1), np.uint8)


@functools.lru_cache(maxsize=16)
def _filled(shape: tuple[int, ...], row: tuple[float, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, np.array(row, dtype))


@functools.lru_cache(maxsize=64)
def _pattern(fill: Any, dtype: np.dtype) -> np.ndarray:
    """128 bytes of `fill`, so that a cache line of it can begin at any of the first 64."""
    return np.full(128 // dtype.itemsize, fill, dtype).view(np.uint8)


@small_kernel
def _scatter_briefly(out: np.ndarray, pattern: np.ndarray, index: np.ndarray, values: np.ndarray, start: int) -> None:
    _scatter(out, pattern, index, values, start)


@kernel
def _scatter(out: np.ndarray, pattern: np.ndarray, index: np.ndarray, values: np.ndarray, start: int) -> None:
    """Works on bytes, and so serves every dtype. The fill bypasses the cache."""
    head = min(simd.to_boundary(out), len(out))
    tail = head + (len(out) - head) // 64 * 64
    for at in range(head):
        out[at] = pattern[at]
    for at in range(head, tail, 64):
        simd.stream(out, at, pattern, head)
    for at in range(tail, len(out)):
        out[at] = pattern[at % 64]
    simd.fence()
    width = values.shape[1]
    for n in range(len(index)):
        at = (index[n] - start) * width
        if 0 <= at <= len(out) - width:
            for c in range(width):
                out[at + c] = values[n, c]
