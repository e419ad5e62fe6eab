"""Real datasets, against their own files as plain parsers read them."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from jaxinput.errors import DataError
from jaxinput.ops import codecs
from jaxinput.sources.opening import open_source


def assert_objects(source, index, names, corners):
    example = source[index]
    assert [source.class_names[value] for value in example["classes"]] == names
    np.testing.assert_allclose(example["boxes"][:, [1, 0, 3, 2]], np.reshape(corners, (-1, 4)), rtol=1e-7, atol=1e-9)
    return example


@pytest.mark.parametrize(
    ("folder", "split", "file", "images"),
    [
        ("coco", None, "instances.json", 335),
        ("foreign/lvis", "lvis_val_6", "lvis_val_6.json", 6),
        ("foreign/coco_exports/labelme", None, "annotations.json", 3),
        ("foreign/coco_exports/datumaro", "train", "annotations/instances_train.json", 1),
        ("foreign/coco_exports/datumaro", "val", "annotations/instances_val.json", 1),
        ("foreign/coco_exports/roboflow_sharks", "train", "train/_annotations.coco.json", 7),
        ("foreign/coco_exports/roboflow_sharks", "val", "valid/_annotations.coco.json", 2),
        ("foreign/coco_exports/roboflow_sharks", "test", "test/_annotations.coco.json", 1),
    ],
)
def test_coco(shared, folder, split, file, images):
    source = open_source(shared / "data" / folder, split=split)
    content = json.loads((shared / "data" / folder / file).read_text())
    names = {category["id"]: category["name"] for category in content["categories"]}
    assert len(source) == len(content["images"]) == images and not source.category_ids
    for index, image in enumerate(content["images"]):
        own = [item for item in content["annotations"] if item["image_id"] == image["id"]]
        corners = [(x, y, x + width, y + height) for x, y, width, height in (item["bbox"] for item in own)]
        example = assert_objects(source, index, [names[item["category_id"]] for item in own], corners)
        assert source.id_at(index) == image["id"]
        assert example["is_crowd"].tolist() == [bool(item.get("iscrowd")) for item in own]
        np.testing.assert_array_equal(example["areas"], np.float32([item["area"] for item in own]))
        masks = example.get("masks", [None] * len(own))
        assert [json.loads(mask or "[]") for mask in masks] == [item["segmentation"] for item in own]


def test_two_lvis_files_are_a_real_ambiguity(shared):
    with pytest.raises(DataError, match="'lvis_val_100', 'lvis_val_6'"):
        open_source(shared / "data/foreign/lvis")


@pytest.mark.parametrize(
    ("name", "images"),
    [("voc2012", 2), ("labelimg_raccoon", 11), ("bccd", 8), ("labelme", 3), ("roboflow_chess", 4)],
)
def test_voc(shared, name, images):
    folder = shared / "data/foreign/voc" / name
    source, files = open_source(folder), sorted(folder.rglob("*.xml"))
    assert len(source) == len(files) == images
    for index, file in enumerate(files):
        objects = ElementTree.parse(file).findall("object")
        corners = [
            [float(item.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")] for item in objects
        ]
        example = assert_objects(source, index, [item.findtext("name") for item in objects], corners)
        assert (
            example["image"]
            == next(path for path in folder.rglob("*.jpg") if path.stem.lower() == file.stem.lower()).read_bytes()
        )


@pytest.mark.parametrize(
    ("name", "splits", "images", "objects"),
    [
        ("coco8", ["train", "val"], 8, 30),
        ("coco8-seg", ["train", "val"], 8, 30),
        ("roboflow_sharks", ["train", "val", "test"], 10, 60),
    ],
)
def test_yolo(shared, name, splits, images, objects):
    folder = shared / "data/foreign/yolo" / name
    sources = [open_source(folder, split=split) for split in splits]
    assert sum(map(len, sources)) == images
    assert sum(source.instance_counts().sum() for source in sources) == objects
    for source in sources:
        for index in range(len(source)):
            size = Image.open(next(folder.rglob(f"{source.id_at(index)}.jpg"))).size
            names, corners = [], []
            for line in next(folder.rglob(f"{source.id_at(index)}.txt")).read_text().splitlines():
                points = np.array(line.split()[1:], float).reshape(-1, 2) * size
                points = points[0] + np.outer([-0.5, 0.5], points[1]) if len(points) == 2 else points
                names.append(source.class_names[int(line.split()[0]) + 1])
                corners.append([*points.min(axis=0), *points.max(axis=0)])
            assert_objects(source, index, names, corners)
    assert sources[0].class_names[1] == ("fish" if "sharks" in name else "person")


def test_image_folders(shared):
    source = open_source(shared / "data/foreign/imagefolder/dali")
    assert (len(source), len(source.class_names), len(np.unique(source.image_sizes(), axis=0))) == (
        32,
        14,
        21,
    )
    assert all(source.id_at(n).startswith(f"{source.class_names[source[n]['label']]}/") for n in range(32))
    assert len(open_source(shared / "data/foreign/images/pillow")) == 21


def test_every_exif_orientation_gives_the_same_portrait(shared):
    source = open_source(shared / "data/foreign/images/exif")
    assert source.image_sizes().tolist() == [[1800, 1200]] * 8
    small = [codecs.decode(item["image"], orientation=item.get("orientation", 1), min_size=(1, 1)) for item in source]
    assert max(np.abs(pixels - small[0].astype(int)).mean() for pixels in small) < 3
