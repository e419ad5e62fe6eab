"""Examples per second: of a loader, and of decoding alone."""

import itertools
import math
import time

import jax

from jaxinput import machine
from jaxinput.errors import ConfigError, DataError
from jaxinput.loading.iterator import LoaderIterator
from jaxinput.ops import codecs
from jaxinput.parallel import parallel_map
from jaxinput.source import Source

#: Beyond this, one process's threads would measure its GIL.
MAX_FLOOR_THREADS = 16


def loader_rate(batches: LoaderIterator, seconds: float) -> float:
    """Examples per second through to ready `jax.Array`s, in the steady state.

    Timing starts once any workers have taken over, and have then filled every buffer several times. Batches that
    were built before the call are never counted.
    """
    # A stream that ends keeps most of itself for the timing.
    warm_up_ends = math.inf if batches.num_steps is None else batches.step + (batches.num_steps - batches.step) // 4
    for taken, batch in enumerate(batches):
        jax.block_until_ready(batch)
        if (batches.warm and taken >= batches.buffered) or batches.step >= warm_up_ends:
            break
    first, start = batches.step, time.perf_counter()
    for batch in batches:
        jax.block_until_ready(batch)
        if time.perf_counter() - start >= seconds:
            break
    if batches.step == first:
        raise ConfigError("The stream ends too soon to be timed. Use a smaller batch size, or training mode.")
    return (batches.step - first) * batches.loader.global_batch_size / (time.perf_counter() - start)


def floor_rate(source: Source, seconds: float) -> float:
    """Records per second when each is read, checked and parsed, its image is fully decoded, and nothing else.

    It uses every core. With more than `MAX_FLOOR_THREADS`, the rate on that many is scaled up.
    """
    cores = machine.usable_cores()
    threads = min(cores, MAX_FLOOR_THREADS)
    turns, start = itertools.count(), time.perf_counter()

    def work(_: int) -> int:
        count = 0
        while not count or time.perf_counter() - start < seconds:
            count += 1
            try:
                image = source[next(turns) % len(source)].get("image")
                if isinstance(image, bytes):
                    codecs.decode(image)
            except DataError:
                continue  # The loader reports it.
        return count

    readers = max(threads, 64) if source.remote else threads
    total = sum(parallel_map(work, range(readers), num_threads=readers))
    return total / (time.perf_counter() - start) * (1 if source.remote else cores / threads)
