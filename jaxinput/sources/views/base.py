"""What every view has."""

import functools

import numpy as np

from jaxinput.example import Example
from jaxinput.source import DESCRIPTION, Source


class View(Source):
    """Has the records, the ids and the description of `parent`. A subclass overrides what it changes."""

    #: For a part of a split, how many splits its records have come through.
    _num_splits = 0

    def __init__(self, parent: Source) -> None:
        self.parent = parent
        for name in (*DESCRIPTION, "remote", "mixture", "notes", "file_usage", "file_stamps"):
            setattr(self, name, getattr(parent, name))

    def __len__(self) -> int:
        return len(self.parent)

    def __repr__(self) -> str:
        return f"<view of {len(self)} records of {self.parent!r}>"

    def read(self, index: int) -> Example:
        return self.parent[index]

    def read_id(self, index: int) -> int | str:
        return self.parent.read_id(index)

    @property
    def has_ids(self) -> bool:
        return self.parent.has_ids

    def locate(self, index: int) -> str:
        return self.parent.locate(index)

    @property
    def fingerprint(self) -> str:
        return self.parent.fingerprint

    @functools.cached_property
    def fields(self) -> frozenset[str]:
        return self.parent.fields

    def known_to_lack(self, field: str) -> bool:
        return self.parent.known_to_lack(field)

    def unread_labels(self) -> str | None:
        return self.parent.unread_labels()

    def numeric_ids(self) -> np.ndarray | None:
        return self.parent.numeric_ids()

    def image_sizes(self) -> np.ndarray:
        return self.parent.image_sizes()

    def instance_counts(self) -> np.ndarray:
        return self.parent.instance_counts()

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        return self.parent.instance_classes()

    def _id_hashes(self) -> np.ndarray:
        return self.parent._id_hashes()

    def _is_indexed(self, method: str) -> bool:
        return self.parent._is_indexed(method)
