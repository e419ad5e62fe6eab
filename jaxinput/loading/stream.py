"""Runs ahead of the consumer: Grain's prefetchers fill units and place whole batches on the devices."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import cloudpickle
import grain
import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.loading.batcher import Batcher, Outcome
from jaxinput.loading.buffers import Buffers
from jaxinput.loading.crew import Crew, Unit
from jaxinput.loading.memory import SharedFile
from jaxinput.loading.sizing import MOST_THREADS, Sizing
from jaxinput.loading.workers import Workers
from jaxinput.transforms.base import Batch

_LONG_STREAM = 1.0  # Seconds after which workers are worth the time that they take to start.
_PATIENCE = 10.0  # Seconds for which closing waits on a thread that is stuck in a read or in a user's step.


class Stream:
    """The batches of `steps`, placed but not finished. After an outcome with an error, only `close` may follow."""

    def __init__(
        self,
        batcher: Batcher,
        rows: np.ndarray,
        place: Callable[[dict[str, np.ndarray]], Batch],
        steps: range,
        sizing: Sizing,
        *,
        eager: bool,
        inherited: Sequence[int],
        host: str,
        stall_seconds: float,
    ) -> None:
        """Unless `eager`, threads do the work until the stream has proved long and its workers have started.

        `inherited` are descriptors that workers need, and `host` names this one in stall reports.
        """
        self._batcher, self._rows, self._place, self._steps, self.sizing = (
            batcher,
            rows,
            place,
            steps,
            sizing,
        )
        size = max(schema.nbytes(max(len(rows), 1)) for schema in batcher.schemas.values())
        self._buffers = Buffers(size, filling=sizing.filling, lendable=sizing.lendable, shared=sizing.workers > 0)
        self._inherited = inherited
        self._workers: Workers | None = None
        self._crew: Crew | Workers = self._start_workers() if sizing.workers and eager else self._start_threads()
        self._first_crew = self._crew
        #: Whether the work is where it will stay.
        self.settled = eager or not sizing.workers
        self._slots: dict[int, int] = {}
        self._threads: set[threading.Thread] = set()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._awaited: tuple[int, float] | None = None

        options = grain.ReadOptions(
            num_threads=min(sizing.lanes * max(sizing.workers, 1), sizing.depth),
            prefetch_buffer_size=sizing.depth,
        )
        units = grain.MapDataset.range(len(steps) * sizing.units_per_step).map(self._fill).to_iter_dataset(options)
        batches = units.batch(sizing.units_per_step, batch_fn=self._assemble)
        self._batches = iter(grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=sizing.ready))
        self._next_step = steps.start
        self._keeper = threading.Thread(target=self._keep, args=(host, stall_seconds), name="jaxinput", daemon=True)
        self._keeper.start()

    def next(self) -> tuple[Batch, Outcome]:
        self._awaited = self._next_step, time.monotonic()
        result = next(self._batches)()
        self._awaited, self._next_step = None, self._next_step + 1
        return result

    def close(self) -> None:
        self._closing.set()
        # The garbage collector can bring any thread here, and one of ours must not wait for itself.
        if threading.current_thread() not in (self._keeper, *self._threads):
            self._keeper.join(_PATIENCE)

    def _start_threads(self) -> Crew:
        sizing, processes = self.sizing, max(self.sizing.workers, 1)
        threads = min(sizing.threads * processes, MOST_THREADS) if sizing.workers else sizing.threads
        gate = threads if sizing.lanes * processes > threads else None
        return Crew(self._batcher, self._rows, self._buffers.memory, self._buffers.stride, gate)

    def _start_workers(self) -> Workers:
        sizing, file = self.sizing, cast(SharedFile, self._buffers.file)
        gate = sizing.threads if sizing.lanes > sizing.threads else None
        try:
            job = cloudpickle.dumps((self._batcher, self._rows, file, self._buffers.stride, gate))
        except Exception as error:
            raise ConfigError(
                f"The source or a step cannot be pickled for worker processes ({error}). Open files and locks on "
                "first use, or pass num_workers=0."
            ) from error
        self._workers = Workers(job, (file.descriptor, *self._inherited), count=sizing.workers, lanes=sizing.lanes)
        return self._workers

    def _hand_over(self) -> None:
        """Starts the workers, and on a later call gives them the work if they are ready."""
        try:
            complaints = (self._workers or self._start_workers()).complaints()
        except Exception as error:
            complaints = [str(error)]
        if complaints:
            logger.warning("Using threads only, which is slower, since workers did not start: %s", complaints[0])
            if self._workers:
                self._workers.close()
        elif complaints is not None and self._workers:
            self._crew = self._workers
        self.settled = complaints is not None

    # Grain walks through every element that is a container, for its statistics. A closure is opaque to it.

    def _fill(self, number: int) -> Callable[[], tuple[int, Outcome]]:
        turn, part = divmod(number, self.sizing.units_per_step)
        step, start = self._steps[turn], part * self.sizing.unit_rows
        try:
            with self._lock:
                self._threads.add(threading.current_thread())
                if step not in self._slots:
                    self._slots[step] = self._buffers.take()
            outcome = self._crew.run(Unit(step, start, start + self.sizing.unit_rows, self._slots[step]))
        except Exception as error:
            outcome = Outcome(error=error)
        return lambda: (step, outcome)

    def _assemble(self, units: Sequence[Any]) -> Callable[[], tuple[Batch, Outcome]]:
        outcome = Outcome()
        for unit in units:
            step, part = unit()
            outcome.merge(part)
        with self._lock:
            self._threads.add(threading.current_thread())
            slot = self._slots.pop(step, None)
        batch: Batch = {}
        try:
            memory = None if slot is None else self._buffers.lend(slot)
            if memory is not None and outcome.error is None and not self._closing.is_set():
                schema = self._batcher.schemas[self._batcher.plan.bucket(step)]
                batch = self._place(schema.views(memory, len(self._rows)))
        except Exception as error:
            outcome.error = error
        return lambda: (batch, outcome)

    def _keep(self, host: str, stall_seconds: float) -> None:
        """Brings in the workers and reports stalls until the stream is closed, and then takes it down."""
        reported, began = 0.0, time.monotonic()
        while not self._closing.wait(stall_seconds / 4 if self.settled else min(stall_seconds / 4, 0.1)):
            awaited, now = self._awaited, time.monotonic()
            if not self.settled and now - began >= _LONG_STREAM and self._next_step > self._steps.start:
                self._hand_over()
            if awaited and now - max(awaited[1], reported) >= stall_seconds:
                crews = dict.fromkeys((self._first_crew, self._crew))
                causes = [cause for crew in crews for cause in crew.stalled(stall_seconds / 2)]
                causes = causes or ["no single record; run `jaxinput bench`"]
                message = "Input has stalled on %s: step %d has been awaited for %.0f s. Held up by %s."
                logger.warning(message, host, awaited[0], now - awaited[1], "; ".join(causes[:4]))
                reported = now
        for crew in {self._first_crew, self._workers or self._first_crew}:
            crew.close()
        self._batches.close()
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join()
        self._buffers.close()
        # These refer back to this object, and hold descriptors.
        del self._batches, self._crew, self._first_crew, self._workers, self._buffers
