"""The decoder's vector code. Its arithmetic is libjpeg-turbo's, down to where sums wrap and are clipped."""

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxinput.ops.jpeg.header import STORED_AT
from jaxinput.ops.vectors import Emitter, Vector, intrinsic, transposed, vector_type

_WORD = ir.IntType(64)
_BYTES, _SHORTS, _ROW = vector_type(8), vector_type(16), vector_type(16, 8)


@intrinsic(types.uint64)
def load_big_endian(e: Emitter, stream: int, at: Any) -> Any:
    return e.builder.bswap(e.load(stream, at, _WORD).value)


def _field(e: Emitter, words: int, at: Any, offset: Any, bits: int) -> Any:
    pointer = e.builder.gep(e.builder.bitcast(e.pointer(words, at, _WORD), ir.IntType(8).as_pointer()), [offset])
    return e.builder.zext(e.builder.load(e.builder.bitcast(pointer, ir.IntType(bits).as_pointer()), align=1), _WORD)


@intrinsic(types.uint64)
def byte_of(e: Emitter, words: int, at: Any, offset: Any) -> Any:
    """A byte of `words[at]`. Loading it costs less than shifting it out."""
    return _field(e, words, at, offset, 8)


@intrinsic(types.uint64)
def short_of(e: Emitter, words: int, at: Any, offset: Any) -> Any:
    return _field(e, words, at, offset, 16)


@intrinsic(types.uint64)
def int_of(e: Emitter, words: int, at: Any, offset: Any) -> Any:
    return _field(e, words, at, offset, 32)


@intrinsic(types.void)
def widen_upper_half(e: Emitter, words: int, at: Any, out: int, to: Any) -> None:
    """Writes the last four bytes of `words[at]` as int16."""
    e.store(out, to, e.load(words, at, vector_type(8, 4), 4).widened(signed=True))


@intrinsic(types.CPointer(types.uint64))
def eight_variables(e: Emitter) -> Any:
    """Words that are indexed like an array's, and become registers once the loops over them are unrolled."""
    return cgutils.alloca_once(e.builder, _WORD, size=8)


@intrinsic(types.int64)
def count_bits(e: Emitter, word: Any) -> Any:
    return e.builder.ctpop(word)


@intrinsic(types.int64)
def copy_until_ff(e: Emitter, source: int, at: Any, out: int, to: Any) -> Any:
    """Copies 32 bytes, and gives how many come before the first 0xFF."""
    chunk = e.load(source, at, _BYTES)
    e.store(out, to, chunk)
    found = e.builder.bitcast(e.builder.icmp_unsigned("==", chunk.value, _BYTES([255] * 32)), ir.IntType(32))
    return e.builder.zext(e.builder.cttz(found, ir.IntType(1)(0)), _WORD)


@intrinsic(types.uint64)
def zero_low_bytes(e: Emitter, words: int, at: Any) -> Any:
    """A bit for each of 64 words, which is set if its lowest byte is 0."""
    halves = []
    for half in range(2):
        low = [(e.load(words, at, vector_type(64), 256 * half + 32 * n) & 255).seen_as(32) for n in range(8)]
        for _ in range(2):
            low = [a.packed(b, signed=True).seen_as(32) for a, b in zip(low[::2], low[1::2], strict=True)]
        packed = low[0].seen_as(16).packed(low[1].seen_as(16), signed=False)
        # Packing keeps to the halves of a vector, so each four words have ended up as two in either.
        halves.append(packed.seen_as(16).picked([n // 2 + n % 2 * 8 for n in range(16)]).seen_as(8))
    low_bytes = halves[0].picked(range(64), halves[1]).value
    return e.builder.bitcast(e.builder.icmp_unsigned("==", low_bytes, low_bytes.type(None)), _WORD)


@intrinsic(types.int64)
def lowest_bit(e: Emitter, word: Any) -> Any:
    return e.builder.cttz(word, ir.IntType(1)(0))


@intrinsic(types.uint64)
def count_at_most(e: Emitter, words: int, at: Any, limit: Any) -> Any:
    """How many of 16 words are no greater than `limit`."""
    found = e.load(words, at, vector_type(64, 16)).value
    limits = Vector(e, e.builder.insert_element(found, limit, _WORD(0))).picked([0] * 16).value
    mask = e.builder.bitcast(e.builder.icmp_signed("<=", found, limits), ir.IntType(16))
    return e.builder.zext(e.builder.ctpop(mask), _WORD)


@intrinsic(types.void)
def clear_block(e: Emitter, coefficients: int, at: Any) -> None:
    e.store(coefficients, at, Vector(e, vector_type(16, 64)(None)))


@intrinsic(types.void)
def inverse_dct(
    e: Emitter, blocks: int, first: Any, second: Any, steps: int, step: Any, out: int, to: Any, gap: Any, stride: Any
) -> None:
    """Turns the blocks at `first` and `second` into samples, at `out[to]` and `gap` after it.

    Their quantization tables follow one another from `steps[step]`. Each block takes one half of every vector.
    """

    def row_of_both(array: int, one: Any, other: Any, row: int) -> Vector:
        return e.load(array, one, _ROW, 16 * row).picked(range(16), e.load(array, other, _ROW, 16 * row))

    stored = _from_zigzag([row_of_both(blocks, first, second, row) for row in range(8)])
    rows = [stored[row] * row_of_both(steps, step, e.builder.add(step, _WORD(64)), row) for row in range(8)]
    # libjpeg-turbo has a short cut for a block that is empty below its first row, and it wraps instead of clipping.
    rest = functools.reduce(operator.or_, stored[1:]).seen_as(64)
    rest, wrapped = rest | rest.picked([1, 0, 3, 2]), (rows[0] << 2 >> 2).seen_as(64)
    rows[0] = rest.where_zero(wrapped, rows[0].seen_as(64)).seen_as(16)
    columns = _transform(transposed(_transform(rows, 11)), 18)

    pairs = [(columns[n].packed(columns[n + 4], signed=True) + -128) for n in range(4)]
    (a, c), (b, d) = pairs[0].interleaved(pairs[1]), pairs[2].interleaved(pairs[3])
    left, right = a.interleaved(b, 16), c.interleaved(d, 16)
    for number, two_rows in enumerate(rows for n in range(2) for rows in left[n].interleaved(right[n], 32)):
        for lane in range(4):
            at = e.builder.add(to, e.builder.mul(stride, _WORD(2 * number + lane % 2)))
            e.store(out, e.builder.add(at, gap) if lane > 1 else at, two_rows.seen_as(64).picked([lane]))


def _from_zigzag(eights: list[Vector]) -> list[Vector]:
    """The rows of two blocks, from their coefficients in the order stored."""
    nothing, rows = Vector(eights[0].emitter, _SHORTS(None)), []
    for places in STORED_AT.reshape(8, 8).tolist():
        parts = [
            eights[n].picked([half + at % 8 if at // 8 == n else 16 for half in (0, 8) for at in places], nothing)
            for n in sorted({at // 8 for at in places})
        ]
        rows.append(functools.reduce(operator.or_, parts))
    return rows


def _transform(x: list[Vector], shift: int) -> list[Vector]:
    """Eight points of Loeffler, Ligtenberg and Moschytz's inverse DCT, with factors of 13 bits, across the vectors."""
    sums = x[3] + x[7], x[1] + x[5]
    pairs = [(x[0] + x[4], x[0] - x[4]), (x[2], x[6]), sums, (x[7], x[1]), (x[5], x[3])]
    parts = []
    for ends, middle, shared, outer, inner in zip(*(a.interleaved(b) for a, b in pairs), strict=True):
        plus, minus = (ends.dot(*factors) + (1 << shift - 1) for factors in ((8192, 0), (0, 8192)))
        wide, narrow = middle.dot(10703, 4433), middle.dot(4433, -10704)
        even = plus + wide, minus + narrow, minus - narrow, plus - wide
        one, other = shared.dot(-6436, 9633), shared.dot(9633, 6437)
        odd = (
            outer.dot(-7373, 4926) + other,
            inner.dot(-20995, 4177) + one,
            inner.dot(-4176, -20995) + other,
            outer.dot(-4927, -7373) + one,
        )
        parts.append([even[n] + odd[n] for n in range(4)] + [even[n] - odd[n] for n in (3, 2, 1, 0)])
    return [(lower >> shift).packed(upper >> shift, signed=True) for lower, upper in zip(*parts, strict=True)]


@intrinsic(types.void)
def to_rgb(e: Emitter, planes: int, luma: Any, chroma: Any, gap: Any, out: int, to: Any) -> None:
    """Writes 32 pixels, from the samples at `luma`, at `chroma`, and `gap` after that."""
    samples = [_even_and_odd(e.load(planes, at, _SHORTS)) for at in (luma, chroma, e.builder.add(chroma, gap))]
    _write_rgb(e, samples, out, to)


@intrinsic(types.void)
def upsample_to_rgb(
    e: Emitter, planes: int, luma: Any, near: Any, far: Any, gap: Any, down: Any, out: int, to: Any
) -> None:
    """As `to_rgb` from half as many chroma samples, and one more at each end. Nearer ones weigh three to one.

    `near` and `far` are the two nearest rows, and the same row if `down`, the sampling factor, is 1.
    """
    halved = e.builder.icmp_signed("==", down, _WORD(2))
    rounding = [Vector(e, e.builder.select(halved, _SHORTS([a] * 16), _SHORTS([b] * 16))) for a, b in ((8, 4), (7, 8))]

    def row(at: Any, offset: int) -> Vector:
        return e.load(planes, at, vector_type(8, 16), offset).widened(signed=False)

    samples = [_even_and_odd(e.load(planes, luma, _SHORTS))]
    for one, other in ((near, far), (e.builder.add(near, gap), e.builder.add(far, gap))):
        left, middle, right = (row(one, offset) * 3 + row(other, offset) for offset in (-1, 0, 1))
        samples.append((middle * 3 + left + rounding[0] >> 4, middle * 3 + right + rounding[1] >> 4))
    _write_rgb(e, samples, out, to)


def _even_and_odd(pairs: Vector) -> tuple[Vector, Vector]:
    return pairs & 255, pairs >> 8 & 255


def _write_rgb(e: Emitter, samples: list[tuple[Vector, Vector]], out: int, to: Any) -> None:
    """`samples` are Y, Cb and Cr, each for the even pixels and for the odd."""
    colours = []
    for y, cb, cr in zip(*samples, strict=True):
        cb, cr = cb - 128, cr - 128
        lower, upper = (part.dot(-22554, 18734) + 2**15 >> 16 for part in cb.interleaved(cr))
        green = y - cr + lower.packed(upper, signed=True)
        colours.append((y + cr + cr.times_fraction(13173), green, y + cb + cb.times_fraction(25297)))
    red, green, blue = (even.packed(odd, signed=False) for even, odd in zip(*colours, strict=True))
    for third in range(3):
        # Each byte's channel, and its pixel's lane among a half's eight even pixels and eight odd ones.
        wanted = [divmod(16 * third + n, 3) for n in range(16)]
        lanes = [(half + pixel // 2 + pixel % 2 * 8, channel) for half in (0, 16) for pixel, channel in wanted]
        mixed = red.picked([lane + 32 * (channel == 1) for lane, channel in lanes], green)
        mixed = mixed.picked([32 + lane if channel == 2 else n for n, (lane, channel) in enumerate(lanes)], blue)
        for half in range(2):
            e.store(out, to, mixed.picked(range(16 * half, 16 * half + 16)), 16 * third + 48 * half)
