"""The one rule for names such as "train", "valid" and "X_test". `splits` applies it to a dataset."""

import functools
import re
from collections import Counter
from collections.abc import Iterable

_SPLITS = {
    **{name: name for name in ("train", "val", "test", "trainval", "dev", "eval")},
    **{"training": "train", "valid": "val", "validation": "val", "testing": "test"},
}
_NESTED = ({"train", "trainval"}, {"val", "trainval"})
#: Words that add nothing to the name of a split.
_FILLERS = {"set", "data", "dataset", "split", "list", "obj", "images", "image", "imgs", "img"}
_ANY_SPLIT = re.compile("train|val|test|dev", re.IGNORECASE)
_JOINED = re.compile(rf"({'|'.join(_SPLITS)})({'|'.join(_FILLERS)})")


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """The name's words and numbers in lower case, with one spelling for each split."""
    found: list[str] = []
    for word in re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        found += joined.groups() if (joined := _JOINED.fullmatch(word)) else [word]
    return tuple(_SPLITS.get(word, word) for word in found)


def mentioned(name: str) -> str:
    """The first split that a name speaks of, as "val" in "instances_validation2017.json"; "" if there is none."""
    return next((word for word in words(name) if word in _SPLITS), "")


def may_mention(name: str) -> bool:
    """A quick test that goes before `mentioned` where there are many names."""
    return _ANY_SPLIT.search(name) is not None


def rest(name: str) -> tuple[str, ...]:
    """What the names of one dataset's splits have in common: all words but splits and numbers."""
    return tuple(word for word in words(name) if word not in _SPLITS and not word.isdigit())


def is_split(name: str) -> bool:
    """Whether a name is that of a split and nothing else, like "valid", "train2017" or "test_set"."""
    return bool(mentioned(name)) and _FILLERS.issuperset(rest(name))


def as_training(name: str) -> str:
    """The name that another split's file would have in the training split."""
    return re.sub(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])", "train", name, flags=re.IGNORECASE)


def ends_in_split(name: str) -> bool:
    return any(word in _SPLITS for word in words(name)[-1:])


def in_path(path: str) -> str:
    """The split that the innermost of a file's folders is named as; "" if there is none."""
    return next((mentioned(name) for name in path.split("/")[-2::-1] if is_split(name)), "")


def among(names: Iterable[str]) -> list[str]:
    """Those of a folder's subfolders that are splits. "cars_train" is one beside "cars_test", and not alone."""
    names = list(names)
    alike: dict[tuple[str, ...], set[str]] = {}
    for name in filter(mentioned, names):
        alike.setdefault(rest(name), set()).add(mentioned(name))
    if all(map(ends_in_split, names)) and len({words(name)[-1] for name in names}) > 1:
        return names
    return [name for name in names if is_split(name) or (mentioned(name) and len(alike[rest(name)]) > 1)]


def group(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups files by the split that their names speak of; "" stands for none.

    A split that all of the names speak of is part of the dataset's name, as in "test_pets-train" and "test_pets-val".
    """
    spoken = {name: [word for part in name.split("/") for word in words(part) if word in _SPLITS] for name in names}
    shared = set.intersection(*map(set, spoken.values())) if spoken else set()
    if len({frozenset(found) for found in spoken.values()}) == 1:
        shared = set()
    groups: dict[str, list[str]] = {}
    for name, found in spoken.items():
        groups.setdefault(next((word for word in found if word not in shared), found[0] if found else ""), []).append(
            name
        )
    return groups


def overlap(split: str, name: str) -> bool:
    """Whether `name` speaks of `split`, of a split that includes it as "trainval" does, or of a part of it."""
    return any(word in _SPLITS and (split == word or {split, word} in _NESTED) for word in words(name))


def means(split: str, name: str) -> bool:
    """Whether `name` has all the words of `split`, in any of their spellings."""
    return bool(wanted := Counter(words(split))) and wanted <= Counter(words(name))
