"""Memory that a host's processes share. It has no name, so it ends with the last process that holds it."""

import contextlib
import mmap
import os
import tempfile
import weakref
from typing import NamedTuple

from jaxinput.errors import ConfigError

_SHM = "/dev/shm"
_files: weakref.WeakSet["SharedFile"] = weakref.WeakSet()


def shared_folder() -> str:
    return _SHM if os.path.isdir(_SHM) else tempfile.gettempdir()


class Usage(NamedTuple):
    """Bytes of the shared memory, over all processes of the machine."""

    total: int
    free: int
    in_memory: int  # Those in use, unless the folder is on a disk.


def shared_usage() -> Usage:
    stats = os.statvfs(shared_folder())
    used = (stats.f_blocks - stats.f_bfree) * stats.f_frsize
    if shared_folder() != _SHM:
        return Usage(stats.f_bavail * stats.f_frsize, stats.f_bavail * stats.f_frsize, 0)
    return Usage(stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize, used)


def shared_space() -> int:
    """The free bytes, less those that this process's files have yet to take."""
    promised = 0
    for file in list(_files):
        with contextlib.suppress(OSError):
            promised += max(file.size - os.fstat(file.descriptor).st_blocks * 512, 0) * file.close.alive
    return max(shared_usage().free - promised, 0)


class SharedFile:
    """A sparse, unlinked file. A worker inherits its descriptor under the same number, so it pickles as that."""

    def __init__(self, size: int, purpose: str, way_out: str, *, promised: bool = True) -> None:
        """Unless it is `promised` its size, later files may count on what it has not yet taken."""
        if (free := shared_space()) < size:
            raise ConfigError(
                f"{shared_folder()} has {free >> 20:,} MiB free, but {purpose} {-(-size >> 20):,} MiB there. Enlarge "
                f"it (Docker: --shm-size; Kubernetes: an emptyDir with medium Memory), or {way_out}."
            )
        with tempfile.TemporaryFile(dir=shared_folder()) as file:
            self.descriptor, self.size = os.dup(file.fileno()), size
        self.close = weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        if promised:
            _files.add(self)

    def __getstate__(self) -> dict[str, int]:
        return {"descriptor": self.descriptor, "size": self.size}

    def map(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, self.size)

    def reserve(self, offset: int, size: int) -> None:
        """Takes the pages now, so that running out of them is an error here and not a SIGBUS on first touch."""
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self.descriptor, offset, size)
            except OSError as error:
                message = f"{shared_folder()} filled up, and {self.size >> 20:,} MiB are needed there. Enlarge it."
                raise OSError(error.errno, message) from None
