"""Which record goes in which row of which step. Every answer has a closed form, and needs no other step."""

import itertools

import numpy as np

from jaxinput.loading import seeds
from jaxinput.loading.lists import Lists
from jaxinput.ops import shuffling

PADDING = -1


class Plan:
    """Row r of step s has the position s * batch_size + r.

    Shuffled, the buckets take steps and a bucket's lists take rows in proportion to their weights, and each list
    is permuted afresh whenever it runs out. Otherwise each bucket is given once, in order, and padded to whole
    steps.
    """

    def __init__(
        self,
        lists: Lists,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        parts: int = 1,
        limit: int | None = None,
    ) -> None:
        """`parts` is the locality setting, and `limit` the number of positions after which a shuffled plan ends."""
        self.batch_size, self.seed, self.shuffle = batch_size, seed, shuffle
        self.epoch_size = int(lists.starts[-1])
        self._records, self._parts, self._limit = lists.records, parts, limit
        buckets, firsts = np.unique(lists.buckets, return_index=True)
        edges = [*firsts.tolist(), len(lists.buckets)]
        self.buckets: list[int] = buckets.tolist()
        spans = list(itertools.pairwise(edges))
        self._starts = [lists.starts[a : b + 1].copy() for a, b in spans]
        self._bounds = [np.cumsum([0, *lists.weights[a:b]]) for a, b in spans]
        self._keys = [np.uint64(seeds.key(seed, "order", bucket)) for bucket in self.buckets]
        self._bucket_bounds = np.cumsum([0, *(bounds[-1] for bounds in self._bounds)])
        self._first_steps = np.cumsum([0, *(-((starts[0] - starts[-1]) // batch_size) for starts in self._starts)])

    @property
    def num_steps(self) -> int | None:
        if not self.shuffle:
            return int(self._first_steps[-1])
        return None if self._limit is None else -(-self._limit // self.batch_size)

    def bucket(self, step: int) -> int:
        return self.buckets[self._turn(step)[0]]

    def records(self, step: int, rows: np.ndarray) -> np.ndarray:
        """The record of each of the int64 `rows`, or PADDING."""
        group, turn = self._turn(step)
        if self.shuffle:
            height = self.batch_size // self._parts
            parts, within = np.divmod(rows, height)
            records = self._draw(group, turn * height + within, parts)
            if self._limit is not None:
                records[step * self.batch_size + within * self._parts + parts >= self._limit] = PADDING
            return records
        places = self._starts[group][0] + turn * self.batch_size + rows
        end = self._starts[group][-1]
        return np.where(places < end, self._lookup(places.clip(max=end - 1)), PADDING)

    def other(self, step: int, row: int, *labels: object, any_bucket: bool = False) -> int:
        """A further record for a row, chosen by its position and `labels`, as likely as the plan's own choice."""
        turn = seeds.key(self.seed, step * self.batch_size + row, *labels) >> 24
        part = row // (self.batch_size // self._parts)
        group = turn % len(self.buckets) if any_bucket else self._turn(step)[0]
        return int(self._draw(group, np.array([turn]), np.array([part]))[0])

    def members(self, bucket: int, count: int) -> list[int]:
        """The first records of a bucket."""
        starts = self._starts[self.buckets.index(bucket)]
        return self._lookup(np.arange(starts[0], min(starts[0] + count, starts[-1]))).tolist()

    def examples_before(self, step: int) -> int:
        """How many rows of the steps before `step` are not padding."""
        if self.shuffle:
            return step * self.batch_size if self._limit is None else min(step * self.batch_size, self._limit)
        if step >= self._first_steps[-1]:
            return self.epoch_size
        group, turn = self._turn(step)
        return int(self._starts[group][0]) + turn * self.batch_size

    def _turn(self, step: int) -> tuple[int, int]:
        """Which of the buckets has `step`, and how many steps it has had before."""
        if len(self.buckets) == 1:
            return 0, step
        if self.shuffle:
            return shuffling.schedule(step, self._bucket_bounds, 0, 1)
        group = int(np.searchsorted(self._first_steps, step, "right")) - 1
        return group, step - int(self._first_steps[group])

    def _draw(self, group: int, turns: np.ndarray, parts: np.ndarray) -> np.ndarray:
        bounds, starts, key = self._bounds[group], self._starts[group], self._keys[group]
        return self._lookup(shuffling.draw_all(turns, parts, self._parts, bounds, starts, key))

    def _lookup(self, places: np.ndarray) -> np.ndarray:
        return places if self._records is None else self._records[places]
