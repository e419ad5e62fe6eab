"""The front door: a source and a recipe in, sharded global batches out."""

import dataclasses
import functools
import itertools
import operator
import threading
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
from jax.sharding import NamedSharding

from jaxinput import machine
from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.loading import state
from jaxinput.loading.agreement import check_agreement, host_name
from jaxinput.loading.batcher import Batcher, Outcome
from jaxinput.loading.buffers import aligned_bytes
from jaxinput.loading.cache import Cache
from jaxinput.loading.finishing import Finisher, Spec
from jaxinput.loading.iterator import LoaderIterator
from jaxinput.loading.lane import Lane
from jaxinput.loading.ledger import Ledger
from jaxinput.loading.lists import make_lists
from jaxinput.loading.options import LoaderOptions
from jaxinput.loading.pipeline import Pipeline
from jaxinput.loading.placement import Placement
from jaxinput.loading.plan import Plan
from jaxinput.loading.schema import Schema
from jaxinput.loading.sizing import Sizing
from jaxinput.loading.stream import Stream
from jaxinput.recipes.base import Buckets, Mode, Recipe, as_recipe
from jaxinput.transforms.base import Batch, BatchStep
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.user import Apply
from jaxinput.transforms.values import matching
from jaxinput.user_source import as_source

_ENDLESS = 2**40
_LEAST_CAPACITY = 127  # The most boxes whose numbers fit one byte: room for steps that add some, at no cost.


class Loader:
    """Global batches as sharded `jax.Array`s. Each depends on the data, the settings, the seed and its step alone.

    Every host makes the same loader and builds only the rows that its devices hold.

    Args:
        source: From `open_source`, or any object with `__len__` and `__getitem__` that gives examples.
        recipe: From `jaxinput.recipes`, or a list of transforms and functions.
        global_batch_size: Rows per step over all hosts.
        mode: "train" shuffles and repeats. "eval" and "predict" give each record once, and pad the last step.
        seed: Decides the order and every random draw.
        sharding: Of NHWC images; the other fields take its batch axis. A dict gives one per field. By default
            the batch is split over all devices.
        on_error: With "skip", training takes a substitute for an unreadable record, and evaluation marks its
            row not valid.
        num_epochs: End training after this many passes. The last step is padded.
        max_examples: End training after this many examples; in the other modes, use only the first records.
        max_steps: End after this many steps.
        locality: Split the data into this many parts, each feeding its own rows in training, so that a host
            keeps reading the same files. It must divide the batch size.
        repeat_factor_threshold: In training, draw images more often whose classes are in a smaller share of the
            images than this. LVIS uses 0.001.
        compact: Yield small batches, which `finish` expands on the devices.
        cache: Keep examples in this host's shared memory, "decoded" or "encoded".
        cache_bytes: Its size. By default, half of the available memory.
        num_workers: Worker processes. 0 means threads only. None means one per core, which take over from
            threads once a stream has run for a second.
        num_threads: Computing threads per process. By default the cores are shared out.
        reads_in_flight: Reads per host that wait for storage at once. By default 128 or more for remote
            data, and otherwise 0.
        prefetch_bytes: The most that this host builds ahead, though never under three batches.
        stall_seconds: Log where the input is held up when a batch has been awaited this long.

    Attributes:
        num_steps: How many batches there are, or None for an endless stream.
    """

    def __init__(
        self,
        source: Any,
        recipe: Recipe | Sequence[Any],
        *,
        global_batch_size: int,
        mode: Mode = "train",
        seed: int = 0,
        sharding: NamedSharding | Mapping[str, NamedSharding] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        num_epochs: int | None = None,
        max_examples: int | None = None,
        max_steps: int | None = None,
        locality: int | None = None,
        repeat_factor_threshold: float | None = None,
        compact: bool = False,
        cache: Literal["decoded", "encoded"] | None = None,
        cache_bytes: int | None = None,
        num_workers: int | None = None,
        num_threads: int | None = None,
        reads_in_flight: int | None = None,
        prefetch_bytes: int | None = None,
        stall_seconds: float = 30.0,
    ) -> None:
        given = locals()
        self._options = options = LoaderOptions(
            **{field.name: given[field.name] for field in dataclasses.fields(LoaderOptions)}
        )
        self.source, self.recipe = as_source(source), as_recipe(recipe)
        self.mode, self.global_batch_size = options.mode, options.global_batch_size
        if not 0 < len(self.source) < 2**31:
            raise DataError(f"The source has {len(self.source):,} records. It needs at least one, and under 2**31.")
        self._placement = Placement(sharding, self.global_batch_size)
        self._transforms, self._outputs = self.recipe._prepared(self.source, self.mode)
        buckets = self.recipe._buckets(self.source, self.mode)
        self._plan = _make_plan(self.source, buckets, options)
        planned = None if self.recipe.use_fake_data else self._plan.num_steps
        self.num_steps = min((count for count in (planned, options.max_steps) if count is not None), default=None)

        self._cache = self._make_cache()
        pipeline = Pipeline(
            self._cache or self.source, self._plan, self._transforms, buckets.fields if buckets else [{}]
        )
        with_ids = "source_ids" in self._outputs + self.recipe._kept()
        ids = self._source_ids() if with_ids else None
        self._batcher = Batcher(pipeline, ids, with_ids=with_ids, skip=options.on_error == "skip")
        self._finishers: dict[int, Finisher] = {}
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self)

    @property
    def element_specs(self) -> list[Spec]:
        """Every form that a batch can have, as `jax.ShapeDtypeStruct`s with shardings."""
        self._learn(0)
        specs = [each.placed_spec if self._options.compact else each.finished_spec for each in self._finishers.values()]
        return [dict(spec) for number, spec in enumerate(specs) if spec not in specs[:number]]

    @property
    def element_spec(self) -> Spec:
        """The batch as `jax.ShapeDtypeStruct`s with shardings, after all transforms."""
        spec, *others = self.element_specs
        if others:
            raise ConfigError(
                f"With these size buckets a batch has one of {len(others) + 1} shapes. Use element_specs."
            )
        return spec

    def batch_at(self, step: int, *, local: bool = False) -> Batch:
        """That step's batch, without the ones before it. Every host must call it, as with `next`.

        With `local`, this host alone builds the whole batch, as NumPy arrays.
        """
        step = operator.index(step)
        if not 0 <= step < (_ENDLESS if self.num_steps is None else self.num_steps):
            raise IndexError(f"There is no step {step}: steps count from 0, and num_steps is {self.num_steps}.")
        step = 0 if self.recipe.use_fake_data else step
        self._learn(step)
        if not local:
            self._check_agreement(step)
        rows = np.arange(self.global_batch_size) if local else self._placement.rows
        schema = self._batcher.schemas[self._plan.bucket(step)]
        arrays, outcome = schema.views(aligned_bytes(schema.nbytes(len(rows))), len(rows)), Outcome()
        with ThreadPoolExecutor(32 if self.source.remote else min(machine.usable_cores(), 8)) as pool:
            for part in pool.map(
                lambda at: self._batcher.fill(step, rows[at : at + 1], arrays, at, Lane()), range(len(rows))
            ):
                outcome.merge(part)
        Ledger(self._warned).enter(outcome, len(rows))
        return self._delivered(step, arrays if local else self._placement.place(arrays))

    def finish(self, batch: Batch) -> Batch:
        """Expands a compact batch into the usual one. It is pure: call it inside the jitted training step.

        Without `compact=True`, batches are finished already, and are returned as they are.
        """
        if not self._options.compact:
            return batch
        self._learn(0)
        for finisher in self._finishers.values():
            if finisher.takes(batch):
                return finisher(batch)
        raise ConfigError(
            "This is not a compact batch of this loader. Call finish once, on the whole batch as it came."
        )

    def _delivered(self, step: int, batch: Batch) -> Batch:
        return batch if self._options.compact else self._finishers[self._plan.bucket(step)](batch)

    def _learn(self, step: int) -> None:
        """Finds the batch's fields on first need, from examples of `step` if it can."""
        with self._lock:
            if not self._finishers:
                self._batcher.learn(step, self._placement.rows, self._describe)
                steps = [each for each in self._transforms if isinstance(each, BatchStep)]
                schemas = self._batcher.schemas.items()
                self._finishers = {bucket: Finisher(schema, steps, self._placement) for bucket, schema in schemas}

    def _describe(self, example: Example, overwritten: Set[str]) -> Schema:
        for key in matching(self._outputs + self.recipe._kept(), tuple(overwritten)):
            raise ConfigError(f"The examples have a field {key!r}, which is the loader's own in a batch. Rename it.")
        capacity = (lambda: self._capacity) if self._options.compact else None
        return Schema(example, self._outputs, self.recipe._kept(), self._transforms, capacity)

    @functools.cached_property
    def _capacity(self) -> int:
        most = int(self.source.instance_counts().max()) * self._batcher.pipeline.records_per_example
        return max(most, _LEAST_CAPACITY)

    def _open_stream(self, step: int) -> Stream:
        self._learn(step)
        self._check_agreement(step)
        start = functools.partial(
            Stream,
            self._batcher,
            self._placement.rows,
            self._placement.place,
            range(step, _ENDLESS if self.num_steps is None else self.num_steps),
            eager=self._options.num_workers is not None,
            inherited=[self._cache.file.descriptor] if self._cache else [],
            host=host_name(),
            stall_seconds=self._options.stall_seconds,
        )
        try:
            return start(self._sizing(self._options.num_workers))
        except ConfigError as error:  # Too little shared memory, unless workers were asked for.
            if self._options.num_workers is not None:
                raise
            logger.warning("Using threads only, which is slower. %s", error)
            return start(self._sizing(0))

    def _sizing(self, num_workers: int | None) -> Sizing:
        options, rows = self._options, len(self._placement.rows)
        return Sizing.choose(
            rows=rows,
            batch_bytes=max(schema.nbytes(max(rows, 1)) for schema in self._batcher.schemas.values()),
            remote=self.source.remote,
            combining=self._batcher.pipeline.records_per_example > 1,
            num_workers=num_workers,
            num_threads=options.num_threads,
            reads_in_flight=options.reads_in_flight,
            prefetch_bytes=options.prefetch_bytes,
        )

    @functools.cached_property
    def _fingerprint(self) -> dict[str, Any]:
        options, train = self._options, self.mode == "train"
        settings = {
            "global_batch_size": self.global_batch_size,
            "seed": options.seed,
            "locality": options.locality if train and options.locality != 1 else None,
            "repeat_factor_threshold": options.repeat_factor_threshold if train else None,
            # Fewer records move the steps of every bucket but the first.
            "max_examples": options.max_examples if not train and len(self._plan.buckets) > 1 else None,
        }
        return state.describe(self.source, self.recipe, self.mode, settings)

    def _check_agreement(self, step: int) -> None:
        settings = dict(self._fingerprint)
        facts = {name: settings.pop(name) for name in ("data", "records", "mode", "global_batch_size", "seed")}
        shapes = [{key: (*each.shape, each.dtype.name) for key, each in spec.items()} for spec in self.element_specs]
        facts |= {
            "settings": settings,
            "on_error": self._options.on_error,
            "step": step,
            "num_steps": self.num_steps,
        }
        check_agreement(self._placement.mesh, {**facts, "fields": shapes})

    def _source_ids(self) -> np.ndarray | None:
        if not self.source.has_ids:
            return None
        ids = self.source.numeric_ids()
        if ids is None:
            logger.warning(
                "The dataset's ids are not all distinct 32-bit integers, so `source_ids` holds each record's index. "
                "source.id_at(index) gives the exact id."
            )
        return ids

    def _make_cache(self) -> Cache | None:
        options = self._options
        if options.cache is None:
            return None
        decoders = [step for step in self._transforms if isinstance(step, Decode)]
        early = itertools.takewhile(lambda step: not isinstance(step, Decode), self._transforms)
        decoded = options.cache == "decoded" and bool(decoders)
        if decoded and (decoders[0].scaled or any(isinstance(step, Apply) for step in early)):
            raise ConfigError(
                'cache="decoded" holds full-size pixels, and would change the batches of a recipe with scaled '
                'decoding or with a step before Decode. Use cache="encoded".'
            )
        return Cache(self.source, decoded=decoded, size=options.cache_bytes)


def _make_plan(source: Any, buckets: Buckets | None, options: LoaderOptions) -> Plan:
    train = options.mode == "train"
    assignment = buckets.assignment if buckets else None
    if not train and options.max_examples and options.max_examples < len(source):
        assignment = np.zeros(len(source), np.int8) if assignment is None else np.array(assignment, np.int64)
        assignment[options.max_examples :] = -1
    lists = make_lists(source, assignment, weighted=train, repeat_factor_threshold=options.repeat_factor_threshold)
    limits = [options.max_examples, options.num_epochs and options.num_epochs * int(lists.starts[-1])]
    return Plan(
        lists,
        batch_size=options.global_batch_size,
        shuffle=train,
        seed=options.seed,
        parts=(options.locality or 1) if train else 1,
        limit=min(filter(None, limits), default=None),
    )
