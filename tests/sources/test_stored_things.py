"""Fingerprints, snapshots, conversions and indexes: what they notice, and what they cost."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxinput import ConfigError, DataError, convert, open_source
from jaxinput.sources.formats.coco import coco_json
from jaxinput.sources.formats.records import indexing
from jaxinput.sources.indexing import index_store, snapshot
from jaxinput.sources.storage import Storage
from tests.sources import drawn
from tests.sources.buckets import upload
from tests.sources.loose_files import picture, write
from tests.sources.records import numbered, write_later, write_tfrecord

LOOSE = ["coco", "voc", "yolo", "darknet", "folders"]


def train(folder, **options):
    return open_source(folder, split="train", **options)


def test_the_fingerprint_of_a_real_source_is_pinned():
    """Stored iterator states hold it, so it must never change."""
    assert open_source(Path(__file__).parents[1] / "release/shapes").fingerprint == "d3510c175f09f1850b4c"


@pytest.mark.parametrize("layout", LOOSE)
def test_the_fingerprint_covers_images_and_classes_and_no_stray_file(tmp_path, layout):
    folder = write(tmp_path / "a", drawn.LAYOUTS[layout])
    first, oak = train(folder), next(folder.rglob("oak.jpg"))
    write(oak.parent, {"README.txt": "Hello.", "stray.heic": ""})
    assert train(shutil.copytree(folder, tmp_path / "b")).fingerprint == first.fingerprint
    assert train(folder, class_names=drawn.CLASSES[::-1]).fingerprint != first.fingerprint
    write_later(oak, picture(quality=20))
    assert train(folder).fingerprint != first.fingerprint


def test_convert_notices_an_image_that_is_replaced_by_one_of_the_same_size(tmp_path):
    folder = write(tmp_path / "in", {f"cat/{n}.bmp": picture(seed=n, format="BMP") for n in range(4)})
    convert(open_source(folder), tmp_path / "out", num_shards=2)
    write_later(folder / "cat/3.bmp", picture(seed=3, format="BMP"))
    assert convert(open_source(folder), tmp_path / "out", num_shards=2).written == 0
    write_later(folder / "cat/3.bmp", picture(seed=9, format="BMP"))
    with pytest.raises(ConfigError, match=r"another conversion: .*3.bmp.* has changed.*--overwrite"):
        convert(open_source(folder), tmp_path / "out", num_shards=2)


@pytest.fixture
def released(shared, tmp_path):
    """What the first release stored."""
    for name in ("shapes", "converted"):
        shutil.copytree(shared / "released/a82b002" / name, tmp_path / name, copy_function=shutil.copyfile)
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)
    return tmp_path


def test_a_conversion_of_the_first_release_is_continued(released):
    shard = released / "converted/records.array_record-00001-of-00002"
    before = list(open_source(released / "converted"))
    shard.unlink()
    assert convert(open_source(released / "shapes/annotations.json"), released / "converted", num_shards=2).written == 1
    np.testing.assert_equal(list(open_source(released / "converted")), before)


def test_indexes_of_the_first_release_spare_a_long_scan(released, monkeypatch, caplog):
    anew = open_source(released / "shapes/annotations.json")
    assert not caplog.text
    monkeypatch.setenv("JAXINPUT_CACHE", str(released / "cache"))
    monkeypatch.setattr(index_store, "_LONG_SCAN_BYTES", 0)
    monkeypatch.delattr(coco_json, "parse")
    monkeypatch.delattr(indexing, "_build")
    assert len(open_source(released / "converted")) == 12 and not caplog.text
    old = open_source(released / "shapes/annotations.json")
    assert old.fingerprint == anew.fingerprint and "run `jaxinput index` again" in caplog.text


@pytest.fixture
def indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "LEAST_FILES", 1)
    monkeypatch.setattr(snapshot, "_SAMPLED_FILES", 0)

    def make(layout):
        folder = write(tmp_path / "set", drawn.LAYOUTS[layout] | {"README.md": ""})
        for split in drawn.SPLITS:
            index_store.publish(lambda split=split: open_source(folder, split=split))
        return folder

    return make


@pytest.mark.parametrize("layout", LOOSE)
def test_a_snapshot_gives_the_same_source_without_a_listing_also_after_a_move(indexed, tmp_path, monkeypatch, layout):
    folder = indexed(layout)
    listed = train(folder, exif="auto")
    sizes = listed.image_sizes()
    with monkeypatch.context() as patch:
        patch.delattr(Storage, "listdir")
        source = pickle.loads(pickle.dumps(train(folder.rename(tmp_path / "moved"))))
        assert drawn.contents(source) == drawn.expected(layout, "train")
        np.testing.assert_array_equal(source.image_sizes(), sizes)
    for name in ("fingerprint", "class_names", "category_ids", "notes", "file_usage", "fields"):
        assert getattr(source, name) == getattr(listed, name)
    assert [len(other()) for other in source.other_splits.values()] == [2]


def test_a_snapshot_is_dropped_when_a_file_comes_or_a_description_changes(indexed, caplog):
    folder = indexed("yolo")
    write(folder, {"images/train/new.jpg": picture()})
    assert len(train(folder)) == 6 and "images/train has changed since `jaxinput index`" in caplog.text
    (folder / "images/train/new.jpg").unlink()
    write_later(folder / "data.yaml", (folder / "data.yaml").read_bytes().replace(b"cup", b"mug"))
    assert train(folder).class_names[2] == "mug"


@pytest.mark.parametrize(("name", "content"), [("labels/train/oak.txt", b""), ("images/train/oak.jpg", picture(8, 8))])
def test_a_file_that_is_edited_in_place_under_a_snapshot_is_refused_when_read(indexed, name, content):
    folder = indexed("yolo")
    write_later(folder / name, content)
    with pytest.raises(DataError, match=r"oak.*has changed since `jaxinput index` was run"):
        list(train(folder))
    index_store.publish(lambda: train(folder))
    assert len(list(train(folder))) == 5


@pytest.mark.parametrize("layout", ["coco", "voc", "yolo with lists", "darknet", "folders"])
def test_a_bucket_costs_one_listing_a_folder_and_nothing_for_each_file(cloud, tmp_path, layout):
    for name in drawn.LAYOUTS[layout]:
        upload(cloud, write(tmp_path, drawn.LAYOUTS[layout]) / name, f"set/{name}")
    train("gs://bucket/set", storage_options=cloud.options)
    cloud.requests.clear()
    source = train("gs://bucket/set", storage_options=cloud.options)
    listings = [path for _, path in cloud.requests if "list-type" in path and "max-keys" not in path]
    assert len(listings) == len(set(listings)) and not [path for _, path in cloud.requests if ".jpg" in path]
    assert len([path for _, path in cloud.requests if any(item.name in path for item in drawn.ITEMS)]) <= 4
    assert drawn.contents(source) == drawn.expected(layout, "train")


@pytest.mark.parametrize("named", ["", "train-*"])
def test_a_stored_index_is_matched_without_reading_the_start_of_a_shard(tmp_path, monkeypatch, named):
    for number in range(3):
        write_tfrecord(tmp_path / f"here/train-0000{number}-of-00003", numbered(2))
    index_store.publish(lambda: open_source(tmp_path / "here" / named))
    mounted = shutil.copytree(tmp_path / "here", tmp_path / "mounted", copy_function=shutil.copyfile)
    starts, read_range = [], Storage.read_range
    monkeypatch.setattr(Storage, "read_range", lambda self, *place: starts.append(place[1]) or read_range(self, *place))
    assert len(open_source(mounted / named)) == 6 and starts and 0 not in starts


def test_a_coco_file_opens_in_a_bucket_that_cannot_be_listed(cloud, tmp_path):
    for name in drawn.LAYOUTS["coco"]:
        upload(cloud, write(tmp_path, drawn.LAYOUTS["coco"]) / name, f"set/{name}")
    cloud.rule = lambda request: 403 if request.listing else None
    for images in (None, "gs://bucket/set/val2017"):
        path = "gs://bucket/set/annotations/instances_val2017.json"
        source = open_source(path, images=images, storage_options=cloud.options)
        assert drawn.contents(source) == drawn.expected("coco", "val")
        assert list(source.notes) == ["listing_refused"]
