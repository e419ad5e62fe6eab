"""Maps a function over records in parallel, and gives the results in order."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

from jaxinput import machine
from jaxinput.parallel.threads import JOIN_TIMEOUT_SECONDS, ThreadPool

T = TypeVar("T")
U = TypeVar("U")

_LOCAL_THREADS, _REMOTE_THREADS = 8, 64
_AHEAD = 4  # Tasks begun ahead, per thread.


def parallel_map(
    function: Callable[[T], U], items: Iterable[T], *, remote: bool = False, num_threads: int | None = None
) -> Generator[U, None, None]:
    """`map(function, items)`, a bounded distance ahead. An error, or closing the generator, cancels the rest.

    Args:
        remote: The function waits on a network, so many calls should be in flight.
        num_threads: By default from the cores and `remote`.
    """
    threads = num_threads or (_REMOTE_THREADS if remote else min(machine.usable_cores(), _LOCAL_THREADS))
    pool = ThreadPool(threads)
    begun: collections.deque[Future[U]] = collections.deque()
    try:
        for item in items:
            begun.append(pool.submit(function, item))
            if len(begun) >= _AHEAD * threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.close()
        pool.join(JOIN_TIMEOUT_SECONDS)
