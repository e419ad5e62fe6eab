"""Calls a function on every index of a dataset, on all of the machine's cores.

Parsing and masks hold the GIL, so a large machine needs processes as well as threads.
"""

import collections
import contextlib
import itertools
import pickle
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar, cast

import cloudpickle

from jaxinput import machine
from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.processes import WORKER_BYTES, start_worker

T = TypeVar("T")

_CORES_PER_WORKER = 2
_LEAST_RECORDS_PER_WORKER = 1024  # Fewer take less time than starting it.
_MOST_THREADS, _REMOTE_THREADS = 16, 64
_RECORDS_PER_TASK = 8


def map_indices(function: Callable[[int], T], size: int, *, remote: bool, num_workers: int | None) -> Iterator[T]:
    """The results for 0 to `size - 1`, in any order. `num_workers` counts processes; None chooses."""
    if num_workers is not None and (not isinstance(num_workers, int) or num_workers < 0):
        raise ConfigError(f"num_workers must be None or an integer from 0, not {num_workers!r}.")
    workers = _default_workers(size) if num_workers is None else min(num_workers, size)
    try:
        job = cloudpickle.dumps(function) if workers else b""
    except Exception as error:
        logger.warning("The source or a step cannot be pickled (%s). Using threads only, which is slower.", error)
        workers = 0
    processes = max(workers, 1)
    threads = min(-(-machine.usable_cores() // processes), _MOST_THREADS)
    threads += -(-_REMOTE_THREADS // processes) if remote else 0
    step = 1 if remote else _RECORDS_PER_TASK
    if not workers:
        return itertools.chain.from_iterable(_in_threads(function, range(size), threads, step))
    shares = [range(size * number // workers, size * (number + 1) // workers) for number in range(workers)]
    return _in_workers([(job, share, threads, step) for share in shares])


def _default_workers(size: int) -> int:
    workers = min(
        machine.usable_cores() // _CORES_PER_WORKER,
        machine.available_memory() // 2 // WORKER_BYTES,
        size // _LEAST_RECORDS_PER_WORKER,
    )
    return workers if workers > 1 else 0


def _in_threads(function: Callable[[int], T], indices: range, threads: int, step: int) -> Iterator[list[T]]:
    pool = ThreadPoolExecutor(threads)
    begun: collections.deque[Future[list[T]]] = collections.deque()
    try:
        for start in range(0, len(indices), step):
            begun.append(pool.submit(list, map(function, indices[start : start + step])))
            if len(begun) > 8 * threads:
                yield begun.popleft().result()
        yield from (task.result() for task in begun)
    finally:
        pool.shutdown(cancel_futures=True)


def _in_workers(jobs: list[tuple[bytes, range, int, int]]) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        running: dict[Connection, subprocess.Popen[bytes]] = {}
        for _ in jobs:
            near, far = Pipe()
            with far:
                process = start_worker(__name__, [far.fileno()], [far.fileno()])
            running[stack.enter_context(near)] = stack.enter_context(process)
            stack.callback(process.kill)
        for connection, job in zip(running, jobs, strict=True):
            with contextlib.suppress(OSError):  # A worker that is dead already is noticed below.
                connection.send(job)
        while running:
            for connection in cast(list[Connection], wait(running)):
                if (results := _received(connection, running[connection])) is None:
                    del running[connection]
                yield from results or ()


def _received(connection: Connection, process: subprocess.Popen[bytes]) -> list[Any] | None:
    try:
        message = connection.recv()
    except (EOFError, OSError):
        raise ChildProcessError(
            f"A worker process died with exit code {process.wait()}. Code -9 usually means that memory ran out; "
            "num_workers=0 (--num-workers 0) shows any other crash in this process."
        ) from None
    if isinstance(message, Exception):
        raise message
    return message


def main(descriptor: int) -> None:
    """Sends lists of results and then None, or an error. It ends at its next message if the parent has gone."""
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        job, *arguments = connection.recv()
        try:
            for results in _in_threads(pickle.loads(job), *arguments):
                connection.send(results)
        except Exception as error:
            connection.send(error)
        else:
            connection.send(None)
