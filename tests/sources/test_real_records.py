"""Record files that other tools wrote, and real COCO in every form."""

import collections
import csv

import numpy as np
import pytest

import jaxinput
from jaxinput import DataError, open_source
from jaxinput.ops import codecs
from jaxinput.sources.conversion import convert
from tests.sources.records import assert_same_example, coco_records, write_tfrecord


@pytest.fixture
def foreign(shared):
    return lambda name, **options: open_source(shared / "data/foreign" / name, **options)


def examples(source):
    return [source[index] for index in range(len(source))]


def test_raccoon_boxes_are_those_of_its_table(shared, foreign):
    table = collections.defaultdict(list)
    with open(shared / "data/foreign/tfrecord/odapi_raccoon/test_labels.csv") as file:
        for row in csv.DictReader(file):
            table[row["filename"]].append([float(row[key]) for key in ("ymin", "xmin", "ymax", "xmax")])
    source = foreign("tfrecord/odapi_raccoon")
    assert (len(source), source.class_names) == (len(table), {1: "raccoon"})
    for index, example in enumerate(examples(source)):
        np.testing.assert_allclose(example["boxes"], table[source.id_at(index)], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "records"),
    [
        ("roboflow_chess", {}, 29),
        ("vott", {"split": "train", "class_offset": 1}, 3),
        ("vott", {"split": "val", "class_offset": 1}, 2),
        ("datumaro", {"split": "train", "class_offset": 1}, 1),
        ("datumaro", {"split": "val"}, 1),
    ],
)
def test_classes_and_boxes_are_those_that_the_records_spell_out(foreign, name, options, records):
    spelt = {
        "text": "image/object/class/text",
        "left": "image/object/bbox/xmin",
        "stored_width": "image/width",
    }
    source = foreign(f"tfrecord/{name}", keys=spelt, **options)
    assert len(source) == records
    for example in examples(source):
        names = [source.class_names.get(number, "") for number in example["classes"]]
        assert names == [text.decode() for text in example["text"]]
        np.testing.assert_allclose(example["boxes"][:, 1], np.multiply(example["left"], example["stored_width"]), 1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tfrecord/vott", {}, "the splits train, val"),
        ("tfrecord/vott", {"split": "val"}, "records count classes from 0.*class_offset=1"),
        ("tfrecord/datumaro", {"split": "train"}, "class id 0.*class_offset=1"),
        ("tfds/mnist", {"split": "train"}, "lacks 1 of its 1 files"),
        ("tfds/bridge_dataset", {"split": "val"}, "lacks 1 of its 1 files"),
        ("array_record/grain_digits", {}, "not a tf.Example.*parse="),
    ],
)
def test_the_real_ambiguity_is_named(foreign, name, options, message):
    with pytest.raises(DataError, match=message):
        foreign(name, **options)


def test_a_record_without_any_object_keys_has_no_objects(foreign):
    (example,) = examples(foreign("tfrecord/datumaro", split="test"))
    assert (example["boxes"].shape, example["classes"].shape) == ((0, 4), (0,))


def test_tfrecorder_pixels_are_a_photograph(foreign):
    first, _ = examples(foreign("tfrecord/gzip_tfrecorder"))
    assert first["image"].shape == (600, 800, 3)
    assert np.abs(np.diff(first["image"].astype(int), axis=0)).mean() < 10


def test_mnist(foreign):
    source = foreign("tfds/mnist", split="test")
    counts = [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert np.bincount(source.instance_classes()[1]).tolist() == counts
    assert codecs.decode(source[-1]["image"]).shape == (28, 28, 3)


def test_datasets_that_are_not_images_give_their_features(foreign):
    as_tfds, as_array_record = foreign("tfds/c4", split="validation"), foreign("array_record/c4")
    assert (len(as_tfds), len(as_array_record), len(foreign("tfds/c4", split="train[:10%]"))) == (
        200,
        200,
        100,
    )
    assert all(example["url"][0].startswith(b"http") for example in examples(as_tfds) + examples(as_array_record))
    episodes = examples(foreign("tfds/bridge_dataset", split="train"))
    assert [len(episode["steps/observation/image_0"]) for episode in episodes] == [10] * 25
    digits = foreign("array_record/grain_digits", parse=lambda record: {"label": int(record)})
    assert [example["label"] for example in examples(digits)] == list(range(10))


@pytest.fixture(scope="module")
def coco_forms(shared, tmp_path_factory):
    folder, coco = tmp_path_factory.mktemp("coco"), shared / "data/coco"
    from_json = open_source(coco / "instances.json")
    write_tfrecord(folder / "coco.tfrecord", coco_records(coco / "instances.json", coco / "images"))
    convert(from_json, folder / "converted", num_shards=3)
    return from_json, open_source(folder / "coco.tfrecord"), open_source(folder / "converted")


def test_coco_gives_the_same_examples_in_every_form(coco_forms):
    from_json, from_records, converted = coco_forms
    assert len(from_json) == len(from_records) == len(converted) == 335
    for index, example in enumerate(examples(from_json)):
        assert_same_example(from_records[index], example, ignore=["masks"])
        assert_same_example(converted[index], example)
        assert from_json.id_at(index) == from_records.id_at(index) == converted.id_at(index)
    for other in (from_records, converted):
        assert other.class_names == from_json.class_names
        for name in ("numeric_ids", "image_sizes", "instance_counts", "instance_classes"):
            np.testing.assert_array_equal(getattr(other, name)(), getattr(from_json, name)(), strict=True)


def test_coco_gives_the_same_batches_in_every_form(coco_forms):
    recipe = jaxinput.recipes.EfficientDet(image_size=128)
    loaders = [jaxinput.Loader(source, recipe, global_batch_size=16, seed=3) for source in coco_forms]
    for step in (0, 20):
        expected, *others = (loader.batch_at(step, local=True) for loader in loaders)
        for batch in others:
            assert_same_example(batch, expected)
