"""Keeps many reads in flight: in one event loop where their client allows it, and otherwise in a thread each."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxinput.parallel.threads import Call, ThreadPool

T = TypeVar("T")
Data = bytes | memoryview
_Attempt = Callable[[], Awaitable[Any]]


class Request(NamedTuple):
    """A read of some bytes."""

    #: Makes all attempts in the calling thread. If `attempt` has failed, it is given that error.
    read: Callable[..., Data]
    #: Begins the first attempt in the running event loop, where it gives a buffer.
    attempt: _Attempt | None = None


class Readers:
    """At most `size` reads wait in the event loop, and as many in threads. Both start as they are needed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._threads, self._loop_thread = ThreadPool(size, "jaxinput-reader"), ThreadPool(1, "jaxinput-event-loop")
        self._lock, self._closed = threading.Lock(), False
        self._loop: asyncio.AbstractEventLoop | None = None
        # Only the loop's thread uses the rest.
        self._waiting: collections.deque[tuple[_Attempt, Call[Data]]] = collections.deque()
        self._in_flight, self._stopping = 0, False

    def submit(self, function: Callable[..., T], *arguments: Any) -> Call[T]:
        return self._threads.submit(function, *arguments)

    def start(self, requests: Sequence[Request]) -> list[Call[Data]]:
        """After `close`, the calls come back cancelled."""
        calls, attempts = [Call(request.read, ()) for request in requests], []
        with self._lock:
            for (_, attempt), call in zip(requests, calls, strict=True):
                if attempt is None or self._closed:
                    self._threads.put(call)
                else:
                    attempts.append((attempt, call))
            if attempts:
                self._running_loop().call_soon_threadsafe(self._add, attempts)
        return calls

    @contextlib.contextmanager
    def offered(self) -> Iterator[list[Call[Any]]]:
        """Lets what runs in the block make requests through `start_reads`, and lists their calls."""
        calls: list[Call[Any]] = []

        def start(requests: Sequence[Request]) -> list[Call[Data]]:
            calls.extend(started := self.start(requests))
            return started

        token = start_reads.set(start)
        try:
            yield calls
        finally:
            start_reads.reset(token)

    def close(self) -> None:
        """Cancels the reads that have not begun. The others end by themselves."""
        with self._lock:
            self._threads.close()
            if self._loop and not self._closed:
                self._loop.call_soon_threadsafe(self._stop)
            self._closed = True

    def join(self) -> None:
        """Waits for the reads of closed readers. A client must not deliver one while Python shuts down."""
        self._threads.join(None)
        if self._loop:
            self._serving.result()
        self._loop_thread.close()
        self._loop_thread.join(None)

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            # obstore delivers each result from a new thread state. asyncio's own loop would run Python there, for
            # which the interpreter maps and unmaps a stack every time.
            import uvloop

            loop = uvloop.new_event_loop()
            self._serving, self._loop = self._loop_thread.submit(_serve, loop), loop
        return self._loop

    def _add(self, attempts: list[tuple[_Attempt, Call[Data]]]) -> None:
        self._waiting.extend(attempts)
        self._advance()

    def _stop(self) -> None:
        self._stopping = True
        while self._waiting:
            self._waiting.popleft()[1].cancel()
        self._advance()

    def _advance(self) -> None:
        while self._waiting and self._in_flight < self._size:
            attempt, call = self._waiting.popleft()
            try:
                asyncio.ensure_future(attempt()).add_done_callback(functools.partial(self._ended, call))
            except BaseException as error:
                self._retry(call, error)
            else:
                self._in_flight += 1
        if self._stopping and not self._in_flight:
            asyncio.get_running_loop().stop()

    def _ended(self, call: Call[Data], future: asyncio.Future[Any]) -> None:
        try:
            call.finish(memoryview(future.result()))
        except BaseException as error:
            self._retry(call, error)
        self._in_flight -= 1
        self._advance()

    def _retry(self, call: Call[Data], error: BaseException) -> None:
        call.arguments = (error,)
        self._threads.put(call)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


#: In a loader's thread, what starts the reads of `Source.announce`.
start_reads: contextvars.ContextVar[Callable[[Sequence[Request]], list[Call[Data]]] | None] = contextvars.ContextVar(
    "start_reads", default=None
)
