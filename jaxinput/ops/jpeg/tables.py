"""Huffman tables in which one look-up reads two symbols where both fit its index, and the record of a look-up."""

from typing import Any

import numpy as np

from jaxinput.ops.jit import inner_kernel
from jaxinput.ops.jpeg import instructions

u64: Any = np.uint64  # Numba adds a check for negative indices to each look-up by a signed one.
i64: Any = np.int64

# A token is the decoder's state before a look-up. Its 64 bits hold these, from these bits on:
COUNT, NUMBER = 0, 8  # How many coefficients the block has so far, and its number in the MCU.
POSITION = 11  # The bit of the stream.
TABLE = 48  # Where its table begins.

BITS = 11  # Of a table's index. Wider tables would not stay in the first-level cache.
# An entry describes one symbol or two, in these bytes:
REST = 0  # 64 less the bits of both, with their values.
STEP = 1  # How far along the block they go.
BIAS = 2  # int16. Added to the entry's bits, it gives the last value.
FIRST = 4  # Four int8: the block's next coefficients, as the first of two symbols sets them.
# Steps that lead past the block wherever they start, and can be told apart afterwards.
END_OF_BLOCK, UNKNOWN = 128, 192
_UNKNOWN_ENTRY = 63 | UNKNOWN << 8 * STEP

# The tables are luma's DC and AC, then chroma's. After them come each one's symbols alone, with either sign, and an
# entry for bits that are no symbol.
_SYMBOLS = 4 << BITS
NO_SYMBOL = _SYMBOLS + 4 * 512
# Then, for each table and length of code: the first 16 bits that are past its codes, and the way from a code to its
# symbol's entry.
_LIMITS = NO_SYMBOL + 1
_PLACES = _LIMITS + 4 * 16
_SCRATCH = _PLACES + 4 * 16
WORDS = _SCRATCH + (1 << BITS)


@inner_kernel
def _entry(code: int, length: int, symbol: int, positive: int, is_ac: int) -> int:
    size, step = symbol & 15, (symbol >> 4) + 1
    if (size > 10) if is_ac else (symbol > 11):
        size, step = 0, UNKNOWN
    elif is_ac and size == 0 and symbol != 0xF0:
        step = END_OF_BLOCK
    bias = -(code << size) - (0 if positive else (1 << size) - 1)
    return 64 - length - size | step << 8 * STEP | (bias & 0xFFFF) << 8 * BIAS


@inner_kernel
def build(file: np.ndarray, at: int, number: int, entries: np.ndarray) -> bool:
    """Fills the table `number` from the counts and symbols at `at`."""
    is_ac, table = number & 1, entries[number << BITS :]
    singles = entries[_SCRATCH:] if is_ac else table  # An AC symbol's also says how much of the index it needs.
    code = symbols = filled = 0
    for length in range(1, 17):
        count = int(file[at + length - 1])
        if code + count >= 1 << length or symbols + count > 256:
            return False
        entries[_PLACES + 16 * number + length - 1] = _SYMBOLS + 512 * number + 2 * (symbols - code)
        for _ in range(count):
            symbol = int(file[at + 16 + symbols])
            if not is_ac and symbol > 15:
                return False
            for positive in range(2):
                entry = _entry(code, length, symbol, positive, is_ac)
                entries[_SYMBOLS + 512 * number + 2 * symbols + positive] = entry
                for _ in range(1 << BITS - 1 >> length):
                    singles[u64(filled)] = entry | (length + (symbol & 15 > 0)) * is_ac << 8 * FIRST
                    filled += 1
            code, symbols = code + 1, symbols + 1
        entries[_LIMITS + 16 * number + length - 1] = code << 16 - length
        code <<= 1
    entries[NO_SYMBOL] = _UNKNOWN_ENTRY
    for index in range(filled, 1 << BITS):
        singles[u64(index)] = _UNKNOWN_ENTRY
    index = 0
    while index < is_ac << BITS:  # By runs of entries that begin with the same symbol and value.
        first = i64(singles[u64(index)]) & 0xFFFFFFFF
        length, step = 64 - (first & 255), first >> 8 * STEP & 255
        spare = max(BITS - length, 0) if step != UNKNOWN else 0
        taken = index >> spare
        value = i64(np.int16(taken + (first >> 8 * BIAS)))
        room = spare if step <= 4 and -128 <= value < 128 else -1
        both = (value & 255) << 8 * (FIRST + (step - 1 & 3)) | step << 8 * STEP
        for n in range(1 << spare):
            second = i64(singles[u64(n << length)])
            bias = (second >> 8 * BIAS) - (taken << 64 - (second & 255)) & 0xFFFF
            fits = (second >> 8 * FIRST <= room) & (second >> 8 * STEP & 255 != UNKNOWN)
            table[u64(index + n)] = both + (second & 0xFFFF) - length + (bias << 8 * BIAS) if fits else first
        index += 1 << spare
    return True


@inner_kernel
def one_symbol(entries: np.ndarray, number: np.uint64, bits: np.uint64) -> np.uint64:
    """The place of the entry for just the symbol of the table `number` that `bits` begin with."""
    shorter = instructions.count_at_most(entries, u64(_LIMITS) + u64(16) * number, bits >> u64(48))
    if shorter == 16:
        return u64(NO_SYMBOL)
    return entries[u64(_PLACES) + u64(16) * number + shorter] + (bits >> u64(62) - shorter)


@inner_kernel
def look_up(stream: np.ndarray, position: np.uint64, table: np.uint64) -> tuple[np.uint64, np.uint64]:
    """The stream's next 57 bits or more, and the place of their entry."""
    bits = instructions.load_big_endian(stream, position >> u64(3)) << (position & u64(7))
    return bits, table + (bits >> u64(64 - BITS))


@inner_kernel
def read(stream: np.ndarray, entries: np.ndarray, tokens: np.ndarray, at: Any) -> tuple[np.uint64, Any]:
    """The place of a token's entry, and its last value."""
    position = instructions.int_of(tokens, at, POSITION // 8) >> u64(POSITION % 8)
    bits, entry = look_up(stream, position, instructions.short_of(tokens, at, TABLE // 8))
    taken = bits >> instructions.byte_of(entries, entry, REST)
    return entry, np.int16(taken + instructions.short_of(entries, entry, BIAS))
