"""Record files that other tools wrote, and real COCO in every form."""

import collections
import csv
import itertools
import json

import numpy as np
import pytest

import jaxinput
from jaxinput import DataError, open_source
from jaxinput.checking.scan import check
from jaxinput.ops import codecs
from jaxinput.sources.conversion import convert
from jaxinput.sources.formats.records import tfrecord
from tests.promises import assert_same, built_by_hosts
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
        ("tfrecord/vott", {}, "splits: 'train', 'val'"),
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
    as_tfds, as_array_record = foreign("tfds/c4", split="val"), foreign("array_record/c4")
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


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_masks_give_the_same_mask_rcnn_batches_in_every_form(shared, tmp_path):
    """As polygons and RLE in the JSON, and as the PNG files that the usual converter writes."""
    images, coco = shared / "data/coco/images", json.loads((shared / "data/coco/instances.json").read_text())
    crowded = next(each["image_id"] for each in coco["annotations"] if each["iscrowd"])
    kept = {crowded, 58636, *(image["id"] for image in coco["images"][:6])}  # 58636 has no objects.
    coco["images"] = [image for image in coco["images"] if image["id"] in kept]
    coco["annotations"] = [each for each in coco["annotations"] if each["image_id"] in kept]
    (tmp_path / "part.json").write_text(json.dumps(coco))
    write_tfrecord(tmp_path / "part.tfrecord", coco_records(tmp_path / "part.json", images, masks=True))
    sources = [open_source(tmp_path / "part.json", images=images), open_source(tmp_path / "part.tfrecord")]
    for number in range(2):
        convert(sources[number], tmp_path / str(number))
        sources.append(open_source(tmp_path / str(number)))
    recipe = jaxinput.recipes.MaskRCNN(image_size=256, skip_crowd_during_training=False)
    expected, *others = (built_by_hosts(jaxinput.Loader(each, recipe, global_batch_size=8), 0, 1) for each in sources)
    drawn = (expected["cropped_gt_masks"].max(axis=(2, 3)) > 0).sum(axis=1)
    assert drawn.tolist() == sources[0].instance_counts()[expected["index"]].tolist()
    for batch in others:
        assert_same(batch, expected)


def test_one_percent_of_corrupt_records_is_named_and_skipped_alike_on_any_host_count(shared, tmp_path):
    """One file, so there are fewer files than hosts."""
    records = list(coco_records(shared / "data/coco/instances.json", shared / "data/coco/images"))
    records[200]["image/encoded"] = records[200]["image/encoded"][:9000]
    path = write_tfrecord(tmp_path / "coco.tfrecord", records)
    content = bytearray(path.read_bytes())
    offsets = [frame.offset for frame in itertools.islice(tfrecord.frames([bytes(content)], ""), 101)]
    content[offsets[7] + 5000] ^= 1  # In the payload.
    content[offsets[100] - 11] ^= 1  # In the length.
    path.write_bytes(content)
    source, corrupt = open_source(path), [7, 100, 200]
    errors = [each.where for each in check(source).findings if each.severity == "error"]
    assert errors == [f"{path}, record {number}" for number in corrupt]

    recipe = jaxinput.recipes.EfficientDet(image_size=128)
    for mode in ("train", "eval"):
        loader = jaxinput.Loader(source, recipe, global_batch_size=8, mode=mode, on_error="skip", max_examples=335)
        assert loader.num_steps == 42
        planned = np.array([loader.builder.plan.records(step, np.arange(8)) for step in range(42)])
        steps = np.flatnonzero(np.isin(planned, corrupt).any(axis=1)).tolist()
        assert steps
        for step in steps:
            batch, bad = built_by_hosts(loader, step, 4), np.isin(planned[step], corrupt)
            assert_same(batch, built_by_hosts(loader, step, 1))
            assert batch["index"][~bad].tolist() == planned[step][~bad].tolist()
            assert (batch["valid"][bad] == (mode == "train")).all() and not np.isin(batch["index"], corrupt).any()
