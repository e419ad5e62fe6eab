"""gs:// through the real client, against an emulator."""

import gzip
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxinput import DataError, Loader, StorageError, open_source
from jaxinput.sources import storage as storage_module
from jaxinput.sources.conversion import convert
from jaxinput.sources.formats.records import indexing
from jaxinput.sources.indexing import index_store
from tests.promises import assert_same
from tests.sources.records import assert_same_example, numbered, picture, write_array_record, write_tfrecord


@pytest.fixture
def cloud(monkeypatch):
    # Otherwise gcsfs asks Google, not the emulator, what kind of bucket this is.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    gcsfs = pytest.importorskip("gcsfs")
    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem
    monkeypatch.setattr(storage_module, "RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setattr(gcsfs.retry, "is_retriable", lambda error: False)  # Leaves the retrying to us.
    with pytest.importorskip("tests.sources.emulator").running() as emulator:
        yield emulator


def upload(cloud, local, name):
    storage_module.Storage(cloud.options).upload(str(local), f"gs://bucket/{name}")


@pytest.fixture
def source(cloud, tmp_path):
    upload(cloud, write_tfrecord(tmp_path / "a", numbered(24)), "data/a.tfrecord")
    return open_source("gs://bucket/data", storage_options=cloud.options)


@pytest.mark.parametrize("write", [write_tfrecord, write_array_record])
def test_a_record_is_one_ranged_read(cloud, tmp_path, write):
    records = numbered(4)
    for number in range(2):
        upload(cloud, write(tmp_path / f"train-{number}", records[2 * number :][:2]), f"data/train-{number}")
    storage_module.Storage(cloud.options).write("gs://bucket/data/map.pbtxt", b"item { id: 4 name: 'cat' }")
    source = pickle.loads(pickle.dumps(open_source("gs://bucket/data/train-*", storage_options=cloud.options)))
    local = open_source(tmp_path)
    cloud.downloads.clear()
    assert_same_example(source[3], local[3])
    ((path, headers),) = cloud.downloads
    first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
    assert "train-1" in path
    assert 0 < last - first - len(records[3]["image/encoded"]) < 400
    assert (source.remote, source.class_names) == (True, {4: "cat"})
    assert source.locate(3) == "gs://bucket/data/train-1, record 1"


def test_announced_records_are_asked_for_together_and_only_once(cloud, source):
    expected = [source[index] for index in range(8)]
    cloud.downloads.clear()
    cloud.barrier = threading.Barrier(8)  # No read is answered until all have arrived.
    assert source.announce(range(8))
    for index in range(8):
        assert_same_example(source[index], expected[index])
    assert len(cloud.downloads) == 8


@pytest.mark.parametrize("cache", [None, "encoded"])
def test_a_loader_gives_the_same_batches_from_a_bucket_that_fails_now_and_then(cloud, source, tmp_path, cache):
    def sizes(source):
        steps = [lambda example: {"bytes": len(example["image"]), "classes": example["classes"][0]}]
        return list(Loader(source, steps, global_batch_size=8, num_epochs=3, num_workers=0, cache=cache))

    cloud.failures += [503, 500]
    for actual, expected in zip(sizes(source), sizes(open_source(tmp_path / "a")), strict=True):
        assert_same(actual, expected)
    assert not cloud.failures


def test_many_slow_reads_are_in_flight_at_once(cloud, source):
    cloud.delay, cloud.barrier = 0.05, threading.Barrier(24)  # No read is answered until all have arrived.
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(lambda index: source[index]["classes"][0], range(24))) == list(range(1, 25))


def test_a_passing_failure_is_retried(cloud, source):
    cloud.failures += [503, "drop", 429]
    assert source[5]["classes"].tolist() == [6]
    assert not cloud.failures


@pytest.mark.parametrize(("status", "tries", "message"), [(503, 5, "failed 4 times"), (403, 2, "permissions")])
def test_a_lasting_failure_is_no_data_error(cloud, source, status, tries, message):
    cloud.failures += [status] * 10
    with pytest.raises(StorageError, match=message):
        source[0]
    assert len(cloud.failures) == 10 - tries  # One direct try, and then those through gcsfs.


@pytest.mark.parametrize(("options", "through_gcsfs"), [({}, False), ({"requester_pays": True}, True)])
def test_reads_carry_the_credentials_and_respect_the_options(cloud, source, options, through_gcsfs):
    token = pytest.importorskip("google.oauth2.credentials").Credentials("made-up")
    source = open_source("gs://bucket/data", storage_options={**cloud.options, "token": token, **options})
    assert source[1]["classes"].tolist() == [2]
    path, headers = cloud.downloads[-1]
    assert headers["Authorization"] == "Bearer made-up"
    assert ("gcsfs" in headers.get("User-Agent", "")) == ("userProject" in path) == through_gcsfs


def test_a_missing_object(cloud, source):
    with pytest.raises(DataError, match=r"gs://bucket/data/b.tfrecord does not exist"):
        open_source("gs://bucket/data/b.tfrecord", storage_options=cloud.options)


def test_a_compressed_file_is_read_from_the_cache(cloud, tmp_path):
    content = gzip.compress(write_tfrecord(tmp_path / "a", numbered(2)).read_bytes())
    storage_module.Storage(cloud.options).write("gs://bucket/packed", content)
    source = open_source("gs://bucket/packed", storage_options=cloud.options)
    cloud.downloads.clear()
    assert (source[1]["classes"].tolist(), source.remote, cloud.downloads) == ([2], False, [])


def test_converting_and_indexing_in_a_bucket(cloud, source, tmp_path, monkeypatch):
    convert(source, "gs://bucket/converted", num_shards=2, storage_options=cloud.options)
    index_store.publish(lambda: open_source("gs://bucket/data", storage_options=cloud.options))
    monkeypatch.setenv("JAXINPUT_CACHE", str(tmp_path / "another host"))
    monkeypatch.setattr(indexing, "_build", None)
    for folder in ("converted", "data"):
        assert_same_example(open_source(f"gs://bucket/{folder}", storage_options=cloud.options)[23], source[23])


def test_a_coco_export_in_a_bucket(cloud):
    images = [{"id": 7, "file_name": "a b.jpg"}]
    objects = [{"image_id": 7, "category_id": 1, "bbox": [10, 5, 20, 10]}]
    coco = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "cat"}]}
    storage = storage_module.Storage(cloud.options)
    storage.write("gs://bucket/set/annotations/train.json", json.dumps(coco).encode())
    storage.write("gs://bucket/set/images/a b.jpg", picture())
    source = open_source("gs://bucket/set", storage_options=cloud.options)
    assert (source.remote, source[0]["image"], source[0]["boxes"].tolist()) == (True, picture(), [[5, 10, 15, 30]])
