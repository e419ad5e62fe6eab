"""Splits that are lists of names, such as "val.txt", alone or together with folders that are splits."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from jaxinput.sources import paths
from jaxinput.sources.discovery import pairing, split_names, splits, text
from jaxinput.sources.discovery.listing import ANY_DEPTH, OTHER_SPLIT, Listing, Reason, some, spread
from jaxinput.sources.discovery.split_names import is_split, mentioned
from jaxinput.sources.storage import Entry

T = TypeVar("T")

NOT_APPLIED = Reason(
    "unapplied_lists", "Lists of splits", "To apply one, pass its name as split=, or else split='all'."
)
_STRANGERS = Reason(
    "unapplied_lists",
    "Lists of splits whose lines mostly name no record",
    "To have one applied, correct it or restore the files that it names.",
)
_PARTIAL = Reason(
    "unapplied_lists",
    "Lists of a part of the split's folder",
    "To apply one, pass its file's name as split=.",
)
_UNLISTED = Reason("unlisted_files", "Files that no split's list names", "Add them to a list to use them.")
_MOST_LISTS = 32
_SUFFIXES = (".txt", ".csv", ".lst", ".list")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{2,3}$")


class _List(NamedTuple):
    path: str
    #: The places of the records that it names, and its lines that name none.
    members: set[int]
    missing: list[str]
    #: The split whose folder its lines spell out; "" for none.
    folder: str


def in_split(
    listing: Listing,
    parts: Mapping[str, Sequence[str]],
    split: str | None,
    records_in: Callable[[Sequence[str]], list[T]],
    path_of: Callable[[T], str],
) -> list[T]:
    """The records of `split`, by the `parts` that `splits.by_folders` gave and by the lists that lie with the data."""
    is_by_folder = any(parts) and (len(parts) > 1 or bool(split and splits.matching(parts, split)))
    folder = choose_folder(listing, parts, split) if is_by_folder else None
    records = records_in(next(iter(parts.values())) if folder is None else parts[folder])
    places = apply(listing, list(map(path_of, records)), split, folder)
    if places is None and folder is None:
        splits.select(listing, parts, split)
    return records if places is None else [records[place] for place in places]


def annotation_files(
    listing: Listing, folders: Mapping[str, list[Entry]], parts: Mapping[str, Sequence[str]], split: str | None
) -> list[Entry]:
    """`in_split` for a format with a file for each image, given by their `folders`."""
    chosen = in_split(
        listing, parts, split, lambda own: [file for folder in own for file in folders[folder]], lambda file: file.path
    )
    for folder in folders.keys() & listing.reasons.keys():  # So that their images can be set aside too.
        listing.set_aside((file.path for file in folders[folder]), listing.reasons[folder])
    return chosen


def choose_folder(listing: Listing, parts: Mapping[str, Sequence[str]], split: str | None) -> str:
    """The part that `split` means; or, where only a list has that name, the part that the list draws from."""
    if isinstance(split, str) and not splits.matching(parts, split):
        lists = _candidates(listing, _bare(split), set())[0]
        for name in splits.matching(lists, _bare(split))[:1]:
            lines = text.lines(text.decode(listing.head(lists[name])))
            if len(sources := splits.matching(parts, _folder_in(lines) or "train")) == 1:
                return splits.select(listing, parts, sources[0])
    return splits.select(listing, parts, split)


def apply(listing: Listing, records: Sequence[str], split: str | None, folder: str | None) -> list[int] | None:
    """The places among the files `records` that the lists give to `split`. None where no lists divide them.

    Args:
        folder: What `choose_folder` gave, if the records are those of one split's folders.
    """
    lists, are_plain = _read(listing, records, split, folder)
    is_folder = folder is not None and bool(splits.matching([folder], split))
    if not lists:
        if folder is not None and not is_folder:  # The list that was to draw from the folder does not.
            splits.choose(dict.fromkeys(sorted([folder, *listing.other_splits])), split, listing.name)
        return None
    if split == splits.ALL and not (folder and listing.other_splits):
        listing.set_aside((each.path for each in lists.values()), Reason("unused_lists", "Lists, with split='all'"))
        return list(range(len(records)))
    own = [name for name in lists if mentioned(name) == (mentioned(folder or "") or "train")]
    if split is None and (not are_plain or len(lists) == len(own) == 1):
        _leave(listing, lists, len(records), NOT_APPLIED)
        return None
    if folder is not None and is_folder:
        drawn = set().union(*(each.members for name, each in lists.items() if name not in own))
        kept = set().union(*(lists[name].members for name in own))
        is_divided = mentioned(folder) == "train" and bool(drawn - kept) and len(drawn) < len(records)
        if not (is_divided or (split in lists and split != folder and not listing.other_splits)):
            listing.set_aside((each.path for name, each in lists.items() if name not in own), OTHER_SPLIT)
            _leave(listing, lists, len(records), _PARTIAL)
            return None
        split = split if split is None or splits.matching(lists, split) else mentioned(folder)
    return _chosen(listing, lists, records, split if split in lists else _bare(split), folder)


def lists_in(files: Iterable[Entry]) -> dict[str, Entry]:
    """The files that are named as lists of splits are, such as "train.txt" and "val_list.txt"."""
    return _by_name([file for file in files if _may_be_list(file) and is_split(paths.stem(file.name))])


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


def _candidates(listing: Listing, split: str | None, stems: set[str]) -> tuple[dict[str, Entry], bool]:
    """The lists with plain names; or else, with False, those such as "pets_train.txt" beside "pets_val.txt"."""
    files = [
        file
        for file in filter(_may_be_list, listing.with_suffix(*_SUFFIXES, depth=ANY_DEPTH))
        if file.path not in listing.claimed and paths.stem(file.name) not in stems  # Not the labels of "test1.jpg".
    ]
    plain = lists_in(files)
    paired = set(split_names.among(paths.stem(file.name) for file in files))
    others = _by_name([file for file in files if paths.stem(file.name) in paired])
    if others and not splits.matching(plain, split) and (not plain or splits.matching(others, split)):
        return others, False
    return plain, True


def _by_name(files: list[Entry]) -> dict[str, Entry]:
    if not files or len(files) > _MOST_LISTS:
        return {}
    if len(named := {paths.stem(file.name): file for file in files}) == len(files):
        return named
    top = paths.common_folder(file.path for file in files)
    return {paths.relative(file.path, top): file for file in files}


def _read(
    listing: Listing, records: Sequence[str], split: str | None, folder: str | None
) -> tuple[dict[str, _List], bool]:
    """The `_candidates` that mostly name these records. A split that has a folder has its list for that folder."""
    if not any(map(_may_be_list, listing.with_suffix(*_SUFFIXES, depth=ANY_DEPTH))):
        return {}, True
    names = [paths.stem(listing.relative(path)) for path in records]
    files, are_plain = _candidates(listing, _bare(split), set(map(paths.basename, names)))
    own = mentioned(folder or "")
    with_folders = set() if folder is None else set(map(mentioned, listing.other_splits)) - {own}
    lists = {}
    for name, file in files.items():
        if mentioned(name) in with_folders:
            listing.set_aside([file.path], OTHER_SPLIT)
            continue
        lines = names_in(listing.peek_text(file.path), names)
        places = pairing.match(lines, names)
        if lines and 2 * places.count(None) <= len(lines):
            header = paths.suffix(file.path) == ".csv" or len(lines[0].split()) > 2
            missing = [line for line, at in zip(lines[header:], places[header:], strict=True) if at is None]
            lists[name] = _List(file.path, {at for at in places if at is not None}, missing, _folder_in(lines))
        elif folder is not None and mentioned(name) != own:
            listing.set_aside([file.path], OTHER_SPLIT)
        elif are_plain:
            listing.set_aside([file.path], _STRANGERS)
    return lists, are_plain


def _leave(listing: Listing, lists: Mapping[str, _List], count: int, reason: Reason) -> None:
    """Accounts for lists that are not applied. One that names every record would change nothing."""
    listing.describe(each.path for each in lists.values() if len(each.members) == count)
    listing.set_aside((each.path for each in lists.values()), reason)


def _chosen(
    listing: Listing, lists: Mapping[str, _List], records: Sequence[str], split: str | None, folder: str | None
) -> list[int]:
    members = {name: each.members for name, each in lists.items()}
    unlisted = set(range(len(records))).difference(*members.values())
    if unlisted and not any(mentioned(name).startswith("train") for name in members):
        members["train"] = unlisted
    parts = {name: [records[place] for place in places] for name, places in members.items()}
    where = f"{listing.name}, by {some([listing.relative(each.path) for each in lists.values()])}"
    chosen = splits.select(listing, parts, split, where)
    listing.describe(each.path for each in lists.values())
    listing.set_aside((records[place] for place in unlisted - members[chosen]), _UNLISTED)
    if chosen in lists and (lost := lists[chosen].missing):
        listing.note(
            "listed_files_missing",
            f"{listing.relative(lists[chosen].path)} names files that are not there ({len(lost):,}: {some(lost)}). "
            "Restore them, or remove the lines.",
        )
    for name, each in lists.items() if folder else ():
        if not each.folder and mentioned(name) != mentioned(folder or ""):
            listing.note(
                "two_readings",
                f"{listing.relative(each.path)} is taken to name files in {folder!r} ({len(each.members):,}), which "
                "then belong to its split. If so, start its lines with that folder; if not, rename the list.",
            )
    return sorted(members[chosen])


def _bare(split: str | None) -> str | None:
    """The split "train.txt" is the list "train", also where a folder has that name."""
    return paths.stem(split) if isinstance(split, str) and paths.suffix(split) in _SUFFIXES else split


def _folder_in(lines: Sequence[str]) -> str:
    return next(filter(None, (split_names.in_path(line.replace("\\", "/")) for line in lines[:2])), "")


def _may_be_list(file: Entry) -> bool:
    return file.size > 0 and paths.suffix(file.path) in _SUFFIXES and split_names.may_mention(file.name)
