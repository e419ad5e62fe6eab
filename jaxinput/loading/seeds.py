"""Every random draw's origin: a hash of the seed, the position and a name. Saved iterators depend on each bit."""

import hashlib
import struct
import threading
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

_WORDS = struct.Struct("<4Q")
_MULTIPLIER, _MASK = 0x2360ED051FC65DA44385DF649FCCF645, 2**128 - 1  # PCG64's.


def key(*labels: object) -> int:
    """64 bits that depend on the labels (integers and strings) alone."""
    return int.from_bytes(_digest(labels, 8), "little")


def generator(*labels: object) -> np.random.Generator:
    """A fresh generator that depends on the labels alone, `spawn` included."""
    return np.random.Generator(np.random.PCG64(_Labels(labels)))  # type: ignore[arg-type]


def borrowed(*labels: object) -> np.random.Generator:
    """Gives the numbers of `generator` at a fraction of its cost, until this thread's next call."""
    origin, bits, rng, state, inner = _spare.parts
    origin._labels, origin._spawned = labels, 0
    a, b, c, d = _WORDS.unpack(_digest(labels, _WORDS.size))
    inner["inc"] = step = (c << 65 | d << 1 | 1) & _MASK
    inner["state"] = (((a << 64 | b) + step) * _MULTIPLIER + step) & _MASK
    bits.state = state
    return rng


def _digest(labels: tuple[object, ...], size: int) -> bytes:
    return hashlib.shake_128("\0".join(map(str, labels)).encode(errors="replace")).digest(size)


class _Labels(ISpawnableSeedSequence):
    """Seeds a bit generator several times faster than NumPy's `SeedSequence` does."""

    def __init__(self, labels: tuple[object, ...]) -> None:
        self._labels = labels
        self._spawned = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(_digest(self._labels, n_words * np.dtype(dtype).itemsize), dtype)

    def spawn(self, n_children: int) -> list[Any]:
        first, self._spawned = self._spawned, self._spawned + n_children
        return [_Labels((*self._labels, "spawn", child)) for child in range(first, self._spawned)]


class _Spare(threading.local):
    def __init__(self) -> None:
        origin = _Labels(())
        bits: Any = np.random.PCG64(origin)  # type: ignore[arg-type]
        state = bits.state
        self.parts = origin, bits, np.random.Generator(bits), state, state["state"]


_spare = _Spare()
