"""Opens HDF5 files and their datasets, and nothing that they point to."""

import contextlib
import gc
import io
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.sources import paths
from jaxinput.sources.storage import Entry, Storage

REPACK = "Copy it into a new dataset with one record in each chunk, uncompressed or with compression='gzip'."
_REMOTE_BUFFER = 1 << 16
REMOTE_CHECK_SECONDS = 60.0


def h5py() -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ImportError("Reading HDF5 files needs h5py: pip install 'jaxinput[hdf5]'.") from error
    return h5py


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Tells the failures of storage, which have an error number, from those of the data."""
    try:
        yield
    except (ConfigError, DataError, StorageError):
        raise
    except BlockingIOError:
        raise StorageError("An HDF5 file is locked, since a program is writing it. Let that one close it.") from None
    except (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        if getattr(error, "errno", None) and not isinstance(error, FileNotFoundError):
            raise StorageError(f"Cannot read an HDF5 file: {error}. Check the permissions and the mount.") from error
        raise DataError(f"The HDF5 file cannot be read: {error}. Copy or write it again.") from None


@contextlib.contextmanager
def opened(entry: Entry, storage: Storage) -> Iterator[Any]:
    """A local or remote file, for a short while. Errors inside the block name it."""
    with contextlib.ExitStack() as stack:
        file: Any = entry.path
        if paths.is_remote(entry.path):
            file = io.BufferedReader(_RemoteFile(entry, storage), _REMOTE_BUFFER)
            # h5py holds its lock while fsspec's thread fetches, and a collection in that thread may want the lock.
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
        try:
            with translated(), h5py().File(file, "r") as root:
                yield root
        except DataError as error:
            raise error.at(entry.path) from None


def datasets(root: Any) -> dict[str, Any]:
    """The file's own datasets by name. The walk follows no link."""
    found: dict[str, Any] = {}
    root.visititems(found.__setitem__)
    return {name: item for name, item in found.items() if isinstance(name, str) and isinstance(item, h5py().Dataset)}


def dataset(root: Any, name: str) -> Any:
    """The named dataset, if its values are in this very file. None if there is no such thing."""
    library, item = h5py(), root
    for part in name.strip("/").split("/"):
        link = item.get(part, getlink=True) if part and isinstance(item, library.Group) else None
        if link is None:
            return None
        if not isinstance(link, library.HardLink):
            where = f" in {link.filename}" if isinstance(link, library.ExternalLink) else ""
            raise DataError(f"{name!r} is a link to {link.path}{where}. Links are not followed, so name that instead.")
        item = item[part]
    if not isinstance(item, library.Dataset):
        return None
    if item.is_virtual or item.external:
        raise DataError(
            f"{name!r} keeps its values in other files, which are not followed. Open those, or copy the values in."
        )
    return item


class Versions:
    """Notices that a file has been written since it was opened. Its records have no checksums that would."""

    def __init__(self, storage: Storage, entries: Sequence[Entry]) -> None:
        self._storage = storage
        self._versions = np.array([self._version(entry.path, entry) for entry in entries], np.uint32)
        self._checked_at = np.full(len(entries), time.time())

    def check(self, file: int, path: str) -> None:
        """A local file is looked at every time, and a remote one once in `REMOTE_CHECK_SECONDS`."""
        if paths.is_remote(path) and time.time() - self._checked_at[file] < REMOTE_CHECK_SECONDS:
            return
        if self._version(path) != self._versions[file]:
            raise DataError("The file has changed since it was opened. Restore it, or open the source again.")
        self._checked_at[file] = time.time()

    def _version(self, path: str, entry: Entry | None = None) -> int:
        if not paths.is_remote(path):  # An entry's stamp would also change with the permissions.
            with translated():
                status = os.stat(path)
            return zlib.crc32(f"{status.st_size}-{status.st_mtime_ns}".encode())
        entry = entry or self._storage.stat(path)
        return zlib.crc32(f"{entry.size}-{entry.stamp}".encode())


class _RemoteFile(io.RawIOBase):
    def __init__(self, entry: Entry, storage: Storage) -> None:
        self._entry, self._storage, self._position = entry, storage, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._entry.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = max(min(len(buffer), self._entry.size - self._position), 0)
        data = self._storage.read_range(self._entry.path, self._position, length)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
