"""The folder in which indexes and unpacked record files are kept, and which processes share."""

import contextlib
import fcntl
import glob
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from jaxinput.sources import paths

_PARTIAL = ".partial"


def cache_folder() -> str | None:
    """The first folder that can be written of $JAXINPUT_CACHE, the user's cache and the temporary folder."""
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    user_cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or default, "jaxinput")
    for folder in filter(None, (os.environ.get("JAXINPUT_CACHE"), user_cache)):
        folder = paths.normalise(folder)
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
    with contextlib.suppress(OSError):
        folder = os.path.join(tempfile.gettempdir(), f"jaxinput-{os.getuid()}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        if os.lstat(folder).st_uid == os.getuid():  # Anyone could have made it first.
            return folder
    return None


@contextlib.contextmanager
def exclusively(path: str) -> Iterator[None]:
    """Lets one process at a time build `path`. Without file locks all build it, which is only slower."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context(open(f"{path}.lock", "ab")), fcntl.LOCK_EX)
        yield


def remove_outdated(stem: str, current: str) -> None:
    """Removes what was cached under `stem` for earlier versions of the same data."""
    for path in glob.glob(f"{glob.escape(stem)}-*"):
        if path != current:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


@contextlib.contextmanager
def scratch_file(folder: str | None) -> Iterator[BinaryIO]:
    """A new file that is removed afterwards; or, if this process is killed, by the next one that asks for one."""
    if folder is None:
        folder = tempfile.gettempdir()
    else:
        _remove_abandoned(folder)
    path = os.path.join(folder, f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        with open(path, "xb") as file:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file of the cache, which appears whole or not at all."""
    with scratch_file(os.path.dirname(path)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)


def _remove_abandoned(folder: str) -> None:
    """A writer locks its file before the first byte, so one that has bytes and no lock has lost its writer."""
    for path in glob.glob(f"{glob.escape(folder)}/.*{_PARTIAL}"):
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
