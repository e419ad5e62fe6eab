"""Several deferred images of one size as one array."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from jaxinput.ops.deferred import Deferred, Expander


class Stack(Deferred):
    """[V, ...]: each entry is written straight into its place."""

    def __init__(self, entries: Sequence[Deferred]) -> None:
        self.entries, self.shape, self.dtype = entries, (len(entries), *entries[0].shape), entries[0].dtype

    def write(self, out: np.ndarray) -> None:
        for entry, place in zip(self.entries, out, strict=True):
            entry.write(place)

    def astype(self, dtype: DTypeLike) -> Self:
        return type(self)([entry.astype(dtype) for entry in self.entries])

    @property
    def variant(self) -> object:
        return self.entries[0].variant

    def compact(self, key: str, capacity: int) -> dict[str, Any] | None:
        forms = [entry.compact(key, capacity) or {} for entry in self.entries]
        alike = all(form.keys() == forms[0].keys() for form in forms)
        if not (forms[0] and alike and all(entry.variant == self.variant for entry in self.entries)):
            return None
        columns = {name: [form[name] for form in forms] for name in forms[0]}
        return {name: (Stack if isinstance(each[0], Deferred) else np.stack)(each) for name, each in columns.items()}

    def expander(self, key: str) -> Expander:
        return _ExpandEach(self.entries[0].expander(key), tuple(self.compact(key, 0) or ()), len(self))


@dataclasses.dataclass(frozen=True, eq=False)
class _ExpandEach:
    """Takes the entries as further rows of the batch."""

    expand: Expander
    names: tuple[str, ...]
    count: int

    def __call__(self, parts: Mapping[str, Any]) -> Any:
        rows = self.expand({name: parts[name].reshape(-1, *parts[name].shape[2:]) for name in self.names})
        return rows.reshape(-1, self.count, *rows.shape[1:])
