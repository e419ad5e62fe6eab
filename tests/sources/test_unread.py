"""Folders are not taken as classes in silence where the labels are elsewhere. The layouts are well-known datasets'."""

import ast
import random
import re

import pytest

from jaxinput import ConfigError, DataError, open_source
from tests.sources.loose_files import picture, write
from tests.sources.records import detection, write_tfrecord
from tests.sources.test_discovery import ids, pictures

MAT = b"MATLAB 5.0 MAT-file"
KITTI = "Car 0.00 0 -0.20 12.40 3.00 20.73 17.92 1.89 0.48 1.20 1.84 1.47 8.41 0.01\n"
NAMES = ["ISIC_01", "ISIC_02", "ISIC_03", "ISIC_04"]
TABLES = {
    "meta.csv": lambda rows: "n,image_id,dx\n" + "".join(f"7,{name},{label}\n" for name, label in rows),
    "meta.tsv": lambda rows: "Finding Labels\tImage\n" + "".join(f"{label}\t{name}.jpg\n" for name, label in rows),
    "labels.txt": lambda rows: "".join(f"{name}.jpg {label}\n" for name, label in rows),
    "labels.json": lambda rows: {f"{name}.jpg": label for name, label in rows},
    "dataset.json": lambda rows: {"labels": [[f"{name}.jpg", label] for name, label in rows]},
    "rows.jsonl": lambda rows: "".join(f'{{"img": "{name}", "target": "{label}"}}\n' for name, label in rows),
}


def in_folders(folders):
    return pictures(*(f"{folders[n * len(folders) // 4]}/{name}.jpg" for n, name in enumerate(NAMES)))


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("folders", [["part_1", "part_2"], ["jpg"], ["Vienna", "Queensland"]])
def test_a_table_of_other_labels_is_refused_and_one_of_the_folders_is_not(tmp_path, table, folders):
    crossing = list(zip(NAMES, ["nv", "mel", "nv", "mel"], strict=True))
    random.Random(table).shuffle(crossing)
    write(tmp_path / "a", in_folders(folders) | {table: TABLES[table](crossing)})
    with pytest.raises(DataError, match=rf"{table} holds labels that are not read.*format='folder'"):
        open_source(tmp_path / "a")
    assert list(open_source(tmp_path / "a", format="folder").class_names.values()) == sorted(folders)
    if folders[0] == "Vienna":
        write(tmp_path / "b", in_folders(folders) | {table: TABLES[table](zip(NAMES, "1100", strict=True))})
        assert open_source(tmp_path / "b").class_names == {0: "Queensland", 1: "Vienna"}


@pytest.mark.parametrize(
    ("files", "split", "named"),
    [
        (in_folders(["jpg"]) | {"imagelabels.mat": MAT, "setid.mat": MAT}, None, "imagelabels.mat"),
        (in_folders(["batch1", "batch2"]) | {"sheet.xlsx": b"PK"}, None, "sheet.xlsx"),
        (in_folders(["img_align"]) | {"attr.txt": "1\nBald\nISIC_01.jpg -1\nISIC_02.jpg  1\n"}, None, "attr.txt"),
        (
            in_folders(["train/patient01", "train/patient02"]) | {"train.csv": "Path,Edema\nISIC_01.jpg,1\n"},
            "train",
            "train.csv",
        ),
        (
            pictures("training/image_2/0.png") | {"training/label_2/0.txt": KITTI, "training/calib/0.txt": "P0: 1"},
            "train",
            "label_2/0.txt",
        ),
        (
            pictures("MOT-02/img1/1.jpg", "MOT-04/img1/1.jpg")
            | {f"MOT-0{n}/gt/gt.txt": "1,1,9,4,9,10,0,7,1\n" for n in (2, 4)},
            None,
            "gt.txt",
        ),
        (pictures("aa/images/aa.png", "aa/masks/m.png", "bb/images/bb.png", "bb/masks/n.png"), None, "aa/masks"),
    ],
)
def test_folders_that_only_store_images_are_refused_beside_any_labels(tmp_path, files, split, named):
    with pytest.raises(DataError, match=rf"{named} .*format='folder'"):
        open_source(write(tmp_path, files), split=split)


@pytest.mark.parametrize(
    ("files", "split", "named"),
    [
        (pictures("train/1.png", "test/1.png") | {"train/digitStruct.mat": MAT}, "train", "digitStruct.mat"),
        (pictures("train/a/1.jpg", "val/c.jpg") | {"val.txt": "c.jpg 0\n"}, "val", "val.txt"),
        (pictures("val/c.jpg") | {"kit/validation_ground_truth.txt": "490\n"}, "val", "ground_truth.txt"),
        (pictures("Images/a,1.jpg") | {"boxes.odgt": '{"ID": "a,1", "gtboxes": []}'}, None, "boxes.odgt"),
        (pictures("afw/1.jpg", "ibug/2.jpg") | {"afw/1.pts": "{}", "ibug/2.pts": "{}"}, None, "2: 'afw/1.pts'"),
        (in_folders(["day", "night"]) | {"meta.csv": "id,grade\nISIC_01,1\nISIC_02,2\n"}, None, "meta.csv"),
        (in_folders(["cat", "dog"]) | {"train_list.mat": MAT}, None, "may define splits.*train_list.mat"),
        (pictures("train/a.png", "train_labels/a_L.png", "val/b.png", "val_labels/b_L.png"), "train", "a_L.png"),
        (pictures("a/abbey/1.jpg", "a/alley/1.jpg", "b/bar/1.jpg"), None, "first letters"),
        (in_folders(["part_1", "part_2"]), None, "only store the files"),
    ],
)
def test_what_may_be_labels_is_named(tmp_path, files, split, named):
    assert re.search(named, " ".join(open_source(write(tmp_path, files), split=split).notes.values()))


@pytest.mark.parametrize(
    ("files", "split"),
    [
        (
            in_folders(["train/n01", "train/n02"]) | {"kit/meta.mat": MAT, "kit/validation_ground_truth.txt": "4\n"},
            "train",
        ),
        (
            in_folders(["train/c0", "train/c1"])
            | {"list.csv": "who,classname,img\np,c0,ISIC_01.jpg\np,c1,ISIC_03.jpg\n"},
            "train",
        ),
        (pictures("train/c0/a.jpg", "test/b.jpg") | {"list.csv": "classname,img\nc0,a.jpg\n"}, "test"),
        (pictures("train/1.jpg", "test/1.jpg") | {"sampleSubmission.csv": "id,label\n1,0\n"}, "train"),
        (pictures("cat/1.jpg", "dog/2.jpg") | {"log.csv": "epoch,loss\n1,0.5\n2,0.4\n", "mean.npy": b"\x93"}, None),
        (pictures("images_cat/a.jpg", "images_dog/b.jpg") | {"images_cat/a.xmp": "<x/>"}, None),
        (pictures("run/clip1/1.jpg", "run/clip2/1.jpg", "sit/clip3/1.jpg"), None),
    ],
)
def test_other_files_raise_no_alarm(tmp_path, files, split):
    assert open_source(write(tmp_path, files), split=split).notes == {}


def test_the_advice_for_a_table_reads_its_labels(tmp_path):
    rows = zip(NAMES, ["nv", "mel", "nv", "bkl"], strict=True)
    write(tmp_path, in_folders(["part_1", "part_2"]) | {"meta.csv": TABLES["meta.csv"](rows)})
    with pytest.raises(DataError) as raised:
        open_source(tmp_path)
    advice = re.search(r"format=('\w+'), keys=(\{.*\}), images=('.*?')\.", str(raised.value))
    format, keys, images = map(ast.literal_eval, advice.groups())
    source = open_source(tmp_path / "meta.csv", format=format, keys=keys, images=images)
    assert [source.class_names[each["label"]] for each in source] == ["nv", "mel", "nv", "bkl"]
    assert ids(source) == NAMES and source[3]["image"] == picture()


def test_a_split_that_is_not_read_is_named_in_place_of_the_advice_to_do_without(tmp_path):
    write(tmp_path, in_folders(["cat", "dog"]) | {"train_test_split.txt": "1 0\n2 1\n"})
    with pytest.raises(ConfigError, match=r"'train_test_split.txt' may define some.*write train.txt"):
        open_source(tmp_path, split="train")


def test_a_class_list_that_is_not_read_is_named_and_a_schema_is_not(tmp_path):
    write_tfrecord(write(tmp_path, {"schema.pbtxt": 'feature { name: "image" }'}) / "a.tfrecord", [detection()])
    assert "class_list_missing" not in open_source(tmp_path).notes
    assert "meta/classes.txt" in open_source(write(tmp_path, {"meta/classes.txt": "cat"})).notes["class_list_missing"]


def test_sounds_in_folds_are_refused_beside_their_labels(tmp_path):
    pytest.importorskip("soundfile")
    sounds = dict.fromkeys(["fold1/a.wav", "fold1/b.wav", "fold2/c.wav"], b"RIFF\0\0\0\0WAVE")
    write(tmp_path, sounds | {"meta.csv": "slice,fold,class\na.wav,1,siren\nb.wav,1,horn\nc.wav,2,siren\n"})
    with pytest.raises(DataError, match=r"meta.csv holds labels.*format='wav'"):
        open_source(tmp_path)
    assert open_source(tmp_path, format="wav").class_names == {0: "fold1", 1: "fold2"}
