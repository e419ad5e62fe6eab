"""Which part of a dataset a `split=` means."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery.listing import Target

T = TypeVar("T")

_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPLIT = re.compile(
    r"(obj_)?(train|training|val|valid|validation|test|testing|trainval|dev|eval)([0-9]*|_data)",
    re.IGNORECASE,
)


def is_split(name: str) -> bool:
    """Whether a folder or file is named as a split, like "valid" or "train2017"."""
    return _SPLIT.fullmatch(name) is not None


def means(split: str, name: str) -> bool:
    """Whether `name` has all the words of `split`, in any of their spellings."""
    return bool(wanted := _words(split)) and wanted <= _words(name)


def group(folders: Iterable[str], root: str) -> dict[str, list[str]]:
    """Groups folders by the split named in their path from `root` on; "" stands for none."""
    groups: dict[str, list[str]] = {}
    for folder in folders:
        names = [] if folder == root else paths.relative(folder, root).split("/")
        named = [name for name in names if is_split(name)] or filter(is_split, [paths.basename(root)])
        groups.setdefault("/".join(named), []).append(folder)
    return groups


def siblings(target: Target, folder: str) -> list[str]:
    """The other splits' folders, if `folder` is that of a split."""
    entries = target.listdir(paths.parent(folder)) if is_split(paths.basename(folder)) else []
    return [entry.path for entry in entries if entry.is_dir and is_split(entry.name) and entry.path != folder]


def choose(parts: Mapping[str, T], split: str | None, where: str) -> T:
    """The part named `split`, or else with all of its words: "val" finds "instances_validation2017"."""
    if split is not None and not isinstance(split, str):
        raise ConfigError(f"split must be a name, such as 'train', not {split!r}.")
    names = list(parts)
    if split is not None and split in parts:
        names = [split]
    elif split is not None:
        names = [name for name in names if means(split, name)]
        names = [name for name in names if means(name, split)] or names
    if len(names) == 1:
        return parts[names[0]]
    choices = ", ".join(map(repr, (names or list(parts))[:12]))
    if names:
        raise DataError(f"This has several splits: {choices}. Pass one of them as split=.", where)
    advice = f"It has: {choices}." if any(parts) else "It has no splits, so leave split= out."
    raise ConfigError(f"{where} has no split {split!r}. {advice}")


def _words(name: str) -> set[str]:
    return {_SPELLINGS.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", name.lower())}
