"""Times the presets `segmentation` and `deit` beside torchvision's DataLoader, in interleaved rounds on the same files.

    python benchmarks/pixels.py instances.json --python PEERS/torch/bin/python

The label maps are the photographs' instance masks, painted into PNG files first. Run it on an idle machine.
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
from PIL import Image

import jaxinput
from jaxinput import transforms

TARGET = 2.5


def as_label_map_folders(source: Any, folder: Path) -> Any:
    for name in ("images", "annotations"):
        (folder / name).mkdir(parents=True)
    for index, example in enumerate(source):
        (folder / f"images/{index}.jpg").write_bytes(example["image"])
        labels = transforms.CleanLabelMap().map(transforms.Decode(masks=True, scaled=True).map(example))["label_map"]
        Image.fromarray(labels.astype(np.uint8)).save(folder / f"annotations/{index}.png")
    return jaxinput.open_source(folder)


CASES = {"deit": (cases.as_class_folders, {}), "segmentation": (as_label_map_folders, {"num_classes": 91})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO instances file, beside its images")
    parser.add_argument("--python", required=True, help="the interpreter of the peers' torch environment")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3.0)
    parser.add_argument("--only", nargs="+", choices=CASES)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    source = jaxinput.open_source(args.annotations)
    for preset in args.only or CASES:
        write, settings = CASES[preset]
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            files = write(source, Path(folder))
            timers = {
                "DataLoader": served(stack, [args.python, HERE / "peers/torch_pixels.py", preset, folder]),
                "jaxinput": cases.timer(preset, files, **settings),
                "floor": cases.floor(files),
            }
            if preset == "deit":  # The preset shares each decode among three rows, and the DataLoader cannot.
                timers["no repeats"] = cases.timer(preset, files, repeated_augmentation=1)
            rounds = [{name: timed(args.seconds) for name, timed in timers.items()} for _ in range(args.rounds)]
            del timers
        medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
        for name, median in medians.items():
            print(
                f"{preset:<14}{name:<12}{median:8,.1f} images/s  ({', '.join(f'{each[name]:,.0f}' for each in rounds)})"
            )
        for name in sorted(medians.keys() - {"DataLoader", "floor"}):
            ratio = medians[name] / medians["DataLoader"]
            verdict = "met" if ratio >= TARGET else "MISSED"
            print(f"{preset:<14}{name:<12}{ratio:.2f} x, target {TARGET}: {verdict}", flush=True)


if __name__ == "__main__":
    main()
