"""Times every preset of another checkout beside this one's, and D0 with a label map or a random affine beside D0.

    git worktree add ../before a82b002
    python benchmarks/release.py --data instances.json --against ../before --together

Each side is a process of its own, and a figure is the median of the rounds' ratios. With --together the two build the
same batches on one core at the same moment and count CPU time, which a machine of unsteady speed disturbs little.
Without it they take turns, with default workers, and count wall time. Run it on an otherwise idle machine.
"""

import argparse
import contextlib
import functools
import io
import logging
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import jaxinput

BATCH = 16
#: Smaller batches of large canvases, so that a round still has several.
BATCHES = dict.fromkeys([f"efficientdet_{size}" for size in ("d3", "d4", "d5", "d6", "d7", "d7x")], 4)
VARIANTS = ["label_map", "affine"]
HERE = Path(__file__).parents[1]


@functools.cache
def photographs(data: str) -> list[dict[str, Any]]:
    source = jaxinput.open_source(data)
    return [source[index] for index in range(len(source))]


def loader(case: str, data: str, options: dict[str, Any]) -> Any:
    examples, rng = photographs(data), np.random.default_rng(0)
    preset, options = case, {**options, "global_batch_size": BATCHES.get(case, BATCH)}
    if case.startswith("classification"):
        examples = [{"image": each["image"], "label": 0} for each in examples]
    elif case == "video_clips":
        examples = [{"video": rng.integers(256, size=(16, 128, 171, 3), dtype=np.uint8), "label": 0} for _ in range(32)]
    elif case.startswith("gansynth"):
        examples = [{"audio": rng.random(64_000, np.float32) - 0.5, "sample_rate": 16_000} for _ in range(32)]
    elif case == "label_map":
        maps = (np.asarray(Image.open(io.BytesIO(each["image"])).convert("L")) // 16 for each in examples)
        examples = [{**each, "label_map": labels} for each, labels in zip(examples, maps, strict=True)]
        preset, options = "efficientdet_d0", {**options, "keep": ["label_map"]}
    elif case == "affine":
        affine = jaxinput.transforms.RandomAffine(
            image_size=512, degrees=10, scale_range=(0.5, 1.5), shear=2, translate=0.1
        )
        recipe = jaxinput.load("efficientdet_d0", data=examples, **options).recipe
        return jaxinput.Loader(examples, recipe.replace("resize", affine), **options)
    return jaxinput.load(preset, data=examples, **options)


def take(batches: Any, steps: int) -> None:
    for _ in range(steps):
        next(batches)["valid"].block_until_ready()


def threads_running() -> int:
    """Those that wait for a core count too."""
    count = 0
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            count += path.read_text().rpartition(")")[2].split()[0] == "R"
    return count


def cpu_seconds(batches: Any, steps: int) -> float:
    """For that many steps. The buffers are full before and after, so exactly as many are built."""
    start, last = time.process_time(), -1.0
    take(batches, steps)
    while time.process_time() - last > 0.001 or threads_running() > 1:
        last = time.process_time()
        time.sleep(0.03)
    return last - start


def wall_seconds(batches: Any, steps: int) -> float:
    start = time.perf_counter()
    while time.perf_counter() - start < 0.15:  # Empties the buffers.
        take(batches, 4)
    start = time.perf_counter()
    take(batches, steps)
    end = time.perf_counter()
    while time.perf_counter() < end + 1 and psutil.cpu_percent(0.05) > 20:  # They fill again.
        pass
    return end - start


def serve(arguments: argparse.Namespace) -> None:
    """For each line `case steps`, prints the seconds that those took."""
    logging.disable(logging.WARNING)
    timed, current, batches = cpu_seconds if arguments.together else wall_seconds, None, None
    for case, steps in map(str.split, sys.stdin):
        if case != current:
            if batches:
                batches.close()
            options = {"num_workers": 0 if arguments.together else arguments.workers}
            current, batches = case, iter(loader(case, arguments.data, options))
            start = time.perf_counter()
            while not arguments.together and time.perf_counter() - start < 8:  # Until any workers have started.
                take(batches, 1)
        print(timed(batches, int(steps)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="COCO annotations with masks")
    parser.add_argument("--against", type=Path, default=HERE, help="the other checkout")
    parser.add_argument("--only", nargs="+", help=f"presets, or {' and '.join(VARIANTS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.25, help="of each side in a round")
    parser.add_argument("--workers", type=int, help="by default, as the loader chooses")
    parser.add_argument("--together", action="store_true", help="both at once on one core, by CPU time")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments)
    if arguments.together:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    def started(checkout: Path) -> subprocess.Popen[str]:
        environment = {**os.environ, "PYTHONPATH": str(checkout.resolve()), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, __file__, *sys.argv[1:], "--serve"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)

    def seconds(pair: list[tuple[Any, str]], steps: int) -> list[float]:
        found = []
        for group in [pair] if arguments.together else [pair[:1], pair[1:]]:
            for server, case in group:
                print(case, steps, file=server.stdin, flush=True)
            found += [float(server.stdout.readline()) for server, _ in group]
        return found

    def compare(pair: list[tuple[Any, str]]) -> None:
        case = pair[0][1]
        seconds(pair, 6)  # Compiles, and touches the buffers.
        steps = max(round(4 * arguments.seconds / max(seconds(pair, 4))), 2)
        rounds = [seconds(pair, steps) for _ in range(arguments.rounds)]
        ratios = sorted(own / other for own, other in rounds)
        rate = steps * BATCHES.get(case, BATCH) / statistics.median(own for own, _ in rounds)
        print(
            f"{case:<26}{rate:8,.0f} examples/s  {statistics.median(ratios):.3f} x the time  "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f})",
            flush=True,
        )

    cases = arguments.only or [*sorted(path.stem for path in arguments.against.glob("configs/*.yaml")), *VARIANTS]
    for checkout, of_d0 in ((arguments.against, False), (HERE, True)):
        if chosen := [case for case in cases if (case in VARIANTS) == of_d0]:
            with started(HERE) as ours, started(checkout) as theirs:
                for case in chosen:
                    compare([(ours, case), (theirs, "efficientdet_d0" if of_d0 else case)])


if __name__ == "__main__":
    main()
