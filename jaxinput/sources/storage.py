"""Files on local disk and behind fsspec URLs, through one small interface.

Paths are strings: absolute local paths or URLs, as `normalise` gives them. A missing file is a `DataError`.
Any other failure is retried with back-off, unless it is plainly permanent, and is then a `StorageError`.
"""

import contextlib
import errno
import glob
import os
import random
import resource
import shutil
import stat
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple, TypeVar

from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.sources import gcs
from jaxinput.sources.paths import basename, is_hidden, is_remote, join, parent

T = TypeVar("T")
U = TypeVar("U")

RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0, 10.0)
_REMOTE_THREADS = 32
_MISSING = (FileNotFoundError, NotADirectoryError)
_PERMANENT = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.ELOOP, errno.EEXIST}
_STAMP_KEYS = ("generation", "ETag", "etag", "mtime", "updated", "LastModified", "last_modified", "created")


class Entry(NamedTuple):
    """A file or folder. `stamp` changes whenever the file is written, and may when it is copied."""

    path: str
    size: int
    stamp: str
    is_dir: bool

    @property
    def name(self) -> str:
        return basename(self.path)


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


class Storage:
    """Reads and writes files. `options` go to the fsspec file system of a URL. Thread-safe; pickles small."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        self._descriptors: dict[str, _Descriptor] = {}
        self._systems: dict[tuple[int, str], Any] = {}
        self._downloads: dict[tuple[int, str], gcs.Downloads] = {}
        self._connecting = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.options,)

    def read(self, path: str, *, limit: int | None = None) -> bytes:
        """A whole file. One of more than `limit` bytes is refused before the memory is taken."""
        if is_remote(path):
            # One request, not a stat and a read: at most one byte too many is fetched.
            data = self.read_range(path, 0, limit + 1) if limit else self._call(path, "cat_file")
            _check_size(path, len(data), limit)
            return data
        return _retried(path, lambda: _read_local(path, limit))

    def read_range(self, path: str, start: int, length: int, *, keep_open: bool = False) -> bytes:
        """`length` bytes from `start`; fewer only at the end of the file.

        `keep_open` is for files that are read again and again. A quarter of the descriptor limit is used so.
        """
        descriptor = self._descriptors.get(path)
        if descriptor is not None:
            try:
                data = os.pread(descriptor.number, length, start)
                if len(data) == length:
                    return data
            except OSError:
                self._descriptors.pop(path, None)
        if is_remote(path):
            return self._read_remote_range(path, start, length) if length else b""
        return _retried(path, lambda: self._read_local_range(path, start, length, keep_open))

    def announce(self, ranges: Sequence[gcs.Range]) -> bool:
        """Starts the `read_range` calls that this thread is about to make, if this kind of storage can."""
        schemes = {path.partition("://")[0] for path, _, _ in ranges}
        downloads = self._downloads.get((os.getpid(), schemes.pop())) if len(schemes) == 1 else None
        return downloads is not None and downloads.ask(ranges)

    def chunks(self, entry: Entry, size: int = 8 << 20) -> Iterator[bytes]:
        """A file's content, piece by piece."""
        for start in range(0, entry.size, size):
            yield self.read_range(entry.path, start, min(size, entry.size - start))

    def stat(self, path: str) -> Entry:
        if is_remote(path):
            return _remote_entry(path, self._call(path, "info"))
        return _retried(path, lambda: _local_entry(path, os.stat(path)))

    def find(self, path: str) -> Entry | None:
        """Like `stat`, but None for what does not exist."""
        try:
            return self.stat(path)
        except DataError:
            return None

    def exists(self, path: str) -> bool:
        return self.find(path) is not None

    def listdir(self, folder: str, *, hidden: bool = False) -> list[Entry]:
        """A folder's files and folders, sorted by name."""
        if is_remote(folder):
            found = self._call(folder, "ls", detail=True)
            own = self._system(folder)._strip_protocol(folder).strip("/")
            names = {basename(i["name"].rstrip("/")): i for i in found if i["name"].strip("/") != own}
            entries = [_remote_entry(f"{folder}/{name}", info) for name, info in names.items()]
        else:
            entries = _retried(folder, lambda: _list_local(folder))
        return sorted(entry for entry in entries if hidden or not is_hidden(entry.name))

    def walk(self, folder: str, *, depth: int = 32) -> list[Entry]:
        """The files at most `depth` levels down (1: in the folder itself), sorted by path."""
        files, folders = [], [folder]
        for _ in range(depth):
            entries = [entry for found in self.map(self.listdir, folders, near=folder) for entry in found]
            files += [entry for entry in entries if not entry.is_dir]
            folders = [entry.path for entry in entries if entry.is_dir and not _leads_back(entry.path)]
        return sorted(files)

    def glob(self, pattern: str) -> list[Entry]:
        """What matches a pattern of `*`, `?`, `[...]` and `**`, sorted by path."""
        if not is_remote(pattern):
            found = (self.find(path) for path in glob.glob(pattern, recursive=True))
            return sorted(entry for entry in found if entry and not is_hidden(entry.name))
        try:
            matches = self._call(pattern, "glob", detail=True)
        except DataError:
            return []
        scheme = pattern.partition("://")[0]
        urls = {name if is_remote(name) else f"{scheme}://{name}": info for name, info in matches.items()}
        return sorted(_remote_entry(url, info) for url, info in urls.items() if not is_hidden(basename(url)))

    def map(self, function: Callable[[T], U], items: Iterable[T], *, near: str) -> Iterator[U]:
        """Maps in order, with many calls in flight if the path `near` is remote."""
        if not is_remote(near):
            yield from map(function, items)
            return
        pool = ThreadPoolExecutor(_REMOTE_THREADS)
        try:
            yield from pool.map(function, items)
        finally:
            pool.shutdown(cancel_futures=True)

    def write(self, path: str, data: bytes) -> None:
        """Writes a file that appears whole or not at all."""
        if is_remote(path):
            self._call(path, "pipe_file", data)
            return
        with replacing(path) as partial, open(partial, "wb") as file:
            file.write(data)

    def upload(self, local: str, path: str) -> None:
        """Copies a local file to `path`, where it appears whole or not at all."""
        if is_remote(path):
            _retried(path, lambda: self._system(path).put_file(local, path))
            return
        with replacing(path) as partial:
            shutil.copyfile(local, partial)

    def remove(self, path: str) -> None:
        """Removes a file, if it is there."""
        with contextlib.suppress(DataError):
            if is_remote(path):
                self._call(path, "rm_file")
            else:
                _retried(path, lambda: os.unlink(path))

    def _read_local_range(self, path: str, start: int, length: int, keep_open: bool) -> bytes:
        descriptor = _Descriptor(path)
        data = os.pread(descriptor.number, length, start)
        while len(data) < length and (more := os.pread(descriptor.number, length - len(data), start + len(data))):
            data += more
        if keep_open and _Descriptor.may_keep_more():
            self._descriptors[path] = descriptor
        return data

    def _read_remote_range(self, path: str, start: int, length: int) -> bytes:
        downloads = self._downloads.get((os.getpid(), path.partition("://")[0]))
        if downloads is not None and (data := downloads.read(path, start, length)) is not None:
            return data

        def attempt() -> bytes:
            system = self._system(path)
            try:
                data = system.cat_file(path, start=start, end=start + length)
            except Exception as error:
                if 416 in (getattr(error, "code", None), getattr(error, "status", None)):
                    return b""  # The range starts past the end of the file.
                raise
            # A server that does not know ranges sends the whole file.
            return data[start : start + length] if len(data) > length else data

        return _retried(path, attempt)

    def _call(self, path: str, method: str, *args: Any, **kwargs: Any) -> Any:
        return _retried(path, lambda: getattr(self._system(path), method)(path, *args, **kwargs))

    def _system(self, url: str) -> Any:
        scheme = url.partition("://")[0]
        key = (os.getpid(), scheme)  # Connections do not survive a fork.
        with self._connecting:
            if key not in self._systems and scheme in gcs.SCHEMES:
                self._systems[key] = _file_system(url, {**gcs.DEFAULT_OPTIONS, **self.options})
                self._downloads[key] = gcs.Downloads(self._systems[key], self.options)
            elif key not in self._systems:
                self._systems[key] = _file_system(url, self.options)
            return self._systems[key]


def _file_system(url: str, options: Mapping[str, Any]) -> Any:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **options})[0]
    except ImportError as error:
        raise ConfigError(f"Cannot open {url}: {error}. For gs://, install 'jaxinput[gcs]'.") from error
    except (ValueError, TypeError) as error:
        raise ConfigError(f"Cannot open {url}: {error}. Check the URL and storage_options.") from error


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


def _retried(path: str, attempt: Callable[[], T]) -> T:
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return attempt()
        except (DataError, ConfigError, MemoryError):
            raise
        except _MISSING:
            raise DataError(f"{path} does not exist. Check the path, or restore the file.") from None
        except IsADirectoryError:
            raise DataError(f"{path} is a folder, where a file is expected.") from None
        except Exception as error:  # Each file system's client has error types of its own.
            if getattr(error, "errno", None) == errno.ENAMETOOLONG:
                raise DataError(f"The name {path:.200}... is too long to be that of a file. Correct it.") from None
            if not is_remote(path) and not isinstance(error, OSError):
                raise DataError(f"{path!r} is not a usable file name: {error}.") from None
            if _is_permanent(error):
                raise StorageError(f"Cannot use {path}: {error}. Check the permissions.") from error
            delay = next(delays, None)
            if delay is None:
                raise StorageError(
                    f"Storage failed {len(RETRY_DELAYS) + 1} times on {path}: {type(error).__name__}: "
                    f"{error}. Check the connection or the mount, then resume from the last checkpoint."
                ) from error
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1.5))


def _is_permanent(error: Exception) -> bool:
    status = getattr(error, "code", None) or getattr(error, "status", None)
    refused = isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden")
    return refused or getattr(error, "errno", None) in _PERMANENT


def _check_size(path: str, size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise DataError(f"{path} is larger than the limit of {limit:,} bytes.")


def _read_local(path: str, limit: int | None) -> bytes:
    number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = os.fstat(number).st_size
        _check_size(path, size, limit)
        data = os.read(number, size)
        while len(data) < size and (more := os.read(number, size - len(data))):
            data += more
        return data
    finally:
        os.close(number)


def _list_local(folder: str) -> list[Entry]:
    entries = []
    with os.scandir(folder) as found:
        for item in found:
            try:
                entries.append(_local_entry(item.path, item.stat()))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP):
                    raise
                entries.append(Entry(item.path, 0, "", False))  # A broken link fails when it is read.
    return entries


def _leads_back(folder: str) -> bool:
    """Whether a folder is a link to one of the folders above it."""
    if is_remote(folder) or not os.path.islink(folder):
        return False
    real, above = os.path.realpath(folder), folder
    while above != "/":
        above = parent(above)
        if os.path.realpath(above) == real:
            return True
    return False


def _local_entry(path: str, status: os.stat_result) -> Entry:
    stamp = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
    return Entry(path, status.st_size, stamp, stat.S_ISDIR(status.st_mode))


def _remote_entry(path: str, info: Mapping[str, Any]) -> Entry:
    stamp = "-".join(str(info[key]) for key in _STAMP_KEYS if key in info)
    return Entry(path, int(info.get("size") or 0), stamp, info.get("type") == "directory")
