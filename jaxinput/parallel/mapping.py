"""Maps a function over records in parallel, and gives the results in order.

Parsing and masks hold the GIL, so a large machine needs processes as well as threads.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar, cast

from jaxinput import machine
from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.parallel.threads import JOIN_TIMEOUT_SECONDS, Call, ThreadPool

T = TypeVar("T")
U = TypeVar("U")

_LOCAL_THREADS, _REMOTE_THREADS = 8, 64
_AHEAD = 4  # Tasks begun ahead, per thread.
_ITEMS_PER_TASK = 8  # In a worker, for local data.
_MIN_ITEMS_PER_WORKER = 1024  # Fewer take less time than starting the workers.


def parallel_map(
    function: Callable[[T], U],
    items: Iterable[T],
    *,
    remote: bool = False,
    num_threads: int | None = None,
    num_workers: int | None = 0,
) -> Generator[U, None, None]:
    """`map(function, items)`, a bounded distance ahead. An error, or closing the generator, cancels the rest.

    Args:
        remote: The function waits on a network, so many calls should be in flight.
        num_threads: Per process. By default from the cores and `remote`.
        num_workers: Worker processes, for which `items` must be a sequence. None chooses from the machine.
    """
    if num_workers is not None and (not isinstance(num_workers, int) or num_workers < 0):
        raise ConfigError(f"num_workers must be None or an integer from 0, not {num_workers!r}.")
    if num_workers == 0:
        return _in_threads(function, items, num_threads or _threads(remote, 1))
    return _in_workers(function, cast(Sequence[T], items), remote, num_threads, num_workers)


def _threads(remote: bool, processes: int) -> int:
    computing = min(-(-machine.usable_cores() // processes), _LOCAL_THREADS)
    return max(-(-_REMOTE_THREADS // processes), 2 * computing) if remote else computing


def _in_threads(function: Callable[[T], U], items: Iterable[T], threads: int) -> Generator[U, None, None]:
    pool = ThreadPool(threads)
    try:
        yield from _in_order((pool.submit(function, item) for item in items), _AHEAD * threads)
    finally:
        pool.close()
        pool.join(JOIN_TIMEOUT_SECONDS)


def _in_workers(
    function: Callable[[T], U], items: Sequence[T], remote: bool, num_threads: int | None, count: int | None
) -> Generator[U, None, None]:
    from jaxinput.parallel.processes import WORKER_BYTES, WorkerPool  # It imports Numba, which threads do not need.

    if count is None:
        fitting = machine.available_memory() // 2 // WORKER_BYTES
        count = min(machine.usable_cores(), fitting, len(items) // _MIN_ITEMS_PER_WORKER)
        count = count if count > 2 else 0
    count, done = min(count, machine.usable_cores() * _LOCAL_THREADS, len(items)), 0
    if count:
        threads, size = num_threads or _threads(remote, count), 1 if remote else _ITEMS_PER_TASK
        pool = WorkerPool(lambda: _Mapping(function), count=count, threads=threads)

        def submit(at: int) -> Future[list[U]]:
            future: Future[list[U]] = Future()
            pool.submit_all([_Chunk(items[at : at + size])], functools.partial(_settle, future))
            return future

        futures = map(submit, range(0, len(items), size))
        try:
            for result in itertools.chain.from_iterable(_in_order(futures, _AHEAD * threads * count)):
                done += 1
                yield result
        except ConfigError as error:
            if error is not pool.error:
                raise
            logger.warning("Using threads only, which is slower. %s", error)
        finally:
            pool.close()
            pool.join(JOIN_TIMEOUT_SECONDS)
    yield from _in_threads(function, items[done:], num_threads or _threads(remote, 1))


def _settle(future: Future[Any], task: Any, result: Any, error: BaseException | None) -> None:
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


def _in_order(futures: Iterable[Call[U] | Future[U]], ahead: int) -> Generator[U, None, None]:
    begun: collections.deque[Call[U] | Future[U]] = collections.deque()
    for future in futures:
        begun.append(future)
        if len(begun) >= ahead:
            yield begun.popleft().result()
    while begun:
        yield begun.popleft().result()


class _Chunk(NamedTuple):
    items: Sequence[Any]

    def __str__(self) -> str:
        return f"records {self.items[0]} to {self.items[-1]}"


class _Mapping(NamedTuple):
    function: Callable[[Any], Any]

    def start(self, *, first: bool) -> None:
        pass

    def run(self, task: _Chunk) -> list[Any]:
        return [self.function(item) for item in task.items]

    def answer(self, question: Any) -> list[str]:
        return []
