"""Sources over indexed record files."""

import bisect
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import EXTRA_INSTANCE_KEYS, OPTIONAL_KEYS, SHRUNK, Example
from jaxinput.ops import hashing
from jaxinput.source import Source, digest
from jaxinput.sources import paths
from jaxinput.sources.discovery.classes import ClassMap, ClassNames, resolve
from jaxinput.sources.formats.records import files
from jaxinput.sources.formats.records.indexing import NO_LABEL, first_pixel_value
from jaxinput.sources.formats.records.layouts import BoxForm, Layout
from jaxinput.sources.formats.records.tf_example import Features
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.indexing.table import not_a_fraction
from jaxinput.sources.storage import Entry, Storage

_AS_PIXELS = "To read them as they are, pass boxes_in_pixels=True."
_ABOUT_OBJECTS = re.compile("box|label|class|categ|mask|segm|keypoint|landmark|target", re.IGNORECASE)

Spans = Sequence[tuple[int, int]]


class Records:
    """The payloads of some files' records: all of them, or those in `spans` of the files laid end to end."""

    def __init__(self, storage: Storage, entries: Sequence[Entry], index: Index, spans: Spans | None = None) -> None:
        self.storage, self.index = storage, index
        self.spans = [(0, len(index["frames"]))] if spans is None else list(spans)
        self._firsts = [0, *itertools.accumulate(stop - start for start, stop in self.spans)]
        pairs = zip(entries, index.metadata["kinds"], strict=True)
        self._files = list(storage.map(lambda pair: files.RecordFile(storage, *pair), pairs, near=entries[0].path))
        self.remote = any(paths.is_remote(file.path) for file in self._files)

    def __len__(self) -> int:
        return self._firsts[-1]

    def row(self, position: int) -> int:
        """The index's row for the record at `position`."""
        span = bisect.bisect_right(self._firsts, position) - 1
        return self.spans[span][0] + position - self._firsts[span]

    def column(self, values: np.ndarray) -> np.ndarray:
        """The part of one of the index's columns that is ours."""
        return np.concatenate([values[start:stop] for start, stop in self.spans])

    def read(self, position: int) -> tuple[bytes, list[int] | None]:
        """A record's verified payload, and its image's geometry if the index has it."""
        file, offset, length, checksum, *geometry = self.index["frames"][self.row(position)].tolist()
        payload = self._files[file].read(offset, length, checksum)
        return payload, geometry if geometry[0] else None

    def announce(self, positions: Sequence[int]) -> bool:
        frames = self.index["frames"][[self.row(position) for position in positions], :3].tolist()
        return self.storage.announce([(self._files[file].path, offset, length) for file, offset, length in frames])

    def locate(self, position: int) -> str:
        row = self.row(position)
        file = self.index["frames"][row, 0]
        return f"{self._files[file].name}, record {row - self.index['starts'][file]}"

    def empty_files(self) -> list[str]:
        return [self._files[file].name for file in np.flatnonzero(np.diff(self.index["starts"]) == 0)]

    def fingerprint(self, *settings: Any) -> str:
        """From the records' checksums alone, so it survives renaming, resharding and compressing."""
        checksums = self.column(self.index["frames"][:, 3]).tobytes()
        return hashlib.sha256(checksums + json.dumps(settings).encode()).hexdigest()[:20]


class _RecordSource(Source):
    def __init__(self, records: Records) -> None:
        self._records = records
        self.remote = records.remote
        self.notes: dict[str, str] = {}
        if empty := records.empty_files():
            self.notes["empty_files"] = (
                f"Files hold no records ({len(empty)}, such as {empty[0]}). Check that writing or copying finished."
            )

    def __len__(self) -> int:
        return len(self._records)

    def announce(self, indices: Sequence[int]) -> bool:
        return self.remote and self._records.announce(indices)

    def locate(self, index: int) -> str:
        return self._records.locate(index)

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.fingerprint_v1, sorted(self.class_names.items()))


class ExampleSource(_RecordSource):
    """Records that are tf.Examples. `classes` and `labels` turn their stored ids into the pipeline's."""

    def __init__(self, records: Records, layout: Layout, classes: ClassMap, labels: ClassMap) -> None:
        super().__init__(records)
        self._layout, self._classes, self._labels = layout, classes, labels
        self._index = records.index
        fields = set(self._index.metadata["fields"]) - {"orientation", OPTIONAL_KEYS, EXTRA_INSTANCE_KEYS, SHRUNK}
        if "label" not in fields and layout.keys.get("image") == "image/encoded" and "packed" not in layout.keys:
            fields |= {"boxes", "classes"}  # To detection readers, no keys for objects means no objects.
        self._fields = frozenset(fields)
        self._filled = self._fields & _DEFAULTS.keys() if layout.keys else frozenset()
        named = classes if "boxes" in fields else labels
        self.class_names, self.category_ids = named.names, named.category_ids
        self._in_pixels = self._index.metadata.get("in_pixels") and "packed" not in layout.keys
        if self._in_pixels:
            self.notes["box_format"] = f"The boxes are stored in pixels, where fractions belong. {_AS_PIXELS}"
        self._note_unread_keys()

    def read(self, index: int) -> Example:
        payload, geometry = self._records.read(index)
        example, size = self._layout.read(Features(payload), geometry)
        if not self._layout.keys:
            return example
        if self._in_pixels and size and "boxes" in example and (value := first_pixel_value(example["boxes"], size)):
            raise DataError(f"{not_a_fraction(value)} {_AS_PIXELS}")
        if "classes" in example:
            example["classes"] = self._classes.convert(example["classes"])
        if example.get("label", NO_LABEL) != NO_LABEL:
            example["label"] = int(self._labels.convert([example["label"]])[0])
        if not self._filled <= example.keys():
            for key, default in _DEFAULTS.items():
                if key in self._filled and key not in example:
                    example[key] = default(example)
        return example

    def read_id(self, index: int) -> int | str:
        tagged = self._index.text("ids", self._records.row(index)) if "ids" in self._index else ""
        if not tagged:
            return index
        return int(tagged[1:]) if tagged[0] == "i" else tagged[1:]

    @functools.cached_property
    def fingerprint_v1(self) -> str:
        ids = [list(mapping.pipeline_ids.items()) for mapping in (self._classes, self._labels)]
        layout = self._layout
        box_form = [] if layout.box_form == BoxForm() else [layout.box_form]
        return self._records.fingerprint(layout.keys, layout.exif, layout.sample_rate, ids, *box_form)

    @property
    def fields(self) -> frozenset[str]:
        return self._fields

    def numeric_ids(self) -> np.ndarray | None:
        if "ids" not in self._index:
            return np.arange(len(self), dtype=np.int32)
        return self._records.column(self._index["numeric_ids"]) if "numeric_ids" in self._index else None

    def _id_hashes(self) -> np.ndarray:
        if "ids" not in self._index:
            return hashing.of_indices(len(self))
        offsets = self._index["ids.offsets"]
        hashes = self._records.column(hashing.of_texts(self._index["ids"], offsets, skip=1))
        unnamed = self._records.column(np.diff(offsets) == 0)
        return np.where(unnamed, hashing.of_indices(len(self)), hashes) if unnamed.any() else hashes

    def image_sizes(self) -> np.ndarray:
        return self._records.column(self._index["frames"][:, 4:6]).astype(np.int32)

    def instance_counts(self) -> np.ndarray:
        return self._records.column(self._index["counts"])

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        positions = np.arange(len(self), dtype=np.int32)
        if "boxes" in self._fields:
            starts, stored = self._index["class_starts"], self._index["classes"]
            positions = np.repeat(positions, self._records.column(np.diff(starts)))
            runs = [stored[starts[start] : starts[stop]] for start, stop in self._records.spans]
            classes = self._classes.lookup(np.concatenate(runs))
        else:
            classes = self._labels.lookup(self._records.column(self._index["labels"]))
        return positions[classes >= 0], classes[classes >= 0]

    def _note_unread_keys(self) -> None:
        facts, keys = self._index.metadata, self._layout.keys
        if not keys:
            self.notes["unread_keys"] = (
                f"No image or sound was found, so examples hold the features as stored: {', '.join(facts['fields'])}. "
                "If one is an image, name it, as in keys={'image': ...}."
            )
        elif unread := [key for key in facts.get("stored_keys", ()) if key not in keys.values()]:
            listed = f"The records have keys that are not read: {', '.join(unread)}."
            has_labels = facts["classes"] or facts["labels"] or "label_map" in facts["fields"]
            if not has_labels and (telling := list(filter(_ABOUT_OBJECTS.search, unread))):
                key = next((key for key in telling if "box" in key), telling[0])
                self.notes["unread_keys"] = (
                    f"No labels were found. {listed} If one holds them, name it, as in "
                    f"keys={{{'boxes' if 'box' in key else 'label'!r}: {key!r}}}."
                )
            else:
                self.notes["other_keys"] = f"{listed} keys={{NAME: KEY}} adds one to the examples."

    def unread_labels(self) -> str | None:
        return super().unread_labels() or (
            None if self._fields & {"label", "classes"} else self.notes.get("other_keys")
        )


class ParsedSource(_RecordSource):
    """Records that the user's function turns into examples. Its field `id`, if any, is the record's id."""

    def __init__(self, records: Records, parse: Callable[[bytes], Example], class_names: ClassNames | None) -> None:
        if not callable(parse):
            raise ConfigError(f"parse must be a function from a record's bytes to an example, not {parse!r}.")
        super().__init__(records)
        self._parse = parse
        self._name = getattr(parse, "__qualname__", type(parse).__name__)
        self.class_names = resolve({}, where=self._name, class_names=class_names).names

    def read(self, index: int) -> Example:
        payload, _ = self._records.read(index)
        try:
            example = self._parse(payload)
        except DataError:
            raise
        except Exception as error:
            raise DataError(f"parse={self._name} raised {type(error).__name__}: {error}") from error
        if not isinstance(example, Mapping):
            raise DataError(f"parse={self._name} must return a dict, but returned a {type(example).__name__}.")
        return dict(example)

    def read_id(self, index: int) -> int | str:
        value = self[index].get("id", index) if "id" in self.fields else index
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        return value if isinstance(value, str) else int(value)

    def numeric_ids(self) -> np.ndarray | None:
        try:
            return super().numeric_ids()
        except DataError:  # The record fails, or is skipped, at its step.
            return None

    @functools.cached_property
    def fingerprint_v1(self) -> str:
        return self._records.fingerprint(self._name)


def _box_areas(example: Example) -> np.ndarray:
    sides = example["boxes"][:, 2:] - example["boxes"][:, :2]
    with np.errstate(all="ignore"):
        return (sides[:, 0] * sides[:, 1]).astype(np.float32)


# For a record that lacks what others of its dataset have.
_DEFAULTS: dict[str, Callable[[Example], Any]] = {
    "boxes": lambda example: np.zeros((0, 4)),
    "classes": lambda example: np.zeros(0, np.int32),
    "is_crowd": lambda example: np.zeros(len(example["boxes"]), np.bool_),
    "areas": _box_areas,
    "masks": lambda example: [None] * len(example["boxes"]),
    "label": lambda example: NO_LABEL,
}
