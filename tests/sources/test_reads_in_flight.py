"""Many reads of a bucket at once, through the real client."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from jaxinput import Loader, StorageError, open_source
from jaxinput.loading import thread_state
from jaxinput.parallel.readers import Readers
from jaxinput.sources.storage import retries
from tests.promises import assert_same
from tests.sources.buckets import sizes, upload, write
from tests.sources.records import numbered, write_tfrecord


def test_many_reads_are_in_flight_at_once(bucket, source):
    bucket.barrier = threading.Barrier(24)  # No read is answered until all have arrived.
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(lambda index: source[index]["classes"][0], range(24))) == list(range(1, 25))


def test_a_loader_fetches_a_step_s_records_together_and_once_each(bucket, source):
    loader = Loader(source, [lambda e: {"class": e["classes"][0]}], global_batch_size=24, num_epochs=1, num_workers=0)
    assert loader.element_spec
    bucket.downloads.clear()
    bucket.barrier = threading.Barrier(24)
    assert [sorted(batch["class"].tolist()) for batch in loader] == [list(range(1, 25))]
    assert len(bucket.downloads) == 24
    bucket.barrier, bucket.rule = None, lambda request: 403
    with pytest.raises(StorageError, match="403 Forbidden"):
        list(loader)


def test_a_loader_needs_no_python_thread_for_a_read_and_leaves_nothing_behind(bucket, source):
    def held():
        events = {path for path in Path("/dev/fd").iterdir() if "eventfd" in os.path.realpath(path)}
        return events | {thread for thread in threading.enumerate() if thread.name.startswith("jaxinput")}

    assert source[1]  # The first read of a file looks at its encoding.
    before = held()
    with iter(Loader(source, [lambda e: {"x": e["classes"][0]}], global_batch_size=8, num_workers=0)) as batches:
        assert {x for _ in range(6) for x in next(batches)["x"].tolist()} == set(range(1, 25))
        names = {each.name for each in held() - before}
        assert "jaxinput-event-loop" in names and "jaxinput-reader" not in names
    assert not held() - before


def test_a_loader_reads_in_threads_if_no_event_loop_can_be_made(bucket, source, monkeypatch):
    expected, refuse = sizes(source), mock.Mock(side_effect=OSError(24, "Too many open files"))
    monkeypatch.setattr("uvloop.new_event_loop", refuse)
    for actual, wanted in zip(sizes(source), expected, strict=True):
        assert_same(actual, wanted)
    refuse.assert_called_once()


@pytest.mark.parametrize("before", ["", "os.close(0)"])
def test_a_program_ends_quietly_with_reads_in_flight(bucket, source, before):
    program = f"""
import os, jaxinput
source = jaxinput.open_source("{bucket.root}/data", storage_options={bucket.options})
source[1]
{before}
batches = iter(jaxinput.Loader(source, [lambda e: dict(x=e["classes"][0])], global_batch_size=8, num_workers=0))
for _ in range(30):
    next(batches)
os.write(2, b"The last line.")  # Some versions of JAX warn as they start.
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr.partition("The last line.")[2]) == (0, "")


@pytest.mark.parametrize(("status", "tries"), [(503, len(retries.RETRY_DELAYS) + 1), (403, 1)])
def test_an_announced_read_is_tried_as_often_as_another(cloud, status, tries):
    storage, path, readers = write(cloud, {"a": b"abcdefgh"}), f"{cloud.root}/a", Readers(1)
    assert storage.read_range(path, 1, 2) == b"bc"
    cloud.failures += [status] * 10
    with readers.offered():
        assert storage.announce([(path, 2, 3)])
    with pytest.raises(StorageError, match=str(status)):
        storage.read_range(path, 2, 3)
    readers.close()
    readers.join()
    assert 10 - len(cloud.failures) == tries


def test_a_stall_names_the_one_record_whose_read_is_late(cloud, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(thread_state, "_PATIENCE_SECONDS", 0.01)
    upload(cloud, write_tfrecord(tmp_path / "a", numbered(16)), "data/a.tfrecord")
    source = open_source(f"{cloud.root}/data", storage_options={**cloud.options, "silence_seconds": 1})
    reported = threading.Event()
    late = f"bytes={source._records.index['frames'][11, 1]}-"

    def hold(request):
        return "silence" if request.headers.get("Range", "").startswith(late) and not reported.is_set() else None

    def release(record):
        if "a.tfrecord, record 11" in record.getMessage():
            reported.set()
        return True

    cloud.rule = hold
    caplog.handler.addFilter(release)
    try:
        batches = sizes(source, mode="eval", num_epochs=1, stall_seconds=0.1)
    finally:
        caplog.handler.removeFilter(release)
    assert reported.is_set()
    assert [index for batch in batches for index in batch["index"].tolist()] == list(range(16))
