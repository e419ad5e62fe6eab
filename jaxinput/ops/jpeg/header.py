"""Reads the header of an ordinary JPEG: baseline, 8 bits, one scan, and grey, 4:4:4, 4:2:2 or 4:2:0."""

import functools
from typing import NamedTuple

import numpy as np

_BASELINE, _EXTENDED, _HUFFMAN, _SCAN, _QUANTIZATION, _RESTARTS = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_ADOBE, _COMMENT, _APPLICATIONS = 0xEE, 0xFE, range(0xE0, 0xF0)
_SAMPLINGS = {b"\x11\x11\x11": (1, 1), b"\x21\x11\x11": (1, 2), b"\x22\x11\x11": (2, 2)}
_AC = 0x10  # Added to a Huffman table's number.

# The place in an 8 x 8 block of each stored coefficient. They run along the diagonals, back and forth.
_ZIGZAG = np.array(sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8)))
STORED_AT = np.argsort(_ZIGZAG)


class Layout(NamedTuple):
    """How blocks of 8 x 8 samples make a picture.

    Blocks are stored in minimum coded units (MCUs): `down` x `across` blocks of luma, then one of each chroma.
    """

    height: int
    width: int
    down: int
    across: int
    mcu_rows: int
    mcu_columns: int
    mcu_blocks: int


class Header(NamedTuple):
    layout: Layout
    quantization: np.ndarray  # int16 [4, 64], in the blocks' order: luma twice, Cb and Cr.
    huffman: tuple[int, int, int, int]  # Where the tables begin in the file: luma's DC and AC, then chroma's.
    restart_interval: int  # In MCUs. Without restart markers, all of them.
    scan: int  # Where the coded blocks begin.


def read_header(data: bytes) -> Header | None:
    """None for any other kind of JPEG. libjpeg-turbo must have read this header without complaint."""
    at, frame, interval = 2, b"", 0
    quantization: dict[int, bytes] = {}
    huffman: dict[int, int] = {}
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker, start, at = data[at + 1], at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        if not start <= at <= len(data):
            return None
        if marker == _HUFFMAN:
            while start + 17 <= at:
                huffman[data[start]] = start + 1
                start += 17 + sum(data[start + 1 : start + 17])
        elif marker == _QUANTIZATION:
            while start + 65 <= at and data[start] < 4:  # Larger numbers have 16 bits a value.
                quantization[data[start]] = data[start + 1 : start + 65]
                start += 65
        elif marker in (_BASELINE, _EXTENDED):
            frame, start = data[start:at], at
        elif marker == _RESTARTS:
            interval, start = int.from_bytes(data[start:at]), at
        elif marker == _SCAN:
            return _header(frame, data[start:at], quantization, huffman, interval, at)
        elif marker == _ADOBE and data[start : start + 5] == b"Adobe" and data[start + 11 : start + 12] != b"\x01":
            return None  # The colours may not be YCbCr.
        elif marker in _APPLICATIONS or marker == _COMMENT:
            continue
        else:
            return None
        if start != at:
            return None
    return None


def _header(
    frame: bytes, scan: bytes, quantization: dict[int, bytes], huffman: dict[int, int], interval: int, at: int
) -> Header | None:
    names, sampling, selectors = frame[6::3], frame[7::3], scan[2:-3:2]
    factors = (1, 1) if len(sampling) == 1 else _SAMPLINGS.get(sampling)
    if factors is None or frame[0] != 8 or names == b"RGB" or len(set(names)) != len(names):
        return None
    if scan[1:-3:2] != names or scan[-3:] != b"\x00\x3f\x00" or len(set(selectors[1:])) > 1:
        return None
    (down, across), height, width = factors, frame[1] << 8 | frame[2], frame[3] << 8 | frame[4]
    if across == 2 and width <= 4:  # libjpeg repeats so few chroma samples, where it otherwise interpolates.
        return None
    luma, chroma, numbers = selectors[0], selectors[-1], (frame[8:9] + frame[8::3] * 3)[:4]
    try:
        tables = huffman[luma >> 4], huffman[_AC | luma & 15], huffman[chroma >> 4], huffman[_AC | chroma & 15]
        steps = _in_block_order(b"".join([quantization[number] for number in numbers]))
    except KeyError:
        return None
    rows, columns = -(-height // (8 * down)), -(-width // (8 * across))
    layout = Layout(height, width, down, across, rows, columns, down * across + len(names) - 1)
    return Header(layout, steps, tables, interval or rows * columns, at)


@functools.lru_cache(maxsize=64)  # A dataset has few qualities.
def _in_block_order(steps: bytes) -> np.ndarray:
    return np.frombuffer(steps, np.uint8).reshape(4, 64).take(STORED_AT, axis=1).astype(np.int16)
