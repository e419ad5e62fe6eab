import os
import pickle
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxinput import DataError
from jaxinput.sources.indexing import index_file, index_store
from jaxinput.sources.indexing.cache_files import cache_folder
from jaxinput.sources.storage import Storage
from tests.sources.records import flip_byte, write_later


class Dataset:
    """One text file, whose index holds its words. Counts how often that is built."""

    def __init__(self, folder):
        self.folder, self.builds = folder, 0

    def write(self, text):
        write_later(self.folder / "words", text.encode())

    def build(self):
        self.builds += 1
        words = (self.folder / "words").read_text().split()
        return {**index_file.pack("words", words), "table": np.ones((50_000, 2), np.float32)}, {"n": len(words)}

    def load(self, **options):
        storage, root = Storage(), str(self.folder)
        return index_store.load(
            "words-1", self.build, storage=storage, root=root, files=storage.listdir(root), **options
        )


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINPUT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path, cache):
    (tmp_path / "data").mkdir()
    dataset = Dataset(tmp_path / "data")
    dataset.write("one two")
    return dataset


def test_it_is_built_once_and_pickles_as_a_path(data):
    data.load()
    pickled = pickle.dumps(data.load())
    index = pickle.loads(pickled)
    assert (data.builds, index.text("words", 1), index.metadata) == (1, "two", {"n": 2})
    assert index["table"].shape == (50_000, 2)
    assert not index["table"].flags.writeable
    assert len(pickled) < 1000


def test_it_follows_the_data_and_the_settings(data, cache):
    before = data.load()
    data.write("one 222")
    assert data.load().text("words", 1) == "222"
    assert data.load().fingerprint != before.fingerprint
    assert len(list(cache.glob("*.index"))) == 1
    with pytest.raises(DataError, match="removed or rebuilt"):
        pickle.loads(pickle.dumps(before))
    data.load(settings="other")
    assert data.builds == 3


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (lambda path: flip_byte(path, 200_000), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-64]), "is damaged"),
        (lambda path: flip_byte(path, 8), "has format version 17"),
    ],
)
def test_a_damaged_index_is_rebuilt(data, cache, caplog, damage, warning):
    data.load()
    damage(next(cache.glob("*.index")))
    assert data.load()["table"].min() == 1
    assert data.builds == 2
    assert warning in caplog.text


def test_of_many_that_start_at_once_one_builds(data):
    barrier = threading.Barrier(8)

    def start(_):
        barrier.wait()
        return data.load().text("words", 0)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(start, range(8))) == ["one"] * 8
    assert data.builds == 1


def test_it_works_where_nothing_can_be_written(data, monkeypatch):
    blocked = str(data.folder / "words" / "below a file")
    monkeypatch.setenv("JAXINPUT_CACHE", blocked)
    monkeypatch.setenv("XDG_CACHE_HOME", blocked)
    monkeypatch.setattr(tempfile, "tempdir", blocked)
    assert cache_folder() is None
    assert pickle.loads(pickle.dumps(data.load())).text("words", 1) == "two"


def test_an_index_beside_the_data_survives_a_copy_but_not_an_edit(data, tmp_path, caplog):
    with index_store.publishing() as written:
        fingerprint = data.load().fingerprint
    assert [os.path.dirname(path) for path in written] == [str(data.folder / ".jaxinput")]
    copy = Dataset(shutil.copytree(data.folder, tmp_path / "copy", copy_function=shutil.copyfile))
    assert (copy.load().fingerprint, copy.builds) == (fingerprint, 0)
    copy.write("one 222")
    assert copy.load().text("words", 1) == "222"
    assert "out of date" in caplog.text


def test_a_long_scan_is_announced(data, caplog, monkeypatch):
    monkeypatch.setattr(index_store, "_LONG_SCAN_BYTES", 3)
    data.load()
    assert "`jaxinput index` does this once for all hosts" in caplog.text
