"""What the runners share: the files, the command line and the timing of rounds. See README.md."""

import argparse
import ctypes
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

BATCH_SIZE = 16
BOX_RECORDS = "boxes.tfrecord"
MASK_RECORDS = "masks.tfrecord"
DALI_INDEX = "boxes.idx"
CLASS_FOLDERS = "classes"
CORES = len(os.sched_getaffinity(0))
WARM_UP_SECONDS = 3
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4

NextBatch = Callable[[], object]


def serve(pipelines: Mapping[str, Callable[[Path], NextBatch]], *, buffered_batches: int) -> None:
    """Runs the pipeline named on the command line for one round per line of input.

    `buffered_batches` is the most that a pipeline can prepare ahead of its consumer.
    """
    parser = argparse.ArgumentParser(description="Reads seconds from each input line and prints images/s.")
    parser.add_argument("pipeline", choices=pipelines)
    parser.add_argument("--records", type=Path, required=True, help="the folder that make_records.py wrote")
    args = parser.parse_args()
    for name in BOX_RECORDS, DALI_INDEX, CLASS_FOLDERS:
        if not (args.records / name).exists():
            parser.error(f"{args.records / name} is missing; write it with make_records.py")

    with os.fdopen(os.dup(1), "w", buffering=1) as results:
        os.dup2(2, 1)  # Whatever the peer prints goes to stderr.
        next_batch = pipelines[args.pipeline](args.records)
        run_round(next_batch, WARM_UP_SECONDS, buffered_batches)
        print("ready", file=results)
        for line in sys.stdin:
            print(f"{run_round(next_batch, float(line), buffered_batches):.2f}", file=results)


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, as tcmalloc would, which saves faulting in every tensor's pages."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(M_MMAP_MAX, 0)


def run_round(next_batch: NextBatch, seconds: float, buffered_batches: int) -> float:
    """Images a second, over whole batches made during the round. The process is idle on return."""
    for _ in range(buffered_batches + 1):
        next_batch()
    start = time.perf_counter()
    images, elapsed = 0, 0.0
    while elapsed <= seconds:
        next_batch()
        images += BATCH_SIZE
        elapsed = time.perf_counter() - start
    _wait_until_idle()
    return images / elapsed


def _wait_until_idle() -> None:
    """Lets the prefetch buffers fill, which would otherwise take CPU from the next contestant."""
    while True:
        used = time.process_time()
        time.sleep(0.2)
        if time.process_time() - used < 0.004:
            return
