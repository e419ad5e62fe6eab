"""The rules that all formats share: splits, the pairing of names, class lists, encodings, and what is left over."""

import importlib.metadata
import pickle
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinput
from jaxinput import ConfigError, DataError, open_source
from jaxinput.sources import formats
from jaxinput.sources.discovery import pairing, split_names
from tests.sources import drawn
from tests.sources.loose_files import annotation, coco, image, picture, voc, write
from tests.sources.records import detection, write_tfrecord

BOX, CAT = "0 0.5 0.5 0.5 0.5\n", ("cat", 10, 5, 30, 15)


def pictures(*names):
    return dict.fromkeys(names, picture())


def ids(source):
    return [source.id_at(index) for index in range(len(source))]


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("training_set test_set meta", "training_set test_set"),
        ("trainImages valset", "trainImages valset"),
        ("cars_train cars_test devkit", "cars_train cars_test"),
        ("VisDrone-train VisDrone-test-dev", "VisDrone-train VisDrone-test-dev"),
        ("bullet_train steam_train test_tube valley contest", ""),
    ],
)
def test_which_folders_are_splits(names, splits):
    assert split_names.among(names.split()) == splits.split()


def test_a_split_that_all_files_mention_is_part_of_the_name():
    assert list(split_names.group(["test_pets-train-0", "test_pets-validation-0"])) == ["train", "val"]


def test_lists_of_splits_divide_class_folders_and_the_rest_is_for_training(tmp_path):
    lists = {"validation_list.txt": "cat/b.jpg\ncat/gone.jpg\n", "test.csv": "n,file\n7,dog/c.jpg\n"}
    write(tmp_path, pictures("cat/a.jpg", "cat/b.jpg", "dog/c.jpg") | lists)
    found = {split: open_source(tmp_path, split=split) for split in ("train", "val", "test", "all")}
    assert [ids(source) for source in found.values()] == [
        ["cat/a.jpg"], ["cat/b.jpg"], ["dog/c.jpg"], ["cat/a.jpg", "cat/b.jpg", "dog/c.jpg"]
    ]  # fmt: skip
    assert found["test"][0]["label"] == 1 and "cat/gone" in found["val"].notes["listed_files_missing"]


def test_darknet_has_the_lists_that_obj_data_names_and_those_beside_them(tmp_path):
    files = drawn.LAYOUTS["darknet"] | {"test.txt": "data/obj/new.jpg", "obj/new.jpg": picture(), "obj/new.txt": BOX}
    write(tmp_path, files)
    assert [len(open_source(tmp_path, split=split)) for split in ("train", "val", "test", "all")] == [5, 2, 1, 8]
    for source in (open_source(tmp_path / "obj.data", split="test"), open_source(tmp_path / "test.txt")):
        assert (ids(source), source.class_names[1]) == (["new"], "café")


@pytest.mark.parametrize(
    ("names", "files", "places"),
    [
        (["A.jpg", "a.jpg"], ["a.jpg"], [None, 0]),
        (["a.jpg"], ["A.jpg", "a.JPG"], [None]),
        (["C:/x/caf%C3%A9.jpg"], ["x/cafe\u0301.JPG"], [0]),
        (["data/obj/a.jpg"], ["images/a.jpg"], [0]),
        (["one/a.jpg", "one/b.jpg"], ["one/b.jpg", "two/a.jpg"], [None, 0]),
        (["x/a.jpg", "y/a.jpg"], ["a.jpg"], [None, None]),
        (["train/a.jpg"], ["val/a.jpg"], [None]),
    ],
)
def test_a_name_takes_only_a_file_that_is_plainly_its_own(names, files, places):
    assert pairing.match(names, files) == places


PATHS = st.lists(
    st.lists(st.sampled_from(["a", "A", "b", "%61", ""]), min_size=1, max_size=3).map("/".join), unique=True
)


@given(PATHS, PATHS)
def test_no_two_names_get_one_file_and_an_exact_name_gets_its_own(names, files):
    places = pairing.match(names, files)
    taken = [place for place in places if place is not None]
    assert len(set(taken)) == len(taken)
    assert all(files[place] == name for name, place in zip(names, places, strict=True) if name in files)


def test_coco_splits_with_other_ids_follow_the_training_split_and_export_their_own(tmp_path):
    val = coco(annotations=[annotation(category_id=key) for key in (1, 2)], categories={1: "dog", 2: "emu"})
    write(tmp_path, {"pets_train.json": coco(), "pets_val.json": val, "a.jpg": picture()})
    for source in (open_source(tmp_path, split="val"), open_source(tmp_path / "pets_val.json")):
        assert (source[0]["classes"].tolist(), source.class_names) == ([2, 3], {1: "cat", 2: "dog", 3: "emu"})
        assert (
            source.category_ids == {1: 4, 2: 1, 3: 2} and "pets_train.json" in source.notes["classes_follow_training"]
        )


def test_splits_that_cannot_agree_say_so(tmp_path):
    write(tmp_path, {"train.json": coco(), "val.json": coco(categories={1: "kitten", 2: "dog"}), "a.jpg": picture()})
    assert "1 is 'kitten' here, and 'cat' in train.json" in open_source(tmp_path, split="val").notes["splits_disagree"]
    assert not open_source(tmp_path, split="val", class_names=["kitten"]).notes


@pytest.mark.parametrize("own_list", [{}, {"val/classes.txt": "cat\n"}])
@pytest.mark.parametrize("suffix", ["txt", "xml"])
def test_a_split_goes_by_the_class_list_of_the_training_split(tmp_path, own_list, suffix):
    label = voc(CAT) if suffix == "xml" else BOX if own_list else "1" + BOX[1:]
    files = {f"{split}/a.{suffix}": label for split in ("train", "val")} | pictures("train/a.jpg", "val/a.jpg")
    source = open_source(write(tmp_path, files | own_list | {"train/classes.txt": "emu\ncat\n"}), split="val")
    assert (source[0]["classes"].tolist(), source.class_names) == ([2], {1: "emu", 2: "cat"})


def test_class_folders_agree_whatever_their_spelling_and_whichever_split_has_more(tmp_path):
    write(
        tmp_path,
        pictures(
            "train/cat/a.jpg", "train/dog/a.jpg", "val/DOG/a.jpg", "val/yak/a.jpg", "test/dog/a.jpg", "test/ant/a.jpg"
        ),
    )
    labels = {
        split: [int(each["label"]) for each in open_source(tmp_path, split=split)] for split in ("train", "val", "test")
    }
    assert labels == {"train": [0, 1], "val": [1, 3], "test": [2, 1]}


def test_a_label_map_beside_voc_files_is_followed_when_asked(tmp_path):
    files = {"a.xml": voc(CAT), "a.jpg": picture(), "map.pbtxt": "item { id: 7 name: 'cat' }"}
    assert "label_map=" in open_source(write(tmp_path, files)).notes["class_lists_differ"]
    asked, refused = (open_source(tmp_path, label_map=value) for value in (tmp_path / "map.pbtxt", False))
    assert (asked[0]["classes"].tolist(), asked.notes, refused.class_names, refused.notes) == ([7], {}, {1: "cat"}, {})


def test_folders_without_images_are_no_classes_and_doubtful_ones_are_named(tmp_path):
    write(tmp_path / "a", pictures("cat/a.jpg", "emu/a.jpg") | {"docs/a.pdf": "", "dog/a.heic": ""})
    source = open_source(tmp_path / "a")
    assert source.class_names == {0: "cat", 1: "dog", 2: "emu"} and "dog/a.heic" in source.notes["unreadable_images"]
    write(tmp_path / "b", pictures(*(f"fold{n}/{name}/a.jpg" for n in (1, 2) for name in ("cat", "dog"))))
    assert "Each holds 'cat', 'dog'" in open_source(tmp_path / "b").notes["folders_as_classes"]


@pytest.mark.parametrize(
    ("names", "other_reading"),
    [
        ("00000/00000 00000/00999 01000/01000 03000/03500", "only store the files"),
        ("00000/000000012 00001/000010003", "only store the files"),
        ("3f/3f9a0c a0/a07b21", "only store the files"),
        ("Aves/Anas_acuta/1 Aves/Pica_pica/2 Fungi/Amanita/3", "which are 'Aves/Anas_acuta', 'Aves/Pica_pica'"),
        ("Aves/2912/a Aves/2913/b Fungi/17/c", "which are 'Aves/2912'"),
        ("0/0 0/7 1/1 2/21", None),
        ("00000/00000_00001 00001/00000_00001", None),
        ("10/1 20/2 50/3", None),
        ("20/201 50/501 100/1001", None),
        ("bed/bed1 bee/bee1", None),
        ("run/v_run_g01/1 run/v_run_g02/1 walk/v_walk_g01/1", None),
        ("cat/indoor/a cat/garden/b cat/c dog/park/d", None),
        ("cat/images/a dog/images/b", None),
    ],
)
def test_shards_and_taxonomies_keep_their_first_level_and_name_the_other_reading(tmp_path, names, other_reading):
    source = open_source(write(tmp_path, pictures(*(f"{name}.jpg" for name in names.split()))))
    assert [source.class_names[each["label"]] for each in source] == sorted(n.split("/")[0] for n in names.split())
    assert other_reading in source.notes["folders_as_classes"] if other_reading else not source.notes
    assert not open_source(tmp_path, format="folder").notes


def test_a_table_that_agrees_with_the_class_folders_does_not_stop_them(tmp_path):
    write(tmp_path, pictures("cat/a.jpg", "dog/b.jpg") | {"index.csv": "path,label\ncat/a.jpg,0\ndog/b.jpg,1\n"})
    assert open_source(tmp_path).class_names == {0: "cat", 1: "dog"}


def test_labels_that_are_not_read_stop_the_images_from_opening_alone(tmp_path):
    write(tmp_path, pictures("a.jpg") | {"labels.json": [{"image": "a.jpg", "annotations": [{"coordinates": {}}]}]})
    with pytest.raises(DataError, match=r"labels.json holds labels that are not read.*format='folder'"):
        open_source(tmp_path)
    source = open_source(tmp_path, format="folder")
    for recipe in (jaxinput.recipes.EfficientDet(image_size=128), jaxinput.recipes.Classification()):
        with pytest.raises(ConfigError, match=r"has only: image. Annotations in JSON .*labels.json") as raised:
            jaxinput.Loader(source, recipe, global_batch_size=8)
        assert "predict" not in str(raised.value)


@pytest.mark.parametrize(
    ("lines", "line_format", "box"),
    [
        ("0 0.5 0.5 0.5 0.5 0.4 0.4 2 0 0 0", "auto", [5, 10, 15, 30]),
        ("0 0.5 0.5 0.5 0.5 0.9", "box", [5, 10, 15, 30]),
        ("0 0.5 0.5 0.25 0.5 0.75 1", "polygon", [10, 10, 20, 30]),
        ("0 0.5 0.5 0.25 0.5 0.75 1\n0 0.5 0.5 0.25 0.5 0.75 0.8", "auto", [10, 10, 20, 30]),
    ],
)
def test_long_yolo_lines_are_judged_together(tmp_path, lines, line_format, box):
    source = open_source(write(tmp_path, {"a.jpg": picture(), "a.txt": lines}), line_format=line_format)
    assert source[0]["boxes"][0].tolist() == box


def test_a_folder_of_background_images_is_part_of_the_dataset(tmp_path):
    write(tmp_path, pictures("day/a.jpg", "night/b.jpg") | {"day/a.txt": BOX, "night/b.txt": ""})
    assert open_source(tmp_path).instance_counts().tolist() == [1, 0]


def test_turned_boxes_of_cvat_give_their_bounds_in_both_formats(tmp_path):
    turned = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    write(tmp_path / "voc", {"a.xml": voc(("cat", 12, 8, 28, 12, turned)), "a.jpg": picture()})
    content = coco(annotations=[annotation(bbox=[12, 8, 16, 4], attributes={"rotation": 270})])
    write(tmp_path / "coco", {"labels.json": content, "a.jpg": picture()})
    for name in ("voc", "coco"):
        np.testing.assert_allclose(open_source(tmp_path / name)[0]["boxes"], [[2, 18, 18, 22]], atol=1e-5)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["Löffel", "vélo"]),
        ("gbk", ["安全帽", "汽车"]),
        ("cp932", ["表示", "コップ"]),  # The second byte of the first is a backslash.
        ("cp949", ["고양이", "자동차"]),
        ("cp1251", ["кошка", "собака"]),
    ],
)
def test_a_code_page_is_guessed_with_a_note_or_given(tmp_path, encoding, names):
    datasets = {
        "yolo": {"a.txt": BOX, "classes.txt": "\n".join(names)},
        "voc": {"a.xml": voc(*((name, *CAT[1:]) for name in names))},
        "coco": {"a.json": str(coco(annotations=[], categories=dict(enumerate(names, 1)))).replace("'", '"')},
    }
    for name, files in datasets.items():
        folder = write(tmp_path / name, {key: text.encode(encoding) for key, text in files.items()} | pictures("a.jpg"))
        guessed, told = open_source(folder), open_source(folder, encoding=encoding)
        assert set(guessed.class_names.values()) == set(told.class_names.values()) == set(names)
        assert "is not in UTF-8" in guessed.notes["encoding"] and "encoding" not in told.notes
    with pytest.raises(ConfigError, match="encoding must name a code page"):
        open_source(folder, encoding="klingon")


def test_coco_images_are_found_at_another_depth_but_not_in_another_split(tmp_path):
    content = coco([image(1, "a.jpg"), image(2, "b.jpg"), image(3, "c.jpg"), image(4, "d.jpg")])
    write(tmp_path, {"train.json": content} | pictures("a.jpg", "d.jpg", "more/b.jpg", "val/c.jpg"))
    source = open_source(tmp_path)
    assert "more/b.jpg" in source.notes["images_found_elsewhere"] and "'c.jpg'" in source.notes["missing_images"]


def test_records_that_only_spell_their_classes(tmp_path):
    records = [detection(text=[name]) for name in ("dog", "cat")]
    path = write_tfrecord(
        tmp_path / "a", [{key: value for key, value in each.items() if "label" not in key} for each in records]
    )
    source = open_source(path)
    assert ([each["classes"].item() for each in source], source.category_ids) == ([2, 1], {1: "cat", 2: "dog"})
    assert "class_names=" in source.notes["splits_disagree"]
    assert [each["classes"].item() for each in open_source(path, class_names=["dog", "cat"])] == [1, 2]


def test_if_no_record_can_be_read_opening_lists_the_keys(tmp_path):
    path = write_tfrecord(tmp_path / "a", [{"image": picture(), "objects/bbox": [0.0, 0, 1, 1], "objects/kind": [3]}])
    with pytest.raises(DataError, match=r"record 0: .*No record can be read.*objects/bbox, objects/kind.*keys="):
        open_source(path)
    assert open_source(path, keys={"classes": "objects/kind"})[0]["classes"].tolist() == [3]
    assert open_source(path, keys={"classes": None})[0]["classes"].tolist() == [1]


def _recognises_pairs(listing):
    return bool(listing.with_suffix(".pairs"))


def _open_pairs(listing, *, offset=0):
    (file,) = listing.with_suffix(".pairs")
    return [{"label": int(line) + offset} for line in listing.read_text(file.path).split()]


PAIRS = types.SimpleNamespace(recognises=_recognises_pairs, open=_open_pairs)


@pytest.mark.parametrize("installed", [False, True])
def test_a_third_party_adds_a_format(tmp_path, monkeypatch, installed):
    monkeypatch.setattr(formats, "_registered", {})
    if installed:
        point = types.SimpleNamespace(name="pairs", load=lambda: PAIRS)
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [point] * (group == "jaxinput.formats"))
        monkeypatch.setattr(formats, "_installed", formats._installed.__wrapped__)
    else:
        jaxinput.register_format("pairs", PAIRS)
    write(tmp_path, {"a.pairs": "3 4", "spare.jpg": picture()})
    source = pickle.loads(pickle.dumps(open_source(tmp_path, offset=1)))
    assert list(source) == [{"label": 4}, {"label": 5}] and len(open_source(tmp_path, format="pairs")) == 2
    assert source.file_usage.used == 1 and "spare.jpg" in source.notes["unused_images"]
    for name, format, cause in (
        ("coco", PAIRS, "built-in"),
        ("x", object(), "needs a function"),
        ("A b", PAIRS, "name"),
    ):
        with pytest.raises(ConfigError, match=cause):
            jaxinput.register_format(name, format)
