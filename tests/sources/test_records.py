"""TFRecord and ArrayRecord files as containers: finding them, reading them, and noticing damage."""

import gzip
import os
import pickle
import resource
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from jaxinput import DataError, open_source
from jaxinput.errors import ConfigError
from jaxinput.sources.formats.records import tfrecord
from jaxinput.sources.formats.records.tf_example import serialise_example
from tests.sources.records import detection, flip_byte, numbered, write_array_record, write_later, write_tfrecord


def as_bytes(record):
    return {"record": record}


def ids(source):
    return [source.id_at(index) for index in range(len(source))]


def compressed(compress):
    def write(path, records):
        write_tfrecord(path, records)
        write_later(path, compress(path.read_bytes()))
        return path

    return write


def array_record(options):
    return lambda path, records: write_array_record(path, records, options)


WRITERS = {
    "tfrecord": write_tfrecord,
    "gzip": compressed(gzip.compress),
    "gzip in two members": compressed(lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:])),
    "zlib": compressed(zlib.compress),
    "array_record": write_array_record,
    "zstd": array_record("group_size:1"),
    "zstd with a large window": array_record("group_size:1,zstd,window_log:30"),
    "brotli": array_record("group_size:1,brotli:1"),
    "snappy": array_record("group_size:1,snappy"),
    "padded": array_record("group_size:1,pad_to_block_boundary:true"),
    "grouped": array_record("group_size:3"),
    "transposed": array_record("group_size:1,transpose:true"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_container_is_recognised_without_a_name_and_gives_the_records(tmp_path, kind):
    records = numbered(5)
    source = pickle.loads(pickle.dumps(open_source(WRITERS[kind](tmp_path / "data.txt", records))))
    assert ids(source) == [100, 101, 102, 103, 104]
    for index in (4, 0, 2):
        assert source[index]["image"] == records[index]["image/encoded"]
        assert source[index]["classes"].tolist() == [index + 1]
    assert source.fingerprint == open_source(write_tfrecord(tmp_path / "plain", records)).fingerprint
    assert source.fingerprint != open_source(write_tfrecord(tmp_path / "other", records[::-1])).fingerprint


@pytest.mark.parametrize("options", ["group_size:1,uncompressed", "group_size:1,zstd:1"])
def test_array_record_chunks_are_found_at_every_place_in_a_block(tmp_path, options):
    """Chunks start, end and have their headers on both sides of the 64 KiB block boundaries."""
    rng = np.random.default_rng(0)
    sizes = [65_380, *[65_464] * 70, 0, 1, 200_000]
    payloads = [rng.bytes(size) for size in sizes]
    source = open_source(write_array_record(tmp_path / "a", payloads, options), parse=as_bytes)
    assert [source[index]["record"] for index in range(len(source))] == payloads
    assert source._records.index.metadata["kinds"] == ["array_record"]  # Not unpacked instead.


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
@pytest.mark.parametrize("damaged", [0, 2])
@pytest.mark.parametrize("when", ["before opening", "after opening"])
def test_a_flipped_bit_fails_that_record_alone(tmp_path, kind, damaged, when):
    records = numbered(4)
    path = WRITERS[kind](tmp_path / "data", records)
    source = open_source(path) if when == "after opening" else None
    flip_byte(path, path.read_bytes().index(records[damaged]["image/encoded"][-40:]))
    source = source or open_source(path)
    with pytest.raises(DataError, match=f"{path}, record {damaged}: The record's checksum is wrong"):
        source[damaged]
    assert [source[index]["classes"][0] for index in (1, 3)] == [2, 4]
    assert source.numeric_ids()[[1, 3]].tolist() == [101, 103]


@pytest.mark.parametrize("kind", ["tfrecord", "gzip", "array_record"])
def test_a_cut_off_file_does_not_open(tmp_path, kind):
    path = WRITERS[kind](tmp_path / "data", numbered(3))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DataError, match=f"{path}.*cut off"):
        open_source(path)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("place", [0, 7, 9])
def test_a_damaged_length_header_fails_that_record_alone(tmp_path, compress, place):
    payloads = [b"first", b"", b"third", bytes(300_000), b"fifth", b"last"]
    stored = [bytearray(tfrecord.framed(payload)) for payload in payloads]
    for number in (1, 3, 5):
        stored[number][place] ^= 0x10
    (tmp_path / "data").write_bytes(compress(b"".join(stored)))
    source = open_source(tmp_path / "data", parse=as_bytes)
    assert len(source) == 6 and [source[index]["record"] for index in (0, 2, 4)] == payloads[::2]
    for number in (1, 3, 5):
        with pytest.raises(DataError, match=f"data, record {number}: The record's length header"):
            source[number]


def test_damage_that_hides_the_number_of_records_stops_the_opening_and_every_such_file_is_named(tmp_path):
    whole = write_tfrecord(tmp_path / "sound.tfrecord", numbered(3)).read_bytes()
    second = len(tfrecord.framed(serialise_example(numbered(1)[0])))
    (tmp_path / "a.tfrecord").write_bytes(whole[:second] + bytes(50) + whole[second + 50 :])
    (tmp_path / "b.tfrecord").write_bytes(whole[:second].ljust(len(whole), b"\0"))  # An unfinished download.
    (tmp_path / "c.tfrecord").write_bytes(whole[:-1])
    listed = r"3 files.*\n.*a.tfrecord, record 1: .*header.*\n.*b.tfrecord, record 1.*\n.*c.tfrecord, record 2.*cut off"
    with pytest.raises(DataError, match=listed):
        open_source(tmp_path)


def test_a_record_past_the_limit_is_refused_from_its_header(tmp_path):
    length = (2**30 + 1).to_bytes(8, "little")
    (tmp_path / "a").write_bytes(length + tfrecord.checksum(length).to_bytes(4, "little"))
    with pytest.raises(DataError, match="record 0: The record has 1,073,741,825 bytes, past the limit"):
        open_source(tmp_path / "a")


def test_empty_files_are_valid_shards_but_no_dataset(tmp_path):
    write_tfrecord(tmp_path / "a.tfrecord", [])
    with pytest.raises(DataError, match="empty"):
        open_source(tmp_path)
    write_tfrecord(tmp_path / "b.tfrecord", numbered(2))
    source = open_source(tmp_path)
    assert source.locate(1) == f"{tmp_path}/b.tfrecord, record 1"
    assert "a.tfrecord" in source.notes["empty_files"]
    write_array_record(tmp_path / "c0.array_record", numbered(1))
    (tmp_path / "c1.array_record").touch()
    with pytest.raises(DataError, match=r"c1.array_record: The file is empty"):
        open_source(f"{tmp_path}/c*")


def test_changed_data_is_indexed_and_unpacked_again(tmp_path):
    write = WRITERS["gzip"]
    assert ids(open_source(write(tmp_path / "a", numbered(2)))) == [100, 101]
    assert ids(open_source(write(tmp_path / "a", numbered(2)[::-1]))) == [101, 100]


def test_a_compressed_file_is_unpacked_once(tmp_path, monkeypatch):
    path = WRITERS["gzip"](tmp_path / "a", numbered(2))
    open_source(path)
    monkeypatch.setattr(tfrecord, "decompressed", None)
    assert open_source(path)[1]["classes"].tolist() == [2]


def test_folders_patterns_lists_and_splits(tmp_path):
    first, second, third = ([record] for record in numbered(3))
    a = write_tfrecord(tmp_path / "train-00000-of-00002", first)
    b = write_tfrecord(tmp_path / "train-00001-of-00002", second)
    write_tfrecord(tmp_path / "valid" / "anything", third)
    (tmp_path / "train-00000-of-00002.idx").write_text("0 1\n")
    (tmp_path / "._train-00000-of-00002").write_bytes(b"clutter")
    assert ids(open_source(tmp_path, split="train")) == [100, 101]
    assert ids(open_source(tmp_path, split="validation")) == [102]
    assert ids(open_source(f"{tmp_path}/train*")) == ids(open_source(f"{tmp_path}/train@2")) == [100, 101]
    assert ids(open_source([b, a])) == [101, 100]
    with pytest.raises(DataError, match=r"splits: 'train', 'val'. Pass one"):
        open_source(tmp_path)
    with pytest.raises(ConfigError, match=r"'test'. It has: 'train', 'val'"):
        open_source(tmp_path, split="test")
    a.unlink()
    with pytest.raises(DataError, match=r"only 1 of 2 shards, without .*train-00000-of-00002"):
        open_source(tmp_path, split="train")


def test_a_parse_function_reads_records_that_are_key_value_pairs(tmp_path):
    def parse(record):
        key, value = record.split(b"=")
        return {"id": key, "label": int(value)}

    path = write_tfrecord(tmp_path / "pairs", [b"a=3", b"b=4", b"junk"])
    with pytest.raises(DataError, match=r"record 0: The record is not a tf.Example.*parse="):
        open_source(path)
    source = open_source(path, parse=parse)
    assert (source[1]["label"], source.id_at(1), source.numeric_ids()) == (4, "b", None)
    with pytest.raises(DataError, match=r"pairs, record 2: parse=.*raised ValueError"):
        source[2]


def test_4096_shards_work_under_1024_descriptors(tmp_path):
    record = detection()
    for number in range(4096):
        payload = serialise_example({**record, "image/object/class/label": [number + 1]})
        (tmp_path / f"data-{number:05}-of-04096").write_bytes(tfrecord.framed(payload))
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        source = open_source(tmp_path)
        with ThreadPoolExecutor(4) as pool:
            classes = [example["classes"][0] for example in pool.map(source.read, range(4096))]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert classes == list(range(1, 4097))
    del source
    assert psutil.Process().num_fds() <= before


def test_reading_writes_nothing_beside_the_data(tmp_path):
    WRITERS["gzip"](tmp_path / "a", numbered(1))
    open_source(tmp_path)[0]
    assert os.listdir(tmp_path) == ["a"]
