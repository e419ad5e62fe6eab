import pytest

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources.opening import open_source
from tests.sources.loose_files import picture, voc, write

CAT, EMU = ("cat", 10, 5, 30, 15), ("emu", 0, 0, 5, 5)


@pytest.mark.parametrize(
    ("xml", "jpeg"),
    [
        ("a.xml", "a.jpg"),
        ("a.XML", "A.JPG"),
        ("Annotations/a.xml", "JPEGImages/a.jpg"),
        ("VOC2007/Annotations/a.xml", "VOC2007/JPEGImages/a.jpg"),
        ("annotations/train/a.xml", "images/train/a.png"),
        ("outputs/a.xml", "a.jpg"),
        ("labels/a.xml", "images/named.jpg"),
    ],
)
def test_the_usual_layouts_open(tmp_path, xml, jpeg):
    source = open_source(write(tmp_path, {xml: voc(EMU, CAT, filename="C:\\x\\named.jpg"), jpeg: picture()}))
    example = source[0]
    assert (len(source), source.id_at(0), source.class_names) == (1, "a", {1: "cat", 2: "emu"})
    assert example["image"] == picture()
    assert example["boxes"].tolist() == [[0, 0, 5, 5], [5, 10, 15, 30]]
    assert (example["classes"].tolist(), example["areas"].tolist()) == ([2, 1], [25, 200])


def test_a_stale_filename_yields_to_the_name_of_the_xml_file(tmp_path):
    write(tmp_path, {"a.xml": voc(CAT, filename="b.jpg"), "a.jpg": picture(), "b.jpg": picture(seed=1)})
    source = open_source(tmp_path)
    assert source[0]["image"] == picture()
    assert "'b.jpg'" in source.notes["images_without_annotations"]


@pytest.mark.parametrize(
    ("declared", "encoding", "name"),
    [
        ("utf-8", "utf-8-sig", "café"),
        ("utf-16", "utf-16", "café"),
        ("utf-8", "cp1252", "café"),
        ("gbk", "gbk", "猫"),
    ],
)
def test_loosely_written_xml_reads_the_same(tmp_path, declared, encoding, name):
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><difficult/>"
    xml = f'\n<?xml version="1.0" encoding="{declared}"?>' + voc(
        (f" {name}\n", "10,0", "5.0", " 30 ", 15, part), size=(0, 0)
    )
    source = open_source(write(tmp_path, {"a.xml": xml.encode(encoding), "a.jpg": picture()}))
    assert source.class_names == {1: name} and source[0]["boxes"].tolist() == [[5, 10, 15, 30]]


def test_splits_in_folders_agree_on_classes(tmp_path):
    write(
        tmp_path,
        {
            "train/a.xml": voc(CAT),
            "train/a.jpg": picture(),
            "valid/b.xml": voc(EMU),
            "valid/b.jpg": picture(),
        },
    )
    for source in (open_source(tmp_path, split="val"), open_source(tmp_path / "valid")):
        assert source.class_names == {1: "cat", 2: "emu"} and source[0]["classes"].tolist() == [2]
    with pytest.raises(DataError, match="'train', 'valid'"):
        open_source(tmp_path)


def test_splits_in_lists_and_the_classes_of_the_challenge(tmp_path):
    lists = {
        "ImageSets/Main/train.txt": "b\r\ngone\r\n",
        "ImageSets/Main/val.txt": "a",
        "ImageSets/Main/cat_val.txt": "a 1",
    }
    files = {f"Annotations/{name}.xml": voc(CAT) for name in "ab"} | {
        f"JPEGImages/{name}.jpg": picture() for name in "ab"
    }
    source = open_source(write(tmp_path, lists | files), split="train")
    assert (len(source), source.id_at(0), source[0]["classes"].tolist(), len(source.class_names)) == (
        2,
        "b",
        [8],
        20,
    )
    with pytest.raises(DataError, match=r"gone.xml does not exist"):
        source[1]
    with pytest.raises(ConfigError, match=r"It has: 'train', 'val'\."):
        open_source(tmp_path, split="test")


@pytest.mark.parametrize(
    "listed",
    [
        {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nemu:1,2,3::\ncat:::\n"},
        {"classes.txt": "emu\ncat"},
    ],
)
def test_a_class_list_decides_the_ids(tmp_path, listed):
    assert open_source(write(tmp_path, {"a.xml": voc(CAT), "a.jpg": picture(), **listed})).class_names == {
        1: "emu",
        2: "cat",
    }


def test_difficult_objects_can_be_crowds(tmp_path):
    write(tmp_path, {"a.xml": voc(CAT, (*EMU, "<difficult>1</difficult>")), "a.jpg": picture()})
    assert open_source(tmp_path)[0]["is_crowd"].tolist() == [False, False]
    assert open_source(tmp_path, difficult_as_crowd=True)[0]["is_crowd"].tolist() == [False, True]


def test_sizes_given_as_corners_are_not_swapped_and_xywh_is_suggested(tmp_path, caplog):
    write(tmp_path, {"a.xml": voc(("cat", 53, 89, 7, 226), size=(256, 512)), "a.jpg": picture(512, 256)})
    source = open_source(tmp_path)
    assert source[0]["boxes"].tolist() == [[89, 53, 226, 7]] and source.instance_counts().tolist() == [0]
    assert "box_format='xywh'" in caplog.text
    assert open_source(tmp_path, box_format="xywh")[0]["boxes"].tolist() == [[89, 53, 315, 60]]


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        (voc(CAT)[:-20], "not well formed"),
        ("", "not well formed"),
        ("<notes/>", "not <annotation>"),
        (voc(CAT, ("cat", 1, "", 2, 3)), "Object 2 has no bndbox/ymin"),
        (voc(("cat", 1, "1,024", 2, 3)), "decimals or thousands"),
        (voc(("cat", 1, "low", 2, 3)), "'low' is not a number"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "b.xml">]>' + voc(("&e;", 1, 1, 2, 2)), "entities"),
    ],
)
def test_a_bad_file_spoils_only_its_record(tmp_path, xml, cause):
    source = open_source(write(tmp_path, {"a.xml": xml, "b.xml": voc(CAT), "a.jpg": picture(), "b.jpg": picture()}))
    with pytest.raises(DataError, match=f"a.xml, record 0 .*{cause}"):
        source[0]
    assert source.instance_counts().tolist() == [-1, 1]
