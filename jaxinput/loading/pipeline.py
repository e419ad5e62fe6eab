"""Takes records through a recipe's transforms."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.example import GEOMETRY, SHRUNK, Example
from jaxinput.loading import seeds
from jaxinput.loading.plan import Plan
from jaxinput.loading.thread_state import READ, Read, ThreadState
from jaxinput.ops.deferred import Deferred
from jaxinput.transforms.base import BatchStep, Combine, RandomMap, Transform
from jaxinput.transforms.fused_crops import FusedCrops
from jaxinput.transforms.repeatable import ONE_AT_A_TIME, check_repeatable, draws_unseeded, global_generator_calls
from jaxinput.transforms.user import own_copy
from jaxinput.transforms.warping import Deterministic, stages


class Row(NamedTuple):
    """Where an example is going. It decides every draw."""

    step: int
    row: int
    bucket: int
    attempt: int = 0  # How many records have failed in this row before.
    probe: bool = False  # Run every transform, and try users' transforms for hidden randomness.
    neighbour: int = 0  # For a partner from the row's group: how many draws after the row's own it is.


class Shared:
    """The records that neighbouring rows have in common, each after the transforms that are the same for all rows."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.records: dict[int, Read] = {}

    def trim(self) -> None:
        """Keeps only the latest group's."""
        self.records = dict(list(self.records.items())[-self._size :])


class Pipeline:
    """
    Attributes:
        skipping: Whether a bad record is replaced.
        group_rows: How many neighbouring rows use the same records.
        fused: What can stand for all the transforms, if anything.
    """

    def __init__(
        self,
        source: Any,
        plan: Plan,
        transforms: Sequence[Transform],
        bucket_fields: Sequence[Mapping[str, Any]],
        side_by_side: dict[str, bool],
        *,
        skipping: bool,
    ) -> None:
        """`side_by_side` names the user's transforms. A probe enters whether threads may run each at once."""
        self.source, self.plan, self.skipping, self._bucket_fields = source, plan, skipping, bucket_fields
        self._side_by_side = side_by_side
        self._transforms: list[tuple[Any, type | None]] = [
            (each, _kind(each)) for each in transforms if not isinstance(each, BatchStep)
        ]
        # Each one's functions in turn, or none if it needs `_apply`'s care.
        self._stages = [
            ()
            if kind is Combine or each.until_step is not None or each.name in side_by_side
            else stages(each) or (each.random_map if kind else each.map,)
            for each, kind in self._transforms
        ]
        alike = [bool(plain) and kind is None for plain, (_, kind) in zip(self._stages, self._transforms, strict=True)]
        self._num_shared = [*alike, False].index(False)
        groups = [each.partner_group or 1 for each, kind in self._transforms if kind is Combine]
        self.group_rows = plan.repeats * math.lcm(*groups)
        alone = self.group_rows == 1 and not any(bucket_fields)
        self.fused = FusedCrops.of([each for each, _ in self._transforms]) if alone else None

    @property
    def records_per_example(self) -> int:
        count = 1
        for transform, _ in self._transforms:
            count *= 1 + transform.num_extra if isinstance(transform, Combine) else 1
        return count

    def run(
        self,
        record: int,
        row: Row,
        thread: ThreadState,
        shared: Shared | None = None,
        stop: int | None = None,
        path: tuple[object, ...] = (),
    ) -> Example:
        """`run_all` for one record."""
        (result,) = self.run_all([(record, row)], thread, shared, stop, path)
        if isinstance(result, Exception):
            raise result
        return result

    def run_all(
        self,
        jobs: Sequence[tuple[int, Row]],
        thread: ThreadState,
        shared: Shared | None = None,
        stop: int | None = None,
        path: tuple[object, ...] = (),
    ) -> list[Example | Exception]:
        """Each (record, row) after the transforms before `stop`, or its error. `shared` changes only the cost.

        All pass through one stage before any enters the next. Decoding and rendering empty the processor's caches,
        and Python runs far faster where it repeats a little code than where it goes through much.
        `path` tells the draws for an extra record apart.
        """
        if shared is None:
            return self.transformed(self.read_all(jobs, thread), jobs, thread, None, 0, stop, path)
        if missing := {record: row for record, row in jobs if record not in shared.records}:
            self._share(list(missing.items()), thread, shared)
        results = [self._shared(record, thread, shared) for record, _ in jobs]
        return self.transformed(results, jobs, thread, shared, self._num_shared, stop, path)

    def transformed(
        self,
        results: list[Any],
        jobs: Sequence[tuple[int, Row]],
        thread: ThreadState,
        shared: Shared | None = None,
        start: int = 0,
        stop: int | None = None,
        path: tuple[object, ...] = (),
    ) -> list[Example | Exception]:
        """The rest of `run_all`, for `results` that have passed the transforms before `start`."""
        for number in range(start, len(self._transforms) if stop is None else stop):
            self._transform_all(number, jobs, results, thread, shared, path)
        return results

    def read_all(self, jobs: Sequence[tuple[int, Row]], thread: ThreadState) -> list[Any]:
        """Each record, or its error."""
        thread.enter(READ)
        results: list[Any] = []
        for record, row in jobs:
            thread.take(record)
            try:
                example = self._probe(record, thread) if row.probe else thread.read(self.source, record)
                results.append({**example, **self._bucket_fields[row.bucket]})
            except Exception as error:
                results.append(located(error, locate(self.source, record), READ))
        return results

    def _transform_all(
        self,
        number: int,
        jobs: Sequence[tuple[int, Row]],
        results: list[Any],
        thread: ThreadState,
        shared: Shared | None,
        path: tuple[object, ...],
    ) -> None:
        """Takes the `results` that are no errors through one transform, in place."""
        (transform, kind), plan, records = self._transforms[number], self.plan, [record for record, _ in jobs]
        thread.enter(name := transform.name)
        if not self._stages[number]:
            apply = functools.partial(self._apply, number, thread=thread, shared=shared, path=path)
            return run_stage(apply, results, records, thread, self.source, [row for _, row in jobs])
        first, *rest = self._stages[number]
        rngs = (seeds.generator(plan.seed, plan.position(row.step, row.row), *path, name) for _, row in jobs)
        run_stage(first, results, records, thread, self.source, list(rngs) if kind else None)
        for stage in rest:
            run_stage(stage, results, records, thread, self.source)

    def _share(self, jobs: Sequence[tuple[int, Row]], thread: ThreadState, shared: Shared) -> None:
        """Takes the records through the transforms that draw nothing, a stage at a time, each with its own repairs."""
        work = []
        for job in jobs:
            with counters.collecting() as repairs:
                work.append(([job], self.read_all([job], thread), repairs))
        for number in range(self._num_shared):
            for alone, result, repairs in work:
                with counters.collecting(into=repairs):
                    self._transform_all(number, alone, result, thread, None, ())
        shared.records |= {record: (result, repairs) for [(record, _)], [result], repairs in work}

    def _shared(self, record: int, thread: ThreadState, shared: Shared) -> Example | Exception:
        """The record as `_share` left it. Its repairs count at each use, as without sharing."""
        example, repairs = shared.records[record]
        thread.take(record)
        repairs.replay()
        if isinstance(example, Exception):
            return example
        if not self._side_by_side:
            return dict(example)
        # A user's transform might change an array in place.
        return {key: value if isinstance(value, Deferred) else own_copy(value) for key, value in example.items()}

    def _apply(
        self,
        number: int,
        example: Example,
        row: Row,
        thread: ThreadState,
        shared: Shared | None,
        path: tuple[object, ...],
    ) -> Example:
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
            own_path, partners = (*path, transform.name), []
            if transform.partner_group and not row.attempt:  # A row that has failed may have done so for its group.
                partners = self.plan.partners(row.step, row.row, row.neighbour, transform.partner_group, *own_path)
            extra = functools.partial(self._extra, row, partners, thread, shared, number, own_path)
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

    def _probe(self, record: int, thread: ThreadState) -> Example:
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

    def _extra(
        self,
        row: Row,
        partners: Sequence[tuple[int, int]],
        thread: ThreadState,
        shared: Shared | None,
        stop: int,
        path: tuple[object, ...],
        number: int,
    ) -> Example:
        own, stage = thread.record, thread.stage
        try:
            if partners:
                record, neighbour = partners[number % len(partners)]
                try:
                    return self.run(record, row._replace(neighbour=neighbour), thread, shared, stop, (*path, number))
                except DataError:  # Its own row reports it, and the others keep their records.
                    if not self.skipping:
                        raise
            record = self.plan.other(row.step, row.row, *path, number, row.attempt)
            return self.run(record, row, thread, None, stop, (*path, number))
        finally:
            thread.enter(stage)
            thread.take(own)


def run_stage(
    function: Callable[..., Any],
    results: list[Any],
    records: Sequence[int],
    thread: ThreadState,
    source: Any,
    arguments: Sequence[Any] | None = None,
) -> None:
    """Replaces each of the `results` that is no error by what `function` makes of it, or by the error from that.

    `arguments` has each one's second argument, if it takes one.
    """
    stage = thread.stage
    for n, record in enumerate(records):
        if not isinstance(result := results[n], Exception):
            thread.take(record)
            try:
                results[n] = function(result) if arguments is None else function(result, arguments[n])
            except Exception as error:
                results[n] = located(error, locate(source, record), stage)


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
