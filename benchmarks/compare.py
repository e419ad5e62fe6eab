"""Times jaxinput beside the decode floor and the peers, in interleaved rounds on the same cores and data.

    benchmarks/peers/setup.sh PEERS
    python benchmarks/compare.py --peers PEERS --chart speed.svg

Run it on an otherwise idle Linux machine. With --data in place of --peers it times jaxinput and the floor alone.
"""

import argparse
import contextlib
import html
import logging
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cases

HERE = Path(__file__).parent
CLASSIFIERS = {"tf_data": "garden", "dali": "dali", "torchvision": "torch", "grain_opencv": None}  # And environments.
# (what, case, against, target)
ROWS = [
    ("EfficientDet-D0", "d0", "floor", 0.95),
    ("EfficientDet-D0", "d0", "garden_d0", 8.5),
    ("EfficientDet-D0", "d0", "dali_d0", 3.5),
    ("SSD", "ssd", "floor", 0.95),
    ("SSD", "ssd", "dali_ssd", 2.3),
    ("RetinaNet, 640", "retinanet", "floor", 0.5),
    ("Mask R-CNN, 1024, masks", "mask_rcnn", "garden_mask_rcnn", 12),
    ("Classification, 224", "classification", "folder_floor", 1.35),
    *(("Classification, 224", "classification", f"classifiers_{peer}", 1.8) for peer in CLASSIFIERS),
    ("D0 with mosaic", "mosaic", "floor", 0.175),
    ("D0 with mosaic, shared decodes", "shared_mosaic", "floor", 0.55),
    ("D0, compact", "compact", "floor", 0.85),
    ("D0, compact, warm decoded cache", "cached", "floor", 4),
    ("D0, 12 megapixels, scaled decoding", "scaled", "large_floor", 1.5),
    ("D0, 12 megapixels, after --max-side", "shrunk", "large_floor", 10),
    ("D0, all cores", "d0", "one_core", 1.8),
]
CHARTED = {
    "cached": "jaxinput, compact, warm cache",
    "floor": "JPEG decoding alone",
    "compact": "jaxinput, compact",
    "d0": "jaxinput",
    "dali_d0": "NVIDIA DALI on CPU",
    "garden_d0": "TF Model Garden",
}


def served(stack: contextlib.ExitStack, command: list[object], least: float = 0.0) -> cases.Timer:
    """Starts a program that prints `ready`, and then a rate for each number of seconds that it reads."""
    environment = {**os.environ, "NO_GCE_CHECK": "true", "JAX_PLATFORMS": "cpu"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), env=environment, **pipes))
    if process.stdout.readline().strip() != "ready":
        sys.exit(f"{command} did not start.")

    def timed(seconds: float) -> float:
        print(max(seconds, least), file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return timed


def timers(
    stack: contextlib.ExitStack, data: Path | None, peers: Path | None, records: Path | None
) -> dict[str, Callable[[], cases.Timer]]:
    paths = [records / f"{name}.tfrecord" for name in ("boxes", "masks")] if records else [data, data]
    found = cases.jaxinput_timers(*paths, Path(stack.enter_context(tempfile.TemporaryDirectory())))
    core = min(os.sched_getaffinity(0))
    found["one_core"] = lambda: served(stack, ["taskset", "-c", core, sys.executable, HERE / "cases.py", paths[0]])
    runners = [("garden", "garden", name) for name in ("d0", "mask_rcnn")]
    runners += [("dali", "dali", name) for name in ("d0", "ssd")]
    runners += [(environment, "classifiers", name) for name, environment in CLASSIFIERS.items()]
    for environment, program, pipeline in runners * bool(peers):
        python = peers / environment / "bin/python" if environment else sys.executable
        command = [python, HERE / f"peers/{program}.py", pipeline, "--records", records]
        least = 8.0 * (pipeline == "mask_rcnn")  # It gives under one batch a second.
        found[f"{program}_{pipeline}"] = lambda command=command, least=least: served(stack, command, least)
    return found


def chart(medians: dict[str, float]) -> str:
    shown = {label: medians[name] for name, label in CHARTED.items() if name in medians}
    height = 44 + 30 * len(shown)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" '
        'font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-weight="bold">EfficientDet-D0 training, images/s on {len(os.sched_getaffinity(0))} '
        "cores</text>",
    ]
    for row, (label, rate) in enumerate(shown.items()):
        y, width = 36 + 30 * row, 420 * rate / max(shown.values())
        colour = "#2563eb" if label.startswith("jaxinput") else "#9ca3af"
        parts += [
            f'<text x="228" y="{y + 16}" text-anchor="end">{html.escape(label)}</text>',
            f'<rect x="236" y="{y}" width="{width:.0f}" height="22" fill="{colour}"/>',
            f'<text x="{242 + width:.0f}" y="{y + 16}">{rate:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="COCO annotations, where there are no peers' records")
    parser.add_argument("--peers", type=Path, help="holds the peers' environments, and their records in data/")
    parser.add_argument("--records", type=Path, help="other records from make_records.py")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--only", nargs="+", help="the cases to time, such as floor d0")
    parser.add_argument("--skip", nargs="+", default=[], help="the cases to leave out, as for data without masks")
    parser.add_argument("--chart", type=Path, help="where to write an SVG chart")
    arguments = parser.parse_args()
    records = arguments.records or (arguments.peers and arguments.peers / "data")
    if not (records or arguments.data):
        parser.error("Give --data or --peers.")
    logging.disable(logging.WARNING)

    with contextlib.ExitStack() as stack:
        makers = timers(stack, arguments.data, arguments.peers, records)
        ready = {name: makers[name]() for name in arguments.only or makers if name not in arguments.skip}
        rounds = [{name: timed(arguments.seconds) for name, timed in ready.items()} for _ in range(arguments.rounds)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in ready}
    for name, median in medians.items():
        print(f"{name:<26}{median:8,.1f} images/s  ({', '.join(f'{each[name]:,.0f}' for each in rounds)})")
    print()
    for what, case, against, target in ROWS:
        if case in medians and against in medians:
            ratio = medians[case] / medians[against]
            verdict = "met" if ratio >= target else "MISSED"
            print(f"{what:<36}{ratio:6.2f} x {against:<25} target {target:<5} {verdict}")
    if arguments.chart:
        arguments.chart.write_text(chart(medians))


if __name__ == "__main__":
    main()
