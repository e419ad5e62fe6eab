import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxinput
from jaxinput import DataError, Loader, open_source, recipes, transforms
from jaxinput.sources.formats.label_maps import palettes
from tests.promises import check_promises
from tests.sources.loose_files import annotation, coco, encode, picture, voc, write, write_coco

FURTHER = ("keypoints", "quads", "label_map", "segment_map", "segment_ids", "depth", "text", "negative_classes")
LABELS = np.repeat(np.uint8([0, 1, 2, 255]), 10)[None].repeat(20, axis=0)


def png(values, palette=None):
    image = Image.fromarray(np.asarray(values))
    if palette:
        image.putpalette(palette)
    return encode(image, "PNG")


def examples(source):
    return [source[index] for index in range(len(source))]


@pytest.fixture(scope="module")
def foreign(shared):
    return shared / "data/foreign"


def test_coco_keypoints_and_captions(shared):
    source = open_source(path := shared / "data/coco/person_keypoints.json")
    expected = {}
    for each in json.loads(path.read_text())["annotations"]:
        expected.setdefault(each["image_id"], []).append(np.reshape(each["keypoints"], (17, 3))[:, [1, 0, 2]])
    for index, example in enumerate(examples(source)):
        assert np.array_equal(example["keypoints"], np.reshape(expected.get(source.id_at(index), []), (-1, 17, 3)))
    assert sum(map(len, expected.values())) == 342 and source.keypoint_names[1] == "left_eye"
    captions = open_source(shared / "data/coco/captions.json")
    assert captions.fields == {"image", "text"} and [len(each["text"]) for each in examples(captions)] == [5] * 178


def test_panoptic_segments(foreign):
    source = open_source(foreign / "panoptic/panopticapi/panoptic_examples.json")
    assert (len(source.class_names), len(source.thing_classes)) == (133, 80)
    assert sum(len(each["boxes"]) for each in examples(source)) == 50
    for each in examples(source):
        assert [(each["segment_map"] == number).sum() for number in each["segment_ids"]] == each["areas"].tolist()
        assert np.array_equal(each["label_map"] == 255, each["segment_map"] == 0)
        assert set(np.unique(each["label_map"])) == {255, *each["classes"]}


def test_lvis_lists(foreign):
    source = open_source(path := foreign / "lvis/lvis_val_6.json")
    for example, image in zip(examples(source), json.loads(path.read_text())["images"], strict=True):
        assert example["negative_classes"].tolist() == image["neg_category_ids"]
        assert example["not_exhaustive_classes"].tolist() == image["not_exhaustive_category_ids"]
    assert len(source.class_frequencies) == 1230


@pytest.mark.parametrize(("name", "key", "total"), [("coco8-pose", "keypoints", 21), ("dota8", "quads", 133)])
def test_yolo_points(foreign, name, key, total):
    count = 0
    for split in ("train", "val"):
        source = open_source(foreign / "yolo" / name, split=split)
        for index, example in enumerate(examples(source)):
            lines = np.loadtxt(foreign / "yolo" / name / "labels" / split / f"{source.id_at(index)}.txt", ndmin=2)
            points = lines[:, 5:].reshape(-1, 17, 3) if key == "keypoints" else lines[:, 1:].reshape(-1, 4, 2)
            assert example[key][..., :2] == pytest.approx(points[..., 1::-1] * source.image_sizes()[index], abs=1e-3)
            assert np.array_equal(example[key][..., 2:], points[..., 2:])
            count += len(lines)
    assert count == total


def test_yolo_keypoints_without_visibility(tmp_path):
    lines = "0 .5 .5 .5 .5 .25 .5 0 0\n0 .5 .5 .2 .2\n0 .5 .5 .3 .3 .1"
    files = {
        "images/a.jpg": picture(),
        "labels/a.txt": lines,
        "data.yaml": "train: images\nnames: [a]\nkpt_shape: [2, 2]",
    }
    source = open_source(write(tmp_path, files))
    assert source[0]["keypoints"].tolist() == [[[10, 10, 2], [0, 0, 0]], [[0] * 3] * 2, [[0] * 3] * 2]
    assert "a.txt, line 3" in source.notes["unread_fields"]


def test_turned_boxes_give_their_corners(tmp_path):
    objects = [annotation(attributes={"rotation": 90}), annotation(bbox=(0, 0, 2, 1))]
    quads = open_source(write_coco(tmp_path, coco(annotations=objects)) / "labels.json")[0]["quads"]
    assert quads.round(4).tolist() == [[[0, 25], [20, 25], [20, 15], [0, 15]], [[0, 0], [0, 2], [1, 2], [1, 0]]]


@pytest.mark.parametrize(
    ("name", "split", "count", "values", "classes"),
    [
        ("voc_flat", None, 1, {0, 2, 15, 255}, 0),
        ("voc_rgb_masks", None, 2, {*range(21), 255}, 0),
        ("ade20k", None, 3, set(range(151)), 150),
        ("cityscapes_mmseg", None, 1, {*range(19), 255}, 19),
        ("cityscapes_datumaro", "test", 2, set(range(20)), 19),
        ("membrane", None, 3, {0, 1}, 2),
    ],
)
def test_real_label_maps(foreign, name, split, count, values, classes):
    source = open_source(foreign / "semantic" / name, split=split)
    assert (len(source), len(source.class_names), source.notes.keys() - {"unread_masks"}) == (count, classes, set())
    for example, size in zip(examples(source), source.image_sizes().tolist(), strict=True):
        found = np.asarray(example["label_map"])
        assert (found.dtype, list(found.shape)) == (np.uint8, size)
        assert len(np.unique(found)) > 1 and set(np.unique(found)) <= values


def test_cityscapes_ids_become_train_ids(foreign, tmp_path):
    folder = foreign / "semantic/cityscapes_mmseg"
    files = {
        str(file.relative_to(folder)): file.read_bytes() for file in folder.glob("*/*") if "Train" not in file.name
    }
    same = open_source(write(tmp_path, files))[0]["label_map"] == open_source(folder)[0]["label_map"]
    assert same.mean() > 0.99  # The sample's two maps were reduced apart.


def test_depth_keeps_its_16_bits(foreign):
    depths = [np.asarray(each["depth"]) for each in examples(open_source(foreign / "depth/seven_scenes"))]
    assert (len(depths), depths[0].dtype, np.max(depths)) == (2, np.uint16, 3493)


def test_voc_has_maps_for_some_images(foreign):
    folder = foreign / "voc/voc2012"
    first, second = examples(open_source(folder))
    assert np.array_equal(first["label_map"], Image.open(folder / "SegmentationClass/2007_000063.png"))
    assert "label_map" not in second
    assert open_source(folder, format="label_maps").class_names[15] == "person"
    renamed = open_source(folder, class_names=["person", "dog", "chair"])[0]
    assert set(np.unique(renamed["label_map"])) == {0, 255, *renamed["classes"]}


COLOURS = np.uint8([[0, 0, 0], [9, 200, 9], [250, 1, 1], [224, 224, 192]])
COLOURED = COLOURS[LABELS.clip(max=3)]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/train/{}.jpg", "masks/train/{}.png"),
        ("train/img/{}.jpg", "train/labels/{}.png"),
        ("train_images/{}.jpg", "train_masks/{}_mask.png"),
        ("train/{}.jpg", "trainannot/{}.png"),
        ("img_dir/train/{}.jpg", "ann_dir/train/{}.png"),
        ("train/{}.jpg", "train/{}_mask.png"),
        ("images/train/image_{}.jpg", "masks/train/mask_{}.png"),
    ],
)
def test_layouts(tmp_path, image, mask):
    files = {}
    for split, shift in (("train", 0), ("val", 5)):
        for number in range(3):
            files[image.replace("train", split).format(number)] = picture(seed=number)
            files[mask.replace("train", split).format(number)] = png(np.roll(LABELS, number + shift))
    source = open_source(write(tmp_path, files), split="val")
    assert (len(source), dict(source.notes)) == (3, {})
    for number, example in enumerate(examples(source)):
        assert example["image"] == picture(seed=number)
        assert np.array_equal(example["label_map"], np.roll(LABELS, number + 5))


@pytest.mark.parametrize(
    ("mask", "extra", "expected"),
    [
        (png(LABELS, COLOURS.ravel().tolist() * 64), {}, LABELS),
        (png(np.dstack([LABELS] * 3)), {}, LABELS),
        (png(LABELS.astype(np.uint16) * 2), {}, LABELS.astype(int) * 2),
        (png(LABELS == 1), {}, LABELS == 1),
        (png(COLOURED), {"labelmap.txt": "# label:color\ncat:9,200,9::\nbackground:0,0,0::\ndog:250,1,1::"}, LABELS),
        (png(COLOURED), {"class_dict.csv": "name,r,g,b\nsky,0,0,0\ncat,9,200,9\ndog,250,1,1"}, LABELS),
        (png(COLOURED), {}, np.uint8([0, 1, 3, 2])[LABELS.clip(max=3)]),
    ],
    ids=["palette", "grey in RGB", "16 bits", "1 bit", "CVAT's colours", "a table of colours", "unnamed colours"],
)
def test_codings(tmp_path, mask, extra, expected):
    source = open_source(write(tmp_path, {"images/a.jpg": picture(), "masks/a.png": mask, **extra}))
    assert np.array_equal(source[0]["label_map"], expected)


def test_jpeg_masks_are_divided_with_a_warning(tmp_path):
    y, x = np.mgrid[:64, :64]
    disc = np.hypot(y - 30, x - 30) < 20
    source = open_source(
        write(tmp_path, {"images/a.jpg": picture(64, 64), "masks/a.jpg": encode(disc * np.uint8(255))})
    )
    assert np.array_equal(source[0]["label_map"], disc) and "soft_label_maps" in source.notes


def test_a_map_is_turned_with_its_image(tmp_path):
    source = open_source(write(tmp_path, {"images/a.jpg": picture(orientation=6), "masks/a.png": png(LABELS)}))
    assert np.array_equal(source[0]["label_map"], np.rot90(LABELS, -1))


def test_class_folders_named_mask_stay_classes(tmp_path):
    files = {f"{name}/{number}.jpg": picture(seed=number) for name in ("mask", "nomask") for number in range(3)}
    assert open_source(write(tmp_path, files)).class_names == {0: "mask", 1: "nomask"}


def test_a_bad_map_is_named_and_can_be_skipped(tmp_path):
    files = {f"images/{number}.jpg": picture() for number in range(9)}
    files |= {f"masks/{number}.png": png(LABELS) for number in (*range(8), 20)}
    files |= {"masks/3.png": png(LABELS[:10]), "masks/5.png": png(LABELS)[:60]}
    source = open_source(write(tmp_path, files))
    assert "images/8.jpg" in source.notes["images_without_maps"] and "20.png" in source.notes["unread_label_maps"]
    recipe = recipes.Classification(image_size=16, keep=["label_map"])
    with pytest.raises(DataError, match=r"masks/3\.png: The map is 40x10, but its image is 40x20"):
        Loader(source, recipe, global_batch_size=8, mode="predict").batch_at(0)
    batch = Loader(source, recipe, global_batch_size=8, mode="predict", on_error="skip").batch_at(0)
    assert np.flatnonzero(~np.asarray(batch["valid"])).tolist() == [3, 5]
    assert {finding.index for finding in jaxinput.check(source).findings if finding.severity == "error"} == {3, 5}


@pytest.mark.parametrize(
    "path",
    ["../coco/person_keypoints.json", "../coco/captions.json", "panoptic/panopticapi/panoptic_examples.json",
     "lvis/lvis_val_6.json", "semantic/ade20k", "depth/seven_scenes", "voc/voc2012", "yolo/dota8/images/val"],
)  # fmt: skip
def test_convert_keeps_them_all(foreign, tmp_path, path):
    source = open_source(foreign / path)[:3]
    jaxinput.convert(source, tmp_path)
    converted = open_source(tmp_path)
    assert converted.fields == source.fields
    for name in jaxinput.source.DESCRIPTION:
        assert getattr(converted, name) == getattr(source, name)
    for ours, theirs in zip(examples(converted), pickle.loads(pickle.dumps(examples(source))), strict=True):
        assert ours.keys() == theirs.keys()
        assert all(np.array_equal(ours[key], theirs[key]) for key in ours.keys() & FURTHER)


def test_they_reach_a_batch_only_on_request(shared, foreign):
    people = open_source(shared / "data/coco/person_keypoints.json")[:16]
    plain = [
        transforms.Decode(),
        transforms.Squeeze(image_size=32),
        transforms.PadInstances(max_instances_per_image=20),
    ]
    assert "keypoints" not in Loader(people, plain, global_batch_size=8).batch_at(0)
    recipe = recipes.RetinaNet(image_size=128, keep=["keypoints"])
    batch, *_ = check_promises(lambda **options: Loader(people, recipe, global_batch_size=8, **options))
    assert batch["keypoints"].shape == (8, 100, 17, 3)
    maps, recipe = open_source(foreign / "semantic/ade20k"), [transforms.Decode(fields=["label_map"]), plain[1]]
    check_promises(lambda **options: Loader(maps, recipe, global_batch_size=8, **options))


def test_a_mixture_renumbers_maps_or_leaves_them_out(tmp_path):
    for name, classes in (("a", "bg\ncat\ndog"), ("b", "bg\ndog\nowl")):
        write(tmp_path / name, {"images/a.jpg": picture(), "masks/a.png": png(LABELS), "classes.txt": classes})
    mixed = jaxinput.mix([open_source(tmp_path / name) for name in "ab"])
    assert np.asarray(mixed[1]["label_map"])[0, ::10].tolist() == [0, 2, 3, 255]
    with_points = write_coco(tmp_path / "c", coco(annotations=[annotation(keypoints=[1, 2, 2])])) / "labels.json"
    without = write(tmp_path / "d", {"a.jpg": picture(), "a.xml": voc(("cat", 1, 1, 5, 5))})
    assert "keypoints" not in jaxinput.mix([open_source(with_points), open_source(without)])[0]


VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["id", "bbox", "category_id"]), inner),
)


@given(
    st.sampled_from(["keypoints", "caption", "segments_info", "file_name", "neg_category_ids"]), VALUES, st.booleans()
)
def test_any_value_is_read_or_refused(tmp_path_factory, key, value, has_box):
    item = annotation() if has_box else {"image_id": 1, "file_name": "a.png", "segments_info": []}
    content = coco(annotations=[{**item, key: value}])
    content["images"][0][key] = value if key == "neg_category_ids" else "a.jpg"
    try:
        open_source(write_coco(tmp_path_factory.mktemp("fuzz"), content) / "labels.json")[0]
    except DataError as error:
        assert "labels.json" in str(error)


@given(st.text('ab 0259,:;\t\n#"', max_size=60))
def test_any_list_of_classes_is_read_or_refused(content):
    try:
        listed = palettes.parse(content)
    except DataError:
        return
    assert set(listed.colours.values()) <= listed.names.keys()


@pytest.mark.parametrize(
    ("table", "names"),
    [
        ('sep=,\n"name","r","g","b",note\n"sky, clear",0,0,0,x\n,,,\nsea,1,1,1,\n', ["sky, clear", "sea"]),
        ("Idx,Ratio,Train,Val,Stuff,Name\n0,0.1,9,9,1,sky\n1,0.2,9,9,0,sea\n", ["sky", "sea"]),
        ("name,r,g,b\nsky,0,0,0\nsea,n/a,1,1\n", []),
    ],
)
def test_tables_of_classes_as_spreadsheets_save_them(tmp_path, table, names):
    files = {"images/a.jpg": picture(), "masks/a.png": encode(np.eye(20, 40, dtype=np.uint8), "PNG")}
    source = open_source(write(tmp_path, {**files, "class_dict.csv": table}))
    assert (list(source.class_names.values()), "unread_class_list" in source.notes) == (names, not names)


def test_a_split_without_maps_has_the_ids_of_its_own_folder(tmp_path):
    for name in ("train/a.jpg", "train_masks/a_mask.png", "test/b.jpg"):
        (tmp_path / name).parent.mkdir()
        Image.fromarray(np.eye(16, dtype=np.uint8) * 255).save(tmp_path / name)
    assert jaxinput.open_source(tmp_path, split="train").id_at(0) == "a"
    for source in (jaxinput.open_source(tmp_path, split="test"), jaxinput.open_source(tmp_path / "test")):
        assert source.id_at(0) == "b.jpg"
