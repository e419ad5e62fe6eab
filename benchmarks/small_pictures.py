"""Compares the CPU time that `Classification` and plain Grain take for 28 x 28 arrays, through to ready `jax.Array`s.

Both run in this process, in their cheapest setting: one computing thread for jaxinput, and no prefetching for Grain.
Grain is timed with the same augmentation, by OpenCV, and with none: it then only shuffles, stacks and normalises.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import cv2
import grain
import jax
import numpy as np

import jaxinput

SIDE, BATCH, RECORDS, TARGET = 28, 256, 8192, 1.5
MEAN, SCALE = np.float32([123.675, 116.28, 103.53]), 1 / np.float32([58.395, 57.12, 57.375])


def cropped_and_flipped(example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    image = example["image"]
    for _ in range(10):
        share, shape, down, across = rng.random(4).tolist()
        area, aspect = SIDE * SIDE * (0.08 + 0.92 * share), 0.75 * (16 / 9) ** shape
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if rows <= SIDE and columns <= SIDE:
            top, left = int(down * (SIDE - rows + 1)), int(across * (SIDE - columns + 1))
            image = cv2.resize(image[top : top + rows, left : left + columns], (SIDE, SIDE))
            break
    return {"image": image[:, ::-1] if rng.random() < 0.5 else image, "label": example["label"]}


def normalized(batch: dict[str, Any]) -> Any:
    rows = batch["image"].reshape(-1, SIDE * 3)  # Long rows, which NumPy is several times faster on.
    images = ((rows - np.tile(MEAN, SIDE)) * np.tile(SCALE, SIDE)).reshape(batch["image"].shape)
    return jax.device_put({**batch, "image": images})


def plain_grain(examples: list[Any], *, augment: bool) -> Iterator[Any]:
    dataset = grain.MapDataset.source(examples).seed(0).shuffle().repeat()
    dataset = (dataset.random_map(cropped_and_flipped) if augment else dataset).batch(BATCH)
    return iter(dataset.map(normalized).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


def microseconds(batches: Iterator[Any], steps: int) -> float:
    """Of CPU in all threads, for an example. A prefetcher is at rest, and so equally far ahead, at both ends."""
    start = time.process_time()
    for _ in range(steps):
        jax.block_until_ready(next(batches))
    while True:
        used = time.process_time()
        time.sleep(0.1)
        if time.process_time() - used < 0.002:
            return (used - start) / (steps * BATCH) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    cv2.setNumThreads(0)
    pixels = np.random.default_rng(0).integers(0, 256, (RECORDS, SIDE, SIDE, 3), np.uint8)
    examples = [{"image": image, "label": number % 10} for number, image in enumerate(pixels)]
    recipe = jaxinput.recipes.Classification(image_size=SIDE)
    streams = {
        "jaxinput": iter(jaxinput.Loader(examples, recipe, global_batch_size=BATCH, num_workers=0, num_threads=1)),
        "Grain, the same work": plain_grain(examples, augment=True),
        "Grain, no augmenting": plain_grain(examples, augment=False),
    }
    _, *rounds = (
        {name: microseconds(batches, args.steps) for name, batches in streams.items()} for _ in range(args.rounds + 1)
    )
    for name in streams:
        times, ratio = [each[name] for each in rounds], statistics.median(e["jaxinput"] / e[name] for e in rounds)
        verdict = f"  jaxinput takes {ratio:.2f} x, target {TARGET}: {'met' if ratio <= TARGET else 'MISSED'}"
        spread = f"{min(times):.0f} to {max(times):.0f}"
        print(f"{name:<22}{statistics.median(times):6.1f} µs ({spread}){verdict * (name != 'jaxinput')}")


if __name__ == "__main__":
    main()
