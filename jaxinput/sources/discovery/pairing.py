"""Which file a name means, whatever its letter case, Unicode form, percent escapes or depth."""

import collections
import unicodedata
import urllib.parse
from collections.abc import Iterator, Sequence

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import split_names
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.storage import Entry

#: The size of a file that is not there, or whose folder cannot be listed.
UNKNOWN_SIZE = -1

_SEVERAL = -1
_LONGEST_END = 32


def folded(name: str) -> str:
    """The form in which the spellings of one name are equal."""
    name = urllib.parse.unquote(name) if "%" in name else name
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name.casefold())


def portable(name: str) -> str:
    """An annotated path with forward slashes. Of a URL only the path stays: nothing is fetched."""
    name = name.replace("\\", "/")
    if "://" in name:
        name = name.rpartition("://")[2].partition("?")[0]
    if len(name) > 60 and (
        len(name) > 900 or max(len(part.encode(errors="replace")) for part in name.split("/")) > 255
    ):
        raise DataError(f"The name {name[:60]!r}... is too long to be that of a file. Correct it.")
    return name


def match(names: Sequence[str], files: Sequence[str], split: str = "") -> list[int | None]:
    """For each name, the place among `files` of the one that it means. Both are paths with forward slashes.

    The exact spelling comes first. Of the files that are left, a name then takes the one whose path has the longest
    end in common with it. It takes none if several are as good, if another name wants the same, or if the paths
    speak of different splits; `split` stands in for a name that speaks of none.
    """
    exact = {file: place for place, file in enumerate(files)}
    found = [exact.get(name) for name in names]
    if None not in found:
        return found
    taken = set(found)
    wanted = {name: folded(name) for name, place in zip(names, found, strict=True) if place is None}
    last_parts = {paths.basename(name) for name in wanted.values()}
    spellings = {place: folded(file) for place, file in enumerate(files) if place not in taken}
    wholes: dict[str, int] = {}
    ends: dict[str, int] = {}
    for place, file in spellings.items():
        if paths.basename(file) in last_parts:
            wholes[file] = _SEVERAL if file in wholes else place
            for end in _ends(file):
                ends[end] = _SEVERAL if end in ends else place
    folders = {folded(part) for folder in {file.rpartition("/")[0] for file in files} for part in folder.split("/")}

    def best(name: str) -> tuple[int, int] | None:
        end = next((end for end in _ends(name) if end in ends), "")
        place = wholes.get(end, ends.get(end, _SEVERAL))
        if place == _SEVERAL:
            return None
        ours, theirs = name.removesuffix(end).split("/")[:-1], spellings[place].removesuffix(end).split("/")[:-1]
        if ours and theirs and ours[-1] in folders and ours[-1] not in theirs:
            return None  # The name's own folder is there, so its file is missing and has not moved.
        meant, other = split_names.in_path(name) or split, split_names.in_path(spellings[place])
        return None if meant and other and meant != other else (place, len(end))

    chosen = {name: choice for name, spelling in wanted.items() if (choice := best(spelling))}
    rivals = collections.defaultdict(list)
    for place, length in chosen.values():
        rivals[place].append(length)
    winning = {(place, max(lengths)) for place, lengths in rivals.items() if lengths.count(max(lengths)) == 1}
    places = {name: choice[0] for name, choice in chosen.items() if choice in winning}
    return [places.get(name) if place is None else place for name, place in zip(names, found, strict=True)]


def find(listing: Listing, folder: str, name: str) -> Entry | None:
    """The file or folder `name` in `folder`, in any spelling."""
    if entry := listing.find(paths.join(folder, name)):
        return entry
    if name.startswith("/"):
        return None
    for part in name.split("/"):
        if part in ("", ".", ".."):
            folder = paths.join(folder, part or ".")
            continue
        entry = listing.find(paths.join(folder, part)) if listing.listdir(folder) else None
        if entry is None:
            spellings = listing.spellings(folder, folded).get(folded(part), [])
            if len(spellings) != 1:
                return None
            (entry,) = spellings
        folder = entry.path
    return listing.find(folder)


def find_by_end(listing: Listing, folders: Sequence[str], name: str) -> Entry | None:
    """Tries ever shorter ends of `name`: exports hold their author's absolute paths, or a stray "../"."""
    name = portable(name).rstrip("/") or "."
    ends = list(_ends(name))
    if len(ends) > 1 and not split_names.mentioned(ends[-1]) and not paths.suffix(ends[-1]):
        ends.pop()  # A bare "images" could be any split's.
    spoken = split_names.in_path(name)
    if spoken and len(ends) > 1 and paths.suffix(ends[-1]) and not split_names.mentioned(ends[-1]):
        ends.pop()  # And so could the bare name of an image.
    for folder in filter(paths.is_remote, folders):
        listing.listdir(folder)  # It answers most of what follows.
    exact = (listing.find(paths.join(folder, end)) for end in ends for folder in folders)
    loose = (find(listing, folder, end) for end in ends for folder in folders)
    return next(filter(None, exact), None) or next(filter(None, loose), None)


def listed(listing: Listing, files: Sequence[str]) -> list[Entry | None]:
    """The files of exactly these paths, at the cost of one listing for each folder."""
    folders = list({file.rpartition("/")[0] or "/": None for file in files})
    present: dict[str, Entry] = {}
    for entries in listing.storage.map(listing.listdir, folders, near=folders[0]) if folders else ():
        present.update((entry.path, entry) for entry in entries if not entry.is_dir)
    return [
        present.get(file) or (listing.find(file) if paths.is_hidden(paths.basename(file)) else None) for file in files
    ]


def or_missing(listing: Listing, files: Sequence[str]) -> list[Entry]:
    """`listed`, with an entry of `UNKNOWN_SIZE` for each file that is not there."""
    return [entry or missing(path) for entry, path in zip(listed(listing, files), files, strict=True)]


def missing(path: str) -> Entry:
    return Entry(path, UNKNOWN_SIZE, "", False)


def _ends(path: str) -> Iterator[str]:
    """The path, and then its ever shorter ends."""
    parts = path.split("/")
    starts = [0, *range(max(len(parts) - _LONGEST_END, 1), len(parts))]
    return ("/".join(parts[start:]) for start in starts)
