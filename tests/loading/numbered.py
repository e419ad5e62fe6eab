"""A source of numbers, for tests in which pictures would only cost time."""

import threading

import numpy as np

import jaxinput


class Numbers:
    """Record i is {"x": i}. Those in `bad` are unreadable."""

    def __init__(self, size, bad=()):
        self.size, self.bad, self.reads = size, set(bad), []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        if index in self.bad:
            raise jaxinput.DataError("It is junk.")
        return {"x": np.int32(index)}


def held_at(x):
    """A transform that waits at record `x`, an event that says so, and one that lets it go on."""
    stuck, release = threading.Event(), threading.Event()

    def slow(example):
        if example["x"] == x:
            stuck.set()
            release.wait(60)
        return example

    return slow, stuck, release


def noise(example, rng):
    return {**example, "noise": rng.random(2)}


def widen(example, rng):
    """Adds a field large enough to be lent to JAX and not copied."""
    return {**example, "wide": np.full(1 << 14, example["x"] + rng.random(), np.float32)}


SHIFT = 0


def shifted(example):
    return {"x": example["x"] + SHIFT}


def numbers(size=37, steps=(noise,), **options):
    source = Numbers(size) if isinstance(size, int) else size
    return jaxinput.Loader(source, list(steps), **{"global_batch_size": 8, "num_workers": 0, **options})


def column(batches, key="index"):
    return np.concatenate([np.asarray(batch[key]) for batch in batches]).tolist()
