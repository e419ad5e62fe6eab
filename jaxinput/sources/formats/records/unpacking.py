"""Plain TFRecord copies, in the cache, of record files that have no cheap random access.

Beside each copy lies its checksum, which tells a damaged copy from a copy of a damaged file.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator

import google_crc32c

from jaxinput.errors import DataError, StorageError
from jaxinput.sources import paths
from jaxinput.sources.formats.records import array_record, tfrecord
from jaxinput.sources.indexing import cache_files
from jaxinput.sources.storage import Entry, Storage

#: A file is refused once it has given this many bytes, if that is also `MAX_RATIO` times what was read of it.
ALWAYS_ALLOWED_BYTES = 1 << 28
MAX_RATIO = 200
_SPARE_BYTES = 1 << 26
_STEP_BYTES = 1 << 18


def copy_of(storage: Storage, entry: Entry, *, grouped: bool, verify: bool = False) -> str:
    """The path of the file's copy, which is made if it is missing or, with `verify`, damaged."""
    folder = cache_files.cache_folder()
    if folder is None:
        raise StorageError(f"{entry.path} must be unpacked. Set JAXINPUT_CACHE to a folder that can be written.")
    stem = os.path.join(folder, "unpacked", _digest(entry.path))
    path = f"{stem}-{_digest(f'{entry.size}-{entry.stamp}')}.tfrecord"
    if verify or not os.path.exists(path):
        os.makedirs(paths.parent(path), exist_ok=True)
        with cache_files.exclusively(stem):
            if not (_is_intact(path) if verify else os.path.exists(path)):
                cache_files.remove_outdated(stem, path)
                _unpack(storage, entry, grouped, path)
    return path


@contextlib.contextmanager
def local_file(storage: Storage, entry: Entry) -> Iterator[str]:
    """The file itself, or a download of it that lasts for the block."""
    if not paths.is_remote(entry.path):
        yield entry.path
        return
    with cache_files.scratch_file(cache_files.cache_folder()) as file:
        file.writelines(storage.chunks(entry))
        file.flush()
        yield file.name


def _unpack(storage: Storage, entry: Entry, grouped: bool, path: str) -> None:
    with contextlib.ExitStack() as stack:
        if grouped:
            records = array_record.in_order(stack.enter_context(local_file(storage, entry)))
            stored: Iterable[bytes] = map(tfrecord.framed, records)
        else:
            frames = tfrecord.frames(_decompressed(storage.chunks(entry)), entry.path)
            stored = (tfrecord.framed(frame.payload, frame.checksum) for frame in frames)
        file = stack.enter_context(cache_files.writing(path))
        checksum = size = next_look = 0
        for record in stored:
            size += len(record)
            check_ratio(size, entry.size)
            if size > next_look:
                check_room(entry, paths.parent(path), len(record))
                next_look = size + _SPARE_BYTES // 8
            file.write(record)
            checksum = google_crc32c.extend(checksum, record)
        with cache_files.writing(f"{path}.crc") as beside:
            beside.write(checksum.to_bytes(4))


def _decompressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    read = size = 0

    def pieces() -> Iterator[bytes]:
        nonlocal read
        for chunk in chunks:
            for start in range(0, len(chunk), _STEP_BYTES):
                read += len(piece := chunk[start : start + _STEP_BYTES])
                yield piece

    for piece in tfrecord.decompressed(pieces()):
        size += len(piece)
        check_ratio(size, read)
        yield piece


def check_ratio(size: int, read: int) -> None:
    if size > ALWAYS_ALLOWED_BYTES and size > MAX_RATIO * read:
        raise DataError(
            f"The file unpacks to over {MAX_RATIO} times its size, which is past the limit. If you trust it, unpack "
            "it yourself, or write it again without compression."
        )


def check_room(entry: Entry, folder: str, size: int) -> None:
    if shutil.disk_usage(folder).free < size + _SPARE_BYTES:
        raise StorageError(
            f"There is no room to unpack {entry.path} in {folder}. Make room, or set JAXINPUT_CACHE to a larger disk."
        )


def _is_intact(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError), open(f"{path}.crc", "rb") as beside, open(path, "rb") as file:
        checksum = 0
        while piece := file.read(4 << 20):
            checksum = google_crc32c.extend(checksum, piece)
        return beside.read() == checksum.to_bytes(4)
    return False


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
