"""Keeps many reads in flight: in one event loop where their client allows it, and otherwise in a thread each."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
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
    """At most `size` requests are in flight, retries included. The event loop and the threads start when needed."""

    def __init__(self, size: int) -> None:
        self._size, self._threads = size, ThreadPool(size, "jaxinput-reader")
        self._lock, self._closed, self._in_threads = threading.RLock(), False, 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_failed = False
        # Only the loop's thread uses the rest.
        self._waiting: collections.deque[tuple[_Attempt | None, Call[Data]]] = collections.deque()
        self._in_loop, self._stopping = 0, False

    def submit(self, function: Callable[..., T], *arguments: Any) -> Call[T]:
        return self._threads.submit(function, *arguments)

    def start(self, requests: Sequence[Request]) -> list[Call[Data]]:
        """After `close`, the calls come back cancelled."""
        calls = [Call(self._read, (request.read,)) for request in requests]
        attempts = [request.attempt for request in requests]
        with self._lock:
            if not (self._loop or self._loop_failed or self._closed) and any(attempts):
                self._start_loop()
            if self._loop and not self._closed:
                self._loop.call_soon_threadsafe(self._add, zip(attempts, calls, strict=True))
            else:
                for call in calls:
                    self._to_thread(call)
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
            self._loop_thread.join()

    def _start_loop(self) -> None:
        # obstore delivers each result from a new thread state. asyncio's own loop would run Python there, for which
        # the interpreter maps and unmaps a stack every time.
        import uvloop

        try:
            for descriptor in range(3):  # If one were free for the loop to take, closing the loop would abort.
                os.fstat(descriptor)
            loop = uvloop.new_event_loop()
            self._loop_thread = threading.Thread(target=_serve, args=(loop,), name="jaxinput-event-loop", daemon=True)
            self._loop_thread.start()
        except (OSError, RuntimeError):  # The threads do without.
            self._loop_failed = True
        else:
            self._loop = loop

    def _add(self, requests: Iterable[tuple[_Attempt | None, Call[Data]]]) -> None:
        self._waiting.extend(requests)
        self._advance()

    def _stop(self) -> None:
        self._stopping = True
        while self._waiting:
            self._waiting.popleft()[1].cancel()
        self._advance()

    def _advance(self) -> None:
        while self._waiting and self._in_loop + self._in_threads < self._size:
            attempt, call = self._waiting.popleft()
            if attempt is None:
                self._to_thread(call)
                continue
            try:
                asyncio.ensure_future(attempt()).add_done_callback(functools.partial(self._ended, call))
            except BaseException as error:
                self._to_thread(call, error)
            else:
                self._in_loop += 1
        if self._stopping and not self._in_loop:
            asyncio.get_running_loop().stop()

    def _ended(self, call: Call[Data], future: asyncio.Future[Any]) -> None:
        try:
            call.finish(memoryview(future.result()))
        except BaseException as error:
            self._to_thread(call, error)
        self._in_loop -= 1
        self._advance()

    def _to_thread(self, call: Call[Data], *error: BaseException) -> None:
        call.arguments += error
        with self._lock:
            try:
                self._threads.put(call)
                self._in_threads += 1
            except RuntimeError as refusal:  # No thread can be started. In the event loop, nobody would hear of it.
                call.cancel(refusal)

    def _read(self, read: Callable[..., Data], *error: BaseException) -> Data:
        try:
            return read(*error)
        finally:
            with self._lock:
                self._in_threads -= 1
                if self._loop and not self._closed:
                    self._loop.call_soon_threadsafe(self._advance)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


#: In a loader's thread, what starts the reads of `Source.announce`.
start_reads: contextvars.ContextVar[Callable[[Sequence[Request]], list[Call[Data]]] | None] = contextvars.ContextVar(
    "start_reads", default=None
)
