"""Takes records through a recipe as a loader would, but in source order and without any device."""

import numpy as np

from jaxinput import counters
from jaxinput.example import Example
from jaxinput.loading.builder import Builder
from jaxinput.loading.options import BuilderOptions
from jaxinput.loading.schema import Schema
from jaxinput.recipes.base import Mode, Recipe
from jaxinput.source import Source
from jaxinput.transforms.instances import DropCrowds


class Trial:
    """Each record gets one of the random draws that it could get in training."""

    def __init__(self, source: Source, recipe: Recipe, mode: Mode) -> None:
        self._builder = Builder(source, recipe, BuilderOptions(global_batch_size=len(source), mode=mode))
        self._plan = self._builder.plan
        self._buckets = np.full(len(source), -1, np.int16)
        for bucket in self._plan.buckets:
            self._buckets[self._plan.members(bucket, len(source))] = bucket
        self._schemas: dict[int, Schema] = {}

    def first_records(self) -> list[int]:
        """A few records of each bucket. Run them first and in order: they set the batch's shapes."""
        return [record for bucket in self._plan.buckets for record in self._plan.members(bucket, 8)]

    def uses(self, index: int) -> bool:
        return self._buckets[index] >= 0

    def run(self, index: int, example: Example) -> None:
        """Raises what a loader would raise for this record, and counts what the recipe drops."""
        crowds = np.count_nonzero(example.get("is_crowd", ()))
        if crowds and any(isinstance(each, DropCrowds) for each in self._builder.transforms):
            counters.count("crowds_dropped", "Crowd regions are left out of training.", int(crowds))
        bucket = int(self._buckets[index])
        example = self._builder.run(index, 0, index, example=example, bucket=bucket)
        if bucket not in self._schemas:
            self._schemas[bucket] = self._builder.describe(example)
        schema = self._schemas[bucket]
        out = schema.views(np.empty(schema.nbytes(1), np.uint8), 1)
        schema.write(self._builder.with_own_fields(example, index, None), out, 0)
