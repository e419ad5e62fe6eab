"""Some of a source's records, in any order."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.source import Source, digest
from jaxinput.sources.views import rows
from jaxinput.sources.views.base import View


def select(source: Source, indices: Any) -> Source:
    size = len(source)
    if isinstance(indices, slice):
        try:
            return Selection(source, range(size)[indices])
        except (TypeError, ValueError) as error:
            raise ConfigError(f"A source is sliced by whole numbers of records ({error}). See source.split.") from None
    chosen = rows.as_array(indices) if isinstance(indices, range) else np.asarray(indices)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise ConfigError(f"select takes a list of indices, or a bool for each record, not {indices!r:.80}.")
    if chosen.dtype == bool:
        if len(chosen) != size:
            raise ConfigError(f"select was given {len(chosen):,} bools for {size:,} records. Give one for each.")
        return Selection(source, chosen)
    lowest, highest = (int(chosen.min()), int(chosen.max())) if chosen.size else (0, -1)
    if lowest < -size or highest >= size:
        raise IndexError(
            f"Index {lowest if lowest < -size else highest} is outside a source of {size:,} records. select takes "
            "places in the source, not ids."
        )
    return Selection(source, chosen.astype(np.int64) % size if lowest < 0 else chosen)


class Selection(View):
    """`chosen` is a range, valid rows of `parent`, or a bool for each of its records.

    Of a parent without ids, a record's id is its index there.
    """

    def __init__(self, parent: Source, chosen: range | np.ndarray, *, weighted: bool = True) -> None:
        super().__init__(parent)
        self._rows = rows.compact(chosen, len(parent))
        self.mixture = self._parts() if parent.mixture and weighted else ()

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> Example:
        return self.parent[self._row(index)]

    def announce(self, indices: Sequence[int]) -> bool:
        return self.parent.announce([self._row(index) for index in indices])

    def read_id(self, index: int) -> int | str:
        return self.parent.read_id(self._row(index))

    @property
    def has_ids(self) -> bool:
        return True

    def locate(self, index: int) -> str:
        return self.parent.locate(self._row(index))

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.parent.fingerprint, len(self.parent), rows.checksum(self._array()))

    def numeric_ids(self) -> np.ndarray | None:
        if not self.parent.has_ids:
            return self._array().astype(np.int32)
        ids = self.parent.numeric_ids()
        return Source.numeric_ids(self) if ids is None else ids[self._array()]

    def image_sizes(self) -> np.ndarray:
        return self._column("image_sizes")

    def instance_counts(self) -> np.ndarray:
        return self._column("instance_counts")

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_indexed("instance_classes"):
            return Source.instance_classes(self)
        records, classes = self.parent.instance_classes()
        if (records[1:] < records[:-1]).any():
            classes = classes[np.argsort(records, kind="stable")]
        counts, chosen = np.bincount(records, minlength=len(self.parent)), self._array()
        starts, counts = (np.cumsum(counts) - counts)[chosen], counts[chosen]
        owners = np.repeat(np.arange(len(chosen), dtype=np.int32), counts)
        return owners, classes[np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]]

    def _id_hashes(self) -> np.ndarray:
        return self.parent._id_hashes()[self._array()]

    def _row(self, index: int) -> int:
        return int(self._rows[index])

    def _array(self) -> np.ndarray:
        return rows.as_array(self._rows)

    def _column(self, method: str) -> np.ndarray:
        """From the parent's index. Without one, only the chosen records are read."""
        if self._is_indexed(method):
            return getattr(self.parent, method)()[self._array()]
        return getattr(Source, method)(self)

    def _parts(self) -> tuple[tuple[int, float], ...]:
        """The datasets of a mixture keep their weights. Weights that were their lengths stay their lengths."""
        lengths, weights = zip(*self.parent.mixture, strict=True)
        even = all(math.isclose(weight * lengths[0], weights[0] * length) for length, weight in self.parent.mixture)
        datasets = np.searchsorted(np.cumsum(lengths), self._array(), "right")
        if (datasets[1:] < datasets[:-1]).any():
            if even:
                return ()
            raise ConfigError(
                "These indices interleave the datasets of a mixture, which would lose its weights. Sort them, or "
                "select from each dataset before mix."
            )
        counts = np.bincount(datasets, minlength=len(lengths)).tolist()
        parts = [(count, float(count) if even else weight) for count, weight in zip(counts, weights, strict=True)]
        return tuple(part for part in parts if part[0])
