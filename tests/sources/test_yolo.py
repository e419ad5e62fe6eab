import numpy as np
import pytest

from jaxinput.errors import DataError
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.sources.opening import open_source
from tests.sources.loose_files import picture, write

BOX = "1 0.5 0.5 0.5 0.5\n"
NAMES = "names: [cat, no]\n"
NESTED = {"images/train/a.jpg": picture(), "labels/train/a.txt": BOX}


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": NAMES + "path: ../elsewhere\ntrain: images/train\nval: null\ntest:", **NESTED},
        {"data.yaml": "names: {0: cat, 1: no}\ntrain: [D:\\sets\\pets\\images\\train]", **NESTED},
        {"data.yaml": NAMES + "train: train.txt", "train.txt": "./images/train/a.jpg\n", **NESTED},
        {
            "data.yaml": NAMES + "train: ../train/images",
            "train/images/a.jpg": picture(),
            "train/labels/a.txt": BOX,
        },
        {"data.yaml": NAMES, **NESTED},
        {"data.yaml": "# A long preamble.\r" * 300 + NAMES, **NESTED},
        {
            "classes.txt": "cat\nno\n",
            "notes.json": {"categories": [], "info": {}},
            "images/a.jpg": picture(),
            "labels/a.txt": BOX,
        },
        {"classes.txt": "cat\nno\n", "a.jpg": picture(), "a.txt": BOX},
        {"obj.names": "cat\r\nno", "obj_train_data/a.png": picture(), "obj_train_data/a.txt": BOX},
    ],
)
def test_the_usual_layouts_open(tmp_path, files):
    for split in [None] + ["train"] * any("train" in name for name in files):
        source = open_source(write(tmp_path, files), split=split)
        example = source[0]
        assert (len(source), source.id_at(0)) == (1, "a")
        assert (source.class_names, source.category_ids) == ({1: "cat", 2: "no"}, {1: 0, 2: 1})
        assert example["boxes"].tolist() == [[5, 10, 15, 30]]
        assert (example["classes"].tolist(), example["areas"].tolist()) == ([2], [200])


def test_boxes_and_polygons_mix_and_follow_the_upright_image(tmp_path):
    lines = BOX + "0 0 0 0.5 0 0.5 0.25 0 0.25"
    source = open_source(write(tmp_path, {"a.jpg": picture(orientation=6), "a.txt": lines}))
    example = source[0]
    assert example["boxes"].tolist() == [[10, 5, 30, 15], [0, 0, 10, 10]]
    assert example["masks"][0] is None and source.image_sizes().tolist() == [[40, 20]]
    np.testing.assert_array_equal(
        decode_mask(example["masks"][1], 40, 20), np.pad(np.ones((10, 10)), [(0, 30), (0, 10)])
    )


@pytest.mark.parametrize(
    "line",
    [
        "1.0\t5e-1  .5 0.5 0.5 \r\n\r\n",
        "1 0,5 0,5 0,5 0,5",
        "1,0.5,0.5,0.5,0.5",
        "\ufeff" + BOX,
        "# made by hand\n" + BOX,
    ],
)
def test_loosely_written_lines_read_the_same(tmp_path, line):
    assert open_source(write(tmp_path, {"a.jpg": picture(), "a.txt": line}))[0]["boxes"].tolist() == [[5, 10, 15, 30]]


def test_a_listed_class_has_the_number_of_its_line(tmp_path):
    write(tmp_path, {"classes.txt": "#1\n\ncat\n\n", "a.jpg": picture(), "a.txt": "2 0.5 0.5 1 1"})
    assert open_source(tmp_path).class_names == {1: "#1", 3: "cat"}


def test_keypoints_are_not_taken_for_polygons(tmp_path):
    files = {
        **NESTED,
        "labels/train/a.txt": BOX.strip() + " 0 0 2 1 1 2",
        "data.yaml": NAMES + "kpt_shape: [2, 3]",
    }
    assert open_source(write(tmp_path, files))[0]["boxes"].tolist() == [[5, 10, 15, 30]]


def test_unmatched_files_are_noted(tmp_path):
    source = open_source(write(tmp_path, {**NESTED, "images/train/b.jpg": picture(), "labels/train/c.txt": BOX}))
    assert source.instance_counts().tolist() == [1, 0]
    assert "b.jpg'" in source.notes["images_without_labels"] and "c.txt'" in source.notes["unread_annotations"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.5", "Line 2: .*3 numbers"),
        ("1 0.5 0.5 0.5 0.5 0.9", "Line 2: .*confidences"),
        ("1 20 10 5 5", "Line 2: 20 is not a fraction"),
        ("cat 0.5 0.5 0.5 0.5", "Line 2: 'cat' is not a number"),
        ("-1 0.5 0.5 0.5 0.5", "Line 2: The class is -1"),
        ("2 0.5 0.5 0.5 0.5", "class id 2"),
    ],
)
def test_a_bad_line_spoils_only_its_record(tmp_path, line, cause):
    files = {"data.yaml": NAMES, **NESTED, "images/train/b.jpg": picture(), "labels/train/b.txt": BOX + line}
    source = open_source(write(tmp_path, files))
    with pytest.raises(DataError, match=f"b.txt, record 1 .*{cause}"):
        source[1]
    assert source.instance_counts().tolist() == [1, -1]


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("names: [cat", "not valid YAML"),
        ("names: !!python/object/apply:dict [[1]]", "names: must be"),
        (NAMES + "train: lost/images", "'lost/images' is not in"),
        (NAMES + "train: a\nval: b", "several splits"),
        (NAMES + "#" * 2**20, "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_yaml_file_gets_one_clear_error(tmp_path, yaml, cause):
    with pytest.raises(DataError, match=cause):
        open_source(write(tmp_path, {"data.yaml": yaml, **NESTED}))


def test_a_broken_yaml_file_above_the_named_folder_is_only_warned_of(tmp_path):
    source = open_source(write(tmp_path, {"data.yaml": "names: [cat", **NESTED}) / "labels")
    assert source[0]["classes"].tolist() == [2] and "data.yaml, line" in source.notes["class_list_missing"]


def labelled(*folders):
    return {
        f"{each}/{n}.{end}": content
        for n, each in enumerate(folders)
        for end, content in (("jpg", picture()), ("txt", BOX))
    }


def test_batches_that_number_their_classes_differently_are_refused_with_a_way_that_works(tmp_path):
    write(tmp_path, {**labelled("day1", "day2"), "day1/classes.txt": "cat\ndog\n", "day2/classes.txt": "dog\ncat\n"})
    with pytest.raises(DataError, match=r"day1/classes.txt and day2/classes.txt.*mix"):
        open_source(tmp_path)
    days = [open_source(tmp_path / day, class_names=["cat", "dog"]) for day in ("day1", "day2")]
    assert [day.class_names[day[0]["classes"][0]] for day in days] == ["dog", "cat"]


def test_a_class_folder_named_train_stays_in_its_split(tmp_path):
    write(tmp_path, {**labelled("train/bus", "train/train", "val/bus", "val/train"), "classes.txt": "bus\ntrain\n"})
    assert [len(open_source(tmp_path, split=split)) for split in ("train", "val")] == [2, 2]


@pytest.mark.parametrize(
    "beside",
    [
        {"cifar.data": "classes=2\ntrain=train.list\nlabels=labels.txt\n"},
        {"runs/detect/exp/labels/cat.txt": BOX},
        {"bboxes.csv": "file,xmin,ymin,xmax,ymax\ntrain/cat/cat.jpg,1,1,5,5\n"},
    ],
)
def test_class_folders_stay_class_folders_beside_a_detectors_files(tmp_path, beside):
    files = {
        f"{split}/{name}/{name}{n or ''}.jpg": picture()
        for split in ("train", "val")
        for name in ("cat", "dog")
        for n in range(6)
    }
    source = open_source(write(tmp_path, files | beside), split="train")
    assert [example["label"] for example in source] == [0] * 6 + [1] * 6
