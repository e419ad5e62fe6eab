"""Datasets as people keep them, from ../shared/messy, each against its right result."""

import re

import numpy as np
import pytest

from jaxinput import DataError, check, open_source

BOX, CUP_AND_PEN = [5, 10, 15, 30], {1: "cup", 2: "pen"}
FOLDERS = {"label": [0, 1], "names": {0: "cup", 1: "pen"}}


def one(box=BOX, number=1, **more):
    return {"boxes": [[box]], "classes": [[number]], **more}


# A case, its options, and what comes: fields by record, "names", "ids", and a pattern for "notes" or for an "error".
CASES = [
    ("coco-cvat-rotation", {}, one([2, 18, 18, 22])),
    ("coco-gbk", {}, {"names": {1: "杯子"}, "notes": "annotations.json is not in UTF-8"}),
    ("coco-ignore-flag", {}, {"is_crowd": [[False, False]], "notes": "ignore_as_crowd=True"}),
    ("coco-ignore-flag", {"ignore_as_crowd": True}, {"is_crowd": [[False, True]]}),
    ("coco-name-case", {}, one()),
    ("coco-percent-encoded-name", {}, one()),
    ("coco-split-lacks-class-zero", {"split": "val"}, one(number=2, names=CUP_AND_PEN, notes="train/coco.json")),
    ("darknet-lists-ignored", {}, {"error": "several splits"}),
    ("darknet-lists-ignored", {"split": "train"}, one(ids=["a"], names=CUP_AND_PEN)),
    ("darknet-lists-ignored", {"split": "val"}, one(number=2, ids=["b"])),
    ("folder-images-and-meta", {}, FOLDERS),
    ("folder-ppm", {}, FOLDERS),
    ("folder-suffixed-splits", {}, {"error": "several splits"}),
    ("folder-suffixed-splits", {"split": "train"}, FOLDERS),
    ("record-class-key", {}, {"notes": r"not read: class\..*keys="}),
    ("record-class-key", {"keys": {"label": "class"}}, {"label": [3]}),
    ("record-class-text-only", {}, one(number=2)),
    ("record-one-id-many-texts", {}, {"classes": [[1], [2]], "notes": "go by their names"}),
    ("record-pixel-boxes", {}, {"error": "5 is not a fraction of the image. Divide pixels"}),
    ("record-pixel-boxes", {"boxes_in_pixels": True}, {"boxes": [[BOX]]}),
    ("tfds-faces", {}, {"notes": "not read: faces/bbox"}),
    ("tfds-faces", {"keys": {"boxes": "faces/bbox"}}, one()),
    ("tfds-objects-type", {}, one(names={1: "car", 2: "van"})),
    ("voc-cvat-subfolders", {}, {"error": "several splits"}),
    ("voc-cvat-subfolders", {"split": "train"}, one()),
    ("voc-cvat-subfolders", {"split": "val"}, one(number=2)),
    ("voc-label-map-ignored", {}, {"classes": [[2, 1]], "notes": "pascal_label_map.pbtxt would give it 1"}),
    ("voc-several-bndbox", {}, {"boxes": [[BOX, [2, 1, 9, 8]]], "classes": [[1, 1]]}),
    ("yolo-avif-image-dropped", {}, {"classes": [[1], [2]]}),
    ("yolo-blank-labels-first", {}, {"boxes": [[], [], [], [], [BOX]], "names": {1: "cup"}}),
    ("yolo-confidence-and-track-id", {}, {"error": "confidences are not labels"}),
    ("yolo-confidence-and-track-id", {"line_format": "box"}, one()),
    ("yolo-cvat-nested-export", {}, one()),
    ("yolo-duplicate-rows", {}, {"classes": [[1, 1]], "notes": r"\(1, in 'labels/train/a.txt'\)"}),
    ("yolo-duplicate-rows", {"drop_duplicates": True}, one()),
    ("yolo-foreign-path-one-part", {}, one()),
    ("yolo-gbk-class-names", {}, {"names": {1: "杯子", 2: "钢笔"}, "notes": "classes.txt is not in UTF-8"}),
    ("yolo-labels-beside-and-apart", {}, {"boxes": [[BOX], [BOX]], "classes": [[1], [2]]}),
    ("yolo-names-from-one", {}, {"error": "record 0 .*The class id 0 is not one of the dataset's classes"}),
    ("yolo-nbsp-after-key", {}, one()),
    ("yolo-nc-without-names-class-past-nc", {}, {"error": "The class id 7 is not"}),
    ("yolo-path-key-loses", {}, one(number=2, ids=["new"], notes="though there is also images/train")),
    ("yolo-same-stem-two-videos", {}, {"ids": ["frame0", "frame0"], "notes": "ids='path'"}),
    ("yolo-same-stem-two-videos", {"ids": "path"}, {"ids": ["one/frame0", "two/frame0"]}),
    ("yolo-unicode-forms", {}, {"boxes": [[BOX], [BOX]], "classes": [[1], [2]]}),
    ("yolo-yaml-lists-images", {}, one()),
    ("coco-panoptic", {}, {"error": "PNG files.*maps="}),
    ("csv-boxes", {}, one()),
    ("cvat-xml", {}, one()),
    ("hf-metadata-boxes", {}, {"boxes": [[BOX]]}),
    ("hf-metadata-labels", {}, {"label": [0, 0], "names": {0: "pen"}}),
    ("labelme-json", {}, one()),
    ("yolo-pose-without-kpt-shape", {}, one(notes=".*")),
    *((f"passing/{name}", {}, one()) for name in (
        "coco-flat-polygon", "coco-label-studio-path", "coco-local-files-path", "coco-nan-area", "voc-size-zero",
        "coco-roboflow-parent-same-name", "yolo-commas", "yolo-extension-twice", "yolo-images-twice", "yolo-mpo",
        "yolo-yaml-windows-path", "tfds-objects-type-keys",
    )),
    *((f"passing/folder-{name}", {}, FOLDERS) for name in ("macosx", "notebook-checkpoints", "sixteen-bits")),
    *((f"passing/{name}", {}, one(notes=".*")) for name in (
        "coco-instances-hides-val", "voc-part-first", "yolo-pose-with-kpt-shape"
    )),
    *((f"passing/{name}", {}, {"error": cause}) for name, cause in {
        "coco-five-number-bbox": "not four numbers",
        "coco-roboflow-parent-annotated": "class_offset=1",
        "record-curly-quotes": "label_map.pbtxt: The label map cannot be read",
        "record-zero-for-unknown": "class_offset=1",
        "voc-empty-object": "Object 1 has no name",
        "voc-rotated-box": "has no bndbox/xmin",
        "yolo-class-past-list": "b.txt.*The class id 2",
        "yolo-confidence-column": "confidences are not labels",
        "yolo-pixels": "20 is not a fraction",
        "yolo-repeated-yaml-key": "data.yaml, line 3: .*duplicate key",
        "yolo-yaml-windows-path-in-quotes": "data.yaml, line 1: .*single quotes",
    }.items()),
    ("passing/coco-category-order", {"split": "val"}, one(names=CUP_AND_PEN)),
    ("passing/coco-empty-inner-polygon", {}, {"boxes": [[BOX, BOX]], "notes": ".*"}),
    ("passing/coco-fractions", {}, {"notes": "If they are fractions"}),
    ("passing/folder-empty-class", {}, {"label": [0, 2]}),
    ("passing/folder-flat-val", {"split": "train"}, FOLDERS),
    ("passing/folder-flat-val", {"split": "val"}, {"names": {}, "notes": "val_annotations.txt"}),
    ("passing/record-slightly-outside", {}, one([5, 10, 15, 46])),
    ("passing/voc-floats", {}, {"classes": [[1]]}),
    ("passing/voc-listed-without-xml", {"split": "test"}, {"error": "b.xml does not exist"}),
    ("passing/yolo-cvat-darknet-export", {"split": "val"}, one(number=2)),
    ("passing/yolo-cvat-darknet-export", {"split": "obj_train_data"}, one()),
    ("passing/yolo-labels-beside-in-two-folders", {}, {"ids": ["a", "b"]}),
    ("passing/yolo-named-classes", {}, {**FOLDERS, "notes": "cup/Label/a.txt"}),
    ("passing/yolo-names-yes-no", {}, {"names": {1: "no", 2: "yes", 3: "01"}}),
    ("passing/yolo-nc-without-names", {}, one(number=2, names={1: "0", 2: "1", 3: "2"})),
    ("passing/yolo-roboflow-api-paths", {"split": "train"}, {"boxes": [[BOX]]}),
    ("passing/yolo-slightly-outside", {}, {"classes": [[1]]}),
]  # fmt: skip


@pytest.mark.parametrize(
    ("case", "options", "expected"), CASES, ids=[f"{case} {options}" for case, options, _ in CASES]
)
def test_a_case_gives_its_right_result(shared, case, options, expected):
    folder, expected = shared / "messy" / case / "ds", dict(expected)
    if "error" in expected:
        with pytest.raises(DataError, match=expected["error"]):
            list(open_source(folder, **options))
        return
    source = open_source(folder, **options)
    notes = " ".join(message for kind, message in source.notes.items() if kind != "other_keys")
    assert re.search(expected.pop("notes", "^$"), notes)
    found = {"names": source.class_names, "ids": [source.id_at(index) for index in range(len(source))]}
    for key in expected.keys() - found.keys():
        found[key] = [
            np.round(example[key], 3).tolist() if key == "boxes" else np.asarray(example[key]).tolist()
            for example in source
        ]
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("case", "fails", "kind", "text"),
    [
        ("folder-twelve-bits", False, "dark_16_bit_images", "15 of 255"),
        ("yolo-duplicate-rows", False, "duplicate_boxes", "labels/train/a.txt"),
        ("record-pixel-boxes", True, "unreadable", "not a fraction"),
        ("coco-gbk", False, "encoding", "annotations.json"),
    ],
)
def test_check_finds_it(shared, case, fails, kind, text):
    report = check(open_source(shared / "messy" / case / "ds"))
    (finding,) = [each for each in report.findings if each.kind == kind]
    assert report.would_fail == fails and text in finding.where + finding.message
