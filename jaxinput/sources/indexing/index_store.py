"""Indexes: named arrays and a little JSON, built on first use and memory-mapped from then on.

An index is looked for in the cache, then beside the data, where `jaxinput index` puts it, and is otherwise
built. Store only paths relative to the data's folder in one, so that it stays true when both are moved.

The file is `_MAGIC`, the format version, the header's length, a CRC-32C of all that follows, the JSON
header, and the columns, each starting at a multiple of 64 bytes.
"""

import contextlib
import contextvars
import glob
import hashlib
import json
import math
import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import DataError
from jaxinput.source import Source
from jaxinput.sources import paths
from jaxinput.sources.indexing.cache_files import cache_folder, exclusively, remove_outdated, writing
from jaxinput.sources.storage import Entry, Storage

Columns = Mapping[str, np.ndarray]
Builder = Callable[[], tuple[Columns, Mapping[str, Any]]]

FORMAT_VERSION = 1
FOLDER_NAME = ".jaxinput"
_MAGIC = b"jaxindex"
_PREFIX = struct.Struct("<8sIII")
_SAMPLE_BYTES = 1 << 16
_LONG_SCAN_BYTES = 1 << 28
_LONG_SCAN_FILES = 20_000

_publishing: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("publishing", default=None)


class Index:
    """Read-only columns, `index[name]`, and `metadata`. Pickles as its path, so workers share its pages."""

    def __init__(self, content: bytes | mmap.mmap, path: str | None) -> None:
        self._content, self._path = content, path
        _, _, length, _ = _PREFIX.unpack_from(content)
        self._header = json.loads(content[_PREFIX.size : _PREFIX.size + length])
        start = _aligned(_PREFIX.size + length)
        self._columns = {
            name: np.frombuffer(content, dtype, math.prod(shape), start + offset).reshape(shape)
            for name, (dtype, shape, offset) in self._header["columns"].items()
        }
        self.metadata: dict[str, Any] = self._header["metadata"]
        #: A hash of the columns and the metadata, and so the same wherever the index was built.
        self.fingerprint: str = self._header["fingerprint"]

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def checksum(self, *names: str) -> list[int]:
        """Of the named columns that exist, or else of all. Unlike `fingerprint`, it leaves the metadata out."""
        present = [self._columns[name] for name in names or self._columns if name in self._columns]
        return [_checksum([column.reshape(-1).view(np.uint8)]) for column in present]

    def blob(self, name: str, row: int) -> bytes:
        """One value of a column made by `pack`."""
        start, stop = self._columns[f"{name}.offsets"][row : row + 2].tolist()
        return self._columns[name][start:stop].tobytes()

    def text(self, name: str, row: int) -> str:
        return self.blob(name, row).decode(errors="surrogateescape")

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path is None:
            return Index, (self._content, None)
        return _reopen, (self._path, self.fingerprint)


def pack(name: str, values: Iterable[bytes | str]) -> dict[str, np.ndarray]:
    """The two columns that hold strings of any length, for `Index.blob` and `Index.text`."""
    blobs = [value.encode(errors="surrogateescape") if isinstance(value, str) else value for value in values]
    offsets = np.zeros(len(blobs) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, blobs), np.int64, len(blobs)), out=offsets[1:])
    return {name: np.frombuffer(b"".join(blobs), np.uint8), f"{name}.offsets": offsets}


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
) -> Index:
    """The index that `build() -> (columns, metadata)` makes, built only if no valid one is stored.

    Args:
        kind: Names the builder and its version, as in "coco-1". Raise the number when the columns change.
        root: The data's folder, in which `jaxinput index` stores the index.
        files, sampled, listed: What the index is made from. A cached index is dropped when any of these is
            touched. One beside the data must survive copying, so it is compared by name and size, and also by
            all the content of `files` and by the first and last 64 KiB of `sampled`.
        settings: Whatever else `build` depends on, as JSON values.
    """
    entries = [*files, *sampled, *listed]
    name = f"{kind}-{_hash([settings, [paths.relative(entry.path, root) for entry in entries]])}"
    sizes = _hash([entry.size for entry in entries])
    stamps = _hash([sizes, [entry.stamp for entry in entries]])
    beside = paths.join(root, FOLDER_NAME, f"{name}.index")
    stem = f"{kind}-{_hash([root, name])}"

    written = _publishing.get()
    afresh = written is not None and beside not in written

    def contents() -> str:
        whole = storage.map(lambda entry: _checksum(storage.chunks(entry)), files, near=root)
        ends = storage.map(lambda entry: _checksum(_ends(storage, entry)), sampled, near=root)
        return _hash([sizes, list(whole), list(ends)])

    def find_or_build() -> list[bytes | np.ndarray]:
        stored = None if afresh else _read_beside(storage, beside)
        if stored is not None and (stored._header["stamps"] == stamps or stored._header["contents"] == contents()):
            return _serialise(stored._columns, stored.metadata, stamps)
        if stored is not None:
            logger.warning("%s is out of date and is not used. Run `jaxinput index` again.", beside)
        if not afresh and (
            sum(entry.size for entry in (*files, *sampled)) > _LONG_SCAN_BYTES or len(entries) > _LONG_SCAN_FILES
        ):
            logger.warning("Indexing %s. `jaxinput index` does this once for all hosts.", root)
        return _serialise(*build(), stamps)

    index = _cached(stem, stamps, find_or_build, afresh)
    if written is not None and afresh:
        storage.write(beside, _joined(_serialise(index._columns, index.metadata, stamps, contents())))
        written.append(beside)
    return index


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


def _cached(stem: str, stamps: str, make: Callable[[], list[bytes | np.ndarray]], afresh: bool) -> Index:
    folder = cache_folder()
    if folder is None:
        return Index(_joined(make()), None)
    path = os.path.join(folder, f"{stem}-{stamps}.index")
    if not afresh and (index := _read_cached(path)) is not None:
        return index
    with exclusively(os.path.join(folder, stem)):
        if not afresh and (index := _read_cached(path)) is not None:
            return index
        pieces = make()
        try:
            with writing(path) as file:
                file.writelines(piece if isinstance(piece, bytes) else piece.data for piece in pieces)
            remove_outdated(os.path.join(folder, stem), path)
            return Index(_map(path), path)
        except OSError as error:
            logger.warning("Cannot cache the index in %s (%s). Set JAXINPUT_CACHE to another folder.", folder, error)
            return Index(_joined(pieces), None)


def _serialise(
    columns: Columns, metadata: Mapping[str, Any], stamps: str, contents: str | None = None
) -> list[bytes | np.ndarray]:
    layout, size = {}, 0
    body: list[bytes | np.ndarray] = []
    for name, column in columns.items():
        if column.dtype.kind not in "biuf":
            raise TypeError(f"The column {name!r} is of {column.dtype}; an index holds numbers. See `pack`.")
        raw = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
        layout[name] = (column.dtype.str, column.shape, size)
        body += [raw, bytes(_aligned(raw.size) - raw.size)]
        size += _aligned(raw.size)
    fingerprint = _hash([layout, metadata, [_checksum([piece]) for piece in body]])
    facts = {"stamps": stamps, "contents": contents, "fingerprint": fingerprint}
    header = json.dumps({"columns": layout, "metadata": metadata, **facts}).encode()
    body.insert(0, header.ljust(_aligned(_PREFIX.size + len(header)) - _PREFIX.size))
    return [_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(header), _checksum(body)), *body]


def _joined(pieces: list[bytes | np.ndarray]) -> bytes:
    return b"".join(piece if isinstance(piece, bytes) else piece.data for piece in pieces)


def _verified(content: bytes | mmap.mmap, path: str | None, name: str) -> Index | None:
    """The index in `content`, or None, with a warning, if that is damaged or of another version."""
    problem = "is damaged"
    if len(content) >= _PREFIX.size and content[: len(_MAGIC)] == _MAGIC:
        _, version, _, checksum = _PREFIX.unpack_from(content)
        if version != FORMAT_VERSION:
            problem = f"has format version {version}, but this jaxinput reads version {FORMAT_VERSION},"
        elif checksum == _checksum([np.frombuffer(content, np.uint8, offset=_PREFIX.size)]):
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError):
                return Index(content, path)
    logger.warning("The index %s %s and is not used.", name, problem)
    return None


def _read_cached(path: str) -> Index | None:
    try:
        return _verified(_map(path), path, path)
    except OSError:
        return None


def _read_beside(storage: Storage, path: str) -> Index | None:
    return _verified(storage.read(path), None, path) if storage.exists(path) else None


def _reopen(path: str, fingerprint: str) -> Index:
    # Touching the data, as chmod does, makes the next program that opens it store the same index under a new name.
    for candidate in (path, *glob.glob(f"{glob.escape(path.rpartition('-')[0])}-*.index")):
        with contextlib.suppress(OSError, ValueError, struct.error):
            index = Index(_map(candidate), candidate)
            if index.fingerprint == fingerprint:
                return index
    raise DataError("The index was removed or rebuilt while in use. Open the source again.", path)


def _map(path: str) -> bytes | mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


def _ends(storage: Storage, entry: Entry) -> list[bytes]:
    starts = {0, max(entry.size - _SAMPLE_BYTES, 0)}
    return [storage.read_range(entry.path, start, min(_SAMPLE_BYTES, entry.size)) for start in sorted(starts)]


def _checksum(pieces: Iterable[bytes | np.ndarray]) -> int:
    checksum = 0
    for piece in pieces:
        checksum = google_crc32c.extend(checksum, piece)
    return checksum


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
