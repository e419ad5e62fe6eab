"""Files on local disk, in buckets and behind fsspec URLs, through one small interface.

Paths are strings: absolute local paths or URLs, as `normalise` gives them. A missing file is a `DataError`.
Any other failure is retried with back-off, unless it is plainly permanent, and is then a `StorageError`.
"""

import collections
import contextlib
import gzip
import io
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jaxinput.errors import MAX_RECORD_BYTES, DataError, StorageError
from jaxinput.parallel import parallel_map, readers
from jaxinput.sources.paths import is_hidden, is_remote
from jaxinput.sources.storage import clients
from jaxinput.sources.storage.buckets import Bucket
from jaxinput.sources.storage.credentials import Credentials
from jaxinput.sources.storage.entry import Entry, GzipEncoded, check_size
from jaxinput.sources.storage.file_systems import FileSystem
from jaxinput.sources.storage.local import LocalFiles, replacing
from jaxinput.sources.storage.retries import AccessRefused, ListingRefused

__all__ = ["AccessRefused", "Entry", "ListingRefused", "Storage", "replacing"]

T = TypeVar("T")
U = TypeVar("U")

_CHUNK_BYTES = 8 << 20
_MAX_DECODED_BYTES = 8 * MAX_RECORD_BYTES


class Storage:
    """Reads and writes files. `options` are the `storage_options` of URLs. Thread-safe; pickles small."""

    def __init__(
        self, options: Mapping[str, Any] | None = None, credentials: Mapping[str, Credentials] | None = None
    ) -> None:
        self.options = dict(options or {})
        self._credentials = dict(credentials or {})
        self._local = LocalFiles()
        self._remotes: dict[tuple[int, str], Bucket | FileSystem] = {}
        self._connecting = threading.Lock()
        self._announced = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.options, self._credentials)

    def read(self, path: str, *, limit: int | None = None) -> bytes:
        """A whole file. One of more than `limit` bytes is refused before the memory is taken."""
        try:
            return self._holder(path).read(path, limit)
        except GzipEncoded:
            return b"".join(self._decoded(path, _CHUNK_BYTES, limit or MAX_RECORD_BYTES))

    def read_range(self, path: str, start: int, length: int, *, keep_open: bool = False) -> bytes:
        """`length` bytes from `start`; fewer only at the end of the file.

        `keep_open` is for files that are read again and again. A quarter of the descriptor limit is used so.
        """
        return bytes(self.view_range(path, start, length, keep_open=keep_open))

    def view_range(self, path: str, start: int, length: int, *, keep_open: bool = False) -> bytes | memoryview:
        """`read_range` without the copy out of a client's buffer."""
        if not is_remote(path):
            return self._local.read_range(path, start, length, keep_open)
        try:
            if begun := vars(self._announced).get("reads", {}).pop((path, start, length), None):
                return begun.result()
            return self._remote(path).read_range(path, start, length) if length else b""
        except GzipEncoded:
            if start or keep_open:
                raise StorageError(
                    f"{path} is stored with Content-Encoding: gzip, so its records cannot be read one by one. "
                    "Upload it again without that encoding."
                ) from None
            return next(self._decoded(path, length, _MAX_DECODED_BYTES), b"")

    def announce(self, ranges: Sequence[tuple[str, int, int]]) -> bool:
        """Starts the `read_range` calls that this thread of a loader is about to make, if all are remote.

        The loader's readers then only wait for bytes. Parsing records in a row costs far less than in a thread each.
        """
        start, files = readers.start_reads.get(), {path for path, _, _ in ranges}
        if start is None or not all(map(is_remote, files)) or not all(size for _, _, size in ranges):
            return False
        remotes = {path: self._remote(path) for path in files}
        calls = start([remotes[each[0]].request(*each) for each in ranges])
        self._announced.reads = dict(zip(ranges, calls, strict=True))
        return True

    def chunks(self, entry: Entry, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
        """A file's content, piece by piece. That of an encoded object is longer than `entry.size`."""
        holder = self._holder(entry.path)
        try:
            for start in range(0, entry.size, size):
                yield bytes(holder.read_range(entry.path, start, min(size, entry.size - start)))
        except GzipEncoded:
            if start:
                raise StorageError(f"{entry.path} was replaced while it was read. Start again.") from None
            yield from self._decoded(entry.path, size, _MAX_DECODED_BYTES)

    def stat(self, path: str) -> Entry:
        return self._holder(path).stat(path)

    def find(self, path: str) -> Entry | None:
        """Like `stat`, but None for what does not exist."""
        try:
            return self.stat(path)
        except DataError:
            return None

    def exists(self, path: str) -> bool:
        return self.find(path) is not None

    def listdir(self, folder: str, *, hidden: bool = False) -> list[Entry]:
        """A folder's files and folders, sorted by name. A bucket may raise `ListingRefused`."""
        return sorted(entry for entry in self._holder(folder).listdir(folder) if hidden or not is_hidden(entry.name))

    def glob(self, pattern: str) -> list[Entry]:
        """What matches a pattern of `*`, `?`, `[...]` and `**`, sorted by path."""
        return sorted(entry for entry in self._holder(pattern).glob(pattern) if not is_hidden(entry.name))

    def map(self, function: Callable[[T], U], items: Iterable[T], *, near: str) -> Iterator[U]:
        """Maps in order, with many calls in flight if the path `near` is remote."""
        return parallel_map(function, items, remote=True) if is_remote(near) else map(function, items)

    def write(self, path: str, data: bytes) -> None:
        """Writes a file that appears whole or not at all."""
        self._holder(path).write(path, data)

    def upload(self, local: str, path: str) -> None:
        """Copies a local file to `path`, where it appears whole or not at all."""
        self._holder(path).upload(local, path)

    def remove(self, path: str) -> None:
        """Removes a file, if it is there."""
        with contextlib.suppress(DataError):
            self._holder(path).remove(path)

    def _decoded(self, path: str, size: int, limit: int) -> Iterator[bytes]:
        stored = self._remote(path).read_stored(path, MAX_RECORD_BYTES)
        total, buffer = 0, io.BytesIO(stored)
        with gzip.GzipFile(fileobj=buffer) if stored.startswith(b"\x1f\x8b") else buffer as file:
            try:
                while piece := file.read(size):
                    check_size(path, total := total + len(piece), limit)
                    yield piece
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise DataError(f"Its gzip encoding is damaged: {error}. Upload it again.", path) from None

    def _holder(self, path: str) -> LocalFiles | Bucket | FileSystem:
        return self._remote(path) if is_remote(path) else self._local

    def _remote(self, url: str) -> Bucket | FileSystem:
        scheme, _, rest = url.partition("://")
        root = f"{scheme}://{rest.partition('/')[0]}" if scheme in clients.CLOUDS else scheme
        key = (os.getpid(), root)  # Connections do not survive a fork.
        if key not in self._remotes:
            with self._connecting:
                if key not in self._remotes:
                    self._remotes[key] = self._connect(url, scheme, root)
        return self._remotes[key]

    def _connect(self, url: str, scheme: str, root: str) -> Bucket | FileSystem:
        if (cloud := clients.CLOUDS.get(scheme)) is None:
            return FileSystem(url, self.options)
        from fsspec.config import conf  # fsspec's files and FSSPEC_ variables.

        configured = [conf.get(name, {}) for name, meant in clients.CLOUDS.items() if meant == cloud]
        options = dict(collections.ChainMap(self.options, *configured))
        if not clients.takes(cloud, options):
            return FileSystem(url, clients.for_fsspec(options))
        if cloud not in self._credentials:
            self._credentials[cloud] = Credentials(cloud, options)
        return Bucket(root, options, self._credentials[cloud])
