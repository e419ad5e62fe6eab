"""Runs ahead of the consumer: Grain's prefetcher fills units, and whole batches are placed on the devices."""

import concurrent.futures.thread
import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import grain
import numpy as np

from jaxinput.counters import logger
from jaxinput.loading.builder import Builder
from jaxinput.loading.outcomes import Outcome
from jaxinput.loading.prefetch.buffers import Buffers
from jaxinput.loading.prefetch.crew import Unit
from jaxinput.loading.prefetch.sizing import Sizing
from jaxinput.loading.prefetch.staff import Staff
from jaxinput.transforms.base import Batch

_LONG_STREAM = 1.0  # Seconds after which workers are worth the time that they take to start.
_PATIENCE = 5.0  # Seconds for which closing waits on a thread that is stuck in a read or in a user's step.
_GLANCE = 0.2  # Seconds between two looks at whether the stream has been closed.


class Stream:
    """The batches of `steps`, placed but not finished. After an outcome with an error, only `close` may follow."""

    def __init__(
        self,
        builder: Builder,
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
        self._builder, self._rows, self._place = builder, rows, place
        self._steps, self._next_step, self.sizing = steps, steps.start, sizing
        size = max(schema.nbytes(max(len(rows), 1)) for schema in builder.schemas.values())
        self._buffers = Buffers(size, filling=sizing.filling, lendable=sizing.lendable, shared=sizing.workers > 0)
        self.staff = Staff(builder, rows, self._buffers, sizing, inherited)
        if eager and sizing.workers:
            self.staff.insist_on_workers(steps.start)

        self._slots: dict[int, int] = {}
        self._lanes: set[threading.Thread] = set()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._ready: queue.Queue[tuple[Batch, Outcome]] = queue.Queue(sizing.ready)
        self._awaited_since: float | None = None
        self._placer = threading.Thread(target=self._place_all, name="jaxinput-placer", daemon=True)
        self._keeper = threading.Thread(target=self._keep, args=(host, stall_seconds), name="jaxinput", daemon=True)
        self._placer.start()
        self._keeper.start()
        _open.add(self)

    def next(self) -> tuple[Batch, Outcome]:
        self._awaited_since = time.monotonic()
        while not self._closing.is_set():
            with contextlib.suppress(queue.Empty):
                result = self._ready.get(timeout=_GLANCE)
                self._awaited_since, self._next_step = None, self._next_step + 1
                return result
        raise ValueError("The iterator was closed while a batch was awaited.")

    def close(self) -> None:
        _open.discard(self)
        self._closing.set()
        # The garbage collector can bring any thread here, and one of ours must not wait for itself.
        if threading.current_thread() not in (self._keeper, self._placer, *self._lanes):
            self._keeper.join(_PATIENCE)
        for lane in list(self._lanes):  # One that is stuck must not keep Python from exiting.
            getattr(concurrent.futures.thread, "_threads_queues", {}).pop(lane, None)

    def _place_all(self) -> None:
        sizing = self.sizing
        lanes = min(sizing.lanes * max(sizing.workers, 1), sizing.depth)
        options = grain.ReadOptions(num_threads=lanes, prefetch_buffer_size=sizing.depth)
        numbers = grain.MapDataset.range(len(self._steps) * sizing.units_per_step)
        with contextlib.closing(iter(numbers.map(self._fill).to_iter_dataset(options))) as units:
            for step in self._steps:
                outcome, batch = Outcome(), {}
                try:
                    for _ in range(sizing.units_per_step):
                        outcome.merge(next(units))
                    batch = {} if outcome.error else self._placed(step)
                except Exception as error:
                    outcome.error = error
                if not self._closing.is_set():
                    self._ready.put((batch, outcome))
                if outcome.error or self._closing.is_set():
                    return

    def _fill(self, number: int) -> Outcome:
        turn, part = divmod(number, self.sizing.units_per_step)
        step, start = self._steps[turn], part * self.sizing.unit_rows
        try:
            with self._lock:
                if self._closing.is_set():
                    raise InterruptedError("The iterator was closed.")
                self._lanes.add(threading.current_thread())
                if step not in self._slots:
                    self._slots[step] = self._buffers.take()
            return self.staff.run(Unit(step, start, start + self.sizing.unit_rows, self._slots[step]))
        except Exception as error:
            return Outcome(error=error)
        except BaseException as error:  # Such as sys.exit, which would end this thread alone.
            return Outcome(error=RuntimeError(f"The source or a step raised {error!r} in step {step}."))

    def _placed(self, step: int) -> Batch:
        with self._lock:
            slot = self._slots.pop(step)
        schema = self._builder.schemas[self._builder.variant(step)]
        return self._place(schema.views(self._buffers.lend(slot), len(self._rows)))

    def _keep(self, host: str, stall_seconds: float) -> None:
        """Brings in the workers and reports stalls until the stream is closed, and then takes it down."""
        reported = began = time.monotonic()
        while not self._closing.wait(stall_seconds / 4 if self.staff.settled else min(stall_seconds / 4, _GLANCE)):
            since, step, now = self._awaited_since, self._next_step, time.monotonic()
            if not self.staff.settled and now - began >= _LONG_STREAM and step in self._steps[1:]:
                self.staff.try_workers(step)
            if since and now - max(since, reported) >= stall_seconds:
                causes = self.staff.stalled(stall_seconds / 2) or ["no single record; run `jaxinput bench`"]
                message = "Input has stalled on %s: step %d has been awaited for %.0f s. Held up by %s."
                logger.warning(message, host, step, now - since, "; ".join(causes[:4]))
                reported = now
        self._take_down()

    def _take_down(self) -> None:
        self.staff.close()
        self._drop_ready()  # It frees a placer that waits for room, which then adds one batch at most.
        with self._lock:
            threads = [self._placer, *self._lanes]
        for thread in threads:
            thread.join()
        self._drop_ready()
        self._buffers.close()
        del self.staff, self._buffers  # They hold descriptors, which need not wait for this object to go.

    def _drop_ready(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()


_open: weakref.WeakSet[Stream] = weakref.WeakSet()


def _close_all() -> None:
    for stream in list(_open):
        stream.close()


# `atexit` would be too late: before it, Python waits for the threads of Grain's executor.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
