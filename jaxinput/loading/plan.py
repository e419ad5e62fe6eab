"""Which record goes in which row of which step. Every answer has a closed form, and needs no other step."""

import bisect
import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.loading import seeds
from jaxinput.loading.options import BuilderOptions
from jaxinput.ops import shuffling
from jaxinput.source import Source

PADDING = -1
#: No stream has more steps.
MAX_STEPS = 2**40
_TOTAL_WEIGHT = 2**30


class Lists(NamedTuple):
    """The lists end to end, in order of bucket. Each keeps its records in source order."""

    records: np.ndarray | None  # None stands for all records in order, and takes no memory.
    starts: np.ndarray  # int64 [L + 1]: where each list begins in `records`.
    buckets: np.ndarray  # int64 [L]
    weights: np.ndarray  # int64 [L], at least 1 each and under 2**31 together.


def make_lists(
    source: Source, assignment: np.ndarray | None, *, weighted: bool, repeat_factor_threshold: float | None
) -> Lists:
    """`assignment` gives each record's bucket, or -1. With `weighted`, a mixture's weights and repeat factors count."""
    size = len(source)
    weighted = weighted and bool(source.mixture or repeat_factor_threshold)
    if assignment is None and not weighted:
        return Lists(None, np.array([0, size]), np.array([0]), np.array([size]))
    buckets = np.zeros(size, np.int64) if assignment is None else np.asarray(assignment, np.int64)
    datasets, rates = np.zeros(size, np.int64), (buckets >= 0).astype(np.float64)
    if weighted:
        lengths, weights = zip(*(source.mixture or ((size, 1.0),)), strict=True)
        datasets = np.repeat(np.arange(len(lengths)), lengths)
        if repeat_factor_threshold:
            rates *= _repeat_factors(source, datasets, repeat_factor_threshold)
        totals = np.bincount(datasets, rates, len(lengths))
        for number, (total, weight) in enumerate(zip(totals, weights, strict=True)):
            if weight and not total:
                raise ConfigError(f"The recipe leaves no record of dataset {number} to train on. Give it weight 0.")
        rates *= np.array(weights, np.float64)[datasets] / np.maximum(totals, 1)[datasets]
    records = np.lexsort((rates, datasets, buckets))
    records = records[rates[records] > 0]
    if not len(records):
        raise ConfigError(f"The recipe leaves out all {size} records of this dataset. Do they have annotations?")
    changes = np.any([np.diff(column[records]) != 0 for column in (buckets, datasets, rates)], axis=0)
    starts = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(records)]])
    firsts, shares = records[starts[:-1]], np.diff(starts)
    if weighted:
        mass = shares * rates[firsts]
        shares = np.maximum(np.rint(mass / np.cumsum(mass)[-1] * _TOTAL_WEIGHT), 1).astype(np.int64)
    return Lists(records.astype(np.int32), starts, buckets[firsts], shares)


def _repeat_factors(source: Source, datasets: np.ndarray, threshold: float) -> np.ndarray:
    """LVIS's rule: a record's factor is its rarest class's, sqrt(threshold / share of images), and at least 1."""
    records, classes = (column.astype(np.int64) for column in source.instance_classes())
    if not len(records):
        raise ConfigError("repeat_factor_threshold needs classes, and this dataset has none. Leave it out.")
    pairs = np.unique(records << 32 | classes)
    records, classes = pairs >> 32, pairs & 0xFFFFFFFF
    _, which, images = np.unique(datasets[records] << 32 | classes, return_inverse=True, return_counts=True)
    shares = images[which] / np.bincount(datasets)[datasets[records]]
    factors = np.ones(len(datasets))
    np.maximum.at(factors, records, np.sqrt(threshold / shares))
    return factors


class _Group(NamedTuple):
    """The lists of one bucket."""

    starts: np.ndarray  # Where each list begins, and where the last ends.
    bounds: np.ndarray  # The running sum of their weights.
    key: np.uint64


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Row r of step s has the position s * batch_size + offset + r.

    In training, the buckets take steps and a bucket's lists take rows in proportion to their weights, and each list
    is permuted afresh whenever it runs out. Otherwise each bucket is given once, in order, and padded to whole steps.

    Attributes:
        parts: The locality setting. Each of the `microbatches` is split into that many.
        padded_epochs: In training with several buckets, pad each bucket to whole steps in every epoch.
        repeats: How many rows in a row take each record that is drawn.
        offset: Not 0 only for a run of one bucket that has been resumed with another batch size.
    """

    lists: Lists
    _: dataclasses.KW_ONLY
    batch_size: int
    seed: int
    training: bool = True
    shuffle: bool = True
    parts: int = 1
    microbatches: int = 1
    num_epochs: int | None = None
    max_examples: int | None = None
    drop_remainder: bool = False
    padded_epochs: bool = False
    repeats: int = 1
    offset: int = 0

    @functools.cached_property
    def buckets(self) -> list[int]:
        return np.unique(self.lists.buckets).tolist()

    @functools.cached_property
    def bucket_sizes(self) -> list[int]:
        """How many records each of `buckets` has."""
        return [int(group.starts[-1] - group.starts[0]) for group in self._groups]

    @functools.cached_property
    def epoch_size(self) -> int:
        """The examples of one pass."""
        if self.training and not self.padded_epochs:
            return int(self.lists.starts[-1])
        return sum(self._examples_in(np.diff(self._first_steps).tolist()))

    @functools.cached_property
    def num_steps(self) -> int | None:
        if not self.training:
            return int(self._first_steps[-1])
        if self._limit is None:
            return None
        if not self.padded_epochs:
            return self._steps_for(self._limit - self.offset)
        steps = bisect.bisect_left(range(MAX_STEPS), self._limit, key=self._unlimited_before)
        return steps - (self.drop_remainder and self._unlimited_before(steps) > self._limit)

    def position(self, step: int, row: int = 0) -> int:
        return step * self.batch_size + self.offset + row

    def bucket(self, step: int) -> int:
        return self.buckets[self._turn(step)[0]]

    def records(self, step: int, rows: np.ndarray) -> np.ndarray:
        """The record of each of the int64 `rows`, or PADDING."""
        group, start, count = self._span(step)
        if self._limit is not None:
            count = min(count, self._limit - self._unlimited_before(step))
        ranks, parts, draws = self._draws(start, rows)
        records = self._records_at(group, draws, parts)
        return records if count >= self.batch_size else np.where(ranks < count, records, PADDING)

    def partners(self, step: int, row: int, neighbour: int, size: int, *labels: object) -> list[tuple[int, int]]:
        """The partners of the record that is `neighbour` draws after the row's own, each with its own such distance.

        Each part's draws form groups of `size`, whatever the batch size, so a group may reach into another step. The
        partners are the group's other members, in an order that the position and the `labels` choose.
        """
        group, start, _ = self._span(step)
        _, parts, draws = self._draws(start, np.array([row]))
        own, order = draws.item(), np.uint64(seeds.key(self.seed, self.position(step, row), *labels, "partners"))
        others = shuffling.others_in_group(own + neighbour, size, order)
        records = self._records_at(group, others, parts.repeat(size - 1))
        return [(record, draw - own) for record, draw in zip(records.tolist(), others.tolist(), strict=True)]

    def other(self, step: int, row: int, *labels: object, any_bucket: bool = False) -> int:
        """A further record for a row, chosen by its position and `labels`, as likely as the plan's own choice."""
        turn = seeds.key(self.seed, self.position(step, row), *labels) >> 24
        number = turn % len(self.buckets) if any_bucket else self._turn(step)[0]
        return int(self._draw(self._groups[number], np.array([turn]), self.parts_of(np.array([row]))[0])[0])

    def place_of(self, record: int) -> tuple[int, int]:
        """The step and the row that hold `record`, outside training."""
        if self.training:
            raise ValueError("In training a record has many places.")
        for group, first, end in zip(self._groups, self._first_steps, self._first_steps[1:], strict=False):
            low, high = int(group.starts[0]), int(group.starts[-1])
            members = range(low, high) if self.lists.records is None else self.lists.records[low:high]
            rank = bisect.bisect_left(members, record)
            turn, row = divmod(rank - self.offset, self.batch_size)
            if rank < len(members) and members[rank] == record and 0 <= turn < end - first:
                return int(first) + turn, row
        raise ValueError(f"Record {record} is in no batch of this loader.")

    def members(self, bucket: int, count: int) -> list[int]:
        """The first records of a bucket."""
        starts = self._groups[self.buckets.index(bucket)].starts
        return self._lookup(np.arange(starts[0], min(starts[0] + count, starts[-1]))).tolist()

    def examples_before(self, step: int) -> int:
        """How many rows of the steps before `step` are not padding."""
        step = step if self.num_steps is None else min(step, self.num_steps)
        examples = self._unlimited_before(step)
        return examples if self._limit is None else min(examples, self._limit)

    @functools.cached_property
    def _groups(self) -> list[_Group]:
        starts, weights = self.lists.starts, self.lists.weights
        edges = [*np.searchsorted(self.lists.buckets, self.buckets).tolist(), len(weights)]
        keys = [np.uint64(seeds.key(self.seed, "order", bucket)) for bucket in self.buckets]
        spans = zip(itertools.pairwise(edges), keys, strict=True)
        return [_Group(starts[a : b + 1].copy(), np.cumsum([0, *weights[a:b]]), key) for (a, b), key in spans]

    @functools.cached_property
    def _bucket_bounds(self) -> np.ndarray:
        return np.cumsum([0, *(group.bounds[-1] for group in self._groups)])

    @functools.cached_property
    def _epoch_sizes(self) -> list[int]:
        """Each bucket's share of an epoch: its size, unless a mixture or repeat factors weigh it otherwise."""
        size, total = int(self.lists.starts[-1]), int(self._bucket_bounds[-1])
        return [max((size * int(group.bounds[-1]) + total // 2) // total, 1) for group in self._groups]

    @functools.cached_property
    def _first_steps(self) -> np.ndarray:
        """The running sum of the steps that each bucket takes in one padded pass."""
        return np.cumsum([0, *(self._steps_for(size - self.offset) for size in self._epoch_sizes)])

    @functools.cached_property
    def _limit(self) -> int | None:
        """The examples after which training ends."""
        limits = [self.max_examples, self.num_epochs and self.num_epochs * self.epoch_size]
        return min((limit for limit in limits if limit is not None), default=None) if self.training else None

    def _steps_for(self, examples: int) -> int:
        return max(examples // self.batch_size if self.drop_remainder else -(-examples // self.batch_size), 0)

    def _examples_in(self, steps: list[int]) -> list[int]:
        """The examples of each bucket in that many of its steps of one padded pass."""
        sizes = zip(steps, self._epoch_sizes, strict=True)
        return [min(count * self.batch_size + self.offset, size) for count, size in sizes]

    def _unlimited_before(self, step: int) -> int:
        if not self.training:
            return sum(self._examples_in((step - self._first_steps[:-1]).clip(0, np.diff(self._first_steps)).tolist()))
        if not self.padded_epochs:
            return self.position(step)
        epoch, step = divmod(step, max(int(self._first_steps[-1]), 1))
        return epoch * self.epoch_size + sum(self._examples_in(_turns_taken(step, self._first_steps.tolist())))

    def _turn(self, step: int) -> tuple[int, int, int]:
        """Which of the groups has `step`, how many steps it has had before, and in which padded epoch."""
        if len(self.buckets) == 1:
            return 0, step, 0
        if not self.training:
            number = min(int(np.searchsorted(self._first_steps, step, "right")), len(self.buckets)) - 1
            return number, step - int(self._first_steps[number]), 0
        if not self.padded_epochs:
            return *shuffling.schedule(step, self._bucket_bounds, 0, 1), 0
        epoch, step = divmod(step, int(self._first_steps[-1]))
        return *shuffling.schedule(step, self._first_steps, 0, 1), epoch

    def _span(self, step: int) -> tuple[_Group, int, int]:
        """The lists that feed `step`, its first position among theirs, and how many positions its pass has left."""
        number, turn, epoch = self._turn(step)
        start, size = turn * self.batch_size + self.offset, self._epoch_sizes[number]
        if self.padded_epochs or not self.training:
            return self._groups[number], epoch * size + start, size - start
        return self._groups[number], start, self.batch_size

    def _draws(self, start: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's rank in the step that begins at `start`, its part, and which of that part's draws it takes."""
        if self.parts == 1:
            return rows, np.zeros(len(rows), np.int64), (start + rows) // self.repeats
        parts, within = self.parts_of(rows)
        ranks = within * self.parts + (parts - start) % self.parts  # The parts take the positions in rotation.
        return ranks, parts, (start + ranks) // (self.parts * self.repeats)

    def _records_at(self, group: _Group, draws: np.ndarray, parts: np.ndarray) -> np.ndarray:
        return self._draw(group, draws, parts) if self.training and self.shuffle else self._in_order(group, draws)

    def parts_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's part, and its number among that part's rows."""
        height = self.batch_size // (self.parts * self.microbatches)
        blocks, within = np.divmod(rows, height)
        if self.microbatches == 1:
            return blocks, within
        return blocks % self.parts, blocks // self.parts * height + within

    def _draw(self, group: _Group, turns: np.ndarray, parts: np.ndarray) -> np.ndarray:
        return self._lookup(shuffling.draw_all(turns, parts, self.parts, group.bounds, group.starts, group.key))

    def _in_order(self, group: _Group, turns: np.ndarray) -> np.ndarray:
        lists = np.zeros(len(turns), np.int64)
        if len(group.bounds) > 2:
            taken = [shuffling.schedule(turn, group.bounds, 0, 1) for turn in turns.tolist()]
            lists, turns = np.array(taken, np.int64).reshape(-1, 2).T
        return self._lookup(group.starts[lists] + turns % (group.starts[lists + 1] - group.starts[lists]))

    def _lookup(self, places: np.ndarray) -> np.ndarray:
        return places if self.lists.records is None else self.lists.records[places]


def _turns_taken(turn: int, bounds: list[int]) -> list[int]:
    """How many of the turns before `turn` `shuffling.schedule` gives to each list."""
    if len(bounds) == 2:
        return [turn]
    middle = (len(bounds) - 1) // 2
    first = turn and turn * (bounds[middle] - bounds[0]) // (bounds[-1] - bounds[0])
    return _turns_taken(first, bounds[: middle + 1]) + _turns_taken(turn - first, bounds[middle:])


def make_plan(source: Source, assignment: np.ndarray | None, options: BuilderOptions) -> Plan:
    training = options.mode == "train"
    if not training and options.max_examples and options.max_examples < len(source):
        assignment = np.zeros(len(source), np.int8) if assignment is None else np.array(assignment, np.int64)
        assignment[options.max_examples :] = -1
    lists = make_lists(source, assignment, weighted=training, repeat_factor_threshold=options.repeat_factor_threshold)
    parts = (options.locality or 1) if training else 1
    return Plan(
        lists,
        batch_size=options.global_batch_size,
        seed=options.seed,
        training=training,
        shuffle=options.shuffle is not False,
        parts=parts,
        microbatches=(options.microbatches or 1) if parts > 1 else 1,
        num_epochs=options.num_epochs,
        max_examples=options.max_examples,
        drop_remainder=options.drop_remainder,
        repeats=options.repeated_augmentation if training else 1,
        padded_epochs=training and options.num_epochs is not None and len(set(lists.buckets.tolist())) > 1,
    )
