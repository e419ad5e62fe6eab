"""Indexes a generated COCO annotation file of a given multiple of COCO's size, and reports time and memory.

    python benchmarks/large_index.py --scale 10

Each measurement runs in a fresh process. Linearity is judged against a file a tenth of the size. The files go
to a temporary folder, which needs about 0.9 GB for each multiple and is removed at the end.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import simplejpeg

from jaxinput.sources.opening import open_source

IMAGES, BOXES = 120_000, 860_000
HEIGHT, WIDTH = 480, 640
DISTINCT_FILES = 1000
WORKER_READS = 50_000


def write_dataset(folder: Path, scale: float) -> Path:
    """Like COCO's own file: polygons of 30 points on average, in no image order, and the categories last."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    picture = simplejpeg.encode_jpeg(np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    for number in range(DISTINCT_FILES):
        (folder / "images" / f"{number:012}.jpg").write_bytes(picture)
    shapes = [_shape(rng) for _ in range(5000)]
    images, boxes = round(IMAGES * scale), round(BOXES * scale)
    path = folder / "instances.json"
    with path.open("w") as file:
        file.write('{"images": [')
        file.writelines(
            f'{"," if i else ""}{{"license": 1, "file_name": "{i % DISTINCT_FILES:012}.jpg", "coco_url": '
            f'"http://images.example.org/train/{i:012}.jpg", "height": {HEIGHT}, "width": {WIDTH}, '
            f'"date_captured": "2013-11-14 11:18:45", "id": {i + 1}}}'
            for i in range(images)
        )
        file.write('], "annotations": [')
        file.writelines(
            f'{"," if i else ""}{{{shapes[i % len(shapes)]}, "image_id": {owner + 1}, "id": {i + 1}}}'
            for i, owner in enumerate(rng.integers(images, size=boxes))
        )
        file.write(f'], "categories": {json.dumps([{"id": i, "name": f"c{i}"} for i in range(1, 81)])}}}')
    return path


def _shape(rng: np.random.Generator) -> str:
    angles = np.sort(rng.uniform(0, 2 * np.pi, 4 + rng.geometric(1 / 26)))
    centre = rng.uniform((100, 100), (WIDTH - 100, HEIGHT - 100))
    points = (centre + rng.uniform(10, 100) * np.stack([np.cos(angles), np.sin(angles)], axis=1)).round(2)
    corner, size = points.min(axis=0), np.ptp(points, axis=0).round(2)
    shape = {
        "segmentation": [points.ravel().tolist()],
        "area": size.prod() * 0.7,
        "iscrowd": 0,
        "bbox": [*corner, *size],
        "category_id": int(rng.integers(1, 81)),
    }
    return json.dumps(shape, separators=(",", ":"))[1:-1]


def open_once(path: Path, warm_up: Path | None = None) -> dict[str, Any]:
    if warm_up:  # Loading the kernel is a fixed cost, which would flatter the larger file.
        open_source(warm_up)
    wall, cpu = time.perf_counter(), time.process_time()
    source = open_source(path)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"wall": wall, "cpu": cpu, "peak": peak, "pickled": pickle.dumps(source)}


def worker_memory(pickled: bytes) -> int:
    """The private memory that a worker gains by receiving the source and reading from all over it."""
    before = _private_memory()
    source = pickle.loads(pickled)
    for index in np.random.default_rng(0).integers(len(source), size=WORKER_READS):
        source[index]
    return _private_memory() - before


def _private_memory() -> int:
    """Resident memory less the mapped files, whose pages all workers share."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(folder: Path, scale: float) -> float:
    """Prints one size's figures, and returns the CPU seconds that indexing took for each GB."""
    path = write_dataset(folder, scale)
    size = path.stat().st_size / 1e9
    first = in_fresh_process(open_once, path, write_dataset(folder / "warm-up", 0.001))
    again = in_fresh_process(open_once, path)
    private = in_fresh_process(worker_memory, again["pickled"])
    print(
        f"{round(IMAGES * scale):,} images, {round(BOXES * scale):,} boxes, {size:.2f} GB\n"
        f"  index   {first['wall']:.1f} s ({first['cpu']:.1f} s of CPU), peak {first['peak'] / 1e9:.2f} GB\n"
        f"  reopen  {again['wall']:.2f} s ({again['cpu']:.2f} s of CPU)\n"
        f"  worker  {private / 1e6:+.1f} MB private",
        flush=True,
    )
    return first["cpu"] / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiple of COCO's size")
    parser.add_argument("--folder", help="where to make the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        os.environ["JAXINPUT_CACHE"] = str(folder / "cache")
        small, large = measure(folder / "small", options.scale / 10), measure(folder / "large", options.scale)
    print(f"CPU time per GB at ten times the size: {large / small:.2f} times as much (1 is linear)")


if __name__ == "__main__":
    main()
