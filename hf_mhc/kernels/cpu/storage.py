"""Packs to and from a tensor's raw memory, which holds fp32 or bf16."""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hf_mhc.kernels.cpu.vectors import LANES, PACK, REGISTER, SPAN, Typed, as_pack, registers_of

_WORDS, _HALVES = ir.VectorType(ir.IntType(32), LANES), ir.VectorType(ir.IntType(16), LANES)
# The tensor's address, whether it is bf16, the index of the first value, and how many values are left in the row.
_PLACE = (types.int64, types.int64, types.intp, types.intp)


@intrinsic
def load_stored(typing: Any, address: Any, is_bf16: Any, index: Any, left: Any) -> Typed:
    """Values past the end of the row are 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = cgutils.alloca_once(builder, context.get_value_type(PACK))
        for kind, places in _cases(builder, *args):
            registers = []
            for pointer, mask in places:
                if mask is None:
                    value = builder.load(pointer, align=1, typ=kind)
                else:
                    value = _masked(builder, "load", kind, kind, pointer, ir.IntType(32)(1), mask, kind(None))
                words = value if kind == _WORDS else builder.shl(builder.zext(value, _WORDS), _WORDS(16))
                registers.append(builder.bitcast(words, REGISTER))
            builder.store(as_pack(builder, registers), result)
        return builder.load(result)

    return PACK(*_PLACE), emit


@intrinsic
def store_stored(typing: Any, address: Any, is_bf16: Any, index: Any, left: Any, pack: Any) -> Typed:
    """For bf16, the pack must come from `round_to_bf16`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for kind, places in _cases(builder, *args[:4]):
            for (pointer, mask), register in zip(places, registers_of(builder, args[4]), strict=True):
                words = builder.bitcast(register, _WORDS)
                value = words if kind == _WORDS else builder.trunc(builder.lshr(words, _WORDS(16)), _HALVES)
                if mask is None:
                    builder.store(value, pointer, align=1)
                else:
                    _masked(builder, "store", kind, ir.VoidType(), value, pointer, ir.IntType(32)(1), mask)

    return types.void(*_PLACE, PACK), emit


@intrinsic
def round_to_bf16(typing: Any, pack: Any) -> Typed:
    """To nearest, and ties to even, as PyTorch does."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def rounded(register: Any) -> Any:
            words = builder.bitcast(register, _WORDS)
            half = builder.add(builder.and_(builder.lshr(words, _WORDS(16)), _WORDS(1)), _WORDS(0x7FFF))
            nearest = builder.and_(builder.add(words, half), _WORDS(-0x10000))
            is_nan = builder.fcmp_unordered("uno", register, register)
            return builder.bitcast(builder.select(is_nan, _WORDS(0x7FC00000), nearest), REGISTER)

        return as_pack(builder, map(rounded, registers_of(builder, args[0])))

    return PACK(PACK), emit


def _cases(builder: Any, address: Any, is_bf16: Any, index: Any, left: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Branch on the dtype and on whether the pack is whole. In each branch, yield its registers' pointers and masks."""
    is_half, is_whole = cgutils.is_true(builder, is_bf16), builder.icmp_signed(">=", left, left.type(SPAN))
    end = builder.append_basic_block()
    for kind, masked in itertools.product((_WORDS, _HALVES), (False, True)):
        applies = builder.and_(
            is_half if kind == _HALVES else builder.not_(is_half), builder.not_(is_whole) if masked else is_whole
        )
        with builder.if_then(applies, likely=False if masked else None):
            first, places = builder.inttoptr(address, kind.element.as_pointer()), []
            for lane in range(0, SPAN, LANES):
                pointer = builder.gep(first, [builder.add(index, index.type(lane))])
                mask = _lanes_below(builder, builder.sub(left, left.type(lane))) if masked else None
                places.append((builder.bitcast(pointer, kind.as_pointer()), mask))
            yield kind, places
            builder.branch(end)
    builder.unreachable()
    builder.position_at_end(end)


def _lanes_below(builder: Any, count: Any) -> Any:
    first = builder.insert_element(_WORDS(ir.Undefined), builder.trunc(count, _WORDS.element), count.type(0))
    return builder.icmp_signed("<", _WORDS(list(range(LANES))), builder.shuffle_vector(first, first, _WORDS(None)))


def _masked(builder: Any, verb: str, kind: Any, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.masked.{verb}.v{LANES}i{kind.element.width}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)
