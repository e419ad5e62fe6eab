"""Tar and Parquet against TFRecord and against their own libraries, and what large views, tars and videos cost.

python benchmarks/formats.py rates FOLDER_OF_JPEGS     (needs pyarrow, datasets and webdataset)
python benchmarks/formats.py scale                     (needs av)
"""

import io
import itertools
import multiprocessing
import os
import pickle
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

BATCH, SECONDS, ROUNDS = 64, 2.0, 3
CORES = len(os.sched_getaffinity(0))


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def rate(batches: Iterator[Any]) -> float:
    for _ in range(8):  # What was prefetched does not count.
        next(batches)
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        next(batches)
        count += BATCH
    return count / (time.perf_counter() - start)


def write_tar(path: Path, members: Any) -> None:
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def peer_batches(name: str, folder: Path) -> Iterator[np.ndarray]:
    """The peer's shuffled reading, with Pillow for what `Classification` does: crop, resize, flip and normalise."""
    if name == "webdataset":
        import webdataset

        samples = webdataset.WebDataset(str(folder / "a.tar"), shardshuffle=False).repeat().shuffle(256)
        images = (Image.open(io.BytesIO(sample["jpg"])) for sample in samples)
    else:
        import datasets

        table = datasets.Dataset.from_parquet(str(folder / "own.parquet"), cache_dir=str(folder / "datasets"))
        images = (row["image"] for seed in itertools.count() for row in table.shuffle(seed, keep_in_memory=True))
    rng, out = np.random.default_rng(0), np.empty((BATCH, 224, 224, 3), np.float32)
    while True:
        for row, image in zip(out, images, strict=False):
            size = np.array(image.size) * np.sqrt(rng.uniform(0.08, 1))
            corner = rng.random(2) * (image.size - size)
            pixels = np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR, (*corner, *(corner + size))))
            np.multiply(pixels[:, :: rng.choice([1, -1])], np.float32(1 / 58), out=row)
            row -= 2
        yield out


def peer_rate(name: str, folder: Path, barrier: Any) -> float:
    next(batches := peer_batches(name, folder))
    barrier.wait()
    return rate(batches)


def rates(folder: Path, pictures: Path) -> None:
    import datasets
    import pyarrow.parquet

    import jaxinput
    from jaxinput.sources.formats.records import tf_example, tfrecord

    files = [file.read_bytes() for file in sorted(pictures.glob("*.jpg"))]
    rows = [{"image": data, "label": number % 10} for number, data in enumerate(files)]
    (folder / "a.tfrecord").write_bytes(b"".join(tfrecord.framed(tf_example.serialise_example(row)) for row in rows))
    members = (((f"{n}.jpg", row["image"]), (f"{n}.cls", b"%d" % row["label"])) for n, row in enumerate(rows))
    write_tar(folder / "a.tar", itertools.chain(*members))
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    table.to_parquet(folder / "own.parquet", batch_size=100)
    pyarrow.parquet.write_table(table.data.table, folder / "snappy.parquet", compression="snappy", row_group_size=100)

    results: dict[str, list[float]] = {}
    for _, name in itertools.product(range(ROUNDS), ("a.tfrecord", "a.tar", "own.parquet", "snappy.parquet")):
        source = jaxinput.open_source(folder / name)
        with iter(jaxinput.Loader(source, jaxinput.recipes.Classification(), global_batch_size=BATCH)) as batches:
            results.setdefault(name, []).append(rate(batches))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(CORES) as pool:
        for name in ("webdataset", "datasets"):  # One process a core, whose batches need not even be gathered.
            results[name] = [sum(pool.starmap(peer_rate, [(name, folder, manager.Barrier(CORES))] * CORES, 1))]
    for name, own in results.items():
        ratio = statistics.median(own) / statistics.median(results["a.tfrecord"])
        print(f"{name:15} {statistics.median(own):6.0f} images/s  {ratio:.2f} of TFRecord  {np.round(own)}")


def scale(folder: Path) -> None:
    import av

    import jaxinput

    write_tar(folder / "one.tar", [("00000000.cls", b"")])
    header = np.frombuffer((folder / "one.tar").read_bytes()[:512], np.uint8)
    jpeg = np.frombuffer(b".jpg", np.uint8)
    for shard in range(10):
        blocks = np.tile(header, (10**6, 1))
        blocks[:, :8] = (shard * 10**6 + np.arange(10**6))[:, None] // 10 ** np.arange(7, -1, -1) % 10 + ord("0")
        blocks[:, 8:12], blocks[:, 148:156] = jpeg, ord(" ")
        sums = blocks[:, :12].sum(axis=1, dtype=np.int64) + int(blocks[0, 12:].sum())
        blocks[:, 148:154], blocks[:, 154] = sums[:, None] // 8 ** np.arange(5, -1, -1) % 8 + ord("0"), 0
        with open(folder / f"{shard}.tar", "wb") as file:
            file.writelines([blocks.data, bytes(1024)])
    for last in (0, 9):
        seconds, source = timed(lambda last=last: jaxinput.open_source(f"{folder}/{{0..{last}}}.tar"))
        print(f"Indexing {len(source):,} members: {seconds:.1f} s")
    labelled = jaxinput.as_source(
        {"label": np.arange(len(source), dtype=np.int32) % 10}, class_names=list("abcdefghij")
    )
    shuffled = np.random.default_rng(0).permutation(len(source))
    views = {
        "split": (source, lambda: source.split({"train": 0.8, "val": 0.2})["train"]),
        "slice": (source, lambda: source[::2]),
        "select, shuffled": (source, lambda: source.select(shuffled)),
        "filter(classes=)": (labelled, lambda: labelled.filter(classes=list("abc"))),
        "map_classes": (labelled, lambda: labelled.map_classes({"a": "x", "b": "x", "c": "y"})),
    }
    for name, (parent, make) in views.items():
        seconds, view = timed(make)
        print(
            f"{name:17} {seconds:.2f} s, {(len(pickle.dumps(view)) - len(pickle.dumps(parent))) / 1e6:.2f} MB a worker"
        )

    for count in (250, 10_000):
        with av.open(str(folder / f"{count}.mp4"), "w") as container:
            options = {"g": "50", "preset": "ultrafast", "bf": "2"}
            stream = container.add_stream("libx264", rate=25, width=160, height=120, options=options)
            pixels = np.random.default_rng(0).integers(0, 64, (120, 160, 3), np.uint8)
            for number in range(count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, number, 1), format="rgb24")))
            container.mux(stream.encode())
        video = jaxinput.open_source(folder / f"{count}.mp4")[0]["video"]
        seconds = min(timed(lambda video=video: video[-30:-14])[0] for _ in range(10))
        print(f"16 frames near the end of {count:,}: {seconds * 1000:.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        os.environ["JAXINPUT_CACHE"] = f"{top}/cache"
        rates(Path(top), Path(sys.argv[2])) if sys.argv[1] == "rates" else scale(Path(top))
