"""What EfficientDet-D0 training costs besides time per image: start-up, the consumer's CPU, the GIL and memory.

    python benchmarks/resources.py --data instances.json [start] [consumer] [gil] [memory] [plan]

Run it on an otherwise idle Linux machine. `gil` needs py-spy.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import cases
import jax
import numpy as np
import psutil

import jaxinput

PROGRAM = """
import sys, jax, jaxinput
settings = dict(zip(sys.argv[2::2], map(int, sys.argv[3::2])))
batches = iter(jaxinput.load("efficientdet_d0", data=sys.argv[1], global_batch_size=16, **settings))
jax.block_until_ready(next(batches))
print(flush=True)
for batch in batches:
    pass
"""


def running(data: Path, **settings: int) -> subprocess.Popen[bytes]:
    """A fresh interpreter that has had its first batch."""
    words = [str(word) for pair in settings.items() for word in pair]
    process = subprocess.Popen([sys.executable, "-c", PROGRAM, data, *words], stdout=subprocess.PIPE)
    if not process.stdout.readline():
        sys.exit("The loader did not start.")
    return process


def start(data: Path, images: int) -> None:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        with running(data, max_steps=1):
            times.append(time.perf_counter() - began)
    print(f"From starting Python to the first batch, kernels cached: {statistics.median(times[1:]):.2f} s")


def consumer(data: Path, images: int) -> None:
    for compact in (True, False):
        with iter(cases.loader("efficientdet_d0", data, compact=compact, num_workers=2)) as batches:
            rounds = []
            for _ in range(6):
                began = time.process_time()
                for batch in itertools.islice(batches, 100):
                    jax.block_until_ready(batch)
                rounds.append((time.process_time() - began) / 100 / cases.BATCH)
        each = statistics.median(rounds[1:])
        print(f"Consumer with workers, compact={compact}: {each * 1e3:.3f} ms of CPU an image, so {1 / each:,.0f}/s")


def gil(data: Path, images: int) -> None:
    """Samples one computing thread, which never waits for the GIL, with and without py-spy's GIL filter."""
    with running(data, num_workers=0, num_threads=1) as process, tempfile.TemporaryDirectory() as folder:
        samples = []
        for flags in (["--gil"], []):
            out = Path(folder, "samples")
            command = ["py-spy", "record", "-p", str(process.pid), "-d", "10", "-r", "300", "-f", "raw", "-o", out]
            subprocess.run([*command, "--nonblocking", *flags], check=True, capture_output=True)
            lines = [line for line in out.read_text().splitlines() if "units.py" in line]
            samples.append(sum(int(line.rsplit(" ", 1)[1]) for line in lines))
        process.kill()
    print(f"A computing thread holds the GIL {samples[0] / samples[1]:.0%} of the time ({samples[1]} samples)")


def memory(data: Path, images: int) -> None:
    """The proportional set size of this process and its workers, above that before the first batch."""
    budget = 256 << 20
    with_cache = {"num_workers": 2, "compact": True, "cache": "decoded", "cache_bytes": budget}
    for settings in ({}, with_cache):
        loader = cases.loader("efficientdet_d0", data, prefetch_bytes=budget, **settings)
        loader.batch_at(0)
        own, steps, sizes = psutil.Process(), images // cases.BATCH, []
        before = own.memory_full_info().pss
        with iter(loader) as batches:
            for step, batch in enumerate(itertools.islice(batches, steps), 1):
                jax.block_until_ready(batch)
                if step % (steps // 50) == 0:
                    sizes.append(
                        sum(each.memory_full_info().pss for each in (own, *own.children(recursive=True))) - before
                    )
        fifths = ", ".join(f"{max(part) >> 20}" for part in np.array_split(sizes, 5))
        print(f"Peak MiB added in each fifth of {images:,} images, prefetch_bytes=256 MiB, {settings}: {fifths}")


def plan(data: Path, images: int) -> None:
    """One host's share of a global batch of 65,536."""
    for records, step, rows in [(10**5, 0, 64), (10**9, 0, 64), (10**9, 10**9, 64), (10**9, 10**9, 640)]:
        made, own = jaxinput.Loader(range(records), [], global_batch_size=65_536).builder.plan, np.arange(rows)
        seconds = min(timeit.repeat(lambda made=made, step=step, own=own: made.records(step, own), number=50)) / 50
        print(f"Planning {rows} rows of step {step:,} over {records:,} records: {seconds * 1e6:.0f} microseconds")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, consumer, gil, memory, plan)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--images", type=int, default=100_000, help="how many `memory` streams")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.data, arguments.images)
