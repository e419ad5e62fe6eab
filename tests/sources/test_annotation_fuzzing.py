"""Damaged annotation files give examples or a DataError, within caps on memory and time.

For a longer run: python -m tests.sources.test_annotation_fuzzing FOLDER ROUNDS
"""

import json
import logging
import random
import re
import resource
import subprocess
import sys
import warnings
from pathlib import Path

import psutil

from jaxinput.errors import DataError
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.source import image_size
from jaxinput.sources.opening import open_source
from tests.sources.loose_files import annotation, coco, image, picture, voc, write

SEGMENTATIONS = [
    [[2, 1, 5, 1, 5, 3]],
    {"size": [20, 40], "counts": [700, 100]},
    {"size": [20, 40], "counts": "Pi0"},
]
ANNOTATIONS = [annotation(id=1, area=2, iscrowd=0, segmentation=value) for value in SEGMENTATIONS]
COCO = coco(
    [image(coco_url="x/a.jpg"), image("b")],
    [*ANNOTATIONS, {**ANNOTATIONS[1], "bbox": None}, {**ANNOTATIONS[0], "bbox": []}],
)
YOLO = {
    "a.txt": "1 0.5 0.5 0.5 0.5\n0 0 0 1 0 1 1\n",
    "data.yaml": 'names: {0: "cat", 1: "dog"}\npath: "."\ntrain: ["."]',
}
SEEDS = [
    ("coco", {"labels.json": json.dumps(COCO)}),
    ("voc", {"a.xml": '<?xml version="1.0" encoding="utf-8"?>' + voc(("cat", 1, 2, 3, 4), filename="a.jpg")}),
    ("yolo", YOLO),
]
TOKENS = [
    *b'null true [] {} [[1]] [1,2] "" "x" "\\u0000" "\\ud800" "../.."'.split(),
    *b"-1 0 0.5 1e308 -1e308 1e999 NaN nan inf".split(),
    *b'2147483648 " \\ , : [ ] { } < > & * # ! \xff \x00 \xff\xfe'.split(),
    b"9" * 30,
    b"9" * 400,
    b"9" * 5000,
    b"[" * 3000 + b"]" * 3000,
    b"",
]
VALUE = re.compile(rb'"[^"]*"(?!:)|[-\d.]+|\[[^][]*\]|null')


def damaged(data, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        values = [match.span() for match in VALUE.finditer(data)]
        start = rng.randrange(len(data) + 1)
        start, end = (
            rng.choice(values) if values and rng.random() < 0.8 else (start, start + rng.choice([0, 1, 9, 999]))
        )
        data = data[:start] + rng.choice(TOKENS) + data[end:]
    return data


def read_all(folder, format):
    source = open_source(folder, format=format)
    assert len(source.image_sizes()) == len(source.instance_counts()) == len(source)
    source.instance_classes()
    for example in source:
        assert example["boxes"].shape == (len(example["classes"]), 4) and (example["classes"] > 0).all()
        for mask in example.get("masks", ()):
            decode_mask(mask, *image_size(example))


def fuzz(folder, rounds):
    logging.disable()
    for format, files in SEEDS:
        read_all(write(folder / format, {**files, "a.jpg": picture()}), format)
    warnings.simplefilter("error", RuntimeWarning)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
    read = 0
    for seed in range(rounds):
        rng = random.Random(seed)
        format, files = rng.choices(SEEDS, [3, 1, 2])[0]
        name = rng.choice(list(files))
        write(folder / format, {**files, name: damaged(files[name].encode(), rng)})
        try:
            read_all(folder / format, format)
            read += 1
        except DataError:
            pass
        except Exception as error:
            error.add_note(f"Seed {seed}: {(folder / format / name).read_bytes()!r:.2000}")
            raise
    return read


def test_damaged_files_give_examples_or_a_data_error(tmp_path):
    command = [sys.executable, "-m", "tests.sources.test_annotation_fuzzing", tmp_path, "500"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    assert 25 < int(result.stdout) < 475


if __name__ == "__main__":
    print(fuzz(Path(sys.argv[1]), int(sys.argv[2])))
