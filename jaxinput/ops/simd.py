"""The few vector instructions that Numba's own vectoriser cannot reach. None checks bounds."""

import functools
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils
from numba.np import arrayobj

intrinsic: Any = extending.intrinsic  # Its first parameter is Numba's, and callers leave it out.
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_PIXEL = ir.VectorType(_FLOAT, 4)
_EIGHT_BYTES = ir.VectorType(ir.IntType(8), 8)
_TWO_PIXELS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (1, 2), (1, 2)]  # Each lane's pixel and channel.
_LINE = ir.VectorType(ir.IntType(64), 8)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, at: Any, to: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), to.as_pointer())


def _load(builder: Any, pointer: Any) -> Any:
    return builder.load(pointer, align=1)


def _lanes(first: int, count: int) -> Any:
    return ir.Constant(ir.VectorType(_INT, count), list(range(first, first + count)))


def _splat(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.Constant(_PIXEL, None), value, _INT(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, 4), None))


def _pack(builder: Any, values: Any) -> Any:
    vector = ir.Constant(_PIXEL, None)
    for lane in range(4):
        vector = builder.insert_element(vector, builder.extract_value(values, lane), _INT(lane))
    return vector


def _unpack(context: Any, builder: Any, vector: Any) -> Any:
    return context.make_tuple(builder, _QUAD, [builder.extract_element(vector, _INT(lane)) for lane in range(4)])


# A pixel travels as a tuple of four floats (the fourth is spare), which LLVM keeps in one register.
_QUAD = types.UniTuple(types.float32, 4)


@intrinsic
def weigh(_: Any, line: Any, at: Any, weight: Any) -> Any:
    """`line[at : at + 4] * weight`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pixel = _load(builder, _pointer(context, builder, line, args[0], args[1], _PIXEL))
        return _unpack(context, builder, builder.fmul(pixel, _splat(builder, args[2])))

    return _QUAD(line, types.intp, types.float32), emit


@intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    """The sum of two pixels."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _unpack(context, builder, builder.fadd(_pack(builder, args[0]), _pack(builder, args[1])))

    return _QUAD(_QUAD, _QUAD), emit


@intrinsic
def store(_: Any, line: Any, at: Any, pixel: Any, scale: Any, bias: Any) -> Any:
    """`line[at : at + 4] = pixel * scale + bias`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.fadd(builder.fmul(_pack(builder, args[2]), _pack(builder, args[3])), _pack(builder, args[4]))
        builder.store(value, _pointer(context, builder, line, args[0], args[1], _PIXEL), align=1)

    return types.void(line, types.intp, _QUAD, _QUAD, _QUAD), emit


def _shifted(builder: Any, value: Any, factor: int, shift: int) -> Any:
    return builder.add(builder.mul(value, value.type(factor)), value.type(shift))


def _picked(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


@intrinsic
def interpolate_two(_: Any, line: Any, at: Any, share: Any, out: Any, x: Any, scale: Any, bias: Any) -> Any:
    """Makes the pixels x and x + 1 of `out` at once, and writes one spare float after them.

    Pixel x lies between the pixel at `line[at[x]]` and the next, by `share[4 * x]`, which is given four times.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        load, starts = _two_starts(context, builder, signature, args)
        halves = ([load(0, _shifted(builder, start, 1, gap), _PIXEL) for start in starts] for gap in (0, 3))
        a, b = (_picked(builder, low, high, range(8)) for low, high in halves)
        blend = builder.fadd(a, builder.fmul(builder.fsub(b, a), load(2, _shifted(builder, args[4], 4, 0), a.type)))
        _store_two(context, builder, out, args, blend)

    return types.void(line, at, share, out, types.intp, _QUAD, _QUAD), emit


@intrinsic
def filter_two(
    _: Any, line: Any, at: Any, weights: Any, out: Any, x: Any, scale: Any, bias: Any, taps: Any, gap: Any
) -> Any:
    """Likewise for an even x, where a pixel sums `taps` pixels from `line[at[x]]` on, which are `gap` floats apart.

    From `weights[4 * x * taps]` on, each tap has its weight for either pixel four times.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        load, starts = _two_starts(context, builder, signature, args)

        def term(tap: Any) -> Any:
            pixels = (load(0, builder.add(start, builder.mul(tap, args[8])), _PIXEL) for start in starts)
            both = _picked(builder, next(pixels), next(pixels), range(8))
            return builder.fmul(both, load(2, builder.add(first, _shifted(builder, tap, 8, 0)), both.type))

        first = builder.mul(_shifted(builder, args[4], 4, 0), args[7])
        total = cgutils.alloca_once_value(builder, term(first.type(0)))
        with cgutils.for_range(builder, args[7], start=first.type(1)) as loop:
            builder.store(builder.fadd(builder.load(total), term(loop.index)), total)
        _store_two(context, builder, out, args, builder.load(total))

    return types.void(line, at, weights, out, types.intp, _QUAD, _QUAD, types.intp, types.intp), emit


def _two_starts(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, list[Any]]:
    """What loads from one of the `args` of `interpolate_two`, and `at[x]` and `at[x + 1]`."""

    def load(array: int, at: Any, kind: Any) -> Any:
        return _load(builder, _pointer(context, builder, signature.args[array], args[array], at, kind))

    return load, [builder.zext(load(1, _shifted(builder, args[4], 1, n), _INT), args[4].type) for n in range(2)]


def _store_two(context: Any, builder: Any, out: Any, args: Any, pixels: Any) -> None:
    """`args` are those of `interpolate_two`."""
    factor, offset = (_picked(builder, _pack(builder, quad), _pack(builder, quad), range(8)) for quad in args[5:7])
    value = builder.fadd(builder.fmul(pixels, factor), offset)
    for n in range(2):
        target = _pointer(context, builder, out, args[3], _shifted(builder, args[4], 3, 3 * n), _PIXEL)
        builder.store(builder.shuffle_vector(value, value, _lanes(4 * n, 4)), target, align=1)


@intrinsic
def blend_two(_: Any, pixels: Any, at: Any, weights: Any, out: Any, x: Any, scale: Any, bias: Any) -> Any:
    """Makes the pixels x and x + 1 of `out` at once, and writes two spare floats after them.

    Pixel x blends the pixel at byte `at[x]` of uint8 [h, 3 * w] `pixels`, the next, and the two below. Each uint32 of
    `weights[0][x]` and `weights[1][x]` holds one row's two weights as int16. It reads eight bytes of each row: the two
    spare ones lie after the upper pair and before the lower, and so always inside the picture.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        picked = functools.partial(_picked, builder)
        index, wide = args[4].type, ir.VectorType(_INT, 16)
        places = (_pointer(context, builder, at, args[1], builder.add(args[4], index(n)), _INT) for n in range(2))
        starts = [builder.zext(_load(builder, place), index) for place in places]
        stride = builder.extract_value(context.make_array(pixels)(context, builder, args[0]).shape, 1)
        sums = []
        for row, shift in enumerate((index(0), builder.sub(stride, index(2)))):
            first, second = (
                _load(builder, _pointer(context, builder, pixels, args[0], builder.add(start, shift), _EIGHT_BYTES))
                for start in starts
            )
            pairs = picked(first, second, [8 * n + 2 * row + c + gap for n, c in _TWO_PIXELS for gap in (0, 3)])
            table = builder.extract_value(args[2], row)
            both = _load(builder, _pointer(context, builder, weights.dtype, table, args[4], ir.VectorType(_INT, 2)))
            factors = builder.bitcast(
                picked(both, both, [n for n, _ in _TWO_PIXELS]), ir.VectorType(ir.IntType(16), 16)
            )
            products = builder.mul(builder.zext(pairs, wide), builder.sext(factors, wide))
            sums.append(builder.add(*(picked(products, products, range(half, 16, 2)) for half in (0, 1))))
        factor, offset = (picked(_pack(builder, quad), _PIXEL(None), [c for _, c in _TWO_PIXELS]) for quad in args[5:])
        value = builder.fadd(builder.fmul(builder.sitofp(builder.add(*sums), factor.type), factor), offset)
        target = _pointer(context, builder, out, args[3], builder.mul(args[4], index(3)), factor.type)
        builder.store(value, target, align=1)

    return types.void(pixels, at, weights, out, types.intp, _QUAD, _QUAD), emit


@intrinsic
def seen_as(_: Any, array: Any, dtype: Any) -> Any:
    """`array.view(dtype)` for a contiguous array. Numba's own takes long to compile."""
    result = array.copy(dtype=dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        old, new = context.make_array(array)(context, builder, args[0]), context.make_array(result)(context, builder)
        size = old.itemsize.type(result.dtype.bitwidth // 8)
        (*shape, last), (*strides, _) = (cgutils.unpack_tuple(builder, each) for each in (old.shape, old.strides))
        shape.append(builder.udiv(builder.mul(last, old.itemsize), size))
        data = builder.bitcast(old.data, new.data.type)
        arrayobj.populate_array(new, data, shape, [*strides, size], size, old.meminfo)
        return imputils.impl_ret_borrowed(context, builder, result, new._getvalue())

    return (result(array, dtype), emit) if array.layout == "C" else None


@intrinsic
def to_boundary(_: Any, array: Any) -> Any:
    """The bytes from the start of `array` to the next 64-byte boundary."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, ir.IntType(64))
        return builder.and_(builder.neg(address), address.type(63))

    return types.int64(array), emit


@intrinsic
def stream(_: Any, out: Any, to: Any, source: Any, at: Any) -> Any:
    """Copies 64 bytes to a 64-byte boundary without reading the destination into the cache. End with `fence`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = _load(builder, _pointer(context, builder, source, args[2], args[3], _LINE))
        written = builder.store(value, _pointer(context, builder, out, args[0], args[1], _LINE), align=64)
        written.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(out, types.intp, source, types.intp), emit


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Asks for the cache line of `array[at]`. It is harmless past the end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _pointer(context, builder, array, args[0], args[1], ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(function, [pointer, _INT(0), _INT(2), _INT(1)])  # To read, into the second level, as data.

    return types.void(array, types.intp), emit


@intrinsic
def fence(_: Any) -> Any:
    """Makes streamed writes visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def standardize_eight(_: Any, pixels: Any, at: Any, mirrored: Any, levels: Any, out: Any, to: Any) -> Any:
    """`out[to : to + 24] = (bytes - levels[0]) / levels[1]`, for eight RGB pixels that begin `at` bytes into `pixels`.

    `levels` is float32 [2, 24]. With `mirrored`, the pixels are written in reverse order.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        floats = ir.VectorType(_FLOAT, 24)
        values = _load(builder, _pointer(context, builder, pixels, args[0], args[1], ir.VectorType(ir.IntType(8), 24)))
        backwards = ir.Constant(ir.VectorType(_INT, 24), [3 * (7 - lane // 3) + lane % 3 for lane in range(24)])
        values = builder.select(args[2], builder.shuffle_vector(values, values, backwards), values)
        mean, stddev = (_load(builder, _pointer(context, builder, levels, args[3], _INT(n), floats)) for n in (0, 24))
        result = builder.fdiv(builder.fsub(builder.uitofp(values, floats), mean), stddev)
        builder.store(result, _pointer(context, builder, out, args[4], args[5], floats), align=1)

    return types.void(pixels, types.intp, types.boolean, levels, out, types.intp), emit
