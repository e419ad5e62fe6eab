"""Builds an index on first use, and finds it again from then on.

An index is looked for in the cache, then beside the data, where `jaxinput index` puts it, and is otherwise
built. Store only paths relative to the data's folder in one, so that it stays true when both are moved.
"""

import contextlib
import contextvars
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxinput.counters import logger
from jaxinput.errors import DataError
from jaxinput.source import Source
from jaxinput.sources import paths
from jaxinput.sources.indexing import cache_files, index_file
from jaxinput.sources.indexing.index_file import Columns, Index, Pieces, checksum, short_hash
from jaxinput.sources.storage import Entry, Storage

Builder = Callable[[], tuple[Columns, Mapping[str, Any]]]

FOLDER_NAME = ".jaxinput"
_SAMPLE_BYTES = 1 << 16
_SMALL_FILE_BYTES = 1 << 20
_LONG_SCAN_BYTES = 1 << 28
_LONG_SCAN_FILES = 20_000

_publishing: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("publishing", default=None)


@dataclasses.dataclass(frozen=True)
class Former:
    """The index that an earlier release made of the same data, which spares a scan if it is `usable`.

    Where that release `missed` something, its index is used only in place of a long scan, and with a warning.
    """

    kind: str
    settings: Any = None
    usable: Callable[[Index], bool] = lambda index: True
    missed: Callable[[Index], str] = lambda index: ""
    #: What it had as `listed`, if that differs.
    listed: Sequence[Entry] | None = None


def load(
    kind: str,
    build: Builder,
    *,
    storage: Storage,
    root: str,
    files: Sequence[Entry] = (),
    sampled: Sequence[Entry] = (),
    listed: Sequence[Entry] = (),
    settings: Any = None,
    former: Former | None = None,
) -> Index:
    """The index that `build() -> (columns, metadata)` makes, built only if no valid one is stored.

    Args:
        kind: Names the builder and its version, as in "coco-1". Raise the number when the columns change.
        root: The data's folder, in which `jaxinput index` stores the index.
        files, sampled, listed: What the index is made from. A cached index is dropped when any of these is
            touched. One beside the data must survive copying, so it is compared by name and size, and also by
            all the content of `files` and by two pieces of 64 KiB of each of `sampled`.
        settings: Whatever else `build` depends on, as JSON values.
    """
    place = _Place(kind, settings, storage, root, files, sampled, listed)
    written = _publishing.get()
    if written is not None and place.beside not in written:
        index = _cached(place.stem, place.stamps, lambda: index_file.serialise(*build(), place.stamps), afresh=True)
        store(storage, place.beside, index_file.serialise(index.columns, index.metadata, place.stamps, place.contents))
        return index

    if former is not None and written is None and not place.is_cached() and not storage.exists(place.beside):
        old = _Place(former.kind, former.settings, storage, root, files, sampled, former.listed or listed, True)
        if (found := _former_index(old, former)) is not None:
            return found

    def find_or_build() -> Pieces:
        if (stored := place.stored()) is not None:
            return index_file.serialise(stored.columns, stored.metadata, place.stamps)
        if place.is_long_scan():
            logger.warning("Indexing %s. `jaxinput index` does this once for all hosts.", root)
        return index_file.serialise(*build(), place.stamps)

    return _cached(place.stem, place.stamps, find_or_build)


def share(kind: str, key: Any, columns: Columns) -> Index:
    """Columns that are at hand, as an index in the cache, so that workers map them and need no copy."""
    pieces = index_file.serialise(columns, {}, "")
    return _cached(f"{kind}-{short_hash(key)}", short_hash(bytes(pieces[1]).decode()), lambda: pieces)


def store(storage: Storage, path: str, pieces: Pieces) -> None:
    """Writes one of the files of `publishing`."""
    storage.write(path, index_file.joined(pieces))
    if (written := _publishing.get()) is not None:
        written.append(path)


def is_publishing() -> bool:
    return _publishing.get() is not None


@contextlib.contextmanager
def publishing() -> Iterator[list[str]]:
    """Builds afresh each index that the block loads, and stores it beside its data. Lists the files."""
    written: list[str] = []
    token = _publishing.set(written)
    try:
        yield written
    finally:
        _publishing.reset(token)


def publish(open_source: Callable[[], Source]) -> list[str]:
    """Stores beside a dataset all that any recipe could scan it for. Returns the files written."""
    with publishing() as written:
        source = open_source()
        if not written:
            raise DataError("This format keeps no index, so there is nothing to store.", source.locate(0))
        source.numeric_ids()
        if "image" in source.fields:
            source.image_sizes()
            source.instance_counts()
            source.instance_classes()
    return written


class _Place:
    """Where the index of some files is kept, and whether one that is found there is still theirs."""

    def __init__(
        self,
        kind: str,
        settings: Any,
        storage: Storage,
        root: str,
        files: Sequence[Entry],
        sampled: Sequence[Entry],
        listed: Sequence[Entry],
        samples_start: bool = False,
    ) -> None:
        self._storage, self._root, self._files, self._sampled = storage, root, files, sampled
        self._samples_start = samples_start
        entries = [*files, *sampled, *listed]
        name = f"{kind}-{short_hash([settings, [paths.relative(entry.path, root) for entry in entries]])}"
        self._count, self._sizes = len(entries), short_hash([entry.size for entry in entries])
        self.stamps = short_hash([self._sizes, [entry.stamp for entry in entries]])
        self.beside = paths.join(root, FOLDER_NAME, f"{name}.index")
        self.stem = f"{kind}-{short_hash([root, name])}"

    @functools.cached_property
    def contents(self) -> str:
        storage, root = self._storage, self._root
        whole = storage.map(lambda entry: checksum(storage.chunks(entry)), self._files, near=root)
        pieces = storage.map(lambda entry: checksum(self._samples(entry)), self._sampled, near=root)
        return short_hash([self._sizes, list(whole), list(pieces)])

    def is_cached(self) -> bool:
        folder = cache_files.cache_folder()
        return folder is not None and os.path.exists(_cache_path(folder, self.stem, self.stamps))

    def is_long_scan(self) -> bool:
        size = sum(entry.size for entry in (*self._files, *self._sampled))
        return size > _LONG_SCAN_BYTES or self._count > _LONG_SCAN_FILES

    def stored(self) -> Index | None:
        """The index beside the data, if there is one and it is valid."""
        if not self._storage.exists(self.beside):
            return None
        index = index_file.verified(self._storage.read(self.beside), None, self.beside)
        if index is None or index.stamps == self.stamps or index.contents == self.contents:
            return index
        logger.warning("%s is out of date and is not used. Run `jaxinput index` again.", self.beside)
        return None

    def _samples(self, entry: Entry) -> list[bytes]:
        """A read at offset 0 makes a bucket's mount fetch the whole file, so the start is left alone."""
        first = 0 if self._samples_start else 1 if entry.size <= _SMALL_FILE_BYTES else entry.size // 2
        starts = {first, max(entry.size - _SAMPLE_BYTES, first)}
        length = min(_SAMPLE_BYTES, entry.size - first)
        return [self._storage.read_range(entry.path, start, length) for start in sorted(starts) if length > 0]


def _former_index(place: _Place, former: Former) -> Index | None:
    folder = cache_files.cache_folder()
    cached = index_file.mapped(_cache_path(folder, place.stem, place.stamps)) if folder else None
    index = cached or place.stored()
    if index is None or not former.usable(index):
        return None
    if missed := former.missed(index):
        if not place.is_long_scan():
            return None
        logger.warning(
            "%s is from an earlier release, which %s. It is used as it is; run `jaxinput index` again to renew it.",
            f"The index of {paths.parent(paths.parent(place.beside))}",
            missed,
        )
    columns, metadata = index.columns, index.metadata
    return cached or _cached(place.stem, place.stamps, lambda: index_file.serialise(columns, metadata, place.stamps))


def _cache_path(folder: str, stem: str, stamps: str) -> str:
    return os.path.join(folder, f"{stem}-{stamps}.index")


def _cached(stem: str, stamps: str, make: Callable[[], Pieces], afresh: bool = False) -> Index:
    folder = cache_files.cache_folder()
    if folder is None:
        return Index(index_file.joined(make()), None)
    path = _cache_path(folder, stem, stamps)
    if not afresh and (index := index_file.mapped(path)) is not None:
        return index
    with cache_files.exclusively(os.path.join(folder, stem)):
        if not afresh and (index := index_file.mapped(path)) is not None:
            return index
        pieces = make()
        try:
            with cache_files.writing(path) as file:
                file.writelines(piece if isinstance(piece, bytes) else piece.data for piece in pieces)
            cache_files.remove_outdated(os.path.join(folder, stem), path)
            return index_file.written(path)
        except OSError as error:
            logger.warning("Cannot cache the index in %s (%s). Set JAXINPUT_CACHE to another folder.", folder, error)
            return Index(index_file.joined(pieces), None)
