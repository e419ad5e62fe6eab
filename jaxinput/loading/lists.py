"""Sorts the records into lists: within one, all share a bucket and a dataset and are drawn equally often."""

from typing import NamedTuple

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.source import Source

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
