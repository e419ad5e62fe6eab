"""Damaged files of each further format give examples or an error of ours, within caps on memory and time.

For a longer run: python -m tests.sources.test_format_fuzzing FOLDER ROUNDS [FILE...]
"""

import base64
import collections
import gzip
import json
import logging
import random
import re
import resource
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest

from jaxinput import ConfigError, DataError, open_source
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.source import image_size
from tests.sources.loose_files import encode, picture, write
from tests.sources.test_annotation_fuzzing import damaged
from tests.sources.test_shards import packed, zipped
from tests.sources.test_video_files import encoded

CVAT = """<annotations><meta><project><labels><label><name>cup</name></label><label><name>rim</name><parent>cup</parent>
</label></labels></project></meta><image name="a.jpg" subset="train" width="40" height="20">
<box label="cup" xtl="10" ytl="5" xbr="30" ybr="15" rotation="20"/><ellipse label="cup" cx="9" cy="9" rx="3" ry="2"/>
<polygon label="cup" points="1,1;9,1;9,9" group_id="1"/><polygon label="cup" points="11,1;19,1;19,9" group_id="1"/>
<mask label="cup" rle="1, 2, 3" left="4" top="2" width="3" height="2"/>
<skeleton label="cup"><points label="rim" points="3,4" occluded="1"/></skeleton></image></annotations>"""
SHAPES = [
    {"label": "cup", "points": points, "shape_type": kind, "group_id": group}
    for kind, points, group in [
        ("rectangle", [[30, 5], [10, 15]], None),
        ("circle", [[9, 9], [9, 12]], 1),
        ("polygon", [[1, 1], [9, 1], [9, 9]], 1),
        ("rotation", [[1, 1], [9, 1], [9, 9], [1, 9]], None),
    ]
]
LABELME = {"shapes": SHAPES, "flags": {"x": False}, "imagePath": "a.jpg", "imageHeight": 20, "imageWidth": 40}
OBJECTS = {"bbox": [[1, 2, 3, 4]], "category": [1], "area": [12], "iscrowd": [0]}
VALUE = re.compile(r'(?<![\w.])-?[\d.]++|(?<=")[\w./]++(?="(?!:))|cup')
WORDS = [*map(str, (0, -1, 1, 0.5, -0.5, 40, 41, 1e8, -1e8, 1e308, 2**31)), "1e999", "NaN", "1,2", "null", "../x"]
WORDS += ["\0", "\u0663", "\u00b2", "", " ", "9" * 19, "9" * 400, "9" * 5000]
MAP = encode(np.eye(20, 40, dtype=np.uint8), "PNG")
PICTURE = {"a.jpg": picture()}
MAPS = {"images/a.jpg": picture(), "masks/a.png": MAP}


def parquet():
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist([{"image": {"bytes": picture(2, 2)}, "objects": OBJECTS, "id": 7, "text": "x"}])
    features = {"info": {"features": {"objects": {"category": {"_type": "ClassLabel", "names": ["a", "b"]}}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(table, file := pyarrow.BufferOutputStream(), compression="none")
    return file.getvalue().to_pybytes()


def seeds():
    """Each file to damage, with its content, its format and the other files."""
    members = [("é" * 60 + ".jpg", picture()), ("b.jpg", picture()), ("b.cls", b"3"), ("b.mask.png", MAP)]
    tar = packed([*members, ("b.json", b'{"label": 1, "caption": "x"}'), ("b.txt.gz", gzip.compress(b"x", mtime=0))])
    embedded = {**LABELME, "imageData": base64.b64encode(picture(2, 2)).decode(), "imageHeight": 2, "imageWidth": 2}
    video = {"a.mp4": encoded(3)}
    return {
        "a.csv": ("filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,40,20,1,10,5,30,15\n", "csv", PICTURE),
        "keras.csv": ("a.jpg,10,5,30,15,cup\na.jpg,,,,,\n", "csv", PICTURE),
        "open.csv": ('ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,"/m/1",0.1,0.5,0,1,1\n', "csv", PICTURE),
        "a.xml": (CVAT, "cvat", PICTURE),
        "a.json": (json.dumps(LABELME), "labelme", PICTURE),
        "embedded.json": (json.dumps(embedded), "labelme", {}),
        "a.txt": ("gsd:0.1\n10 5 30 5 30 15 10 15 cup 0\n1 1 9 1 9 9 1 9 ship 1\n", "dota", PICTURE),
        "metadata.jsonl": (json.dumps({"file_name": "a.jpg", "id": 1, "objects": OBJECTS}), "huggingface", PICTURE),
        "metadata.csv": ('file_name,label,text,mask_file_name\nimages/a.jpg,1,"x",masks/a.png', "huggingface", MAPS),
        "classes.txt": ('0 "sky"\n1 "sea"\n', "label_maps", MAPS),
        "class_dict.csv": ('name,r,g,b\n"sky",0,0,0\n"sea",1,1,1\n"ice",9,9,9\n', "label_maps", MAPS),
        "masks/a.png": (MAP, "label_maps", MAPS),
        "train.txt": ('a.mp4 0\n"a.mp4" 12\n', "video", video),
        "train.csv": ('path,label\n"a.mp4","run"\na.mp4,"walk"\n', "video", video),
        "a.mp4": (video["a.mp4"], "video", {}),
        "a.mkv": (encoded(3, "matroska"), "video", {}),
        "a.avi": (encoded(3, "avi", "mpeg4"), "video", {}),
        "a.tar": (tar, "webdataset", {}),
        "a.tgz": (gzip.compress(tar, mtime=0), "webdataset", {}),
        "a.zip": (zipped({"x/a.jpg": picture(2, 2), "y/é.jpg": picture(2, 2)}), None, {}),
        "a.parquet": (parquet(), "huggingface", {}),
    }  # fmt: skip


def with_other_words(text, rng):
    """Mostly keeps the syntax, so that odd values reach the code behind the parser."""
    if rng.random() < 0.3:
        return damaged(text.encode(), rng)
    for _ in range(rng.choice([1, 1, 2])):
        start, end = rng.choice([match.span() for match in VALUE.finditer(text)] or [(0, 0)])
        text = text[:start] + rng.choice(WORDS) + text[end:]
    return text


def with_other_bytes(data, rng):
    data = bytearray(data)
    places = [at for at, value in enumerate(data) if value or at % 16 == 0]
    for at in rng.choices(places, k=rng.choice([1, 1, 2, 8])):
        data[at] = rng.choice([0, 255, 128, rng.randrange(256), rng.choice(b"0123456789"), data[at] ^ 1])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def with_checksums(tar):
    """So that damage to a header reaches the code behind its checksum."""
    data = bytearray(tar)
    for at in (at for at in range(0, len(data) - 511, 512) if data[at + 257 : at + 262] == b"ustar"):
        data[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148] + data[at + 156 : at + 512]) + 256)
    return bytes(data)


def read_all(path, format):
    source = open_source(path, format=format)
    assert len(source.image_sizes()) == len(source) and source.fingerprint
    source.instance_classes(), source.split({"all": 1})
    for example in source:
        if "boxes" in example:
            assert example["boxes"].shape == (len(example["classes"]), 4) and (example["classes"] > 0).all()
        for mask in example.get("masks", ()):
            decode_mask(mask, *image_size(example))
        assert all(
            np.asarray(example[key]).shape == example[key].shape for key in example.keys() & {"label_map", "video"}
        )


def fuzz(folder, rounds, names=()):
    """How many of each file's versions were read."""
    logging.disable()
    cases, read = {name: case for name, case in seeds().items() if not names or name in names}, collections.Counter()

    def attempt(name, content):
        _, format, others = cases[name]
        top = write(folder / name.replace(".", "_"), {**others, name: content})
        read_all(top if format else top / name, format)

    for name, (content, _, _) in cases.items():
        attempt(name, content)
    warnings.simplefilter("error", RuntimeWarning)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
    for name, (content, _, _) in cases.items():
        for seed in range(rounds):
            rng = random.Random(f"{name} {seed}")
            data = with_other_words(content, rng) if isinstance(content, str) else with_other_bytes(content, rng)
            try:
                attempt(name, with_checksums(data) if name == "a.tar" and seed % 4 else data)
                read[name] += 1
            except (DataError, ConfigError):
                pass
            except Exception as error:
                error.add_note(f"{name}, seed {seed}: {data!r:.1000}")
                raise
    return read


def test_damaged_files_give_examples_or_an_error_of_ours(tmp_path):
    pytest.importorskip("pyarrow")
    command = [sys.executable, "-m", "tests.sources.test_format_fuzzing", tmp_path, "15"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    assert 50 < sum(json.loads(result.stdout).values()) < 250


if __name__ == "__main__":
    print(json.dumps(fuzz(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])))
