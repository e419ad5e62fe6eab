"""Runs ahead of the consumer: hands out the units of each step, and sends whole batches to the devices.

One thread makes, owns and frees all of a stream's resources. The consumer talks to it through `SimpleQueue`s alone,
which neither Ctrl-C nor the garbage collector can leave locked.
"""

import atexit
import collections
import contextlib
import dataclasses
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.loading.builder import Builder
from jaxinput.loading.options import LoaderOptions
from jaxinput.loading.outcomes import Outcome
from jaxinput.loading.prefetch.buffers import Buffers
from jaxinput.loading.prefetch.sizing import Sizing
from jaxinput.loading.prefetch.units import Filler, FillingJob, Unit, stalled
from jaxinput.loading.thread_state import ThreadState
from jaxinput.parallel import threads
from jaxinput.parallel.processes import WorkerPool
from jaxinput.parallel.shared_memory import SharedFile
from jaxinput.transforms.base import Batch

#: By default, workers are started for a stream that has run this long. Shorter ones would not gain from them.
_WORKER_DELAY_SECONDS = 1.0
_POLL_SECONDS = 0.2
_MIN_BATCHES = 3  # Two being filled, and one in use.


class _Step:
    """A step whose units have been handed out."""

    def __init__(self, units: list[Unit], wakeups: queue.SimpleQueue[None]) -> None:
        self.units, self._wakeups = units, wakeups
        self._ended: dict[Unit, Outcome | BaseException | None] = {}
        self._failed = False

    def end(self, unit: Unit, outcome: Outcome | None, error: BaseException | None) -> None:
        """Any thread may call it."""
        self._ended[unit] = outcome if error is None else error
        if error is not None:
            self._failed = True
        if self._failed or len(self._ended) == len(self.units):
            self._wakeups.put(None)

    def outcome(self) -> Outcome | None:
        """None until every unit has ended, or all up to one that failed. Raises the error of the first."""
        if not self._failed and len(self._ended) < len(self.units):
            return None
        outcome = Outcome()
        for unit in self.units:
            if unit not in self._ended:
                return None
            if isinstance(part := self._ended[unit], BaseException):
                raise part
            if part:
                outcome.merge(part)
        return outcome


class Stream:
    """The batches from `first_step` on, sent but not finished. After an error, only `close` may follow.

    With `num_workers=None`, threads do the work until the stream has proved long and the workers are ready.

    Attributes:
        warm: Whether the work is where it will stay, and has filled every buffer several times there.
        buffered: How many batches its buffers hold, which is more than it ever builds ahead.
    """

    def __init__(
        self,
        builder: Builder,
        rows: np.ndarray,
        send: Callable[[Mapping[str, np.ndarray]], Batch],
        first_step: int,
        options: LoaderOptions,
        host: str,
    ) -> None:
        """It takes no resource before `start`. `host` names this one in stall reports."""
        self._builder, self._rows, self._send, self._options, self._host = builder, rows, send, options, host
        self._steps, self._pid = range(first_step, builder.end), os.getpid()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._taken, self._wanted, self._closed, self.warm = 0, False, False, False
        self._learning, self.buffered = ThreadState(), 0
        self._filler: Filler | None = None
        self._workers: WorkerPool | None = None
        self._handed_over = False
        self._full = False  # Whether the thread may be waiting for a batch to be taken.
        self._thread = threading.Thread(target=self._run, name="jaxinput-stream", daemon=True)

    def start(self) -> None:
        _open.add(self)
        self._thread.start()

    def wait_for_schemas(self) -> None:
        """Call it once, before `next`."""
        self._receive()

    def next(self) -> tuple[Batch, Outcome]:
        if not self._wanted:
            self._wanted = True
            self._wakeups.put(None)
        result = self._receive()
        self._taken += 1
        if self._full:
            self._wakeups.put(None)
        return result

    def close(self) -> None:
        if os.getpid() != self._pid:  # The workers and the shared memory are the parent's.
            return
        self._closed = True
        self._wakeups.put(None)
        self._results.put(ValueError("The iterator was closed while a batch was awaited."))
        # The garbage collector can bring any thread here, and one of the stream's must not wait for itself.
        # Nor must one of obstore's, which Python names "Dummy", wait for the read that it is delivering.
        if self._thread.is_alive() and not threading.current_thread().name.startswith(("jaxinput", "Dummy")):
            self._thread.join(threads.JOIN_TIMEOUT_SECONDS)

    def _receive(self) -> Any:
        since, patience = time.monotonic(), min(self._options.stall_seconds, 1e6)
        while True:
            try:
                result = self._results.get(timeout=patience)
            except queue.Empty:
                self._report_stall(since)
                continue
            if isinstance(result, Exception):
                raise result
            return result

    def _report_stall(self, since: float) -> None:
        seconds, filler, workers = self._options.stall_seconds / 2, self._filler, self._workers
        causes = filler.stalled(seconds) if filler else stalled(self._builder, [self._learning], seconds)
        causes += workers.ask(seconds) if workers else []
        logger.warning(
            "Input has stalled on %s: step %d has been awaited for %.0f s. Held up by %s.",
            self._host,
            self._steps.start + self._taken,
            time.monotonic() - since,
            "; ".join(causes[:4]) or "no single record; run `jaxinput bench`",
        )

    def _run(self) -> None:
        with contextlib.ExitStack() as resources:
            resources.callback(_open.discard, self)
            try:
                self._builder.check_memory(len(self._rows), _MIN_BATCHES)
                self._builder.learn(self._steps.start, self._rows, self._learning)
                self._results.put(None)
                if not self._closed:
                    self._open(resources)
                    self._prefetch(resources)
            except Exception as error:
                self._results.put(error)
            except BaseException as error:  # Such as sys.exit, which would end this thread alone.
                self._results.put(RuntimeError(f"The source or a transform raised {error!r}."))
            while not self._closed:  # The results that wait are in the buffers.
                self._wakeups.get()
            with contextlib.suppress(queue.Empty):
                while True:
                    self._results.get_nowait()
            self._results.put(ValueError("The iterator was closed while a batch was awaited."))

    def _open(self, resources: contextlib.ExitStack) -> None:
        builder, options, count = self._builder, self._options, len(self._rows)
        builder.check_memory(count, _MIN_BATCHES)
        self._sizing = Sizing.for_builder(builder, count, options)
        try:
            self._buffers = Buffers(builder.batch_bytes(count), self._sizing)
        except ConfigError as error:  # Too little shared memory.
            if options.num_workers is not None:
                raise
            logger.warning("Using threads only, which is slower. %s", error)
            self._sizing = Sizing.for_builder(builder, count, dataclasses.replace(options, num_workers=0))
            self._buffers = Buffers(builder.batch_bytes(count), self._sizing)
        resources.callback(self._release)
        self.buffered = self._sizing.filling + self._sizing.lendable
        if builder.cache and self._buffers.file:
            builder.cache.leave_free(self._buffers.file.size)
        own = self._sizing.own_threads
        self._filler = filler = Filler(builder, self._rows, self._buffers.memory, self._buffers.stride, own)
        self._pool = threads.ThreadPool(own.total)
        resources.callback(filler.join)
        resources.callback(self._pool.join, None)
        resources.callback(self._pool.close)
        resources.callback(filler.close)

    def _release(self) -> None:
        self._filler = self._workers = None  # They hold descriptors, which need not wait for this object to go.
        self.__dict__.pop("_buffers").close()

    def _prefetch(self, resources: contextlib.ExitStack) -> None:
        sizing, began = self._sizing, time.monotonic()
        steps, pending, sent, settled_at = iter(self._steps), collections.deque[_Step](), 0, 0
        if self._options.num_workers:  # They get all the work, so that whatever keeps them from it is an error.
            self._start_workers(self._steps.start, resources)
            self._handed_over = True
        undecided = bool(sizing.workers) and not self._handed_over
        while not self._closed and sent < len(self._steps):
            while len(pending) < sizing.filling and (step := next(steps, None)) is not None:
                pending.append(self._begin(step))
            if undecided and self._workers is None:
                if self._taken and time.monotonic() - began >= _WORKER_DELAY_SECONDS:
                    self._start_workers(pending[0].units[0].step, resources)
            elif undecided and self._workers and (self._workers.ready or self._workers.error):
                undecided, settled_at, self._handed_over = False, sent, not self._workers.error
                if self._workers.error:
                    logger.warning("Using threads only, which is slower. %s", self._workers.error)
            self._full = True  # Before it looks, so that no wake-up is lost.
            self._full = sent - self._taken >= sizing.ready
            if self._wanted and not self._full and (outcome := pending[0].outcome()) is not None:
                step, _, _, slot = pending.popleft().units[0]
                schema = self._builder.schemas[self._builder.variant(step)]
                self._results.put((self._send(schema.views(self._buffers.lend(slot), len(self._rows))), outcome))
                sent += 1
                self.warm = not undecided and sent - settled_at > 4 * self.buffered
            else:
                with contextlib.suppress(queue.Empty):
                    self._wakeups.get(timeout=_POLL_SECONDS if undecided else None)

    def _begin(self, step: int) -> _Step:
        slot, size = self._buffers.take(), self._sizing.unit_rows
        units = [Unit(step, part * size, (part + 1) * size, slot) for part in range(self._sizing.units_per_step)]
        begun = _Step(units, self._wakeups)
        if self._handed_over and self._workers:
            self._workers.submit_all(units, begun.end)
        else:
            for unit in units:
                self._pool.submit(self._run_unit, unit, begun)
        return begun

    def _run_unit(self, unit: Unit, step: _Step) -> None:
        try:
            if self._handed_over and self._workers:  # While it waited for a thread.
                self._workers.submit_all([unit], step.end)
            else:
                step.end(unit, cast(Filler, self._filler).run(unit), None)
        except BaseException as error:
            step.end(unit, None, error)

    def _start_workers(self, step: int, resources: contextlib.ExitStack) -> None:
        builder, filler, file = self._builder, cast(Filler, self._filler), cast(SharedFile, self._buffers.file)
        stride, each = self._buffers.stride, self._sizing.threads

        def make_job() -> FillingJob:
            return FillingJob(builder, self._rows, file, stride, each, (step, filler.sample(step)))

        inherited = [file.descriptor, *([builder.cache.file.descriptor] if builder.cache else [])]
        self._workers = WorkerPool(make_job, count=self._sizing.workers, threads=each.total, inherited=inherited)
        resources.callback(self._workers.join, None)
        resources.callback(self._workers.close)
        resources.callback(self._pool.close)  # Threads and workers end side by side.
        resources.callback(filler.close)


_open: set[Stream] = set()


@atexit.register
def _close_all() -> None:
    """It runs before JAX's own clean-up, so that no transfer is under way then."""
    for stream in list(_open):
        stream.close()
