"""Runs ahead of the consumer: Grain's prefetchers fill units and place whole batches on the devices."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import grain
import numpy as np

from jaxinput.counters import logger
from jaxinput.loading.batcher import Batcher, Outcome
from jaxinput.loading.buffers import Buffers
from jaxinput.loading.crew import Crew, Unit
from jaxinput.loading.sizing import Sizing
from jaxinput.loading.workers import Workers
from jaxinput.transforms.base import Batch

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
        inherited: Sequence[int],
        host: str,
        stall_seconds: float,
    ) -> None:
        """`inherited` are descriptors that workers need, and `host` names this one in stall reports."""
        self._batcher, self._rows, self._place, self._steps, self._sizing = (
            batcher,
            rows,
            place,
            steps,
            sizing,
        )
        size = max(schema.nbytes(max(len(rows), 1)) for schema in batcher.schemas.values())
        self._buffers = Buffers(size, filling=sizing.filling, lendable=sizing.lendable, shared=sizing.workers > 0)
        self._crew = self._start_crew(inherited)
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

    def _start_crew(self, inherited: Sequence[int]) -> Crew | Workers:
        sizing, buffers = self._sizing, self._buffers
        gate = sizing.threads if sizing.lanes > sizing.threads else None
        if buffers.file is None:
            return Crew(self._batcher, self._rows, buffers.memory, buffers.stride, gate)
        job = cloudpickle.dumps((self._batcher, self._rows, buffers.file, buffers.stride, gate))
        return Workers(job, (buffers.file.descriptor, *inherited), count=sizing.workers, lanes=sizing.lanes)

    # Grain walks through every element that is a container, for its statistics. A closure is opaque to it.

    def _fill(self, number: int) -> Callable[[], tuple[int, Outcome]]:
        turn, part = divmod(number, self._sizing.units_per_step)
        step, start = self._steps[turn], part * self._sizing.unit_rows
        try:
            with self._lock:
                self._threads.add(threading.current_thread())
                if step not in self._slots:
                    self._slots[step] = self._buffers.take()
            outcome = self._crew.run(Unit(step, start, start + self._sizing.unit_rows, self._slots[step]))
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
        """Reports stalls until the stream is closed, and then takes it down."""
        reported = 0.0
        while not self._closing.wait(stall_seconds / 4):
            awaited, now = self._awaited, time.monotonic()
            if awaited and now - max(awaited[1], reported) >= stall_seconds:
                causes = self._crew.stalled(stall_seconds / 2) or ["no single record; run `jaxinput bench`"]
                message = "Input has stalled on %s: step %d has been awaited for %.0f s. Held up by %s."
                logger.warning(message, host, awaited[0], now - awaited[1], "; ".join(causes[:4]))
                reported = now
        self._crew.close()
        self._batches.close()
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join()
        self._buffers.close()
        del self._batches, self._crew, self._buffers  # They refer back to this object, and hold descriptors.
