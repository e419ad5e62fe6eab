"""Takes records through a recipe's transforms."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxinput.errors import DataError, StorageError
from jaxinput.example import Example
from jaxinput.loading import seeds
from jaxinput.loading.lane import READ, Lane
from jaxinput.loading.plan import Plan
from jaxinput.transforms.base import BatchStep, Combine, RandomMap, Transform
from jaxinput.transforms.user import check_repeatable, is_users


class Row(NamedTuple):
    """Where an example is going. It decides every draw."""

    step: int
    row: int
    bucket: int
    attempt: int = 0  # How many records have failed in this row before.
    probe: bool = False  # Run every transform, and try users' steps for hidden randomness.


class Pipeline:
    def __init__(
        self,
        source: Any,
        plan: Plan,
        transforms: Sequence[Transform],
        bucket_fields: Sequence[Mapping[str, Any]],
    ) -> None:
        self.source, self.plan, self._bucket_fields = source, plan, bucket_fields
        self._steps: list[tuple[Any, type | None]] = [
            (step, _kind(step)) for step in transforms if not isinstance(step, BatchStep)
        ]
        self._stages = [READ, *(step.name for step, _ in self._steps)]

    @property
    def records_per_example(self) -> int:
        count = 1
        for step, _ in self._steps:
            count *= 1 + step.num_extra if isinstance(step, Combine) else 1
        return count

    def run(self, record: int, row: Row, lane: Lane, stop: int | None = None, path: tuple[object, ...] = ()) -> Example:
        """`run_all` for one record."""
        (result,) = self.run_all([(record, row)], lane, stop, path)
        if isinstance(result, Exception):
            raise result
        return result

    def run_all(
        self, jobs: Sequence[tuple[int, Row]], lane: Lane, stop: int | None = None, path: tuple[object, ...] = ()
    ) -> list[Example | Exception]:
        """Each (record, row) after the transforms before `stop`, or its error.

        All pass through one stage before any enters the next. Decoding and rendering empty the processor's caches,
        so a transform's code runs several times faster for the second example in a row than for the first.
        `path` tells the draws for an extra record apart.
        """
        results: list[Any] = [None] * len(jobs)
        for number, name in enumerate(self._stages[: None if stop is None else stop + 1], -1):
            lane.enter(name)
            for at, (record, row) in enumerate(jobs):
                if not isinstance(results[at], Exception):
                    lane.take(record)
                    try:
                        if number < 0:
                            results[at] = {**lane.read(self.source, record), **self._bucket_fields[row.bucket]}
                        else:
                            results[at] = self._apply(number, results[at], row, lane, path)
                    except Exception as error:
                        results[at] = located(error, self.source.locate(record), name)
        return results

    def _apply(self, number: int, example: Example, row: Row, lane: Lane, path: tuple[object, ...]) -> Example:
        step, kind = self._steps[number]
        if step.until_step is not None and self.plan.shuffle and row.step >= step.until_step and not row.probe:
            return example
        if kind is None:
            return step.map(example)
        labels = (self.plan.seed, row.step * self.plan.batch_size + row.row, *path, step.name)
        apply, more = step.combine if kind is Combine else step.random_map, []
        if kind is Combine:
            more.append(functools.partial(self._extra, row, lane, number, (*path, step.name)))
        if row.probe and not path and is_users(step):
            check_repeatable(step.name, lambda trial: apply(example, seeds.generator(*labels, trial), *more))
        return apply(example, seeds.generator(*labels), *more)

    def _extra(self, row: Row, lane: Lane, stop: int, path: tuple[object, ...], number: int) -> Example:
        record = self.plan.other(row.step, row.row, *path, number, row.attempt)
        own, stage = lane.record, lane.stage
        try:
            return self.run(record, row, lane, stop, (*path, number))
        finally:
            lane.enter(stage)
            lane.take(own)


def located(error: Exception, where: str, stage: str) -> Exception:
    """The error, naming the record. Only a `DataError` can be skipped, so a fault in code keeps its type."""
    if isinstance(error, DataError):
        return error.at(where)
    if isinstance(error, StopIteration):  # It would end the stream silently.
        cause, error = error, RuntimeError("A step raised StopIteration.")
        error.__cause__ = cause
    if not isinstance(error, StorageError) and not any("jaxinput stage" in n for n in getattr(error, "__notes__", ())):
        error.add_note(f"Raised in jaxinput stage {stage!r}, on {where}.")
    return error


def _kind(step: Transform) -> type | None:
    return Combine if isinstance(step, Combine) else RandomMap if isinstance(step, RandomMap) else None
