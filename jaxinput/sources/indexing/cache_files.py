"""The folder in which indexes and unpacked record files are kept, and which processes share."""

import contextlib
import fcntl
import glob
import os
import sys
import tempfile
from collections.abc import Iterator

from jaxinput.sources import paths
from jaxinput.sources.storage import Storage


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
            Storage().remove(path)
