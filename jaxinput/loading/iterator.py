"""The iterator that a training loop holds."""

import asyncio
import contextlib
import json
import logging
import os
import sys
import threading
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any, Self

import grain
import jax

from jaxinput.errors import ConfigError, DataError
from jaxinput.loading.devices import check_agreement
from jaxinput.loading.outcomes import Counters
from jaxinput.loading.plan import Plan
from jaxinput.loading.prefetch.stream import Stream
from jaxinput.parallel import hosts
from jaxinput.transforms.base import Batch

if TYPE_CHECKING:
    from jaxinput.loading.loader import Loader

_events = logging.getLogger("jaxinput.events")
_STATE_FILE = "state.json"


class LoaderIterator(grain.DatasetIterator[Batch]):
    """Yields a loader's batches in step order. Work begins at the first `next`, so restoring first wastes none.

    Close it, or use it in a `with` block. One that is dropped, or is still open at exit, closes itself.
    """

    # By then every stream is closed, and modules have lost their globals.
    _python_is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, loader: "Loader") -> None:
        self._stream: Stream | None = None
        super().__init__()
        self.loader, self._builder, self._step = loader, loader.builder, 0
        self._counters = Counters(loader.builder.warned)
        self._events: _Events | None = None
        self._failure: Exception | None = None
        self._fake: Batch | None = None
        # Whether the stream may be closed or a batch ahead: a second interrupt can cut short the first's clean-up.
        self._unsure = False
        self._lock, self._pid = threading.Lock(), os.getpid()

    @property
    def step(self) -> int:
        """The step of the next batch."""
        return self._step

    @property
    def num_steps(self) -> int | None:
        """The step at which it ends. It differs from the loader's only after a resume that changed the steps."""
        return self._builder.num_steps

    @property
    def counters(self) -> dict[str, int]:
        """How many repairs and skips of each kind this host's rows have had so far."""
        return dict(self._counters.counts)

    @property
    def warm(self) -> bool:
        """Whether its speed is that of a long run: any workers have taken over, and the buffers are in memory."""
        return self._stream is None or self._stream.warm

    @property
    def buffered(self) -> int:
        """More batches than can have been built ahead, while the program did something else."""
        return 0 if self._stream is None else self._stream.buffered

    def __repr__(self) -> str:
        return f"<LoaderIterator at step {self._step} of {self.loader!r}>"

    def __next__(self) -> Batch:
        self._check_process()
        step = None
        try:
            with self._lock:
                if self._closed:
                    raise ValueError("This iterator is closed. Make another with iter(loader).")
                if self._failure:
                    raise self._failure
                if self._step >= self._builder.end:
                    raise StopIteration
                step = self._step
                if self._unsure:
                    self._stop("failed", step)
                self._unsure = True
                batch = self._batch(step)
                self._step, self._unsure = step + 1, False
        except BaseException as error:
            if step is not None and not isinstance(error, Exception):
                # An interrupt, at any moment up to here. The next call starts afresh at the same step.
                self._step, self._unsure = step, True
                self._stop("failed", step)
            raise
        return batch

    # Or Grain wraps it in a frame that adds a note to every error, and in which an interrupt would lose the batch.
    __next__.is_traceback_filtered = True  # type: ignore[attr-defined]

    def get_state(self) -> dict[str, Any]:
        """A small JSON value, the same on every host, from which any number of hosts can continue."""
        return self.loader.identity.saved(self._builder.plan, self._step)

    def set_state(self, saved: Mapping[str, Any], strict: bool = True) -> None:
        """Continues from a saved state. With `strict`, one from other data or settings is refused."""
        self._check_process()
        plan, step = self.loader.identity.restored(saved, strict=strict)
        with self._lock:
            self._stop("closed", self._step)
            own = self.loader.builder
            self._builder, self._step, self._failure = own if plan is own.plan else own.with_plan(plan), step, None

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax's `save_checkpointables`. Host 0 writes one file, which any number of hosts can load."""
        text, writes = json.dumps(self.get_state(), indent=4), jax.process_index() == 0

        async def write() -> None:
            folder = await directory.await_creation()
            if writes:
                await asyncio.to_thread((folder / _STATE_FILE).write_text, text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax's `load_checkpointables`. It also reads what `grain.checkpoint.CheckpointSave` has written."""

        def read() -> None:
            path = directory / _STATE_FILE
            path = path if path.exists() else next(iter(directory.glob("process_0-of-*.json")), path)
            try:
                saved = json.loads(path.read_text())
            except (FileNotFoundError, ValueError) as error:
                raise DataError(f"The iterator's state is missing or damaged ({error}).", str(path)) from None
            self.set_state(saved)

        return asyncio.to_thread(read)

    # Grain's own handler writes a file for each host, and reads them on another number of hosts only for an "elastic"
    # iterator. To it this is one, with a single shard that host 0 writes and every host reads.
    shard_options = grain.sharding.NoSharding()

    @property
    def base_iterator(self) -> Self:
        return self

    def get_shard_states(self) -> dict[int, dict[str, Any]]:
        return {0: self.get_state()} if jax.process_index() == 0 else {}

    def set_shard_states(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        self.set_state(states.get(0, {}))

    def start_prefetch(self) -> None:
        """Begins to build batches now, and not at the first `next`."""
        self._check_process()
        with self._lock:
            ended = self._closed or self._failure or self._step >= self._builder.end
            if not ended and not self.loader.recipe.use_fake_data:
                self._started()

    def close(self) -> None:
        """Ends all threads and workers. Batches already given stay valid."""
        self._closed = True
        if not self._python_is_exiting():
            self._stop("closed", self._step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._stream and not self._python_is_exiting():
            self._stream.close()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "This iterator belongs to the process that this one was forked from. JAX does not survive a fork: "
                'start processes with the "spawn" method, and make a loader in each.'
            )

    def _started(self) -> Stream:
        stream, loader = self._stream, self.loader
        if stream is None:
            devices = loader.devices
            stream = Stream(self._builder, devices.rows, devices.send, self._step, loader.options, hosts.host_name())
            self._stream = stream
            stream.start()
            if self._closed:  # By another thread, just now.
                stream.close()
        return stream

    def _batch(self, step: int) -> Batch:
        try:
            batch = self._fake_batch() if self.loader.recipe.use_fake_data else self._real_batch(step)
        except Exception as error:
            self._failure = error
            self._stop("failed", step)
            raise
        if step + 1 == self._builder.end:
            self._stop("finished", step + 1)
        return batch

    def _real_batch(self, step: int) -> Batch:
        loader, builder, events = self.loader, self._builder, self._events
        prefetched = loader.devices.several_hosts and threading.current_thread().name.startswith("grain")
        if prefetched and not loader.options.compact:
            raise ConfigError(
                "On several hosts, a prefetcher would run the batch's collectives in its own thread, out of order with "
                "the program's. Leave it out, as the loader prefetches already, or pass compact=True."
            )
        stream = self._started()
        if events is None:
            with hosts.failing_together(loader.devices.mesh, step, unless=lambda: self._closed):
                stream.wait_for_schemas()
                loader.devices.prepare(builder)
                facts = loader.identity.facts(builder, step)
            if prefetched:
                hosts.agree_without_devices(loader.devices.mesh, facts)
            else:
                check_agreement(loader.devices.mesh, facts)
            events = self._events = _Events(builder.plan, loader.mode, step)
        with hosts.failing_together(loader.devices.mesh, step, unless=lambda: self._closed):
            batch, outcome = stream.next()
            self._counters.add(outcome, len(loader.devices.rows))
            batch = loader.devices.deliver(builder.variant(step), batch)
        loader.delivered.append((builder, step))
        events.delivered(step)
        return batch

    def _fake_batch(self) -> Batch:
        self._fake = self._fake or self.loader.batch_at(0)
        return {key: value.copy() for key, value in self._fake.items()}  # The program may donate them.

    def _stop(self, status: str, step: int) -> None:
        """If it is interrupted, a second call does the rest."""
        self._unsure = True
        if stream := self._stream:
            stream.close()
        events, self._events, self._stream, self._unsure = self._events, None, None, False
        if events:
            hosts.stream_ended()
            events.stopped(step, status)


with contextlib.suppress(ImportError):
    from grain._src.python.dataset.elastic_iterator import ElasticIterator, ElasticIterDatasetIterator

    ElasticIterator.register(LoaderIterator)
    ElasticIterDatasetIterator.register(LoaderIterator)


class _Events:
    """The events of one stretch of iteration, which begins when this is made.

    Each is an INFO record of the logger "jaxinput.events", with its name in `record.event` and a dict in
    `record.fields`. Counts are global, so every host logs the same.
    """

    def __init__(self, plan: Plan, mode: str, step: int) -> None:
        self._plan, self._kind = plan, "run" if mode == "train" else mode
        self._epoch: int | None = None  # The one that has started and not stopped.
        self._log(f"{self._kind}_start", step, plan.examples_before(step))

    def delivered(self, step: int) -> None:
        if not self._plan.training or not _events.isEnabledFor(logging.INFO):
            return
        size = self._plan.epoch_size
        first, end = self._plan.examples_before(step), self._plan.examples_before(step + 1)
        for epoch in range(first // size, (end - 1) // size + 1):
            if epoch != self._epoch:
                self._epoch = epoch
                self._log("epoch_start", step, max(epoch * size, first), epoch=epoch)
            if (epoch + 1) * size <= end:
                self._log("epoch_stop", step + 1, (epoch + 1) * size, epoch=epoch)

    def stopped(self, step: int, status: str) -> None:
        self._log(f"{self._kind}_stop", step, self._plan.examples_before(step), status=status)

    def _log(self, event: str, step: int, examples: int, **more: object) -> None:
        plan = self._plan
        fields = {
            "step": step,
            "examples": examples,
            "epoch_size": plan.epoch_size,
            "global_batch_size": plan.batch_size,
            "seed": plan.seed,
            **more,
        }
        _events.info("%s %s", event, fields, extra={"event": event, "fields": fields})
