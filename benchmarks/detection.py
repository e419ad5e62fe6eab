"""Times the presets `yolo` and `detr` beside Ultralytics and torchvision, in interleaved rounds on the same files.

Run it on an idle machine.
"""

import argparse
import contextlib
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any

import cases
import numpy as np
from compare import HERE, served

import jaxinput
from jaxinput.ops.box_formats import BoxFormat

#: Each preset's target, and its variants. Ultralytics gives uint8, as a compact batch does.
CASES = {
    "yolo": (
        3.0,
        {"float32": {}, "compact": {"compact": True}, "compact, cached": {"compact": True, "cache": "decoded"}},
    ),
    "detr": (2.5, {"float32": {}}),
}


def write_yolo(source: Any, folder: Path) -> None:
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for index, (example, size) in enumerate(zip(source, source.image_sizes().tolist(), strict=True)):
        (folder / f"images/{index}.jpg").write_bytes(example["image"])
        boxes = BoxFormat("cxcywh", size).boxes_from_pixels(example["boxes"].clip(0, size * 2))
        np.savetxt(folder / f"labels/{index}.txt", np.c_[example["classes"] - 1, boxes][~example["is_crowd"]], "%.6g")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="a COCO instances file, beside its images")
    parser.add_argument("--python", required=True, help="the interpreter of the peers' torch environment")
    parser.add_argument("--presets", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    source = jaxinput.open_source(args.annotations)
    for preset in args.presets:
        target, variants = CASES[preset]
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            write_yolo(source, Path(folder))
            timers = {"peer": served(stack, [args.python, HERE / "peers/torch_detection.py", preset, folder])}
            timers |= {name: cases.timer(preset, source, **settings) for name, settings in variants.items()}
            timers["decoding alone"] = cases.floor(source)
            cases.wait_until_idle()
            rounds = [{} for _ in range(args.rounds)]
            for rates in rounds:
                for name, timed in timers.items():
                    rates[name] = timed(args.seconds)
                    cases.wait_until_idle()  # The peer's workers fill their buffers.
            del timers
        medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
        for name, median in medians.items():
            ratio, all_rounds = median / medians["peer"], ", ".join(f"{each[name]:,.0f}" for each in rounds)
            verdict = f", target {target}: {'met' if ratio >= target else 'MISSED'}" if name in variants else ""
            print(f"{preset:<6}{name:<17}{median:7,.0f} images/s ({all_rounds})  {ratio:.2f} x{verdict}", flush=True)


if __name__ == "__main__":
    main()
