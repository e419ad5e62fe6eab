"""Takes records through a recipe's transforms."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.example import GEOMETRY, SHRUNK, Example
from jaxinput.loading import seeds
from jaxinput.loading.plan import Plan
from jaxinput.parallel.threads import ThreadPool
from jaxinput.transforms.base import BatchStep, Combine, RandomMap, Transform
from jaxinput.transforms.repeatable import ONE_AT_A_TIME, check_repeatable, draws_unseeded, global_generator_calls
from jaxinput.transforms.warping import Deterministic

READ, WRITE = "read", "write"
_Read = tuple[Example | Exception, counters.Tally]


class Row(NamedTuple):
    """Where an example is going. It decides every draw."""

    step: int
    row: int
    bucket: int
    attempt: int = 0  # How many records have failed in this row before.
    probe: bool = False  # Run every transform, and try users' transforms for hidden randomness.


class ThreadState:
    """What one computing thread is doing, for stall reports and profiles, and how it waits for storage.

    With a `gate`, the thread holds it except while it waits for storage. `readers` make several reads at once.
    """

    def __init__(
        self,
        gate: threading.Semaphore | None = None,
        stop: threading.Event | None = None,
        readers: ThreadPool | None = None,
    ) -> None:
        self._gate, self._stop, self._readers = gate, stop or threading.Event(), readers
        self._fetched: dict[int, _Read] = {}
        self.record: int | None = None
        self.stage = READ
        self.since = 0.0
        self.seconds_per_row = math.inf  # Of late.

    def holding(self, record: int, example: Example | None) -> Self:
        """Lets the next `read` of `record` give `example`, if there is one."""
        if example is not None:
            self._fetched[record] = example, counters.Tally()
        return self

    def enter(self, stage: str) -> None:
        self.stage = stage

    def take(self, record: int | None) -> None:
        if self._stop.is_set():
            raise InterruptedError("The iterator was closed.")
        self.record, self.since = record, time.monotonic()

    def fetch(self, source: Any, records: Sequence[int]) -> None:
        """Reads the records all at once for `read` to find, if there are readers."""
        if self._readers is None or len(records) < 2:
            return
        self.enter(READ)
        records, self._fetched = list(dict.fromkeys(records)), {}
        with self._waiting():
            self.take(records[0])
            announced = source.announce(records)
            futures = [] if announced else [self._readers.submit(_read, source, record) for record in records]
            for number, record in enumerate(records):
                self.take(record)
                self._fetched[record] = _read(source, record) if announced else futures[number].result()

    def read(self, source: Any, record: int) -> Example:
        if record in self._fetched:
            example, repairs = self._fetched.pop(record)
            for kind, amount in repairs.counts.items():
                counters.count(kind, repairs.messages[kind], amount)
            if isinstance(example, Exception):
                raise example
            return example
        if self._gate is None:
            return source[record]
        with self._waiting():
            return source[record]

    @contextlib.contextmanager
    def locking(self, lock: Any) -> Iterator[None]:
        """Holds `lock`. It is awaited without the gate, which its holder may need."""
        with contextlib.ExitStack() as held:
            with self._waiting():
                held.enter_context(lock)
            yield

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        if self._gate:
            self._gate.release()
        try:
            yield
        finally:
            if self._gate:
                self._gate.acquire()


def _read(source: Any, record: int) -> _Read:
    with counters.collecting() as repairs:
        try:
            return source[record], repairs
        except Exception as error:  # It is raised, or skipped, when its row is reached.
            return error, repairs


class Pipeline:
    def __init__(
        self,
        source: Any,
        plan: Plan,
        transforms: Sequence[Transform],
        bucket_fields: Sequence[Mapping[str, Any]],
        side_by_side: dict[str, bool],
    ) -> None:
        """`side_by_side` names the user's transforms. A probe enters whether threads may run each at once."""
        self.source, self.plan, self._bucket_fields = source, plan, bucket_fields
        self._side_by_side = side_by_side
        self._transforms: list[tuple[Any, type | None]] = [
            (each, _kind(each)) for each in transforms if not isinstance(each, BatchStep)
        ]
        self._stages = [READ, *(each.name for each, _ in self._transforms)]

    @property
    def records_per_example(self) -> int:
        count = 1
        for transform, _ in self._transforms:
            count *= 1 + transform.num_extra if isinstance(transform, Combine) else 1
        return count

    def run(
        self, record: int, row: Row, thread: ThreadState, stop: int | None = None, path: tuple[object, ...] = ()
    ) -> Example:
        """`run_all` for one record."""
        (result,) = self.run_all([(record, row)], thread, stop, path)
        if isinstance(result, Exception):
            raise result
        return result

    def run_all(
        self,
        jobs: Sequence[tuple[int, Row]],
        thread: ThreadState,
        stop: int | None = None,
        path: tuple[object, ...] = (),
    ) -> list[Example | Exception]:
        """Each (record, row) after the transforms before `stop`, or its error.

        All pass through one stage before any enters the next. Decoding and rendering empty the processor's caches,
        so a transform's code runs several times faster for the second example in a row than for the first.
        `path` tells the draws for an extra record apart.
        """
        results: list[Any] = [None] * len(jobs)
        for number, name in enumerate(self._stages[: None if stop is None else stop + 1], -1):
            thread.enter(name)
            for at, (record, row) in enumerate(jobs):
                if not isinstance(results[at], Exception):
                    thread.take(record)
                    try:
                        if number < 0:
                            results[at] = {**self._read(record, row, thread), **self._bucket_fields[row.bucket]}
                        else:
                            results[at] = self._apply(number, results[at], row, thread, path)
                    except Exception as error:
                        results[at] = located(error, locate(self.source, record), name)
        return results

    def _apply(self, number: int, example: Example, row: Row, thread: ThreadState, path: tuple[object, ...]) -> Example:
        transform, kind = self._transforms[number]
        if (
            transform.until_step is not None
            and self.plan.training
            and row.step >= transform.until_step
            and not row.probe
        ):
            return example
        labels = (self.plan.seed, self.plan.position(row.step, row.row), *path, transform.name) if kind else ()

        def apply(*trial: int) -> Example:
            if kind is None:
                return transform.map(example)
            if kind is RandomMap:
                return transform.random_map(example, seeds.generator(*labels, *trial))
            extra = functools.partial(self._extra, row, thread, number, (*path, transform.name))
            return transform.combine(example, seeds.generator(*labels, *trial), extra)

        if transform.name not in self._side_by_side:
            return apply()
        alone = row.probe or not self._side_by_side[transform.name]
        with thread.locking(ONE_AT_A_TIME) if alone else contextlib.nullcontext():
            if row.probe and not path:
                code = getattr(transform, "function", transform)
                self._side_by_side[transform.name] = check_repeatable(transform.name, code, apply)
            result = apply()
        if not isinstance(result, Mapping):
            raise ConfigError(
                f"The transform {transform.name!r} returned {type(result).__name__}, not the example's dict."
            )
        # The built-in transforms' notes survive a user's that drops them.
        return {**{key: example[key] for key in (GEOMETRY, SHRUNK) if key in example}, **result}

    def _read(self, record: int, row: Row, thread: ThreadState) -> Example:
        if not row.probe:
            return thread.read(self.source, record)
        with global_generator_calls() as calls:
            example = thread.read(self.source, record)
        # Built-in storage draws the pauses between its retries from `random`.
        if draws_unseeded(call for call in calls if call[0] != "random" or not self.source.remote):
            counters.logger.warning(
                "The source calls %s.%s as it reads a record, so runs, and hosts that hold the same row, will "
                "differ. Move what is random into a transform that takes `rng`.",
                *calls[0],
            )
        return example

    def _extra(self, row: Row, thread: ThreadState, stop: int, path: tuple[object, ...], number: int) -> Example:
        record = self.plan.other(row.step, row.row, *path, number, row.attempt)
        own, stage = thread.record, thread.stage
        try:
            return self.run(record, row, thread, stop, (*path, number))
        finally:
            thread.enter(stage)
            thread.take(own)


def locate(source: Any, record: int | None) -> str:
    """Names a record in a message, which a fault in the source's own `locate` must not replace."""
    try:
        return str(source.locate(record))
    except Exception as error:
        return f"record {record} (its locate raised {error!r})"


def located(error: Exception, where: str, stage: str) -> Exception:
    """The error, naming the record. Only a `DataError` can be skipped, so a fault in code keeps its type."""
    if isinstance(error, DataError):
        return error.at(where)
    if isinstance(error, StopIteration):  # It would end the stream silently.
        cause, error = error, RuntimeError("A transform raised StopIteration.")
        error.__cause__ = cause
    if not isinstance(error, StorageError) and not any("jaxinput stage" in n for n in getattr(error, "__notes__", ())):
        error.add_note(f"Raised in jaxinput stage {stage!r}, on {where}.")
    return error


def _kind(transform: Transform) -> type | None:
    if isinstance(transform, Combine):
        return Combine
    return RandomMap if isinstance(transform, RandomMap) and not isinstance(transform, Deterministic) else None
