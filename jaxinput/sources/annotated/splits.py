"""Which part of a dataset a `split=` means."""

import re
from collections.abc import Mapping
from typing import TypeVar

from jaxinput.errors import ConfigError, DataError

T = TypeVar("T")

_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPLIT = re.compile(
    r"(train|training|val|valid|validation|test|testing|trainval|dev|eval)[0-9]*", re.IGNORECASE
)


def is_split(name: str) -> bool:
    """Whether a folder or file is named as a split, like "valid" or "train2017"."""
    return _SPLIT.fullmatch(name) is not None


def choose(parts: Mapping[str, T], split: str | None, where: str) -> T:
    """The part whose name is `split`, or else has all of its words: "val" finds "instances_validation2017"."""
    if split is not None and not isinstance(split, str):
        raise ConfigError(f"split must be a name, such as 'train', not {split!r}.")
    names = list(parts)
    if split in parts:
        names = [split]
    elif split is not None:
        wanted = _words(split)
        names = [name for name in names if wanted and wanted <= _words(name)]
        names = [name for name in names if wanted == _words(name)] or names
    if len(names) == 1:
        return parts[names[0]]
    choices = ", ".join(map(repr, (names or list(parts))[:12]))
    if names:
        raise DataError(f"This has several splits: {choices}. Pass one of them as split=.", where)
    advice = f"It has: {choices}." if any(parts) else "It has no splits, so leave split= out."
    raise ConfigError(f"{where} has no split {split!r}. {advice}")


def _words(name: str) -> set[str]:
    return {_SPELLINGS.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", name.lower())}
