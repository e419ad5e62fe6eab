"""Buckets on loopback: gcp-storage-emulator and moto, each behind a front that records requests and injects faults.

The emulator has little of Cloud Storage's XML API, so its front answers that from the JSON API.
"""

import contextlib
import functools
import hashlib
import http.client
import http.server
import json
import logging
import ssl
import threading
import urllib.parse
from xml.sax.saxutils import escape

_SILENCE_SECONDS = 5


def error(status, code, message=""):
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        front = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.key = urllib.parse.unquote(url.path).removeprefix("/bucket").removeprefix("/")
        self.listing = "list-type" in self.query
        download = self.command == "GET" and ("alt" in self.query or (not self.query and self.key))
        with front.lock:
            front.requests.append((self.command, urllib.parse.unquote(self.path)))
            front.downloads += [(self.path, self.headers)] if download else []
            fault = front.failures.pop(0) if download and front.failures else front.rule(self)
        if download and front.barrier is not None:
            front.barrier.wait(timeout=30)
        if fault == "silence":
            self.connection.settimeout(_SILENCE_SECONDS)
            with contextlib.suppress(OSError):
                self.rfile.read(1)  # Until the client gives up.
        if fault in ("silence", "reset"):
            self.close_connection = True
            return
        if isinstance(fault, int):
            fault = error(fault, http.HTTPStatus(fault).phrase.replace(" ", ""))
        status, headers, body = fault if isinstance(fault, tuple) else front.answer(self)
        self.send_response_only(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        self.close_connection = fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


class _Front(http.server.ThreadingHTTPServer):
    """A download waits for `barrier`, and meets the next of `failures`. Every other request meets `rule(request)`.

    A fault is a status, a whole answer, "cut", "reset" or "silence".
    """

    request_queue_size = 256

    def __init__(self, behind, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.lock, self.requests, self.downloads, self.failures = threading.Lock(), [], [], []
        self.barrier, self.rule, self._behind = None, lambda request: None, behind

    def handle_error(self, request, address):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            raise

    def forward(self, method, path, headers=(), body=b""):
        with contextlib.closing(http.client.HTTPConnection(*self._behind.server_address, timeout=30)) as connection:
            connection.request(method, path, body, dict(headers))
            answer = connection.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders() if name.lower() != "connection"}
            return answer.status, headers, answer.read()


class S3(_Front):
    root = "s3://bucket"
    expired = error(400, "ExpiredToken", "The provided token has expired.")

    def __init__(self, behind, tls):
        super().__init__(behind, tls)
        self.forward("PUT", "/bucket")
        self.endpoint = {"endpoint_url": self.url}
        self.options = {**self.endpoint, "key": "made-up", "secret": "made-up"}
        self.anonymous = {**self.endpoint, "anon": True}

    def answer(self, request):
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        return self.forward(request.command, request.path, headers, request.body)

    def put_encoded(self, key, body):
        self.forward("PUT", f"/bucket/{key}", {"Content-Encoding": "gzip", "Content-Type": "text/plain"}, body)


class CloudStorage(_Front):
    root = "gs://bucket"
    expired = error(401, "AuthenticationRequired", "Authentication required.")

    def __init__(self, behind, tls):
        super().__init__(behind, tls)
        self.endpoint = {"base_url": self.url}
        self.options = self.anonymous = {**self.endpoint, "token": "anon"}
        self._encoded = set()

    def put_encoded(self, key, body):
        self._put(key, body)
        self._encoded.add(key)

    def _put(self, key, body):
        described = {"name": key, "bucket": "bucket", "size": str(len(body)), "md5Hash": hashlib.md5(body).hexdigest()}
        self._behind.store.create_file("bucket", key, body, {**described, "crc32c": "", "generation": "1"})

    def answer(self, request):
        if request.path.startswith(("/storage/", "/download/", "/upload/")):  # gcsfs.
            return self.forward(request.command, request.path, request.headers, request.body)
        if not request.path.startswith(("/bucket/", "/bucket?")):
            return error(404, "NoSuchBucket")
        if request.listing:
            return self._list(request.query)
        name = urllib.parse.quote(request.key, safe="")
        if request.command == "PUT":
            self._put(request.key, request.body)
            return 200, {"etag": '"new"'}, b""
        if request.command == "DELETE":
            return self.forward("DELETE", f"/storage/v1/b/bucket/o/{name}")
        status, _, described = self.forward("GET", f"/storage/v1/b/bucket/o/{name}")
        if status == 404:
            return error(404, "NoSuchKey")
        item, span = json.loads(described), request.headers.get("Range")
        if span and int(span.removeprefix("bytes=").partition("-")[0]) >= int(item["size"]):
            return error(416, "InvalidRange")
        status, headers, body = self.forward("GET", f"/download/storage/v1/b/bucket/o/{name}", request.headers)
        headers |= {"etag": f'"{item["md5Hash"]}"', "last-modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if request.key in self._encoded:
            if "gzip" not in request.headers.get("Accept-Encoding", ""):
                return error(501, "WouldBeDecoded", "Cloud Storage would ignore the range and send no length.")
            headers["content-encoding"] = "gzip"
        return status, headers, body

    def _list(self, query):
        asked = urllib.parse.urlencode({name: query[name] for name in ("prefix", "delimiter") if name in query})
        found = json.loads(self.forward("GET", f"/storage/v1/b/bucket/o?{asked}")[2])
        parts = [
            f'<Contents><Key>{escape(item["name"])}</Key><Size>{item["size"]}</Size><ETag>"{item["md5Hash"]}"</ETag>'
            "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            for item in found.get("items", [])
        ]
        for prefix in found.get("prefixes", []):
            parts.append(f"<CommonPrefixes><Prefix>{escape(prefix)}</Prefix></CommonPrefixes>")
        return 200, {}, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()


def _emulator():
    from gcp_storage_emulator import server, storage
    from gcp_storage_emulator.handlers import buckets

    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    store = storage.Storage(use_memory_fs=True)
    buckets.create_bucket("bucket", store)
    emulator = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(server.RequestHandler, store))
    emulator.socket.listen(256)
    emulator.store = store
    return emulator


def _moto():
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3_backends.reset()
    return make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)


@contextlib.contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


@contextlib.contextmanager
def running(scheme="gs", tls=None):
    """An empty bucket. `tls` is the server's `ssl.SSLContext`."""
    make, front = (_emulator, CloudStorage) if scheme == "gs" else (_moto, S3)
    with serving(make()) as behind, serving(front(behind, tls)) as bucket:
        yield bucket
