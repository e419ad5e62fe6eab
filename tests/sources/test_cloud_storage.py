"""Datasets at gs:// and s3:// URLs, through the real client."""

import collections
import gzip
import json
import logging
import os
import pickle
import ssl
import subprocess
import sys

import pytest

from jaxinput import ConfigError, DataError, StorageError, open_source
from jaxinput.sources.conversion import convert
from jaxinput.sources.formats.records import indexing
from jaxinput.sources.indexing import index_store
from jaxinput.sources.storage import ListingRefused, Storage
from tests.promises import assert_same
from tests.sources import emulator
from tests.sources.buckets import running, sizes, upload, write
from tests.sources.records import assert_same_example, numbered, picture, write_array_record, write_tfrecord


@pytest.mark.parametrize("write_records", [write_tfrecord, write_array_record])
def test_a_record_is_one_ranged_read(bucket, tmp_path, write_records):
    records = numbered(4)
    for number in range(2):
        upload(bucket, write_records(tmp_path / f"train-{number}", records[2 * number :][:2]), f"data/train-{number}")
    write(bucket, {"data/map.pbtxt": b"item { id: 4 name: 'cat' }"})
    source = pickle.loads(pickle.dumps(open_source(f"{bucket.root}/data/train-*", storage_options=bucket.options)))
    local = open_source(tmp_path)
    bucket.requests.clear()
    assert_same_example(source[3], local[3])
    assert bucket.requests == [("GET", "/bucket/data/train-1")]
    first, last = map(int, bucket.downloads[-1][1]["Range"].removeprefix("bytes=").split("-"))
    assert 0 < last - first - len(records[3]["image/encoded"]) < 400
    assert (source.remote, source.class_names) == (True, {4: "cat"})
    assert source.locate(3) == f"{bucket.root}/data/train-1, record 1"


@pytest.mark.parametrize("fault", [429, 503, "cut", "reset", "silence"])
def test_a_passing_failure_is_retried(bucket, fault):
    write(bucket, {"a": b"abcdef"})
    storage = Storage({**bucket.options, "silence_seconds": 0.3})
    bucket.failures += [fault, fault]
    assert storage.read_range(f"{bucket.root}/a", 1, 4) == b"bcde"
    assert not bucket.failures


def test_the_wrong_range_is_never_taken(bucket):
    storage = write(bucket, {"a": b"abcdef"})
    described = {"etag": "x", "last-modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
    bucket.failures += [(206, {**described, "content-range": "bytes 0-3/6"}, b"abcd"), (200, described, b"abcdef")]
    assert storage.read_range(f"{bucket.root}/a", 1, 4) == b"bcde"


@pytest.mark.parametrize(
    ("status", "tries", "message"),
    [(503, 6, "failed 6 times.*503"), (403, 1, "403 Forbidden"), (401, 1, "credentials"), (400, 1, "400 Bad Request")],
)
def test_a_lasting_failure_is_no_data_error(bucket, source, status, tries, message):
    bucket.failures += [status] * 10
    with pytest.raises(StorageError, match=message) as raised:
        source[0]
    assert len(bucket.failures) == 10 - tries
    assert f"{bucket.root}/data/a.tfrecord" in str(raised.value) and "\n" not in str(raised.value)


def test_a_bucket_that_refuses_access_says_so_at_once(bucket):
    bucket.rule = lambda request: emulator.error(403, "AccessDenied", "The account may not look.")
    with pytest.raises(StorageError, match=r"bucket/data: 403 Forbidden: AccessDenied: The account may not look"):
        open_source(f"{bucket.root}/data", storage_options=bucket.options)
    assert len(bucket.requests) == 2


def test_a_bucket_that_may_be_read_but_not_listed(bucket, tmp_path):
    upload(bucket, write_tfrecord(tmp_path / "a", numbered(3)), "data/a.tfrecord")
    bucket.rule = lambda request: 403 if request.key != "data/a.tfrecord" else None
    storage = Storage(bucket.options)
    assert storage.exists(f"{bucket.root}/data/a.tfrecord") and not storage.exists(f"{bucket.root}/data/b")
    with pytest.raises(ListingRefused, match="that are named need no listing"):
        storage.glob(f"{bucket.root}/data/*")
    with pytest.raises(StorageError, match="that are named need no listing"):
        open_source(f"{bucket.root}/data", storage_options=bucket.options)


def test_named_files_open_without_a_listing_or_the_error_says_that_it_is_needed(cloud, tmp_path, caplog):
    local = open_source(write_tfrecord(tmp_path / "a", numbered(4)))
    convert(local, tmp_path / "converted", num_shards=2)
    files = {f"converted/{path.name}": path.read_bytes() for path in (tmp_path / "converted").glob("[rj]*")}
    files |= {"coco/annotations/train.json": coco(0), "coco/images/a b#%41.jpg": picture()}
    files |= {"yolo/data.yaml": b"names: [cat]\ntrain: images", "yolo/images/a.jpg": picture()}
    write(cloud, files)
    cloud.rule = lambda request: None if request.key in files else 403
    shards = open_source(
        "gs://bucket/converted/records.array_record-0000{0..1}-of-00002", storage_options=cloud.options
    )
    assert [example["classes"][0] for example in shards] == [1, 2, 3, 4]
    assert "Listing is not allowed in 'gs://bucket/converted', so class lists" in caplog.text
    assert (
        open_source("gs://bucket/coco/annotations/train.json", storage_options=cloud.options)[0]["image"] == picture()
    )
    with pytest.raises(StorageError, match="Listing is not allowed in gs://bucket/yolo, so files may have been over"):
        open_source("gs://bucket/yolo/data.yaml", storage_options=cloud.options)


def test_requester_pays(bucket, source):
    header, value = ("x-goog-user-project", "mine") if "gs" in bucket.root else ("x-amz-request-payer", "requester")
    refusal = emulator.error(400, "UserProjectMissing") if "gs" in bucket.root else 403
    bucket.rule = lambda request: None if request.headers.get(header) == value else refusal
    bucket.requests.clear()
    with pytest.raises(StorageError, match=r"requester.pays"):
        open_source(f"{bucket.root}/data", storage_options=bucket.options)
    assert len(bucket.requests) == 2
    paid = open_source(f"{bucket.root}/data", storage_options={**bucket.options, "requester_pays": "mine"})
    assert paid[1]["classes"].tolist() == [2]


def test_a_bucket_in_another_region_is_found(monkeypatch):
    with running("s3", monkeypatch) as bucket:
        storage, moved = write(bucket, {"a": b"abc"}), (301, {"x-amz-bucket-region": "eu-north-1"}, b"")
        bucket.rule = lambda request: None if "/eu-north-1/" in request.headers.get("Authorization", "") else moved
        assert storage.read("s3://bucket/a") == b"abc"


def test_what_is_missing(bucket, source):
    with pytest.raises(DataError, match=rf"{bucket.root}/data/b.tfrecord does not exist"):
        open_source(f"{bucket.root}/data/b.tfrecord", storage_options=bucket.options)
    with pytest.raises(DataError, match="://other"):
        open_source(bucket.root.replace("bucket", "other/data"), storage_options=bucket.options)


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_tls(scheme, monkeypatch, tmp_path):
    authority, context = pytest.importorskip("trustme").CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with running(scheme, monkeypatch, context) as bucket:
        with pytest.raises(StorageError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
            write(bucket, {"a": b""})
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        upload(bucket, write_tfrecord(tmp_path / "a", numbered(8)), "data/a.tfrecord")
        remote = open_source(f"{bucket.root}/data", storage_options=bucket.options)
        for actual, expected in zip(sizes(remote), sizes(open_source(tmp_path / "a")), strict=True):
            assert_same(actual, expected)


def test_an_empty_label_file_is_empty(bucket, caplog):
    files = {
        "set/data.yaml": b"names: [cat]\ntrain: images",
        "set/labels/a.txt": b"",
        "set/labels/b.txt": b"0 .5 .5 1 1",
    }
    write(bucket, files | {"set/images/a.jpg": picture(), "set/images/b.jpg": picture()})
    source = open_source(f"{bucket.root}/set", storage_options=bucket.options)
    assert [len(example["boxes"]) for example in source] == [0, 1]
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def coco(count):
    images = [{"id": 7, "file_name": "a b#%41.jpg", "note": "x" * count}]
    objects = [{"image_id": 7, "category_id": 1, "bbox": [10, 5, 20, 10]}]
    return json.dumps({"images": images, "annotations": objects, "categories": [{"id": 1, "name": "cat"}]}).encode()


@pytest.mark.parametrize("encoded", [False, True])
def test_a_coco_export(bucket, encoded):
    write(bucket, {"set/images/a b#%41.jpg": picture(), "set/annotations/train.json": coco(5000)})
    if encoded:
        bucket.put_encoded("set/annotations/train.json", gzip.compress(coco(5000)))
    source = open_source(f"{bucket.root}/set", storage_options=bucket.options)
    assert (source.remote, source[0]["image"], source[0]["boxes"].tolist()) == (True, picture(), [[5, 10, 15, 30]])


def test_objects_with_a_content_encoding(bucket):
    content, storage, root = os.urandom(50) * 100, Storage(bucket.options), bucket.root
    for name, stored in {"a": gzip.compress(content), "a.gz": gzip.compress(content)}.items():
        bucket.put_encoded(name, stored)
    bucket.put_encoded("cut", gzip.compress(content)[:-9])
    assert storage.read(f"{root}/a") == b"".join(storage.chunks(storage.stat(f"{root}/a"), 64)) == content
    assert storage.read_range(f"{root}/a", 0, 300) == content[:300]
    assert gzip.decompress(storage.read(f"{root}/a.gz")) == content
    with pytest.raises(DataError, match="larger than the limit of 4,999"):
        storage.read(f"{root}/a", limit=4999)
    with pytest.raises(StorageError, match="Content-Encoding: gzip"):
        storage.read_range(f"{root}/a", 10, 10)
    with pytest.raises(DataError, match="cut: Its gzip encoding is damaged"):
        storage.read(f"{root}/cut")


def test_a_large_upload_goes_in_parts(monkeypatch, tmp_path):
    (tmp_path / "a").write_bytes(content := os.urandom(11 << 20))
    with running("s3", monkeypatch) as bucket:
        upload(bucket, tmp_path / "a", "a")
        assert Storage(bucket.options).read("s3://bucket/a") == content
        assert collections.Counter(method for method, _ in bucket.requests)["PUT"] == 3


def test_a_compressed_file_is_read_from_the_cache(cloud, tmp_path):
    write(cloud, {"packed": gzip.compress(write_tfrecord(tmp_path / "a", numbered(2)).read_bytes())})
    source = open_source("gs://bucket/packed", storage_options=cloud.options)
    cloud.downloads.clear()
    assert (source[1]["classes"].tolist(), source.remote, cloud.downloads) == ([2], False, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"client": "curl"}, "'obstore' or 'fsspec'"), ({"base_url": "127.0.0.1:1"}, "no URL"),
     ({"silence_seconds": "soon"}, "soon"), ({"client_options": {"colour": "red"}}, "colour")],
)  # fmt: skip
def test_bad_options(cloud, options, message):
    with pytest.raises(ConfigError, match=message):
        open_source("gs://bucket/data", storage_options=cloud.options | options)


@pytest.fixture
def through_gcsfs(cloud, monkeypatch):
    # Otherwise gcsfs asks Google, not the emulator, what kind of bucket this is.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    gcsfs = pytest.importorskip("gcsfs")
    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem
    return {"token": "anon", "project": "test", "endpoint_url": cloud.url}


def test_options_that_only_gcsfs_has_go_through_it(cloud, through_gcsfs, tmp_path, caplog):
    upload(cloud, write_tfrecord(tmp_path / "a", numbered(3)), "data/a.tfrecord")
    assert open_source("gs://bucket/data", storage_options=through_gcsfs)[2]["classes"].tolist() == [3]
    assert "gcsfs" in cloud.downloads[-1][1]["User-Agent"]
    write(cloud, {"data/empty": b""})
    storage = Storage(through_gcsfs)
    assert storage.read(storage.listdir("gs://bucket/data")[1].path, limit=9) == b""
    assert "Range" not in cloud.downloads[-1][1]


def test_a_forked_process_still_reads(cloud, through_gcsfs):
    """obstore's threads do not survive a fork."""
    write(cloud, {"a": b"abc"})
    program = f"""
import os, signal
from jaxinput.sources.storage import Storage
storage = Storage({cloud.options | {"project": "test"}})
assert storage.read("gs://bucket/a") == b"abc"
if not (child := os.fork()):
    signal.alarm(50)
    os._exit(storage.read_range("gs://bucket/a", 1, 2) != b"bc")
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_converting_and_indexing_in_a_bucket(bucket, source, tmp_path, monkeypatch):
    convert(source, f"{bucket.root}/converted", num_shards=2, storage_options=bucket.options)
    index_store.publish(lambda: open_source(f"{bucket.root}/data", storage_options=bucket.options))
    monkeypatch.setenv("JAXINPUT_CACHE", str(tmp_path / "another host"))
    monkeypatch.setattr(indexing, "_build", None)
    for folder in ("converted", "data"):
        assert_same_example(open_source(f"{bucket.root}/{folder}", storage_options=bucket.options)[23], source[23])
