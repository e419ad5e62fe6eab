"""Training throughput from slow storage, against local disk in the same run.

    python benchmarks/storage.py --data instances.json [--images DIR]

The data is converted to ArrayRecord and then read in turn from disk and, through gcsfs, from a server on
loopback that answers as Cloud Storage does and holds every request back for --delay milliseconds. The server
shares this machine's cores, which real storage does not.
"""

import asyncio
import contextlib
import json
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
TARGET = 0.8


class SlowBucket(asyncio.Protocol):
    """The three requests of Cloud Storage's JSON API that reading needs: list, describe and download."""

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
        url = urllib.parse.urlsplit(request.split(" ", 2)[1])
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        if not name:
            status, body = 200, self.listing(urllib.parse.parse_qs(url.query).get("prefix", [""])[0])
        elif name not in self.files:
            status, body = 404, b""
        elif "alt=media" not in url.query:
            status, body = 200, json.dumps(self.description(name)).encode()
        elif span := re.search(r"(?i)range: bytes=([0-9]+)-([0-9]+)", request):
            status, body = 206, self.files[name][int(span[1]) : int(span[2]) + 1]
        else:
            status, body = 200, self.files[name]
        self.transport.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        self.transport.write(body)

    def description(self, name: str) -> dict[str, str]:
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": str(len(self.files[name]))}

    def listing(self, prefix: str) -> bytes:
        inside = [name.removeprefix(prefix).partition("/") for name in self.files if name.startswith(prefix)]
        items = [self.description(prefix + name) for name, slash, _ in inside if not slash]
        folders = sorted({f"{prefix}{name}/" for name, slash, _ in inside if slash})
        return json.dumps({"kind": "storage#objects", "items": items, "prefixes": folders}).encode()


def serve(listener: socket.socket, folder: Path, delay: float) -> None:
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = {path.relative_to(folder).as_posix(): memoryview(path.read_bytes()) for path in paths}

    async def run() -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: SlowBucket(files, delay), sock=listener, backlog=1024)
        await server.serve_forever()

    asyncio.run(run())


@contextlib.contextmanager
def slow_bucket(folder: Path, delay: float) -> Iterator[dict[str, str]]:
    """Serves a folder from another process. Gives the storage options that reach it."""
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # Or gcsfs asks Google about the bucket.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, folder, delay))
        server.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield {"token": "anon", "project": "benchmark", "endpoint_url": url}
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
    from jaxinput.sources.conversion import convert

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["JAXINPUT_CACHE"] = str(folder / "cache")
        convert(data.open(), folder / "bucket/data")
        with slow_bucket(folder / "bucket", delay / 1000) as options:
            local = jaxinput.open_source(folder / "bucket/data")
            remote = jaxinput.open_source(f"gs://{BUCKET}/data", storage_options=options)
            ratios = []
            for _ in range(runs):
                near, far = (images_per_second(source, seconds) for source in (local, remote))
                ratios.append(far / near)
                click.echo(f"local disk {near:.0f} images/s, {delay:g} ms a read {far:.0f}: {far / near:.2f}")
    click.echo(f"median ratio {statistics.median(ratios):.2f} (target {TARGET})")


if __name__ == "__main__":
    main()
