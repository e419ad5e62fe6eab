"""Writes rows into a batch's buffers, with a substitute or padding for each record that is skipped."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.loading import seeds
from jaxinput.loading.pipeline import Pipeline, Row, Shared, run_stage
from jaxinput.loading.plan import PADDING, Plan
from jaxinput.loading.schema import Schema, ShapeError
from jaxinput.loading.thread_state import WRITE, ThreadState
from jaxinput.transforms.fused_crops import FusedCrops

MAX_ATTEMPTS = 32
# After these, a substitute may come from any bucket, since a small one can be bad throughout.
_OWN_BUCKET_ATTEMPTS = 4
# Rows go through the stages together for about this much CPU time, which bounds the memory that their pixels take.
_TOGETHER_SECONDS, _MOST_TOGETHER, _MOST_FUSED = 0.04, 16, 64
# Earlier rows' time says nothing of a sudden large photograph, so this many encoded bytes end such a run too. They
# take a dozen times as much once decoded, which should stay in the processor's last cache.
_TOGETHER_BYTES = 1_200_000
_FUSED_BYTES = 4 << 20  # Most of these are decoded one by one.
Job = tuple[int, Row]
_Read = tuple[Job, int, Any]  # With its place in the buffers, and its record or error.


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
        fields = self.schema.fields
        if fused and (fields.keys() != fused.fields | {"valid", "index"} or fields["labels"].shape):
            fused = None
        while jobs:
            count, start = max(int(_TOGETHER_SECONDS / thread.seconds_per_row), 1), time.thread_time()
            count = min(count, _MOST_FUSED if fused else _MOST_TOGETHER)
            some, jobs, ats, places = jobs[:count], jobs[count:], places[:count], places[count:]
            if shared:
                self._fill_rows(some, ats, pipeline.run_all(some, thread, shared), skipped)
                shared.trim()
            else:
                self._fill_alone(fused, list(zip(some, ats, pipeline.read_all(some, thread), strict=True)), skipped)
            thread.seconds_per_row = max((time.thread_time() - start) / len(some), _TOGETHER_SECONDS / _MOST_FUSED)

    def write(self, example: Example, record: int, at: int) -> None:
        (error,) = self._write_all([example], [record], [at])
        if error is not None:
            raise error

    def _write_all(self, results: list[Any], records: list[int], places: list[int]) -> list[Exception | None]:
        """Writes the `results` that are no errors, a field at a time, and gives each one's error.

        They are let go field by field, so that a row's pixels take the memory of the last, which is in the cache.
        """
        thread, schema, source = self.thread, self.schema, self.pipeline.source
        thread.enter(WRITE)
        run_stage(
            lambda each, record: schema.values(self.completed(each, record)), results, records, thread, source, records
        )
        for name in schema.fields:
            run_stage(
                functools.partial(schema.move_field, name, self.out[name]), results, records, thread, source, places
            )
        return [result if isinstance(result, Exception) else None for result in results]

    def _fill_alone(self, fused: FusedCrops | None, read: list[_Read], skipped: list[str]) -> None:
        """For rows that share no record."""
        if fused:
            read = [left for run in _runs(read, _MOST_FUSED, _FUSED_BYTES) for left in self._fused(fused, run)]
        for run in _runs(read, _MOST_TOGETHER, _TOGETHER_BYTES):
            jobs, places, examples = map(list, zip(*run, strict=True))
            self._fill_rows(jobs, places, self.pipeline.transformed(examples, jobs, self.thread), skipped)

    def _fill_rows(self, jobs: list[Job], places: list[int], results: list[Any], skipped: list[str]) -> None:
        errors = self._write_all(results, [record for record, _ in jobs], places)
        for (record, row), error, at in zip(jobs, errors, places, strict=True):
            if error is not None:
                self._replace_row(record, row, error, at, skipped)

    def _fused(self, fused: FusedCrops, read: list[_Read]) -> list[_Read]:
        """Writes the rows that `fused` takes, and gives the others."""
        thread, out, plan, taken = self.thread, self.out, self.pipeline.plan, []
        thread.enter(fused.decode.name)
        for (record, row), at, example in read:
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

            def reading(at: int, read: Callable[[], Any]) -> Any:
                thread.enter(fused.decode.name)
                thread.take(records[ats.index(at)])
                picture = read()
                thread.enter(WRITE)
                return picture

            written = set(fused.write(pictures, labels, uniform, out, ats, reading))
            out["valid"][ats], out["index"][ats] = True, records
        return [each for each in read if each[1] not in written]

    def _replace_row(self, record: int, row: Row, error: Exception | None, at: int, skipped: list[str]) -> None:
        """Writes what takes the place of a bad record, or raises its error."""
        pipeline, failed = self.pipeline, set()
        while error is not None:
            if not pipeline.skipping or not isinstance(error, DataError) or isinstance(error, ShapeError):
                raise error
            if row.attempt == MAX_ATTEMPTS:
                advice = f"The {row.attempt} records tried before it failed too. Run `jaxinput check`."
                raise DataError(f"{error.cause} {advice}", error.where) from None
            if record not in failed:
                failed.add(record)
                skipped.append(str(error))
            # Its frames hold the neighbours' pixels, and itself.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            if not pipeline.plan.training:
                return self.schema.write_padding(self.out, at)
            row = row._replace(attempt=row.attempt + 1)
            record = _substitute(pipeline.plan, row)
            (error,) = self._write_all(pipeline.run_all([(record, row)], self.thread), [record], [at])


def attempts_with(pipeline: Pipeline, record: int, row: Row) -> Iterator[Row]:
    """The attempts at which `row` would take `record`."""
    plan = pipeline.plan
    if plan.training and pipeline.skipping:
        if plan.records(row.step, np.array([row.row]))[0] == record:
            yield row
        attempts = (row._replace(attempt=attempt) for attempt in range(1, MAX_ATTEMPTS + 1))
        yield from (attempt for attempt in attempts if _substitute(plan, attempt) == record)


def _runs(read: list[_Read], most: int, most_bytes: int) -> Iterator[list[_Read]]:
    """The rows in runs that may be decoded together."""
    start = size = 0
    for stop, (_, _, example) in enumerate(read, 1):
        image = example.get("image") if type(example) is dict else None
        size += len(image) if type(image) is bytes else 0
        if size >= most_bytes or stop in (start + most, len(read)):
            yield read[start:stop]
            start, size = stop, 0


def _substitute(plan: Plan, row: Row) -> int:
    return plan.other(row.step, row.row, "substitute", row.attempt, any_bucket=row.attempt > _OWN_BUCKET_ATTEMPTS)
