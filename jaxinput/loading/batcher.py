"""Builds rows of a batch in place. It runs in any thread of any process, and gives the same bytes in each."""

import dataclasses
import hashlib
import time
from collections.abc import Callable, Mapping, Set

import numpy as np

from jaxinput import counters
from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.loading.lane import WRITE, Lane
from jaxinput.loading.pipeline import Pipeline, Row, located
from jaxinput.loading.plan import PADDING
from jaxinput.loading.schema import Schema, ShapeError

_MOST_ATTEMPTS = 32
_SAMPLED_ROWS = 4
# After these, a substitute may come from any bucket, since a small one can be bad throughout.
_OWN_BUCKET_ATTEMPTS = 4
# Rows go through the stages together for about this long, which bounds the memory that their pixels take.
_GROUP_SECONDS = 0.04
#: Makes the schema of an example, given the example's own fields that the batcher has overwritten.
Describer = Callable[[Example, Set[str]], Schema]


@dataclasses.dataclass
class Outcome:
    """What happened while rows were built."""

    repairs: counters.Tally = dataclasses.field(default_factory=counters.Tally)
    skipped: list[str] = dataclasses.field(default_factory=list)
    error: Exception | None = None

    def merge(self, other: "Outcome") -> None:
        self.repairs.merge(other.repairs)
        self.skipped += other.skipped
        self.error = self.error or other.error


class Batcher:
    """
    Attributes:
        schemas: Each bucket's fields, once `learn` has found them.
    """

    def __init__(self, pipeline: Pipeline, source_ids: np.ndarray | None, *, with_ids: bool, skip: bool) -> None:
        """`source_ids` is None where the index serves as the id."""
        self.pipeline, self.plan = pipeline, pipeline.plan
        self.schemas: dict[int, Schema] = {}
        self._source_ids, self._with_ids, self._skip = source_ids, with_ids, skip

    def learn(self, step: int, rows: np.ndarray, describe: Describer) -> None:
        """Builds one example of each bucket. Where it can, it takes one that this host needs for `step` anyway."""
        schemas = {}
        for bucket in self.plan.buckets:
            own = self.plan.records(step, rows).tolist() if bucket == self.plan.bucket(step) else []
            records = [record for record in own if record != PADDING] + self.plan.members(bucket, _MOST_ATTEMPTS)
            records += [
                record for other in self.plan.buckets if other != bucket for record in self.plan.members(other, 1)
            ]
            failures: list[DataError] = []
            for record in records:
                try:
                    schemas[bucket] = self._probe(record, Row(step, 0, bucket, len(failures), probe=True), describe)
                    break
                except ShapeError:
                    raise
                except DataError as error:  # It is reported, or skipped, at its own step.
                    failures.append(error)
            else:
                raise failures[0]
        self.schemas = schemas

    def fill(self, step: int, rows: np.ndarray, out: Mapping[str, np.ndarray], first: int, lane: Lane) -> Outcome:
        """Writes the global `rows` of `step` into `out`, from its row `first` on. An error is returned, not raised."""
        outcome, bucket = Outcome(), self.plan.bucket(step)
        jobs, places = [], []
        try:
            records = self.plan.records(step, rows).tolist()
            for at, (row, record) in enumerate(zip(rows.tolist(), records, strict=True), first):
                if record == PADDING:
                    self.schemas[bucket].write_padding(out, at)
                else:
                    jobs.append((record, Row(step, row, bucket)))
                    places.append(at)
            lane.fetch(self.pipeline.source, [record for record, _ in jobs])
            with counters.collecting(lambda: self.pipeline.source.locate(lane.record)) as outcome.repairs:
                while jobs:
                    count, start = max(int(_GROUP_SECONDS / lane.seconds_per_row), 1), time.perf_counter()
                    group, jobs, ats, places = jobs[:count], jobs[count:], places[:count], places[count:]
                    for (record, row), at, result in zip(group, ats, self.pipeline.run_all(group, lane), strict=True):
                        self._fill_row(record, row, result, out, at, lane, outcome.skipped)
                    lane.seconds_per_row = max((time.perf_counter() - start) / len(group), _GROUP_SECONDS / 16)
        except Exception as error:
            outcome.error = error
        lane.record = None
        return outcome

    def sample(self, step: int, rows: np.ndarray) -> str:
        """A digest of the first few `rows`, by which two processes can tell that they build the same.

        It is empty after an error, which tells nothing, and is reported at its own step.
        """
        rows, schema = rows[:_SAMPLED_ROWS], self.schemas[self.plan.bucket(step)]
        memory = np.zeros(schema.nbytes(len(rows)), np.uint8)
        error = self.fill(step, rows, schema.views(memory, len(rows)), 0, Lane()).error
        return "" if error else hashlib.sha256(memory.data).hexdigest()

    def _fill_row(
        self,
        record: int,
        row: Row,
        result: Example | Exception,
        out: Mapping[str, np.ndarray],
        at: int,
        lane: Lane,
        skipped: list[str],
    ) -> None:
        """Writes the record's `result`, or what takes its place if it is bad."""
        schema, failed = self.schemas[row.bucket], set()
        while True:
            try:
                return self._write(schema, self._example(record, result), record, out, at, lane)
            except DataError as error:
                if not self._skip or isinstance(error, ShapeError):
                    raise
                if row.attempt == _MOST_ATTEMPTS:
                    advice = f"The {row.attempt} records tried before it failed too. Run `jaxinput check`."
                    raise DataError(f"{error.cause} {advice}", error.where) from None
                if record not in failed:
                    failed.add(record)
                    skipped.append(str(error))
            if not self.plan.shuffle:
                return schema.write_padding(out, at)
            row = row._replace(attempt=row.attempt + 1)
            record = self.plan.other(
                row.step, row.row, "substitute", row.attempt, any_bucket=row.attempt > _OWN_BUCKET_ATTEMPTS
            )
            (result,) = self.pipeline.run_all([(record, row)], lane)

    def _example(self, record: int, result: Example | Exception) -> Example:
        if isinstance(result, Exception):
            raise result
        result["valid"], result["index"] = np.True_, np.int32(record)
        if self._with_ids:
            result["source_ids"] = result["index"] if self._source_ids is None else self._source_ids[record]
        return result

    def _write(
        self,
        schema: Schema,
        example: Example,
        record: int,
        out: Mapping[str, np.ndarray],
        at: int,
        lane: Lane,
    ) -> None:
        lane.enter(WRITE)
        lane.take(record)
        try:
            schema.write(example, out, at)
        except Exception as error:
            raise located(error, self.pipeline.source.locate(record), WRITE) from error.__cause__

    def _probe(self, record: int, row: Row, describe: Describer) -> Schema:
        lane = Lane()
        with counters.collecting():
            own = self.pipeline.run(record, row, lane)
            example = self._example(record, dict(own))
            try:
                schema = describe(example, own.keys() & {"valid", "index"})
            except DataError as error:
                raise error.at(self.pipeline.source.locate(record)) from None
            # Writing compiles any kernel that is not cached yet: once here, rather than once in each worker.
            self._write(schema, example, record, schema.views(np.empty(schema.nbytes(1), np.uint8), 1), 0, lane)
        return schema
