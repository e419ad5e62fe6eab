"""What a computing thread is doing, and how it reads records."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

from jaxinput import counters
from jaxinput.example import Example
from jaxinput.parallel.readers import Readers

READ, WRITE = "read", "write"
#: After this long, a thread awaits its records one by one, so that a stall report names the one that is late.
_PATIENCE_SECONDS = 0.5
#: A record or its error, and the repairs that it took.
Read = tuple[Example | Exception, counters.Tally]


class ThreadState:
    """What one computing thread is doing, for stall reports and profiles, and how it waits for storage.

    With a `gate`, the thread holds it from its first record until `leave_gate`, except while it waits for storage.
    So a unit's reads begin while others compute. `readers` make several reads at once.
    """

    def __init__(
        self,
        gate: threading.Semaphore | None = None,
        stop: threading.Event | None = None,
        readers: Readers | None = None,
    ) -> None:
        self._gate, self._stop, self._readers = gate, stop or threading.Event(), readers
        self._fetched: dict[int, Read] = {}
        self._arrived: set[int] = set()  # The records whose bytes their source has in hand.
        self._has_gate = False
        self.record: int | None = None
        self.stage = READ
        self.since = 0.0
        self.seconds_per_row = math.inf  # Of late.

    def holding(self, record: int, example: Example | None) -> Self:
        """Lets the next `read` of `record` give `example`, if there is one."""
        if example is not None:
            self._fetched[record] = example, counters.Tally()
        return self

    def enter(self, stage: str) -> None:
        self.stage = stage

    def take(self, record: int | None) -> None:
        if self._stop.is_set():
            raise InterruptedError("The iterator was closed.")
        self.record, self.since = record, time.monotonic()

    def fetch(self, source: Any, records: Sequence[int]) -> None:
        """Reads the records all at once for `read` to find, if there are readers."""
        self._arrived = set()
        if self._readers is None or len(records) < 2:
            return
        self.enter(READ)
        self.take(None)
        records, self._fetched = list(dict.fromkeys(records)), {}
        with self._waiting():
            with self._readers.offered() as reads:
                announced = source.announce(records)
            if not announced:
                reads = [self._readers.submit(_read, source, record) for record in records]
            deadline = time.monotonic() + _PATIENCE_SECONDS
            # The last read usually ends last, so that this thread wakes once.
            arrived = all(read.wait(deadline - time.monotonic()) for read in reversed(reads))
            if announced:
                self._arrived = set(records if arrived else ())
                return
            for record, read in zip(records, reads, strict=True):
                self.take(record)
                self._fetched[record] = read.result()

    def read(self, source: Any, record: int) -> Example:
        if record in self._fetched:
            example, repairs = self._fetched.pop(record)
            repairs.replay()
            if isinstance(example, Exception):
                raise example
            return example
        if self._gate is None or record in self._arrived:
            self._arrived.discard(record)
            return source[record]
        with self._waiting():
            return source[record]

    @contextlib.contextmanager
    def locking(self, lock: Any) -> Iterator[None]:
        """Holds `lock`. It is awaited without the gate, which its holder may need."""
        with contextlib.ExitStack() as held:
            with self._waiting():
                held.enter_context(lock)
            yield

    def leave_gate(self) -> None:
        if self._gate and self._has_gate:
            self._has_gate = False
            self._gate.release()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self.leave_gate()
        try:
            yield
        finally:
            if self._gate:
                # A stall report must name the gate's holder, and not the reads that have ended behind it.
                record, self.record = self.record, None
                self._has_gate = self._gate.acquire()
                self.since, self.record = time.monotonic(), record


def _read(source: Any, record: int) -> Read:
    with counters.collecting() as repairs:
        try:
            return source[record], repairs
        except Exception as error:  # It is raised, or skipped, when its row is reached.
            return error, repairs
