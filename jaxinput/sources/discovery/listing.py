"""What the user pointed at, as the format modules see it."""

import difflib
import glob
import os
import re
from collections.abc import Sequence
from typing import Any

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources import paths
from jaxinput.sources.storage import Entry, Storage

PathLike = str | os.PathLike[str]

_HEAD_BYTES = 4096
_SHARD_COUNT = re.compile(r"(.*)@([0-9]{1,6})(\.[^/]*)?")


class Target:
    """The files and folders that a path, a pattern or a list of them names. Remembers what it has looked at.

    Attributes:
        entries: What was named, in the order given, with each pattern's matches sorted. Never empty.
        name: The same for messages.
        storage: Reads them.
    """

    def __init__(self, path: PathLike | Sequence[PathLike], storage: Storage) -> None:
        given: list[Any] = list(path) if isinstance(path, list | tuple) else [path]
        if not given:
            raise ConfigError("The list of paths is empty. Give at least one file or folder.")
        for item in given:
            if not isinstance(item, str | os.PathLike):
                raise ConfigError(f"Expected a path, a pattern, a URL or a list of them, not {item!r:.200}.")
        self.storage = storage
        named = [paths.normalise(item) for item in given]
        self.entries = [entry for found in storage.map(self._expand, named, near=named[0]) for entry in found]
        self.name = named[0] + (f" (and {len(named) - 1} more)" if len(named) > 1 else "")
        self._listings: dict[str, list[Entry]] = {}
        self._heads: dict[str, bytes] = {}

    @property
    def folder(self) -> str | None:
        """The path, if exactly one folder was named."""
        return self.entries[0].path if len(self.entries) == 1 and self.entries[0].is_dir else None

    def listdir(self, folder: str) -> list[Entry]:
        """`storage.listdir`, asked once; empty for a folder that does not exist."""
        if folder not in self._listings:
            try:
                self._listings[folder] = self.storage.listdir(folder)
            except DataError:
                self._listings[folder] = []
        return self._listings[folder]

    def files(self, depth: int = 1) -> list[Entry]:
        """The named files, and those at most `depth` levels inside the named folders (1: directly inside)."""
        entries = self.entries
        for _ in range(depth):
            folders = [entry.path for entry in entries if entry.is_dir]
            if not folders:
                break
            inside = dict(zip(folders, self.storage.map(self.listdir, folders, near=folders[0]), strict=True))
            entries = [found for entry in entries for found in inside.get(entry.path, [entry])]
        return [entry for entry in entries if not entry.is_dir]

    def head(self, entry: Entry) -> bytes:
        """A file's first 4,096 bytes."""
        if entry.path not in self._heads:
            length = min(entry.size, _HEAD_BYTES)
            self._heads[entry.path] = self.storage.read_range(entry.path, 0, length) if length else b""
        return self._heads[entry.path]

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
