"""One gs:// or s3:// bucket, through obstore."""

import fnmatch
import functools
import glob
import pathlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxinput.errors import DataError, StorageError
from jaxinput.parallel.readers import Request
from jaxinput.sources.storage import clients
from jaxinput.sources.storage.credentials import Credentials, Grant
from jaxinput.sources.storage.entry import Entry, GzipEncoded, check_size, is_gzip_encoded
from jaxinput.sources.storage.retries import AccessRefused, ListingRefused, requester_pays, retried

T = TypeVar("T")

_STATUS = re.compile(r"status code: (\d{3})[^:\n]*")
_DETAIL = re.compile(r"<(Code|Message|Details)>(.*?)</\1>", re.DOTALL)
_PASSING = (408, 429)  # And all from 500 on.
_STALE = ("ExpiredToken", "TokenRefreshRequired")  # S3 sends these with the status 400.
_BAD_HEAD = "400 Bad Request"  # The answer to HEAD has no body to say more.
_RENEWALS = 3  # For one request.


class _PastTheEnd(StorageError):
    """A range starts at the end of its object or after it."""


class _Failed(NamedTuple):
    """An attempt at a request, and what it was made with."""

    error: Exception
    grant: Grant
    region: str | None


class Bucket:
    """`root` is the URL of the bucket itself."""

    def __init__(self, root: str, options: Mapping[str, Any], credentials: Credentials) -> None:
        scheme, _, self._name = root.partition("://")
        self._root, self._cloud, self._options, self._credentials = root, clients.CLOUDS[scheme], options, credentials
        self._region: str | None = None
        self._clients: dict[bool, tuple[Grant, Any]] = {}
        self._lock = threading.Lock()
        self._readable = False  # Whether any object has been seen.
        self._plain: set[str] = set()  # The objects that are read in parts, and were seen not to be encoded.

    def read(self, path: str, limit: int | None) -> bytes:
        return self._get(path, None, limit, stored=False)

    def read_stored(self, path: str, limit: int | None) -> bytes:
        """The whole object, not decoded."""
        return self._get(path, None, limit, stored=True)

    def read_range(self, path: str, start: int, length: int, failed: _Failed | None = None) -> bytes | memoryview:
        try:
            if path in self._plain:  # One call, where looking at the headers first takes two.
                return memoryview(
                    self._request(
                        path, lambda client, key: client.get_range(key, start=start, length=length), failed=failed
                    )
                )
            data = self._get(path, {"range": (start, start + length)}, None, stored=False)
        except _PastTheEnd:
            return b""
        if start:
            self._plain.add(path)
        return data

    def request(self, path: str, start: int, length: int) -> Request:
        """`read_range` for a loader's readers. It takes a thread if anything must be looked up first."""
        read = functools.partial(self.read_range, path, start, length)
        grant, client = self._clients.get(False, (None, None))
        if grant is None or client is None or path not in self._plain or not self._credentials.is_current(grant):
            return Request(read)
        import obstore

        region = self._region
        return Request(
            lambda error=None: read(None if error is None else _Failed(error, grant, region)),
            # The client's method of that name would need a task as well.
            functools.partial(obstore.get_range_async, client, self._key(path), start=start, length=length),
        )

    def stat(self, path: str) -> Entry:
        refusal = None
        if self._key(path):
            try:
                entry = self._entry(self._request(path, lambda client, key: client.head(key)))
                self._readable = True
                return entry
            except DataError:
                pass  # It may be a folder, which is no object.
            except StorageError as error:
                refusal = error  # The answer to a listing will say why.
                if not isinstance(error, AccessRefused) and _BAD_HEAD not in str(error):
                    raise
        try:
            found = self._request(path, _holds_anything, listing=True)
        except ListingRefused as error:
            # Who may not list is not told what is missing either. S3 and Cloud Storage then refuse instead.
            if self._readable:
                found = False
            else:
                raise AccessRefused(f"{error} If it is a file, it is missing or may not be read.") from None
        else:
            if refusal is not None and not found:
                raise refusal
        if not found and self._key(path):
            raise DataError(f"{path} does not exist. Check the path, or restore the file.")
        return Entry(path, 0, "", True)

    def listdir(self, folder: str) -> list[Entry]:
        found = self._request(folder, lambda client, key: client.list_with_delimiter(key or None), listing=True)
        if not (found["objects"] or found["common_prefixes"]) and self._key(folder):
            raise DataError(f"{folder} does not exist. Check the path, or restore the file.")
        files = [self._entry(meta) for meta in found["objects"]]
        folders = [Entry(f"{self._root}/{prefix}", 0, "", True) for prefix in found["common_prefixes"]]
        # Consoles and mounts mark a folder by an empty object of its name.
        return [entry for entry in files + folders if entry.path != folder]

    def glob(self, pattern: str) -> list[Entry]:
        return list(set(self._matches(self._root, self._key(pattern).split("/"))))

    def write(self, path: str, data: bytes) -> None:
        self._request(path, lambda client, key: client.put(key, data), writing=True)

    def upload(self, local: str, path: str) -> None:
        self._request(path, lambda client, key: client.put(key, pathlib.Path(local)), writing=True)

    def remove(self, path: str) -> None:
        self._request(path, lambda client, key: client.delete(key), writing=True)

    def _matches(self, folder: str, parts: Sequence[str]) -> Iterator[Entry]:
        while len(parts) > 1 and not glob.has_magic(parts[0]):
            folder, parts = f"{folder}/{parts[0]}", parts[1:]
        try:
            entries = self.listdir(folder)
        except DataError:
            return
        part, *rest = parts
        if part == "**" and rest:
            yield from self._matches(folder, rest)
        for entry in entries:
            if fnmatch.fnmatchcase(entry.name, part):
                if not rest:
                    yield entry
                if entry.is_dir and (rest or part == "**"):
                    yield from self._matches(entry.path, parts if part == "**" else rest)

    def _key(self, path: str) -> str:
        return path[len(self._root) + 1 :]

    def _entry(self, meta: Mapping[str, Any]) -> Entry:
        stamp = (meta["e_tag"] or "").strip('"') or str(int(meta["last_modified"].timestamp()))
        return Entry(f"{self._root}/{meta['path']}", meta["size"], stamp, False)

    def _get(self, path: str, options: Mapping[str, Any] | None, limit: int | None, *, stored: bool) -> bytes:
        def get(client: Any, key: str) -> bytes | None:
            answer = client.get(key, options=options)
            if not stored and is_gzip_encoded(path, answer.attributes.get("Content-Encoding")):
                return None
            if limit is not None:
                check_size(path, answer.meta["size"], limit)
            return answer.bytes().to_bytes()

        data = self._request(path, get)
        self._readable = True
        if data is None:
            raise GzipEncoded
        return data

    def _client(self, grant: Grant, writing: bool) -> Any:
        with self._lock:
            if writing not in self._clients or self._clients[writing][0] is not grant:
                client = clients.make(self._cloud, self._name, self._options, grant, self._region, writing)
                self._clients[writing] = grant, client
            return self._clients[writing][1]

    def _request(
        self,
        path: str,
        call: Callable[[Any, str], T],
        *,
        listing: bool = False,
        writing: bool = False,
        failed: _Failed | None = None,
    ) -> T:
        """`failed` counts as the first attempt."""
        renewals = 0

        def attempt() -> T:
            nonlocal renewals, failed
            made, failed = failed, None
            grant, region = (made.grant, made.region) if made else (self._credentials.current(), self._region)
            client = None if made else self._client(grant, writing)
            try:
                if made:
                    raise made.error
                return call(client, self._key(path))
            except (DataError, MemoryError):
                raise
            except Exception as error:
                text = str(error)
                status, cause = _explained(text)
                if "NoSuchBucket" in text:
                    raise DataError(f"The bucket {self._root} does not exist. Check its name.") from None
                if isinstance(error, FileNotFoundError) or status == 404:
                    raise FileNotFoundError(path) from None
                if self._cloud == "s3" and ("without LOCATION" in text or "AuthorizationHeaderMalformed" in text):
                    self._find_region(region, grant)
                    return attempt()
                if grant.renewable and renewals < self._renewals(grant, status, cause):
                    renewals += 1
                    self._credentials.discard(grant)
                    raise ConnectionError(cause) from None
                raise self._failure(path, error, grant, listing) from None

        return retried(path, attempt)

    def _renewals(self, grant: Grant, status: int | None, cause: str) -> int:
        """How often a request that is answered so is worth making again with fresh credentials."""
        if grant.secret is None:  # The look-up may have failed by chance, unless the bucket has proved public.
            return int(status in (401, 403) and not self._readable)
        unexplained = self._cloud == "s3" and cause == _BAD_HEAD
        return _RENEWALS if status == 401 or unexplained or any(code in cause for code in _STALE) else 0

    def _find_region(self, tried: str | None, grant: Grant) -> None:
        with self._lock:
            if self._region == tried:  # Otherwise another thread has found it.
                region = clients.bucket_region(self._name, self._options, grant)
                if region in (None, tried):
                    raise StorageError(f"{self._root} is in another region. Set AWS_REGION to that one.")
                self._region = region
                self._clients.clear()

    def _failure(self, path: str, error: Exception, grant: Grant, listing: bool) -> Exception:
        """What to raise: a `StorageError` if trying again cannot help."""
        text = str(error)
        status, cause = _explained(text)
        if status == 416:
            return _PastTheEnd()
        if "UserProjectMissing" in text:
            return requester_pays(path)
        if status in (401, 403) or any(code in text for code in _STALE):
            if grant.secret is None:
                advice = "No credentials were found. Log in" if grant.renewable else "Give credentials"
                advice += ", or make the bucket public."
            elif status != 403:
                advice = "The credentials have expired or are wrong. Log in again, or replace them."
            else:
                advice = "Check the permissions" + (", and whether the requester pays." if self._cloud == "s3" else ".")
            if listing and (status == 403 or grant.secret is None):
                return ListingRefused(
                    f"Cannot list {path}: {cause}. {advice} Records and COCO files that are named need no listing."
                )
            return AccessRefused(f"Cannot use {path}: {cause}. {advice}")
        if status is not None and status < 500 and status not in _PASSING and "RequestTimeout" not in text:
            return StorageError(f"Cannot use {path}: {cause}. Check the URL and storage_options.")
        if "InvalidCertificate" in text:
            return StorageError(
                f"Cannot use {path}: the server's certificate is not trusted. If it is your own, name its authority "
                "in SSL_CERT_FILE."
            )
        if isinstance(error, ValueError) or type(error).__name__ == "InvalidPathError":
            return StorageError(
                f"Cannot use {path}: {cause}. Rename that object, or pass storage_options={{'client': 'fsspec'}}."
            )
        return TimeoutError("the server was silent") if "TimedOut" in text else ConnectionError(cause)


def _holds_anything(client: Any, key: str) -> bool:
    return next(iter(client.list(key or None, chunk_size=1)), None) is not None


def _explained(text: str) -> tuple[int | None, str]:
    """The HTTP status in one of obstore's messages, and the cause in one line."""
    text = text.partition("\n\nDebug source")[0]
    if found := _STATUS.search(text):
        details = [detail.strip().rstrip(".") for _, detail in _DETAIL.findall(text) if detail]
        return int(found[1]), ": ".join([found[0].removeprefix("status code: ").strip(), *details])
    return None, text.strip()
