"""The one listing of a dataset. Readers look at it and claim files from it; `leftovers` reports the rest."""

import contextlib
import difflib
import glob
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.sources import paths
from jaxinput.sources.discovery import text
from jaxinput.sources.storage import Entry, ListingRefused, Storage
from jaxinput.sources.storage.local import leads_back

T = TypeVar("T")
PathLike = str | os.PathLike[str]

#: A dataset is looked for this many levels down, and only if there is none, at any depth.
NEAR, ANY_DEPTH = 3, 32

_HEAD_BYTES = 4096
_SHARD_COUNT = re.compile(r"(.*)@([0-9]{1,6})(\.[^/]*)?")


class Reason(NamedTuple):
    """Why files are not used. Opening warns of those that come with `advice`."""

    kind: str
    text: str
    advice: str = ""


OTHER_SPLIT = Reason("other_splits", "Files of other splits")
UNUSED_IMAGES = Reason("unused_images", "Images that no annotation or list names", "Label or list them to use them.")


class Listing:
    """The files and folders that a path, a pattern or a list of them names. It lists no folder twice.

    A file is an entry with `path`, `name` and `size`. Paths are absolute, or URLs.

    Attributes:
        entries: What was named, in the order given, with each pattern's matches sorted. Never empty.
        name: The same for messages.
        storage: Reads files, by `read(path)` and `read_range(path, start, length)`.
    """

    def __init__(self, path: PathLike | Sequence[PathLike], storage: Storage, encoding: str | None = None) -> None:
        given: list[Any] = list(path) if isinstance(path, list | tuple) else [path]
        if not given:
            raise ConfigError("The list of paths is empty. Give at least one file or folder.")
        for item in given:
            if not isinstance(item, str | os.PathLike):
                raise ConfigError(f"Expected a path, a pattern, a URL or a list of them, not {item!r:.200}.")
        text.check_encoding(encoding)
        self.storage, self.encoding = storage, encoding
        named = [paths.normalise(item) for item in given]
        self.entries = [entry for found in storage.map(self._expand, named, near=named[0]) for entry in found]
        self.name = named[0] + (f" (and {len(named) - 1} more)" if len(named) > 1 else "")
        #: The named folder, or the one that holds all that was named.
        self.root = self.folder or paths.common_folder(entry.path for entry in self.entries)
        #: How many levels down `files` goes.
        self.reach = NEAR
        #: Whether the user chose the format.
        self.format_given = False

        # What has been looked at.
        self.listed: dict[str, list[Entry]] = {}
        self.probed: dict[str, Entry | None] = {}
        self.refused: set[str] = set()
        self._by_path: dict[str, dict[str, Entry]] = {}
        self._spellings: dict[tuple[str, Callable[[str], str]], dict[str, list[Entry]]] = {}
        self._has_subfolders: dict[str, bool] = {}
        self._heads: dict[str, bytes] = {}
        self._files: dict[int, list[Entry]] = {}
        self._by_suffix: dict[int, dict[str, list[Entry]]] = {}
        #: For files without a telling suffix, whether they are images.
        self.sniffed: dict[str, bool] = {}
        #: For a folder, with its subfolders or without, the stems of its images.
        self.image_stems: dict[tuple[str, bool], set[str]] = {}

        # What the reader has said.
        self.claimed: set[str] = set()
        self.stamps = 0
        #: The files that bear on the dataset as a whole.
        self.descriptions: set[str] = set()
        self.reasons: dict[str, Reason] = {}
        #: What to say of the images that are left for no other reason.
        self.unused_images = UNUSED_IMAGES
        self.covered: list[str] = []
        self.notes: dict[str, str] = {}
        #: The split that is being opened; and for each other one, the arguments of `open_source` that differ.
        self.split = ""
        self.other_splits: dict[str, dict[str, Any]] = {}

    @property
    def folder(self) -> str | None:
        """The path, if exactly one folder was named."""
        return self.entries[0].path if len(self.entries) == 1 and self.entries[0].is_dir else None

    def listdir(self, folder: str) -> list[Entry]:
        """A folder's files and folders, by name and without hidden ones; empty for one that does not exist."""
        if folder not in self.listed:
            self.listed[folder] = [] if self._is_known_to_lack(folder) else self._list(folder)
        return self.listed[folder]

    def subfolders(self, folder: str) -> dict[str, str]:
        """The name and the path of each folder in `folder`."""
        return {entry.name: entry.path for entry in self.listdir(folder) if entry.is_dir}

    def subfolders_named(self, folder: str, names: Iterable[str]) -> list[str]:
        """The paths of those subfolders that have one of `names` in any letter case, in the order of the listing."""
        if folder not in self._has_subfolders:
            self._has_subfolders[folder] = any(entry.is_dir for entry in self.listdir(folder))
        spellings = self.spellings(folder, str.lower) if self._has_subfolders[folder] else {}
        return sorted(entry.path for name in names for entry in spellings.get(name, ()) if entry.is_dir)

    def spellings(self, folder: str, fold: Callable[[str], str]) -> dict[str, list[Entry]]:
        """A folder's entries under what `fold` makes of their names."""
        if (folder, fold) not in self._spellings:
            groups = self._spellings[folder, fold] = {}
            for entry in self.listdir(folder):
                groups.setdefault(fold(entry.name), []).append(entry)
        return self._spellings[folder, fold]

    def files(self, depth: int | None = None) -> list[Entry]:
        """The named files, and those at most `depth` levels inside the named folders (1: directly inside)."""
        depth = self.reach if depth is None else depth
        if depth not in self._files:
            self._files[depth] = self._descend(self.entries, depth)
        return self._files[depth]

    def with_suffix(self, *suffixes: str, depth: int | None = None) -> list[Entry]:
        """Those of `files` that end in one of these, such as ".xml", in any letter case."""
        groups = self.by_suffix(depth)
        return [entry for suffix in suffixes for entry in groups.get(suffix, ())]

    def nearby_and_below(self, suffix: str) -> list[Entry]:
        """`with_suffix`, and any deeper such files in the same top folders as those."""
        near = self.with_suffix(suffix)
        if not near or len(every := self.with_suffix(suffix, depth=ANY_DEPTH)) == len(near):
            return near

        def top(entry: Entry) -> str:
            return self.relative(entry.path).partition("/")[0]

        tops = set(map(top, near))
        return [entry for entry in every if top(entry) in tops]

    def by_suffix(self, depth: int | None = None) -> dict[str, list[Entry]]:
        files = self.files(depth)
        if len(files) not in self._by_suffix:  # Depths that have as many files have the same.
            groups = self._by_suffix[len(files)] = {}
            for entry in files:
                groups.setdefault(paths.suffix(entry.path), []).append(entry)
        return self._by_suffix[len(files)]

    def walk(self, folder: str, depth: int = ANY_DEPTH) -> list[Entry]:
        """The files in a folder, in the order of its listing. Those under each subfolder are sorted by path."""
        entries = self.listdir(folder)
        if paths.is_remote(folder):
            self._descend(entries, depth - 1)  # All subfolders of a level are listed at once.
        files = []
        for entry in entries:
            if entry.is_dir:
                files += sorted(self._descend([entry], depth - 1))
            else:
                files.append(entry)
        return files

    def find(self, path: str) -> Entry | None:
        """The file or folder of exactly this path. Storage is asked only if no listing has the answer."""
        folder = paths.parent(path)
        if folder in self.listed and folder not in self.refused and not paths.is_hidden(paths.basename(path)):
            if folder not in self._by_path:
                self._by_path[folder] = {entry.path: entry for entry in self.listed[folder]}
            if folder != path:
                return self._by_path[folder].get(path)
        if path not in self.probed:
            self.probed[path] = None if self._is_known_to_lack(folder) else self.storage.find(path)
        return self.probed[path]

    def head(self, entry: Entry) -> bytes:
        """A file's first 4,096 bytes."""
        if entry.path not in self._heads:
            self._heads[entry.path] = self.storage.read_range(entry.path, 0, _HEAD_BYTES) if entry.size else b""
        return self._heads[entry.path]

    def read_text(self, path: str, limit: int = text.MAX_TEXT_BYTES) -> str:
        """Reads and claims a file that describes the dataset, and notes it if its encoding must be guessed."""
        data = self.storage.read(path, limit=limit)
        self.describe([path])
        if not data.strip():
            self.note("empty_annotations", f"{self.relative(path)} is empty. Check that writing or copying finished.")
        if self.encoding or not text.is_legacy(data):
            return text.decode(data, self.encoding or "")
        code_page = text.guess([data])
        self.note("encoding", text.guess_note(self.relative(path), code_page, data))
        return text.decode(data, code_page)

    def peek_text(self, path: str, limit: int = text.MAX_TEXT_BYTES) -> str:
        """The start of a file that may or may not be part of the dataset."""
        data = self.storage.read_range(path, 0, limit)
        return text.decode(data, self.encoding or (text.guess([data]) if text.is_legacy(data) else ""))

    def claim(self, files: Iterable[Entry]) -> None:
        """Says that the source reads these files."""
        files = list(files)
        self.claimed.update(entry.path for entry in files)
        self.stamps = zlib.crc32(" ".join([entry.stamp for entry in files]).encode(), self.stamps)

    def describe(self, files: Iterable[str]) -> None:
        """Claims files that bear on all records, such as a list of classes."""
        for path in files:
            self.descriptions.add(path)
            self.claimed.add(path)

    def watch(self, path: str) -> None:
        """Says that the records depend on a file that is not part of them, such as another split's."""
        self.descriptions.add(path)

    def set_aside(self, files_or_folders: Iterable[str], reason: Reason) -> None:
        """Says why the source leaves these, unless it claims them. The first reason stays."""
        for path in files_or_folders:
            self.reasons.setdefault(path, reason)

    def cover(self, folders: Iterable[str]) -> None:
        """Has the files directly in these folders accounted for too, though the user did not name them."""
        self.covered += folders

    def in_scope(self, *suffixes: str) -> list[Entry]:
        """The files with these suffixes that are to be accounted for: those named, and those in covered folders."""
        beside = (file for folder in set(self.covered) for file in self.listdir(folder) if not file.is_dir)
        named = self.with_suffix(*suffixes, depth=ANY_DEPTH)
        return [*named, *(file for file in beside if paths.suffix(file.path) in suffixes)]

    def note(self, kind: str, message: str) -> None:
        """Warns of something about the dataset as a whole, on opening and in `check`."""
        earlier = self.notes.get(kind, "")
        self.notes[kind] = earlier if message in earlier else f"{earlier} {message}".strip()

    @contextlib.contextmanager
    def aside(self, split: str) -> Iterator[None]:
        """For looking at another split: what the block claims is set aside, and what it notes is dropped."""
        kept = self.split, self.claimed, self.covered, self.notes
        self.split, self.claimed, self.covered, self.notes = split, set(), [], {}
        try:
            yield
        finally:
            self.set_aside(self.claimed, OTHER_SPLIT)
            self.split, self.claimed, self.covered, self.notes = kept

    def relative(self, path: str) -> str:
        """A path as messages give it."""
        return paths.relative(path, self.root)

    def _list(self, folder: str) -> list[Entry]:
        try:
            return self.storage.listdir(folder)
        except DataError:
            return []
        except StorageError as error:
            is_named = any(entry.is_dir and paths.is_inside(folder, entry.path) for entry in self.entries)
            is_refused = isinstance(error, ListingRefused) or isinstance(error.__cause__, PermissionError)
            if not is_refused or (is_named and paths.basename(folder) != "lost+found"):
                raise
            self.refused.add(folder)
            return []

    def _is_known_to_lack(self, folder: str) -> bool:
        """Whether the listing of a folder further up shows that there is no such folder."""
        while (above := paths.parent(folder)) != folder and not paths.is_hidden(paths.basename(folder)):
            if above in self.listed:
                return above not in self.refused and self.find(folder) is None
            folder = above
        return False

    def _descend(self, entries: list[Entry], depth: int) -> list[Entry]:
        for _ in range(depth):
            folders = [entry.path for entry in entries if entry.is_dir and not leads_back(entry.path)]
            if not folders:
                break
            if new := [folder for folder in folders if folder not in self.listed]:
                self.listed.update(zip(new, self.storage.map(self._list, new, near=new[0]), strict=True))
            inside, deeper = set(folders), []
            for entry in entries:
                if not entry.is_dir:
                    deeper.append(entry)
                elif entry.path in inside:
                    deeper += self.listed[entry.path]
            entries = deeper
        return [entry for entry in entries if not entry.is_dir]

    def _expand(self, path: str) -> list[Entry]:
        if entry := self.storage.find(path):
            return [entry]
        if shards := _SHARD_COUNT.fullmatch(path):  # "train@64" is train-00000-of-00064 and so on.
            path = f"{shards[1]}-?????-of-{int(shards[2]):05}{shards[3] or ''}"
        if glob.has_magic(path):
            if matches := self.storage.glob(path):
                return matches
            raise DataError(f"No file matches {path}. Check the pattern.")
        if "," in path and all(self.storage.exists(paths.normalise(part or ".")) for part in path.split(",")):
            raise DataError(f"{path} does not exist. Give several paths as a list, not joined by commas.")
        raise DataError(f"{path} does not exist. {self._suggestion(path)}")

    def _suggestion(self, path: str) -> str:
        folder = paths.parent(path)
        names = [entry.name for entry in self.storage.listdir(folder)] if self.storage.exists(folder) else []
        close = difflib.get_close_matches(paths.basename(path), names[:10_000], n=1, cutoff=0.8)
        return f"Did you mean {paths.join(folder, close[0])}?" if close else "Check the path."


def by_folder(files: Iterable[Entry]) -> dict[str, list[Entry]]:
    folders: dict[str, list[Entry]] = {}
    for file in files:
        folders.setdefault(file.path.rpartition("/")[0] or "/", []).append(file)
    return folders


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[number * (len(items) - 1) // max(count - 1, 1)] for number in range(count)]


def some(values: Sequence[Any]) -> str:
    """The first few values, for a message."""
    return ", ".join(f"{value!r:.160}" for value in values[:10]) + (", ..." if len(values) > 10 else "")
