"""Which part of a dataset a `split=` means. Splits are folders, files, or lists of names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import pairing, split_names, text
from jaxinput.sources.discovery.listing import ANY_DEPTH, OTHER_SPLIT, Listing, Reason, some, spread
from jaxinput.sources.discovery.split_names import is_split, means, mentioned
from jaxinput.sources.storage import Entry

T = TypeVar("T")

#: As `split=`, where lists divide one set of files: all of the files, whatever the lists say.
ALL = "all"

_MOST_LISTS = 32
_LIST_SUFFIXES = (".txt", ".csv", ".lst", ".list")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{2,3}$")


def choose(parts: Mapping[str, T], split: str | None, where: str) -> T:
    """The part named `split`, or else with all of its words: "val" finds "instances_validation2017"."""
    if split is not None and not isinstance(split, str):
        raise ConfigError(f"split must be a name, such as 'train', not {split!r}.")
    names = matching(parts, split)
    if len(names) == 1:
        return parts[names[0]]
    choices = ", ".join(repr(name) for name in (names or list(parts))[:12])
    if names:
        outside = " ('' stands for the files outside the others.)" if "" in names else ""
        raise DataError(f"This has several splits: {choices}. Pass one of them as split=.{outside}", where)
    advice = f"It has: {choices}." if any(parts) else "It has no splits, so leave split= out."
    raise ConfigError(f"{where} has no split {split!r}. {advice}")


def matching(names: Iterable[str], split: str | None) -> list[str]:
    """The names that `split` may mean."""
    names = list(names)
    if split is None or split in names:
        return names if split is None else [split]
    names = [name for name in names if means(str(split), name)]
    return [name for name in names if means(name, split)] or names


def select(listing: Listing, parts: Mapping[str, Sequence[str]], split: str | None, where: str | None = None) -> str:
    """The name that `choose` takes. The other parts' files and folders are set aside, and `check` compares them."""
    chosen = choose({name: name for name in parts}, split, where or listing.name)
    listing.split = mentioned(chosen) or listing.split
    for name, members in parts.items():
        if name and name != chosen:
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


def lists_in(files: Iterable[Entry]) -> dict[str, Entry]:
    """The files that are named as lists of splits are, such as "train.txt" and "val_list.txt"."""
    candidates = (file for file in files if file.size and paths.suffix(file.path) in _LIST_SUFFIXES)
    found = [file for file in candidates if _may_be_split(file.name) and is_split(paths.stem(file.name))]
    if not found or len(found) > _MOST_LISTS:
        return {}
    if len(named := {paths.stem(file.name): file for file in found}) == len(found):
        return named
    top = paths.common_folder(file.path for file in found)
    return {paths.relative(file.path, top): file for file in found}


def by_lists(listing: Listing, records: Sequence[str], split: str | None, *, is_chosen: bool) -> list[int] | None:
    """The places among the files `records` that the list of `split` names. None where no lists divide them.

    With `is_chosen`, the folders have decided the split already, and the lists are only accounted for.
    """
    candidates = [file for file in listing.with_suffix(*_LIST_SUFFIXES, depth=ANY_DEPTH) if _may_be_split(file.name)]
    if not candidates:
        return None
    names = [paths.stem(listing.relative(path)) for path in records]
    stems = set(map(paths.basename, names))  # The labels of "test1.jpg" are no list.
    lists = lists_in(
        file for file in candidates if file.path not in listing.claimed and paths.stem(file.name) not in stems
    )
    members: dict[str, set[int]] = {}
    missing: dict[str, list[str]] = {}
    for name, file in lists.items():
        lines = names_in(listing.peek_text(file.path), names)
        places = pairing.match(lines, names, mentioned(name) if is_chosen else "")
        if lines and 2 * places.count(None) <= len(lines):
            members[name] = {place for place in places if place is not None}
            header = paths.suffix(file.path) == ".csv"
            missing[name] = [line for line, at in zip(lines[header:], places[header:], strict=True) if at is None]
        elif is_chosen and mentioned(name) != listing.split:
            listing.set_aside([file.path], OTHER_SPLIT)
    files = {name: lists[name].path for name in members}
    unlisted = set(range(len(records))).difference(*members.values())
    if split == ALL and members:
        listing.set_aside(files.values(), Reason("unused_lists", "Lists of splits, with split='all'"))
        return list(range(len(records)))
    if is_chosen or not members or (split is None and list(map(mentioned, members)) == ["train"]):
        listing.describe(path for name, path in files.items() if len(members[name]) == len(records))
        return None
    if unlisted and not any(mentioned(name).startswith("train") for name in members):
        members["train"] = unlisted
    parts = {name: [records[place] for place in places] for name, places in members.items()}
    where = f"{listing.name}, by {some([listing.relative(path) for path in files.values()])}"
    chosen = select(listing, parts, split, where)
    listing.describe(files.values())
    if lost := missing.get(chosen):
        listing.note(
            "listed_files_missing",
            f"{listing.relative(files[chosen])} names files that are not there ({len(lost):,}: {some(lost)}). "
            "Restore them, or remove the lines.",
        )
    return sorted(members[chosen])


def names_in(content: str, known: Sequence[str]) -> list[str]:
    """A list's names without suffixes. A line is a name, or has a column of names beside labels or other paths."""
    lines = [line.replace("\\", "/") for line in text.lines(content)]
    last_parts = {pairing.folded(paths.basename(name)) for name in known}

    def column(line: str, separator: str, number: int) -> str:
        cells = [line] if not separator else line.rsplit(None, 1) if separator == " " else re.split(separator, line)
        name = cells[min(number, len(cells) - 1)].strip("\"' ").removeprefix("./")
        return name if pairing.folded(paths.basename(name)) in last_parts else _FILE_SUFFIX.sub("", name)

    def hits(reading: tuple[str, int]) -> int:
        return sum(pairing.folded(paths.basename(column(line, *reading))) in last_parts for line in spread(lines, 64))

    readings = [("", 0), (" ", 0), *((separator, number) for separator in ("[,;\t]", r"\s+") for number in range(4))]
    reading = max(readings, key=hits)
    return [column(line, *reading) for line in lines] if hits(reading) else []


def _may_be_split(name: str) -> bool:
    return re.search("train|val|test|dev", name, re.IGNORECASE) is not None


def _is_counterpart(other: str, name: str) -> bool:
    if not _may_be_split(other) or mentioned(other) in ("", mentioned(name)):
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
