"""The iterator that a training loop holds."""

import logging
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from jaxinput.loading import state
from jaxinput.loading.outcomes import Counters
from jaxinput.loading.plan import Plan
from jaxinput.loading.prefetch.stream import Stream
from jaxinput.transforms.base import Batch

if TYPE_CHECKING:
    from jaxinput.loading.loader import Loader

_events = logging.getLogger("jaxinput.events")


class LoaderIterator:
    """Yields a loader's batches in step order. Work begins at the first `next`, so restoring first wastes none.

    Close it, or use it in a `with` block. One that is dropped, or is still open at exit, closes itself.
    """

    def __init__(self, loader: "Loader") -> None:
        self._loader, self._step = loader, 0
        self._counters = Counters(loader.builder.warned)
        self._running: tuple[Stream, Events, weakref.finalize] | None = None
        self._failure: Exception | None = None
        self._fake: Batch | None = None
        self._closed = False

    @property
    def step(self) -> int:
        """The step of the next batch."""
        return self._step

    @property
    def counters(self) -> dict[str, int]:
        """How many repairs and skips of each kind this host's rows have had so far."""
        return dict(self._counters.counts)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise ValueError("This iterator is closed. Make another with iter(loader).")
        if self._failure:
            raise self._failure
        if self._done:
            raise StopIteration
        try:
            batch = self._fake_batch() if self._loader.recipe.use_fake_data else self._real_batch()
        except BaseException as error:
            # After an interrupt, the next call starts afresh at the same step.
            self._failure = error if isinstance(error, Exception) else None
            self._stop("failed")
            raise
        self._step += 1
        if self._done:
            self._stop("finished")
        return batch

    def get_state(self) -> dict[str, Any]:
        """A small JSON value, the same on every host, from which any number of hosts can continue."""
        return state.saved(self._step, self._loader._fingerprint)

    def set_state(self, saved: Mapping[str, Any], strict: bool = True) -> None:
        """Continues from a saved state. With `strict`, one from other data or settings is refused."""
        step = state.restored_step(saved, self._loader._fingerprint, strict=strict)
        self._stop("closed")
        self._step, self._failure = step, None

    def close(self) -> None:
        """Ends all threads and workers. Batches already given stay valid."""
        self._closed = True
        self._stop("closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _done(self) -> bool:
        return self._loader.num_steps is not None and self._step >= self._loader.num_steps

    def _real_batch(self) -> Batch:
        loader = self._loader
        if self._running is None:
            stream = loader._open_stream(self._step)
            self._running = (
                stream,
                Events(loader.builder.plan, loader.mode, self._step),
                weakref.finalize(self, stream.close),
            )
        stream, events, _ = self._running
        batch, outcome = stream.next()
        self._counters.add(outcome, len(loader.devices.rows))
        batch = loader.devices.deliver(loader.builder.variant(self._step), batch)
        loader.delivered.append((loader.builder, self._step))
        events.delivered(self._step)
        return batch

    def _fake_batch(self) -> Batch:
        self._fake = self._fake or self._loader.batch_at(0)
        return {key: value.copy() for key, value in self._fake.items()}  # The program may donate them.

    def _stop(self, status: str) -> None:
        running, self._running = self._running, None
        if running:
            _, events, close = running
            close()
            events.stopped(self._step, status)


class Events:
    """The events of one stretch of iteration, which begins when this is made."""

    def __init__(self, plan: Plan, mode: str, step: int) -> None:
        self._plan, self._kind = plan, "run" if mode == "train" else mode
        self._epoch: int | None = None  # The one that has started and not stopped.
        self._log(f"{self._kind}_start", step, plan.examples_before(step))

    def delivered(self, step: int) -> None:
        if not self._plan.training:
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
