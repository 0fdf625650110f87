"""Explicit SIMD for Numba, which cannot keep a block of sums in registers by itself.

A `Pack` is GROUP registers of LANES floats. Its sizes let four packs of sums, and their operands, fit the registers.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES, GROUP = (16, 4) if "+avx512f" in _FEATURES else (8, 2)
SPAN = LANES * GROUP

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_REGISTER = ir.VectorType(_FLOAT, LANES)


class Pack(types.Type):
    def __init__(self) -> None:
        super().__init__("hf_mhc.Pack")


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pack) -> None:
        super().__init__(manager, kind, ir.ArrayType(_REGISTER, GROUP))


_PACK = Pack()
Typed = tuple[Any, Callable[..., Any]]


def _pack(builder: Any, registers: Iterable[Any]) -> Any:
    return cgutils.pack_array(builder, list(registers))


def _registers(builder: Any, pack: Any) -> list[Any]:
    return cgutils.unpack_tuple(builder, pack, GROUP)


def _pointers(context: Any, builder: Any, kind: Any, args: Any, down: int, across: int) -> list[Any]:
    """Where the registers of a pack lie in a matrix. Rows past the end repeat the last."""
    array = context.make_array(kind)(context, builder, args[0])
    rows, columns = cgutils.unpack_tuple(builder, array.shape, 2)
    row, column, last = args[1], args[2], builder.sub(rows, rows.type(1))
    pointers = []
    for index in range(GROUP):
        at = builder.add(row, row.type(index * down))
        at = builder.select(builder.icmp_signed("<", at, last), at, last) if down else at
        offset = builder.add(builder.mul(at, columns), builder.add(column, column.type(index * across)))
        pointers.append(builder.bitcast(builder.gep(array.data, [offset]), _REGISTER.as_pointer()))
    return pointers


def _loader(down: int, across: int) -> Any:
    def load(typing: Any, matrix: Any, row: Any, column: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointers = _pointers(context, builder, matrix, args, down, across)
            return _pack(builder, (builder.load(pointer, align=4, typ=_REGISTER) for pointer in pointers))

        return _PACK(matrix, types.intp, types.intp), emit

    return intrinsic(load)


# All take (matrix, row, column), and the matrix must be C-contiguous.
load = _loader(0, LANES)  # SPAN values of a row
load_down = _loader(1, 0)  # LANES values of GROUP rows
load_repeated = _loader(0, 0)  # LANES values of a row, in every register


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, pack: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = _pointers(context, builder, matrix, args, 0, LANES)
        for pointer, register in zip(pointers, _registers(builder, args[3]), strict=True):
            builder.store(register, pointer, align=4)

    return types.void(matrix, types.intp, types.intp, _PACK), emit


@intrinsic
def splat(typing: Any, value: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_REGISTER(ir.Undefined), args[0], _INT(0))
        return _pack(builder, [builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))] * GROUP)

    return _PACK(types.float32), emit


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Typed:
    """`a * b + c`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_REGISTER, [_REGISTER] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        operands = zip(*(_registers(builder, pack) for pack in args), strict=True)
        return _pack(builder, (builder.call(function, each) for each in operands))

    return _PACK(_PACK, _PACK, _PACK), emit


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _pack(builder, map(getattr(builder, instruction), *(_registers(builder, pack) for pack in args)))

        return _PACK(_PACK, _PACK), emit

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _PACK else None)


for _symbol, _instruction in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"), (operator.truediv, "fdiv")):
    _define_operator(_symbol, _instruction)


@intrinsic
def total(typing: Any, pack: Any) -> Typed:
    """The sum of each register."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, _REGISTER])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f32")
        sums = (builder.call(function, [_FLOAT(-0.0), r], fastmath=("reassoc",)) for r in _registers(builder, args[0]))
        return _pack(builder, sums)

    return types.UniTuple(types.float32, GROUP)(_PACK), emit


@intrinsic
def from_bf16(typing: Any, bits: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.zext(args[0], _INT), _INT(16)), _FLOAT)

    return types.float32(types.uint16), emit


@intrinsic
def to_bf16(typing: Any, value: Any) -> Typed:
    """Round to nearest, and ties to even, as PyTorch does."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], _INT)
        half = builder.add(builder.and_(builder.lshr(bits, _INT(16)), _INT(1)), _INT(0x7FFF))
        rounded = builder.lshr(builder.add(bits, half), _INT(16))
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.trunc(builder.select(is_nan, _INT(0x7FC0), rounded), ir.IntType(16))

    return types.uint16(types.float32), emit
