"""A cache of examples that a host's workers share.

It fills once and evicts nothing: under a fresh permutation each epoch, no record is likelier to come next than
another. Entries are pickled by this process or its workers, into a file that has no name.
"""

import contextlib
import fcntl
import functools
import mmap
import os
import pickle
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxinput import machine
from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.ops import codecs
from jaxinput.parallel.shared_memory import SharedFile, shared_space
from jaxinput.source import Source

# The file: the bytes used, an offset per record (0 if absent), then entries of this header, a pickle and pixels.
_HEADER = struct.Struct("<3q")  # The pickle's length, and the image's height and width or zeros.
_LOCK = threading.Lock()  # File locks keep processes apart, but not threads.


class Cache:
    """Reads through to `source`. With `decoded` it holds pixels, and otherwise the example as it was read."""

    def __init__(self, source: Source, *, decoded: bool, size: int | None) -> None:
        self._source, self._decoded, self.locate = source, decoded, source.locate
        self._table_bytes = 8 * (len(source) + 1)
        if size is None:
            size = min(machine.available_memory() // 2, shared_space() * 3 // 4)
        self.file = SharedFile(max(size, self._table_bytes), "the cache needs", "lower cache_bytes")
        self.file.reserve(0, self._table_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("_memory", "_table")}

    def __getitem__(self, index: int) -> Example:
        at = int(self._table[index + 1])
        if not at:
            return self._store(index, self._read(index))
        length, height, width = _HEADER.unpack_from(self._memory, at)
        at += _HEADER.size
        example = pickle.loads(self._memory[at : at + length])
        if height:
            pixels = np.ndarray((height, width, 3), np.uint8, self._memory, at + length)
            pixels.flags.writeable = False
            example["image"] = pixels
        return example

    def announce(self, indices: Sequence[int]) -> bool:
        missing = [index for index in indices if not self._table[index + 1]]
        return not missing or self._source.announce(missing)

    def _read(self, index: int) -> Example:
        example = dict(self._source[index])
        if self._decoded and isinstance(example.get("image"), bytes | bytearray | memoryview):
            try:
                example["image"] = codecs.decode(bytes(example["image"]), orientation=example.pop("orientation", 1))
            except DataError as error:
                raise error.at(self.locate(index)) from None
        return example

    def _store(self, index: int, example: Example) -> Example:
        image = example.get("image")
        has_pixels = (
            isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size
        )
        pixels = np.ascontiguousarray(image) if has_pixels else np.empty((0, 0, 3), np.uint8)
        try:
            rest = pickle.dumps({**example, "image": None} if has_pixels else example, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError):
            return example  # It is read again each time.
        size = _HEADER.size + len(rest) + pixels.nbytes
        with self._locked():
            at = self._table_bytes + int(self._table[0])
            if self._table[index + 1] or at + size > self.file.size:
                return example
            self._table[0] += size
        # An entry is published only once it is whole, so a worker killed here loses nothing but the space.
        with contextlib.suppress(OSError):
            parts: list[Any] = [_HEADER.pack(len(rest), *pixels.shape[:2]), rest, pixels.reshape(-1).data]
            if os.pwritev(self.file.descriptor, parts, at) == size:
                with self._locked():
                    self._table[index + 1] = at
        return example

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with _LOCK:
            fcntl.lockf(self.file.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.file.descriptor, fcntl.LOCK_UN)

    @functools.cached_property
    def _memory(self) -> mmap.mmap:
        return self.file.map()

    @functools.cached_property
    def _table(self) -> np.ndarray:
        return np.frombuffer(self._memory, np.int64, self._table_bytes // 8)
