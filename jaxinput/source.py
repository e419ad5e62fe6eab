"""The source contract: examples by random access, and the per-record facts that a plan is made from."""

import abc
import functools
import hashlib
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import EXTRA_INSTANCE_KEYS, OPTIONAL_KEYS, SHRUNK, Example
from jaxinput.file_usage import FileUsage
from jaxinput.image_paths import with_image_read
from jaxinput.ops import boxes, codecs, hashing
from jaxinput.parallel import parallel_map

T = TypeVar("T")

_NUMERIC_ID = re.compile(r"(-?[0-9]{1,30})(\.[A-Za-z][A-Za-z0-9]*)?")
_LONG_SCAN = 20_000
#: The attributes that say what a source's annotations mean.
DESCRIPTION = ("class_names", "category_ids", "keypoint_names", "flip_idx", "thing_classes", "class_frequencies")


class Source(abc.ABC):
    """A dataset. Subclasses give `__len__` and `read`; the rest has defaults, which scan where they must.

    A source is read by many threads at once and is pickled into worker processes, so it pickles small and
    opens its files on first use.
    """

    #: Pipeline class id to name. Ids are those of `classes` (from 1), or of `label` (from 0) without boxes.
    class_names: Mapping[int, str] = {}
    #: Pipeline class id to the dataset's own id, for the classes where the two differ.
    category_ids: Mapping[int, int | str] = {}
    #: The name of each of an instance's keypoints, in order; None if the dataset does not name them.
    keypoint_names: tuple[str, ...] | None = None
    #: For each keypoint, the one whose place it takes in a mirrored image; None if the dataset does not say.
    flip_idx: tuple[int, ...] | None = None
    #: Of a panoptic dataset, the ids of the classes that are objects and not stuff.
    thing_classes: frozenset[int] | None = None
    #: Of LVIS, class id to "r", "c" or "f", for rare, common and frequent.
    class_frequencies: Mapping[int, str] = {}
    #: Whether a read waits on a network, so that many should be in flight.
    remote: bool = False
    #: For several datasets end to end: each one's length, and its weight in training.
    mixture: tuple[tuple[int, float], ...] = ()
    #: What is amiss with the dataset as a whole, as kind and message. `check` reports it.
    notes: Mapping[str, str] = {}
    #: How many of the dataset's files are used, and why the others are not; None unless from `open_source`.
    file_usage: FileUsage | None = None
    #: Changes whenever one of the files is written, and may when they are copied. None if that is not known.
    file_stamps: str | None = ""
    #: For each of the dataset's other splits, a function that opens it.
    other_splits: Mapping[str, Callable[[], "Source"]] = {}

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> Example:
        """Reads the record at `0 <= index < len(self)`. A `DataError` need give only the cause."""

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> "Source": ...

    def __getitem__(self, index: int | slice) -> "Example | Source":
        if isinstance(index, slice):
            return Source.select(self, index)
        index = self._checked(index)
        try:
            return self.read(index)
        except DataError as error:
            raise error.at(self.locate(index)) from error.__cause__

    def announce(self, indices: Sequence[int]) -> bool:
        """Starts fetching records that this thread is about to read in order. False if it cannot."""
        return False

    def id_at(self, index: int) -> int | str:
        """The record's exact original id; its index if the dataset has no ids."""
        index = operator.index(index)
        if index < 0:
            raise IndexError(f"Index {index} marks a padding row, which has no id. Select rows by `valid`.")
        return self.read_id(self._checked(index))

    def read_id(self, index: int) -> int | str:
        """`id_at` for an index known to be in range."""
        return index

    @property
    def has_ids(self) -> bool:
        return type(self).read_id is not Source.read_id

    def locate(self, index: int) -> str:
        """Names the file and the record, for messages. Reads nothing."""
        return f"record {index}"

    @property
    def fingerprint(self) -> str:
        """Tells this data from other data, on any host and wherever the files have been moved."""
        return ""

    @property
    def fingerprint_v1(self) -> str | None:
        """The fingerprint in iterator states of version 1; None if it can no longer be worked out."""
        return self.fingerprint

    @functools.cached_property
    def fields(self) -> frozenset[str]:
        """The keys that the examples have."""
        failure = DataError("The dataset has no records.")
        for index in range(min(len(self), 32)):
            try:
                return frozenset(self[index]) - {OPTIONAL_KEYS, EXTRA_INSTANCE_KEYS, SHRUNK}
            except DataError as error:
                failure = error
        raise failure

    def known_to_lack(self, field: str) -> bool:
        """Whether the examples lack `field`, for refusing a recipe before the first step."""
        return field not in self.fields

    def unread_labels(self) -> str | None:
        """Where the dataset has labels that are not read, a message that says so."""
        return self.notes.get("unread_annotations") or self.notes.get("unread_keys")

    def numeric_ids(self) -> np.ndarray | None:
        """int32 [N]: the ids, if all of them read as distinct integers that fit."""
        return numeric_ids(self.read_id(index) for index in range(len(self)))

    def image_sizes(self) -> np.ndarray:
        """int32 [N, 2]: each upright image's height and width; zeros where the record is unreadable."""
        return np.array(self._scan(image_size, (0, 0)), np.int32).reshape(-1, 2)

    def instance_counts(self) -> np.ndarray:
        """int32 [N]: each record's boxes that have an area inside the image; -1 where that is unknown."""
        return np.array(self._scan(lambda example: len(usable_instances(example)), -1), np.int32)

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        """Two int32 arrays of equal length: the record and the class of every instance (or of every label)."""
        lists: list[list[int]] = self._scan(_classes, [])
        records = np.repeat(np.arange(len(self), dtype=np.int32), [len(classes) for classes in lists])
        return records, np.array([value for classes in lists for value in classes], np.int32)

    def select(self, indices: Any) -> "Source":
        """A view of the records at these places, in that order. `indices` may also be a bool for each record."""
        from jaxinput.sources.views import selection

        return selection.select(self, indices)

    def split(self, shares: Mapping[str, float], seed: int = 0, *, group: Any = None) -> dict[str, "Source"]:
        """Disjoint views that cover the source. A record's side depends on its id and `seed` alone.

        Args:
            shares: Such as `{"train": 0.8, "val": 0.2}`.
            group: Keeps records together: a function of the id, the name of a field, or a value for each record.
        """
        from jaxinput.sources.views import splitting

        return splitting.split(self, shares, seed, group)

    def filter(
        self,
        function: Callable[[Example], Any] | None = None,
        *,
        classes: Any = None,
        min_instances: int | None = None,
        min_size: int | None = None,
    ) -> "Source":
        """A view of the records that pass every test. The keywords use the index.

        Args:
            function: Is given each example once, with its image still encoded.
            classes: Names or ids, of which a record must have one.
            min_instances: The fewest boxes; of `classes`, if those are given.
            min_size: The least shorter side of the image, in pixels.
        """
        from jaxinput.sources.views import filtering

        return filtering.filtered(self, function, classes, min_instances, min_size)

    def map_classes(self, mapping: Mapping[Any, str] | Sequence[Any]) -> "Source":
        """A view with only these classes, numbered in the order of their new names.

        Args:
            mapping: Old name or id to new name, or a list of the classes to keep.
        """
        from jaxinput.sources.views import classes

        return classes.map_classes(self, mapping)

    def map(self, function: Callable[[Example], Example], *, class_names: Any = None) -> "Source":
        """A view whose examples are `function`'s results. Give `class_names` if it renumbers classes."""
        from jaxinput.sources.views import mapping

        return mapping.Mapped(self, function, class_names)

    def _id_hashes(self) -> np.ndarray:
        """uint64 [N], as `hashing.of_values` gives for the ids."""
        return hashing.of_values(map(self.read_id, range(len(self)))) if self.has_ids else hashing.of_indices(len(self))

    def _is_indexed(self, method: str) -> bool:
        """Whether the method of this name answers without reading every record."""
        return getattr(type(self), method) is not getattr(Source, method)

    def _checked(self, index: int) -> int:
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"Index {index} is outside a source of {size} records.")
        return index % size

    def _scan(self, measure: Callable[[Example], T], unreadable: T) -> list[T]:
        def one(index: int) -> T:
            try:
                with counters.collecting():
                    return measure(self[index])
            except DataError:
                return unreadable  # The record stays in the plan, and fails or is skipped at its step.

        size = len(self)
        if size > _LONG_SCAN:
            counters.logger.warning(
                "Reading all %d records for their sizes or counts. For the built-in formats, `jaxinput index` "
                "does this once for all hosts; a source of your own can offer them as methods.",
                size,
            )
        return list(parallel_map(one, range(size), remote=self.remote))


def digest(*facts: object) -> str:
    """A short hash of plain values, the same on every host."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:20]


def named_classes(names: Any, source: Source) -> dict[int, str]:
    """The user's `class_names=` for `source`. A list counts from 1 where there are `classes`, and else from 0."""
    if not isinstance(names, Mapping | str) and np.iterable(names):
        names = dict(enumerate(names, "classes" in source.fields))
    if not isinstance(names, Mapping) or not all(
        isinstance(number, int | np.integer) and isinstance(name, str) for number, name in names.items()
    ):
        raise ConfigError(f"class_names must be a list of names, or a mapping of id to name, not {names!r:.80}.")
    return {int(number): str(name) for number, name in names.items()}


def numeric_ids(ids: Iterable[int | str]) -> np.ndarray | None:
    """The ids as int32 if all read as distinct integers that fit ("122.tif" reads as 122), else None."""
    numbers = []
    for value in ids:
        if isinstance(value, str):
            match = _NUMERIC_ID.fullmatch(value)
            if match is None:
                return None
            value = int(match[1])
        if not -(2**31) <= value < 2**31:
            return None
        numbers.append(value)
    array = np.array(numbers, np.int32)
    return array if len(np.unique(array)) == len(array) else None


def image_size(example: Example) -> tuple[int, int]:
    """The upright height and width of the example's image, without decoding it."""
    example = with_image_read(example)
    image = example.get("image")
    if image is None:
        raise DataError("The example has no image.")
    if isinstance(image, bytes | bytearray | memoryview):
        return codecs.image_size(bytes(image), orientation=example.get("orientation", 1))
    height, width = np.shape(image)[:2]
    return height, width


def usable_instances(example: Example) -> np.ndarray:
    """The rows of the example's boxes that have an area inside its image."""
    corners = np.array(example.get("boxes", ()), np.float64).reshape(-1, 4)
    if not len(corners):
        return np.empty(0, np.int64)
    height, width = image_size(example)
    return boxes.clip(corners, float(height), float(width))[1]


def _classes(example: Example) -> list[int]:
    if "classes" in example:
        return np.asarray(example["classes"]).tolist()
    return [int(example["label"])] if example.get("label", -1) >= 0 else []
