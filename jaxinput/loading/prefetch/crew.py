"""The threads of one process, filling slots."""

import contextlib
import mmap
import threading
import time
from typing import NamedTuple

import numpy as np

from jaxinput.loading.builder import Builder
from jaxinput.loading.outcomes import Outcome
from jaxinput.loading.pipeline import ThreadState
from jaxinput.loading.prefetch.buffers import slot_bytes
from jaxinput.parallel.threads import ThreadPool


class Unit(NamedTuple):
    """A piece of work: this host's rows `start` to `stop` of one step, into one slot."""

    step: int
    start: int
    stop: int
    slot: int


class Staffing(NamedTuple):
    """One process's threads."""

    lanes: int  # That run units.
    threads: int  # Of those, how many may compute at once. The rest may only wait for storage.
    readers: int


class Crew:
    """Runs units in whichever threads call it."""

    def __init__(self, builder: Builder, rows: np.ndarray, memory: mmap.mmap, stride: int, staffing: Staffing) -> None:
        _keep_freed_memory()
        self._builder, self._rows, self._memory, self._stride = builder, rows, memory, stride
        self._gate = threading.Semaphore(staffing.threads) if staffing.lanes > staffing.threads else None
        self._readers = ThreadPool(staffing.readers, "jaxinput-reader") if staffing.readers else None
        self._stop = threading.Event()
        self._lanes: dict[int, ThreadState] = {}
        self._views: dict[object, dict[str, np.ndarray]] = {}

    def run(self, unit: Unit) -> Outcome:
        lane = self._lanes.setdefault(threading.get_ident(), ThreadState(self._gate, self._stop, self._readers))
        bucket = self._builder.variant(unit.step)
        if (unit.slot, bucket) not in self._views:
            memory = slot_bytes(self._memory, self._stride, unit.slot)
            self._views[unit.slot, bucket] = self._builder.schemas[bucket].views(memory, len(self._rows))
        with self._gate or contextlib.nullcontext():
            rows = self._rows[unit.start : unit.stop]
            return self._builder.fill(unit.step, rows, self._views[unit.slot, bucket], unit.start, lane)

    def stalled(self, seconds: float) -> list[str]:
        """Describes each record that has been in hand for at least that long."""
        now, locate = time.monotonic(), self._builder.source.locate
        doings = [(lane.record, lane.stage, now - lane.since) for lane in list(self._lanes.values())]
        return [
            f"stage {stage!r} on {locate(record)}, for {age:.0f} s"
            for record, stage, age in doings
            if record is not None and age >= seconds
        ]

    def close(self) -> None:
        """Makes running units end after the row in hand."""
        self._stop.set()
        if self._readers:
            self._readers.close()


def _keep_freed_memory() -> None:
    """Stops glibc from handing decoded pixels' pages back to the kernel, only to fault them in for the next rows.

    It keeps twice the largest mapped block that it has seen freed, of up to 32 MiB. This one is never touched.
    """
    np.empty(31 << 20, np.uint8)
