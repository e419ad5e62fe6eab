"""How many processes, threads and buffers a host uses. None of it can change a batch."""

import dataclasses
from typing import NamedTuple, Self

from jaxinput import machine
from jaxinput.errors import ConfigError
from jaxinput.loading.builder import Builder
from jaxinput.loading.options import LoaderOptions
from jaxinput.parallel.processes import WORKER_BYTES

_MAX_THREADS = 16  # That compute in one process. More would only wait for its GIL.
_MAX_HOST_THREADS = 2**14
_IDLE_WORKER_BYTES = 16 << 20
_UNIT_BYTES, _UNIT_ROWS = 128 << 20, 256
_REMOTE_READS = 128
#: Batches that the program is expected to hold: the one in use, the one before, and one that JAX has yet to release.
_HELD = 3


class Threads(NamedTuple):
    """The threads of one process."""

    computing: int  # How many may compute at once.
    total: int  # That run units. Those beyond `computing` wait for storage.
    readers: int  # The reads in flight, which may each take a further one.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizing:
    workers: int  # Processes; 0 means threads in this one.
    threads: Threads  # Of each.
    unit_rows: int
    units_per_step: int
    depth: int  # Units begun ahead.
    ready: int  # Batches placed ahead.

    @property
    def filling(self) -> int:
        """The most steps that can be unfinished at once."""
        return -(-self.depth // self.units_per_step) + 1

    @property
    def lendable(self) -> int:
        """The batches that are ready, the one being sent, and the program's."""
        return self.ready + 1 + _HELD

    @property
    def own_threads(self) -> Threads:
        """Of this process, which stands in for all workers until they are ready."""
        if not self.workers:
            return self.threads
        computing, total, readers = (count * self.workers for count in self.threads)
        kept = min(computing, _MAX_THREADS)
        return Threads(kept, kept + min(total - computing, _REMOTE_READS), min(readers, _REMOTE_READS))

    @classmethod
    def for_builder(cls, builder: Builder, rows: int, options: LoaderOptions) -> Self:
        """For a host with that many `rows`, once the builder has its schemas."""
        return cls.choose(
            rows=rows,
            batch_bytes=builder.batch_bytes(rows),
            remote=builder.source.remote,
            combining=builder.records_per_example > 1,
            group_rows=builder.group_rows,
            num_workers=options.num_workers,
            num_threads=options.num_threads,
            reads_in_flight=options.reads_in_flight,
            prefetch_bytes=options.prefetch_bytes,
        )

    @classmethod
    def choose(
        cls,
        *,
        rows: int,
        batch_bytes: int,
        remote: bool,
        combining: bool,
        group_rows: int = 1,
        num_workers: int | None,
        num_threads: int | None,
        reads_in_flight: int | None,
        prefetch_bytes: int | None,
    ) -> Self:
        """Fills in from the machine whatever is None. `rows` and `batch_bytes` are this host's.

        `combining` says that transforms ask for further records, which a thread reads one after another.
        `group_rows` neighbouring rows share their records, if they are in one unit.
        """
        cores, memory = machine.usable_cores(), machine.available_memory()
        if num_workers is None:
            # Even two threads lose time to each other over the GIL, so a worker has one unless memory is short.
            affordable = max(memory // 4 // WORKER_BYTES, 1)
            num_workers = min(-(-cores // (num_threads or -(-cores // affordable))), affordable)
            num_workers = num_workers if num_workers > 1 else 0
        processes = max(num_workers, 1)
        threads = num_threads or min(-(-cores // processes), _MAX_THREADS)
        if num_workers * _IDLE_WORKER_BYTES > machine.total_memory() or threads * processes > _MAX_HOST_THREADS:
            raise ConfigError(
                f"num_workers={num_workers} with {threads} threads each is more than this machine of {cores} cores "
                f"and {machine.total_memory() >> 20:,} MiB can hold. Leave num_workers and num_threads unset."
            )
        if reads_in_flight is None:
            reads_in_flight = max(_REMOTE_READS, 2 * threads * processes) if remote else 0
        readers = -(-reads_in_flight // processes)
        if readers and combining and not num_threads:
            threads += 1  # It computes while another has lost the GIL to a read.
        if prefetch_bytes is None:
            wanted = max(threads * processes * (64 << 20), 512 << 20) + reads_in_flight * (16 << 20)
            prefetch_bytes = min(wanted, memory // 4)

        # The budget covers the steps being filled, one being placed, and those that are ready.
        batches = max(prefetch_bytes // batch_bytes, 3)
        ready = 2 if batches > 4 else 1
        rows, steps_ahead = max(rows, 1), batches - 1 - ready
        # Large units cost the least per row; small ones keep every thread busy within the budget.
        largest = min(_UNIT_BYTES * rows // batch_bytes, _UNIT_ROWS, steps_ahead * rows // (2 * threads * processes))
        if readers:
            largest = 1 if combining else min(largest, readers // 2)
        group_rows = min(group_rows, _UNIT_ROWS)
        groups = -(-rows // group_rows)
        units = -(-groups // max(largest // group_rows, 1))
        unit_rows = min(-(-groups // units) * group_rows, rows)
        total = threads + -(-readers // unit_rows)
        return cls(
            workers=num_workers,
            threads=Threads(threads, total, readers),
            unit_rows=unit_rows,
            units_per_step=units,
            depth=min(max((total + threads) * processes, units), steps_ahead * units),
            ready=ready,
        )
