"""What one host finds out about itself. Nothing here needs another host, so a failure leaves none waiting."""

import hashlib
import importlib.metadata
import json
import math
import platform
import shutil
import statistics
import time
from collections.abc import Callable, Mapping

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh

from jaxinput import machine
from jaxinput.errors import DataError
from jaxinput.loading.devices import host_name, wire
from jaxinput.loading.devices.agreement import gather
from jaxinput.loading.loader import Loader
from jaxinput.loading.prefetch.sizing import Sizing
from jaxinput.loading.schema import aligned_bytes
from jaxinput.parallel.shared_memory import shared_folder
from jaxinput.source import Source

#: Those that decide a batch's bytes.
_PACKAGES = ("jaxinput", "jax", "numpy", "numba", "simplejpeg", "pillow")
_COMPARED_ROWS, _TIMED_ROWS, _TIMED_READS, _TRANSFERS = 8, 64, 16, 5
_MOST_READING_SECONDS = 5


class Work(msgspec.Struct, kw_only=True):
    """A config's work on one host."""

    rows: int
    batch_size: int
    batch_bytes: int
    compact: bool
    remote: bool
    workers: int
    threads: int
    reads_in_flight: int
    shared_bytes: int  # What the workers' buffers need.
    read_seconds: float  # The median wait for a record.
    slowest_read_seconds: float
    cpu_seconds: float  # To build an example.
    transfer_seconds: float  # Of this host's rows.
    transposed: list[str]  # The large fields that the runtime transposes on the host.
    facts: dict[str, str]  # The data and the settings.
    digests: dict[str, str]  # Of each field, in rows that every host builds.


class Host(msgspec.Struct, kw_only=True):
    name: str
    devices: int
    cores: int
    memory: int
    shared_bytes: int
    versions: dict[str, str]
    work: Work | None = None
    failure: str | None = None


def examine(make_loader: Callable[[], Loader]) -> Host:
    host = Host(
        name=host_name(),
        devices=jax.local_device_count(),
        cores=machine.usable_cores(),
        memory=machine.available_memory(),
        shared_bytes=shutil.disk_usage(shared_folder()).free,
        versions={"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
    )
    try:
        host.work = _work(make_loader())
    except Exception as error:  # The other hosts are waiting to hear of it.
        plain = type(error).__module__.startswith("jaxinput")
        host.failure = str(error) if plain else f"{type(error).__name__}: {error}"
    return host


def share(host: Host) -> list[Host]:
    """Every host's findings, in their order. It is a collective."""
    if jax.process_count() == 1:
        return [host]
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    text = json.dumps(msgspec.to_builtins(host)).encode()
    longest = int(gather(mesh, np.array([len(text)], np.int32)).max())
    texts = gather(mesh, np.frombuffer(text.ljust(longest), np.uint8))
    return [msgspec.convert(json.loads(each.tobytes()), Host) for each in texts]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _work(loader: Loader) -> Work:
    builder, devices, size = loader.builder, loader.devices, loader.global_batch_size
    waits = _read_seconds(loader.source)  # First, while no record is in a cache.
    loader.element_specs  # noqa: B018  (It learns the fields.)
    builder.check_memory(len(devices.rows), 2)
    compared, _ = builder.build(0, np.unique(np.linspace(0, size - 1, _COMPARED_ROWS).astype(np.int64)))
    timed, start = devices.rows[:_TIMED_ROWS], time.process_time()
    built, _ = builder.build(0, timed)
    cpu_seconds = (time.process_time() - start) / max(len(timed), 1)
    schema, count = builder.schemas[builder.variant(0)], len(devices.rows)
    arrays = schema.views(aligned_bytes(schema.nbytes(count)), count)
    for key, array in arrays.items():  # Building all of a large host's rows would take long, and tell no more.
        array[:] = built[key][np.arange(count) % len(timed)]
    sizing = Sizing.for_builder(builder, count, loader.options)
    return Work(
        rows=count,
        batch_size=size,
        batch_bytes=sum(array.nbytes for array in arrays.values()),
        compact=loader.options.compact,
        remote=loader.source.remote,
        workers=sizing.workers,
        threads=sizing.threads.computing,
        reads_in_flight=sizing.threads.readers * max(sizing.workers, 1),
        shared_bytes=(sizing.filling + sizing.lendable) * builder.batch_bytes(count) if sizing.workers else 0,
        read_seconds=statistics.median(waits),
        slowest_read_seconds=max(waits),
        cpu_seconds=cpu_seconds,
        transfer_seconds=_transfer_seconds(loader, arrays),
        transposed=_transposed(loader),
        facts={name: json.dumps(value, sort_keys=True) for name, value in loader.identity.facts(builder, 0).items()},
        digests={key: hashlib.sha256(array.tobytes()).hexdigest()[:12] for key, array in compared.items()},
    )


def _read_seconds(source: Source) -> list[float]:
    """The time that reading each of some records takes. Each host takes others, as it does in training."""
    waits: list[float] = []
    for record in np.random.default_rng(jax.process_index()).permutation(len(source))[: 1 + _TIMED_READS].tolist():
        start = time.perf_counter()
        try:
            source[record]
        except DataError:
            continue  # Finding bad records is the job of `check`.
        waits.append(time.perf_counter() - start)
        if sum(waits[1:]) > _MOST_READING_SECONDS:
            break
    return waits[1:] or waits or [0.0]  # The first also connects.


def _transfer_seconds(loader: Loader, arrays: Mapping[str, np.ndarray]) -> float:
    times = []
    for _ in range(1 + _TRANSFERS):
        start = time.perf_counter()
        jax.block_until_ready(loader.devices.send(arrays))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _transposed(loader: Loader) -> list[str]:
    device, keys = loader.devices.mesh.devices.flat[0], set()
    for spec in loader.devices.sent_specs():
        for key, each in spec.items():
            block = each.sharding.shard_shape(each.shape)
            large = math.prod(block) * each.dtype.itemsize >= wire.LARGE_BYTES
            if large and wire.axis_order(device, block, each.dtype)[-1] != len(block) - 1:
                keys.add(key)
    return sorted(keys)
