"""ArrayRecord files, read by offset.

The array_record library reads each file once, for the index, and verifies its hashes. It cannot be the reader
for training: it opens no fsspec URL, and keeps a descriptor for every shard. So the index also notes where
each record's chunk lies in the file (the container is Riegeli), and a checksum of the record, and a record is
then one ranged read.
"""

import contextlib
import os
import struct
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

import cramjam
import numpy as np

from jaxinput.errors import DataError
from jaxinput.sources.formats.records import tfrecord
from jaxinput.sources.formats.records.tfrecord import Frame

_SIGNATURE = bytes.fromhex("83af70d10d884a3f0000000000000000")
_BLOCK, _BLOCK_HEADER = 1 << 16, 24
# A hash, the data's size, a hash, the chunk's type with the record count above it, and the decoded size.
_CHUNK_HEADER = struct.Struct("<8xQ8xQQ")
_FIRST_CHUNK = 64
_NO_CHECKSUM = -1
_ONE_PLAIN_RECORD = 1 << 8 | ord("r")
_MAX_WINDOW_LOG = 27  # The largest window that zstd's streaming decoder takes.


def _decompress_zstd(stream: Any, record: Any) -> int:
    """A frame may declare a larger window than the decoder takes, but needs none larger than its record."""
    if not stream[4] & 0x20 and stream[5] > (largest := (_MAX_WINDOW_LOG - 10) << 3):
        stream = b"".join((stream[:5], bytes([largest]), stream[6:]))
    return cramjam.zstd.decompress_into(stream, record)


_DECOMPRESSORS: dict[int, Callable[[Any, Any], int]] = {
    ord("z"): _decompress_zstd,
    ord("b"): cramjam.brotli.decompress_into,
    ord("s"): cramjam.snappy.decompress_raw_into,
}


def starts_file(head: bytes) -> bool:
    return head.startswith(_SIGNATURE)


def chunk_spans(local: str) -> list[tuple[int, int]] | None:
    """Each record's offset and length; None where only the array_record library can read the records."""
    with _reader(local) as reader, open(local, "rb", buffering=0) as file:
        spans, start, size = [], _FIRST_CHUNK, os.fstat(file.fileno()).st_size
        for _ in range(reader.num_records()):
            data_size, kind, decoded_size = _chunk_header(file, start)
            end = _end(start, _CHUNK_HEADER.size + data_size)
            if kind != _ONE_PLAIN_RECORD or end > size:
                return None
            tfrecord.check_length(decoded_size)
            if decoded_size > 1 << _MAX_WINDOW_LOG and decoded_size > data_size:
                return None
            spans.append((start, end - start))
            start = end
        return spans if _chunk_header(file, start)[1] & 0xFF == ord("r") else None  # The footer comes next.


def frames(local: str, spans: list[tuple[int, int]]) -> Generator[Frame, None, None]:
    """The records of a local file. A damaged one has no payload, and a checksum that nothing matches."""
    with _reader(local) as reader:
        for number, (offset, length) in enumerate(spans):
            try:
                (record,) = reader.read([number])
            except RuntimeError:
                yield Frame(offset, length, _NO_CHECKSUM, b"")
            else:
                yield Frame(offset, length, tfrecord.checksum(record), record)


def in_order(local: str) -> Iterator[bytes]:
    """The records of a local file, however they are grouped."""
    with _reader(local) as reader:
        for number in range(reader.num_records()):
            try:
                record = reader.read()
            except RuntimeError as error:
                cause = f"The file is damaged ({error}). Copy or write it again."
                raise DataError(f"From record {number} on: {cause}") from None
            tfrecord.check_length(len(record))
            yield record


def payload(raw: bytes | memoryview, offset: int) -> bytes:
    """The record in the chunk that was read at `offset`; empty if the chunk makes no sense."""
    head = _without_block_headers(raw[:256], offset)
    try:
        size, compression = _CHUNK_HEADER.unpack_from(head)[2], head[_CHUNK_HEADER.size]
        sizes_length, position = _varint(head, _CHUNK_HEADER.size + 1)
        start = _end(offset, position + sizes_length)
        values = _without_block_headers(memoryview(raw)[start - offset :], start)
        if not compression:
            return values
        tfrecord.check_length(size)
        record, stream = np.empty(size, np.uint8), memoryview(values)[_varint(values, 0)[1] :]
        return record[: _DECOMPRESSORS[compression](stream, record)].tobytes()
    except (struct.error, LookupError, DataError, cramjam.DecompressionError):
        return b""


@contextlib.contextmanager
def _reader(local: str) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        reader = ArrayRecordReader(local, "readahead_buffer_size:0,max_parallelism:0")
        if not reader.ok():
            reader.close()  # Raises the reason.
    except RuntimeError as error:
        raise DataError(f"The ArrayRecord file is cut off or damaged ({error}). Copy or write it again.") from None
    try:
        yield reader
    finally:
        with contextlib.suppress(RuntimeError):
            reader.close()


def _chunk_header(file: BinaryIO, start: int) -> tuple[int, int, int]:
    raw = os.pread(file.fileno(), _CHUNK_HEADER.size + _BLOCK_HEADER, start)
    return _CHUNK_HEADER.unpack_from(_without_block_headers(raw, start).ljust(_CHUNK_HEADER.size, b"\0"))


def _end(start: int, length: int) -> int:
    """Where `length` bytes that begin at `start` end, given the header at the start of every block."""
    usable = _BLOCK - _BLOCK_HEADER
    return start + length + _BLOCK_HEADER * ((length + (start + usable - 1) % _BLOCK) // usable)


def _without_block_headers(raw: bytes | memoryview, offset: int) -> bytes:
    view, first = memoryview(raw), -offset % _BLOCK
    blocks = [view[start + _BLOCK_HEADER : start + _BLOCK] for start in range(first, len(raw), _BLOCK)]
    return b"".join([view[:first], *blocks])


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise IndexError(position)
