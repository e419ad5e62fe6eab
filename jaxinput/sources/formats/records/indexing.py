"""The one pass over record files that finds every record, and all that a plan needs to know of it.

Columns, by record: `frames` (file, offset, length, checksum, height, width, orientation), `counts`, `labels`,
`ids` and `class_starts`, which cuts `classes`; by file: `starts`. Class ids are as stored.
"""

import array
import dataclasses
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxinput import machine
from jaxinput.errors import ConfigError, DataError
from jaxinput.ops import boxes
from jaxinput.parallel.threads import JOIN_TIMEOUT_SECONDS, ThreadPool
from jaxinput.progress import progress
from jaxinput.source import numeric_ids
from jaxinput.sources import paths
from jaxinput.sources.formats.records import files, layouts, tfrecord
from jaxinput.sources.formats.records.layouts import Layout
from jaxinput.sources.formats.records.tf_example import Features
from jaxinput.sources.indexing import index_file, index_store
from jaxinput.sources.indexing.index_file import Columns, Index
from jaxinput.sources.indexing.table import LARGEST_FRACTION
from jaxinput.sources.storage import Entry, Storage

NO_LABEL = -1
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,30}")
_SAMPLED_RECORDS, _SAMPLED_BYTES = 32, 4 << 20
_BROKEN_FILES_SHOWN = 100
_MOST_PAIRS = 200_000


def load(
    storage: Storage,
    entries: Sequence[Entry],
    keys: Mapping[str, str | None] | None,
    exif: str,
    exact: bool = False,
    box_form: layouts.BoxForm | None = None,
) -> Index:
    """The files' index. `keys` are overrides, or if `exact` all keys; with None, only the framing is read."""

    def build() -> tuple[Columns, dict[str, Any]]:
        if keys is None:
            return _build(storage, entries, None, {}, [])
        sample = None if exact else _sample(storage, entries)
        chosen = keys if sample is None else layouts.choose_keys(sample, keys)
        layout = Layout({role: key for role, key in chosen.items() if key}, exif, box_form=box_form)
        return _build(storage, entries, layout, {} if exact else keys, list(sample or ()))

    root = paths.common_folder(entry.path for entry in entries)
    settings = None if keys is None else [sorted(keys.items()), exif, exact]
    is_plain = box_form in (None, layouts.BoxForm())
    former = index_store.Former("records-1", settings, lambda old: keys is None or exact or _is_sound(old), _missed)
    return index_store.load(
        "records-2",
        build,
        storage=storage,
        root=root,
        sampled=entries,
        settings=[settings, None if is_plain else box_form],
        former=former if is_plain else None,
    )


def _is_sound(index: Index) -> bool:
    """Whether most records were read, and kept any boxes that they have."""
    counts, objects = index["counts"], np.diff(index["class_starts"])
    return bool(np.mean((counts < 0) | ((counts == 0) & (objects > 0))) < 0.5)


def _missed(index: Index) -> str:
    return "compared only the first name of each class with the label map" if index.metadata["class_texts"] else ""


@dataclasses.dataclass
class _Facts:
    """What the records of one file hold."""

    kind: str
    #: The keys that the user named and no record has had yet; shared by all files.
    unseen: set[str]
    frames: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    classes: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    #: For each record: its usable boxes, its objects and its label.
    numbers: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    ids: list[int | str | None] = dataclasses.field(default_factory=list)
    fields: set[str] = dataclasses.field(default_factory=set)
    class_texts: dict[int, str] = dataclasses.field(default_factory=dict)
    label_texts: dict[int, str] = dataclasses.field(default_factory=dict)
    #: Every class id with every name that is spelt out for it.
    class_pairs: set[tuple[int, str]] = dataclasses.field(default_factory=set)
    #: How many records have boxes, and how many have only boxes that are too large to be fractions.
    with_boxes: int = 0
    in_pixels: int = 0
    #: Why the first intact record that cannot be read cannot be.
    failure: DataError | None = None

    def add(self, file: int, frame: tfrecord.Frame, layout: Layout | None) -> None:
        identity, geometry, numbers = None, None, (-1, 0, NO_LABEL)
        # A record that cannot be read stays in the index, and fails or is skipped at its step.
        if layout is not None and tfrecord.checksum(frame.payload) == frame.checksum:
            try:
                features = Features(frame.payload)
                self.unseen -= {key for key in list(self.unseen) if key in features}
                identity = layout.identify(features)
                geometry, numbers = self._measure(features, layout)
            except DataError as error:
                self.failure = self.failure or DataError(error.cause, f"record {len(self.ids)}")
        self.frames.extend((file, frame.offset, frame.length, frame.checksum, *(geometry or (0, 0, 1))))
        self.numbers.extend(numbers)
        self.ids.append(identity)

    def _measure(self, features: Features, layout: Layout) -> tuple[layouts.Geometry | None, tuple[int, int, int]]:
        example, geometry = layout.read(features, decode=False)
        self.fields.update(example)
        if not layout.keys:
            return None, (0, 0, NO_LABEL)
        classes, label = example.get("classes", ()), example.get("label", NO_LABEL)
        self.classes.extend(classes)
        if len(texts := layout.texts(features, "class_text")) == len(classes) and len(self.class_pairs) < _MOST_PAIRS:
            self.class_pairs.update(pair for pair in zip(classes, texts, strict=True) if pair[1])
        if not self.class_texts.keys() >= set(classes):
            _note_texts(self.class_texts, classes, texts)
        if label != NO_LABEL and label not in self.label_texts:
            _note_texts(self.label_texts, [label], layout.texts(features, "label_text"))
        usable = 0
        if geometry is not None and classes:
            usable = len(boxes.clip(example["boxes"], float(geometry[0]), float(geometry[1]))[1])
            self.with_boxes += 1
            self.in_pixels += first_pixel_value(example["boxes"], geometry) is not None
        return geometry, (usable, len(classes), label)


def first_pixel_value(corners: np.ndarray, size: Sequence[int]) -> float | None:
    """If every box reaches so far outside an image of `size` that it was stored in pixels, a number that shows it."""
    if not len(corners) or not max(corners[0, 2] / size[0], corners[0, 3] / size[1]) > LARGEST_FRACTION:
        return None
    stored = corners / np.tile(size[:2], 2)
    is_far = np.isfinite(stored) & (stored > LARGEST_FRACTION)
    return float(stored[is_far][0]) if is_far.any(axis=1).all() else None


def _note_texts(known: dict[int, str], ids: Sequence[int], texts: Sequence[str]) -> None:
    if len(ids) == len(texts):
        known.update({key: text for key, text in zip(ids, texts, strict=True) if text and key not in known})


def _sample(storage: Storage, entries: Sequence[Entry]) -> Features:
    """Of the first intact records, the one with the most keys."""
    failure = None
    for entry in entries:
        found = []
        try:
            with files.scanning(storage, entry) as (_, frames):
                for number, frame in enumerate(frames):
                    try:
                        found.append(_features(frame))
                    except DataError as error:
                        failure = failure or error.at(f"{entry.path}, record {number}")
                    if number >= _SAMPLED_RECORDS or (found and frame.offset + frame.length > _SAMPLED_BYTES):
                        break
        except DataError as error:  # The full scan reports it, along with any other broken file.
            failure = failure or error
        if found:
            return max(found, key=lambda features: len(list(features)))
    raise failure or DataError("There are no records. Check that writing finished.", entries[0].path)


def _features(frame: tfrecord.Frame) -> Features:
    if tfrecord.checksum(frame.payload) != frame.checksum:
        raise DataError("The record's checksum is wrong. Copy or write the file again.")
    features = Features(frame.payload)
    if not list(features):
        raise DataError("The record has no tf.Example features. Pass parse= to read it yourself.")
    return features


def _build(
    storage: Storage,
    entries: Sequence[Entry],
    layout: Layout | None,
    given: Mapping[str, str | None],
    stored_keys: list[str],
) -> tuple[Columns, dict[str, Any]]:
    unseen = {key for key in given.values() if key} - {layouts.BY_TEXT, layouts.ONE_CLASS}
    stopped = threading.Event()

    def scan(file: int, advance: Callable[[int], Any]) -> _Facts | DataError:
        try:
            with files.scanning(storage, entries[file]) as (kind, frames):
                facts = _Facts(kind, unseen)
                for frame in frames:
                    if stopped.is_set():
                        break
                    facts.add(file, frame, layout)
                    advance(frame.length)
        except DataError as error:
            return error
        return facts

    threads = 16 if paths.is_remote(entries[0].path) else min(machine.usable_cores(), 4)
    with progress(label="Indexing", total=sum(entry.size for entry in entries), unit="B") as bar:
        pool = ThreadPool(threads)
        try:
            scans = [task.result() for task in [pool.submit(scan, file, bar.update) for file in range(len(entries))]]
        finally:
            stopped.set()
            pool.close()
            pool.join(JOIN_TIMEOUT_SECONDS)
    if broken := [result for result in scans if isinstance(result, DataError)]:
        listed = "".join(f"\n  {error}" for error in broken[:_BROKEN_FILES_SHOWN])
        raise broken[0] if len(broken) == 1 else DataError(f"{len(broken)} files cannot be read:{listed}")
    if unseen:
        raise ConfigError(f"keys names {min(unseen)!r}, which no record has. Check its spelling.")
    sound = [result for result in scans if isinstance(result, _Facts)]
    columns, metadata = _merged(sound, layout)
    failures = ((entry, facts.failure) for entry, facts in zip(entries, sound, strict=True) if facts.failure)
    if stored_keys and (columns["counts"] < 0).all() and (first := next(failures, None)):
        raise DataError(
            f"{first[1].cause} No record can be read. Their keys are: {', '.join(stored_keys)}. If the image, the "
            "boxes or the classes are under other keys than usual, name those, as in keys={'classes': KEY}.",
            f"{first[0].path}, {first[1].where}",
        )
    return columns, {**metadata, "stored_keys": stored_keys}


def _merged(scans: Sequence[_Facts], layout: Layout | None) -> tuple[Columns, dict[str, Any]]:
    def joined(name: str) -> np.ndarray:
        return np.concatenate([np.array(getattr(facts, name), np.int64) for facts in scans])

    def texts(name: str) -> list[tuple[int, str]]:
        return sorted({key: text for facts in scans[::-1] for key, text in getattr(facts, name).items()}.items())

    counts, objects, labels = joined("numbers").reshape(-1, 3).T
    columns = {
        "frames": joined("frames").reshape(-1, 7),
        "starts": np.cumsum([0, *(len(facts.ids) for facts in scans)]),
        "counts": counts.astype(np.int32),
        "labels": labels,
        "classes": joined("classes"),
        "class_starts": np.concatenate([[0], np.cumsum(objects)]),
    }
    exact = layout is not None and "exact_id" in layout.keys
    columns.update(_id_columns([identity for facts in scans for identity in facts.ids], exact))
    metadata = {
        "kinds": [facts.kind for facts in scans],
        "keys": layout.keys if layout else {},
        "fields": sorted(set().union(*(facts.fields for facts in scans))),
        "classes": np.unique(columns["classes"]).tolist(),
        "labels": np.unique(labels[labels != NO_LABEL]).tolist(),
        "class_texts": texts("class_texts"),
        "label_texts": texts("label_texts"),
        "class_pairs": sorted(set().union(*(facts.class_pairs for facts in scans))),
        "in_pixels": 2 * sum(facts.in_pixels for facts in scans) > sum(facts.with_boxes for facts in scans),
    }
    return columns, metadata


def _id_columns(ids: list[int | str | None], exact: bool) -> dict[str, np.ndarray]:
    """`ids` holds "i" (integer) or "s" (string) and the id's text; nothing for a record without an id."""
    known = [identity for identity in ids if identity is not None]
    if not known:
        return {}
    # Converters write integer ids in decimal, as the key holds bytes.
    decimal = not exact and all(isinstance(value, int) or _DECIMAL.fullmatch(value) for value in known)
    tagged = ("" if value is None else f"{'i' if decimal or isinstance(value, int) else 's'}{value}" for value in ids)
    columns = index_file.pack("ids", tagged)
    if (numbers := numeric_ids(known)) is not None:
        # A record whose id is unknown, as when it is damaged, must not cost all the others theirs.
        columns["numeric_ids"] = np.full(len(ids), -1, np.int32)
        columns["numeric_ids"][[identity is not None for identity in ids]] = numbers
    return columns
