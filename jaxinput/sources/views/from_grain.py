"""A `grain.MapDataset` over a jaxinput source, as a view of that source."""

from typing import Any

import numpy as np

from jaxinput.example import Example
from jaxinput.source import Source
from jaxinput.sources.views.mapping import Changed
from jaxinput.sources.views.selection import Selection
from jaxinput.user_source import UserSource

# Grain does not export these classes. A chain with any other is read like a user's own source.
_INDEX_METHODS = {
    "SliceMapDataset": "_sliced_index",
    "ShuffleMapDataset": "_shuffled_index",
    "ReindexMapDataset": "_reindexed_index",
}
_SAME_INDEX = ("_WithSeedMapDataset", "RepeatMapDataset")
_MAPS = ("MapMapDataset", "MapWithIndexMapDataset")


def view_of(dataset: Any) -> Source | None:
    """None unless `dataset` comes from a source by slices, shuffles, repeats and maps."""
    stages, node = [], dataset
    try:
        while (kind := type(node).__name__) in (*_INDEX_METHODS, *_SAME_INDEX, *_MAPS):
            stages.append(node)
            node = node._parent
        source = node._source if kind == "SourceMapDataset" else None
        if not isinstance(source, Source) or not 0 < len(dataset) < 2**31:
            return None
        view = _Reordered(source, _rows(stages, len(dataset), len(source)), weighted=False)
    except AttributeError:
        return None
    return _Mapped(view, dataset) if any(type(stage).__name__ in _MAPS for stage in stages) else view


def _rows(stages: list[Any], count: int, size: int) -> np.ndarray:
    rows = np.arange(count)
    for stage in stages:
        kind = type(stage).__name__
        if kind == "SliceMapDataset":
            rows = stage._sliced_index(rows)  # Plain arithmetic, which works on arrays.
        elif kind in _INDEX_METHODS:
            rows = np.fromiter(map(getattr(stage, _INDEX_METHODS[kind]), rows.tolist()), np.int64, count)
        elif kind == "RepeatMapDataset" and not stage._reseed_each_epoch:
            rows %= stage._parent_length
    return rows % size


class _Reordered(Selection):
    @property
    def fingerprint_v1(self) -> str:
        return ""  # As for any object that offers none.


class _Mapped(Changed):
    """Grain's functions may have changed the classes, so only the ids follow."""

    def __init__(self, view: Source, dataset: Any) -> None:
        super().__init__(view)
        self._records = UserSource(dataset)
        self.class_names, self.category_ids, self.thing_classes, self.class_frequencies = {}, {}, None, {}

    def read(self, index: int) -> Example:
        return self._records.read(index)

    @property
    def fingerprint_v1(self) -> str:
        return ""
