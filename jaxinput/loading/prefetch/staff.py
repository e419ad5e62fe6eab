"""Who runs a stream's units: this process's threads, worker processes, or first the one and then the other."""

from collections.abc import Sequence
from typing import cast

import cloudpickle
import numpy as np

from jaxinput import machine
from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.loading.builder import Builder
from jaxinput.loading.outcomes import Outcome
from jaxinput.loading.pipeline import ThreadState
from jaxinput.loading.prefetch.buffers import Buffers
from jaxinput.loading.prefetch.crew import Crew, Staffing, Unit
from jaxinput.loading.prefetch.sizing import MOST_THREADS, Sizing
from jaxinput.loading.prefetch.worker_main import Job
from jaxinput.loading.prefetch.workers import Workers
from jaxinput.parallel.shared_memory import SharedFile


class Staff:
    """
    Attributes:
        settled: Whether the work is where it will stay.
    """

    def __init__(
        self, builder: Builder, rows: np.ndarray, buffers: Buffers, sizing: Sizing, inherited: Sequence[int]
    ) -> None:
        """`inherited` are descriptors that workers need."""
        self._builder, self._rows, self._buffers = builder, rows, buffers
        self._sizing, self._inherited = sizing, inherited
        processes = max(sizing.workers, 1)
        threads = min(sizing.threads * processes, MOST_THREADS) if sizing.workers else sizing.threads
        staffing = Staffing(sizing.lanes * processes, threads, sizing.readers * processes)
        self._threads = Crew(builder, rows, buffers.memory, buffers.stride, staffing)
        self._workers: Workers | None = None
        self._active: Crew | Workers = self._threads
        self.settled = not sizing.workers

    def run(self, unit: Unit) -> Outcome:
        return self._active.run(unit)

    def insist_on_workers(self, step: int) -> None:
        """Gives workers all the work, so that whatever keeps them from it is an error."""
        self._active = self._workers = self._start(self._job(step))
        self.settled = True

    def try_workers(self, step: int) -> None:
        """Starts the workers, and on a later call gives them the work if they are ready."""
        try:
            self._workers = self._workers or self._start(self._affordable(self._job(step)))
            complaints = self._workers.complaints()
        except Exception as error:
            complaints = [str(error)]
        if complaints:
            logger.warning("Using threads only, which is slower. %s", complaints[0])
            if self._workers:
                self._workers.close()
        elif complaints is not None and self._workers:
            self._active = self._workers
        self.settled = complaints is not None

    def stalled(self, seconds: float) -> list[str]:
        return [cause for each in dict.fromkeys((self._threads, self._active)) for cause in each.stalled(seconds)]

    def close(self) -> None:
        self._threads.close()
        if self._workers:
            self._workers.close()

    def _job(self, step: int) -> bytes:
        sizing, buffers = self._sizing, self._buffers
        staffing = Staffing(sizing.lanes, sizing.threads, sizing.readers)
        sample = self._builder.sample(step, self._rows, ThreadState())
        job = Job(self._builder, self._rows, cast(SharedFile, buffers.file), buffers.stride, staffing, step, sample)
        try:
            return cloudpickle.dumps(job)
        except Exception as error:
            raise ConfigError(
                f"The source or a step cannot be pickled for worker processes ({error}). Open files and locks on "
                "first use, or pass num_workers=0."
            ) from error

    def _affordable(self, job: bytes) -> bytes:
        if len(job) * self._sizing.workers > machine.available_memory() // 4:
            raise ConfigError(
                f"Each of {self._sizing.workers} workers would hold a copy of {len(job) >> 20:,} MiB of source and "
                "steps. Read the data from files, or choose a num_workers that fits."
            )
        return job

    def _start(self, job: bytes) -> Workers:
        descriptors = (cast(SharedFile, self._buffers.file).descriptor, *self._inherited)
        return Workers(job, descriptors, count=self._sizing.workers, lanes=self._sizing.lanes)
