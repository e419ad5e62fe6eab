"""WebDataset, zip files and Hugging Face."""

import functools
import gzip
import io
import json
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinput
from jaxinput import DataError, Loader, counters, open_source, recipes
from jaxinput.sources.formats.records.tf_example import serialise_example
from jaxinput.sources.formats.webdataset import tar
from tests.promises import assert_same, check_promises
from tests.sources.buckets import upload
from tests.sources.loose_files import coco, encode, picture, write
from tests.sources.records import write_tfrecord

PICTURES = [picture(20 + number, seed=number) for number in range(16)]
RECIPE = recipes.Classification(image_size=16)
SAMPLES = [
    pair for n, data in enumerate(PICTURES) for pair in ((f"{n:03}.jpg", data), (f"{n:03}.cls", b"%d" % (n % 3)))
]


def packed(members, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.fixture(scope="module")
def datasets():
    os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    return pytest.importorskip("datasets")


@pytest.fixture(scope="module")
def labelled(datasets):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b", "c"]))
    rows = {"image": [{"bytes": data, "path": None} for data in PICTURES], "label": [n % 3 for n in range(16)]}
    return datasets.Dataset.from_dict(rows, features)


def test_all_forms_give_the_batches_of_tfrecords(labelled, tmp_path):
    import pyarrow.parquet

    rows = ({"image": data, "label": n % 3} for n, data in enumerate(PICTURES))
    write_tfrecord(tmp_path / "a.tfrecord", map(serialise_example, rows))
    write(
        tmp_path,
        {"a-0.tar": packed(SAMPLES[:12]), "a-1.tar": packed(SAMPLES[12:]), "b.tgz": gzip.compress(packed(SAMPLES))},
    )
    write(tmp_path, {"c.zip": zipped({"all.tar": packed(SAMPLES)})})
    labelled.to_parquet(tmp_path / "own.parquet", batch_size=5)
    table = pyarrow.parquet.read_table(tmp_path / "own.parquet")
    for name in ("none", "snappy"):
        pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet", compression=name, row_group_size=5)
    expected = Loader(open_source(tmp_path / "a.tfrecord"), RECIPE, global_batch_size=8).batch_at(0)
    names = ("a-{0..1}.tar", "b.tgz", "c.zip", "own.parquet", "none.parquet", "snappy.parquet")
    for source in (*(pickle.loads(pickle.dumps(open_source(tmp_path / name))) for name in names), labelled):
        assert_same(check_promises(functools.partial(Loader, source, RECIPE, global_batch_size=8))[0], expected)
    source = jaxinput.as_source(labelled)
    assert source[0]["image"] == PICTURES[0]
    assert source.class_names == open_source(tmp_path / "own.parquet").class_names == {0: "a", 1: "b", 2: "c"}


@pytest.mark.parametrize(("compression", "decodes"), [("none", 0), ("snappy", 4)])
def test_a_shuffled_read_decodes_a_row_group_at_most_once(labelled, tmp_path, monkeypatch, compression, decodes):
    import pyarrow.parquet

    from jaxinput.sources.formats.huggingface import parquet

    pyarrow.parquet.write_table(labelled.data.table, tmp_path / "a.parquet", compression=compression, row_group_size=5)
    source, calls, values = open_source(tmp_path), [], parquet._values
    monkeypatch.setattr(parquet, "_values", lambda *arguments: calls.append(1) or values(*arguments))
    assert all(source[n * 7 % 16]["image"] == PICTURES[n * 7 % 16] for n in range(32))
    assert len(calls) == decodes


def test_objects_captions_and_maps(datasets, tmp_path):
    labels = np.eye(20, 40, dtype=np.uint8)
    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"))),
        "category": datasets.List(datasets.ClassLabel(names=["cup", "pen"])),
    }
    features = {"image": datasets.Image(), "mask": datasets.Image(), "objects": objects}
    features |= {"image_id": datasets.Value("int64"), "caption": datasets.Value("string")}
    row = {
        "image": {"bytes": PICTURES[0]},
        "mask": {"bytes": encode(labels, "PNG")},
        "image_id": 77,
        "caption": "A pen.",
    }
    row["objects"] = {"bbox": [[10, 5, 20, 10]], "category": [1]}
    dataset = datasets.Dataset.from_list([row], datasets.Features(features))
    for split in ("train", "validation"):
        (tmp_path / "data").mkdir(exist_ok=True)
        dataset.to_parquet(tmp_path / f"data/{split}-00000-of-00001.parquet")
    for source in (open_source(tmp_path, split="val"), jaxinput.as_source(dataset)):
        example = source[0]
        assert (example["boxes"].round(4).tolist(), example["classes"].tolist()) == ([[5, 10, 15, 30]], [2])
        assert (source.id_at(0), source.class_names, source.category_ids) == (77, {1: "cup", 2: "pen"}, {1: 0, 2: 1})
        assert example["text"] == "A pen." and np.array_equal(example["label_map"], labels)


def test_real_samples(shared):
    foreign = shared / "data/foreign"
    source = open_source(foreign / "webdataset/cc12m")
    assert (len(source), len(np.unique(source.image_sizes(), axis=0))) == (32, 22)
    assert (source.id_at(0), source[0]["width"]) == ("000000003", 512) and source[0]["text"].startswith("Red Square")
    counts = {
        name: len(open_source(foreign / "webdataset/testdata" / name))
        for name in ("sample.tgz", "compressed.tar", "mpdata.tar")
    }
    assert counts == {"sample.tgz": 90, "compressed.tar": 3, "mpdata.tar": 100}
    source = open_source(foreign / "hf_imagefolder/detection")
    assert (len(source), sum(len(each["boxes"]) for each in source), set(source.instance_classes()[1])) == (
        10,
        16,
        {1, 2},
    )
    assert source[0]["boxes"].round(3).tolist() == [[174, 83, 331, 195]]


def test_a_bucket_is_read_by_one_range_a_record(cloud, labelled, tmp_path):
    write(tmp_path, {"a.tar": packed(SAMPLES), "a.zip": zipped({"x/a.jpg": PICTURES[5]})})
    labelled.to_parquet(tmp_path / "a.parquet")
    for name, record in (("a.tar", 5), ("a.parquet", 5), ("a.zip", 0)):
        upload(cloud, tmp_path / name, name)
        source = open_source(f"{cloud.root}/{name}", storage_options=cloud.options)
        source[record], cloud.requests.clear()
        assert source[record]["image"] == PICTURES[5] and len(cloud.requests) <= 1


def test_faults_are_named_and_can_be_skipped(labelled, tmp_path):
    whole = packed([pair for pair in SAMPLES if pair[0] != "001.jpg"])
    source = open_source(write(tmp_path / "t", {"a.tar": whole[: whole.index(PICTURES[7]) + 9]}))
    assert len(source) == 8 and {"damaged_shards", "missing_images"} <= source.notes.keys()
    for record, message in ((1, "'001'.*has no image"), (7, "cut off")):
        with pytest.raises(DataError, match=f"a.tar.*{message}"):
            source[record]
    batch = Loader(source, RECIPE, global_batch_size=8, mode="eval", on_error="skip").batch_at(0)
    assert np.flatnonzero(~np.asarray(batch["valid"])).tolist() == [1, 7]
    labelled.to_parquet(tmp_path / "p0.parquet")
    write(tmp_path, {"p1.parquet": (tmp_path / "p0.parquet").read_bytes()[:-99]})
    source = open_source(tmp_path / "p*.parquet")
    assert source[15]["image"] == PICTURES[15]
    with pytest.raises(DataError, match=r"p1\.parquet.*cut off"):
        source[16]


def test_pickles_stay_bytes_and_folders_are_no_samples(tmp_path):
    stored = pickle.dumps([1])
    assert (
        open_source(write(tmp_path / "a", {"a.tar": packed([("1.jpg", PICTURES[0]), ("1.pkl", stored)])}))[0]["pkl"]
        == stored
    )
    with pytest.raises(DataError, match="archive of folders"):
        open_source(write(tmp_path / "b", {"a.tar": packed([("cat/1.jpg", PICTURES[0]), ("dog/1.jpg", PICTURES[1])])}))


def test_zip_files_open_like_folders(tmp_path, cache_folder):
    data = zipped({"train/cat/é.jpg": PICTURES[0], "val/cat/b.jpg": PICTURES[1]})
    write(tmp_path, {"pets.zip": data, "cut.zip": data[:-30], "out.zip": zipped({"../../../../outside.jpg": b"x"})})
    write(tmp_path, {"labels.json": json.dumps(coco()), "photos.zip": zipped({"photos/a.jpg": PICTURES[0]})})
    assert open_source(tmp_path / "pets.zip", split="train").id_at(0) == "cat/é.jpg"
    assert open_source(tmp_path / "pets.zip/val")[0]["image"] == PICTURES[1]
    assert open_source(tmp_path / "labels.json", images=tmp_path / "photos.zip")[0]["image"] == PICTURES[0]
    for name, message in (("cut.zip", "cut off"), ("out.zip", "leads outside")):
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            open_source(tmp_path / name)
    assert not list(cache_folder.rglob("outside.jpg"))


@given(
    st.lists(
        st.tuples(st.text("abé./", min_size=1, max_size=150).map("a{}a".format), st.binary(max_size=600)), max_size=4
    ),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_members_are_those_that_tarfile_wrote(members, format):
    data = packed(members, format)
    found = tar.members(lambda start, length: data[start : start + length], len(data))
    assert [(name.decode(), data[start : start + size]) for name, start, size in found] == members


def test_a_compressed_tar_that_fails_its_checksum_is_one_bad_record(tmp_path):
    whole = gzip.compress(packed(SAMPLES), 0)
    write(tmp_path, {"a.tgz": whole, "b.tgz": whole.replace(PICTURES[3][-40:], bytes(40))})
    source = open_source(tmp_path)
    assert len(source) == 17
    with pytest.raises(DataError, match=r"b\.tgz.*CRC"):
        source[16]


def test_odd_samples_are_reported(tmp_path):
    mask = encode(255 * np.eye(20, 40, dtype=np.uint8), "PNG")
    members = [("0.png", mask), ("0.jpg", PICTURES[0]), ("0.cls", b"1"), ("1.jpg", PICTURES[0]), ("1.mask.png", mask)]
    source = open_source(write(tmp_path, {"a.tar": packed(members)}))
    assert (source[0]["image"], source[0]["png"]) == (PICTURES[0], mask)
    assert source.notes.keys() == {"unread_fields", "missing_labels"}
    with counters.collecting() as repairs:
        np.asarray(source[1]["label_map"])
    assert "// 255" in repairs.messages["black_and_white_maps"]
    divided = source[1:].map(lambda example: {**example, "label_map": example["label_map"] // 255})
    assert np.array_equal(divided[0]["label_map"], np.eye(20, 40))


def test_objects_that_may_be_misread_are_reported(datasets, tmp_path):
    objects = {"bbox": [[10, 5, 30, 15]] * 20, "species": ["oak"] * 20}
    write(tmp_path, {"metadata.jsonl": {"file_name": "a.jpg", "objects": objects}, "a.jpg": PICTURES[0]})
    dataset = datasets.Dataset.from_list([{"img": {"bytes": PICTURES[0], "path": None}, "objects": objects}])
    folder, held = open_source(tmp_path), jaxinput.as_source(dataset.cast_column("img", datasets.Image()))
    for source in (folder, held):
        assert "species. All are of one class" in source.notes["unread_fields"] and "xyxy" in source.notes["box_format"]
    assert "img" not in held[0]
    check_promises(functools.partial(Loader, folder, recipes.EfficientDet(image_size=128), global_batch_size=8))


def test_a_caption_is_not_cut_at_a_bare_comma(tmp_path):
    write(tmp_path, {"metadata.csv": "file_name,text\na.jpg,A cat, asleep\n", "a.jpg": PICTURES[0]})
    with pytest.raises(DataError, match=r"metadata\.csv.*Line 2 has more cells"):
        open_source(tmp_path)


def test_configurations_are_not_merged(labelled, tmp_path):
    for folder, rows in (("full/train", [0, 1]), ("cropped/train", [2]), ("cropped/test", [3])):
        (tmp_path / folder).mkdir(parents=True)
        labelled.select(rows).to_parquet(tmp_path / folder / "0000.parquet")
    with pytest.raises(DataError, match="'cropped/train', 'full/train'"):
        open_source(tmp_path, split="train")
    assert len(open_source(tmp_path, split="full/train")) == 2


def test_other_images_with_the_same_labels_have_another_fingerprint(labelled, tmp_path):
    assert len({jaxinput.as_source(labelled.select([row])).fingerprint for row in (0, 3, 0)}) == 2
    write(tmp_path, {"a.jpg": PICTURES[0], "b.jpg": PICTURES[1]})
    tables = [{"image": [name] * 2, "label": [None, "cat"]} for name in ("a.jpg", "b.jpg")]
    first, second = (jaxinput.as_source(table, images=tmp_path) for table in tables)
    assert first.fingerprint != second.fingerprint and [each["label"] for each in first] == [-1, 0]
