"""Training throughput from slow storage, against local disk in the same run.

    python benchmarks/storage.py --data instances.json [--images DIR]

The data is converted to ArrayRecord and then read in turn from disk and, as gs:// and as s3://, from a server on
loopback that answers as both do and holds every request back for --delay milliseconds. The server
shares this machine's cores, which real storage does not.
"""

import collections
import contextlib
import functools
import multiprocessing
import os
import re
import select
import socket
import statistics
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import click

import jaxinput
from jaxinput.cli.options import Data, data_options
from jaxinput.measuring.rates import loader_rate
from jaxinput.recipes import EfficientDet

TARGET = 0.85
TICK = 0.005
#: Before a timing, a loader uses up what it built ahead, and the one before it fills its buffers and stops.
SETTLING_SECONDS = 1.0
#: A virtual machine is slow for a while on memory that is new to it.
WARM_UP_SECONDS = 4.0
REQUEST = re.compile(rb"(\w+) /bucket/?([^ ?]*)\??(\S*) (?:.*\nrange: bytes=([0-9]+)-([0-9]+))?", re.DOTALL)
HEAD = b"HTTP/1.1 %d -\r\nETag: 1\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n%bContent-Length: %d\r\n\r\n%b"
MORE = int(socket.MSG_MORE)
unquoted = functools.cache(urllib.parse.unquote)


class SlowBucket:
    """The three requests of the XML API that reading needs: list, describe and download.

    Its CPU time is taken from the loader's, so it has no event loop and copies no body.
    """

    def __init__(self, folder: Path) -> None:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.files = {
            path.relative_to(folder).as_posix(): (os.open(path, os.O_RDONLY), path.stat().st_size) for path in paths
        }

    def answer(self, connection: socket.socket, request: bytes) -> None:
        method, name, query, first, last = REQUEST.match(request).groups()
        file, size = self.files.get(unquoted(name), (-1, 0))
        status, span, text, start = 200 if query or file >= 0 else 404, b"", b"", 0
        if query:
            text = self.listing(urllib.parse.parse_qs(query.decode()).get("prefix", [""])[0]).encode()
        elif size and first:
            start, stop = int(first), min(int(last) + 1, size)
            status, span, size = 206, b"Content-Range: bytes %d-%d/%d\r\n" % (start, stop - 1, size), stop - start
        left = size if method == b"GET" else 0
        connection.sendall(HEAD % (status, span, len(text) + size, text), MORE if left else 0)
        while left:
            sent = os.sendfile(connection.fileno(), file, start, left)
            start, left = start + sent, left - sent

    def listing(self, prefix: str) -> str:
        parts = set()
        for path in filter(lambda path: path.startswith(prefix), self.files):
            name, slash, _ = path.removeprefix(prefix).partition("/")
            parts.add(
                f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
                if slash
                else f"<Contents><Key>{path}</Key><Size>{self.files[path][1]}</Size><ETag>1</ETag>"
                "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            )
        return f"<ListBucketResult>{''.join(sorted(parts))}</ListBucketResult>"


def serve(listener: socket.socket, folder: Path, delay: float) -> None:
    """Wakes every `TICK` seconds, so a request waits between `delay` and two ticks more."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # A real server's waking interrupts no decoding.
    bucket, poll = SlowBucket(folder), select.epoll()
    connections: dict[int, socket.socket] = {}
    waiting: collections.deque[tuple[float, socket.socket, bytes]] = collections.deque()
    poll.register(listener, select.EPOLLIN)
    while True:
        events, now = poll.poll(0 if waiting else None), time.monotonic()
        for descriptor, _ in events:
            if (connection := connections.get(descriptor)) is None:
                poll.register(connection := listener.accept()[0], select.EPOLLIN)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connections[connection.fileno()] = connection
                continue
            try:
                request = connection.recv(1 << 12)  # On loopback it comes in one piece.
            except ConnectionError:
                request = b""
            if request:
                waiting.append((now + delay, connection, request))
            else:
                connections.pop(descriptor).close()
        with contextlib.suppress(OSError):  # The loader has been closed.
            while waiting and waiting[0][0] <= now:
                bucket.answer(*waiting.popleft()[1:])
        time.sleep(TICK)


@contextlib.contextmanager
def slow_bucket(folder: Path, delay: float) -> Iterator[str]:
    """Serves a folder from another process. Gives its URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        # Where BBR is the default, pacing each answer takes a third of the server's CPU time.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, folder, delay))
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()
            server.join()


@click.command(help=__doc__)
@data_options()
@click.option("--delay", default=50.0, show_default=True, help="Milliseconds before each answer.")
@click.option("--seconds", default=2.0, show_default=True, help="The length of each timing.")
@click.option("--runs", default=7, show_default=True)
def main(data: Data, delay: float, seconds: float, runs: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["JAXINPUT_CACHE"] = str(folder / "cache")
        jaxinput.convert(data.open(), folder / "bucket/data", num_shards=8)
        url = stack.enter_context(slow_bucket(folder / "bucket", delay / 1000))
        options = {
            "gs": {"base_url": url, "token": "made-up"},
            "s3": {"endpoint_url": url, "key": "made-up", "secret": "made-up"},
        }
        sources = {"disk": jaxinput.open_source(folder / "bucket/data")}
        for scheme in options:
            sources[scheme] = jaxinput.open_source(f"{scheme}://bucket/data", storage_options=options[scheme])
        streams = {
            name: stack.enter_context(iter(jaxinput.Loader(source, EfficientDet(), global_batch_size=16)))
            for name, source in sources.items()
        }
        for batches in streams.values():
            loader_rate(batches, WARM_UP_SECONDS)
        ratios: dict[str, list[float]] = {scheme: [] for scheme in options}
        for _ in range(runs):
            rates = {}
            for name in ("gs", "disk", "s3"):  # The machine's speed drifts, so each is timed next to the disk.
                loader_rate(streams[name], SETTLING_SECONDS)
                rates[name] = loader_rate(streams[name], seconds)
            for scheme, found in ratios.items():
                found.append(rates[scheme] / rates["disk"])
            click.echo("images/s: " + ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items()))
    for scheme, found in ratios.items():
        click.echo(
            f"{scheme}:// at {delay:g} ms a read: {statistics.median(found):.2f} of local disk, from "
            f"{min(found):.2f} to {max(found):.2f} (target {TARGET})"
        )


if __name__ == "__main__":
    main()
