"""TFRecord framing: each record is its length, a checksum of that, the payload and a checksum of that."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import google_crc32c

from jaxinput.errors import MAX_RECORD_BYTES, DataError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_PIECE_BYTES = 4 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# The upper half of a length is zero, and the checksum after it is not.
_MAY_BE_HEADER = re.compile(rb"\0(?=\0\0\0(?!\0\0\0\0))")
_SEARCHED_BYTES = (1 << 18, 1 << 22, 1 << 26)

#: In place of a checksum: the record's header is damaged, though its end could be found.
DAMAGED_HEADER = -2


class Frame(NamedTuple):
    """Where a record lies in its file, the checksum that its payload must have, and the payload as found."""

    offset: int
    length: int
    checksum: int
    payload: bytes


def checksum(data: bytes) -> int:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(payload: bytes, payload_checksum: int | None = None) -> bytes:
    """A record as it is stored."""
    if payload_checksum == DAMAGED_HEADER:
        return bytes(_HEADER.size) + framed(payload)[_HEADER.size :]
    header = _HEADER.pack(len(payload), checksum(len(payload).to_bytes(8, "little")))
    footer = checksum(payload) if payload_checksum is None else payload_checksum
    return b"".join((header, payload, _FOOTER.pack(footer)))


def starts_plain(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == checksum(head[:8])


def starts_compressed(head: bytes) -> bool:
    """Whether these are the first bytes of a GZIP or ZLIB stream that holds records, or nothing."""
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        start = stream.decompress(head, _HEADER.size)
    except zlib.error:
        return False
    return starts_plain(start) or (stream.eof and not start)


def decompressed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The content of one or more GZIP or ZLIB streams, in pieces of bounded size."""
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        for piece in pieces:
            while piece:
                if stream.eof:
                    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
                yield stream.decompress(piece, _PIECE_BYTES)
                piece = stream.unused_data if stream.eof else stream.unconsumed_tail
        yield stream.flush()
    except zlib.error as error:
        raise DataError(f"The compressed stream is damaged ({error}). Copy or write the file again.") from None
    if not stream.eof:
        raise DataError("The compressed stream is cut off. Copy or write the file again.")


def frames(pieces: Iterable[bytes], path: str) -> Iterator[Frame]:
    """The records of a file that is given piece by piece. Payloads are left for the caller to verify."""
    stream, offset, number = _Stream(pieces), 0, 0
    try:
        while header := stream.take(_HEADER.size):
            if len(header) < _HEADER.size:
                raise _cut_off(offset + len(header))
            intact = starts_plain(header)
            length = _HEADER.unpack(header)[0] if intact else _recovered_length(stream, offset)
            check_length(length)
            offset += _HEADER.size
            payload, footer = stream.take(length), stream.take(_FOOTER.size)
            if len(footer) < _FOOTER.size:
                raise _cut_off(offset + len(payload) + len(footer))
            yield Frame(offset, length, _FOOTER.unpack(footer)[0] if intact else DAMAGED_HEADER, payload)
            offset += length + _FOOTER.size
            number += 1
    except DataError as error:
        raise error.at(f"{path}, record {number}") from None


def check_length(length: int) -> None:
    if length > MAX_RECORD_BYTES:
        raise DataError(f"The record has {length:,} bytes, past the limit of {MAX_RECORD_BYTES:,}. Store less in one.")


def _recovered_length(stream: "_Stream", offset: int) -> int:
    """The length of the payload that comes next, if its checksum proves that no other record lies in between."""
    for limit in _SEARCHED_BYTES:
        data = stream.peek(limit)
        starts = (match.start() - 4 for match in _MAY_BE_HEADER.finditer(data, _FOOTER.size + 4))
        end = next((start for start in starts if starts_plain(data[start : start + _HEADER.size])), len(data))
        length = end - _FOOTER.size
        if length >= 0 and data[length:end] == _FOOTER.pack(checksum(data[:length])):
            return length
        if end < limit:
            break
    raise DataError(
        f"The record's header, at byte {offset:,}, has a wrong checksum, and the damage goes on after it, so the "
        "records cannot be counted. The file is damaged or is not a TFRecord; copy or write it again."
    )


def _cut_off(size: int) -> DataError:
    return DataError(f"The file is cut off inside this record, at byte {size:,}. Copy or write it again.")


class _Stream:
    """Cuts pieces of one size into pieces of another."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._piece, self._position = b"", 0

    def peek(self, count: int) -> bytes:
        """What `take` would give."""
        if self._position + count > len(self._piece):
            taken = self.take(count)
            self._piece, self._position = taken + self._piece[self._position :], 0
        return self._piece[self._position : self._position + count]

    def take(self, count: int) -> bytes:
        parts = []
        while True:
            parts.append(self._piece[self._position : self._position + count])
            self._position += len(parts[-1])
            count -= len(parts[-1])
            if not count or (piece := next(self._pieces, None)) is None:
                return b"".join(parts)
            self._piece, self._position = piece, 0
