"""The unpacked copies of compressed record files, and the cache that holds them."""

import gzip
import pickle
import shutil
import types

import pytest

from jaxinput import DataError, StorageError, open_source
from jaxinput.sources.formats.records import tfrecord, unpacking
from jaxinput.sources.indexing import cache_files
from tests.sources.records import flip_byte, numbered, write_array_record, write_tfrecord


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINPUT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["gzip", "grouped"])
def packed(request, tmp_path, cache):
    if request.param == "grouped":
        return write_array_record(tmp_path / "data", numbered(3), "group_size:3")
    path = write_tfrecord(tmp_path / "data", numbered(3))
    path.write_bytes(gzip.compress(path.read_bytes()))
    return path


def classes(source):
    return [source[index]["classes"].item() for index in range(len(source))]


@pytest.mark.parametrize("damage", [lambda path: flip_byte(path, 500), lambda path: path.write_bytes(b"")])
def test_a_damaged_copy_is_unpacked_again(packed, cache, damage):
    source = open_source(packed)
    assert classes(source) == [1, 2, 3]
    damage(next(cache.glob("unpacked/*.tfrecord")))
    assert classes(source) == [1, 2, 3]
    damage(next(cache.glob("unpacked/*.tfrecord")))
    assert classes(open_source(packed, exif="ignore")) == [1, 2, 3]


def test_a_job_goes_on_when_its_data_is_touched_and_opened_again(packed):
    for_a_worker = pickle.dumps(open_source(packed))
    packed.chmod(0o400)
    open_source(packed)
    assert classes(pickle.loads(for_a_worker)) == [1, 2, 3]


def test_a_record_that_is_damaged_in_the_file_itself_is_not_unpacked_again(tmp_path, monkeypatch):
    path = write_tfrecord(tmp_path / "data", numbered(2))
    flip_byte(path, 500)
    path.write_bytes(gzip.compress(path.read_bytes()))
    source = open_source(path)
    monkeypatch.setattr(tfrecord, "decompressed", None)
    with pytest.raises(DataError, match="record 0: The record's checksum is wrong"):
        source[0]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_file_that_expands_without_measure_is_refused_and_leaves_nothing(tmp_path, cache, monkeypatch, grouped):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    if grouped:
        write_array_record(tmp_path / "data", [bytes(1 << 20)] * 64, "group_size:4")
    else:
        (tmp_path / "data").write_bytes(gzip.compress(tfrecord.framed(bytes(1 << 20))) * 64)
    with pytest.raises(DataError, match=r"data.*over 200 times its size"):
        open_source(tmp_path / "data", parse=lambda record: {})
    assert [path.suffix for path in cache.glob("unpacked/*")] == [".lock"]


def test_a_full_disk_is_named(packed, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=1000))
    with pytest.raises(StorageError, match=r"no room to unpack .*data.*JAXINPUT_CACHE"):
        open_source(packed)


def test_what_a_killed_process_left_is_removed_and_what_another_writes_is_not(packed, cache):
    (cache / "unpacked").mkdir(parents=True)
    with cache_files.scratch_file(str(cache / "unpacked")) as living:
        living.write(b"half")
        living.flush()
        (cache / "unpacked/.killed.partial").write_bytes(b"half")
        open_source(packed)
        assert [str(path) for path in cache.glob("unpacked/.*")] == [living.name]
