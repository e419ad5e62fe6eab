"""Finds the files in a tar. Unlike `tarfile`, it tells a cut-off archive from a whole one."""

import zlib
from collections.abc import Callable, Iterator

from jaxinput.errors import DataError

_BLOCK = 512
_END = bytes(_BLOCK)
_MAX_EXTENSION_BYTES = 1 << 20
_FILES, _PAX, _LONG_NAME = b"0\x007", b"xX", ord("L")
_WITHOUT_CONTENT = b"123456"

#: Gives up to `length` bytes from `start`.
Read = Callable[[int, int], bytes]


def windowed(read: Read, window: int) -> Read:
    """`read`, fetching `window` bytes at a time."""
    start, held = 0, b""

    def from_window(at: int, length: int) -> bytes:
        nonlocal start, held
        if at < start or at + length > start + len(held):
            start, held = at, read(at, max(length, window))
        return held[at - start : at - start + length]

    return from_window


def is_header(block: bytes) -> bool:
    if len(block) < _BLOCK:
        return False
    # The low half of an Adler-32 is one more than the sum of the bytes, which for 256 of them cannot wrap.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:_BLOCK]) & 0xFFFF) - 2
    stored = block[148:156]
    return _number(stored) == total - sum(stored) + 8 * ord(" ")


def members(read: Read, size: int) -> Iterator[tuple[bytes, int, int]]:
    """Each file's name, offset and size; the size is -1 for a link. Damage raises a `DataError` when it is reached."""
    at, extended = 0, dict[bytes, bytes]()
    while (header := read(at, _BLOCK)) != _END:
        if len(header) < _BLOCK:
            raise DataError(f"The tar is cut off after {size:,} bytes.")
        kind, length = header[156], _number(header[124:136])
        if b"size" in extended:
            length = int(extended[b"size"]) if extended[b"size"].isdigit() and len(extended[b"size"]) < 19 else -1
        is_extension = kind in _PAX or kind == _LONG_NAME
        if length < 0 or not is_header(header) or (is_extension and length > _MAX_EXTENSION_BYTES):
            raise DataError(f"The tar's header at byte {at:,} is damaged, so the rest cannot be read.")
        at, length = at + _BLOCK, 0 if kind in _WITHOUT_CONTENT else length
        if kind == _LONG_NAME:
            extended[b"path"] = read(at, length).partition(b"\0")[0]
        elif is_extension:
            extended.update(_pax(read(at, length)))
        elif kind != ord("K"):
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if kind in _FILES or kind in b"12S":
                yield extended.get(b"path", name), at, min(length, size) if kind in _FILES else -1
            extended = {}
        at += length + -length % _BLOCK
        if at > size:
            raise DataError(f"The tar is cut off after {size:,} bytes.")
    if read(at + _BLOCK, _BLOCK).strip(b"\0"):
        raise DataError(f"The tar's header at byte {at:,} is blank, so the rest cannot be read.")


def _number(field: bytes) -> int:
    """-1 if it is none."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def _pax(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Records are "LENGTH key=value" and a line break."""
    at = 0
    while (digits := data[at : at + 8].partition(b" ")[0]).isdigit() and int(digits) > len(digits):
        key, _, value = data[at + len(digits) + 1 : at + int(digits) - 1].partition(b"=")
        yield key, value
        at += int(digits)
