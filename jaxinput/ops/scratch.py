"""Working memory that each thread keeps, since fresh pages cost more than the work done in them."""

import contextlib
import math
import threading
from collections.abc import Iterator

import numpy as np

_MOST_KEPT = 1 << 22  # Floats in one buffer.


class _Spare(threading.local):
    def __init__(self) -> None:
        self.buffers: list[np.ndarray] = []
        self.latest: np.ndarray | None = None


_spare = _Spare()


@contextlib.contextmanager
def scratch(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """An uninitialised float32 array that is the caller's until the block ends. Blocks may nest."""
    size, buffers = math.prod(shape), _spare.buffers
    buffer = buffers.pop() if buffers else None
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, np.float32)
    _spare.latest = buffer[:size].reshape(shape)
    yield _spare.latest
    _spare.latest = None
    if len(buffer) <= _MOST_KEPT:
        buffers.append(buffer)


def is_scratch(array: np.ndarray) -> bool:
    """Whether `array` is the innermost block's, and so is about to be read."""
    return array is _spare.latest
