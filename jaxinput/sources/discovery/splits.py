"""Which part of a dataset a `split=` means. Splits are folders or files; `split_lists` adds lists of names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, signatures, split_names
from jaxinput.sources.discovery.listing import ANY_DEPTH, OTHER_SPLIT, Listing, some
from jaxinput.sources.discovery.split_names import is_split, means, mentioned
from jaxinput.sources.storage import Entry

T = TypeVar("T")

#: As `split=`, where lists divide one set of files: all of the files, whatever the lists say.
ALL = "all"
#: The kind of the note that another part is named as the chosen split too.
MORE_OF_SPLIT = "more_of_split"
WRITE_LISTS = "To have them, write train.txt and val.txt beside the data, with a record's file in each line."

_SUBSETS = {"small", "mini", "tiny", "subset", "sample", "debug", "old", "backup"}
_OF_SPLITS = re.compile(r"(?<![a-z])(train|val|test|split|partition|setid|fold)(ing|id|s)?(?![a-z])", re.IGNORECASE)
_TABLES = (".txt", ".csv", ".mat", ".json", ".odgt", ".npy", ".pkl")


def choose(parts: Mapping[str, T], split: str | None, where: str) -> T:
    """The part named `split`, or else with all of its words: "val" finds "instances_validation2017"."""
    if split is not None and not isinstance(split, str):
        raise ConfigError(f"split must be a name, such as 'train', not {split!r}.")
    names = matching(parts, split)
    if len(names) == 1:
        return parts[names[0]]
    if names:
        choices = ", ".join(map(repr, names[:12]))
        outside = " ('' stands for the files outside the others.)" if "" in names else ""
        raise DataError(f"This has several splits: {choices}. Pass one of them as split=.{outside}", where)
    raise ConfigError(f"{where} has no split {split!r}. {_choices(parts)}")


def matching(names: Iterable[str], split: str | None) -> list[str]:
    """The names that `split` may mean."""
    names = list(names)
    if split is None or split in names:
        return names if split is None else [split]
    names = [name for name in names if means(str(split), name)]
    return [name for name in names if means(name, split)] or names


def select(listing: Listing, parts: Mapping[str, Sequence[str]], split: str | None, where: str | None = None) -> str:
    """The name that `choose` takes. The other parts' files and folders are set aside, and `check` compares them."""
    if isinstance(split, str) and not matching(parts, split):
        raise ConfigError(f"{where or listing.name} has no split {split!r}{_unread(listing, parts, split)}")
    chosen = choose({name: name for name in parts}, split, where or listing.name)
    listing.split = mentioned(chosen) or listing.split
    for name, members in parts.items():
        if not name or name == chosen:
            continue
        if _has_more_of(split or chosen, name):
            if signatures.is_for_masks(name):  # It is reported with the other files that are left.
                continue
            listing.note(
                MORE_OF_SPLIT,
                f"Only {chosen!r} is read, and {name!r} is left out. For both, pass split='{chosen}+{name}'.",
            )
        listing.set_aside(members, OTHER_SPLIT)
        listing.other_splits[name] = {"split": name}
    return chosen


def one_file(listing: Listing, files: Sequence[Entry], split: str | None) -> Entry:
    """Of annotation files that each hold a split, the one that `split` means."""
    names = {paths.stem(listing.relative(file.path)): file for file in files}
    if len(files) == 1 and split_names.is_split(own := paths.basename(listing.root)):
        names = {f"{own}/{name}": file for name, file in names.items()}
    return names[select(listing, {name: [file.path] for name, file in names.items()}, split)]


def by_folders(listing: Listing, folders: Iterable[str], root: str) -> dict[str, list[str]]:
    """Groups folders by the splits named in their path from `root` on; "" stands for none."""
    inside = {folder: [] if folder == root else paths.relative(folder, root).split("/") for folder in folders}
    siblings: dict[int, set[str]] = {}
    for names in inside.values():
        for level, name in enumerate(names):
            siblings.setdefault(level, set()).add(name)
    known = {level: set(split_names.among(names)) for level, names in siblings.items()}
    own = [paths.basename(root)] if is_split(paths.basename(root)) or counterparts(listing, root, 1) else []
    groups: dict[str, list[str]] = {}
    for folder, names in inside.items():
        levels = [level for level, name in enumerate(names) if name in known[level]]
        # Inside a split, a "train" beside "bus" is a class.
        named = [names[level] for level in levels if level == levels[0] or known[level] == siblings[level]]
        groups.setdefault("/".join(named or own), []).append(folder)
    return groups


def require(listing: Listing, folder: str, split: str | None) -> None:
    """Refuses a `split` that a folder without further splits is not named as."""
    select(listing, by_folders(listing, [folder], folder), split)


def counterparts(listing: Listing, path: str, levels: int = 3) -> dict[str, str]:
    """What stands in each other split as `path` does in its own, by split. One of its last `levels` names is a split's.

    For "valid/_annotations.json" that is "train/_annotations.json", and for "pets_val.json" it is "pets_train.json".
    """
    below: list[str] = []
    for _ in range(levels):
        name, path = paths.basename(path), paths.parent(path)
        found: dict[str, str] = {}
        others = (
            [entry for entry in listing.listdir(path) if _is_counterpart(entry.name, name)] if mentioned(name) else []
        )
        # Of "train2014" and "train2017", the one with more words in common with "val2017" comes first.
        others.sort(key=lambda entry: -len(set(split_names.words(entry.name)) & set(split_names.words(name))))
        for other in others:
            if (place := _follow(listing, other.path, below)) is not None:
                found.setdefault(mentioned(other.name), place)
        if found:
            return found
        below.insert(0, name)
    return {}


def offer_counterparts(listing: Listing) -> None:
    """Where the user named one split's folder or file, lets `check` compare it with those beside it."""
    if len(listing.entries) == 1 and not listing.other_splits:
        for name, path in counterparts(listing, listing.entries[0].path, 2).items():
            listing.other_splits[name] = {"path": path, "split": None, "images": None}


def may_define(name: str) -> bool:
    """Whether a file is named as one that assigns records to splits, in whatever form."""
    return paths.suffix(name) in _TABLES and _OF_SPLITS.search(name) is not None


def _has_more_of(split: str, name: str) -> bool:
    """Whether a part that was not chosen may hold further records of `split`, as "train_2" does for "train"."""
    extra = set(split_names.words(name)) - set(split_names.words(split))
    return means(split, name) and not extra & _SUBSETS and not any(map(mentioned, extra))


def _unread(listing: Listing, parts: Iterable[str], split: str) -> str:
    """The end of the message for a split that is not there, with the files that might have been it."""
    tables = [listing.relative(file.path) for file in listing.with_suffix(*_TABLES) if may_define(file.name)]
    if not any(parts) and 0 < len(tables) <= 16 and image_files.count_named(listing, ANY_DEPTH):
        return f". It has no splits in a form that is read, though {some(tables)} may define some. {WRITE_LISTS}"
    names = (listing.relative(file.path) for file in image_files.others(listing) + listing.files()[:4096])
    found = next((name for name in (*tables, *names) if split_names.may_mention(name) and means(split, name)), None)
    return f"{f', though {found!r} is named for it' if found else ''}. {_choices(parts)}"


def _choices(names: Iterable[str]) -> str:
    names = list(names)[:12]
    return f"It has: {', '.join(map(repr, names))}." if any(names) else "It has no splits, so leave split= out."


def _is_counterpart(other: str, name: str) -> bool:
    if not split_names.may_mention(other) or mentioned(other) in ("", mentioned(name)):
        return False
    return split_names.rest(other) == split_names.rest(name) or (is_split(other) and is_split(name))


def _follow(listing: Listing, folder: str, names: Sequence[str]) -> str | None:
    for name in names:
        entry = listing.find(paths.join(folder, name))
        if entry is None and mentioned(name):
            entry = next((each for each in listing.listdir(folder) if _is_counterpart(each.name, name)), None)
        if entry is None:
            return None
        folder = entry.path
    return folder
