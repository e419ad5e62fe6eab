"""Builds rows of a batch in place. It runs in any thread of any process, and gives the same bytes in each."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from jaxinput import counters
from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.loading.lane import WRITE, Lane
from jaxinput.loading.pipeline import Pipeline, Row, located
from jaxinput.loading.plan import PADDING
from jaxinput.loading.schema import Schema, ShapeError

_MOST_ATTEMPTS = 32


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

    def learn(self, step: int, rows: np.ndarray, describe: Callable[[Example], Schema]) -> None:
        """Builds one example of each bucket. Where it can, it takes one that this host needs for `step` anyway."""
        schemas = {}
        for bucket in self.plan.buckets:
            own = self.plan.records(step, rows).tolist() if bucket == self.plan.bucket(step) else []
            records = [record for record in own if record != PADDING] + self.plan.members(bucket, _MOST_ATTEMPTS)
            failures = []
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
        try:
            with counters.collecting(lambda: self.pipeline.source.locate(lane.record)) as outcome.repairs:
                for at, (row, record) in enumerate(
                    zip(rows.tolist(), self.plan.records(step, rows).tolist(), strict=True)
                ):
                    if lane.stop.is_set():
                        raise InterruptedError("The iterator was closed.")
                    self._fill_row(record, Row(step, row, bucket), out, first + at, lane, outcome.skipped)
        except Exception as error:
            outcome.error = error
        lane.record = None
        return outcome

    def _fill_row(
        self, record: int, row: Row, out: Mapping[str, np.ndarray], at: int, lane: Lane, skipped: list[str]
    ) -> None:
        schema = self.schemas[row.bucket]
        while record != PADDING:
            try:
                return self._write(schema, self._example(record, row, lane), record, out, at, lane)
            except DataError as error:
                if not self._skip or isinstance(error, ShapeError):
                    raise
                if row.attempt == _MOST_ATTEMPTS:
                    advice = f"The {row.attempt} records tried before it failed too. Run `jaxinput check`."
                    raise DataError(f"{error.cause} {advice}", error.where) from None
                skipped.append(str(error))
            row = row._replace(attempt=row.attempt + 1)
            record = self.plan.other(row.step, row.row, "substitute", row.attempt) if self.plan.shuffle else PADDING
        schema.write_padding(out, at)

    def _example(self, record: int, row: Row, lane: Lane) -> Example:
        example = self.pipeline.run(record, row, lane)
        example["valid"], example["index"] = np.True_, np.int32(record)
        if self._with_ids:
            example["source_ids"] = example["index"] if self._source_ids is None else self._source_ids[record]
        return example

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
        try:
            schema.write(example, out, at)
        except Exception as error:
            raise located(error, self.pipeline.source.locate(record), WRITE) from error.__cause__

    def _probe(self, record: int, row: Row, describe: Callable[[Example], Schema]) -> Schema:
        lane = Lane()
        with counters.collecting():
            example = self._example(record, row, lane)
            try:
                schema = describe(example)
            except DataError as error:
                raise error.at(self.pipeline.source.locate(record)) from None
            # Writing compiles any kernel that is not cached yet: once here, rather than once in each worker.
            self._write(schema, example, record, schema.views(np.empty(schema.nbytes(1), np.uint8), 1), 0, lane)
        return schema
