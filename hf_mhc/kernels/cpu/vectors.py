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
REGISTER = ir.VectorType(_FLOAT, LANES)


class Pack(types.Type):
    def __init__(self) -> None:
        super().__init__("hf_mhc.Pack")


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pack) -> None:
        super().__init__(manager, kind, ir.ArrayType(REGISTER, GROUP))


PACK = Pack()
Typed = tuple[Any, Callable[..., Any]]


def as_pack(builder: Any, registers: Iterable[Any]) -> Any:
    return cgutils.pack_array(builder, list(registers))


def registers_of(builder: Any, pack: Any) -> list[Any]:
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
        pointers.append(builder.bitcast(builder.gep(array.data, [offset]), REGISTER.as_pointer()))
    return pointers


def _loader(down: int, across: int) -> Any:
    def load(typing: Any, matrix: Any, row: Any, column: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointers = _pointers(context, builder, matrix, args, down, across)
            return as_pack(builder, (builder.load(pointer, align=4, typ=REGISTER) for pointer in pointers))

        return PACK(matrix, types.intp, types.intp), emit

    return intrinsic(load)


# All take (matrix, row, column), and the matrix must be C-contiguous.
load = _loader(0, LANES)  # SPAN values of a row
load_down = _loader(1, 0)  # LANES values of GROUP rows
load_repeated = _loader(0, 0)  # LANES values of a row, in every register


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, pack: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = _pointers(context, builder, matrix, args, 0, LANES)
        for pointer, register in zip(pointers, registers_of(builder, args[3]), strict=True):
            builder.store(register, pointer, align=4)

    return types.void(matrix, types.intp, types.intp, PACK), emit


@intrinsic
def splat(typing: Any, value: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(REGISTER(ir.Undefined), args[0], _INT(0))
        return as_pack(builder, [builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))] * GROUP)

    return PACK(types.float32), emit


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Typed:
    """`a * b + c`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(REGISTER, [REGISTER] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        operands = zip(*(registers_of(builder, pack) for pack in args), strict=True)
        return as_pack(builder, (builder.call(function, each) for each in operands))

    return PACK(PACK, PACK, PACK), emit


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return as_pack(builder, map(getattr(builder, instruction), *(registers_of(builder, pack) for pack in args)))

        return PACK(PACK, PACK), emit

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == PACK else None)


for _symbol, _instruction in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define_operator(_symbol, _instruction)


@intrinsic
def total(typing: Any, pack: Any) -> Typed:
    """The sum of each register."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, REGISTER])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f32")
        sums = (
            builder.call(function, [_FLOAT(-0.0), r], fastmath=("reassoc",)) for r in registers_of(builder, args[0])
        )
        return as_pack(builder, sums)

    return types.UniTuple(types.float32, GROUP)(PACK), emit
