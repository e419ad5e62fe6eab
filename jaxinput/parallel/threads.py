"""A pool of daemon threads.

Python waits at exit for the threads of a `ThreadPoolExecutor`, so one read that never returns would keep a failed
program alive.
"""

import atexit
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: How long closing waits for a thread that is stuck in a read or in a user's transform.
JOIN_TIMEOUT_SECONDS = 5.0


class Call(Generic[T]):
    """A call that another thread makes. A `Future` would add about a quarter to the cost of a read from a bucket."""

    __slots__ = ("_error", "_function", "_result", "_unfinished", "arguments")

    def __init__(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
        self._function, self.arguments = function, arguments
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def wait(self, seconds: float) -> bool:
        """Whether it has ended within that time."""
        if ended := self._unfinished.acquire(timeout=max(seconds, 0)):
            self._unfinished.release()
        return ended

    def result(self) -> T:
        with self._unfinished:
            if self._error is not None:
                raise self._error
            return self._result

    def run(self) -> None:
        try:
            self._result = self._function(*self.arguments)
        except BaseException as error:
            self._error = error
        self.arguments = ()
        self._unfinished.release()

    def finish(self, result: T) -> None:
        """In place of `run`."""
        self._result, self.arguments = result, ()
        self._unfinished.release()

    def cancel(self, error: BaseException | None = None) -> None:
        self._error = error or CancelledError()
        self._unfinished.release()


class ThreadPool:
    """Runs calls in the order of submission, on at most `size` threads, which start as they are needed."""

    def __init__(self, size: int, name: str = "jaxinput") -> None:
        self._size, self._name, self._pid = size, name, os.getpid()
        self._calls: queue.SimpleQueue[Call[Any] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._unfinished, self._closed = 0, False
        _pools.add(self)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Call[T]:
        self.put(call := Call(function, arguments))
        return call

    def put(self, call: Call[Any]) -> None:
        """After `close`, it is cancelled."""
        with self._lock:
            if self._closed:
                return call.cancel()
            if len(self._threads) < min(self._unfinished + 1, self._size):
                (thread := threading.Thread(target=self._work, name=self._name, daemon=True)).start()
                self._threads.append(thread)
            self._calls.put(call)
            self._unfinished += 1

    def close(self) -> None:
        """Cancels the calls that have not begun. Each thread ends after its current one."""
        with self._lock:
            self._closed = True
            with contextlib.suppress(queue.Empty):
                while True:
                    if call := self._calls.get_nowait():
                        call.cancel()
            for _ in self._threads:
                self._calls.put(None)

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
        if (call := self._calls.get()) is None:
            return False
        call.run()
        with self._lock:
            self._unfinished -= 1
        return True


_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that returns from compiled code while Python shuts down can abort the process."""
    pools = [pool for pool in _pools if pool._pid == os.getpid() and not pool._closed]
    for pool in pools:
        pool.close()
    for pool in pools:
        pool.join(JOIN_TIMEOUT_SECONDS / len(pools))
