import json
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinput import DataError, open_source
from jaxinput.errors import ConfigError
from jaxinput.sources.formats.tfds import split_expressions
from tests.sources.records import assert_same_example, picture, write_array_record, write_tfrecord

BOXES = [0.0, 0.0, 0.5, 0.5, 0.25, 0.5, 1.0, 1.0]
PIXELS = np.array([[0.0, 0, 10, 20], [5, 20, 20, 40]])


def prepare(folder, name, splits, file_format="tfrecord", labels=None, features=None):
    """Lays a dataset out as TFDS does. `splits` maps a name to its shards, each a list of records."""
    write = write_tfrecord if file_format == "tfrecord" else write_array_record
    for split, shards in splits.items():
        for number, records in enumerate(shards):
            write(folder / f"{name}-{split}.{file_format}-{number:05}-of-{len(shards):05}", records)
    listed = [{"name": key, "shardLengths": [str(len(s)) for s in shards]} for key, shards in splits.items()]
    (folder / "dataset_info.json").write_text(json.dumps({"name": name, "fileFormat": file_format, "splits": listed}))
    for key, count in (labels or {}).items():
        (folder / f"{key}.labels.txt").write_text("".join(f"class {n}\n" for n in range(count)))
    if features:
        (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    return folder


def digits(*labels):
    return [{"image": picture(format="PNG"), "label": label} for label in labels]


def labels_of(source):
    return [source[index]["label"] for index in range(len(source))]


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_coco_labels_become_coco_ids(tmp_path, file_format):
    def record(number, labels):
        count = len(labels)
        objects = {
            "bbox": np.float32(BOXES[: 4 * count]),
            "label": np.int64(labels),
            "area": np.int64([9, 8][:count]),
        }
        objects["is_crowd"] = np.int64([0, 1][:count])
        return {"image": picture(), "image/id": number, "image/filename": "a.jpg"} | {
            f"objects/{key}": value for key, value in objects.items()
        }

    shards = [[record(139, [0, 11]), record(7, [])], [record(8, [79])]]
    folder = prepare(tmp_path, "coco", {"train": shards}, file_format, {"objects-label": 80})
    source = open_source(folder)
    expected = {
        "image": picture(),
        "boxes": PIXELS,
        "classes": np.int32([1, 13]),
        "areas": np.float32([9, 8]),
    }
    assert_same_example(source[0], expected | {"is_crowd": np.array([False, True])})
    assert (source[1]["boxes"].shape, source.id_at(0), source.category_ids) == ((0, 4), 139, {})
    assert (source.class_names[13], source.class_names[90]) == ("class 11", "class 79")
    assert open_source(f"{folder}/*-00001-of-*")[0]["classes"].tolist() == [90]
    assert np.array(open_source(folder, split="train[2:]+train[:1]").instance_classes()).tolist() == [
        [0, 1, 1],
        [90, 1, 13],
    ]
    imposed = open_source(folder, class_names=["class 79"])
    assert (imposed[2]["classes"].tolist(), imposed.category_ids) == ([1], {1: 90})


def test_voc(tmp_path):
    record = {
        "image": picture(),
        "image/filename": "2008_000008.jpg",
        "labels": [0, 19],
        "objects/bbox": BOXES,
    }
    record |= {"objects/label": [0, 19], "objects/is_difficult": [0, 1]}
    folder = prepare(tmp_path, "voc", {"train": [[record]]}, labels={"objects-label": 20})
    source = open_source(folder, keys={"difficult": "objects/is_difficult"})
    expected = {
        "image": picture(),
        "boxes": PIXELS,
        "classes": np.int32([1, 20]),
        "difficult": np.int64([0, 1]),
    }
    assert_same_example(source[0], expected)
    assert (source.id_at(0), source.class_names[20]) == ("2008_000008.jpg", "class 19")


def test_lvis(tmp_path):
    masks = [picture(format="PNG", seed=seed) for seed in (1, 2)]
    record = {"image": picture(), "image/id": 5, "objects/bbox": BOXES, "objects/label": [0, 1202]}
    record |= {"objects/segmentation": masks}
    source = open_source(prepare(tmp_path, "lvis", {"train": [[record]]}, labels={"objects-label": 1203}))
    assert (source[0]["classes"].tolist(), source[0]["masks"], source.category_ids) == ([1, 1203], masks, {})


def test_imagenet(tmp_path):
    records = [{"image": picture(), "label": label, "file_name": f"n{label}.JPEG"} for label in (0, 999, -1)]
    source = open_source(prepare(tmp_path, "imagenet2012", {"test": [records]}, labels={"label": 1000}))
    assert (labels_of(source), source.id_at(1), source.class_names[0]) == (
        [0, 999, -1],
        "n999.JPEG",
        "class 0",
    )


@pytest.mark.parametrize(("declared", "rate"), [({"sampleRate": "22050"}, 22_050), ({}, 16_000)])
def test_nsynth(tmp_path, declared, rate):
    record = {
        "id": "flute_002-060-050",
        "audio": [0.5, -1.0],
        "pitch": 60,
        "velocity": 50,
        "instrument/family": 2,
    }
    features = {"audio": {"audio": declared}, "pitch": {"classLabel": {"numClasses": "128"}}}
    source = open_source(prepare(tmp_path, "nsynth", {"valid": [[record]]}, features=features))
    assert_same_example(source[0], {"audio": np.float32([0.5, -1]), "sample_rate": rate, "label": 60})
    assert (source.id_at(0), len(source.class_names)) == ("flute_002-060-050", 128)


def test_names_configs_and_versions(tmp_path, monkeypatch):
    for label, place in enumerate(("a/1.9.0", "a/1.10.0", "b/1.0.0", "b/incomplete.X_2.0.0")):
        prepare(tmp_path / "set" / place, "set", {"train": [digits(label)]})
    for name, label in {"set/a": 1, "set/a:1.9.0": 0, "set/a:1.*.*": 1, "set/b": 2}.items():
        assert labels_of(open_source(name, data_dir=tmp_path)) == [label]
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(DataError, match="several datasets or configs: a, b"):
        open_source("set")
    (tmp_path / "set/.config").mkdir()
    (tmp_path / "set/.config/metadata.json").write_text('{"default_config_name": "b"}')
    assert labels_of(open_source("set")) == [2]
    with pytest.raises(DataError, match="Nothing is downloaded"):
        open_source("coco/2017")


def test_split_expressions_select_records(tmp_path):
    prepare(tmp_path, "set", {"train": [digits(0, 1, 2), digits(3)], "test": [digits(4)]})
    for split, labels in {
        "train[:50%]": [0, 1],
        "test + train[-2:]": [4, 2, 3],
        "train[1shard]": [3],
    }.items():
        assert labels_of(open_source(tmp_path, split=split)) == labels
    assert open_source(tmp_path, split="train[2:]").locate(1).endswith("00001-of-00002, record 0")
    assert len({open_source(tmp_path, split=split).fingerprint for split in ("train[:1]", "train[1:2]")}) == 2
    for split in ("dev", "train[5:]", "train[1]", "train[1%:2shard]", "train[2:2]", "train[", "train[1.5:]"):
        with pytest.raises(ConfigError, match="split"):
            open_source(tmp_path, split=split)


def test_a_shard_that_disagrees_with_the_metadata(tmp_path):
    prepare(tmp_path, "set", {"train": [digits(0, 1)]})
    write_tfrecord(tmp_path / "set-train.tfrecord-00000-of-00001", digits(0))
    with pytest.raises(DataError, match=r"has 1 records, but dataset_info.json says 2"):
        open_source(tmp_path)


@pytest.fixture(scope="module")
def tfds():
    module = pytest.importorskip("tensorflow_datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module.core.utils.gcs_utils, "_is_gcs_disabled", True)
        yield module


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.sampled_from(["", "%", "shard"]), st.data())
def test_split_expressions_agree_with_tfds(tfds, lengths, unit, data):
    largest = {"": sum(lengths), "%": 100, "shard": len(lengths)}[unit]
    bound = st.integers(-largest, largest).filter(bool).map(lambda number: f"{number}{unit}")
    expression = f"train[{data.draw(bound | st.just(''))}:{data.draw(bound)}]"
    infos = {"train": types.SimpleNamespace(num_examples=sum(lengths), shard_lengths=lengths)}
    (theirs,) = tfds.core.splits.AbstractSplit.from_spec(expression).to_absolute(infos)
    expected = range(sum(lengths))[theirs.from_ : theirs.to]
    if expected:
        assert split_expressions.select(expression, {"train": lengths}) == [("train", expected.start, expected.stop)]
    else:
        with pytest.raises(ConfigError, match="no records"):
            split_expressions.select(expression, {"train": lengths})


def test_a_dataset_that_tfds_wrote_gives_what_tfds_reads(tfds, tmp_path):
    features = tfds.features

    class Pets(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = tmp_path

        def _info(self):
            objects = features.Sequence(
                {"bbox": features.BBoxFeature(), "label": features.ClassLabel(names=["cat", "dog"])}
            )
            layout = features.FeaturesDict({"image": features.Image(), "image/id": np.int64, "objects": objects})
            return tfds.core.DatasetInfo(builder=self, features=layout)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for n in range(10):
                (path := tmp_path / f"{n}.jpg").write_bytes(picture(seed=n))
                objects = [{"bbox": features.BBox(0.0, 0.25, 0.5, 1.0), "label": n % 2}] * (n % 3)
                yield n, {"image": str(path), "image/id": n, "objects": objects}

    builder = Pets(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3))
    for split in ("train[25%:85%]", tfds.even_splits("train", 3)[1]):
        theirs = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
        sources = [open_source(theirs)]
        if isinstance(split, str):
            sources.append(open_source("pets", data_dir=tmp_path, split=split))
        for source in sources:
            assert (len(source), source.class_names) == (len(theirs), {1: "cat", 2: "dog"})
            for index, example in enumerate(theirs):
                assert (source.id_at(index), source[index]["image"]) == (
                    example["image/id"],
                    example["image"],
                )
                assert source[index]["classes"].tolist() == [label + 1 for label in example["objects"]["label"]]
                assert source[index]["boxes"].tolist() == [[0, 10, 10, 40]] * (example["image/id"] % 3)
