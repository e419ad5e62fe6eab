"""Reads and checks a whole scan, and notes each look-up, so that any block's coefficients can be made later.

A look-up has to wait for the one before it. So the stream is cut into parts, and their look-ups take turns. Each part
but the first begins with a guess, and is wrong until it happens on the start of a block with the right table. From
then on it is right, which shows when the part before it arrives at the same bit in the same state.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxinput.ops import simd
from jaxinput.ops.jit import inner_kernel, kernel
from jaxinput.ops.jpeg import instructions, tables
from jaxinput.ops.jpeg.header import Header
from jaxinput.ops.jpeg.tables import BITS, NUMBER, POSITION, TABLE, i64, u64

_PARTS = 7  # As many as stay in registers.
_TURNS = 128  # Taken by each part before the stream's end is looked for.
_SPARE_BYTES = 4 * _TURNS + 16  # More than those can read.
_MAX_BYTES = 1 << 25  # `tables.read` takes 29 bits of a position.
_STATE = (1 << POSITION) - 1  # The bits of a token that say where in an MCU it is.
_UNUSUAL = 1 << 63  # Marks the token after a long code, a block that the first of two symbols fills, or a flaw.
_FLAWED = 7 << NUMBER  # The state of no block.


class Scan(NamedTuple):
    stream: np.ndarray  # Without stuffed zeros, and with 16 set bits for each marker.
    entries: np.ndarray  # See `tables`.
    tokens: np.ndarray
    spans: np.ndarray  # uint32, two for each MCU: its first token, and one past its last.
    levels: np.ndarray  # int16: each block's first coefficient.


def read_scan(data: bytes, header: Header) -> Scan | None:
    """None if the scan is not flawless, or if its parts never meet, as in noise whose blocks are all full."""
    layout, size = header.layout, len(data) - header.scan
    mcus = layout.mcu_rows * layout.mcu_columns
    blocks, luma_blocks = mcus * layout.mcu_blocks, layout.down * layout.across
    if blocks > 4 * size or size > _MAX_BYTES:  # A block takes two bits at least.
        return None
    # Where all blocks use the same tables, a guess at the block's number could never be told from the truth.
    changes = _changes(*((1, 1) if header.huffman[:2] == header.huffman[2:] else (luma_blocks, layout.mcu_blocks)))
    file, counts = np.frombuffer(data, np.uint8), (header.restart_interval, luma_blocks, layout.mcu_blocks)
    stream, entries = np.empty(size + _SPARE_BYTES, np.uint8), np.empty(tables.WORDS, u64)
    spans, levels = np.empty(2 * mcus, np.uint32), np.empty(blocks, np.int16)
    # Photographs take about one token a byte. Flat blocks take two each, and may all lie in one part.
    for flat in (blocks // 5, blocks) if size < 32 * blocks else (blocks // 5,):
        room = (5 * size // (4 * _PARTS) + 2 * flat + 2048) // 512 * 512 + 72  # The parts then share no cache set.
        scan = stream, entries, np.empty(_PARTS * room, u64), spans, levels
        if _read(file, header.scan, header.huffman, counts, changes, scan):
            return Scan(*scan)
    return None


@functools.cache
def _changes(luma_blocks: int, mcu_blocks: int) -> np.ndarray:
    """For each state that a step leads to, what to add to the token so that it has the next block and table."""
    changes = np.full(8 << NUMBER, -_UNUSUAL, np.int64)
    for number in range(mcu_blocks):
        state, following = number << NUMBER, (number + 1) % mcu_blocks
        table_change = 2 * (following >= luma_blocks) - 2 * (number >= luma_blocks) - 1
        changes[state + 1], changes[state + 2 : state + 64] = 1 << BITS + TABLE, 0
        for end in (64, *range(tables.END_OF_BLOCK + 1, tables.END_OF_BLOCK + 64)):
            changes[state + end] = (table_change << BITS + TABLE) + (following << NUMBER) - state - end
    return changes.view(u64)


@kernel
def _read(
    file: np.ndarray,
    at: int,
    huffman: tuple[int, int, int, int],
    counts: tuple[int, int, int],
    changes: np.ndarray,
    scan: tuple[np.ndarray, ...],
) -> bool:
    stream, entries, _, spans, _ = scan
    for number in range(4):
        if not tables.build(file, huffman[number], number, entries):
            return False
    advances = np.empty(4 << BITS, np.uint16)  # What each entry adds to a token, which is small for the cache.
    for n in range(len(advances)):
        advances[n] = _advance(entries[n])
    markers, length = np.empty(-(-(len(spans) // 2) // counts[0]), np.int64), 0
    for n in range(len(markers)):
        at, length = _unstuff(file, at, stream, length)
        if at + 1 >= len(file) or file[at + 1] != (0xD9 if n == len(markers) - 1 else 0xD0 + n % 8):
            return False
        markers[n], stream[length], stream[length + 1] = length, 0xFF, 0xFF
        at, length = at + 2, length + 2
    for n in range(_SPARE_BYTES):
        stream[length + n] = 0
    return _follow(scan, advances, changes, markers, counts, np.empty(2 * _TURNS, np.uint32))


@inner_kernel
def _unstuff(file: np.ndarray, at: int, stream: np.ndarray, length: int) -> tuple[int, int]:
    """Copies up to the next marker, without the zero after each 0xFF. Gives the marker's place and the length."""
    while at + 1 < len(file):
        if at + 34 <= len(file):
            plain = instructions.copy_until_ff(file, at, stream, length)
            if plain == 32:  # Apart from the other case, so that the next copy need not wait for this count.
                at, length = at + 32, length + 32
                continue
            at, length = at + plain, length + plain
        stream[length] = file[at]
        if file[at] == 0xFF:
            if file[at + 1]:
                break
            at += 1
        at, length = at + 1, length + 1
    return at, length


@inner_kernel
def _advance(entry: np.uint64) -> np.uint64:
    return u64(64) - (entry & u64(255)) << u64(POSITION) | entry >> u64(8 * tables.STEP) & u64(255)


@inner_kernel
def _follow(
    scan: tuple[np.ndarray, ...],
    advances: np.ndarray,
    changes: np.ndarray,
    markers: np.ndarray,
    counts: tuple[int, int, int],
    starts: np.ndarray,
) -> bool:
    """Goes from MCU to MCU through the parts. `starts` is for the tokens that begin the next blocks."""
    (stream, entries, tokens, spans, levels), (interval, luma_blocks, mcu_blocks) = scan, counts
    room, end, mcus = len(tokens) // _PARTS, markers[-1], len(spans) // 2
    for part in range(_PARTS):
        tokens[part * room] = end * part // _PARTS << POSITION + 3
    part = searched = made = taken = found = mcu = passed = luma = blue = red = 0
    ahead, due = room, min(interval, mcus)  # In the next part, a token that is not yet passed; the next marker's MCU.
    while True:
        if found - taken <= mcu_blocks:
            for n in range(found - taken):
                starts[u64(n)] = starts[u64(taken + n)]
            taken, found = 0, found - taken
            while found < len(starts) - 80 and searched + 64 <= part * room + made:
                found += _find_starts(tokens, searched, starts[found:])
                searched += 64
            if found <= mcu_blocks:
                if made + _TURNS >= room:
                    return False
                _take_turns(stream, entries, advances, changes, tokens, made, end)
                made += _TURNS
                continue
        token = tokens[starts[u64(taken)]]
        position = _position(token)
        if mcu == due:
            entry, _ = tables.read(stream, entries, tokens, u64(starts[u64(taken)]))
            if entry != tables.NO_SYMBOL or token & u64(_STATE) or i64(position) + 7 >> 3 != markers[passed]:
                return False
            taken, passed, due = taken + 1, passed + 1, min(due + interval, mcus)
            luma = blue = red = 0
            if passed == len(markers):
                return True
            continue
        last = (part + 1) * room + made if part + 1 < _PARTS else 0
        while ahead < last and _position(tokens[u64(ahead)]) < position:
            ahead += 1
        if ahead < last and tokens[u64(ahead)] == token:
            part, searched, ahead, found = part + 1, ahead, (part + 2) * room, taken
            continue
        spans[u64(2 * mcu)], spans[u64(2 * mcu + 1)] = starts[u64(taken)], starts[u64(taken + mcu_blocks)]
        for number in range(mcu_blocks):
            entry, change = tables.read(stream, entries, tokens, u64(starts[u64(taken + number)]))
            if number < luma_blocks:
                level = luma = luma + change
            elif number == luma_blocks:
                level = blue = blue + change
            else:
                level = red = red + change
            if entry == tables.NO_SYMBOL or not -32768 <= level < 32768:
                return False
            levels[u64(mcu * mcu_blocks + number)] = level
        taken, mcu = taken + mcu_blocks, mcu + 1


@inner_kernel
def _find_starts(tokens: np.ndarray, at: int, out: np.ndarray) -> int:
    """Lists which of 64 tokens begin a block, by eights so that the loop's end is foreseen. Gives their count."""
    left = instructions.zero_low_bytes(tokens, at)
    for line in range(0, 64, 8):
        simd.prefetch(tokens, at + 256 + line)
    count, listed = instructions.count_bits(left), 0
    while True:
        for n in range(8):
            out[u64(listed + n)] = at + instructions.lowest_bit(left)
            left &= left - u64(1)
        listed += 8
        if not left:
            return count


@inner_kernel
def _take_turns(
    stream: np.ndarray,
    entries: np.ndarray,
    advances: np.ndarray,
    changes: np.ndarray,
    tokens: np.ndarray,
    made: int,
    end: int,
) -> None:
    """Adds `_TURNS` look-ups to the `made` of each part. One that has passed the byte `end` idles from the start."""
    room = u64(len(tokens) // _PARTS)
    for part in range(_PARTS):
        if _position(tokens[u64(part) * room + u64(made)]) > u64(8 * end):
            tokens[u64(part) * room + u64(made)] = _FLAWED
    turn, stop = u64(made), u64(made + _TURNS)
    while turn < stop:
        turn = _take_usual_turns(stream, advances, changes, tokens, turn, stop)
        unusual = u64(0)
        for part in range(_PARTS):
            unusual |= tokens[u64(part) * room + turn] >> u64(63) << u64(part)
        while unusual:
            at = u64(instructions.lowest_bit(unusual)) * room + turn
            _read_one_symbol(stream, entries, changes, tokens, at - u64(1))
            unusual &= unusual - u64(1)


@inner_kernel
def _take_usual_turns(
    stream: np.ndarray, advances: np.ndarray, changes: np.ndarray, tokens: np.ndarray, turn: np.uint64, stop: np.uint64
) -> np.uint64:
    """Gives the turn at which it stopped: `stop`, or the first that begins with an unusual token."""
    room, seen, latest = u64(len(tokens) // _PARTS), u64(0), instructions.eight_variables()
    for part in range(_PARTS):
        latest[part] = tokens[u64(part) * room + turn]
    while turn < stop and seen < u64(_UNUSUAL):
        for part in range(_PARTS):
            token = latest[part]
            token += u64(advances[tables.look_up(stream, _position(token), token >> u64(TABLE))[1]])
            latest[part] = token + changes[token & u64(_STATE)]
        at = turn = turn + u64(1)
        seen = u64(0)
        for part in range(_PARTS):  # Apart from the look-ups, which need every register.
            tokens[at], seen = latest[part], seen | latest[part]
            at += room
    return turn


@inner_kernel
def _read_one_symbol(
    stream: np.ndarray, entries: np.ndarray, changes: np.ndarray, tokens: np.ndarray, at: np.uint64
) -> None:
    """Changes a token to lead to its first symbol's own entry, and sets the next token.

    Anything that is no symbol is passed over as a marker would be, and looks like the start of a block.
    """
    token = tokens[at]
    bits, entry = tables.look_up(stream, _position(token), token >> u64(TABLE))
    own = tables.one_symbol(entries, token >> u64(TABLE + BITS), bits)
    following = token + _advance(entries[own])
    following += changes[following & u64(_STATE)]
    if following >= u64(_UNUSUAL):
        own, following = u64(tables.NO_SYMBOL), (_position(token) + u64(23) & ~u64(7)) << u64(POSITION)
        if token & u64(_STATE):
            token = token & ~u64(_STATE) | u64(_FLAWED)
    tokens[at], tokens[at + u64(1)] = token + (own - entry << u64(TABLE)), following


@inner_kernel
def _position(token: np.uint64) -> np.uint64:
    return u64(np.uint32(token >> u64(POSITION)))
