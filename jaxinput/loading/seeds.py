"""Every random draw's origin: a hash of the seed, the position and a name. Saved iterators depend on each bit."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from jaxinput.ops.shuffling import pcg_uniform


def key(*labels: object) -> int:
    """64 bits that depend on the labels (integers and strings) alone."""
    return int.from_bytes(_digest(labels, 8), "little")


def generator(*labels: object) -> np.random.Generator:
    """A fresh generator that depends on the labels alone, `spawn` included."""
    return np.random.Generator(np.random.PCG64(_Labels(labels)))  # type: ignore[arg-type]


def uniform(seed: int, positions: Iterable[int], name: str, count: int) -> np.ndarray:
    """`generator(seed, position, name).random(count)` for each position, at a fraction of the cost."""
    label, shake = name.encode(errors="replace"), hashlib.shake_128
    digests = b"".join([shake(b"%d\0%d\0%b" % (seed, position, label)).digest(32) for position in positions])
    return pcg_uniform(np.frombuffer(digests, np.uint64).reshape(-1, 4), count)


def _digest(labels: tuple[object, ...], size: int) -> bytes:
    return hashlib.shake_128("\0".join(map(str, labels)).encode(errors="replace")).digest(size)


class _Labels(ISpawnableSeedSequence):
    """Seeds a bit generator several times faster than NumPy's `SeedSequence` does."""

    def __init__(self, labels: tuple[object, ...]) -> None:
        self._labels, self._spawned = labels, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(_digest(self._labels, 8 * n_words), dtype, n_words)  # A longer digest begins the same.

    def spawn(self, n_children: int) -> list[Any]:
        first, self._spawned = self._spawned, self._spawned + n_children
        return [_Labels((*self._labels, "spawn", child)) for child in range(first, self._spawned)]
