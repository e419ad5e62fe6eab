"""Training throughput from slow storage, against local disk in the same run.

    python benchmarks/storage.py --data instances.json [--images DIR]

The data is converted to ArrayRecord and then read in turn from disk and, as gs:// and as s3://, from a server on
loopback that answers as both do and holds every request back for --delay milliseconds. The server
shares this machine's cores, which real storage does not.
"""

import asyncio
import contextlib
import multiprocessing
import os
import re
import socket
import statistics
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import click

import jaxinput
from jaxinput.cli.options import Data, data_options
from jaxinput.measuring.rates import loader_rate

BUCKET = "bucket"
TARGET = 0.85
DESCRIPTION = "ETag: 1\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n"


class SlowBucket(asyncio.Protocol):
    """The three requests of the XML API that reading needs: list, describe and download."""

    def __init__(self, files: dict[str, memoryview], delay: float) -> None:
        self.files, self.delay, self.received = files, delay, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data: bytes) -> None:
        *requests, self.received = (self.received + data).split(b"\r\n\r\n")
        for request in requests:
            asyncio.get_running_loop().call_later(self.delay, self.answer, request.decode())

    def answer(self, request: str) -> None:
        method, target, _ = request.split(" ", 2)
        path, _, query = target.partition("?")
        name, headers = urllib.parse.unquote(path).removeprefix(f"/{BUCKET}/"), DESCRIPTION
        if query:
            status, body = 200, self.listing(urllib.parse.parse_qs(query).get("prefix", [""])[0])
        elif name not in self.files:
            status, body = 404, b""
        elif span := re.search(r"range: bytes=([0-9]+)-([0-9]+)", request):
            first, file = int(span[1]), self.files[name]
            status, body = 206, file[first : int(span[2]) + 1]
            headers += f"Content-Range: bytes {first}-{first + len(body) - 1}/{len(file)}\r\n"
        else:
            status, body = 200, self.files[name]
        head = f"HTTP/1.1 {status} -\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode()
        self.transport.write(head if method == "HEAD" else head + body)

    def listing(self, prefix: str) -> bytes:
        parts = set()
        for path in filter(lambda path: path.startswith(prefix), self.files):
            name, slash, _ = path.removeprefix(prefix).partition("/")
            parts.add(
                f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
                if slash
                else f"<Contents><Key>{path}</Key><Size>{len(self.files[path])}</Size><ETag>1</ETag>"
                "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            )
        return f"<ListBucketResult>{''.join(sorted(parts))}</ListBucketResult>".encode()


def serve(listener: socket.socket, folder: Path, delay: float) -> None:
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = {path.relative_to(folder).as_posix(): memoryview(path.read_bytes()) for path in paths}

    async def run() -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: SlowBucket(files, delay), sock=listener, backlog=1024)
        await server.serve_forever()

    asyncio.run(run())


@contextlib.contextmanager
def slow_bucket(folder: Path, delay: float) -> Iterator[str]:
    """Serves a folder from another process. Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, folder, delay))
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()
            server.join()


def images_per_second(source: jaxinput.Source, seconds: float) -> float:
    with iter(jaxinput.Loader(source, jaxinput.recipes.EfficientDet(), global_batch_size=16)) as batches:
        return loader_rate(batches, seconds)


@click.command(help=__doc__)
@data_options()
@click.option("--delay", default=50.0, show_default=True, help="Milliseconds before each answer.")
@click.option("--seconds", default=6.0, help="The length of each timing.")
@click.option("--runs", default=3, show_default=True)
def main(data: Data, delay: float, seconds: float, runs: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["JAXINPUT_CACHE"] = str(folder / "cache")
        jaxinput.convert(data.open(), folder / "bucket/data")
        with slow_bucket(folder / "bucket", delay / 1000) as url:
            options = {
                "gs": {"base_url": url, "token": "made-up"},
                "s3": {"endpoint_url": url, "key": "made-up", "secret": "made-up"},
            }
            local = jaxinput.open_source(folder / "bucket/data")
            ratios: dict[str, list[float]] = {scheme: [] for scheme in options}
            for _ in range(runs):
                near = images_per_second(local, seconds)
                for scheme in options:
                    remote = jaxinput.open_source(f"{scheme}://{BUCKET}/data", storage_options=options[scheme])
                    far = images_per_second(remote, seconds)
                    ratios[scheme].append(far / near)
                    click.echo(f"local disk {near:.0f} images/s, {scheme}:// {far:.0f}: {far / near:.2f}")
    for scheme, found in ratios.items():
        click.echo(f"{scheme}:// at {delay:g} ms a read: median ratio {statistics.median(found):.2f} (target {TARGET})")


if __name__ == "__main__":
    main()
