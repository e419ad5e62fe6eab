"""Reused batch buffers.

JAX may read a host buffer for as long as the array lives: on CPU the array is that buffer. It always holds a
reference while it does, so a slot is lent as a fresh NumPy array and taken back only when that array has died.
"""

import mmap
import sys
import weakref

import numpy as np

from jaxinput.loading.prefetch.sizing import Sizing
from jaxinput.loading.schema import aligned_bytes
from jaxinput.parallel.shared_memory import SharedFile

_HUGE_PAGE = 2 << 20
# Or Linux refuses a mapping larger than the memory, though spare slots take none. Python names it from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Buffers:
    """A fixed number of slots. At most `lendable` are out with JAX, so the others always suffice for filling.

    One thread uses it.
    """

    def __init__(self, size: int, sizing: Sizing) -> None:
        count = sizing.filling + sizing.lendable
        self.stride = size + -size % (_HUGE_PAGE if size > 4 * _HUGE_PAGE else mmap.PAGESIZE)
        self.file = None
        if sizing.workers:
            way_out = "lower prefetch_bytes, or use threads alone with num_workers=0"
            self.file = SharedFile(count * self.stride, "the workers' batch buffers need", way_out)
            self.memory = self.file.map()
        else:
            self.memory = mmap.mmap(-1, count * self.stride, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        self._advise("MADV_HUGEPAGE", 0, count)
        self._unused = list(reversed(range(count)))
        self._free: list[int] = []
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}
        self._lendable = sizing.lendable

    def take(self) -> int:
        """A slot to fill. One that was used before comes first, so that spare slots take no memory."""
        self._reclaim()
        if self._free:
            return self._free.pop()
        slot = self._unused.pop()
        if self.file:
            self.file.reserve(slot * self.stride, self.stride)
        return slot

    def lend(self, slot: int) -> np.ndarray:
        """A filled slot's bytes, which nothing will change. While the user keeps many batches, they are a copy."""
        memory = slot_bytes(self.memory, self.stride, slot)
        self._reclaim()
        if len(self._lent) < self._lendable:
            self._lent[slot] = weakref.ref(memory)
            return memory
        copy = aligned_bytes(len(memory))
        copy[:] = memory
        self._free.append(slot)
        return copy

    def close(self) -> None:
        """Gives back all memory but that of batches still in use, which goes when the last of them does."""
        self._reclaim()
        for slot in set(range(len(self.memory) // self.stride)) - self._lent.keys() - set(self._unused):
            self._advise("MADV_REMOVE" if self.file else "MADV_DONTNEED", slot, 1)
        if self.file:
            self.file.close()

    def _reclaim(self) -> None:
        for slot in [slot for slot, lent in self._lent.items() if lent() is None]:
            del self._lent[slot]
            self._free.append(slot)

    def _advise(self, advice: str, slot: int, count: int) -> None:
        try:
            self.memory.madvise(getattr(mmap, advice), slot * self.stride, count * self.stride)
        except (AttributeError, OSError):
            return  # Only advice, and not every system takes it.


def slot_bytes(memory: mmap.mmap, stride: int, slot: int) -> np.ndarray:
    return np.frombuffer(memory, np.uint8, stride, slot * stride)
