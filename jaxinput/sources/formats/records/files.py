"""One record file of any kind: scanned from start to end once, then read by offset.

A file without cheap random access (GZIP, ZLIB, or an ArrayRecord whose records are stored in groups) is
unpacked once into the cache, as a plain TFRecord, and that copy is read instead.
"""

import contextlib
from collections.abc import Iterator

from jaxinput.errors import DataError
from jaxinput.sources.formats.records import array_record, tfrecord, unpacking
from jaxinput.sources.formats.records.tfrecord import Frame
from jaxinput.sources.storage import Entry, Storage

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
    """The file's kind and its records. Their offsets are those that `RecordFile` takes."""
    kind = kind_of(storage.read_range(entry.path, 0, min(entry.size, 4096))) or TFRECORD
    try:
        with contextlib.ExitStack() as stack:
            if kind == ARRAY_RECORD:
                local = stack.enter_context(unpacking.local_file(storage, entry))
                if (spans := array_record.chunk_spans(local)) is not None:
                    yield kind, stack.enter_context(contextlib.closing(array_record.frames(local, spans)))
                    return
                kind = GROUPED
            plain = entry
            if kind != TFRECORD:
                plain = storage.stat(unpacking.copy_of(storage, entry, grouped=kind == GROUPED, verify=True))
            yield kind, tfrecord.frames(storage.chunks(plain), entry.path)
    except DataError as error:
        raise error.at(entry.path) from None


class RecordFile:
    """Reads records by offset from `path`, which is the file itself or its unpacked copy."""

    def __init__(self, storage: Storage, entry: Entry, kind: str) -> None:
        self.name = self.path = entry.path
        self._origin = self._storage = storage
        self._kind = kind
        if kind in (COMPRESSED, GROUPED):
            self.path = unpacking.copy_of(storage, entry, grouped=kind == GROUPED)

    def read(self, offset: int, length: int, checksum: int) -> bytes:
        """One record's verified payload."""
        if checksum == tfrecord.DAMAGED_HEADER:
            raise DataError(f"The record's length header has a wrong checksum, so it is damaged. {_REWRITE}")
        try:
            return self._verified(offset, length, checksum)
        except DataError:
            if self.path == self.name:
                raise
        # The copy may be what is damaged or gone. A new `Storage` holds no descriptor of the old one.
        entry = self._origin.stat(self.name)
        self.path = unpacking.copy_of(self._origin, entry, grouped=self._kind == GROUPED, verify=True)
        self._storage = Storage()
        return self._verified(offset, length, checksum)

    def _verified(self, offset: int, length: int, checksum: int) -> bytes:
        stored = self._storage.view_range(self.path, offset, length, keep_open=True)
        if len(stored) < length:
            raise DataError("The file is cut off before the end of this record. Copy or write it again.")
        data = array_record.payload(stored, offset) if self._kind == ARRAY_RECORD else bytes(stored)
        if tfrecord.checksum(data) != checksum:
            raise DataError(
                f"The record's checksum is wrong, so it is damaged. {_REWRITE} If the file was changed on purpose, "
                "run `jaxinput index` again."
            )
        return data
