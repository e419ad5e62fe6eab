"""The usual case of a ranged read from Cloud Storage, made in the calling thread.

gcsfs passes every request through one event loop, at a cost in GIL time that is a good part of what a whole
example costs. So a plain download borrows only its URL and credentials. Whatever does not simply succeed is
left to gcsfs, which knows the errors, the proxies and the special kinds of bucket.
"""

import contextlib
import http.client
import ssl
import threading
import urllib.parse
import urllib.request
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

SCHEMES = ("gs", "gcs")
#: Without this gcsfs waits for ever on a connection that has gone silent.
DEFAULT_OPTIONS = {"requests_timeout": 300}

_PLAIN_OPTIONS = {"token", "project", "access", "endpoint_url"}
_TIMEOUT_SECONDS = 30
_LONGEST_LINE = 1 << 16
_TRIES_BEFORE_GIVING_UP = 256


Range = tuple[str, int, int]  # A path, a start and a length.


class _Asked(threading.local):
    def __init__(self) -> None:
        self.connections: dict[Range, http.client.HTTPConnection] = {}


class Downloads:
    """Keeps a connection for each read in flight. `system` is the gcsfs file system, made with `options`."""

    def __init__(self, system: Any, options: Mapping[str, Any]) -> None:
        self._system = system
        self._endpoint = urllib.parse.urlsplit(system.url("bucket/name"))
        self._tls = ssl.create_default_context() if self._endpoint.scheme == "https" else None
        self._idle: list[http.client.HTTPConnection] = []
        proxied = self._endpoint.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(
            self._endpoint.netloc
        )
        self._tries_left = _TRIES_BEFORE_GIVING_UP if options.keys() <= _PLAIN_OPTIONS and not proxied else 0
        self._works, self._asked = False, _Asked()
        weakref.finalize(self, _close, self._idle)

    def ask(self, ranges: Iterable[Range]) -> bool:
        """Sends the requests for ranges that this thread is about to read, so that their waits overlap.

        One thread then takes all the answers in a row, at far less cost than a thread for each.
        """
        _close(self._asked.connections.values())
        self._asked.connections = asked = {}
        if not self._works:
            return False
        for wanted in ranges:
            if wanted not in asked and (connection := self._request(*wanted)):
                asked[wanted] = connection
        return True

    def read(self, path: str, start: int, length: int) -> bytes | None:
        """The bytes, or None if gcsfs should be asked."""
        if not self._works and self._tries_left <= 0:
            return None
        self._tries_left -= 1
        connection = self._asked.connections.pop((path, start, length), None) or self._request(path, start, length)
        if connection is None:
            return None
        with contextlib.suppress(Exception):
            if (data := _partial_content(connection, length)) is not None:
                self._works = True
                self._idle.append(connection)
                return data
        connection.close()
        return None

    def _request(self, path: str, start: int, length: int) -> http.client.HTTPConnection | None:
        connection = self._connection()
        with contextlib.suppress(Exception):
            headers = {"Host": self._endpoint.netloc, "Range": f"bytes={start}-{start + length - 1}"}
            self._system.credentials.apply(headers)
            lines = [f"GET /{self._system.url(path).split('/', 3)[3]} HTTP/1.1", *map(": ".join, headers.items())]
            connection.send("\r\n".join([*lines, "", ""]).encode("ascii"))
            return connection
        connection.close()
        return None

    def _connection(self) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        if self._tls is None:
            return http.client.HTTPConnection(self._endpoint.netloc, timeout=_TIMEOUT_SECONDS)
        return http.client.HTTPSConnection(self._endpoint.netloc, timeout=_TIMEOUT_SECONDS, context=self._tls)


def _partial_content(connection: http.client.HTTPConnection, length: int) -> bytes | None:
    """The body of an answer that is plainly the range asked for, or its part before the end of the file.

    `http.client` takes far longer to tell.
    """
    with connection.sock.makefile("rb") as answer:
        status = answer.readline(_LONGEST_LINE)
        headers: dict[bytes, bytes] = {}
        while len(headers) < 100 and (line := answer.readline(_LONGEST_LINE).strip().lower()):
            name, _, value = line.partition(b":")
            headers[name] = value.strip()
        plain = not headers.keys() & {b"transfer-encoding", b"content-encoding"}
        size = int(headers.get(b"content-length", -1))
        if not (plain and status.split()[1] == b"206" and 0 <= size <= length):
            return None
        data = answer.read(size)
    if headers.get(b"connection") == b"close" or not status.startswith(b"HTTP/1.1"):
        connection.close()  # It connects again when it is next used.
    return data if len(data) == size else None


def _close(connections: Iterable[http.client.HTTPConnection]) -> None:
    for connection in connections:
        connection.close()
