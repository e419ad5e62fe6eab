"""No split takes another's files, or loses its own, in silence."""

import pytest

from jaxinput import DataError, open_source
from tests.sources.loose_files import annotation, coco, image, picture, voc, write
from tests.sources.test_discovery import BOX, CAT, ids, pictures


def _labelled(suffix, content, **more):
    return lambda *names: pictures(*(f"{n}.jpg" for n in names)) | {f"{n}{suffix}": content for n in names} | more


_SHAPE = {"label": "cat", "points": [[1, 1], [9, 9]], "shape_type": "rectangle"}
FORMATS = {
    "folder": lambda *names: pictures(*(f"{name}.jpg" for name in names)),
    "yolo": _labelled(".txt", BOX, **{"classes.txt": "cat"}),
    "voc": _labelled(".xml", voc(CAT)),
    "labelme": _labelled(".json", {"shapes": [_SHAPE]}),
}
each_format = pytest.mark.parametrize("files", FORMATS.values(), ids=FORMATS)


def read(path, split, **options):
    """The images' stems, and all that was said."""
    source = open_source(path, split=split, **options)
    return "".join(str(each).removesuffix(".jpg")[-1] for each in ids(source)), " ".join(source.notes.values())


def named(*names):
    return coco([image(name[-5], name) for name in names], [annotation(name[-5]) for name in names])


@each_format
def test_a_list_draws_its_split_from_the_training_folder(tmp_path, files):
    write(tmp_path, files("train/a", "train/b", "train/c", "test/d") | {"val.txt": "train/b.jpg\n"})
    assert [read(tmp_path, split) for split in ("train", "val", "test")] == [("ac", ""), ("b", ""), ("d", "")]
    write(tmp_path, {"val.txt": "b.jpg\n"})
    for split, names in (("train", "ac"), ("val", "b")):
        assert read(tmp_path, split)[0] == names and "val.txt is taken to name" in read(tmp_path, split)[1]


@each_format
def test_a_list_takes_nothing_from_training_if_its_split_has_a_folder_or_training_lists_all(tmp_path, files):
    write(tmp_path / "a", files("train/a", "train/b", "val/b") | {"val.txt": "b.jpg\n"})
    write(tmp_path / "b", files("train/a", "train/b") | {"test.txt": "b.jpg\n", "train.txt": "a.jpg\nb.jpg\n"})
    assert read(tmp_path / "a", "train") == read(tmp_path / "b", "train") == ("ab", "")


@each_format
def test_a_list_of_part_of_a_folder_is_applied_as_the_warning_says(tmp_path, files):
    write(tmp_path, files("train/a", "train/b", "val/c") | {"train.txt": "train/a.jpg\n"})
    names, said = read(tmp_path, "train")
    assert names == "ab" and "its file's name as split=" in said and read(tmp_path, "train.txt")[0] == "a"


@each_format
def test_lists_named_for_the_dataset_apply_when_a_split_is_asked_for(tmp_path, files):
    write(tmp_path, files("all/a", "all/b") | {"pets_train.txt": "all/a.jpg\n", "pets_val.txt": "b.jpg\n"})
    assert [read(tmp_path, split) for split in ("train", "val", "all")] == [("a", ""), ("b", ""), ("ab", "")]
    assert read(tmp_path, None)[0] == "ab" and "pets_val.txt" in read(tmp_path, None)[1]


@each_format
def test_a_second_folder_of_a_split_is_named_and_can_be_added(tmp_path, files):
    write(tmp_path, files("train/a", "train2/b", "val/c"))
    assert read(tmp_path, "train") == ("a", "Only 'train' is read, and 'train2' is left out. For both, pass "
                                       "split='train+train2'.")  # fmt: skip
    assert read(tmp_path, "train+train2") == ("ab", "") and read(tmp_path, "train2") == ("b", "")


def test_a_second_file_of_a_split_is_named_and_another_year_or_a_subset_is_not(tmp_path):
    files = {f"{name}.json": named("a.jpg") for name in ("train", "train_2", "val", "val_small", "test14", "test17")}
    write(tmp_path, files | pictures("a.jpg"))
    assert "'train_2' is left out" in read(tmp_path, "train")[1]
    assert read(tmp_path, "val") == read(tmp_path, "test17") == ("a", "")


def test_an_empty_list_is_named(tmp_path):
    write(tmp_path, pictures("train/a.jpg", "test/b.jpg") | {"val.txt": ""})
    assert "val.txt" in read(tmp_path, "train")[1]


def test_darknet_lists_apply_without_obj_data(tmp_path):
    write(
        tmp_path, FORMATS["yolo"]("obj_train_data/a", "obj_train_data/b") | {"train.txt": "data/obj_train_data/a.jpg"}
    )
    names, said = read(tmp_path, "train")
    assert names == "a" and "no split's list names are left out (2: 'obj_train_data/b.jpg'" in said
    write(tmp_path, {"test.txt": "data/obj_train_data/b.jpg"})
    assert [read(tmp_path, split) for split in ("train", "test", "all")] == [("a", ""), ("b", ""), ("ab", "")]


def test_voc_lists_named_for_the_dataset_count_where_there_are_no_plain_ones(tmp_path):
    files = {f"Annotations/{name}.xml": voc(CAT) for name in "ab"} | pictures("JPEGImages/a.jpg", "JPEGImages/b.jpg")
    write(tmp_path, files | {"ImageSets/Main/pets_train.txt": "a\n", "ImageSets/Main/pets_val.txt": "b\n"})
    assert [read(tmp_path, split) for split in ("train", "pets_val", "all")] == [("a", ""), ("b", ""), ("ab", "")]
    assert "pets_train.txt" in read(tmp_path, None)[1]
    write(tmp_path, {"ImageSets/Main/train.txt": "b\na\n"})
    assert read(tmp_path, None) == read(tmp_path, "train") == ("ba", "")


def test_splits_may_lie_inside_the_classes(tmp_path):
    write(tmp_path, pictures("cat/train/a.jpg", "cat/test/b.jpg", "dog/train/c.jpg", "dog/test/d.jpg"))
    assert [read(tmp_path, split) for split in ("train", "test", "all")] == [("ac", ""), ("bd", ""), ("badc", "")]
    assert [each["label"] for each in open_source(tmp_path, split="test")] == [0, 1]
    with pytest.raises(DataError, match="several splits"):
        open_source(tmp_path)


@pytest.mark.parametrize("folder", ["train", "images/train", "train2017"])
def test_coco_images_in_another_splits_folder(tmp_path, folder):
    write(tmp_path, {"annotations/instances_val.json": named("a.jpg")} | pictures(f"{folder}/a.jpg"))
    assert "taken from the folder of 'train'" in read(tmp_path, "val")[1]
    write(tmp_path, {"annotations/instances_train.json": named("a.jpg")})
    for path in (tmp_path, tmp_path / "annotations/instances_val.json"):
        with pytest.raises(DataError, match=r"belong to the split 'train'.*images="):
            open_source(path, split="val")
    assert read(tmp_path, "val", images=tmp_path / folder) == ("a", "")
    write(tmp_path, {"annotations/instances_train.json": named("b.jpg")} | pictures(f"{folder}/b.jpg"))
    assert read(tmp_path, "val") == ("a", "")


@pytest.mark.parametrize("folder", ["images_val", "val_images", "images/val", "val"])
def test_a_splits_own_folder_comes_before_a_shared_one(tmp_path, folder):
    write(tmp_path, {"val.json": named("a.jpg"), "images/a.jpg": picture(), f"{folder}/a.jpg": picture(seed=1)})
    assert open_source(tmp_path / "val.json")[0]["image"] == picture(seed=1)


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("images", "images")])
def test_coco_images_that_no_split_names_are_reported(tmp_path, train, val):
    files = {"train.json": named("a.jpg"), "val.json": named("c.jpg"), "captions_val.json": named("c.jpg")}
    write(tmp_path, files | pictures(f"{train}/a.jpg", f"{val}/c.jpg"))
    assert read(tmp_path, "train") == ("a", "")
    assert f"(1: '{train}/b.jpg')" in read(write(tmp_path, pictures(f"{train}/b.jpg")), "train")[1]


@pytest.mark.parametrize("train", ["train/images", "../train/images", "/content/day/train/images"])
def test_a_missing_yolo_path_is_not_cut_down_to_another_splits(tmp_path, train):
    write(tmp_path, pictures("train/images/a.jpg") | {"train/labels/a.txt": BOX})

    def declare(train, val):
        return write(tmp_path, {"data.yaml": f"train: {train}\nval: {val}\nnames: [cat]"})

    assert read(declare(train, "/content/x/night/train/images"), "train") == ("a", "")
    with pytest.raises(DataError, match=r"night/train/images' is not there"):
        open_source(tmp_path, split="val")
    with pytest.raises(DataError, match=r"night/train/images' is not there"):
        open_source(declare(f"[{train}, ../x/y/night/train/images]", train), split="train")
    assert read(declare(train, train), "val") == ("a", "")
    assert "'train/images' is read" in read(declare("gone", "../night/train/images"), "val")[1]
