"""64-bit hashes of ids, for splitting. A change here would move records between users' splits.

An id is hashed as its text, so that 7 and "7" agree: FNV-1a over the UTF-8 bytes.
"""

from collections.abc import Iterable

import numpy as np

from jaxinput.ops.jit import kernel

_BASIS, _PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def of_values(values: Iterable[object]) -> np.ndarray:
    """uint64 [N]."""
    texts = [str(value).encode(errors="surrogateescape") for value in values]
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    return of_texts(np.frombuffer(b"".join(texts), np.uint8), offsets)


def of_texts(data: np.ndarray, offsets: np.ndarray, skip: int = 0) -> np.ndarray:
    """uint64 [N], of the texts between each two `offsets` into `data`, less their first `skip` bytes."""
    data, offsets = data.view(), offsets.view()
    data.flags.writeable = offsets.flags.writeable = False  # One compilation then serves all callers.
    return _of_texts(data, offsets, skip)


@kernel
def _of_texts(data: np.ndarray, offsets: np.ndarray, skip: int) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        value = _BASIS
        for at in range(max(offsets[row] + skip, 0), min(offsets[row + 1], len(data))):
            value = (value ^ np.uint64(data[at])) * _PRIME
        hashes[row] = value
    return hashes


def of_indices(count: int) -> np.ndarray:
    """uint64 [count], of 0, 1, 2 and so on. The text of 10 n + d is that of n, and one more digit."""
    digits = np.arange(ord("0"), ord("9") + 1, dtype=np.uint64)
    hashes = np.empty(max(count, 1) + 9, np.uint64)
    hashes[:10], start = (_BASIS ^ digits) * _PRIME, 1
    while 10 * start < count:
        stop = min(10 * start, -(-count // 10))
        hashes[10 * start : 10 * stop] = ((hashes[start:stop, None] ^ digits) * _PRIME).ravel()
        start *= 10
    return hashes[:count]


def fractions(hashes: np.ndarray, seed: int) -> np.ndarray:
    """uint32 [N]: for each hash and this seed, an even draw from 0 to 2**32. It is SplitMix64's finaliser."""
    drawn = np.empty(len(hashes), np.uint32)
    for start in range(0, len(hashes), 1 << 15):  # Pieces that stay in the processor's cache.
        values = hashes[start : start + (1 << 15)] + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            values ^= values >> np.uint64(shift)
            values *= np.uint64(factor)
        drawn[start : start + len(values)] = values >> np.uint64(32)
    return drawn
