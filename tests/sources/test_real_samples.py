"""Every real sample opens with no option but a split, with the counts in SOURCES.md, or names its ambiguity."""

import pytest

from jaxinput import DataError, open_source

TWO, THREE = "train val", "train val test"
#: Each sample's splits, and over them its records and, where SOURCES.md gives them, its objects and classes.
COUNTS = {
    "array_record/c4": ("", 200),
    "audio/nsynth": ("", 13),
    "audio/wav_encodings": ("", 4),
    "coco_exports/datumaro": (TWO, 2, None, 3),
    "coco_exports/labelme": ("", 3, 12),
    "coco_exports/roboflow_sharks": (THREE, 10, 60),
    "csv/open_images_datumaro": ("train test", 2, 2),
    "cvat/datumaro": ("", 2, 3),  # The polygon has no label.
    "darknet/cvat_voc": ("", 6, 13, 20),
    "depth/seven_scenes": ("", 2),
    "dota/mmrotate": ("", 2, 4),
    "hdf5/datumaro_nyu": ("", 2),
    "hdf5/sleap": ("", 1),
    "hf_imagefolder/detection": ("", 10, 16),
    "imagefolder/dali": ("", 32, None, 14),
    "images/dali": ("", 4),
    "images/exif": ("", 8),
    "images/pillow": ("", 21),
    "images/progressive": ("", 1),
    "jpeg/libjpeg_turbo": ("", 3),
    "jpeg/zune": ("", 6),
    "labelme/instances": ("", 3, 12),  # Of 18 polygons, some are grouped and some are `__ignore__`.
    "lvis": ("lvis_val_6", 6, 16, 1230),
    "multi_format/voc60": ("", 60, 152, 20),
    "multi_format/voc60/coco_format_v1": ("", 60, 152, 20),
    "multi_format/voc60/cvat_format": ("", 60, 152, 20),
    "multi_format/voc60/labelme_format": ("", 3, 8),
    "multi_format/voc60/openimages_format": ("", 60, 152, 20),
    "panoptic/panopticapi": ("panoptic_examples", 2, 50, 133),
    "semantic/ade20k": ("", 3, None, 150),
    "semantic/cityscapes_datumaro": (THREE, 4, None, 19),
    "semantic/cityscapes_mmseg": ("", 1, None, 19),
    "semantic/membrane": ("", 3, None, 2),
    "semantic/voc_flat": ("", 1),
    "semantic/voc_rgb_masks": ("", 2),
    "tfds/bridge_dataset": ("train", 25),
    "tfds/c4": ("train validation", 1200),
    "tfds/mnist": ("test", 10_000, None, 10),
    "tfrecord/datumaro": ("val test", 2),
    "tfrecord/gzip_tfrecorder": ("", 2),
    "tfrecord/odapi_raccoon": ("", 40),
    "tfrecord/roboflow_chess": ("", 29),
    "video/decord": ("", 4),
    "video/demo.mp4": ("", 1),
    "video/moviepy": ("", 1),
    "video/skvideo": ("", 1),
    "video/test.avi": ("", 1),
    "video/torchcodec": ("", 1),
    "voc/bccd": ("", 8),
    "voc/labelimg_raccoon": ("", 11),
    "voc/labelme": ("", 3),
    "voc/roboflow_chess": ("", 4),
    "voc/voc2012": ("", 2),
    "webdataset/cc12m": ("", 32),
    "webdataset/testdata/compressed.tar": ("", 3),
    "webdataset/testdata/mpdata.tar": ("", 100),
    "webdataset/testdata/sample.tgz": ("", 90),
    "yolo/coco8": (TWO, 8, 30),
    "yolo/coco8-pose": (TWO, 8, 21),
    "yolo/coco8-seg": (TWO, 8, 30),
    "yolo/dota8": (TWO, 8, 133, 15),
    "yolo/roboflow_sharks": (THREE, 10, 60),
}
#: The label file without an image.
BAD_RECORDS = {"dota/mmrotate": 1}
REFUSED = [
    ("array_record/grain_digits", None, "not a tf.Example.*parse="),
    ("lvis", None, "'lvis_val_100', 'lvis_val_6'"),
    ("panoptic/panopticapi", None, "'panoptic_coco_detection_format', 'panoptic_examples'"),
    ("tfds/bridge_dataset", "val", "lacks 1 of its 1 files"),
    ("tfds/mnist", "train", "lacks 1 of its 1 files"),
    ("tfrecord/datumaro", "train", "class id 0.*class_offset=1"),
    ("tfrecord/vott", "train", "count classes from 0.*class_offset=1"),
    ("webdataset/testdata", None, "several datasets: compressed.tar has no images"),
]


def test_every_file_belongs_to_a_listed_sample(shared):
    top, listed = shared / "data/foreign", [*COUNTS, *(name for name, _, _ in REFUSED)]
    files = [file.relative_to(top) for file in top.rglob("*") if file.is_file()]
    assert [file for file in files if not any(file.is_relative_to(name) for name in listed)] == []


@pytest.mark.parametrize("name", COUNTS)
def test_counts(shared, name):
    splits, records, objects, classes = (*COUNTS[name], None, None)[:4]
    sources = [open_source(shared / "data/foreign" / name, split=split) for split in splits.split() or [None]]
    boxes, bad = 0, 0
    for source in sources:
        for index in range(min(len(source), 100)):
            try:
                boxes += len(source[index].get("boxes", ()))
            except DataError:
                bad += 1
    assert (sum(map(len, sources)), bad) == (records, BAD_RECORDS.get(name, 0))
    assert objects in (None, boxes) and classes in (None, len(sources[0].class_names))


@pytest.mark.parametrize(("name", "split", "message"), REFUSED)
def test_ambiguities(shared, name, split, message):
    with pytest.raises(DataError, match=message):
        open_source(shared / "data/foreign" / name, split=split)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("semantic/cityscapes_mmseg", "instanceIds.png"),
        ("semantic/cityscapes_datumaro", "000045_gtFine_instanceIds.png"),
        ("csv/open_images_datumaro", "b_m0_01234567.png"),
    ],
)
def test_masks_that_are_not_read_are_reported(shared, name, file):
    source = open_source(shared / "data/foreign" / name, split=None if "mmseg" in name else "train")
    assert file in source.notes["unread_masks"] and "unread_label_maps" not in source.notes
