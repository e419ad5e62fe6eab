"""Takes records through a recipe as a loader would, but in source order and without any device."""

from typing import Any

import numpy as np

from jaxinput import counters
from jaxinput.example import Example
from jaxinput.loading.lane import Lane
from jaxinput.loading.lists import make_lists
from jaxinput.loading.pipeline import Pipeline, Row
from jaxinput.loading.plan import Plan
from jaxinput.loading.schema import Schema
from jaxinput.recipes.base import Mode, Recipe
from jaxinput.source import Source
from jaxinput.transforms.instances import DropCrowds


class Trial:
    """Each record gets one of the random draws that it could get in training."""

    def __init__(self, source: Source, recipe: Recipe, mode: Mode) -> None:
        self._transforms, self._outputs = recipe._prepared(source, mode)
        buckets, train = recipe._buckets(source, mode), mode == "train"
        self._buckets = np.asarray(buckets.assignment) if buckets else np.zeros(len(source), np.int8)
        lists = make_lists(source, buckets and buckets.assignment, weighted=train, repeat_factor_threshold=None)
        self._plan = Plan(lists, batch_size=len(source), shuffle=train, seed=0)
        self._pipeline = Pipeline(source, self._plan, self._transforms, buckets.fields if buckets else [{}])
        self._kept = recipe._kept()
        self._schemas: dict[int, Schema] = {}

    def first_records(self) -> list[int]:
        """A few records of each bucket. Run them first and in order: they set the batch's shapes."""
        return [record for bucket in self._plan.buckets for record in self._plan.members(bucket, 8)]

    def uses(self, index: int) -> bool:
        return self._buckets[index] >= 0

    def run(self, index: int, example: Example) -> None:
        """Raises what a loader would raise for this record, and counts what the recipe drops."""
        crowds = np.count_nonzero(example.get("is_crowd", ()))
        if crowds and any(isinstance(step, DropCrowds) for step in self._transforms):
            counters.count("crowds_dropped", "Crowd regions are left out of training.", int(crowds))
        bucket = int(self._buckets[index])
        example = self._pipeline.run(index, Row(0, index, bucket), _Holding(index, example))
        example |= {"valid": np.True_, "index": np.int32(index), "source_ids": np.int32(index)}
        if bucket not in self._schemas:
            self._schemas[bucket] = Schema(example, self._outputs, self._kept, self._transforms, None)
        schema = self._schemas[bucket]
        schema.write(example, schema.views(np.empty(schema.nbytes(1), np.uint8), 1), 0)


class _Holding(Lane):
    """Has one record at hand, so that storage is not asked for it again."""

    def __init__(self, index: int, example: Example) -> None:
        super().__init__()
        self._index, self._example = index, example

    def read(self, source: Any, record: int) -> Example:
        return self._example if record == self._index else super().read(source, record)
