"""Integer vectors in LLVM's IR, with Python's operators. A vector has 32 bytes, in two halves."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

_INDEX = ir.IntType(32)


def vector_type(bits: int, lanes: int | None = None) -> Any:
    return ir.VectorType(ir.IntType(bits), lanes or 256 // bits)


def intrinsic(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(emitter, *arguments)`. An array comes as its number, and the rest as 64 bits."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typed(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = [builder.extract_value(packed[0], n) for n in range(len(kinds))]
                emitter = Emitter(context, builder, list(zip(kinds, values, strict=True)))
                arguments = (
                    n if isinstance(kind, types.Array) else context.cast(builder, values[n], kind, types.int64)
                    for n, kind in enumerate(kinds)
                )
                return emit(emitter, *arguments)

            return result(types.StarArgTuple(kinds)), generate

        typed.__name__ = emit.__name__
        return extending.intrinsic(typed)

    return decorate


class Emitter:
    """Emits the body of an intrinsic."""

    def __init__(self, context: Any, builder: Any, arguments: Sequence[tuple[Any, Any]]) -> None:
        """Each of the `arguments` is its Numba type and its value."""
        self.context, self.builder, self.arguments = context, builder, arguments
        self.has_avx2 = "+avx2" in context.codegen().magic_tuple()[2].split(",")

    def pointer(self, array: int, at: Any, to: Any, offset: int = 0) -> Any:
        """To the bytes `offset` after element `at` of the argument `array`. NUMBA_BOUNDSCHECK checks it."""
        builder, (kind, value) = self.builder, self.arguments[array]
        view = self.context.make_array(kind)(self.context, builder, value)
        if self.context.enable_boundscheck:
            first = builder.add(builder.mul(at, view.itemsize), at.type(offset))
            last = builder.add(first, at.type(self.context.get_abi_sizeof(to) - 1))
            for each in (first, last):
                cgutils.do_boundscheck(self.context, builder, each, builder.mul(view.nitems, view.itemsize))
        start = builder.bitcast(builder.gep(view.data, [at]), ir.IntType(8).as_pointer())
        return builder.bitcast(builder.gep(start, [_INDEX(offset)]), to.as_pointer())

    def load(self, array: int, at: Any, kind: Any, offset: int = 0) -> "Vector":
        return Vector(self, self.builder.load(self.pointer(array, at, kind, offset), align=1))

    def store(self, array: int, at: Any, vector: "Vector", offset: int = 0) -> None:
        self.builder.store(vector.value, self.pointer(array, at, vector.value.type, offset), align=1)

    def call(self, name: str, kind: Any, *values: Any) -> "Vector":
        signature = ir.FunctionType(kind, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Vector(self, self.builder.call(function, values))


class Vector:
    """Sums and products wrap around, and `>>` keeps the sign. A number stands for itself in every lane."""

    def __init__(self, emitter: Emitter, value: Any) -> None:
        self.emitter, self.builder, self.value = emitter, emitter.builder, value

    @property
    def bits(self) -> int:
        return self.value.type.element.width

    def __len__(self) -> int:
        return self.value.type.count

    def __add__(self, other: "Vector | int") -> "Vector":
        return self._with("add", other)

    def __sub__(self, other: "Vector | int") -> "Vector":
        return self._with("sub", other)

    def __mul__(self, other: "Vector | int") -> "Vector":
        return self._with("mul", other)

    def __and__(self, other: "Vector | int") -> "Vector":
        return self._with("and_", other)

    def __or__(self, other: "Vector | int") -> "Vector":
        return self._with("or_", other)

    def __lshift__(self, other: int) -> "Vector":
        return self._with("shl", other)

    def __rshift__(self, other: int) -> "Vector":
        return self._with("ashr", other)

    def larger(self, other: "Vector | int") -> "Vector":
        return self._called("smax", other)

    def smaller(self, other: "Vector | int") -> "Vector":
        return self._called("smin", other)

    def clipped_sum(self, other: "Vector") -> "Vector":
        return self._called("sadd.sat", other)

    def times_sign(self, other: "Vector") -> "Vector":
        """16-bit lanes times the sign of `other`, which is -1, 0 or 1."""
        if self.emitter.has_avx2:
            return self.emitter.call("llvm.x86.avx2.psign.w", self.value.type, self.value, other.value)
        return self * other.larger(-1).smaller(1)

    def seen_as(self, bits: int) -> "Vector":
        return self._new(self.builder.bitcast(self.value, vector_type(bits, len(self) * self.bits // bits)))

    def widened(self, *, signed: bool) -> "Vector":
        extend = self.builder.sext if signed else self.builder.zext
        return self._new(extend(self.value, vector_type(2 * self.bits, len(self))))

    def picked(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """Those lanes of this vector followed by `other`."""
        order = ir.VectorType(_INDEX, len(lanes))(list(lanes))
        return self._new(self.builder.shuffle_vector(self.value, (self if other is None else other).value, order))

    def where_zero(self, then: "Vector", otherwise: "Vector") -> "Vector":
        zero = self.builder.icmp_signed("==", self.value, self._operand(0))
        return self._new(self.builder.select(zero, then.value, otherwise.value))

    def interleaved(self, other: "Vector", bits: int | None = None) -> tuple["Vector", "Vector"]:
        """In each half, lanes of both by turns: the lower lanes, and the upper. `bits` widens the lanes meanwhile."""
        first, second = self.seen_as(bits or self.bits), other.seen_as(bits or self.bits)
        half = len(first) // 2
        order = [start + n // 2 + n % 2 * 2 * half for start in (0, half) for n in range(half)]
        lower, upper = (first.picked([n + shift for n in order], second).seen_as(self.bits) for shift in (0, half // 2))
        return lower, upper

    def dot(self, first: int, second: int) -> "Vector":
        """Each pair of 16-bit lanes times these two, summed in 32 bits."""
        factors = self.value.type([first, second] * 8)
        if self.emitter.has_avx2:
            return self.emitter.call("llvm.x86.avx2.pmadd.wd", vector_type(32), self.value, factors)
        products = self.widened(signed=True) * self._new(factors).widened(signed=True)
        return products.picked(range(0, 16, 2)) + products.picked(range(1, 16, 2))

    def byte_dot(self, factors: "Vector") -> "Vector":
        """Each pair of unsigned bytes times a pair of signed ones, summed. The sum must fit 16 bits."""
        if self.emitter.has_avx2:
            return self.emitter.call("llvm.x86.avx2.pmadd.ub.sw", vector_type(16), self.value, factors.value)
        products = self.widened(signed=False) * factors.widened(signed=True)
        return products.picked(range(0, 32, 2)) + products.picked(range(1, 32, 2))

    def times_fraction(self, numerator: "Vector | int") -> "Vector":
        """16-bit lanes times `numerator` / 2**15, rounded half up."""
        if self.emitter.has_avx2:
            return self.emitter.call("llvm.x86.avx2.pmul.hr.sw", self.value.type, self.value, self._operand(numerator))
        products = self.widened(signed=True) * self._new(self._operand(numerator)).widened(signed=True)
        return self._new(self.builder.trunc((products + 2**14 >> 15).value, self.value.type))

    def packed(self, other: "Vector", *, signed: bool) -> "Vector":
        """In each half, this vector's lanes and then those of `other`, clipped to half as many bits."""
        bits, half = self.bits // 2, len(self) // 2
        if self.emitter.has_avx2:
            name = f"llvm.x86.avx2.pack{'ss' if signed else 'us'}{'wb' if bits == 8 else 'dw'}"
            return self.emitter.call(name, vector_type(bits), self.value, other.value)
        both = self.picked([part * half + n for part in (0, 2, 1, 3) for n in range(half)], other)
        lowest = -(1 << bits - 1) if signed else 0
        both = both.larger(lowest).smaller(lowest + (1 << bits) - 1)
        return self._new(self.builder.trunc(both.value, vector_type(bits)))

    def _with(self, operation: str, other: "Vector | int") -> "Vector":
        return self._new(getattr(self.builder, operation)(self.value, self._operand(other)))

    def _called(self, name: str, other: "Vector | int") -> "Vector":
        kind = self.value.type
        return self.emitter.call(f"llvm.{name}.v{len(self)}i{self.bits}", kind, self.value, self._operand(other))

    def _operand(self, other: "Vector | int") -> Any:
        return other.value if isinstance(other, Vector) else self.value.type([other] * len(self))

    def _new(self, value: Any) -> "Vector":
        return Vector(self.emitter, value)


def transposed(rows: list[Vector]) -> list[Vector]:
    """Each half of N vectors as an N x N matrix, transposed. N is 2, 4 or 8."""
    half, bits = len(rows) // 2, 128 // len(rows)
    for _ in range(half.bit_length()):
        rows = [part for n in range(half) for part in rows[n].interleaved(rows[n + half], bits)]
    return rows
