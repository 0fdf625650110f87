"""Explicit SIMD for Numba, which cannot keep a block of sums in registers by itself.

A `Vector` holds a fixed number of floats, which LLVM spreads over registers. SPAN values are GROUP registers, so that
four vectors of sums and their operands fit. A vector of TILE values holds one value of each token in a tile.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES, GROUP = (16, 4) if "+avx512f" in _FEATURES else (8, 2)
SPAN, TILE = LANES * GROUP, 16

FLOAT, INT = ir.FloatType(), ir.IntType(32)
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Typed = tuple[types.Type, Callable[..., Value | None]]


class Vector(types.Type):
    """Numba's type for an LLVM vector of `length` floats."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.llvm = ir.VectorType(FLOAT, length)
        super().__init__(f"hf_mhc.Vector{length}")

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Vector, (self.length,)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


WIDE, BY_TOKEN = Vector(SPAN), Vector(TILE)


def emitted(signature: types.Type, emit: Callable[..., Value | None]) -> Typed:
    """Return an intrinsic's signature and code generator, where `emit` needs only the builder and the arguments."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def call(builder: Builder, name: str, result: ir.Type, *args: Value, **flags: tuple[str, ...]) -> Value:
    """Emit a call of the LLVM function of this name."""
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in args]), name)
    return builder.call(function, args, **flags)


def shuffle(builder: Builder, first: Value, second: Value, order: Sequence[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(INT, len(order))(list(order)))


def repeat(builder: Builder, value: Value, length: int) -> Value:
    """Broadcast a number to a vector, or return a vector unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, length)(ir.Undefined), value, INT(0))
    return shuffle(builder, first, first, [0] * length)


def _joined(builder: Builder, parts: list[Value]) -> Value:
    while len(parts) > 1:
        order = range(2 * parts[0].type.count)
        parts = [shuffle(builder, first, second, order) for first, second in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _pointer(builder: Builder, matrix: Value, row: Value, column: Value, length: int, row_offset: int = 0) -> Value:
    # An array is (meminfo, parent, size, itemsize, data, shape, strides).
    data, columns = builder.extract_value(matrix, 4), builder.extract_value(matrix, [5, 1])
    offset = builder.add(builder.mul(builder.add(row, row.type(row_offset)), columns), column)
    return builder.bitcast(builder.gep(data, [offset]), ir.VectorType(FLOAT, length).as_pointer())


def _loader(kind: Vector, row_offsets: Sequence[int]) -> Callable[..., Vector]:
    """Return an intrinsic that loads one vector in equal pieces, from the rows at these offsets."""
    length = kind.length // len(row_offsets)

    def emit(builder: Builder, *place: Value) -> Value:
        pointers = [_pointer(builder, *place, length, row_offset) for row_offset in row_offsets]  # type: ignore[call-arg]
        return _joined(builder, [builder.load(each, align=4, typ=ir.VectorType(FLOAT, length)) for each in pointers])

    return intrinsic(lambda typing, matrix, row, column: emitted(kind(matrix, types.intp, types.intp), emit))


# Each of these takes (matrix, row, column), and the matrix must be C-contiguous.
load = _loader(WIDE, [0])  # It loads SPAN values of a row.
load_down = _loader(WIDE, range(GROUP))  # It loads LANES values of each of GROUP rows.
load_repeated = _loader(WIDE, [0] * GROUP)  # It loads LANES values of a row, GROUP times over.
load_tokens = _loader(BY_TOKEN, [0])  # It loads TILE values of a row.


@intrinsic
def element(typing: Context, matrix: types.Array, row: types.Integer, column: types.Integer) -> Typed:
    """Return `matrix[row, column]`, without Numba's test for a negative index."""

    def emit(builder: Builder, *place: Value) -> Value:
        return builder.load(builder.bitcast(_pointer(builder, *place, 1), FLOAT.as_pointer()), typ=FLOAT)  # type: ignore[call-arg]

    return emitted(types.float32(matrix, types.intp, types.intp), emit)


@intrinsic
def store(typing: Context, matrix: types.Array, row: types.Integer, column: types.Integer, vector: Vector) -> Typed:
    def emit(builder: Builder, matrix: Value, row: Value, column: Value, value: Value) -> None:
        builder.store(value, _pointer(builder, matrix, row, column, vector.length), align=4)

    return emitted(types.void(matrix, types.intp, types.intp, vector), emit)


def _splatter(kind: Vector) -> Callable[..., Vector]:
    return intrinsic(lambda typing, value: emitted(kind(types.float32), lambda b, x: repeat(b, x, kind.length)))


splat, splat_tokens = _splatter(WIDE), _splatter(BY_TOKEN)


def _signature(operands: Sequence[types.Type]) -> Signature:
    """Return the signature of an elementwise operation on vectors and numbers. It casts the numbers to fp32."""
    kind = next(each for each in operands if isinstance(each, Vector))
    return kind(*(each if isinstance(each, Vector) else types.float32 for each in operands))


def _elementwise(operands: Sequence[types.Type], emit: Callable[..., Value]) -> Typed:
    """Return an intrinsic that broadcasts the numbers among its operands to vectors, and then calls `emit`."""
    signature = _signature(operands)
    length = signature.return_type.length
    return emitted(signature, lambda builder, *args: emit(builder, *(repeat(builder, x, length) for x in args)))


def _fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


@intrinsic
def fma(typing: Context, a: types.Type, b: types.Type, c: types.Type) -> Typed:
    """Return `a * b + c`."""
    return _elementwise((a, b, c), _fma)


@intrinsic
def maximum(typing: Context, a: types.Type, b: types.Type) -> Typed:
    return _elementwise((a, b), lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


@intrinsic
def root(typing: Context, a: Vector) -> Typed:
    return _elementwise((a,), lambda builder, x: call(builder, f"llvm.sqrt.v{a.length}f32", x.type, x))


@intrinsic
def exp(typing: Context, a: Vector) -> Typed:
    """Return the exponential, as `2^k * exp(r)` with a small r.

    The result is 0 below -80, so that it is never denormal, and it stops rising at 80.
    """

    def emit(builder: Builder, given: Value) -> Value:
        floats, words = given.type, ir.VectorType(INT, a.length)
        x = builder.select(builder.fcmp_ordered(">", given, floats(80.0)), floats(80.0), given)
        # Adding 1.5 * 2^23 rounds to a whole number, which ends up in the low bits.
        shifted = _fma(builder, x, floats(1 / math.log(2)), floats(12582912.0))
        k = builder.fsub(shifted, floats(12582912.0))
        r = _fma(builder, k, floats(0.693359375 - math.log(2)), _fma(builder, k, floats(-0.693359375), x))
        series = floats(1 / math.factorial(7))
        for power in range(6, -1, -1):
            series = _fma(builder, series, r, floats(1 / math.factorial(power)))
        scale = builder.shl(builder.add(builder.bitcast(shifted, words), words(127)), words(23))
        result = builder.fmul(series, builder.bitcast(scale, floats))
        return builder.select(builder.fcmp_ordered("<", given, floats(-80.0)), floats(0.0), result)

    return _elementwise((a,), emit)


@intrinsic
def total(typing: Context, vector: Vector) -> Typed:
    """Return the sum of a vector's values."""

    def emit(builder: Builder, value: Value) -> Value:
        name = f"llvm.vector.reduce.fadd.v{vector.length}f32"
        return call(builder, name, FLOAT, FLOAT(-0.0), value, fastmath=("reassoc",))

    return emitted(types.float32(vector), emit)


@intrinsic
def add_totals(
    typing: Context, matrix: types.Array, row: types.Integer, column: types.Integer, sums: types.UniTuple
) -> Typed:
    """Add the sum of register g of `sums[i]` to `matrix[row + g, column + i]`, for four vectors of sums."""

    def emit(builder: Builder, matrix: Value, row: Value, column: Value, four: Value) -> None:
        vectors = cgutils.unpack_tuple(builder, four, 4)
        parts = [shuffle(builder, v, v, range(g * LANES, (g + 1) * LANES)) for g in range(GROUP) for v in vectors]
        # Each step halves what is left of each sum, and packs the halves of two registers into one.
        left = LANES
        while left > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            low = [start + at for start in range(0, 2 * LANES, left) for at in range(left // 2)]
            high = [at + left // 2 for at in low]
            parts = [builder.fadd(shuffle(builder, *pair, low), shuffle(builder, *pair, high)) for pair in pairs]
            left //= 2
        for g in range(GROUP):
            place = _pointer(builder, matrix, row, column, 4, g)
            totals = shuffle(builder, parts[0], parts[0], range(4 * g, 4 * g + 4))
            builder.store(builder.fadd(builder.load(place, align=4, typ=totals.type), totals), place, align=4)

    return emitted(types.void(matrix, types.intp, types.intp, sums), emit)


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    """Let a Python operator emit this LLVM instruction where one operand or both are vectors."""

    @type_callable(symbol)
    def infer(typing: Context) -> Callable[[types.Type, types.Type], Signature | None]:
        return lambda a, b: _signature((a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None

    def lower(context: BaseContext, builder: Builder, signature: Signature, args: list[Value]) -> Value:
        return getattr(builder, instruction)(*(repeat(builder, x, signature.return_type.length) for x in args))

    for operands in ((Vector, Vector), (Vector, types.Float), (types.Float, Vector)):
        lower_builtin(symbol, *operands)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
