"""A file in any storage, for libraries that want a file object."""

import io
from typing import Any, BinaryIO

from jaxinput.sources.storage import Storage


class _Ranges(io.RawIOBase):
    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage, self._path, self._size, self._at = storage, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._at)
        data = self._storage.read_range(self._path, self._at, length) if length > 0 else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def ranged_file(storage: Storage, path: str, size: int, buffer_bytes: int = 1 << 20) -> BinaryIO:
    return io.BufferedReader(_Ranges(storage, path, size), buffer_bytes)
