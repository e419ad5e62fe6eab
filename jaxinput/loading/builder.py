"""Builds rows in NumPy from a source, a recipe and a plan. It knows no devices.

It runs in any thread of any process, and gives the same bytes in each.
"""

import bisect
import contextlib
import copy
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.loading import seeds
from jaxinput.loading.cache import make_cache
from jaxinput.loading.filling import MAX_ATTEMPTS, Filling, attempts_with
from jaxinput.loading.options import BuilderOptions, Canvas
from jaxinput.loading.outcomes import Outcome
from jaxinput.loading.pipeline import Pipeline, Row, locate
from jaxinput.loading.plan import MAX_STEPS, PADDING, Plan, make_plan
from jaxinput.loading.schema import NotKept, Schema, ShapeError, aligned_bytes
from jaxinput.loading.thread_state import ThreadState
from jaxinput.loading.variants import SMALLER, Variant, check_memory, image_bytes, prepare, warn_of_missing_outputs
from jaxinput.parallel import parallel_map
from jaxinput.recipes.base import PlainList, Recipe, as_recipe
from jaxinput.transforms.access import matching
from jaxinput.transforms.base import Transform
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.user import is_users
from jaxinput.user_source import as_source

_SAMPLED_ROWS = 4
_MIN_CAPACITY = 127  # The most boxes whose numbers fit one byte: room for transforms that add some, at no cost.


@contextlib.contextmanager
def _jax_on_cpu() -> Iterator[None]:
    """A transform that uses JAX must round as it does in a worker, which has no accelerator."""
    platforms = getattr(jax.config, "jax_platforms", None) or "cpu"
    with jax.default_device("cpu") if "cpu" in platforms.split(",") else contextlib.nullcontext():
        yield


class Builder:
    """
    Attributes:
        transforms: The recipe's list for this mode.
        schemas: The fields of each variant, once `learn` has found them.
        warned: The kinds of repair that have been logged.
    """

    def __init__(self, source: Any, recipe: Recipe | Sequence[Any], options: BuilderOptions) -> None:
        self.recipe, self.options = as_recipe(recipe), options
        early = itertools.takewhile(lambda each: not isinstance(each, Decode), self.recipe.transforms(options.mode))
        self.source = as_source(source, as_given=isinstance(self.recipe, PlainList) or any(map(is_users, early)))
        if not 0 < len(self.source) < 2**31:
            raise DataError(f"The source has {len(self.source):,} records. It needs at least one, and under 2**31.")
        self._schedule, self._kept = options.canvas_schedule, self.recipe._kept(options.mode)
        canvases = dict.fromkeys(canvas for _, sizes in self._schedule for canvas in sizes) or [None]
        prepared = {canvas: prepare(self.source, self.recipe, options, canvas) for canvas in canvases}
        self.transforms, self._outputs, assignment, _ = next(iter(prepared.values()))
        if not all(np.array_equal(each.assignment, assignment) for each in prepared.values()):  # type: ignore[arg-type]
            raise ConfigError("This recipe's size buckets depend on its image size, so it cannot take canvas_sizes.")
        self._prepared = {canvas: each._replace(assignment=None) for canvas, each in prepared.items()}
        self._image_bytes = max(image_bytes(self.recipe, canvas, options.compact) for canvas in canvases)
        self._side_by_side = {each.name: False for each in self.transforms if is_users(each)}
        self.cache = make_cache(self.source, self.transforms, options)
        self.schemas: dict[Variant, Schema] = {}
        self.warned: set[str] = set()
        self._lock = threading.Lock()
        self._use(make_plan(self.source, assignment, options))

    def __getstate__(self) -> dict[str, Any]:
        """What a worker needs for `fill`."""
        return {name: value for name, value in self.__dict__.items() if name not in ("recipe", "_lock")}

    def with_plan(self, plan: Plan) -> Self:
        """The same builder on a plan that has the same buckets. The two share their schemas."""
        builder = copy.copy(self)
        builder.__dict__.update(self.__dict__)
        builder._use(plan)
        return builder

    @property
    def num_steps(self) -> int | None:
        planned = None if self.recipe.use_fake_data else self.plan.num_steps
        return min((count for count in (planned, self.options.max_steps) if count is not None), default=None)

    @property
    def end(self) -> int:
        """The first step that does not exist."""
        return MAX_STEPS if self.num_steps is None else min(self.num_steps, MAX_STEPS)

    @property
    def records_per_example(self) -> int:
        return max(pipeline.records_per_example for pipeline in self._pipelines.values())

    @property
    def group_rows(self) -> int:
        """How many neighbouring rows share their records, and so are cheapest in one call of `fill`."""
        return max(pipeline.group_rows for pipeline in self._pipelines.values())

    @functools.cached_property
    def source_ids(self) -> np.ndarray | None:
        """What the field `source_ids` holds for each record. None stands for the index, or for no such field."""
        if not (self._with_ids and self.source.has_ids):
            return None
        ids = self.source.numeric_ids()
        if ids is None:
            counters.logger.warning(
                "The dataset's ids are not all distinct 32-bit integers, so `source_ids` holds each record's index. "
                "source.id_at(index) gives the exact id."
            )
        return ids

    def canvas(self, step: int) -> Canvas | None:
        """The size that `canvas_sizes` gives to `step`."""
        if not self._schedule:
            return None
        _, sizes = self._schedule[bisect.bisect_right(self._schedule, step, key=lambda phase: phase[0]) - 1]
        return sizes[seeds.key(self.plan.seed, "canvas", step) % len(sizes)]

    def variant(self, step: int) -> Variant:
        return Variant(self.plan.bucket(step), self.canvas(step))

    def transforms_of(self, variant: Variant) -> list[Transform]:
        return self._prepared[variant.canvas].transforms

    def batch_bytes(self, rows: int) -> int:
        """The size of that many rows of the largest variant. Before `learn`, of its images alone."""
        if self.schemas:
            return max(schema.nbytes(max(rows, 1)) for schema in self.schemas.values())
        return max(rows, 1) * self._image_bytes

    def check_memory(self, rows: int, batches: int) -> None:
        check_memory(self.batch_bytes(rows) * batches, f"{batches} x {rows:,} rows")

    @_jax_on_cpu()
    def run(
        self,
        record: int,
        step: int,
        row: int,
        transforms: Sequence[Transform] | None = None,
        *,
        example: Example | None = None,
        bucket: int | None = None,
    ) -> Example:
        """`record` after `transforms`, with the draws and the further records that it gets at this step and row.

        Args:
            transforms: By default, the step's own.
            example: The record, if it has been read already.
            bucket: Take this bucket's fields in place of the step's. The record then counts as no substitute.
        """
        canvas = self.canvas(step)
        pipeline = self._pipelines[canvas] if transforms is None else self._pipeline(canvas, transforms)
        place = Row(step, row, self.plan.bucket(step) if bucket is None else bucket)
        *earlier, last = [place] if bucket is not None else list(attempts_with(pipeline, record, place)) or [place]
        for attempt in earlier:
            try:
                return pipeline.run(record, attempt, ThreadState().holding(record, example))
            except DataError:  # A record that goes with it was bad, and the same record was drawn again.
                continue
        return pipeline.run(record, last, ThreadState().holding(record, example))

    def learn(self, step: int, rows: np.ndarray, thread: ThreadState | None = None) -> None:
        """Fills `schemas` on first need, from one example of each variant.

        Where it can, it takes one that this host needs for `step` anyway.
        """
        with self._lock:
            if not self.schemas:
                thread, step = thread or ThreadState(), step if step < self.end else 0
                variants = itertools.starmap(Variant, itertools.product(self.plan.buckets, self._prepared))
                try:
                    schemas = {variant: self._learn(variant, step, rows, thread) for variant in variants}
                finally:
                    thread.record = None
                if len(self._prepared) > 1 and len({str(each.shapes) for each in schemas.values()}) == 1:
                    raise ConfigError(
                        "All of canvas_sizes give the same shapes, since a transform has a size of its own. Leave its "
                        "image_size out."
                    )
                self.schemas |= schemas
                prepared = next(iter(self._prepared.values()))
                warn_of_missing_outputs(self.recipe, self.options.mode, prepared, schemas.values())

    def describe(self, example: Example, canvas: Canvas | None = None) -> Schema:
        """The fields of a batch of examples like this one, which has passed the transforms."""
        for key in matching(self._outputs + self._kept, tuple(example.keys() & {"valid", "index"})):
            raise ConfigError(f"The examples have a field {key!r}, which is the loader's own in a batch. Rename it.")
        transforms, outputs, _, _ = self._prepared[canvas]
        capacity = (lambda: self._capacity) if self.options.compact else None
        return Schema(self.with_own_fields(example, 0, None), outputs, self._kept, transforms, capacity)

    def with_own_fields(self, example: Example, record: int, ids: np.ndarray | None) -> Example:
        """The example with `valid`, `index` and, if the batch has it, `source_ids`."""
        example = {**example, "valid": np.True_, "index": np.int32(record)}
        if self._with_ids:
            example["source_ids"] = example["index"] if ids is None else ids[record]
        return example

    def build(self, step: int, rows: np.ndarray) -> tuple[dict[str, np.ndarray], Outcome]:
        """The global `rows` of `step` in new arrays, built by several threads. Call `learn` first."""
        schema, outcome = self.schemas[self.variant(step)], Outcome()
        arrays = schema.views(aligned_bytes(schema.nbytes(len(rows))), len(rows))

        def fill(at: int) -> Outcome:
            return self.fill(step, rows[at : at + self.group_rows], arrays, at, ThreadState())

        for part in parallel_map(fill, range(0, len(rows), self.group_rows), remote=self.source.remote):
            outcome.merge(part)
        return arrays, outcome

    @_jax_on_cpu()
    def fill(
        self, step: int, rows: np.ndarray, out: Mapping[str, np.ndarray], first: int, thread: ThreadState
    ) -> Outcome:
        """Writes the global `rows` of `step` into `out`, from its row `first` on. An error is returned, not raised."""
        outcome = Outcome()
        try:
            variant, records = self.variant(step), self.plan.records(step, rows).tolist()
            filling = self._filling(variant, self.schemas[variant], out, thread)
            with counters.collecting(lambda: locate(self.source, thread.record)) as outcome.repairs:
                filling.fill(records, [Row(step, row, variant.bucket) for row in rows.tolist()], first, outcome.skipped)
        except Exception as error:
            outcome.error = error
        thread.record = None
        return outcome

    def sample(self, step: int, rows: np.ndarray, thread: ThreadState) -> str:
        """A digest of the first few `rows`, by which two processes can tell that they build the same.

        It is empty after an error, which tells nothing, and is reported at its own step.
        """
        rows, schema = rows[:_SAMPLED_ROWS], self.schemas[self.variant(step)]
        memory = np.zeros(schema.nbytes(len(rows)), np.uint8)
        error = self.fill(step, rows, schema.views(memory, len(rows)), 0, thread).error
        return "" if error else hashlib.sha256(memory.data).hexdigest()

    @functools.cached_property
    def _with_ids(self) -> bool:
        return "source_ids" in self._outputs + self._kept

    @functools.cached_property
    def _capacity(self) -> int:
        return max(int(self.source.instance_counts().max()) * self.records_per_example, _MIN_CAPACITY)

    def _use(self, plan: Plan) -> None:
        self.plan = plan
        self._pipelines = {canvas: self._pipeline(canvas, each.transforms) for canvas, each in self._prepared.items()}

    def _pipeline(self, canvas: Canvas | None, transforms: Sequence[Transform]) -> Pipeline:
        fields, skipping = self._prepared[canvas].bucket_fields, self.options.on_error == "skip"
        return Pipeline(self.cache or self.source, self.plan, transforms, fields, self._side_by_side, skipping=skipping)

    def _filling(self, variant: Variant, schema: Schema, out: Mapping[str, np.ndarray], thread: ThreadState) -> Filling:
        completed = functools.partial(self.with_own_fields, ids=self.source_ids)
        return Filling(self._pipelines[variant.canvas], schema, completed, out, thread)

    @_jax_on_cpu()
    def _learn(self, variant: Variant, step: int, rows: np.ndarray, thread: ThreadState) -> Schema:
        plan, bucket, pipeline = self.plan, variant.bucket, self._pipelines[variant.canvas]
        own = plan.records(step, rows[:MAX_ATTEMPTS]).tolist() if bucket == plan.bucket(step) else []
        records = [record for record in own if record != PADDING] + plan.members(bucket, MAX_ATTEMPTS)
        records += [record for other in plan.buckets if other != bucket for record in plan.members(other, 1)]
        failures: list[DataError] = []
        for record in records:
            try:
                with counters.collecting():
                    example = pipeline.run(record, Row(step, 0, bucket, len(failures), probe=True), thread)
                    schema = self.describe(example, variant.canvas)
                    check_memory(schema.nbytes(1), "One row")
                    # Writing compiles any kernel that is not cached yet: once here, rather than once in each worker.
                    out = schema.views(np.empty(schema.nbytes(1), np.uint8), 1)
                    self._filling(variant, schema, out, thread).write(example, record, 0)
                return schema
            except DataError as error:  # It is reported, or skipped, at its own step.
                failures.append(error.at(locate(self.source, record)))
                if isinstance(error, ShapeError):
                    raise
            except MemoryError as error:
                raise ConfigError(f"One example does not fit in memory ({error}). {SMALLER}") from error
        if all(isinstance(error, NotKept) for error in failures):
            raise ConfigError(failures[0].cause)
        raise failures[0]
