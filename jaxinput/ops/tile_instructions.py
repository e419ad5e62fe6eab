"""The vector code of `render_tiles`. It works on runs of 16 pixels, in 16-bit fixed point.

The change of colour is that of `ops.hsv`, in two halves, since one long chain of instructions would wait on itself.
"""

from typing import Any

from llvmlite import ir
from numba import types

from jaxinput.ops.vectors import Emitter, Vector, intrinsic, vector_type

RUN = 16
#: The values in a run of pixels, and in a run of the terms of their change of colour.
VALUES, TERMS = 3 * RUN, 5 * RUN
#: The two weights of a pixel add up to minus this, since a signed byte holds -128 and not 128.
WEIGHT_ONE = 128
#: The factors of saturation and value are in units of one over this, and at most 2.
FACTOR_ONE = 8192
#: The length of each row of the table that `stream_toned` takes.
TONES = 32

_WORD = ir.IntType(64)
_BYTES, _SHORTS, _FLOATS = vector_type(8), vector_type(16), ir.VectorType(ir.FloatType(), 8)


@intrinsic(types.void)
def scale_run(
    e: Emitter, pixels: int, start: Any, offsets: int, weights: int, x: Any, out: int, red: Any, green: Any, blue: Any
) -> None:
    """Writes a vector of levels times -128 to each of three places of `out`.

    Pixel x blends the one at byte `start + offsets[x]` with the next, by the two bytes of `weights[x]`. It reads two
    bytes past each pair.
    """

    def pair(n: int) -> Vector:
        offset = e.builder.zext(e.load(offsets, x, ir.IntType(32), 4 * n).value, _WORD)
        return e.load(pixels, e.builder.add(start, offset), vector_type(64, 1)).picked([0] * 4)

    # Each half is for two pixels: the pairs of their reds, of their greens, of their blues, and spare bytes.
    order = [half + 8 * n + min(c, 2) + gap for half in (0, 16) for c in range(4) for n in range(2) for gap in (0, 3)]
    quarters = []
    for n in range(0, 8, 2):
        lower, upper = (pair(n + half).picked([0, 5, 2, 7], pair(n + half + 1)) for half in (0, 8))
        quarters.append(lower.picked([0, 1, 6, 7], upper).seen_as(8).picked(order))
    (a, b), (c, d) = quarters[0].interleaved(quarters[1], 32), quarters[2].interleaved(quarters[3], 32)
    factors = e.load(weights, x, _BYTES)
    for to, pairs in zip((red, green, blue), (*a.interleaved(c, 64), b.interleaved(d, 64)[0]), strict=True):
        e.store(out, to, pairs.byte_dot(factors))


@intrinsic(types.void)
def blend_run(
    e: Emitter, runs: int, upper: Any, lower: Any, share: Any, hue: Any, saturation: Any, value: Any, out: int, to: Any
) -> None:
    """Blends two scaled runs by `share` / 2**15, and writes the terms for a turn by `hue` / 2**15 sixths.

    Those are how far each channel lies below the highest once turned, times 128, and then the new highest and the
    divisor of the distances, times 32.
    """
    rows = ([e.load(runs, at, _SHORTS, 32 * c) for at in (upper, lower)] for c in range(3))
    r, g, b = ((above - below).times_fraction(_repeated(e, share)) - above for above, below in rows)
    high, low = r.larger(g), r.smaller(g)
    top, middle = high.larger(b), low.larger(high.smaller(b))
    span = top - low.smaller(b)
    turn = span.times_fraction(_repeated(e, hue))
    for c, (own, order) in enumerate(((r, g - b), (g, b - r), (b, r - g))):
        distance = (middle - own).clipped_sum(turn.times_sign(order)).clipped_sum(top - own)
        e.store(out, to, distance.larger(0).smaller(span), 32 * c)
    e.store(out, to, top.times_fraction(_repeated(e, value)).smaller(255 * 32), 96)
    e.store(out, to, span.times_fraction(_repeated(e, saturation)).larger(top >> 2).larger(1), 128)


@intrinsic(types.void)
def recolour_run(e: Emitter, terms: int, at: Any, saturation: Any, out: int, to: Any) -> None:
    """Writes the run as bytes of RGB."""
    builder, zero = e.builder, Vector(e, _SHORTS(None))
    *distances, new, divisor = (e.load(terms, at, _SHORTS, 32 * n) for n in range(5))
    factor, gains = builder.sitofp(_repeated(e, saturation, 32).value, _FLOATS), []
    for pair in zip(new.interleaved(zero), divisor.interleaved(zero), strict=True):
        above, below = (builder.sitofp(each.seen_as(32).value, _FLOATS) for each in pair)
        gains.append(Vector(e, builder.fptosi(builder.fdiv(builder.fmul(above, factor), below), vector_type(32))))
    gain = gains[0].packed(gains[1], signed=True)
    r, g, b = (new + 16 - distance.times_fraction(gain) >> 5 for distance in distances)
    both, blue = r.packed(g, signed=False), b.packed(b, signed=False)
    for first, count in ((0, 16), (16, 8)):
        wanted = [divmod(first + n % count, 3) for n in range(16)]
        mixed = both.picked([half + pixel + (0, 8, 32)[c] for half in (0, 16) for pixel, c in wanted], blue)
        for half in range(2):
            e.store(out, to, mixed.picked(range(16 * half, 16 * half + count)), first + 24 * half)


@intrinsic(types.void)
def stream_toned(e: Emitter, levels: int, at: Any, tones: int, phase: Any, out: int, to: Any) -> None:
    """Streams a run of floats to a 64-byte boundary of the bytes `out`. End with `simd.fence`.

    They are the bytes from `levels[at]` on, times `tones[0, phase:]`, plus `tones[1, phase:]`.
    """
    builder = e.builder
    factors = [[e.load(tones, phase, _FLOATS, 4 * TONES * row + 32 * n).value for row in range(2)] for n in range(3)]
    for n, (scale, bias) in enumerate(2 * factors):
        value = builder.fmul(builder.uitofp(e.load(levels, at, vector_type(8, 8), 8 * n).value, _FLOATS), scale)
        written = builder.store(builder.fadd(value, bias), e.pointer(out, to, _FLOATS, 32 * n), align=32)
        written.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


def _repeated(e: Emitter, number: Any, bits: int = 16) -> Vector:
    lane = e.builder.bitcast(e.builder.trunc(number, ir.IntType(bits)), vector_type(bits, 1))
    return Vector(e, lane).picked([0] * (256 // bits))
