"""The pipelines that `compare.py` times. As a program, it serves one of them on one core, as the peers are served."""

import functools
import io
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

import jaxinput
from jaxinput.measuring import rates

BATCH = 16
Timer = Callable[[float], float]


def loader(preset: str, source: Any, **settings: Any) -> jaxinput.Loader:
    return jaxinput.load(preset, data=source, global_batch_size=BATCH, **settings)


def timer(preset: str, source: Any, **settings: Any) -> Timer:
    """Times a preset, with its cache, if it has one, filled first."""
    made = loader(preset, source, **settings)
    for step in range(len(source) // BATCH + 1 if "cache" in settings else 1):
        made.batch_at(step)
    batches = iter(made)

    def timed(seconds: float) -> float:
        rate = rates.loader_rate(batches, seconds)
        wait_until_idle()  # Its buffers fill, and then it rests until its next round.
        return rate

    return timed


def wait_until_idle() -> None:
    """Returns once this process and its workers have stopped computing."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before, now = -1.0, 0.0
    while now - before > 0.03:
        time.sleep(0.2)
        before, now = now, sum(sum(process.cpu_times()[:2]) for process in family)


def floor(source: Any) -> Timer:
    return lambda seconds: rates.floor_rate(source, seconds)


def as_class_folders(source: Any, folder: Path) -> Any:
    """The same JPEGs, filed under ten classes."""
    for index in range(len(source)):
        (folder / f"class{index % 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"class{index % 10}" / f"{index}.jpg").write_bytes(source[index]["image"])
    return jaxinput.open_source(folder)


def enlarged(source: Any, count: int = 16) -> Any:
    """Twelve-megapixel JPEGs with a real photograph's detail: each is a 7 x 7 mosaic of the source's images."""
    examples = []
    for number in range(count):
        canvas = Image.new("RGB", (4000, 3000))
        for tile in range(49):
            picture = Image.open(io.BytesIO(source[(49 * number + tile) % len(source)]["image"]))
            canvas.paste(picture.convert("RGB").resize((572, 429)), (tile % 7 * 572, tile // 7 * 429))
        canvas.save(file := io.BytesIO(), "JPEG", quality=90)
        example = source[number]
        examples.append({"image": file.getvalue(), "boxes": example["boxes"] * 4.5, "classes": example["classes"]})
    return loader("efficientdet_d0", examples).source


def jaxinput_timers(box_data: Path, mask_data: Path, scratch: Path) -> dict[str, Callable[[], Timer]]:
    """Each case by name, built on demand."""
    boxes = jaxinput.open_source(box_data)
    folders = functools.cache(lambda: as_class_folders(boxes, scratch / "classes"))
    large = functools.cache(lambda: enlarged(boxes))

    def mosaic(**settings: Any) -> Timer:
        return timer("efficientdet_d0", boxes, insert=[{"transform": {"Mosaic": settings}, "after": "resize"}])

    def shrunk() -> Timer:
        jaxinput.convert(large(), scratch / "shrunk", max_side=1024)
        return timer("efficientdet_d0", jaxinput.open_source(scratch / "shrunk"))

    return {
        "floor": lambda: floor(boxes),
        "d0": lambda: timer("efficientdet_d0", boxes),
        "ssd": lambda: timer("ssd", boxes, class_ids=tuple(range(1, 91))),  # Also those that COCO skips.
        "retinanet": lambda: timer("retinanet", boxes),
        "mask_rcnn": lambda: timer("mask_rcnn", jaxinput.open_source(mask_data)),
        "compact": lambda: timer("efficientdet_d0", boxes, compact=True),
        "cached": lambda: timer("efficientdet_d0", boxes, compact=True, cache="decoded"),
        "mosaic": mosaic,
        "shared_mosaic": lambda: mosaic(partner_group=4),
        "classification": lambda: timer("classification_imagenet", folders()),
        "folder_floor": lambda: floor(folders()),
        "scaled": lambda: timer("efficientdet_d0", large(), scaled_decoding=True),
        "shrunk": shrunk,
        "large_floor": lambda: floor(large()),
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if len(os.sched_getaffinity(0)) != 1:
        sys.exit("Start this on one core.")
    timed = timer("efficientdet_d0", jaxinput.open_source(sys.argv[1]))
    print("ready", flush=True)
    for line in sys.stdin:
        print(timed(float(line)), flush=True)
