"""Several datasets as one source, drawn by weight in training."""

import bisect
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.settings import convert
from jaxinput.source import Source
from jaxinput.sources.discovery.classes import merged
from jaxinput.sources.views.classes import Renumbering
from jaxinput.user_source import as_source

T = TypeVar("T")

#: Fields that an example may lack without any recipe minding.
_OPTIONAL = frozenset({"areas", "is_crowd", "orientation"})
#: Annotations that a mixture has only if all of its datasets do.
_FURTHER = frozenset(
    {"keypoints", "quads", "label_map", "segment_map", "segment_ids", "depth", "text"}
    | {"negative_classes", "not_exhaustive_classes"}
)


class Origin(NamedTuple):
    """Where a mixture's record is from: the dataset's place in the list, and the record's index and id in it."""

    dataset: int
    record: int
    id: int | str


def mix(sources: Sequence[Any], weights: Sequence[float] | None = None) -> "Mixture":
    """The datasets end to end, as one source whose classes are merged by name.

    Args:
        sources: From `open_source`, or any objects with `__len__` and `__getitem__` that give examples.
        weights: Each dataset's share of the training rows, in any unit. By default the datasets' lengths, which
            draws every record equally often. Evaluation gives each record once, whatever the weights.
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise ConfigError("mix takes a list of one or more sources, as in mix([first, second], weights=[3, 1]).")
    opened = [as_source(source) for source in sources]
    for number, source in enumerate(opened):
        if not len(source):
            raise ConfigError(f"Dataset {number} of the mixture has no records. Leave it out.")
    return Mixture(opened, _checked_weights([len(each) for each in opened] if weights is None else weights, opened))


class Mixture(Source):
    """What `mix` returns.

    Attributes:
        sources: The datasets, in order.
        class_maps: For each dataset, its own class ids to the mixture's. Empty if no dataset names its classes.
    """

    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        self.sources = tuple(sources)
        self.fields = _shared_fields(self.sources)
        self.remote = any(source.remote for source in sources)
        self.mixture = tuple(
            part for source, weight in zip(sources, weights, strict=True) for part in _parts(source, weight)
        )
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self._class_key = next((key for key in ("classes", "label") if key in self.fields), None)
        self.class_names, self.class_maps = _merged_classes([source.class_names for source in sources])
        for number, source in enumerate(sources):
            notes = {kind: f"Dataset {number}: {message}" for kind, message in source.notes.items()}
            self.notes = {**self.notes, **{kind: f"{self.notes.get(kind, '')} {notes[kind]}".strip() for kind in notes}}
        stamps = [source.file_stamps for source in sources]
        self.file_stamps = None if None in stamps else "".join(map(str, stamps))
        self.keypoint_names = _agreed([source.keypoint_names for source in sources])
        self._renumberings: list[Any] = [
            any(old != new for old, new in ids.items()) and Renumbering(ids, 255 in ids) for ids in self.class_maps
        ]
        pairs = list(zip(sources, self.class_maps, strict=True))
        if all(source.thing_classes is not None for source in sources):
            self.thing_classes = frozenset(ids.get(old, old) for each, ids in pairs for old in each.thing_classes or ())
        self.class_frequencies = _agreed([source.class_frequencies for source in sources]) or {}
        self.flip_idx = _agreed([source.flip_idx for source in sources])

    def __len__(self) -> int:
        return self._starts[-1]

    def __repr__(self) -> str:
        return f"<mixture of {len(self.sources)} datasets, {len(self)} records>"

    def origin(self, index: int) -> Origin:
        """Leads a batch's `index` back to the dataset and the id."""
        original = self.id_at(index)
        return Origin(*self._place(int(index)), original)

    def read(self, index: int) -> Example:
        dataset, record = self._place(index)
        example, key = dict(self.sources[dataset][record]), self._class_key
        if "masks" not in self.fields:
            example.pop("masks", None)
        for name in _FURTHER - self.fields:
            example.pop(name, None)
        if self._renumberings[dataset] and not _FURTHER.isdisjoint(example):
            example.update(self._renumberings[dataset].further_fields(example))
        if self.class_names and key is not None and key in example:
            if key == "label" and np.size(example[key]) > 1:
                raise DataError("The label is a vector, which cannot be merged by name. Give one class number instead.")
            example[key] = self._renumbered(dataset, example[key])
        return example

    def read_id(self, index: int) -> int | str:
        dataset, record = self._place(index)
        return self.sources[dataset].read_id(record)

    @property
    def has_ids(self) -> bool:
        return any(source.has_ids for source in self.sources)

    def locate(self, index: int) -> str:
        dataset, record = self._place(index)
        return f"dataset {dataset} of the mixture: {self.sources[dataset].locate(record)}"

    @property
    def fingerprint(self) -> str:
        return self._combined([source.fingerprint for source in self.sources])

    @property
    def fingerprint_v1(self) -> str | None:
        parts = [source.fingerprint_v1 for source in self.sources]
        return None if None in parts else self._combined(parts)

    def known_to_lack(self, field: str) -> bool:
        left_out = field not in self.fields and any(field in source.fields for source in self.sources)
        return left_out or any(source.known_to_lack(field) for source in self.sources)

    def numeric_ids(self) -> np.ndarray | None:
        columns = [ids for source in self.sources if (ids := source.numeric_ids()) is not None]
        joined = np.concatenate([np.zeros(0, np.int32), *columns])
        return joined if len(np.unique(joined)) == len(self) else None

    def image_sizes(self) -> np.ndarray:
        return np.concatenate([source.image_sizes() for source in self.sources])

    def instance_counts(self) -> np.ndarray:
        return np.concatenate([source.instance_counts() for source in self.sources])

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        columns = []
        for dataset, source in enumerate(self.sources):
            records, classes = source.instance_classes()
            if self.class_names:
                # A class without a name is an error of its record, which is raised or skipped at its step.
                named = np.isin(classes, list(self.class_maps[dataset]))
                distinct, which = np.unique(classes[named], return_inverse=True)
                records, classes = records[named], self._renumbered(dataset, distinct)[which]
            columns.append(np.stack([records + self._starts[dataset], classes]).astype(np.int32))
        records, classes = np.concatenate(columns, axis=1)
        return records, classes

    def _id_hashes(self) -> np.ndarray:
        return np.concatenate([source._id_hashes() for source in self.sources])

    def _combined(self, fingerprints: Sequence[str | None]) -> str:
        facts = [
            (fingerprint, len(source), sorted(classes.items()))
            for fingerprint, source, classes in zip(fingerprints, self.sources, self.class_maps, strict=True)
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]

    def _place(self, index: int) -> tuple[int, int]:
        dataset = bisect.bisect_right(self._starts, index) - 1
        return dataset, index - self._starts[dataset]

    def _renumbered(self, dataset: int, classes: Any) -> np.ndarray:
        own, ids = np.asarray(classes), self.class_maps[dataset]
        try:
            numbers = [-1 if value == -1 else ids[value] for value in own.ravel().tolist()]
        except KeyError as error:
            raise DataError(
                f"The class {error} has no name, so it cannot be merged with the other datasets' classes. Add it to "
                "the dataset's class_names."
            ) from None
        return np.array(numbers, np.int32).reshape(own.shape)


def _checked_weights(weights: Any, sources: Sequence[Source]) -> tuple[float, ...]:
    checked = convert(weights, tuple[float, ...], "mix: weights")
    if len(checked) != len(sources):
        raise ConfigError(f"mix was given {len(sources)} sources and {len(checked)} weights. Give one weight each.")
    if min(checked) < 0:
        raise ConfigError(f"The weights {list(checked)} include a negative one. Use 0 to leave a dataset out.")
    if not max(checked):
        raise ConfigError(f"The weights {list(checked)} are all zero. Give at least one dataset a positive weight.")
    return checked


def _parts(source: Source, weight: float) -> list[tuple[int, float]]:
    """A mixture inside a mixture shares out its weight."""
    parts = source.mixture or ((len(source), 1.0),)
    total = sum(share for _, share in parts)
    return [(length, weight * (share / total)) for length, share in parts]


def _agreed(values: Sequence[T]) -> T | None:
    return values[0] if all(value == values[0] for value in values) else None


def _shared_fields(sources: Sequence[Source]) -> frozenset[str]:
    fields = [source.fields for source in sources]
    shared = frozenset.intersection(*fields)
    for field in sorted(
        frozenset.union(*fields) - shared - _OPTIONAL - _FURTHER, key=lambda field: (field == "masks", field)
    ):
        has, lacks = (next(n for n, each in enumerate(fields) if (field in each) == want) for want in (True, False))
        if field != "masks":
            raise ConfigError(
                f"The datasets' fields do not agree: dataset {has} has {field!r}, and dataset {lacks} has only: "
                f"{', '.join(sorted(fields[lacks]))}. Mix datasets of one kind, or wrap one to add or drop the field."
            )
        logger.warning("Dataset %d has no masks, so the mixture leaves out those of the other datasets.", lacks)
    return shared


def _merged_classes(lists: Sequence[Mapping[int, str]]) -> tuple[dict[int, str], list[dict[int, int]]]:
    if any(lists) and not all(lists):
        unnamed = next(number for number, names in enumerate(lists) if not names)
        raise ConfigError(
            f"Dataset {unnamed} has no class names, so its classes cannot be merged with the others' by name. Pass "
            "class_names= to open_source, or give your own source a `class_names` mapping of id to name."
        )
    if not all(isinstance(names, Mapping) for names in lists):
        raise ConfigError("A source's `class_names` must be a mapping of id to name, such as {1: 'cat', 2: 'dog'}.")
    return merged(lists)
