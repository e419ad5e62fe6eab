"""Takes one record through a recipe's transforms."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxinput.errors import DataError, StorageError
from jaxinput.example import Example
from jaxinput.loading import seeds
from jaxinput.loading.lane import Lane
from jaxinput.loading.plan import Plan
from jaxinput.transforms.base import BatchStep, Combine, RandomMap, Transform
from jaxinput.transforms.user import Apply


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
        self._steps = [(step, _kind(step)) for step in transforms if not isinstance(step, BatchStep)]

    @property
    def records_per_example(self) -> int:
        count = 1
        for step, _ in self._steps:
            count *= 1 + step.num_extra if isinstance(step, Combine) else 1
        return count

    def run(self, record: int, row: Row, lane: Lane, stop: int | None = None, path: tuple[object, ...] = ()) -> Example:
        """The record after the transforms before `stop`. `path` tells the draws for an extra record apart."""
        position = row.step * self.plan.batch_size + row.row
        step: Any
        try:
            example = {**lane.read(self.source, record), **self._bucket_fields[row.bucket]}
            for number, (step, kind) in enumerate(self._steps[:stop]):
                if step.until_step is not None and self.plan.shuffle and row.step >= step.until_step and not row.probe:
                    continue
                lane.enter(step.name)
                if kind is None:
                    example = step.map(example)
                    continue
                labels = (self.plan.seed, position, *path, step.name)
                if kind is Combine:
                    extra = functools.partial(self._extra, row, lane, number, (*path, step.name))
                    example = step.combine(example, seeds.generator(*labels), extra)
                    continue
                if row.probe and isinstance(step, Apply):
                    step.check_repeatable(example, functools.partial(seeds.generator, *labels))
                example = step.random_map(example, seeds.generator(*labels))
            return example
        except Exception as error:
            raise located(error, self.source.locate(record), lane.stage) from error.__cause__

    def _extra(self, row: Row, lane: Lane, stop: int, path: tuple[object, ...], number: int) -> Example:
        record = self.plan.other(row.step, row.row, *path, number, row.attempt)
        resumed = lane.record, lane.stage
        example = self.run(record, row, lane, stop, (*path, number))
        lane.record = resumed[0]
        lane.enter(resumed[1])
        return example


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
