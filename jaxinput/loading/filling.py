"""Writes rows into a batch's buffers, with a substitute or padding for each record that is skipped."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.loading import seeds
from jaxinput.loading.pipeline import Pipeline, Row, Shared, locate, located
from jaxinput.loading.plan import PADDING, Plan
from jaxinput.loading.schema import Schema, ShapeError
from jaxinput.loading.thread_state import WRITE, ThreadState
from jaxinput.transforms.fused_crops import FusedCrops

MAX_ATTEMPTS = 32
# After these, a substitute may come from any bucket, since a small one can be bad throughout.
_OWN_BUCKET_ATTEMPTS = 4
# Rows go through the stages together for about this long, which bounds the memory that their pixels take.
_TOGETHER_SECONDS, _MOST_TOGETHER = 0.04, 64
Job = tuple[int, Row]


class Filling(NamedTuple):
    """One thread's work on the buffers `out`."""

    pipeline: Pipeline
    schema: Schema
    #: Adds the loader's own fields to a record's example.
    completed: Callable[[Example, int], Example]
    out: Mapping[str, np.ndarray]
    thread: ThreadState

    def fill(self, records: Sequence[int], rows: Sequence[Row], first: int, skipped: list[str]) -> None:
        """Writes the `rows` from the buffers' row `first` on, and describes in `skipped` what it leaves out."""
        pipeline, thread, jobs, places = self.pipeline, self.thread, [], []
        for at, job in enumerate(zip(records, rows, strict=True), first):
            if job[0] == PADDING:
                self.schema.write_padding(self.out, at)
            else:
                jobs.append(job)
                places.append(at)
        thread.fetch(pipeline.source, [record for record, _ in jobs])
        shared = Shared(pipeline.group_rows) if pipeline.group_rows > 1 else None
        fused = pipeline.fused
        if fused and self.schema.fields.keys() != fused.fields | {"valid", "index"}:
            fused = None
        while jobs:
            count, start = max(int(_TOGETHER_SECONDS / thread.seconds_per_row), 1), time.perf_counter()
            some, jobs, ats, places = jobs[:count], jobs[count:], places[:count], places[count:]
            left = (
                self._fused(fused, some, ats)
                if fused
                else zip(some, ats, pipeline.run_all(some, thread, shared), strict=True)
            )
            for (record, row), at, result in left:
                self._fill_row(record, row, result, at, skipped)
            if shared:
                shared.trim()
            thread.seconds_per_row = max((time.perf_counter() - start) / len(some), _TOGETHER_SECONDS / _MOST_TOGETHER)

    def write(self, example: Example, record: int, at: int) -> None:
        self.thread.enter(WRITE)
        self.thread.take(record)
        try:
            self.schema.write(self.completed(example, record), self.out, at)
        except Exception as error:
            raise located(error, locate(self.pipeline.source, record), WRITE) from error.__cause__

    def _fused(self, fused: FusedCrops, jobs: list[Job], places: list[int]) -> list[tuple[Job, int, Any]]:
        """Writes the rows that `fused` takes. Gives the others, with their places and their results."""
        pipeline, thread, out, plan = self.pipeline, self.thread, self.out, self.pipeline.plan
        examples, taken = pipeline.read_all(jobs, thread), []
        thread.enter(fused.decode.name)
        for (record, row), at, example in zip(jobs, places, examples, strict=True):
            thread.take(record)
            try:
                if type(example) is dict and (pixels := fused.pixels(example)) is not None:
                    taken.append((pixels, example["label"], plan.position(row.step, row.row), record, at))
            except DataError:  # The transforms will say why.
                continue
        written = set()
        if taken:
            thread.enter(WRITE)
            pictures, labels, positions, records, ats = map(list, zip(*taken, strict=True))
            uniform = functools.partial(seeds.uniform, plan.seed, positions)
            written = set(fused.write(pictures, labels, uniform, out, ats))
            out["valid"][ats], out["index"][ats] = True, records
        left = [number for number, at in enumerate(places) if at not in written]
        results = pipeline.transformed([examples[n] for n in left], [jobs[n] for n in left], thread) if left else []
        return [(jobs[number], places[number], result) for number, result in zip(left, results, strict=True)]

    def _fill_row(self, record: int, row: Row, result: Example | Exception, at: int, skipped: list[str]) -> None:
        """Writes the record's `result`, or what takes its place if it is bad."""
        pipeline, failed = self.pipeline, set()
        while True:
            try:
                if isinstance(result, Exception):
                    raise result
                return self.write(result, record, at)
            except DataError as error:
                if not pipeline.skipping or isinstance(error, ShapeError):
                    raise
                if row.attempt == MAX_ATTEMPTS:
                    advice = f"The {row.attempt} records tried before it failed too. Run `jaxinput check`."
                    raise DataError(f"{error.cause} {advice}", error.where) from None
                if record not in failed:
                    failed.add(record)
                    skipped.append(str(error))
            if not pipeline.plan.training:
                return self.schema.write_padding(self.out, at)
            row = row._replace(attempt=row.attempt + 1)
            record = _substitute(pipeline.plan, row)
            (result,) = pipeline.run_all([(record, row)], self.thread)


def attempts_with(pipeline: Pipeline, record: int, row: Row) -> Iterator[Row]:
    """The attempts at which `row` would take `record`."""
    plan = pipeline.plan
    if plan.training and pipeline.skipping:
        if plan.records(row.step, np.array([row.row]))[0] == record:
            yield row
        attempts = (row._replace(attempt=attempt) for attempt in range(1, MAX_ATTEMPTS + 1))
        yield from (attempt for attempt in attempts if _substitute(plan, attempt) == record)


def _substitute(plan: Plan, row: Row) -> int:
    return plan.other(row.step, row.row, "substitute", row.attempt, any_bucket=row.attempt > _OWN_BUCKET_ATTEMPTS)
