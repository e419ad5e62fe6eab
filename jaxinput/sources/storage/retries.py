"""Which failures are tried again, and the errors that the others become."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.sources.paths import is_remote

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0, 10.0)
_MISSING = (FileNotFoundError, NotADirectoryError)
_PERMANENT = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.ELOOP, errno.EEXIST}


class AccessRefused(StorageError):
    """The credentials do not allow this."""


class ListingRefused(AccessRefused):
    """The credentials do not allow listing. They may allow reading files by name."""


def retried(path: str, attempt: Callable[[], T]) -> T:
    """Calls `attempt` until it succeeds, fails for good, or has used up `RETRY_DELAYS`."""
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return attempt()
        except (DataError, ConfigError, StorageError, MemoryError):
            raise
        except _MISSING:
            raise DataError(f"{path} does not exist. Check the path, or restore the file.") from None
        except IsADirectoryError:
            raise DataError(f"{path} is a folder, where a file is expected.") from None
        except Exception as error:  # Each file system's client has error types of its own.
            code = getattr(error, "errno", None)
            if code == errno.ENAMETOOLONG:
                raise DataError(f"The name {path:.200}... is too long to be that of a file. Correct it.") from None
            if not is_remote(path) and not isinstance(error, OSError):
                raise DataError(f"{path!r} is not a usable file name: {error}.") from None
            if isinstance(error, PermissionError) or code in _PERMANENT:
                raise StorageError(f"Cannot use {path}: {error}. Check the permissions.") from error
            delay = next(delays, None)
            if delay is None:
                raise StorageError(
                    f"Storage failed {len(RETRY_DELAYS) + 1} times on {path}: {type(error).__name__}: "
                    f"{error}. Check the connection or the mount, then resume from the last checkpoint."
                ) from error
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1.5))


def requester_pays(path: str) -> StorageError:
    return StorageError(
        f"Cannot use {path}: the bucket bills its readers. To accept that, pass "
        "storage_options={'requester_pays': 'YOUR-PROJECT'}."
    )
