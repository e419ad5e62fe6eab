"""HDF5 video: training throughput against a plain h5py and NumPy loop, and memory against the file's size.

    python benchmarks/video.py [--clips 1024] [--compression gzip]

Both contestants shuffle, read a clip of 16 x 128 x 171 x 3 bytes, crop it at random to 112 x 112, flip half of the
clips and divide by 255. jaxinput is timed up to ready `jax.Array`s, and the loop only up to NumPy batches. Rounds
alternate, and the file is in the page cache for both. Memory is the peak of a fresh process over equal runs.
"""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import h5py
import numpy as np
import psutil

import jaxinput
from jaxinput.measuring.rates import loader_rate

CLIP = (16, 128, 171, 3)
CROP = 112
BATCH_SIZE = 16
MEGABYTE = 10**6


def write_clips(path: Path, count: int, compression: str | None) -> Path:
    clip = np.random.default_rng(0).integers(0, 16, CLIP, np.uint8)
    with h5py.File(path, "w") as file:
        chunks = (1, *CLIP) if compression else None
        images = file.create_dataset("images", (count, *CLIP), np.uint8, chunks=chunks, compression=compression)
        for number in range(count):
            images[number] = clip + number % 240
        file["labels"] = np.arange(count) % 101
    return path


def plain_batches(path: Path) -> Generator[Any, None, None]:
    rng = np.random.default_rng(0)
    with h5py.File(path) as file:
        images, labels = file["images"], file["labels"][:]
        videos = np.empty((BATCH_SIZE, CLIP[0], CROP, CROP, 3), np.float32)
        while True:
            order = rng.permutation(len(labels))
            for records in order[: len(order) - len(order) % BATCH_SIZE].reshape(-1, BATCH_SIZE):
                for video, record in zip(videos, records, strict=True):
                    top, left = rng.integers(CLIP[1] - CROP + 1), rng.integers(CLIP[2] - CROP + 1)
                    clip = images[record][:, top : top + CROP, left : left + CROP]
                    np.divide(clip[:, :, ::-1] if rng.random() < 0.5 else clip, np.float32(255), out=video)
                yield videos, labels[records]


def clips_per_second(batches: Iterator[Any], seconds: float) -> float:
    """The first part of the round only warms up."""
    for duration in (seconds / 4, seconds):
        start, clips = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < duration:
            next(batches)
            clips += BATCH_SIZE
    return clips / elapsed


def loader(path: Path, **options: Any) -> jaxinput.Loader:
    return jaxinput.load("video_clips", data=path, global_batch_size=BATCH_SIZE, **options)


def peak_memory(path: Path, steps: int) -> int:
    """Resident bytes of this process and its workers."""
    process, peak = psutil.Process(), 0
    with iter(loader(path, max_steps=steps)) as batches:
        for _ in batches:
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
    return peak


@click.command(help=__doc__)
@click.option("--clips", type=click.IntRange(8 * BATCH_SIZE), default=1024, help="Clips in the file, a megabyte each.")
@click.option("--compression", type=click.Choice(["gzip", "lzf"]), help="With one clip in each chunk.")
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--seconds", type=click.FloatRange(0.1), default=4.0, help="The length of a round.")
def main(clips: int, compression: str | None, rounds: int, seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (write_clips(Path(folder, f"{count}.h5"), count, compression) for count in (clips // 8, clips))
        ours, theirs, plain = [], [], plain_batches(large)
        for _ in range(rounds):
            with iter(loader(large)) as batches:  # Closed between rounds, so that it cannot work in the other's.
                ours.append(loader_rate(batches, seconds))
            theirs.append(clips_per_second(plain, seconds))
        plain.close()
        for name, rates in (("jaxinput", ours), ("h5py and NumPy", theirs)):
            click.echo(f"{name:15}{statistics.median(rates):7.0f} clips/s  ({min(rates):.0f} to {max(rates):.0f})")
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        click.echo(f"Ratio {ratio:.2f}; the target is 1.")

        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for path in small, large:
                peak = pool.submit(peak_memory, path, 2 * clips // BATCH_SIZE).result()
                click.echo(f"A file of {path.stat().st_size // MEGABYTE:5} MB: peak memory {peak // MEGABYTE} MB")


if __name__ == "__main__":
    main()
