"""A cache of examples that a host's workers share.

It takes memory as it fills, and evicts nothing: under a fresh permutation each epoch, no record is likelier to come
next than another. Entries are pickled by this process or its workers, into a file that has no name.
"""

import contextlib
import fcntl
import functools
import itertools
import mmap
import os
import pickle
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxinput import machine
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.loading.options import BuilderOptions
from jaxinput.loading.pipeline import locate
from jaxinput.ops import jpeg
from jaxinput.parallel.shared_memory import SharedFile, shared_usage
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.user import is_users

# The file: the bytes used, those to leave free, an offset per record (0 if absent), and then the entries.
_USED, _LEFT_FREE, _OFFSETS = range(3)
_CHECK_BYTES = 4 << 20  # The machine's memory is looked at whenever the cache has grown by this much.
# An entry is this header, a pickle, and the bytes of the example's arrays, which are slow to unpickle.
_HEADER = struct.Struct("<q")  # The pickle's length.
_LOCK = threading.Lock()  # File locks keep processes apart, but not threads.


class Cache:
    """Reads through to `source`. With `decoded` it holds pixels, and otherwise the example as it was read."""

    def __init__(self, source: Source, *, decoded: bool, size: int | None) -> None:
        self._source, self._decoded, self.locate, self.remote = source, decoded, source.locate, source.remote
        self._table_bytes = 8 * (_OFFSETS + len(source))
        self._automatic, self._checked_up_to = size is None, 0
        if size is None:
            size = min(machine.total_memory() // 2, shared_usage().free * 3 // 4)
        self.file = SharedFile(max(size, self._table_bytes), "the cache needs", "lower cache_bytes", promised=False)
        self.file.reserve(0, self._table_bytes)

    def leave_free(self, size: int) -> None:
        """Stops growing where less than that would be left of the shared memory."""
        self._table[_LEFT_FREE] = max(int(self._table[_LEFT_FREE]), size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("_memory", "_table")}

    def __getitem__(self, index: int) -> Example:
        at = int(self._table[_OFFSETS + index])
        if not at:
            return self._store(index, self._read(index))
        memory, start = self._memory, at + _HEADER.size
        at = start + _HEADER.unpack_from(memory, at)[0]
        example, forms = pickle.loads(memory[start:at])
        for key, shape, dtype in forms:
            array = np.ndarray(shape, dtype, memory, at)
            at += array.nbytes
            if key == "image" and dtype == "|u1" and shape[2:] == (3,):
                array.setflags(write=False)
                example[key] = array
            else:
                example[key] = array.copy()
        return example

    def announce(self, indices: Sequence[int]) -> bool:
        missing = [index for index in indices if not self._table[_OFFSETS + index]]
        return not missing or self._source.announce(missing)

    def _read(self, index: int) -> Example:
        example = dict(self._source[index])
        if self._decoded and isinstance(example.get("image"), bytes | bytearray | memoryview):
            try:
                pixels = jpeg.decode(bytes(example["image"]), orientation=example.pop("orientation", 1))
                example["image"] = np.asarray(pixels)
            except DataError as error:
                raise error.at(locate(self._source, index)) from None
        return example

    def _store(self, index: int, example: Example) -> Example:
        arrays = {key: each for key, each in example.items() if _is_plain_array(each)}
        forms = [(key, array.shape, array.dtype.str) for key, array in arrays.items()]
        try:
            rest = pickle.dumps((example | dict.fromkeys(arrays), forms), pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError):
            return example  # It is read again each time.
        size = _HEADER.size + len(rest) + sum(array.nbytes for array in arrays.values())
        with self._locked():
            at = self._table_bytes + int(self._table[_USED])
            if self._table[_OFFSETS + index] or not self._has_room(at + size):
                return example
            self._table[_USED] += size
        # An entry is published only once it is whole, so a worker killed here loses nothing but the space.
        with contextlib.suppress(OSError):
            parts: list[Any] = [_HEADER.pack(len(rest)), rest, *(array.ravel().data for array in arrays.values())]
            if os.pwritev(self.file.descriptor, parts, at) == size:
                with self._locked():
                    self._table[_OFFSETS + index] = at
        return example

    def _has_room(self, end: int) -> bool:
        """By default, the caches of a machine's processes grow until together they hold half of its free memory."""
        if end > self.file.size or self._checked_up_to < 0:
            return False
        if end > self._checked_up_to:
            usage = shared_usage()
            fits = usage.free >= self._table[_LEFT_FREE] + _CHECK_BYTES
            if self._automatic:
                fits = fits and usage.free > usage.total // 4 and max(usage.in_memory, end) < machine.available_memory()
            self._checked_up_to = end + _CHECK_BYTES if fits else -1
        return self._checked_up_to >= 0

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


def _is_plain_array(value: Any) -> bool:
    """Whether it holds numbers of one of NumPy's own types, which their name brings back."""
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isbuiltin != 2


def make_cache(source: Source, transforms: Sequence[Transform], options: BuilderOptions) -> Cache | None:
    if options.cache is None:
        return None
    decoders = [each for each in transforms if isinstance(each, Decode)]
    early = itertools.takewhile(lambda each: not isinstance(each, Decode), transforms)
    decoded = options.cache == "decoded" and bool(decoders)
    if decoded and (decoders[0].scaled or any(is_users(each) for each in early)):
        raise ConfigError(
            'cache="decoded" holds full-size pixels, and would change the batches of a recipe with scaled '
            'decoding or with a transform before Decode. Use cache="encoded".'
        )
    return Cache(source, decoded=decoded, size=options.cache_bytes)
