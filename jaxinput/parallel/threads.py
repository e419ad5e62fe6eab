"""A pool of daemon threads.

Python waits at exit for the threads of a `ThreadPoolExecutor`, so one read that never returns would keep a failed
program alive.
"""

import atexit
import collections
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

#: How long closing waits for a thread that is stuck in a read or in a user's transform.
JOIN_TIMEOUT_SECONDS = 5.0


class ThreadPool:
    """Runs calls in the order of submission, on at most `size` threads, which start as they are needed."""

    def __init__(self, size: int, name: str = "jaxinput") -> None:
        self._size, self._name, self._pid = size, name, os.getpid()
        self._calls: collections.deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = collections.deque()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._idle, self._closed = 0, False
        _pools.add(self)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """After `close`, the future comes back cancelled."""
        future: Future[T] = Future()
        with self._changed:
            if self._closed:
                future.cancel()
                return future
            self._calls.append((future, function, arguments))
            if len(self._calls) > self._idle and len(self._threads) < self._size:
                self._threads.append(threading.Thread(target=self._work, name=self._name, daemon=True))
                self._threads[-1].start()
            self._changed.notify()
        return future

    def close(self) -> None:
        """Cancels the calls that have not begun. Each thread ends after its current one."""
        with self._changed:
            self._closed = True
            calls, self._calls = self._calls, collections.deque()
            self._changed.notify_all()
        for future, _, _ in calls:
            future.cancel()

    def join(self, timeout: float | None) -> None:
        """Waits for the threads of a closed pool."""
        deadline = time.monotonic() + (timeout or 0)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(None if timeout is None else max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._calls or self._closed)
            self._idle -= 1
            if self._closed:
                return False
            future, function, arguments = self._calls.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)
        return True


#: In a loader's thread, the pool in which `Source.announce` may start reads.
readers: contextvars.ContextVar[ThreadPool | None] = contextvars.ContextVar("readers", default=None)
_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that returns from compiled code while Python shuts down can abort the process."""
    pools = [pool for pool in _pools if pool._pid == os.getpid() and not pool._closed]
    for pool in pools:
        pool.close()
    for pool in pools:
        pool.join(JOIN_TIMEOUT_SECONDS / len(pools))
