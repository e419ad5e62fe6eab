"""What one thread is doing, for stall reports and profiles."""

import math
import threading
import time
from typing import Any

from jaxinput.example import Example

READ, WRITE = "read", "write"


class Lane:
    """A thread's record and stage. With a `gate`, the thread holds it except while it waits for storage."""

    def __init__(self, gate: threading.Semaphore | None = None, stop: threading.Event | None = None) -> None:
        self.gate, self.stop = gate, stop or threading.Event()
        self.record: int | None = None
        self.stage = READ
        self.since = 0.0
        self.seconds_per_row = math.inf  # Of late.

    def enter(self, stage: str) -> None:
        self.stage = stage

    def take(self, record: int | None) -> None:
        if self.stop.is_set():
            raise InterruptedError("The iterator was closed.")
        self.record, self.since = record, time.monotonic()

    def read(self, source: Any, record: int) -> Example:
        if self.gate is None:
            return source[record]
        self.gate.release()
        try:
            return source[record]
        finally:
            self.gate.acquire()
