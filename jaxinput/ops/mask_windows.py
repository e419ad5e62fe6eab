"""The part of an encoded mask that a box needs, decoded without the rest.

The common encodings have a short way here: 8-bit PNG, polygons and compressed RLE. Whatever is unusual or
damaged goes to `mask_codecs.decode_mask`, which defines the result and words the errors.
"""

import struct
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask
from zlib_ng import zlib_ng  # On long runs it is many times faster than zlib.

from jaxinput.ops import mask_codecs
from jaxinput.ops.jit import kernel

#: (top, left, bottom, right), not empty and inside the image. The last two are exclusive.
Window = tuple[int, int, int, int]

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_GREY, _PALETTE = b"\x08\0\0\0\0", b"\x08\x03\0\0\0"  # 8 bits, not interlaced.
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


class _Rle(msgspec.Struct):
    size: tuple[int, int]
    counts: str  # A list of counts is left to `decode_mask`.


_Segmentation = list[list[float]] | _Rle
_JSON = msgspec.json.Decoder(_Segmentation)


def decode_window(encoded: Any, height: int, width: int, window: Window) -> np.ndarray:
    """That window of `decode_mask(encoded, height, width)`, as a new C-contiguous array."""
    top, left, bottom, right = window
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise ValueError(f"The window {window} is empty, or reaches outside {height} x {width}.")
    out = np.zeros((bottom - top, right - left), np.uint8)
    if isinstance(encoded, bytes) and encoded.startswith(_PNG_START):
        lines = _png_lines(encoded, height, width)
        done = lines is not None and _unfilter(lines, top, left, out)
    else:
        strings = _rle_strings(encoded, height, width)
        done = strings is not None and all(
            _paint(np.frombuffer(string, np.uint8), height, width, top, left, out) for string in strings
        )
    if not done:
        out[:] = mask_codecs.decode_mask(encoded, height, width)[top:bottom, left:right]
    return out


def _png_lines(data: bytes, height: int, width: int) -> np.ndarray | None:
    """The inflated lines of a sound PNG of that size, each after the byte that names its filter."""
    if data[16:24] != struct.pack(">II", width, height) or data[24:29] not in (_GREY, _PALETTE):
        return None
    at, packed, kind = 8, [], b""
    while kind != b"IEND":
        end = at + 8 + int.from_bytes(data[at : at + 4])
        if zlib_ng.crc32(data[at + 4 : end]).to_bytes(4) != data[end : end + 4]:
            return None
        kind = data[at + 4 : at + 8]
        if kind == b"IDAT":
            packed.append(data[at + 8 : end])
        at = end + 4
    size, inflater = height * (width + 1), zlib_ng.decompressobj()
    try:
        lines = inflater.decompress(b"".join(packed), size + 1)
    except zlib_ng.error:  # type: ignore[misc]  # Its stub declares an instance.
        return None
    return np.frombuffer(lines, np.uint8).reshape(height, -1) if len(lines) == size and inflater.eof else None


@kernel
def _unfilter(lines: np.ndarray, top: int, left: int, out: np.ndarray) -> bool:
    """Undoes the PNG filters of the lines that the window depends on. False if a filter is unknown."""
    for y in range(len(lines)):
        if lines[y, 0] > _PAETH:
            return False
    first, count = top, left + out.shape[1]
    while first > 0 and lines[first, 0] > _SUB:
        first -= 1
    values = np.zeros(count, np.uint8)  # The line above, until it is replaced by this one.
    for y in range(first, top + len(out)):
        kind, line = lines[y, 0], lines[y, 1:]
        if kind == _NONE:
            for x in range(count):
                values[x] = line[x]
        elif kind == _UP:
            for x in range(count):
                values[x] += line[x]
        elif kind == _SUB:
            before = 0
            for x in range(count):
                before += line[x]
                values[x] = before
        else:
            before = corner = 0
            for x in range(count):
                above = int(np.int64(values[x]))
                if kind == _AVERAGE:
                    guess = (before + above) >> 1
                else:
                    a, b, c = abs(above - corner), abs(before - corner), abs(before + above - 2 * corner)
                    guess = before if a <= b and a <= c else above if b <= c else corner
                before, corner = (guess + line[x]) & 255, above
                values[x] = before
        if y >= top:
            shown, into = values[left:], out[y - top]
            for x in range(len(into)):
                into[x] = shown[x] != 0
    return True


def _rle_strings(encoded: Any, height: int, width: int) -> list[bytes] | None:
    """Compressed RLEs whose union is the mask."""
    try:
        value = _JSON.decode(encoded) if isinstance(encoded, bytes) else msgspec.convert(encoded, _Segmentation)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if isinstance(value, _Rle):
        return [value.counts.encode(errors="replace")] if value.size == (height, width) else None
    length = 0.0
    for polygon in value:
        if len(polygon) < 6 or len(polygon) % 2:
            return None
        if not abs(sum(polygon)) < np.inf:  # This also catches NaN, which `max` and `min` may pass over.
            return None
        length += (max(*polygon, 0) - min(*polygon, 0)) * len(polygon)  # At least the true length.
    if length > mask_codecs.longest_outline(sum(map(len, value)) // 2, height, width):
        return None
    return [rle["counts"] for rle in coco_mask.frPyObjects(value, height, width)] if value else []


@kernel
def _paint(string: np.ndarray, height: int, width: int, top: int, left: int, out: np.ndarray) -> bool:
    """Sets the window's pixels that a compressed RLE covers. False if the string is damaged.

    Runs go down the columns. Each is a signed number in groups of 5 bits, and from the fourth on a difference.
    """
    number = position = run = shift = last = before_last = 0
    for character in string:
        code = int(character) - 48
        if not 0 <= code < 64 or shift > 30:
            return False
        run |= (code & 31) << shift
        shift += 5
        if code & 32:
            continue
        run += (before_last if number > 2 else 0) - ((code >> 4 & 1) << shift)
        if not 0 <= run <= height * width - position:
            return False
        if number % 2:
            for x in range(max(position // height, left), min((position + run) // height + 1, left + out.shape[1])):
                start = position - x * height - top
                column = out[max(start, 0) : max(start + run, 0), x - left]
                for y in range(len(column)):
                    column[y] = 1
        number, position, before_last, last, run, shift = number + 1, position + run, last, run, 0, 0
    return shift == 0 and position == height * width
