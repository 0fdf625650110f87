"""A tensor's raw memory, which holds fp32 or bf16, and scratch space in fp32."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from hf_mhc.kernels.cpu.compiler import allocating_helper, inlined
from hf_mhc.kernels.cpu.vectors import FLOAT, INT, SPAN, WIDE, Builder, Typed, Value, Vector, call, emitted, repeat

Matrix = np.ndarray  # It is C-contiguous, and in fp32.

_WORDS, _HALVES = ir.VectorType(INT, SPAN), ir.VectorType(ir.IntType(16), SPAN)
_LINE = 64  # A cache line has this many bytes.
_MATRIX = types.Array(types.float32, 2, "C")
_MOST_STREAMS = 32


class Rows(NamedTuple):
    """A tensor as rows of `width` values. Accessing a row prefetches the one that is `ahead` rows further on."""

    address: int
    width: int
    is_bf16: int
    ahead: int


@intrinsic
def fetch(typing: Context, rows: types.Type, row: types.Integer, column: types.Integer) -> Typed:
    """Load SPAN values of a row as fp32. Those past the end of the row are 0."""

    def emit(builder: Builder, *place: Value) -> Value:
        result = cgutils.alloca_once(builder, _WORDS)

        def read(kind: ir.VectorType, pointer: Value, mask: Value | None) -> None:
            if mask is None:
                value = builder.load(pointer, align=1, typ=kind)
            else:
                value = call(builder, _masked("load", kind), kind, pointer, INT(1), mask, kind(None))
            builder.store(value if kind == _WORDS else builder.shl(builder.zext(value, _WORDS), _WORDS(16)), result)

        _branch(builder, read, *place)
        return builder.bitcast(builder.load(result), WIDE.llvm)

    return emitted(WIDE(rows, types.intp, types.intp), emit)


@intrinsic
def put(typing: Context, rows: types.Type, row: types.Integer, column: types.Integer, vector: Vector) -> Typed:
    """Store a vector in the tensor's dtype, without the values that lie past the end of the row."""

    def emit(builder: Builder, rows: Value, row: Value, column: Value, vector: Value) -> None:
        def write(kind: ir.VectorType, pointer: Value, mask: Value | None) -> None:
            value = builder.bitcast(vector, _WORDS)
            if kind == _HALVES:
                value = builder.trunc(builder.lshr(_nearest_bf16(builder, vector), _WORDS(16)), _HALVES)
            if mask is None:
                builder.store(value, pointer, align=1)
            else:
                call(builder, _masked("store", kind), ir.VoidType(), value, pointer, INT(1), mask)

        _branch(builder, write, rows, row, column)

    return emitted(types.void(rows, types.intp, types.intp, WIDE), emit)


@intrinsic
def round_to_bf16(typing: Context, vector: Vector) -> Typed:
    return emitted(WIDE(WIDE), lambda builder, value: builder.bitcast(_nearest_bf16(builder, value), WIDE.llvm))


@intrinsic
def prefetch(typing: Context, address: types.Integer) -> Typed:
    """Prefetch a cache line into the second-level cache. Any address is safe."""
    return emitted(types.void(types.int64), _prefetch)


@intrinsic
def matrix(typing: Context, address: types.Integer, rows: types.Integer, columns: types.Integer) -> Typed:
    """Return a view of fp32 memory. Numba's `carray` would do the same, but needs Numba's runtime."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: list[Value]) -> Value:
        return _view(context, builder, builder.inttoptr(args[0], FLOAT.as_pointer()), *args[1:])

    return _MATRIX(types.int64, types.intp, types.intp), emit


@intrinsic
def registers(typing: Context) -> Typed:
    """Return space for one vector of each stream. LLVM keeps it in registers if the loops over it unroll."""

    def emit(context: BaseContext, builder: Builder, *_: object) -> Value:
        room = cgutils.alloca_once(builder, ir.ArrayType(WIDE.llvm, _MOST_STREAMS))
        shape = (context.get_constant(types.intp, size) for size in (_MOST_STREAMS, SPAN))
        return _view(context, builder, builder.bitcast(room, FLOAT.as_pointer()), *shape)

    return _MATRIX(), emit


@allocating_helper
def scratch(rows: int, columns: int, block: int = 4, unset_rows: int = 0) -> Matrix:
    """Allocate a matrix that is aligned to a cache line, and zero all but its first `unset_rows` rows.

    Its rows are padded to a multiple of `block`, because the products work on whole blocks of rows.
    """
    size = padded(rows, block) * columns
    memory = np.empty(size + _LINE // 4, np.float32)
    skip = -np.int64(memory.ctypes.data) % _LINE // 4
    memory[skip + unset_rows * columns :] = 0
    return memory[skip : skip + size].reshape(padded(rows, block), columns)


@inlined
def padded(size: int, unit: int) -> int:
    """Round `size` up to a multiple of `unit`."""
    return (size + unit - 1) // unit * unit


def _view(context: BaseContext, builder: Builder, data: Value, rows: Value, columns: Value) -> Value:
    array = context.make_array(_MATRIX)(context, builder)
    size = columns.type(4)
    strides = [builder.mul(columns, size), size]
    context.populate_array(array, data=data, shape=[rows, columns], strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()


def _nearest_bf16(builder: Builder, vector: Value) -> Value:
    """Emit code that rounds to the nearest bf16, with ties to even as in PyTorch."""
    words = builder.bitcast(vector, _WORDS)
    half = builder.add(builder.and_(builder.lshr(words, _WORDS(16)), _WORDS(1)), _WORDS(0x7FFF))
    nearest = builder.and_(builder.add(words, half), _WORDS(-0x10000))
    return builder.select(builder.fcmp_unordered("uno", vector, vector), _WORDS(0x7FC00000), nearest)


def _prefetch(builder: Builder, address: Value) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(2), INT(1))


def _branch(builder: Builder, act: Callable[..., None], rows: Value, row: Value, column: Value) -> None:
    """Emit branches on the dtype, and on whether the vector ends within the row.

    In each branch, `act` gets the vector's type, its address, and a mask if only part of it lies in the row.
    """
    address, width, is_bf16, ahead = cgutils.unpack_tuple(builder, rows, 4)
    index = builder.add(builder.mul(row, width), column)
    left = builder.sub(width, column)
    number = width.type
    with builder.if_else(cgutils.is_true(builder, is_bf16)) as dtype_cases:
        for kind, case in zip((_HALVES, _WORDS), dtype_cases, strict=True):
            with case:
                size = kind.element.width // 8
                start = builder.add(address, builder.mul(index, number(size)))
                later = builder.add(start, builder.mul(builder.mul(ahead, width), number(size)))
                for offset in range(0, SPAN * size, _LINE):
                    _prefetch(builder, builder.add(later, number(offset)))
                pointer = builder.inttoptr(start, kind.as_pointer())
                with builder.if_else(builder.icmp_signed(">=", left, number(SPAN)), likely=True) as (whole, partial):
                    with whole:
                        act(kind, pointer, None)
                    with partial:
                        count = repeat(builder, builder.trunc(left, INT), SPAN)
                        act(kind, pointer, builder.icmp_signed("<", _WORDS(list(range(SPAN))), count))


def _masked(verb: str, kind: ir.VectorType) -> str:
    return f"llvm.masked.{verb}.v{SPAN}i{kind.element.width}.p0"
