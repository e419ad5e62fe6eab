"""Any URL that fsspec opens."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.parallel.readers import Request
from jaxinput.sources.paths import basename, is_remote
from jaxinput.sources.storage.entry import Entry, GzipEncoded, check_size, is_gzip_encoded
from jaxinput.sources.storage.retries import AccessRefused, ListingRefused, requester_pays, retried

T = TypeVar("T")

_STAMP_KEYS = ("generation", "ETag", "etag", "mtime", "updated", "LastModified", "last_modified", "created")
_ARCHIVES = ("zip", "tar")
#: Without this gcsfs waits for ever on a connection that has gone silent. It bounds whole requests, uploads too.
_GCSFS_DEFAULTS = {"requests_timeout": 300}


class FileSystem:
    """The file system of `url`'s scheme, made with `options`."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        scheme = url.partition("://")[0]
        if (scheme in _ARCHIVES and "fo" not in options) or re.search(r"::\w+://", url.partition("://")[2]):
            raise ConfigError(
                f"Cannot open {url}: a URL cannot name both an archive and a path inside it. Unpack the archive, or "
                f"give {scheme}://FOLDER-INSIDE with storage_options={{'fo': 'ARCHIVE'}}."
            )
        defaults = _GCSFS_DEFAULTS if scheme in ("gs", "gcs") else {}
        try:
            self._system = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **defaults, **options})[0]
        except ImportError as error:
            raise ConfigError(f"Cannot open {url}: {error}. Install the package that reads {scheme}://.") from error
        except Exception as error:  # Archives and clients have error types of their own.
            raise ConfigError(f"Cannot open {url}: {error}. Check the URL and storage_options.") from error
        # fsspec's own `cat_file` goes through a file object, which reads several MiB ahead.
        self._reads_ahead = type(self._system).cat_file is fsspec.AbstractFileSystem.cat_file
        self._listed: dict[str, bool] = {}  # Of the files seen to be empty or encoded, whether they are encoded.

    def read(self, path: str, limit: int | None) -> bytes:
        # One request, not a stat and a read: at most one byte too many is fetched.
        data = self.read_range(path, 0, limit + 1) if limit else self.read_stored(path, None)
        if self._listed.get(path):
            raise GzipEncoded
        check_size(path, len(data), limit)
        return data

    def read_stored(self, path: str, limit: int | None) -> bytes:
        """The whole object, which the client may or may not have decoded."""
        data = self._call(path, lambda: self._system.cat_file(path))
        check_size(path, len(data), limit)
        return data

    def request(self, path: str, start: int, length: int) -> Request:
        return Request(functools.partial(self.read_range, path, start, length))

    def read_range(self, path: str, start: int, length: int) -> bytes:
        def attempt() -> bytes:
            try:
                if self._reads_ahead:
                    with self._system.open(path, "rb", cache_type="none") as file:
                        file.seek(start)
                        return file.read(length)
                data = self._system.cat_file(path, start=start, end=start + length)
            except Exception as error:
                if _status(error) == 416 or "InvalidRange" in repr(error.__cause__):
                    return b""  # The range starts past the end of the file.
                raise
            # A server that does not know ranges sends the whole file.
            return data[start : start + length] if len(data) > length else data

        if self._listed.get(path):
            raise GzipEncoded
        if path in self._listed:  # No range of an empty file exists, and gcsfs logs a traceback to say so.
            return self.read_stored(path, None)[start : start + length]
        return self._call(path, attempt)

    def stat(self, path: str) -> Entry:
        return self._entry(path, self._call(path, lambda: self._system.info(path)))

    def listdir(self, folder: str) -> list[Entry]:
        own = self._system._strip_protocol(folder)
        found = self._call(folder, lambda: self._system.ls(own, detail=True), ListingRefused)
        found = [info for info in found if info["name"].strip("/") != own.strip("/")]
        names = {basename(info["name"].rstrip("/")): info for info in found}
        return [self._entry(f"{folder}/{name}", info) for name, info in names.items()]

    def glob(self, pattern: str) -> list[Entry]:
        try:
            matches = self._call(pattern, lambda: self._system.glob(pattern, detail=True), ListingRefused)
        except DataError:
            return []
        scheme = pattern.partition("://")[0]
        return [self._entry(name if is_remote(name) else f"{scheme}://{name}", info) for name, info in matches.items()]

    def write(self, path: str, data: bytes) -> None:
        self._call(path, lambda: self._system.pipe_file(path, data))

    def upload(self, local: str, path: str) -> None:
        self._call(path, lambda: self._system.put_file(local, path))

    def remove(self, path: str) -> None:
        self._call(path, lambda: self._system.rm_file(path))

    def _entry(self, path: str, info: Mapping[str, Any]) -> Entry:
        stamp = "-".join(str(info[key]) for key in _STAMP_KEYS if key in info)
        entry = Entry(path, int(info.get("size") or 0), stamp, info.get("type") == "directory")
        encoded = is_gzip_encoded(path, info.get("contentEncoding"))
        if encoded or info.get("size") in (0, "0"):
            self._listed[path] = encoded
        else:
            self._listed.pop(path, None)
        return entry

    def _call(self, path: str, request: Callable[[], T], refused: type[StorageError] = AccessRefused) -> T:
        def attempt() -> T:
            try:
                return request()
            except KeyError:  # What archives raise.
                raise FileNotFoundError(path) from None
            except Exception as error:
                if "requester pays" in str(error).lower():
                    raise requester_pays(path) from error
                denied = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
                if denied or _status(error) in (401, 403):
                    verb = "list" if refused is ListingRefused else "use"
                    raise refused(f"Cannot {verb} {path}: {error}. Check the permissions.") from error
                raise

        return retried(path, attempt)


def _status(error: Exception) -> object:
    response = getattr(error, "response", None)
    return getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
