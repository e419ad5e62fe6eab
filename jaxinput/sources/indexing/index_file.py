"""An index: named arrays and a little JSON, in a file that is memory-mapped. It holds no code or pickles.

The file is `_MAGIC`, the format version, the header's length, a CRC-32C of all that follows, the JSON
header, and the columns, each starting at a multiple of 64 bytes.
"""

import contextlib
import glob
import hashlib
import itertools
import json
import math
import mmap
import os
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import google_crc32c
import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import DataError

Columns = Mapping[str, np.ndarray]
Pieces = list[bytes | np.ndarray]

FORMAT_VERSION = 1
_MAGIC = b"jaxindex"
_PREFIX = struct.Struct("<8sIII")


class Index:
    """Read-only columns, `index[name]`, and `metadata`. Pickles as its path, so workers share its pages."""

    def __init__(self, content: bytes | mmap.mmap, path: str | None) -> None:
        self._content, self._path = content, path
        _, _, length, _ = _PREFIX.unpack_from(content)
        header = json.loads(content[_PREFIX.size : _PREFIX.size + length])
        start = _aligned(_PREFIX.size + length)
        self.columns = {
            name: np.frombuffer(content, dtype, math.prod(shape), start + offset).reshape(shape)
            for name, (dtype, shape, offset) in header["columns"].items()
        }
        self.metadata: dict[str, Any] = header["metadata"]
        #: A hash of the columns and the metadata, and so the same wherever the index was built.
        self.fingerprint: str = header["fingerprint"]
        #: Hashes of the sizes and times, and of the content, of the files that it was made from.
        self.stamps: str = header["stamps"]
        self.contents: str | None = header["contents"]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def checksums(self, *names: str) -> list[int]:
        """Of the named columns that exist, or else of all. Unlike `fingerprint`, it leaves the metadata out."""
        present = [self.columns[name] for name in names or self.columns if name in self.columns]
        return [checksum([column.reshape(-1).view(np.uint8)]) for column in present]

    def blob(self, name: str, row: int) -> bytes:
        """One value of a column made by `pack`."""
        start, stop = self.columns[f"{name}.offsets"][row : row + 2].tolist()
        return self.columns[name][start:stop].tobytes()

    def text(self, name: str, row: int) -> str:
        return self.blob(name, row).decode(errors="surrogateescape")

    def texts(self, name: str) -> list[str]:
        """All values of a column made by `pack`."""
        data, offsets = self.columns[name].tobytes(), self.columns[f"{name}.offsets"].tolist()
        return [data[start:stop].decode(errors="surrogateescape") for start, stop in itertools.pairwise(offsets)]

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


def serialise(columns: Columns, metadata: Mapping[str, Any], stamps: str, contents: str | None = None) -> Pieces:
    layout, size = {}, 0
    body: Pieces = []
    for name, column in columns.items():
        if column.dtype.kind not in "biuf":
            raise TypeError(f"The column {name!r} is of {column.dtype}; an index holds numbers. See `pack`.")
        raw = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
        layout[name] = (column.dtype.str, column.shape, size)
        body += [raw, bytes(_aligned(raw.size) - raw.size)]
        size += _aligned(raw.size)
    fingerprint = short_hash([layout, metadata, [checksum([piece]) for piece in body]])
    facts = {"stamps": stamps, "contents": contents, "fingerprint": fingerprint}
    header = json.dumps({"columns": layout, "metadata": metadata, **facts}).encode()
    body.insert(0, header.ljust(_aligned(_PREFIX.size + len(header)) - _PREFIX.size))
    return [_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(header), checksum(body)), *body]


def joined(pieces: Pieces) -> bytes:
    return b"".join(piece if isinstance(piece, bytes) else piece.data for piece in pieces)


def verified(content: bytes | mmap.mmap, path: str | None, name: str) -> Index | None:
    """The index in `content`, or None, with a warning, if that is damaged or of another version."""
    problem = "is damaged"
    if len(content) >= _PREFIX.size and content[: len(_MAGIC)] == _MAGIC:
        _, version, _, expected = _PREFIX.unpack_from(content)
        if version != FORMAT_VERSION:
            problem = f"has format version {version}, but this jaxinput reads version {FORMAT_VERSION},"
        elif expected == checksum([np.frombuffer(content, np.uint8, offset=_PREFIX.size)]):
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError):
                return Index(content, path)
    logger.warning("The index %s %s and is not used.", name, problem)
    return None


def mapped(path: str) -> Index | None:
    """The index in a local file; None if there is none that can be used."""
    try:
        return verified(_map(path), path, path)
    except OSError:
        return None


def written(path: str) -> Index:
    """The index in a local file that this process has just written."""
    return Index(_map(path), path)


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


def checksum(pieces: Iterable[bytes | np.ndarray]) -> int:
    value = 0
    for piece in pieces:
        value = google_crc32c.extend(value, piece)
    return value


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
