"""Writes a COCO dataset as the TFRecord files and class folders that the peers and jaxinput all read.

DIR/garden/bin/python benchmarks/peers/make_records.py instances.json images/ DIR/data
"""

import argparse
import io
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image
from pycocotools.coco import COCO
from rounds import BOX_RECORDS, CLASS_FOLDERS, DALI_INDEX, MASK_RECORDS

FRAME_BYTES = 16  # Around each record: its length and two checksums.


def _bytes(values: list[bytes]) -> tf.train.Feature:
    return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))


def _floats(values: Any) -> tf.train.Feature:
    return tf.train.Feature(float_list=tf.train.FloatList(value=values))


def _ints(values: list[int]) -> tf.train.Feature:
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def _png(mask: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(mask)).save(buffer, format="PNG")
    return buffer.getvalue()


def _serialize(features: dict[str, tf.train.Feature]) -> bytes:
    return tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString(deterministic=True)


def detection_features(image: dict, objects: list[dict], folder: Path) -> dict[str, tf.train.Feature]:
    x, y, width, height = np.reshape([each["bbox"] for each in objects], (-1, 4)).T
    return {
        "image/encoded": _bytes([(folder / image["file_name"]).read_bytes()]),
        "image/format": _bytes([b"jpeg"]),
        "image/filename": _bytes([image["file_name"].encode()]),
        "image/source_id": _bytes([str(image["id"]).encode()]),
        "image/height": _ints([image["height"]]),
        "image/width": _ints([image["width"]]),
        "image/object/bbox/xmin": _floats(np.clip(x / image["width"], 0, 1)),
        "image/object/bbox/xmax": _floats(np.clip((x + width) / image["width"], 0, 1)),
        "image/object/bbox/ymin": _floats(np.clip(y / image["height"], 0, 1)),
        "image/object/bbox/ymax": _floats(np.clip((y + height) / image["height"], 0, 1)),
        "image/object/class/label": _ints([each["category_id"] for each in objects]),
        "image/object/is_crowd": _ints([each["iscrowd"] for each in objects]),
        "image/object/area": _floats([each["area"] for each in objects]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO instances file")
    parser.add_argument("images", type=Path, help="the folder of its JPEG files")
    parser.add_argument("output", type=Path, help="the folder to write to")
    args = parser.parse_args()

    coco = COCO(args.annotations)
    args.output.mkdir(parents=True, exist_ok=True)
    offset = 0
    with (
        tf.io.TFRecordWriter(str(args.output / BOX_RECORDS)) as boxes,
        tf.io.TFRecordWriter(str(args.output / MASK_RECORDS)) as masks,
        open(args.output / DALI_INDEX, "w") as index,
    ):
        for number, image in enumerate(coco.dataset["images"]):
            objects = coco.imgToAnns[image["id"]]
            features = detection_features(image, objects, args.images)
            record = _serialize(features)
            boxes.write(record)
            print(offset, len(record) + FRAME_BYTES, file=index)
            offset += len(record) + FRAME_BYTES
            if all(each.get("segmentation") for each in objects):
                features["image/object/mask"] = _bytes([_png(coco.annToMask(each)) for each in objects])
                masks.write(_serialize(features))
            folder = args.output / CLASS_FOLDERS / f"class{number % 10}"
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(args.images / image["file_name"], folder / f"{number}.jpg")
    print(f"Wrote {len(coco.imgs)} images to {args.output}")


if __name__ == "__main__":
    main()
