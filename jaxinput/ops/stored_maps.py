"""Label maps and depth that are read and decoded only when their values are wanted."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


class StoredMap(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for the [H, W] array that `load()` gives. `np.asarray` loads it, and so does any other use but `shape`."""

    def __init__(self, shape: tuple[int, int], load: Callable[[], np.ndarray]) -> None:
        self.shape, self._load = shape, load
        self._values: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"<stored map of {self.shape[0]} x {self.shape[1]}>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self._values is None:
            self._values = self._load()
        return np.array(self._values, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(loaded, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[loaded(key)]

    def __len__(self) -> int:
        return self.shape[0]


def loaded(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, StoredMap) else value
