"""What the keys of a tf.Example become."""

import numpy as np
import pytest

from jaxinput import DataError, Source, open_source, recipes
from jaxinput.errors import ConfigError
from tests.sources.records import assert_same_example, detection, picture, write_tfrecord

LABEL_MAP = 'item {\n  id: 1\n  name: \'café\'\n}\nitem { name: "/m/0", id: 3, display_name: "dog" rare: true }\n'
TWO_BOXES = [(0, 0, 0.5, 0.5), (0.5, 0.5, 1.25, 1)]


@pytest.fixture
def opened(tmp_path):
    return lambda *records, **options: open_source(write_tfrecord(tmp_path / "data", records), **options)


def test_detection_keys(opened):
    mask = picture(format="PNG")
    record = detection(boxes=TWO_BOXES, classes=[90, 3], is_crowd=[0, 2], area=[7.5, 9.0], mask=[mask, b""])
    source = opened(record | {"image/height": 999, "image/width": -1})
    expected = {
        "image": picture(),
        "boxes": np.array([[0.0, 0, 10, 20], [10, 20, 25, 40]]),  # By the true size, and not clipped.
        "classes": np.int32([90, 3]),
        "is_crowd": np.array([False, True]),
        "areas": np.float32([7.5, 9]),
        "masks": [mask, None],
    }
    assert_same_example(source[0], expected)
    assert source.fields == expected.keys()


def test_a_record_gets_the_fields_that_others_have(opened):
    source = opened({"image/encoded": picture()}, detection(), detection(is_crowd=[1], area=[1.0], mask=[b"m"]))
    assert [len(source[0][key]) for key in ("boxes", "classes", "is_crowd", "areas", "masks")] == [0] * 5
    assert source[0]["boxes"].shape == (0, 4)
    assert (source[1]["areas"].tolist(), source[1]["is_crowd"].tolist()) == ([5 * 25], [False])
    assert source[1]["masks"] == [None]


def test_the_index_agrees_with_a_scan(opened):
    source = opened(
        detection(boxes=[*TWO_BOXES, (0.5, 0.5, 0.5, 1), (2, 2, 3, 3)], classes=[4, 2, 2, 1], source_id="7.jpg"),
        detection(picture(8, 6), boxes=[], classes=[], source_id="8.jpg"),
        detection(b"junk", source_id="9.jpg"),
    )
    assert source.instance_counts().tolist() == [2, 0, -1]
    for name in ("numeric_ids", "image_sizes", "instance_counts", "instance_classes"):
        np.testing.assert_array_equal(getattr(source, name)(), getattr(Source, name)(source), strict=True)


@pytest.mark.parametrize(
    ("stored", "exact", "numeric"),
    [
        (["16777217", "3"], [16777217, 3], [16777217, 3]),
        (["10236529664", "3"], [10236529664, 3], None),
        (["a.jpg", "3"], ["a.jpg", "3"], None),
        (["007", "3"], ["007", "3"], [7, 3]),
        (["5", "5"], [5, 5], None),
        ([None, ""], [0, 1], [0, 1]),
    ],
)
def test_ids_come_back_exactly(opened, stored, exact, numeric):
    source = opened(*(detection(source_id=value) for value in stored))
    assert [source.id_at(0), source.id_at(1)] == exact
    assert numeric == (None if source.numeric_ids() is None else source.numeric_ids().tolist())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image/object/bbox/xmax": [0.1, 0.2]}, "'image/object/bbox/xmax' has 2 values, but .* has 1"),
        ({"image/object/is_crowd": [0, 0]}, "'image/object/is_crowd' has 2 values"),
        ({"image/object/class/label": [1.0]}, "must be of type int64_list"),
        ({"image/object/class/label": np.ones(100_001, int)}, "100,001 objects, past the limit"),
        ({"image/encoded": []}, "has no 'image/encoded'"),
        ({"image/encoded": b"junk"}, "not a JPEG"),
    ],
)
def test_a_bad_record_is_named(opened, change, message):
    source = opened(detection(), detection() | change)
    with pytest.raises(DataError, match=f"data, record 1: .*{message}"):
        source[1]


@pytest.mark.parametrize(
    ("stored_size", "exif", "orientation"),
    [
        (None, "auto", None),
        ((20, 40), "auto", None),
        ((40, 20), "auto", 6),
        ((40, 20), "ignore", None),
        (None, "apply", 6),
    ],
)
def test_exif_is_ignored_unless_the_size_or_the_user_says_otherwise(opened, stored_size, exif, orientation):
    size = dict(zip(("image/height", "image/width"), stored_size or (), strict=False))
    source = opened(detection(picture(20, 40, orientation=6), boxes=[(0, 0, 1, 1)]) | size, exif=exif)
    upright = [40, 20] if orientation else [20, 40]
    assert source[0].get("orientation") == orientation
    assert source[0]["boxes"][0, 2:].tolist() == source.image_sizes()[0].tolist() == upright


def test_imagenet_labels_count_from_one(opened):
    def record(label):
        hint = detection(classes=[])
        return hint | {
            "image/class/label": label,
            "image/class/text": f"class {label}",
            "image/filename": "n1.JPEG",
        }

    source = opened(record(1), record(1000), record(-1))
    assert [source[index]["label"] for index in range(3)] == [0, 999, -1]
    assert (source.fields, source.id_at(0)) == ({"image", "label"}, "n1.JPEG")
    assert source.class_names == {0: "class 1", 999: "class 1000"}
    assert np.array(source.instance_classes()).tolist() == [[0, 1], [0, 999]]
    with pytest.raises(DataError, match="class_offset=0"):
        opened(record(0), record(4))
    assert opened(record(0), record(4), class_offset=0)[1]["label"] == 4


def test_other_keys_can_be_mapped_and_added(opened):
    record = {"jpeg": picture(), "yxyx": [0, 0, 0.5, 0.25], "kind": 2, "name": "x", "weight": 0.5}
    keys = {"image": "jpeg", "boxes": "yxyx", "classes": "kind", "id": "name", "w": "weight"}
    source = opened(record, keys=keys)
    assert source[0]["boxes"].tolist() == [[0, 0, 10, 10]]
    assert (source[0]["classes"].tolist(), source[0]["w"], source.id_at(0)) == ([2], 0.5, "x")
    assert opened(record)[0].keys() == record.keys()
    with pytest.raises(ConfigError, match=r"'jpg', which the records lack. Did you mean 'jpeg'"):
        opened(record, keys={"image": "jpg"})
    with pytest.raises(ConfigError, match="'class', which no record has"):
        opened(record, keys={"image": "jpeg", "label": "class"})


def test_unencoded_pixels(opened):
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3, 1)
    example = opened({"image_raw": pixels.tobytes(), "height": 2, "width": 3, "label": 0})[0]
    assert_same_example(example, {"image": np.repeat(pixels, 3, axis=2), "label": 0})


def test_magenta_nsynth_notes(opened):
    source = opened({"audio": [0.5, -0.25], "pitch": 60, "sample_rate": 8000, "note_str": "bass_001-060"})
    assert_same_example(source[0], {"audio": np.float32([0.5, -0.25]), "sample_rate": 8000, "label": 60})
    assert source.id_at(0) == "bass_001-060"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_label_map_beside_the_records_names_the_classes(opened, tmp_path, encoding):
    (tmp_path / "map.pbtxt").write_text("# Ours\n" + LABEL_MAP, encoding=encoding, newline="\r\n")
    source = opened(detection(classes=[3]), detection(classes=[2]))
    assert source.class_names == {1: "café", 3: "dog"}
    assert source[0]["classes"].tolist() == [3]
    with pytest.raises(DataError, match=r"record 1: The class id 2 is not in .*map.pbtxt"):
        source[1]


def test_label_maps_that_are_broken_or_ambiguous(opened, tmp_path):
    (tmp_path / "a.pbtxt").write_text(LABEL_MAP)
    (tmp_path / "b.pbtxt").write_text("item { id: 1 name: 'cow' }")
    assert opened(detection(text=["cow"])).class_names == {1: "cow"}
    with pytest.raises(DataError, match=r"several label maps: a.pbtxt, b.pbtxt. Pass label_map="):
        opened(detection())
    assert opened(detection(), label_map=tmp_path / "b.pbtxt").class_names == {1: "cow"}
    assert opened(detection(), label_map=False).class_names == {}
    (tmp_path / "b.pbtxt").write_text("item {\n id: one }")
    with pytest.raises(DataError, match=r"b.pbtxt: The label map cannot be read: 2:"):
        opened(detection())


def test_another_datasets_label_map_in_the_same_folder_is_passed_over(opened, tmp_path):
    (tmp_path / "other.pbtxt").write_text(LABEL_MAP)
    assert opened(detection(classes=[64], text=["plant"])).class_names[64] == "plant"


def test_without_a_label_map_no_class_id_depends_on_the_classes_that_occur(opened):
    def numbered_as(names, **options):
        source = opened(*(detection(classes=[key], text=[name]) for key, name in names.items()), **options)
        last = int(source[-1]["classes"][0])
        return last, recipes.SSD().class_map(source).index(last) + 1

    assert numbered_as({1: "ant", 2: "bee", 3: "cow"}) == numbered_as({3: "cow"}) == (3, 3)
    assert numbered_as({0: "ant", 2: "cow"}, class_offset=1) == numbered_as({2: "cow"}, class_offset=1) == (3, 3)
    assert numbered_as({1: "person", 90: "toothbrush"}) == numbered_as({90: "toothbrush"}) == (90, 80)
    cranes = {"class_names": {1: "crane", 2: "crane"}}
    assert numbered_as({1: "crane", 2: "crane"}, **cranes) == numbered_as({2: "crane"}, **cranes) == (2, 2)


def test_class_zero_is_never_silently_background(opened, tmp_path):
    with pytest.raises(DataError, match="class_offset=1"):
        opened(detection(classes=[0], text=["cat"]))
    shifted = opened(detection(classes=[0], text=["cat"]), class_offset=1)
    assert (shifted[0]["classes"].tolist(), shifted.class_names, shifted.category_ids) == (
        [1],
        {1: "cat"},
        {1: 0},
    )
    (tmp_path / "map.pbtxt").write_text("item { id: 0 name: 'cat' } item { id: 1 name: 'dog' }")
    assert opened(detection(classes=[1]))[0]["classes"].tolist() == [2]


def test_imposed_names_are_matched_with_those_in_the_records(opened):
    source = opened(detection(classes=[1], text=["dog"]), class_names={1: "cat", 2: "dog"})
    assert (source[0]["classes"].tolist(), source.category_ids) == ([2], {2: 1})
