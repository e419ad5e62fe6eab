"""CSV, CVAT, labelme and DOTA."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxinput
from jaxinput import DataError, Loader, open_source, recipes
from jaxinput.ops.mask_codecs import decode_mask
from tests.promises import check_promises
from tests.sources.loose_files import picture, write

FILES = {
    "a.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\r\na.jpg,40,20,cup,10,5,30,15\r\n",
    "a.xml": '<annotations><image name="a.jpg" width="40" height="20"><box label="cup" xtl="10" ytl="5" xbr="30" '
    'ybr="15"/><mask label="cup" rle="1, 2, 3" left="4" top="2" width="3" height="2"/></image></annotations>',
    "a.json": json.dumps({"shapes": [{"label": "cup", "points": [[30, 5], [10, 15]], "shape_type": "rectangle"}]}),
    "a.txt": "imagesource:x\ngsd:0.1\n10 5 30 5 30 15 10 15 cup 0\n",
}


def objects(source):
    return {
        source.path(index).rpartition("/")[2].partition(".")[0]: sorted(
            (source.class_names[number], *box)
            for number, box in zip(each["classes"], each["boxes"].round(2).tolist(), strict=True)
        )
        for index, each in enumerate(source)
    }


def test_each_format_gives_the_same_boxes(shared):
    top = shared / "data/foreign/multi_format/voc60"
    names = ("coco_format_v1", "cvat_format", "openimages_format", "labelme_format")
    expected, *others, labelme = (objects(open_source(top / name, images=top / "images")) for name in names)
    assert (len(expected), sum(map(len, expected.values()))) == (60, 152)
    assert others == [expected, expected]
    assert len(labelme) == 3 and labelme == {name: expected[name] for name in labelme}


def test_real_samples(shared, tmp_path):
    foreign = shared / "data/foreign"
    ours, exported = open_source(foreign / "labelme/instances"), open_source(foreign / "coco_exports/labelme")
    assert ours.class_names == exported.class_names
    for name, found in objects(exported).items():
        assert [each[0] for each in objects(ours)[name]] == [each[0] for each in found]
    embedded = (foreign / "multi_format/voc60/labelme_format/2007_000032.json").read_bytes()
    assert open_source(write(tmp_path, {"a.json": embedded})).image_sizes().tolist() == [[281, 500]]
    source = open_source(foreign / "cvat/datumaro")
    assert source[0]["keypoints"][1].tolist() == [[0, 0, 0], [2, 2, 2], [3, 3, 2], [4, 4, 2]]
    assert len(source) == 2 and "<polyline>" in source.notes["unread_fields"]
    source = open_source(foreign / "csv/open_images_datumaro", split="test")
    assert (source.class_names[source[0]["classes"][0]], source[0]["is_crowd"].tolist()) == ("Generic label #3", [True])
    source = open_source(foreign / "dota/mmrotate")
    assert source[0]["quads"][0].tolist() == [[716, 398], [694, 398], [698, 464], [718, 465]]
    assert (len(source[0]["boxes"]), len(source.class_names)) == (4, 15)


@pytest.mark.parametrize("name", FILES)
def test_splits_agree_and_the_promises_hold(tmp_path, name):
    for split, label in (("train", "bowl"), ("valid", "cup")):
        content = FILES[name].replace("cup", label)
        content = content.replace(
            "<image",
            "<meta><task><labels><label><name>bowl</name></label><label><name>cup</name></label></labels></task></meta><image",
        )
        write(tmp_path / split, {name: content, "a.jpg": picture()})
    source = open_source(tmp_path, split="val")
    assert (source.class_names, dict(source.notes)) == ({1: "bowl", 2: "cup"}, {})
    assert (source[0]["boxes"][0].round(4).tolist(), source[0]["classes"][0]) == ([5, 10, 15, 30], 2)
    assert open_source(tmp_path / "valid").class_names == source.class_names
    check_promises(
        lambda **options: Loader(source, recipes.EfficientDet(image_size=128), global_batch_size=8, **options)
    )


def test_a_cvat_mask(tmp_path):
    mask = open_source(write(tmp_path, {"a.xml": FILES["a.xml"], "a.jpg": picture()}))[0]["masks"][1]
    assert np.argwhere(decode_mask(mask, 20, 40)).tolist() == [[2, 5], [2, 6]]


def test_csv_dialects_and_a_data_frame(tmp_path):
    files = {"x.csv": "a.jpg,10,5,30,15,cup\nb.jpg,,,,,\nc.jpg,1,2,x,4,cup", **{f"{n}.jpg": picture() for n in "abc"}}
    source = open_source(write(tmp_path, files))
    assert source.instance_counts().tolist() == [1, 0, -1]
    with pytest.raises(DataError, match=r"x\.csv.*Line 3"):
        source[2]
    rows = [("a.jpg", "pen", 10, 5, 30, 15), ("b.jpg", None, *[None] * 4), ("a.jpg", "cup", 1, 2, 3, 4)]
    frame = pd.DataFrame(rows, columns=["filename", "class", "xmin", "ymin", "xmax", "ymax"])
    frame.to_csv(tmp_path / "y.csv", sep=";", decimal=",", encoding="utf-16")
    for source in (jaxinput.as_source(frame, images=tmp_path), open_source(tmp_path / "y.csv")):
        assert source[0]["boxes"].round(4).tolist() == [[5, 10, 15, 30], [2, 1, 4, 3]]
        assert (source[0]["classes"].tolist(), len(source[1]["boxes"]), source[1]["image"]) == ([2, 1], 0, picture())


def test_values_that_may_be_misread_are_reported(tmp_path):
    rows = 'filename,class,xmin,ymin,xmax,ymax\na.jpg,cup,1,2,"1,030",4\na.jpg,Cup,1,2,3,4\n'
    notes = open_source(write(tmp_path, {"a.csv": rows, "a.jpg": picture()})).notes
    assert notes.keys() == {"decimal_commas", "alike_classes"} and "'Cup' and 'cup'" in notes["alike_classes"]


def test_cvats_grouped_polygons_are_one_object_and_its_tracks_are_refused(tmp_path):
    parts = ((1, 1), (11, 1), (21, 0), (31, 0))
    polygons = "".join(f'<polygon label="cup" points="{x},1;{x + 8},1;{x},9" group_id="{n}"/>' for x, n in parts)
    content = f'<annotations><image name="a.jpg" width="40" height="20">{polygons}</image></annotations>'
    source = open_source(write(tmp_path, {"a.xml": content, "a.jpg": picture()}))
    assert source[0]["boxes"].round(3)[:, 1::2].tolist() == [[1, 19], [21, 29], [31, 39]]
    with pytest.raises(DataError, match=r"a\.xml.*tracks are not read"):
        open_source(write(tmp_path, {"a.xml": '<annotations><track label="cup"/></annotations>'}))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [("a.csv", "class", "kind", "one class. If one of kind"), ("a.json", "{", '{"flags": {"dark": true}, ', "flags")],
)
def test_labels_that_are_not_read_are_reported(tmp_path, name, old, new, message):
    source = open_source(write(tmp_path, {name: FILES[name].replace(old, new, 1), "a.jpg": picture()}) / name)
    assert message in source.notes["unread_fields"]
