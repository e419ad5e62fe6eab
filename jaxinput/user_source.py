"""Any object with `__len__` and `__getitem__` as a source."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.source import Source


class UserSource(Source):
    """Uses what the object offers of `Source`'s attributes and methods, and the defaults for the rest."""

    def __init__(self, records: Any) -> None:
        self._records, self._size = records, len(records)
        for name in ("class_names", "category_ids", "thing_classes", "class_frequencies", "remote", "locate"):
            if hasattr(records, name):
                setattr(self, name, getattr(records, name))
        if (names := getattr(records, "keypoint_names", None)) is not None:
            self.keypoint_names = tuple(map(str, names))
        if (order := getattr(records, "flip_idx", None)) is not None:
            self.flip_idx = tuple(map(int, order))

    def __len__(self) -> int:
        return self._size

    def read(self, index: int) -> Example:
        example = self._records[index]
        if not isinstance(example, Mapping):
            raise ConfigError(
                f"Record {index} of the source is {type(example).__name__}, not an example. Have the source return "
                'dicts, such as {"image": ..., "label": ...}, or open record files with open_source.'
            )
        return dict(example)

    def read_id(self, index: int) -> int | str:
        return plain_id(self._records.id_at(index)) if self.has_ids else index

    @property
    def has_ids(self) -> bool:
        return hasattr(self._records, "id_at")

    @property
    def fingerprint(self) -> str:
        offered = getattr(self._records, "fingerprint", "")
        return str(offered() if callable(offered) else offered)

    def known_to_lack(self, field: str) -> bool:
        return False  # Finding out would take a read, and the user's own steps may add the field.

    def image_sizes(self) -> np.ndarray:
        return self._offered("image_sizes", (self._size, 2))

    def instance_counts(self) -> np.ndarray:
        return self._offered("instance_counts", (self._size,))

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        records, classes = getattr(self._records, "instance_classes", super().instance_classes)()
        return np.asarray(records, np.int32), np.asarray(classes, np.int32)

    def _is_indexed(self, method: str) -> bool:
        return hasattr(self._records, method)

    def _offered(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        offered = getattr(self._records, name, getattr(super(), name))
        column = np.asarray(offered() if callable(offered) else offered, np.int32)
        if column.shape != shape:
            raise DataError(f"The source's {name} is {list(column.shape)}, but it must be {list(shape)}.")
        return column


def plain_id(value: Any) -> int | str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.item() if isinstance(value, np.generic) else value


def as_source(records: Any, *, as_given: bool = False) -> Source:
    """What a function that takes any source makes of it.

    With `as_given`, a Hugging Face Dataset keeps its own columns and decoding, for a user's code that expects them.
    """
    if isinstance(records, Source):
        return records
    if isinstance(records, str | bytes | os.PathLike):
        raise ConfigError(f"{records!r} is a path, not a source. Pass jaxinput.open_source({records!r}).")
    if not (hasattr(records, "__len__") and hasattr(records, "__getitem__")):
        raise ConfigError(f"A source needs __len__ and __getitem__, which {type(records).__name__} lacks.")
    from jaxinput.sources.views import from_grain, in_memory

    if (not as_given and in_memory.huggingface.is_dataset(records)) or in_memory.is_columns(records):
        return in_memory.as_source(records)
    view = from_grain.view_of(records)
    return UserSource(records) if view is None else view
