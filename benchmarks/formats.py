"""Tar and Parquet against TFRecord and against their own libraries, and what large views, tars and videos cost.

python benchmarks/formats.py rates FOLDER_OF_JPEGS     (needs pyarrow, datasets and webdataset)
python benchmarks/formats.py scale [views] [video]     (needs av, and 6 GB of disk for the views)
"""

import contextlib
import io
import itertools
import multiprocessing
import os
import random
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(HF_DATASETS_DISABLE_PROGRESS_BARS="1")

BATCH, SECONDS, ROUNDS, COPIES = 32, 2.0, 5, 2
#: More batches than a loader holds ready when a round starts.
PREFETCHED = 12
#: The rows that workers build before their memory is read.
ROWS = 50_000
PEERS = ("webdataset", "datasets")
CORES = len(os.sched_getaffinity(0))


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def write_tar(path: Path, members: Any) -> None:
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def peer_samples(name: str, folder: Path, worker: int) -> Iterator[tuple[Image.Image, int]]:
    """The peer's shuffled reading of one worker's share, with its usual decoder, Pillow."""
    if name == "webdataset":
        import webdataset

        samples = webdataset.WebDataset(str(folder / f"a-{worker}.tar"), shardshuffle=False).repeat().shuffle(256)
        return ((Image.open(io.BytesIO(sample["jpg"])), int(sample["cls"])) for sample in samples)
    import datasets

    table = datasets.Dataset.from_parquet(str(folder / "own.parquet"), cache_dir=str(folder / f"datasets{worker}"))
    share = table.shard(CORES, worker)
    epochs = (share.shuffle(seed, keep_in_memory=True) for seed in itertools.count())
    return ((row["image"], row["label"]) for epoch in epochs for row in epoch)


def peer_batches(name: str, folder: Path, worker: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The work of `Classification`: a random crop, an antialiased resize, a flip, and normalised float32 pixels."""
    samples, rng = peer_samples(name, folder, worker), random.Random(worker)
    images, labels = np.empty((BATCH, 224, 224 * 3), np.float32), np.empty(BATCH, np.int32)
    scales, means = (np.tile(np.float32(each), 224) for each in ((1 / 58.4, 1 / 57.1, 1 / 57.4), (2.12, 2.04, 1.8)))
    while True:
        for row, (image, label) in zip(range(BATCH), samples, strict=False):
            image = image if image.mode == "RGB" else image.convert("RGB")
            pixels = image.resize((224, 224), Image.Resampling.BILINEAR, random_crop(*image.size, rng))
            pixels = pixels.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else pixels
            np.multiply(np.asarray(pixels).reshape(224, -1), scales, out=images[row])
            images[row] -= means
            labels[row] = label
        yield images, labels


def random_crop(width: int, height: int, rng: random.Random) -> tuple[int, int, int, int]:
    """As torchvision's RandomResizedCrop draws it."""
    for _ in range(10):
        area, ratio = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        across, down = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        if 0 < across <= width and 0 < down <= height:
            left, top = rng.randint(0, width - across), rng.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def serve_peer(name: str, folder: Path, worker: int, connection: Any) -> None:
    """Answers each number of seconds with the images a second."""
    batches = peer_batches(name, folder, worker)
    while seconds := connection.recv():
        next(batches)
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            count += len(next(batches)[1])
        connection.send(count / (time.perf_counter() - start))


def peer_timer(name: str, folder: Path, stack: contextlib.ExitStack) -> Callable[[float], float]:
    """One process a core. Their batches are neither gathered nor placed on a device, which favours the peer."""
    context, connections = multiprocessing.get_context("spawn"), []
    for worker in range(CORES):
        ours, theirs = context.Pipe()
        context.Process(target=serve_peer, args=(name, folder, worker, theirs), daemon=True).start()
        stack.callback(ours.send, 0)
        connections.append(ours)

    def timer(seconds: float) -> float:
        for connection in connections:
            connection.send(seconds)
        return sum(connection.recv() for connection in connections)

    return timer


def own_timer(path: Path, stack: contextlib.ExitStack) -> Callable[[float], float]:
    """Through to ready `jax.Array`s, with workers that stay from round to round."""
    import cases
    import jax

    import jaxinput
    from jaxinput.measuring.rates import loader_rate

    loader = jaxinput.Loader(jaxinput.open_source(path), jaxinput.recipes.Classification(), global_batch_size=BATCH)
    batches = stack.enter_context(iter(loader))

    def timer(seconds: float) -> float:
        for _ in range(PREFETCHED):
            jax.block_until_ready(next(batches))
        rate = loader_rate(batches, seconds)
        cases.wait_until_idle()
        return rate

    return timer


def write_forms(folder: Path, pictures: Path) -> None:
    import datasets
    import pyarrow.parquet

    from jaxinput.sources.formats.records import tf_example, tfrecord

    files = [file.read_bytes() for file in sorted(pictures.glob("*.jpg"))] * COPIES
    rows = [{"image": data, "label": number % 10} for number, data in enumerate(files)]
    (folder / "a.tfrecord").write_bytes(b"".join(tfrecord.framed(tf_example.serialise_example(row)) for row in rows))
    members = [((f"{n}.jpg", row["image"]), (f"{n}.cls", b"%d" % row["label"])) for n, row in enumerate(rows)]
    for worker in range(CORES):
        write_tar(folder / f"a-{worker}.tar", itertools.chain(*members[worker::CORES]))
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    table.to_parquet(folder / "own.parquet", batch_size=100)
    pyarrow.parquet.write_table(table.data.table, folder / "snappy.parquet", compression="snappy", row_group_size=100)


def rates(folder: Path, pictures: Path) -> None:
    write_forms(folder, pictures)
    own = {"TFRecord": "a.tfrecord", "tar": "a-*.tar", "Parquet": "own.parquet", "Snappy Parquet": "snappy.parquet"}
    with contextlib.ExitStack() as stack:
        timers = {name: peer_timer(name, folder, stack) for name in PEERS}
        timers |= {name: own_timer(folder / file, stack) for name, file in own.items()}
        for timer in timers.values():
            timer(0.5)
        order, results = list(timers), {name: np.zeros(ROUNDS) for name in timers}
        for number in range(ROUNDS):
            for name in order[:: -1 if number % 2 else 1]:
                results[name][number] = timers[name](SECONDS)
    print(f"Medians of {ROUNDS} interleaved rounds on {CORES} cores. A ratio is the median of each round's.")
    for name, found in results.items():
        ratios = (f"{np.median(found / results[other]):.2f} x {other}" for other in ("TFRecord", *PEERS))
        print(f"{name:15}{np.median(found):6.0f} images/s  {'  '.join(ratios)}  {found.round()}")


def worker_memory(source: Any) -> np.ndarray:
    """The mean MB of a worker that has built its share of `ROWS` shuffled rows: private, and anonymous."""
    import jaxinput

    loader = jaxinput.Loader(source, [lambda example: {"keys": len(example)}], global_batch_size=1024, num_workers=2)
    with iter(loader) as batches:
        for _ in itertools.islice(batches, ROWS // 1024):
            pass
        workers = [worker for template in psutil.Process().children() for worker in template.children()]
        if len(workers) != 2:
            sys.exit(f"Found {len(workers)} workers, not 2.")
        sizes = [
            (worker.memory_full_info().uss, sum(each.anonymous for each in worker.memory_maps())) for worker in workers
        ]
    return np.mean(sizes, axis=0) / 1e6


def views(folder: Path) -> None:
    import jaxinput

    write_tar(folder / "one.tar", [("00000000.cls", b"")])
    header = np.frombuffer((folder / "one.tar").read_bytes()[:512], np.uint8)
    suffix = np.frombuffer(b".bin", np.uint8)
    for shard in range(10):
        blocks = np.tile(header, (10**6, 1))
        blocks[:, :8] = (shard * 10**6 + np.arange(10**6))[:, None] // 10 ** np.arange(7, -1, -1) % 10 + ord("0")
        blocks[:, 8:12], blocks[:, 148:156] = suffix, ord(" ")
        sums = blocks[:, :12].sum(axis=1, dtype=np.int64) + int(blocks[0, 12:].sum())
        blocks[:, 148:154], blocks[:, 154] = sums[:, None] // 8 ** np.arange(5, -1, -1) % 8 + ord("0"), 0
        with open(folder / f"{shard}.tar", "wb") as file:
            file.writelines([blocks.data, bytes(1024)])
    for last in (0, 9):
        began = time.process_time()
        seconds, source = timed(lambda last=last: jaxinput.open_source(f"{folder}/{{0..{last}}}.tar"))
        print(f"Indexing {len(source):,} members: {seconds:.1f} s, {time.process_time() - began:.1f} s of CPU")
    labelled = jaxinput.as_source(
        {"label": np.arange(len(source), dtype=np.int32) % 10}, class_names=list("abcdefghij")
    )
    shuffled = np.random.default_rng(0).permutation(len(source))
    makers = {
        "split": (source, lambda: source.split({"train": 0.8, "val": 0.2})["train"]),
        "slice": (source, lambda: source[::2]),
        "select, shuffled": (source, lambda: source.select(shuffled)),
        "map": (source, lambda: source.map(dict)),
        "filter(classes=)": (labelled, lambda: labelled.filter(classes=list("abc"))),
        "map_classes": (labelled, lambda: labelled.map_classes({"a": "x", "b": "x", "c": "y"})),
    }
    alone = {id(parent): worker_memory(parent) for parent in (source, labelled)}
    print("A worker without a view, private and anonymous MB:", *(each.round(1) for each in alone.values()))
    for name, (parent, make) in makers.items():
        seconds, view = timed(make)
        private, anonymous = worker_memory(view) - alone[id(parent)]
        print(f"{name:17} {seconds:.2f} s; a worker {private:+.1f} MB private, {anonymous:+.1f} MB anonymous")


def video(folder: Path) -> None:
    import av

    import jaxinput

    pixels = np.random.default_rng(0).integers(0, 64, (120, 160, 3), np.uint8)
    for (suffix, is_open), count in itertools.product((("mp4", 0), ("avi", 1)), (250, 10_000)):
        path = folder / f"{count}.{suffix}"
        with av.open(str(path), "w") as container:
            options = {"g": "50", "preset": "ultrafast", "bf": "2", "x264-params": f"open-gop={is_open}"}
            stream = container.add_stream("libx264", rate=25, width=160, height=120, options=options)
            for number in range(count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, number, 1), format="rgb24")))
            container.mux(stream.encode())
        frames = jaxinput.open_source(path)[0]["video"]
        seconds = min(timed(lambda frames=frames: frames[-30:-14])[0] for _ in range(10))
        print(f"16 frames near the end of {count:,}, {suffix}{' with open groups' * is_open}: {seconds * 1000:.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        os.environ["JAXINPUT_CACHE"] = f"{top}/cache"
        if sys.argv[1] == "rates":
            rates(Path(top), Path(sys.argv[2]))
        else:
            for part in sys.argv[2:] or ("views", "video"):
                {"views": views, "video": video}[part](Path(top))
