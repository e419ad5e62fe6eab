"""One record file of any kind: scanned from start to end once, then read by offset.

A file without cheap random access (GZIP, ZLIB, or an ArrayRecord whose records are stored in groups) is
unpacked once into the cache, as a plain TFRecord, and that copy is read instead.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator

from jaxinput.errors import DataError, StorageError
from jaxinput.sources import paths
from jaxinput.sources.formats.records import array_record, tfrecord
from jaxinput.sources.formats.records.tfrecord import Frame
from jaxinput.sources.indexing.cache_files import cache_folder, exclusively, remove_outdated
from jaxinput.sources.storage import Entry, Storage, replacing

TFRECORD, COMPRESSED, ARRAY_RECORD, GROUPED = "tfrecord", "compressed", "array_record", "grouped"
#: How the shards of `jaxinput convert` are named.
CONVERTED_PREFIX = "records.array_record-"
_REWRITE = "Copy or write the file again, or leave the record out with on_error='skip'."


def kind_of(head: bytes) -> str | None:
    """What a file's first bytes say. An ArrayRecord may yet turn out to be `GROUPED`."""
    if tfrecord.starts_plain(head):
        return TFRECORD
    if array_record.starts_file(head):
        return ARRAY_RECORD
    return COMPRESSED if tfrecord.starts_compressed(head) else None


@contextlib.contextmanager
def scanning(storage: Storage, entry: Entry) -> Iterator[tuple[str, Iterator[Frame]]]:
    """The file's kind and its records. Their offsets are in the file that `readable_path` gives."""
    kind = kind_of(storage.read_range(entry.path, 0, min(entry.size, 4096))) or TFRECORD
    try:
        with contextlib.ExitStack() as stack:
            local = entry.path
            if kind == ARRAY_RECORD:
                local = stack.enter_context(_local_copy(storage, entry))
                if (spans := array_record.chunk_spans(local)) is not None:
                    yield kind, stack.enter_context(contextlib.closing(array_record.frames(local, spans)))
                    return
                kind = GROUPED
            plain = entry if kind == TFRECORD else storage.stat(readable_path(storage, entry, kind))
            yield kind, tfrecord.frames(storage.chunks(plain), entry.path)
    except DataError as error:
        raise error.at(entry.path) from None


def readable_path(storage: Storage, entry: Entry, kind: str) -> str:
    """The file itself, or its unpacked copy, which is made if it is not in the cache yet."""
    if kind in (TFRECORD, ARRAY_RECORD):
        return entry.path
    folder = cache_folder()
    if folder is None:
        raise StorageError(f"{entry.path} must be unpacked. Set JAXINPUT_CACHE to a folder that can be written.")
    stem = os.path.join(folder, "unpacked", _digest(entry.path))
    path = f"{stem}-{_digest(f'{entry.size}-{entry.stamp}')}.tfrecord"
    if not os.path.exists(path):
        os.makedirs(paths.parent(path), exist_ok=True)
        with exclusively(stem):
            if not os.path.exists(path):
                remove_outdated(stem, path)
                _unpack(storage, entry, kind, path)
    return path


def read(storage: Storage, path: str, kind: str, offset: int, length: int, checksum: int) -> bytes:
    """One record's verified payload."""
    if checksum == tfrecord.DAMAGED_HEADER:
        raise DataError(f"The record's length header has a wrong checksum, so it is damaged. {_REWRITE}")
    data = storage.read_range(path, offset, length, keep_open=True)
    if len(data) < length:
        raise DataError("The file is cut off before the end of this record. Copy or write it again.")
    if kind == ARRAY_RECORD:
        data = array_record.payload(data, offset)
    if tfrecord.checksum(data) != checksum:
        raise DataError(
            f"The record's checksum is wrong, so it is damaged. {_REWRITE} If the file was changed on purpose, "
            "run `jaxinput index` again."
        )
    return data


def _unpack(storage: Storage, entry: Entry, kind: str, path: str) -> None:
    with contextlib.ExitStack() as stack:
        if kind == GROUPED:
            records = array_record.in_order(stack.enter_context(_local_copy(storage, entry)))
            stored: Iterable[bytes] = map(tfrecord.framed, records)
        else:
            frames = tfrecord.frames(tfrecord.decompressed(storage.chunks(entry)), entry.path)
            stored = (tfrecord.framed(frame.payload, frame.checksum) for frame in frames)
        with replacing(path) as partial, open(partial, "wb") as file:
            file.writelines(stored)


@contextlib.contextmanager
def _local_copy(storage: Storage, entry: Entry) -> Iterator[str]:
    if not paths.is_remote(entry.path):
        yield entry.path
        return
    with tempfile.NamedTemporaryFile(dir=cache_folder(), suffix=".partial") as file:
        file.writelines(storage.chunks(entry))
        file.flush()
        yield file.name


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
