"""The usual case of a ranged read from Cloud Storage, made in the calling thread.

gcsfs passes every request through one event loop, at a cost in GIL time that is a good part of what a whole
example costs. So a plain download borrows only its URL and credentials. Whatever does not simply succeed is
left to gcsfs, which knows the errors, the proxies and the special kinds of bucket.
"""

import contextlib
import http.client
import ssl
import urllib.parse
import urllib.request
import weakref
from collections.abc import Mapping
from typing import Any

SCHEMES = ("gs", "gcs")
#: Without this gcsfs waits for ever on a connection that has gone silent.
DEFAULT_OPTIONS = {"requests_timeout": 300}

_PLAIN_OPTIONS = {"token", "project", "access", "endpoint_url"}
_TIMEOUT_SECONDS = 30
_TRIES_BEFORE_GIVING_UP = 256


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
        self._works = False
        weakref.finalize(self, _close, self._idle)

    def read(self, path: str, start: int, length: int) -> bytes | None:
        """The bytes, or None if gcsfs should be asked."""
        if not self._works and self._tries_left <= 0:
            return None
        self._tries_left -= 1
        connection = self._connection()
        with contextlib.suppress(Exception):
            headers = {"Range": f"bytes={start}-{start + length - 1}"}
            self._system.credentials.apply(headers)
            connection.request("GET", "/" + self._system.url(path).split("/", 3)[3], headers=headers)
            with connection.getresponse() as response:
                if response.status == http.HTTPStatus.PARTIAL_CONTENT:
                    data, self._works = response.read(), True
                    self._idle.append(connection)
                    return data
        connection.close()
        return None

    def _connection(self) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        if self._tls is None:
            return http.client.HTTPConnection(self._endpoint.netloc, timeout=_TIMEOUT_SECONDS)
        return http.client.HTTPSConnection(self._endpoint.netloc, timeout=_TIMEOUT_SECONDS, context=self._tls)


def _close(connections: list[http.client.HTTPConnection]) -> None:
    for connection in connections:
        connection.close()
