"""Times the presets beside another checkout's, and D0 with a label map and with a random affine beside plain D0.

    git worktree add ../before a82b002
    python benchmarks/release.py --data instances.json --against ../before

Each checkout serves its cases from a process of its own, with default settings. The rounds are short and take turns,
and a figure is the median of the rounds' ratios. Run it on an otherwise idle machine. With --together the two share
one core at the same moment and count CPU time, which a machine of unsteady speed disturbs much less.
"""

import argparse
import io
import logging
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import jaxinput

BATCH = 16
PRESETS = [
    *("efficientdet_d0", "efficientdet_lite0", "retinanet", "ssd", "mask_rcnn", "mask_rcnn_short_long"),
    *("classification_imagenet", "classification_any_size", "video_clips"),
]
VARIANTS = ["label_map", "affine"]


def loader(case: str, data: str, options: dict[str, Any]) -> Any:
    source, preset = jaxinput.open_source(data), "efficientdet_d0" if case in VARIANTS else case
    examples = [source[index] for index in range(len(source))]
    if case.startswith("classification"):
        examples = [{"image": each["image"], "label": 0} for each in examples]
    elif case == "video_clips":
        examples = [{"video": np.full((16, 128, 171, 3), number, np.uint8), "label": 0} for number in range(32)]
    elif case == "label_map":
        for each in examples:
            each["label_map"] = np.asarray(Image.open(io.BytesIO(each["image"])).convert("L")) // 16
        options = {**options, "keep": ["label_map"]}
    made = jaxinput.load(preset, data=examples, global_batch_size=BATCH, **options)
    if case != "affine":
        return made
    affine = jaxinput.transforms.RandomAffine(
        image_size=512, degrees=10, scale_range=(0.5, 1.5), shear=2, translate=0.1
    )
    return jaxinput.Loader(examples, made.recipe.replace("resize", affine), global_batch_size=BATCH, **options)


def serve(data: str, options: dict[str, Any], clock: Callable[[], float]) -> None:
    """For each line `case seconds`, prints the images a second."""
    logging.disable(logging.WARNING)
    iterators: dict[str, Any] = {}
    for case, seconds in map(str.split, sys.stdin):
        if case not in iterators:
            for other in set(iterators) - {"efficientdet_d0"}:
                iterators.pop(other).close()
            iterators[case] = iter(loader(case, data, options))
        batches, count, start = iterators[case], 0, time.perf_counter()
        while count < 4 or time.perf_counter() - start < 0.15:  # Empties the buffers.
            next(batches)["valid"].block_until_ready()
            count += 1
        count, start, began = 0, time.perf_counter(), clock()
        while time.perf_counter() - start < float(seconds):
            next(batches)["valid"].block_until_ready()
            count += 1
        rate = BATCH * count / (clock() - began)
        busy_until = start + float(seconds) + (clock is time.perf_counter)
        while time.perf_counter() < busy_until and psutil.cpu_percent(0.05) > 20:  # They fill again.
            pass
        print(rate, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="COCO annotations with masks")
    parser.add_argument("--against", type=Path, help="the other checkout")
    parser.add_argument("--only", nargs="+", default=PRESETS + VARIANTS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--workers", type=int, help="by default, as the loader chooses")
    parser.add_argument("--together", action="store_true", help="both at once on one core, by CPU time")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.together:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if arguments.serve:
        clock = time.process_time if arguments.together else time.perf_counter
        return serve(arguments.data, {"num_workers": 0 if arguments.together else arguments.workers}, clock)

    def started(checkout: Path) -> subprocess.Popen[str]:
        environment = {**os.environ, "PYTHONPATH": str(checkout.resolve()), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, __file__, *sys.argv[1:], "--serve"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)

    def rates(pair: list[tuple[Any, str]], seconds: float) -> list[float]:
        found = []
        for group in [pair] if arguments.together else [pair[:1], pair[1:]]:
            for server, case in group:
                print(case, seconds, file=server.stdin, flush=True)
            found += [float(server.stdout.readline()) for server, _ in group]
        return found

    if arguments.together:
        arguments.only = [case for case in arguments.only if case not in VARIANTS]  # They have one process.
    with started(Path(__file__).parents[1]) as ours, started(arguments.against or Path(__file__).parents[1]) as theirs:
        for case in arguments.only:
            pair = [(ours, case), (ours, "efficientdet_d0") if case in VARIANTS else (theirs, case)]
            rates(pair, 1.0 if arguments.together else 4.0)  # Until any workers have started.
            rounds = [rates(pair, arguments.seconds) for _ in range(arguments.rounds)]
            ratios = sorted(other / own for own, other in rounds)
            print(
                f"{case:<26}{statistics.median(own for own, _ in rounds):8,.0f} images/s  "
                f"{statistics.median(ratios):.3f} x the time  ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
