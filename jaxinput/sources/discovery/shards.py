"""Datasets that are a few large files: their patterns, their splits, and whether any is missing."""

import contextlib
import itertools
import re
from collections.abc import Sequence

import braceexpand

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, split_names, splits
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, some
from jaxinput.sources.storage import AccessRefused, Entry, Storage

_BRACES = re.compile(r"\{[^{}]*(\.\.|,)[^{}]*\}")
_NUMBERED = re.compile(r"(.*?)-?([0-9]{1,6})-of-([0-9]{1,6})")
_COUNTED = re.compile(r"(.*?)([0-9]{1,6})([-_]of[-_]([0-9]{1,6})(?![0-9]).*)", re.IGNORECASE)
_IN_SEQUENCE = re.compile(r"(.*?)(?<![0-9])([0-9]{1,6})((?:\.[a-zA-Z]\w*)*)")
_LIKE_A_SHARD = re.compile(r"(^|-)[0-9]{5}|(^|[_.-])0[0-9]{2}")
_MOST_NAMES = 1_000_000


def expanded(path: str, storage: Storage) -> list[str]:
    """The names that braces stand for, as in "train-{000..127}.tar" or "{a,b}.tar"."""
    with contextlib.suppress(AccessRefused):  # A bucket that may not be listed says so of what it lacks.
        if not _BRACES.search(path) or storage.exists(path):
            return [path]
    ranges = re.findall(r"\{(-?[0-9]+)\.\.(-?[0-9]+)", path)
    if not any(len(a + b) > 40 or abs(int(b) - int(a)) > _MOST_NAMES for a, b in ranges):
        try:
            names = list(itertools.islice(braceexpand.braceexpand(path, escape=False), _MOST_NAMES + 1))
        except ValueError as error:
            raise ConfigError(f"The braces in {path} cannot be read ({error}).") from None
        if len(names) <= _MOST_NAMES:
            return names
    raise ConfigError(f"{path} stands for more than {_MOST_NAMES:,} files.")


def outweigh_images(listing: Listing, files: Sequence[Entry]) -> bool:
    """Whether these files are the dataset, and not a download that lies beside its unpacked images."""
    if not files:
        return False
    groups = listing.by_suffix(ANY_DEPTH)
    pictures = [file for suffix in image_files.SUFFIXES for file in groups.get(suffix, ())]
    at_top = len(pictures) <= 8 and all(listing.relative(file.path).count("/") < 2 for file in pictures)
    are_numbered = all(_LIKE_A_SHARD.search(file.name) for file in files)
    are_larger = sum(file.size for file in files) > 100 * sum(file.size for file in pictures)
    return not pictures or (at_top and (are_numbered or are_larger))


def in_split(listing: Listing, files: Sequence[Entry], split: str | None) -> list[Entry]:
    """The files of one split, which their names or folders tell. Files that were named keep their order."""
    if not listing.folder and split is None and len(listing.entries) == len(files):
        return list(listing.entries)
    by_name = {listing.relative(file.path): file for file in files}
    groups = split_names.group(by_name)
    if list(groups) == [""] and split_names.is_split(paths.basename(listing.root)):
        groups = {paths.basename(listing.root): groups[""]}
    parts: dict[str, list[str]] = {}
    for name, members in groups.items():  # Hugging Face has a folder for each configuration.
        folders = {paths.parent(by_name[member].path) for member in members}
        is_divided = len(folders) > 1 and all(_NUMBERED.search(member) for member in members)
        is_nested = len(folders) > 1 and all(
            member.endswith(".parquet") and f"/{name}/" in member for member in members
        )
        for member in members:
            key = f"{member.rpartition('/')[0]}/{name}".strip("/") if is_divided else name
            key = f"{member.partition(f'/{name}/')[0]}/{name}" if is_nested else key
            parts.setdefault(key, []).append(by_name[member].path)
    chosen = set(parts[splits.select(listing, parts, split)])
    own = [file for file in files if file.path in chosen]
    _check_complete(listing, own)
    note_gaps(listing, own)
    return own


def note_gaps(listing: Listing, files: Sequence[Entry]) -> None:
    """Warns where the numbers of a folder's files skip some, or stop short of a count such as "_of_8"."""
    sets: dict[tuple[str, str, int], dict[int, str]] = {}
    for file in files if listing.folder else ():
        name = listing.relative(file.path)
        if match := _COUNTED.fullmatch(name):
            sets.setdefault((match[1], match[3], int(match[4])), {})[int(match[2])] = match[2]
        elif match := _IN_SEQUENCE.fullmatch(name):
            sets.setdefault((match[1], match[3], 0), {})[int(match[2])] = match[2]
    for (start, end, count), numbers in sets.items():
        first, last, width = min(numbers), max(numbers), min(map(len, numbers.values()))
        if count:
            expected = range(1, count + 1) if last == count else range(count)
        else:  # Years and sizes are no sequence.
            is_sequence = (first < 2 or numbers[first].startswith("0")) and last - first < 2 * len(numbers)
            expected = range(first, last + 1) if is_sequence else range(0)
        if len(numbers) < len(expected):
            missing = (f"{start}{number:0{width}}{end}" for number in expected if number not in numbers)
            listing.note(
                "missing_shards",
                f"Shards are missing from the numbered files ({len(expected) - len(numbers):,}: "
                f"{some(list(itertools.islice(missing, 11)))}). Finish the copy, or name the files by a pattern.",
            )


def _check_complete(listing: Listing, files: Sequence[Entry]) -> None:
    sets: dict[tuple[str, int], set[int]] = {}
    for file in files:
        if match := _NUMBERED.match(file.name):
            sets.setdefault((match[1], int(match[3])), set()).add(int(match[2]))
    for (name, count), numbers in sets.items():
        if len(numbers) < count:
            raise DataError(
                f"Only {len(numbers)} of the {count} shards of {name!r} are here. Finish the download, or name the "
                "files by a pattern to read just these.",
                listing.name,
            )
