"""Datasets that are a few large files: their patterns, their splits, and whether any is missing."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import braceexpand

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, split_names, splits
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, some
from jaxinput.sources.storage import AccessRefused, Entry, Storage

_BRACES = re.compile(r"\{[^{}]*(\.\.|,)[^{}]*\}")
_NUMBERED = re.compile(r"(.*?)-?([0-9]{1,6})-of-([0-9]{1,6})")
_COUNTED = re.compile(r"(.*?)([0-9]{1,6})(([-_]of[-_]([0-9]{1,6}))(?![0-9]).*)", re.IGNORECASE)
_IN_SEQUENCE = re.compile(r"(.*?)(?<![0-9])([0-9]{1,6})((?:\.[a-zA-Z]\w*)*)")
_LIKE_A_SHARD = re.compile(r"(^|-)[0-9]{5}|(^|[_.-])0[0-9]{2}")
_MOST_NAMES = 1_000_000


class _Series(NamedTuple):
    """What stands before and after the number in some shards' paths, and their count if they state one, or 0."""

    start: str
    end: str
    total: int

    def in_any_split(self) -> "_Series":
        return self._replace(start=split_names.as_training(self.start.rpartition("/")[2]))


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
    note_gaps(listing, own, files)
    return own


def note_gaps(listing: Listing, own: Sequence[Entry], every: Sequence[Entry]) -> None:
    """Warns where the numbers of a folder's `own` files skip some, or stop short of a count such as "_of_8"."""
    if not listing.folder:
        return
    kindred: dict[_Series, list[int]] = {}
    for series, members in _series(listing, every).items():
        kindred.setdefault(series.in_any_split(), []).extend(members)
    for series, members in _series(listing, own).items():
        numbers = kindred[series.in_any_split()]
        # Where no number occurs twice, one sequence was dealt out to the splits or folders.
        present = set(numbers if len(set(numbers)) == len(numbers) else members)
        first, last = min(members), max(members)
        if series.total:
            expected = range(1, series.total + 1) if max(present) == series.total else range(series.total)
        else:  # Years and sizes are no sequence.
            is_sequence = (first < 2 or members[first][2].startswith("0")) and last - first < 2 * len(members)
            expected = range(first, last + 1) if is_sequence else range(0)
        if missing := [number for number in expected if number not in present]:
            width, ends = min(len(match[2]) for match in members.values()), {match[3] for match in members.values()}
            end = ends.pop() if len(ends) == 1 else f"{series.end}*"
            names = [f"{series.start}{number:0{width}}{end}" for number in missing[:11]]
            listing.note(
                "missing_shards",
                f"Shards are missing from the numbered files ({len(missing):,}: {some(names)}). Finish the copy, or "
                "name the files by a pattern.",
            )


def _series(listing: Listing, files: Sequence[Entry]) -> dict[_Series, dict[int, re.Match[str]]]:
    """The files of each series by their numbers. What follows a count may differ, as Hugging Face's hashes do."""
    found: dict[_Series, dict[int, re.Match[str]]] = {}
    for name in (listing.relative(file.path) for file in files):
        if match := _COUNTED.fullmatch(name):
            found.setdefault(_Series(match[1], match[4], int(match[5])), {})[int(match[2])] = match
        elif match := _IN_SEQUENCE.fullmatch(name):
            found.setdefault(_Series(match[1], match[3], 0), {})[int(match[2])] = match
    return found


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
