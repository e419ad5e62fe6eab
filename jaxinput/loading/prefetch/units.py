"""Fills the rows of shared buffers, a unit at a time, in whichever process and thread."""

import contextlib
import mmap
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.loading.builder import Builder
from jaxinput.loading.outcomes import Outcome
from jaxinput.loading.pipeline import locate
from jaxinput.loading.prefetch.buffers import slot_bytes
from jaxinput.loading.prefetch.sizing import Threads
from jaxinput.loading.thread_state import ThreadState
from jaxinput.loading.variants import Variant
from jaxinput.parallel.readers import Readers
from jaxinput.parallel.shared_memory import SharedFile


class Unit(NamedTuple):
    """A piece of work: this host's rows `start` to `stop` of one step, into one slot."""

    step: int
    start: int
    stop: int
    slot: int

    def __str__(self) -> str:
        return f"step {self.step}"


class Filler:
    """Runs units in the threads of one process."""

    def __init__(self, builder: Builder, rows: np.ndarray, memory: mmap.mmap, stride: int, threads: Threads) -> None:
        _keep_freed_memory()
        self._builder, self._rows, self._memory, self._stride = builder, rows, memory, stride
        self._gate = threading.Semaphore(threads.computing) if threads.total > threads.computing else None
        self._readers = Readers(threads.readers) if threads.readers else None
        self._stop = threading.Event()
        self._states: dict[int, ThreadState] = {}
        self._views: dict[tuple[int, Variant], dict[str, np.ndarray]] = {}

    def run(self, unit: Unit) -> Outcome | None:
        """None says that there is nothing to report."""
        with self._state() as state:
            rows, out = self._rows[unit.start : unit.stop], self._arrays(unit)
            outcome = self._builder.fill(unit.step, rows, out, unit.start, state)
        if outcome.error:
            raise outcome.error
        return outcome if outcome.skipped or outcome.repairs.counts else None

    def map_pages(self, unit: Unit) -> None:
        """Reads a little of the unit's rows in shared memory.

        Linux maps 64 KiB at a read, and one page at a write, so the first writes then take a quarter of the time.
        """
        for array in self._arrays(unit).values():
            array[unit.start : unit.stop].reshape(-1).view(np.uint8)[:: 64 << 10].copy()

    def sample(self, step: int) -> str:
        with self._state() as state:
            return self._builder.sample(step, self._rows, state)

    def stalled(self, seconds: float) -> list[str]:
        return stalled(self._builder, list(self._states.values()), seconds)

    def close(self) -> None:
        """Makes running units end after the row in hand."""
        self._stop.set()
        if self._readers:
            self._readers.close()

    def join(self) -> None:
        if self._readers:
            self._readers.join()

    def _arrays(self, unit: Unit) -> dict[str, np.ndarray]:
        variant = self._builder.variant(unit.step)
        if (unit.slot, variant) not in self._views:
            memory = slot_bytes(self._memory, self._stride, unit.slot)
            self._views[unit.slot, variant] = self._builder.schemas[variant].views(memory, len(self._rows))
        return self._views[unit.slot, variant]

    @contextlib.contextmanager
    def _state(self) -> Iterator[ThreadState]:
        if (thread := threading.get_ident()) not in self._states:
            self._states[thread] = ThreadState(self._gate, self._stop, self._readers)
        try:
            yield self._states[thread]
        finally:
            self._states[thread].leave_gate()


class FillingJob:
    """A `Filler` in each worker process."""

    def __init__(
        self,
        builder: Builder,
        rows: np.ndarray,
        file: SharedFile,
        stride: int,
        threads: Threads,
        sample: tuple[int, str],
    ) -> None:
        """`sample` is a step, and the digest that the parent has for it."""
        self._builder, self._rows, self._file, self._stride = builder, rows, file, stride
        self._threads, self._sample = threads, sample
        self._mapped: set[tuple[int, int]] = set()

    def start(self, *, first: bool) -> None:
        self._filler = Filler(self._builder, self._rows, self._file.map(), self._stride, self._threads)
        step, digest = self._sample
        if first and digest and self._filler.sample(step) not in ("", digest):
            raise ConfigError(
                "A worker process builds other rows than this process does. Does the source or a transform read a "
                "module's variable that the program has changed? Workers import modules afresh: pass the value as an "
                "argument."
            )

    def run(self, task: Unit) -> Outcome | None:
        if (task.slot, task.start) not in self._mapped:
            self._mapped.add((task.slot, task.start))
            self._filler.map_pages(task)
        return self._filler.run(task)

    def answer(self, question: float) -> list[str]:
        return self._filler.stalled(question)


def stalled(builder: Builder, states: list[ThreadState], seconds: float) -> list[str]:
    """Describes each record that has been in hand for at least that long."""
    now = time.monotonic()
    doings = [(state.record, state.stage, now - state.since) for state in states]
    return [
        f"stage {stage!r} on {locate(builder.source, record)}, for {age:.0f} s"
        for record, stage, age in doings
        if record is not None and age >= seconds
    ]


def _keep_freed_memory() -> None:
    """Stops glibc from handing decoded pixels' pages back to the kernel, only to fault them in for the next rows.

    It keeps twice the largest mapped block that it has seen freed, of up to 32 MiB. This one is never touched.
    """
    np.empty(31 << 20, np.uint8)
