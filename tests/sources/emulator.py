"""gcp-storage-emulator on loopback, with delay and failures injected into its downloads."""

import contextlib
import functools
import http.server
import threading
import time

from gcp_storage_emulator import server, storage
from gcp_storage_emulator.handlers import buckets

BUCKET = "gs://bucket"


class _Handler(server.RequestHandler):
    def do_GET(self):
        emulator = self.server
        if "alt=media" not in self.path:
            return super().do_GET()
        with emulator.lock:
            emulator.downloads.append((self.path, self.headers))
            failure = emulator.failures.pop(0) if emulator.failures else None
        time.sleep(emulator.delay)
        if emulator.barrier is not None:
            emulator.barrier.wait(timeout=30)
        if failure is None:
            return super().do_GET()
        self.send_response(200 if failure == "drop" else failure)
        self.send_header("Content-Length", "100" if failure == "drop" else "0")
        return self.end_headers()


class Emulator(http.server.ThreadingHTTPServer):
    """A download waits for `delay` and `barrier`, and takes the next of `failures`: a status or "drop"."""

    request_queue_size = 128

    def __init__(self):
        store = storage.Storage(use_memory_fs=True)
        buckets.create_bucket(BUCKET.removeprefix("gs://"), store)
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, store))
        self.lock, self.downloads, self.failures = threading.Lock(), [], []
        self.delay, self.barrier = 0, None
        url = f"http://127.0.0.1:{self.server_port}"
        self.options = {"token": "anon", "project": "test", "endpoint_url": url}


@contextlib.contextmanager
def running():
    with Emulator() as emulator:
        thread = threading.Thread(target=emulator.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield emulator
        finally:
            emulator.shutdown()
            thread.join()
