"""Writes small record files for tests and benchmarks."""

import collections
import json
import os
import time
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from jaxinput.sources.formats.records.tf_example import serialise_example
from jaxinput.sources.formats.records.tfrecord import framed
from tests.sources.loose_files import encode, picture


def detection(image=None, boxes=((0.25, 0.125, 0.5, 0.75),), classes=(1,), source_id=None, **objects):
    """The features of a detection record. `boxes` are fractions; keywords go under image/object/."""
    corners = np.array(boxes, np.float32).reshape(-1, 4).T
    features = {"image/encoded": picture() if image is None else image}
    features.update(zip((f"image/object/bbox/{c}" for c in ("ymin", "xmin", "ymax", "xmax")), corners, strict=True))
    features["image/object/class/label"] = np.array(classes, np.int64)
    if source_id is not None:
        features["image/source_id"] = str(source_id)
    if "text" in objects:
        objects["class/text"] = objects.pop("text")
    return features | {f"image/object/{key}": value for key, value in objects.items()}


def numbered(count):
    """Detection records whose id and class tell them apart."""
    return [detection(picture(seed=n), classes=[n + 1], source_id=100 + n) for n in range(count)]


def _payloads(records):
    return (record if isinstance(record, bytes) else serialise_example(record) for record in records)


def write_tfrecord(path, records):
    """Writes records, each given as bytes or as a dict of features."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(map(framed, _payloads(records)))
    return path


def write_array_record(path, records, options="group_size:1,uncompressed"):
    from array_record.python.array_record_module import ArrayRecordWriter

    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = ArrayRecordWriter(str(path), options)
    for payload in _payloads(records):
        writer.write(payload)
    writer.close()
    return path


def coco_records(annotations, images, masks=False):
    """A COCO file's images as detection records, with the usual converter's arithmetic and every object."""
    coco = json.loads(Path(annotations).read_text())
    objects = collections.defaultdict(list)
    for annotation in coco["annotations"]:
        objects[annotation["image_id"]].append(annotation)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    for image in coco["images"]:
        own, height, width = objects[image["id"]], image["height"], image["width"]
        xywh = [annotation["bbox"] for annotation in own]
        features = detection(
            (Path(images) / image["file_name"]).read_bytes(),
            boxes=[(y / height, x / width, (y + h) / height, (x + w) / width) for x, y, w, h in xywh],
            classes=[annotation["category_id"] for annotation in own],
            source_id=image["id"],
            text=[names[annotation["category_id"]] for annotation in own],
            is_crowd=np.array([annotation["iscrowd"] for annotation in own], np.int64),
            area=np.array([annotation["area"] for annotation in own], np.float32),
        )
        if masks:
            features["image/object/mask"] = [_png_mask(each["segmentation"], height, width) for each in own]
        yield features | {"image/height": height, "image/width": width, "image/filename": image["file_name"]}


def _png_mask(segmentation, height, width):
    parts = coco_mask.decode(coco_mask.frPyObjects(segmentation, height, width))
    return encode(parts.reshape(height, width, -1).max(axis=2), "PNG", compress_level=1)


def write_later(path, content):
    """Writes a file with a time of its own, even within one tick of the file system's coarse clock."""
    Path(path).write_bytes(content)
    os.utime(path, ns=(time.time_ns(),) * 2)


def flip_byte(path, offset):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= 0x10
    write_later(path, content)


def assert_same_example(actual, expected, ignore=()):
    assert actual.keys() - set(ignore) == expected.keys() - set(ignore)
    for key in expected.keys() - set(ignore):
        if isinstance(expected[key], np.ndarray):
            np.testing.assert_array_equal(actual[key], expected[key], strict=True, err_msg=key)
        else:
            assert actual[key] == expected[key], key
