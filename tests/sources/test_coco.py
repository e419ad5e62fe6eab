import json
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinput.errors import ConfigError, DataError
from jaxinput.ops import codecs
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.source import Source
from jaxinput.sources.formats.coco import json_stream
from jaxinput.sources.opening import open_source
from jaxinput.sources.storage import Storage
from tests.ops.test_mask_codecs import BLOCK, POLYGON, RUNS, STRING
from tests.sources.loose_files import annotation, coco, image, picture, write, write_coco

TWO = [image(1, "a.jpg"), image(2, "b.jpg")]


def test_an_example_follows_the_contract(tmp_path):
    annotations = [annotation(2, area=7.5, iscrowd=1), annotation(2, [0.1, 0.2, 0.3, 50], 2)]
    source = open_source(write_coco(tmp_path, coco(TWO, annotations)))
    example = pickle.loads(pickle.dumps(source))[1]
    assert set(example) == source.fields == {"image", "boxes", "classes", "is_crowd", "areas"}
    assert example["image"] == picture(seed=1)
    fractions = np.float32([0.2 / 20, 0.1 / 40, (0.2 + 50) / 20, (0.1 + 0.3) / 40])
    np.testing.assert_array_equal(example["boxes"], [[5, 10, 15, 30], fractions * np.array([20, 40, 20, 40.0])])
    np.testing.assert_array_equal(example["classes"], np.int32([1, 2]), strict=True)
    np.testing.assert_array_equal(example["is_crowd"], [True, False], strict=True)
    np.testing.assert_array_equal(example["areas"], np.float32([7.5, 15]), strict=True)
    assert source[0]["boxes"].shape == (0, 4)
    assert source.class_names == {1: "cat", 2: "dog"}


def test_the_index_answers_as_a_scan_does(tmp_path):
    images = [*TWO, image(3, height=None, width=None), image(4, "gone.jpg", height=0), image(5)]
    boxes = [[0, 0, 0, 5], [39, 19, 9, 9], [40, 0, 5, 5], [1, 1, -1, 3], [0, 0, 1e300, 1], [2, 2, 2, 2]]
    annotations = [annotation(owner, box, 2) for box in boxes for owner in (3, 1)] + [annotation(5, None)]
    source = open_source(write_coco(tmp_path, coco(images, annotations)))
    assert source.instance_counts().tolist() == Source.instance_counts(source).tolist() == [2, 0, 2, -1, -1]
    assert source.image_sizes()[:4].tolist() == [[20, 40]] * 3 + [[0, 0]]
    np.testing.assert_array_equal(source.instance_classes(), Source.instance_classes(source))
    assert source.numeric_ids().tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("orientation", "size", "exif", "applied"),
    [
        (6, (40, 20), "auto", 6),
        (6, (20, 40), "auto", 1),
        (6, (None, None), "auto", 6),
        (3, (20, 40), "auto", 3),
        (3, (20, 40), "ignore", 1),
        (6, (40, 20), "ignore", 1),
        (6, (20, 40), "apply", 6),
    ],
)
def test_exif_follows_the_annotated_size(tmp_path, orientation, size, exif, applied):
    content = coco([image(height=size[0], width=size[1])], [annotation(bbox=[5, 5, 5, 5])])
    source = open_source(write_coco(tmp_path, content, a=picture(orientation=orientation)), exif=exif)
    example = source[0]
    assert example.get("orientation", 1) == applied
    assert tuple(source.image_sizes()[0]) == codecs.decode(example["image"], orientation=applied).shape[:2]
    assert example["boxes"].tolist() == [[5, 5, 10, 10]]


def test_a_size_that_disagrees_names_the_record_and_a_way_out(tmp_path):
    write_coco(tmp_path, coco([image(height=40, width=20)]))
    with pytest.raises(DataError, match=r"labels.json, record 0 .*a.jpg.*is 40x20.*as 20x40.*check_sizes=False"):
        open_source(tmp_path)[0]
    source = open_source(tmp_path, check_sizes=False)
    assert source[0]["boxes"].tolist() == [[5, 10, 15, 30]] and source.image_sizes().tolist() == [[20, 40]]


@pytest.mark.parametrize(
    ("categories", "names", "back"),
    [
        ({0: "cat", 1: "dog"}, {1: "cat", 2: "dog"}, {1: 0, 2: 1}),
        ({1: "cat", 3: "emu", 90: "dog"}, {1: "cat", 3: "emu", 90: "dog"}, {}),
        ({0: "_background_", 1: "cat", 2: "dog"}, {1: "cat", 2: "dog"}, {}),
        ({"c": "cat", "d": "dog"}, {1: "cat", 2: "dog"}, {1: "c", 2: "d"}),
    ],
)
def test_the_class_mapping_is_visible_and_reversible(tmp_path, categories, names, back):
    annotations = [annotation(category_id=key) for key, name in categories.items() if name in ("cat", "dog")]
    source = open_source(write_coco(tmp_path, coco(None, annotations, categories)))
    assert (source.class_names, source.category_ids) == (names, back)
    assert [names[value] for value in source[0]["classes"]] == ["cat", "dog"]


@pytest.mark.parametrize(("parents", "dog"), [(["none", "pets"], 1), (["pets", "pets"], 2)])
def test_a_parent_category_0_is_a_placeholder(tmp_path, parents, dog):
    content = coco(categories={0: "pets", 1: "dog"})
    for category, parent in zip(content["categories"], parents, strict=True):
        category["supercategory"] = parent
    assert open_source(write_coco(tmp_path, content))[0]["classes"].tolist() == [dog]


def test_an_undeclared_class_0_is_never_background(tmp_path):
    write_coco(tmp_path, coco(annotations=[annotation(category_id=0)]))
    with pytest.raises(DataError, match="class_offset=1"):
        open_source(tmp_path)
    assert open_source(tmp_path, class_offset=1)[0]["classes"].tolist() == [1]


def test_class_names_impose_a_mapping(tmp_path):
    source = open_source(write_coco(tmp_path, coco()), class_names={4: "dog", 7: "cat"})
    assert source[0]["classes"].tolist() == [7] and source.fingerprint != open_source(tmp_path).fingerprint


@pytest.mark.parametrize(
    ("ids", "numeric"),
    [
        (["a.jpg", "b.jpg"], None),
        ([16777217, 10236529664], None),
        ([2**70, -1], None),
        ([16777217, "007"], [16777217, 7]),
    ],
)
def test_ids_come_back_exactly(tmp_path, ids, numeric):
    images = [image(ids[0], "a.jpg"), image(ids[1], "b.jpg")]
    source = open_source(write_coco(tmp_path, coco(images, [annotation(ids[0]), annotation(ids[1], category_id=2)])))
    assert [source.id_at(0), source.id_at(1)] == ids
    assert [source[0]["classes"].tolist(), source[1]["classes"].tolist()] == [[1], [2]]
    np.testing.assert_equal(source.numeric_ids(), numeric)


@pytest.mark.parametrize("repeated", [0, "x-1", 2**80])
def test_repeated_annotation_ids_lose_nothing_and_are_listed(tmp_path, repeated):
    annotations = [annotation(1, id=repeated), annotation(2, [0, 0, 5, 5], id=repeated), annotation(2, id=9)]
    source = open_source(write_coco(tmp_path, coco(TWO, annotations)))
    assert [source[0]["boxes"][0].tolist(), source[1]["boxes"][0].tolist()] == [[5, 10, 15, 30], [0, 0, 5, 5]]
    assert f"(1: {str(repeated) if repeated else 0!r})" in source.notes["repeated_annotation_ids"]


def test_masks_of_every_form_stay_aligned_with_their_boxes(tmp_path):
    forms = [[POLYGON], [[3, 0, 3, 2]], RUNS, [], STRING, None]
    annotations = [annotation(bbox=[2, 1, 3, 2], segmentation=form) for form in forms]
    annotations += [annotation(bbox=None, segmentation=form) for form in ([POLYGON], STRING)]
    example = open_source(write_coco(tmp_path, coco([image(height=4, width=6)], annotations), a=picture(4, 6)))[0]
    masks = [decode_mask(mask, 4, 6) for mask in example["masks"]]
    np.testing.assert_array_equal(masks, [BLOCK * inside for inside in (1, 0, 1, 0, 1, 0, 1, 1)])
    assert example["masks"][3] is example["masks"][5] is None
    np.testing.assert_allclose(example["boxes"], [[1, 2, 3, 5]] * 8, rtol=1e-7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_loosely_written_file_reads_the_same(tmp_path, encoding):
    content = {
        "annotations": [annotation("1", ["10", "5.0", 20, 10], "1", iscrowd="false", area=float("nan"))],
        "info": {"note": 'a "quoted" ], \\', "images": []},
        "categories": [{"id": 1.0, "name": "café"}],
        "images": [image(1.0, "C:\\Users\\me\\shots\\a.jpg", height="20", width=40.0)],
    }
    text = json.dumps(content, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    source = open_source(write_coco(tmp_path, text.encode(encoding)))
    example = source[0]
    assert (source.class_names, source.id_at(0)) == ({1: "café"}, 1)
    assert example["boxes"].tolist() == [[5, 10, 15, 30]]
    assert (example["areas"].tolist(), example["is_crowd"].tolist()) == ([200], [False])


@pytest.mark.parametrize(
    ("annotations", "file_name", "path"),
    [
        ("annotations/instances_val2017.json", "a.jpg", "val2017/a.jpg"),
        ("annotations/instances_val2017.json", "a.jpg", "images/val2017/a.jpg"),
        ("annotations/instances_default.json", "sub/a.jpg", "images/default/sub/a.jpg"),
        ("annotations/val.json", "a.jpg", "val/images/a.jpg"),
        ("annotations/val.json", "a.jpg", "Validation/a.jpg"),
        ("annotations/all.json", "a.jpg", "photos/a.jpg"),
        ("labels.json", "a.jpg", "images/a.jpg"),
        ("labels.json", "a.jpg", "data/a.jpg"),
        ("result.json", "/data/upload/1/a.jpg", "images/a.jpg"),
        ("result.json", "images\\1\\a.jpg", "images/1/a.jpg"),
        ("result.json", "https://example.invalid/x/a.jpg?token=1", "images/a.jpg"),
    ],
)
def test_the_image_folder_is_found(tmp_path, annotations, file_name, path):
    decoys = {"train2017/a.jpg": picture(seed=1)} if "val" in annotations else {}
    folder = write(tmp_path / "set", {annotations: coco([image(1, file_name)]), path: picture(), **decoys})
    assert open_source(folder)[0]["image"] == open_source(folder / annotations)[0]["image"] == picture()


def test_the_images_of_other_splits_are_not_listed(tmp_path, monkeypatch):
    write(tmp_path, {"annotations/instances_val.json": coco(), "val/a.jpg": picture(), "train/a.jpg": picture()})
    listed, listdir = [], Storage.listdir
    monkeypatch.setattr(Storage, "listdir", lambda self, folder: listed.append(folder) or listdir(self, folder))
    assert open_source(tmp_path / "annotations/instances_val.json")[0]["image"] == picture()
    assert listed.count(str(tmp_path / "val")) == 1 and str(tmp_path / "train") not in listed


def test_an_unclear_image_folder_is_asked_for(tmp_path):
    write(tmp_path, {"set/labels.json": coco(), "set/day/a.jpg": picture(), "set/night/a.jpg": picture(seed=1)})
    with pytest.raises(DataError, match=r"day and .*night.*images="):
        open_source(tmp_path / "set")
    assert open_source(tmp_path / "set", images="night")[0]["image"] == picture(seed=1)
    with pytest.raises(DataError, match=r"such as 'a.jpg', are not in"):
        open_source(tmp_path / "set", images=tmp_path)


def test_names_are_not_cut_until_they_collide(tmp_path):
    write(
        tmp_path,
        {"set/labels.json": coco([image(1, "x/a.jpg"), image(2, "y/a.jpg")]), "set/a.jpg": picture()},
    )
    with pytest.raises(DataError, match="images="):
        open_source(tmp_path / "set")


def test_lvis_names_its_images_by_url(tmp_path):
    images = [
        {"id": n, "coco_url": f"http://example.invalid/{part}2017/{n}.jpg"} for n, part in enumerate(["train", "val"])
    ]
    files = {"lvis_v1_val.json": coco(images), "train2017/0.jpg": picture(), "val2017/1.jpg": picture(seed=1)}
    assert [example["image"] for example in open_source(write(tmp_path, files))] == [
        picture(),
        picture(seed=1),
    ]


def test_splits_are_chosen_by_any_usual_name(tmp_path):
    files = {
        f"annotations/{kind}_{part}2017.json": coco([image(part)], [])
        for kind in ("instances", "captions")
        for part in ("train", "val")
    }
    write(tmp_path, {**files, "train2017/a.jpg": picture(), "val2017/a.jpg": picture()})
    assert [open_source(tmp_path, split=name).id_at(0) for name in ("train", "validation", "val2017")] == [
        "train",
        "val",
        "val",
    ]
    with pytest.raises(DataError, match="'instances_train2017', 'instances_val2017'"):
        open_source(tmp_path)
    with pytest.raises(ConfigError, match="no split 'test'"):
        open_source(tmp_path, split="test")


@pytest.mark.parametrize(
    ("images", "annotations", "cause"),
    [
        ([image()], [annotation(bbox=[1, 2, 3], id=77)], r"id 77 has the bbox \[1, 2, 3\]"),
        ([image()], [annotation(bbox="wide")], "not four numbers"),
        ([image()], [annotation(category_id=None)], "no category_id"),
        ([image()], [annotation(category_id=9)], "class id 9"),
        ([image()], [annotation(iscrowd="maybe")], "iscrowd"),
        ([image(height="tall")], [], "not two numbers"),
        ([image(height=10**5, width=10**5)], [], "200 megapixels"),
        ([image(), image(1, "b.jpg")], [], "same image id"),
        ([image(1, "a" * 300)], [], "too long"),
        ([image(1, None)], [], "no file_name"),
        ([image()], [annotation()] * 100_001, "limit of 100,000"),
    ],
)
def test_a_bad_entry_spoils_only_its_record_and_is_announced(tmp_path, caplog, images, annotations, cause):
    source = open_source(write_coco(tmp_path, coco([*images, image(2, "b.jpg")], [*annotations, annotation(2)])))
    assert "record 0" in caplog.text
    with pytest.raises(DataError, match=f"labels.json, record 0 .*{cause}"):
        source[0]
    assert source[-1]["boxes"].tolist() == [[5, 10, 15, 30]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(coco())[:-30], "cut off"),
        (json.dumps(coco()) * 2, "not one JSON object"),
        ('{"images": [{"id": 1,, "file_name": "a.jpg"}]}', "not valid JSON.*a.jpg|not valid JSON.*file_name"),
        ('{"images": {"id": 1}}', "Expected `array"),
        ('{"images": ' + "[" * 100_000 + "]" * 100_000 + "}", "expected form"),
        ([annotation(score=0.5)], "Annotations in JSON"),
        ([1], "no format"),
        ([], "not a JSON object"),
        ({"frames": []}, "no 'images'.*'frames'"),
        (coco([], []), "lists no images"),
        (coco(annotations=[annotation("a")]), "not among the images"),
        (coco(annotations=[{"image_id": 1}]), "No annotation is that of an object"),
        ({**coco(), "categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}, "both have the id 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_clear_error(tmp_path, content, cause):
    with pytest.raises(DataError, match=f"labels.json: .*({cause})"):
        open_source(write_coco(tmp_path, content) / "labels.json")


def test_what_is_left_out_is_announced(tmp_path, caplog):
    source = open_source(write_coco(tmp_path, coco([image(), image()], [annotation(), annotation(55)])))
    assert len(source) == len(source[0]["boxes"]) == 1
    assert "(1: 55)" in caplog.text and "more than once" in caplog.text


def test_corners_are_not_taken_for_sizes_in_silence(tmp_path, caplog):
    write_coco(tmp_path, coco(annotations=[annotation(bbox=[20, 10, 30, 15])]))
    assert open_source(tmp_path)[0]["boxes"].tolist() == [[10, 20, 25, 50]]
    assert "box_format='xyxy'" in caplog.text
    assert open_source(tmp_path, box_format="xyxy")[0]["boxes"].tolist() == [[10, 20, 15, 30]]


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    first = open_source(write_coco(tmp_path / "here", coco()))
    assert open_source(shutil.copytree(tmp_path / "here", tmp_path / "there")).fingerprint == first.fingerprint
    changed = open_source(write_coco(tmp_path / "here", coco(annotations=[annotation(category_id=2)])))
    assert changed[0]["classes"].tolist() == [2] and changed.fingerprint != first.fingerprint


VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\,:[]{}é', max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('k"]', max_size=2), inner, max_size=3),
    max_leaves=12,
)


@given(
    st.dictionaries(st.text('k"\\:', max_size=3), VALUES, max_size=4),
    st.integers(1, 30),
    st.sampled_from([None, 2]),
)
def test_chunks_of_any_size_give_the_same_json(document, size, indent):
    data = json.dumps(document, indent=indent, ensure_ascii=False).encode()
    found = {}
    for key, piece in json_stream.members(data[start : start + size] for start in range(0, len(data), size)):
        found[key] = found[key] + json.loads(piece) if key in found else json.loads(piece)
    assert found == document


def test_a_long_list_comes_in_bounded_pieces():
    data = json.dumps({"items": [{"box": [1, 2]}] * 1000}).encode()
    pieces = json_stream.members(data[start : start + 100] for start in range(0, len(data), 100))
    assert max(len(piece) for _, piece in pieces) < 150


def test_a_worker_is_sent_no_more_for_many_annotations_than_for_few(tmp_path):
    def sent(count):
        content = coco([image(n) for n in range(count)], [annotation(n, id=n) for n in range(count)])
        return len(pickle.dumps(open_source(write_coco(tmp_path / f"{count:05}", content))))

    assert sent(10_000) - sent(100) < 16  # Only counts in messages grow.
