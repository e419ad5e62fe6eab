"""What worker processes cost: each to start, all to feed, and against another checkout.

    python benchmarks/workers.py --data instances.json [start] [feed]
    python benchmarks/workers.py --data instances.json against --checkout OTHER

Run it on an otherwise idle Linux machine.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

import cases
import jax
import numpy as np
import psutil

import jaxinput

SERVER = """
import sys, time, jaxinput
from jaxinput.measuring import rates
batches = iter(jaxinput.load("efficientdet_d0", data=sys.argv[1], global_batch_size=16))
for line in sys.stdin:
    rate = rates.loader_rate(batches, float(line))
    time.sleep(0.4)  # Its buffers fill.
    print(rate, flush=True)
"""


def usage(count: int) -> tuple[float, float]:
    """Seconds of CPU and bytes of private memory of `count` workers and their template, once they are at rest."""
    while len(family := psutil.Process().children(recursive=True)) <= count:
        time.sleep(0.1)
    cases.wait_until_idle()
    maps = [each for process in family for each in process.memory_maps() if not each.path.startswith("/dev/shm")]
    seconds = sum(sum(process.cpu_times()[:2]) for process in family)
    return seconds, sum(each.private_clean + each.private_dirty for each in maps)


def start(arguments: argparse.Namespace) -> None:
    """EfficientDet-D0 with 2 workers and with 64. The difference is what the further ones cost."""
    used = []
    for count in (2, 64):
        with iter(cases.loader("efficientdet_d0", arguments.data, num_workers=count, max_steps=1)) as batches:
            batches.start_prefetch()
            used.append(usage(count))
    seconds, size = (np.array(used[1]) - used[0]) / 62
    print(
        f"The template and 2 workers: {used[0][0]:.1f} s of CPU. Each further one: {seconds:.3f} s, {size / 1e6:.1f} MB"
    )
    with iter(cases.loader("efficientdet_d0", arguments.data, num_workers=64, compact=True)) as batches:
        for _ in itertools.islice(batches, 100):
            pass
        print(f"Private memory of each of 64 workers that have built rows: {usage(64)[1] / 64 / 1e6:.1f} MB")


def sleep(example: dict) -> dict:
    time.sleep(0.01)
    return {**example, "image": np.zeros((example["side"], example["side"], 3), np.uint8)}


def feed(arguments: argparse.Namespace) -> None:
    """128 workers whose transform only sleeps, and a host batch of 1,024 over 8 devices."""
    # With small rows a unit has many. Then, units as small as a large batch of photographs would have.
    for settings in ({}, {"prefetch_bytes": 1}):
        source = [{"side": 16}] * 4096
        loader = jaxinput.Loader(source, [sleep], global_batch_size=1024, num_workers=128, **settings)
        rounds = []
        with iter(loader) as batches:
            next(batches)
            usage(128)
            for _ in range(4):
                began, clock = time.process_time(), time.perf_counter()
                for batch in itertools.islice(batches, 32):
                    jax.block_until_ready(batch)
                rounds.append(((time.process_time() - began) / 32 / 1024, 32 * 1024 / (time.perf_counter() - clock)))
        seconds, rate = np.median(rounds[1:], axis=0)
        print(f"The consuming process, {settings}: {seconds * 1e3:.4f} ms of CPU an image, at {rate:,.0f} images/s")


def against(arguments: argparse.Namespace) -> None:
    """EfficientDet-D0 with its defaults on one device, in interleaved rounds."""
    with contextlib.ExitStack() as stack:
        servers = []
        for checkout in Path(__file__).resolve().parents[1], arguments.checkout.resolve():
            environment = {**os.environ, "PYTHONPATH": str(checkout), "JAX_NUM_CPU_DEVICES": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            command = [sys.executable, "-P", "-c", SERVER, str(arguments.data)]
            servers.append(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))

        def rate(server: subprocess.Popen[str]) -> float:
            print(1.5, file=server.stdin, flush=True)
            return float(server.stdout.readline())

        _, *rounds = [[rate(server) for server in servers] for _ in range(17)]
    ours, theirs = (statistics.median(each) for each in zip(*rounds, strict=True))
    ratios = ", ".join(f"{one / other:.2f}" for one, other in rounds)
    print(f"This checkout: {ours:.0f} images/s. The other: {theirs:.0f}. Ratio {ours / theirs:.3f} ({ratios})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, feed, against)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["start", "feed"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--checkout", type=Path, help="for `against`")
    given = parser.parse_args()
    for name in given.parts:
        parts[name](given)
