"""Huffman decoding of a scan into coefficients.

Each look-up has to wait for the one before it, and that wait is the cost. So one look-up reads two symbols where
both fit its index, and no branch depends on a symbol but the one that ends a block.
"""

from typing import Any

import numpy as np

from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.jpeg import instructions
from jaxinput.ops.jpeg.header import ZIGZAG, Header

u64: Any = np.uint64  # Numba adds a check for negative indices to each look-up by a signed one.
i64: Any = np.int64

_AC_BITS, _DC_BITS = 10, 8  # Of a table's index. Wider tables would not stay in the first-level cache.
# An entry describes one symbol or two, in these bytes:
_LENGTH = 0  # The bits of both, with their values. 0 where the code and its value's sign are longer than the index.
_FIRST_STEP, _STEP = 1, 2  # How far along the block the first goes, and both.
_SECOND_LENGTH = 3  # The bits to give back if the first filled the block.
_FIRST_VALUE = 4  # int16. In an entry of one symbol, the bits of the index that it needs.
_BIAS = 6  # int16. Added to the entry's bits, it gives the last value.
# Steps that end a block wherever they start, and can be told apart afterwards.
_INVALID, _END_OF_BLOCK = 96, 192

# A table is one row of words. After its entries come the last long code's entry, and for each length of code
# the first 16 bits that are past its codes, and what leads from a code to its symbol's place in the file.
_LONG = 1 << _AC_BITS
_LIMITS, _PLACES, _TABLE_WORDS = _LONG + 1, _LONG + 18, _LONG + 35
_SPARE_BYTES = 512  # More than one block can take, so that the end is looked for only between blocks.
# Steps past the block write to the next block's first value, which is set later.
_SLOTS = np.concatenate([ZIGZAG, np.full(256, 64)]).astype(np.uint8)


def read_coefficients(data: bytes, header: Header) -> np.ndarray | None:
    """int16, 64 for each block in the order stored, and room for one more MCU. None if the scan is not flawless."""
    layout = header.layout
    mcus = layout.mcu_rows * layout.mcu_columns
    if mcus * layout.mcu_blocks > 4 * (len(data) - header.scan):  # A block takes two bits at least.
        return None
    coefficients = np.empty(64 * layout.mcu_blocks * (mcus + 1), np.int16)
    stream, tables = np.empty(len(data) - header.scan + _SPARE_BYTES, np.uint8), np.empty((5, _TABLE_WORDS), u64)
    counts = mcus, header.restart_interval, layout.down * layout.across, layout.mcu_blocks
    file = np.frombuffer(data, np.uint8)
    return coefficients if _read(file, header.scan, header.huffman, counts, stream, tables, coefficients) else None


@kernel
def _read(
    file: np.ndarray,
    at: int,
    huffman: tuple[int, int, int, int],
    counts: tuple[int, int, int, int],
    stream: np.ndarray,
    tables: np.ndarray,
    out: np.ndarray,
) -> bool:
    mcus, interval, luma_blocks, mcu_blocks = counts
    for number in range(4):
        if not _build_table(file, huffman[number], number, tables):
            return False
    for first in range(0, mcus, interval):
        at, length = _unstuff(file, at, stream)
        last = min(first + interval, mcus)
        if at + 1 >= len(file) or file[at + 1] != (0xD9 if last == mcus else 0xD0 + first // interval % 8):
            return False
        at += 2
        if not _read_blocks(file, stream, length, tables, first, last, luma_blocks, mcu_blocks, out):
            return False
    return True


@inner_kernel
def _unstuff(file: np.ndarray, at: int, stream: np.ndarray) -> tuple[int, int]:
    """Copies up to the next marker, without the zero after each 0xFF. Gives the marker's place and the length."""
    length = 0
    while at + 1 < len(file):
        if at + 34 <= len(file):
            plain = instructions.copy_until_ff(file, at, stream, length)
            at, length = at + plain, length + plain
            if plain == 32:
                continue
        stream[length] = file[at]
        if file[at] == 0xFF:
            if file[at + 1]:
                break
            at += 1
        at, length = at + 1, length + 1
    return at, length


@inner_kernel
def _entry(code: int, length: int, symbol: int, positive: int, is_ac: int) -> np.uint64:
    size, step = symbol & 15, (symbol >> 4) + 1
    if (size > 10) if is_ac else (symbol > 11):
        size, step = 0, _INVALID
    elif is_ac and size == 0 and symbol != 0xF0:
        step = _END_OF_BLOCK
    bias = -(code << size) - (0 if positive else (1 << size) - 1)
    steps, needed = step << 8 * _FIRST_STEP | step << 8 * _STEP, length + (size > 0)
    return u64(length + size | steps | needed << 8 * _FIRST_VALUE | bias << 8 * _BIAS)


@inner_kernel
def _build_table(file: np.ndarray, at: int, number: int, tables: np.ndarray) -> bool:
    """Fills the table `number` from the counts and symbols at `at`. An AC table is first made in the fifth."""
    is_ac, table = number & 1, tables[number, :]
    bits, singles = (_AC_BITS, tables[4, :]) if is_ac else (_DC_BITS, table)
    code, place, filled = 0, at + 16, 0
    for length in range(1, 17):
        count = int(file[at + length - 1])
        if code + count >= 1 << length:
            return False
        table[_PLACES + length] = place - code
        for _ in range(count):
            if not is_ac and file[place] > 15:
                return False
            if length < bits:
                for positive in range(2):
                    entry = _entry(code, length, int(file[place]), positive, is_ac)
                    for _ in range(1 << bits - length - 1):
                        singles[u64(filled)] = entry
                        filled += 1
            code, place = code + 1, place + 1
        table[_LIMITS + length] = code << 16 - length
        code <<= 1
    for index in range(filled, 1 << bits):
        singles[u64(index)] = 0
    for index in range(is_ac << bits):
        first = i64(singles[u64(index)])
        length, step = first & 255, first >> 8 * _STEP & 255
        second = i64(singles[u64(index << length & _LONG - 1)])
        if second and step <= 16 and length + (second >> 8 * _FIRST_VALUE & 255) <= bits:
            read, more = index >> bits - length, second & 255
            value, bias = read + (first >> 8 * _BIAS) & 0xFFFF, (second >> 8 * _BIAS) - (read << more)
            first = length + more | step << 8 * _FIRST_STEP | step + (second >> 8 * _STEP & 255) << 8 * _STEP
            first |= more << 8 * _SECOND_LENGTH | value << 8 * _FIRST_VALUE | bias << 8 * _BIAS
        table[u64(index)] = first
    return True


@inner_kernel
def _long_entry(file: np.ndarray, table: np.ndarray, bits: np.uint64, is_ac: int) -> np.uint64:
    """Makes the entry of the code that `bits` begin with, and gives its place."""
    length, head = u64(_DC_BITS), bits >> u64(48)
    for shorter in range(_DC_BITS, 17):
        length += u64(head >= table[u64(_LIMITS + shorter)])
    entry = u64(1 | _INVALID << 8 * _FIRST_STEP | _INVALID << 8 * _STEP)
    if length <= 16:
        code, sign = head >> u64(16) - length, bits << length >> u64(63)
        symbol = file[table[u64(_PLACES) + length] + code]
        entry = _entry(i64(code), i64(length), i64(symbol), i64(sign), is_ac)
    table[_LONG] = entry
    return u64(_LONG)


@inner_kernel
def _read_blocks(
    file: np.ndarray,
    stream: np.ndarray,
    length: int,
    tables: np.ndarray,
    first: int,
    last: int,
    luma_blocks: int,
    mcu_blocks: int,
    out: np.ndarray,
) -> bool:
    """Decodes the MCUs from `first` to `last`, which must take up just the `length` bytes of `stream`."""
    byte, short = instructions.byte_of, instructions.short_of
    position, end, block = u64(0), u64(8 * length), u64(64 * first * mcu_blocks)
    number = luma = blue = red = 0
    luma_dc, luma_ac, chroma_dc, chroma_ac = tables[0, :], tables[1, :], tables[2, :], tables[3, :]
    for _ in range((last - first) * mcu_blocks):
        dc, ac = (luma_dc, luma_ac) if number < luma_blocks else (chroma_dc, chroma_ac)
        # `bits` holds the next `held` bits at its top, and `at` is the first byte that it has none of.
        at, held = (position >> u64(3)) + u64(7), u64(56) - (position & u64(7))
        bits = instructions.load_big_endian(stream, position >> u64(3)) << (position & u64(7))
        entry = bits >> u64(64 - _DC_BITS)
        if byte(dc, entry, _LENGTH) == 0:
            entry = _long_entry(file, dc, bits, i64(0))
        used = byte(dc, entry, _LENGTH)
        change: Any = np.int16((bits >> u64(64) - used) + short(dc, entry, _BIAS))
        if number < luma_blocks:
            level = luma = luma + change
        elif number == luma_blocks:
            level = blue = blue + change
        else:
            level = red = red + change
        if byte(dc, entry, _STEP) != 1 or not -32768 <= level < 32768:
            return False
        instructions.clear_block(out, block)
        out[block] = level
        bits, held = bits << used, held - used
        reached = first_reached = u64(0)
        while True:
            bits |= instructions.load_big_endian(stream, at) >> held
            at, held = at + (u64(63) - held >> u64(3)), held | u64(56)
            for _ in range(2):  # An entry takes 26 bits at most.
                entry = bits >> u64(64 - _AC_BITS)
                used = byte(ac, entry, _LENGTH)
                if used == 0:
                    entry = _long_entry(file, ac, bits, i64(1))
                    used = byte(ac, entry, _LENGTH)
                first_reached = reached + byte(ac, entry, _FIRST_STEP)
                reached += byte(ac, entry, _STEP)
                value = (bits >> u64(64) - used) + short(ac, entry, _BIAS)
                out[block + _SLOTS[first_reached]] = short(ac, entry, _FIRST_VALUE)
                out[block + _SLOTS[reached]] = value
                bits, held = bits << used, held - used
                if reached >= u64(63):
                    break
            if reached >= u64(63):
                break
        full = u64(first_reached >= u64(63))
        position = u64(8) * at - held - full * byte(ac, entry, _SECOND_LENGTH)
        reached -= full * (reached - first_reached)
        if position > end or reached - u64(64) < u64(_END_OF_BLOCK - 64):
            return False
        number, block = number + 1 if number + 1 < mcu_blocks else 0, block + u64(64)
    return end - position < u64(8)
