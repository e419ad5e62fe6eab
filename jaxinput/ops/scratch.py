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


_spare = _Spare()


@contextlib.contextmanager
def scratch(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """An uninitialised float32 array that is the caller's until the block ends. Blocks may nest."""
    size, buffers = math.prod(shape), _spare.buffers
    buffer = buffers.pop() if buffers else None
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, np.float32)
    yield buffer[:size].reshape(shape)
    if len(buffer) <= _MOST_KEPT:
        buffers.append(buffer)
