"""Feeds damaged record datasets to `open_source`, under caps on memory and time.

    python -m tests.sources.fuzz_records FOLDER ROUNDS [SEED]

Exits with 0 if every input gave examples or a DataError, and prints how many did which.
"""

import collections
import gzip
import logging
import os
import random
import resource
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil

from jaxinput import DataError, open_source
from jaxinput.sources.conversion import convert
from jaxinput.sources.formats import converted
from jaxinput.sources.formats.records import array_record, layouts
from jaxinput.sources.formats.records.tf_example import Features, serialise_example
from tests.sources.records import detection, picture, write_array_record, write_tfrecord

HEADROOM = 2 << 30
CPU_SECONDS_AN_INPUT = 10
IMAGE = picture(2, 3, format="PNG")
ODD_BYTES = [b"\xff" * 9, b"\0" * 8, b"\x7f\xff\xff\xff", b"9" * 30, b"-", b"[" * 2000, b"{", b'"', b"null"]
ODD_VALUES = [
    *(
        [],
        [0],
        [-1],
        [1],
        [2**63 - 1],
        [-(2**63)],
        [3, 4],
        [6],
        [0.5],
        [0.5] * 4,
        [np.nan],
        [np.inf] * 4,
        [3e38],
    ),
    *(b"", b"\xff", IMAGE, [IMAGE, IMAGE], b"1" * 5000, b"\0" * 6, np.zeros(0)),
]
ALL_KEYS = [key for keys in layouts.KEYS.values() for key in keys]
RECORDS = [
    detection(IMAGE, source_id=1, is_crowd=[1], area=[2.0], mask=[IMAGE], text=["a"]),
    {"image": IMAGE, "image/id": 1, "objects/bbox": [0.0, 0.0, 1.0, 1.0], "objects/label": [0]},
    {"image/encoded": IMAGE, "image/class/label": 1, "image/class/text": "a"},
    {"image_raw": b"\0" * 6, "height": 2, "width": 3, "label": 0},
    {"audio": [0.5], "pitch": 60, "sample_rate": 8000},
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Half of the changes go near the start, where the headers are.
        at = rng.randrange(min(len(data), rng.choice([300, len(data)])) + 1)
        new = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), rng.choice(ODD_BYTES)])
        data[at : at + rng.choice([len(new), len(new), len(new), 0, 1, 9, len(data)])] = new
    return bytes(data)


def exercise(path):
    source = open_source(path)
    source.numeric_ids(), source.image_sizes(), source.instance_counts(), source.instance_classes()
    assert source.fingerprint
    for index in range(len(source)):
        source.id_at(index)
        example = source[index]
        if "boxes" in example:
            assert example["boxes"].shape == (len(example["classes"]), 4)
            assert (example["classes"] >= 1).all()


class Fuzzer:
    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        plain = write_tfrecord(folder / "seeds/plain", RECORDS[:1] * 3).read_bytes()
        write_tfrecord(folder / "mapped/data.tfrecord", RECORDS[:1])
        (folder / "mapped/map.pbtxt").write_text(
            "item { id: 1 name: 'a' display_name: \"b\" }\nitem { id: 2 name: 'c' }"
        )
        write_tfrecord(folder / "tfds/a-train.tfrecord-00000-of-00001", RECORDS[1:2])
        (folder / "tfds/dataset_info.json").write_text('{"name":"a","splits":[{"name":"train","shardLengths":["1"]}]}')
        (folder / "tfds/features.json").write_text('{"objects":{"label":{"classLabel":{"numClasses":"2"}}}}')
        convert(open_source(folder / "mapped"), folder / "converted")
        self.notes = [*folder.glob("*/*.json"), folder / "mapped/map.pbtxt"]
        options = ("group_size:1,uncompressed", "group_size:1,zstd:1", "group_size:2,snappy")
        arrays = [write_array_record(folder / "seeds/array", RECORDS[:1] * 3, o).read_bytes() for o in options]
        self.containers, self.chunks = (
            [plain, gzip.compress(plain), *arrays],
            [data[64:600] for data in arrays],
        )

    def container(self):
        (self.folder / "file").write_bytes(mutated(self.rng.choice(self.containers), self.rng))
        exercise(self.folder / "file")

    def payload(self):
        payload = serialise_example(self.rng.choice(RECORDS))
        exercise(write_tfrecord(self.folder / "file", self.rng.sample([payload, mutated(payload, self.rng)], 2)))

    def features(self):
        record = self.rng.choice(RECORDS)
        changed = record | {
            self.rng.choice(self.rng.choice([ALL_KEYS, list(record)])): self.rng.choice(ODD_VALUES) for _ in range(2)
        }
        exercise(write_tfrecord(self.folder / "file", self.rng.sample([record, changed], 2)))

    def metadata(self):
        path = self.rng.choice(self.notes)
        original = path.read_bytes()
        try:
            path.write_bytes(mutated(original, self.rng))
            exercise(path.parent)
        finally:
            path.write_bytes(original)

    def chunk(self):
        array_record.payload(mutated(self.rng.choice(self.chunks), self.rng), self.rng.choice([64, 65_500]))

    def converted_record(self):
        example = {
            "image": np.ones((1, 2, 3), np.uint8),
            "boxes": np.ones((1, 4)),
            "classes": [1],
            "x": np.int8(1),
        }
        features = Features(mutated(converted.encode(example, "id"), self.rng))
        layout = layouts.Layout(converted._KEYS)
        layout.identify(features), layout.read(features)


def main(folder, rounds, seed=0):
    os.environ["JAXINPUT_CACHE"] = f"{folder}/cache"
    logging.disable()
    fuzzer, outcomes = Fuzzer(Path(folder), random.Random(int(seed))), collections.Counter()
    warnings.simplefilter("error", RuntimeWarning)
    if sys.platform == "linux":
        cap = psutil.Process().memory_info().vms + HEADROOM
        resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
    for _ in range(int(rounds)):
        for kind in ("container", "payload", "features", "metadata", "chunk", "converted_record"):
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_AN_INPUT)  # Its signal ends the process.
            try:
                getattr(fuzzer, kind)()
                outcomes[f"{kind} read"] += 1
            except DataError:
                outcomes[f"{kind} refused"] += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(dict(sorted(outcomes.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
