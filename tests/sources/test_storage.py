import contextlib
import errno
import os
import pickle
import zipfile

import fsspec
import pytest

from jaxinput import DataError, StorageError, open_source
from jaxinput.errors import ConfigError
from jaxinput.sources import paths
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.storage import Storage, replacing, retries
from tests.sources import emulator


@pytest.fixture(params=["local", "memory", "gs", "s3"])
def place(request, tmp_path):
    with contextlib.ExitStack() as stack:
        root, options = str(tmp_path) if request.param == "local" else f"memory://bucket{tmp_path}", {}
        if request.param in ("gs", "s3"):
            bucket = stack.enter_context(emulator.running(request.param))
            root, options = f"{bucket.root}/top", bucket.options
        storage = pickle.loads(pickle.dumps(Storage(options)))
        for name in ("b.txt", "a.txt", ".hidden", "sub/c.txt", "__MACOSX/d.txt"):
            storage.write(f"{root}/{name}", name.encode())
        yield storage, root


def test_reading(place):
    storage, root = place
    assert storage.read(f"{root}/a.txt") == b"a.txt"
    assert [storage.read_range(f"{root}/a.txt", start, 3, keep_open=True) for start in (1, 4, 9)] == [
        b".tx",
        b"t",
        b"",
    ]
    assert list(storage.chunks(storage.stat(f"{root}/a.txt"), 3)) == [b"a.t", b"xt"]
    with pytest.raises(DataError, match="larger than the limit of 4 bytes"):
        storage.read(f"{root}/a.txt", limit=4)
    with pytest.raises(DataError, match=r"z.txt does not exist"):
        storage.read(f"{root}/z.txt")


def test_listing(place):
    storage, root = place
    assert [(e.name, e.is_dir) for e in storage.listdir(root)] == [
        ("a.txt", False),
        ("b.txt", False),
        ("sub", True),
    ]
    assert [entry.path for entry in storage.listdir(f"{root}/sub")] == [f"{root}/sub/c.txt"]
    assert [storage.read(entry.path) for entry in storage.glob(f"{root}/*.txt")] == [b"a.txt", b"b.txt"]
    assert [entry.name for entry in storage.glob(f"{root}/**/[ac].txt")] == ["a.txt", "c.txt"]
    assert [storage.read(entry.path) for entry in storage.glob(f"{root}/s?b/*")] == [b"sub/c.txt"]
    assert storage.glob(f"{root}/none/*") == []
    assert "memory:" in root or storage.stat(f"{root}/a.txt") == storage.listdir(root)[0]
    storage.remove(f"{root}/a.txt")
    assert (storage.exists(f"{root}/a.txt"), storage.exists(f"{root}/sub")) == (False, True)


def test_path_arithmetic():
    assert paths.join("gs://b/x/y", "../z.jpg") == "gs://b/x/z.jpg"
    assert paths.join("/x", "gs://b/z") == "gs://b/z"
    assert paths.relative("gs://b/x/z.jpg", "gs://b/x/y") == "../z.jpg"
    assert paths.parent("gs://b") == paths.parent("gs://b/x") == "gs://b"
    assert paths.common_folder(["/data/train/a", "/data/train2/b"]) == "/data"
    assert paths.common_folder(["gs://a/x/1", "gs://b/x/2"]) == "gs://a/x"
    assert paths.normalise("file:///x/../y/") == "/y"


def test_link_loops_pipes_and_odd_names_do_not_hang(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert [entry.name for entry in Listing(tmp_path, Storage()).walk(str(tmp_path))] == ["pipe"]
    assert Storage().read(str(tmp_path / "pipe")) == b""
    with pytest.raises(DataError, match="not a usable file name"):
        Storage().read("/a\0b")
    with pytest.raises(DataError, match="too long"):
        Storage().read(str(tmp_path / ("a" * 300)))


@pytest.mark.parametrize(("code", "failures", "waits"), [(errno.EIO, 2, 2), (errno.EIO, 99, 5), (errno.EACCES, 99, 0)])
def test_a_failing_mount_is_retried_with_back_off(tmp_path, monkeypatch, code, failures, waits):
    (tmp_path / "a").write_bytes(b"abc")
    pread, slept, left = os.pread, [], iter(range(failures))

    def flaky(*arguments):
        if next(left, None) is not None:
            raise OSError(code, os.strerror(code))
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", flaky)
    monkeypatch.setattr(retries.time, "sleep", slept.append)
    if failures < 99:
        assert Storage().read_range(str(tmp_path / "a"), 1, 2) == b"bc"
    else:
        with pytest.raises(StorageError, match=f"{tmp_path}/a.*{os.strerror(code)}"):
            Storage().read_range(str(tmp_path / "a"), 1, 2)
    assert len(slept) == waits
    assert slept == sorted(slept)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyError), replacing(str(tmp_path / "a")) as partial:
        Storage().write(partial, b"new")
        raise KeyError
    assert (os.listdir(tmp_path), (tmp_path / "a").read_text()) == (["a"], "old")


def test_an_unknown_scheme():
    with pytest.raises(ConfigError, match="Cannot open nowhere://a"):
        Storage().stat("nowhere://a")


def test_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("set/a.txt", "abc")
    storage = Storage({"fo": str(tmp_path / "a.zip")})
    assert [storage.read_range(entry.path, 1, 5) for entry in storage.listdir("zip://set")] == [b"bc"]
    assert not storage.exists("zip://set/b.txt")
    for url in (f"zip://set::{tmp_path}/a.zip", f"zip://set::file://{tmp_path}/a.zip", f"zip://{tmp_path}/a.zip"):
        with pytest.raises(ConfigError, match=r"Unpack the archive, or give zip://FOLDER-INSIDE with .*'fo'"):
            open_source(url)


def test_a_file_system_of_buffered_files_fetches_only_the_range():
    """hf:// is of this kind."""
    fetched = []

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(end - start)
            return bytes(end - start)

    class Hub(fsspec.AbstractFileSystem):
        def info(self, path):
            return {"name": path, "size": 1 << 30, "type": "file"}

        def _open(self, path, mode, **options):
            return File(self, path, mode, **options)

    fsspec.register_implementation("buffered", Hub, clobber=True)
    assert Storage().read_range("buffered://a", 1000, 100_000) == bytes(100_000)
    assert fetched == [100_000]
