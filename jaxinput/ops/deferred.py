"""Arrays that are described now and written later, straight into their row of the batch."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxinput.ops.jit import kernel

#: Rebuilds one field of a whole batch from compact parts. Pure, and works on NumPy and JAX arrays alike.
Expander = Callable[[Mapping[str, Any]], Any]


class Deferred(abc.ABC):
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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        self.write(out)
        return out if dtype is None else out.astype(dtype, copy=False)

    def __len__(self) -> int:
        return self.shape[0]

    def _changed(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))
        changed.__dict__ = {**self.__dict__, **changes}
        return changed


class Padded(Deferred):
    """At most `length` rows of `values`, followed by rows of `fill`."""

    def __init__(self, values: np.ndarray | Deferred, length: int, fill: ArrayLike) -> None:
        self.values, self.fill = values, fill
        self.shape, self.dtype = (length, *values.shape[1:]), values.dtype

    def write(self, out: np.ndarray) -> None:
        count = len(self.values)
        if isinstance(self.values, Deferred):
            self.values.astype(self.dtype).write(out[:count])
        else:
            out[:count] = self.values
        out[count:] = self.fill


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
        bits = _UNSIGNED[self.dtype.itemsize]
        values = self.values.astype(self.dtype, copy=False)
        fill = np.array((self.fill,), self.dtype)
        _scatter(out.reshape(-1).view(bits), fill.view(bits), self.index, values.view(bits), self.start)


_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@kernel
def _scatter(out: np.ndarray, fill: np.ndarray, index: np.ndarray, values: np.ndarray, start: int) -> None:
    out[:] = fill[0]
    width = values.shape[1]
    for n in range(len(index)):
        at = (index[n] - start) * width
        if 0 <= at <= len(out) - width:
            for c in range(width):
                out[at + c] = values[n, c]
