"""Text files as editors and Windows tools save them: UTF-8, UTF-16, UTF-32 or the Western code page."""

import codecs
from collections.abc import Iterator

from jaxinput.errors import DataError
from jaxinput.sources.storage import Storage

MAX_TEXT_BYTES = 1 << 26


def encoding_of(head: bytes) -> str:
    """The Unicode encoding of a file that starts with a byte-order mark or an ASCII character."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    filled = "".join("x" if byte else "0" for byte in head[:4])
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(filled, "utf-8-sig")


def decode(data: bytes) -> str:
    """Never fails: what is not valid in its encoding reads as the Western code page, or as U+FFFD."""
    encoding = encoding_of(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        cut_short = error.reason == "unexpected end of data" and error.end - error.start > 1
        western = encoding == "utf-8-sig" and not cut_short and not data.startswith(codecs.BOM_UTF8)
        return data.decode("cp1252" if western else encoding, errors="replace")


def as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """A file's chunks without a byte-order mark, and recoded if they are UTF-16 or UTF-32."""
    first = next(chunks, b"")
    encoding = encoding_of(first)
    if encoding == "utf-8-sig":
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks
    else:
        decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        yield decoder.decode(first).encode()
        yield from (decoder.decode(chunk).encode() for chunk in chunks)


def read_lines(storage: Storage, path: str) -> list[str]:
    """A list file's lines, stripped, without the blank ones and the comments."""
    lines = decode(storage.read(path, limit=MAX_TEXT_BYTES)).splitlines()
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]


def number(word: str) -> float:
    """Reads a coordinate, with a decimal point or a decimal comma."""
    try:
        return float(word.replace(",", "."))
    except ValueError:
        raise DataError(f"{word[:40]!r} is not a number.") from None
