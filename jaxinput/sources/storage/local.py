"""Files on local disk, or on anything that is mounted."""

import contextlib
import errno
import glob
import os
import resource
import shutil
import stat
import uuid
import weakref
from collections.abc import Iterator
from typing import ClassVar

from jaxinput.errors import DataError, StorageError
from jaxinput.sources.paths import basename, join, parent
from jaxinput.sources.storage.entry import Entry, check_size
from jaxinput.sources.storage.retries import retried


class _Descriptor:
    """An open file, closed when its last reader lets go of it."""

    live: ClassVar["weakref.WeakSet[_Descriptor]"] = weakref.WeakSet()

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe must not block.
        weakref.finalize(self, os.close, self.number).atexit = False
        self.live.add(self)

    @classmethod
    def may_keep_more(cls) -> bool:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return len(cls.live) < (min(limit // 4, 4096) if limit > 0 else 4096)


class LocalFiles:
    def __init__(self) -> None:
        self._descriptors: dict[str, _Descriptor] = {}

    def read(self, path: str, limit: int | None) -> bytes:
        return retried(path, lambda: _read(path, limit))

    def read_range(self, path: str, start: int, length: int, keep_open: bool = False) -> bytes:
        descriptor = self._descriptors.get(path)
        if descriptor is not None:
            try:
                data = os.pread(descriptor.number, length, start)
                if len(data) == length:
                    return data
            except OSError:
                self._descriptors.pop(path, None)
        return retried(path, lambda: self._open_and_read(path, start, length, keep_open))

    def stat(self, path: str) -> Entry:
        return retried(path, lambda: _entry(path, os.stat(path)))

    def listdir(self, folder: str) -> list[Entry]:
        return retried(folder, lambda: _list(folder))

    def glob(self, pattern: str) -> list[Entry]:
        entries = []
        for path in glob.glob(pattern, recursive=True):
            with contextlib.suppress(DataError):
                entries.append(self.stat(path))
        return entries

    def write(self, path: str, data: bytes) -> None:
        with replacing(path) as partial, open(partial, "wb") as file:
            file.write(data)

    def upload(self, local: str, path: str) -> None:
        with replacing(path) as partial:
            shutil.copyfile(local, partial)

    def remove(self, path: str) -> None:
        retried(path, lambda: os.unlink(path))

    def _open_and_read(self, path: str, start: int, length: int, keep_open: bool) -> bytes:
        descriptor = _Descriptor(path)
        data = os.pread(descriptor.number, length, start)
        while len(data) < length and (more := os.pread(descriptor.number, length - len(data), start + len(data))):
            data += more
        if keep_open and _Descriptor.may_keep_more():
            self._descriptors[path] = descriptor
        return data


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Gives a hidden local name to write to, which takes the place of `path` if the block succeeds."""
    with contextlib.suppress(PermissionError):
        os.makedirs(parent(path), exist_ok=True)
    if not os.access(parent(path), os.W_OK | os.X_OK):
        raise StorageError(f"Cannot write in {parent(path)}. Check the permissions, or use a folder of your own.")
    partial = join(parent(path), f".{basename(path)}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield partial
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def leads_back(folder: str) -> bool:
    """Whether a folder is a link to one of the folders above it."""
    if not os.path.islink(folder):
        return False
    real, above = os.path.realpath(folder), folder
    while above != "/":
        above = parent(above)
        if os.path.realpath(above) == real:
            return True
    return False


def _read(path: str, limit: int | None) -> bytes:
    number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = os.fstat(number).st_size
        check_size(path, size, limit)
        data = os.read(number, size)
        while len(data) < size and (more := os.read(number, size - len(data))):
            data += more
        return data
    finally:
        os.close(number)


def _list(folder: str) -> list[Entry]:
    entries = []
    with os.scandir(folder) as found:
        for item in found:
            try:
                entries.append(_entry(item.path, item.stat()))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP):
                    raise
                entries.append(Entry(item.path, 0, "", False))  # A broken link fails when it is read.
    return entries


def _entry(path: str, status: os.stat_result) -> Entry:
    stamp = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
    return Entry(path, status.st_size, stamp, stat.S_ISDIR(status.st_mode))
