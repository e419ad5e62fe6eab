"""Choosing, merging and renaming a source's classes."""

import dataclasses
import difflib
import functools
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, select_instances
from jaxinput.ops.stored_maps import StoredMap
from jaxinput.source import Source, digest, usable_instances
from jaxinput.sources.views.base import View
from jaxinput.sources.views.selection import Selection

IGNORED = 255
_MOST_SHOWN = 20


def map_classes(source: Source, mapping: Any) -> Source:
    if isinstance(mapping, Sequence) and not isinstance(mapping, str):
        pairs = [(name, None) for name in mapping]
    else:
        pairs = list(mapping.items()) if isinstance(mapping, Mapping) else []
    if not pairs or not all(isinstance(new, str | None) for _, new in pairs):
        raise ConfigError(
            'map_classes takes old and new names, as in {"car": "vehicle", "truck": "vehicle"}, or a list of the '
            f"names to keep, not {mapping!r:.200}."
        )
    key, new_ids, table = class_key(source), {}, {}  # type: ignore[var-annotated]
    for old, new in pairs:
        if new is None and isinstance(mapping, Mapping):
            raise ConfigError(f"map_classes has no new name for {old!r}. To drop a class, leave it out.")
        for number in ids_named(source, old):
            name = new or source.class_names.get(number, str(number))
            if table.setdefault(number, new_ids.setdefault(name, len(new_ids) + (key != "label"))) != new_ids[name]:
                raise ConfigError(f"map_classes gives the class {old!r} two new names. Give it one.")
    if key == "label" and len(table) != len(source.class_names):
        source = Selection(source, records_with(source, table))
    return MappedClasses(source, key, table, {number: name for name, number in new_ids.items()})


def class_key(source: Source) -> str:
    """The field whose values `class_names` names."""
    for key in ("classes", "label", "label_map"):
        if key in source.fields:
            return key
    raise ConfigError(f"This source has no classes. Its examples have only: {', '.join(sorted(source.fields))}.")


def ids_named(source: Source, name: Any) -> list[int]:
    """The ids of the classes of this name. A number is an id."""
    names = source.class_names
    if not isinstance(names, Mapping):
        raise ConfigError("A source's `class_names` must be a mapping of id to name, such as {1: 'cat', 2: 'dog'}.")
    if isinstance(name, numbers.Integral) and not isinstance(name, bool):
        if names and name not in names:
            raise ConfigError(f"The source has no class with the id {name}. Its ids run {min(names)} to {max(names)}.")
        return [int(name)]
    if found := [number for number, own in names.items() if own == name]:
        return found
    if not names:
        raise ConfigError(
            f"The source's classes have no names, so there is no {name!r}. Give class ids, or pass class_names= to "
            "open_source or as_source."
        )
    folded = {own.casefold(): own for own in names.values()}
    nearest = [folded[own] for own in difflib.get_close_matches(str(name).casefold(), folded, n=3, cutoff=0.5)]
    advice = f"The nearest are: {', '.join(map(repr, nearest))}. " if nearest else ""
    listed = ", ".join(list(names.values())[:_MOST_SHOWN]) + (", ..." if len(names) > _MOST_SHOWN else "")
    raise ConfigError(f"The source has no class {name!r}. {advice}Its {len(names):,} classes are: {listed}.")


def records_with(source: Source, wanted: Collection[int]) -> np.ndarray:
    """bool [N]: whether each record has one of these classes."""
    records, classes = source.instance_classes()
    marks = np.zeros(len(source), bool)
    marks[records[np.isin(classes, list(wanted))]] = True
    return marks


def usable_counts(source: Source, wanted: Collection[int]) -> np.ndarray:
    """`instance_counts`, of these classes alone."""
    listed = list(wanted)

    def count(example: Example) -> int:
        return int(np.isin(np.asarray(example.get("classes", ()))[usable_instances(example)], listed).sum())

    if not (source._is_indexed("instance_classes") and source._is_indexed("instance_counts")):
        return np.array(source._scan(count, -1), np.int32)
    usable, (records, classes) = source.instance_counts(), source.instance_classes()
    totals = np.bincount(records, minlength=len(source))
    counts = np.bincount(records[np.isin(classes, listed)], minlength=len(source))
    # Where some boxes have no area and some are of other classes, the index cannot tell which are which.
    unsure = np.flatnonzero((usable > 0) & (usable < totals) & (counts > 0) & (counts < totals))
    counts = np.minimum(counts, usable).astype(np.int32)
    counts[unsure] = Selection(source, unsure, weighted=False)._scan(count, -1)
    return counts


@dataclasses.dataclass(frozen=True)
class Renumbering:
    """Old class ids to new ones, in an example's annotations. A class that `table` lacks goes."""

    table: Mapping[int, int]
    #: Whether 255 in a label map is a class, and not the mark of ignored pixels.
    names_255: bool

    def ids(self, classes: Any) -> np.ndarray:
        """int32, and -1 for a class that goes."""
        old, new = self._columns
        places = np.searchsorted(old, classes).clip(max=len(old) - 1)
        return np.where(old[places] == classes, new[places], np.int32(-1))

    def further_fields(self, example: Example) -> Example:
        """The example's label map and lists of classes, renumbered."""
        changed: Example = {}
        if "label_map" in example:
            stored = example["label_map"]
            load = functools.partial(self._label_map, stored)
            changed["label_map"] = StoredMap(stored.shape, load) if isinstance(stored, StoredMap) else load()
        if "not_exhaustive_classes" in example:
            changed["not_exhaustive_classes"] = np.setdiff1d(self.ids(example["not_exhaustive_classes"]), np.int32(-1))
        if "negative_classes" in example:  # A merged class is known to be absent only if all of its parts are.
            absent, (_, new) = self.ids(np.unique(example["negative_classes"])), self._columns
            distinct, counts = np.unique(absent[absent >= 0], return_counts=True)
            changed["negative_classes"] = distinct[counts == np.bincount(new)[distinct]]
        return changed

    @functools.cached_property
    def _columns(self) -> tuple[np.ndarray, np.ndarray]:
        old = sorted(self.table)
        return np.array(old, np.int64), np.array([self.table[number] for number in old], np.int32)

    def _label_map(self, stored: Any) -> np.ndarray:
        values, highest = np.asarray(stored), max(self.table.values())
        if values.dtype.kind not in "biu":
            raise DataError(f"The label map is {values.dtype}, so its classes cannot be renumbered. Give integers.")
        old = np.arange(256) if values.dtype == np.uint8 else values
        new = self.ids(old).clip(min=0).astype(np.uint8 if highest < 2**8 else np.uint16 if highest < 2**16 else "i4")
        if not self.names_255:
            new[old == IGNORED] = IGNORED
        return new[values] if values.dtype == np.uint8 else new


class MappedClasses(View):
    def __init__(self, parent: Source, key: str, table: Mapping[int, int], names: Mapping[int, str]) -> None:
        super().__init__(parent)
        self._key, self._renumbering = key, Renumbering(table, IGNORED in parent.class_names)
        self.class_names = names
        # A plain subset still has the dataset's classes, so results can be scored against the dataset's own file.
        is_subset = len(names) == len(table) and all(parent.class_names.get(old) == names[table[old]] for old in table)
        own = {new: parent.category_ids.get(old, old) for old, new in table.items() if is_subset}
        self.category_ids = {new: original for new, original in own.items() if new != original}
        if (things := parent.thing_classes) is not None:
            self.thing_classes = frozenset(new for old, new in table.items() if old in things)
        by_frequency = sorted(parent.class_frequencies.items(), key=lambda item: "rcf".find(item[1]))
        self.class_frequencies = {table[old]: frequency for old, frequency in by_frequency if old in table}

    def read(self, index: int) -> Example:
        example = dict(self.parent[index])
        if self._key == "label":
            if np.size(example.get("label", -1)) > 1:
                raise DataError("The label is a vector, which map_classes cannot renumber. Use source.map.")
            return {**example, "label": self._renumbering.ids(example.get("label", -1))[()]}
        example.update(self._renumbering.further_fields(example))
        if "classes" not in example:
            return example
        example["classes"] = self._renumbering.ids(example["classes"])
        kept = np.flatnonzero(example["classes"] > 0)
        if len(kept) == len(example["classes"]):
            return example
        if "boxes" not in example:
            return {**example, "classes": example["classes"][kept]}
        example = select_instances(example, kept)
        if "segment_map" in example and "segment_ids" in example:
            load = functools.partial(_only_segments, example["segment_map"], example["segment_ids"])
            example["segment_map"] = StoredMap(np.shape(example["segment_map"]), load)
        return example

    def announce(self, indices: Sequence[int]) -> bool:
        return self.parent.announce(indices)

    @functools.cached_property
    def fingerprint(self) -> str:
        table = sorted(self._renumbering.table.items())
        return digest(self.parent.fingerprint, table, sorted(self.class_names.items()))

    def instance_counts(self) -> np.ndarray:
        if self._key != "classes":
            return self.parent.instance_counts()
        return usable_counts(self.parent, self._renumbering.table)

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        records, classes = self.parent.instance_classes()
        classes = self._renumbering.ids(classes)
        return records[classes >= 0], classes[classes >= 0]


def _only_segments(stored: Any, ids: Any) -> np.ndarray:
    values = np.asarray(stored)
    return np.where(np.isin(values, ids), values, 0).astype(values.dtype)
