"""Calls between compiled code and C, in which every value is a 64-bit word. A Python object is its address."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hf_mhc.kernels.cpu.compiler import compiled
from hf_mhc.kernels.cpu.vectors import Builder, Typed, Value, call, emitted

WORD = ir.IntType(64)
_TAKES_A_TUPLE = 1  # METH_VARARGS


class _Definition(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Definition), ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def as_builtin(function: Callable[[int, int], int], bound: object) -> Callable[..., Any]:
    """`function` gets `bound` and the tuple of a call's arguments. A call through ctypes would take longer."""
    return _new_builtin(_definition(function), bound, None)


@functools.cache
def _definition(function: Callable[[int, int], int]) -> _Definition:
    address = compiled(function, types.int64(types.int64, types.int64)).address
    definition = _Definition(function.__name__.encode(), address, _TAKES_A_TUPLE)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # At exit, a builtin may outlive this module.
    return definition


def of_python(name: str) -> Any:
    """A function of Python's stable C interface, for compiled code. If it returns nothing, the result means nothing."""
    return _taking_words(lambda builder, *arguments: call(builder, name, WORD, *arguments))


def _taking_words(emit: Callable[..., Value]) -> Any:
    def typed(typing: Any, *arguments: types.Type) -> Typed:
        signature = types.int64(types.StarArgTuple((types.int64,) * len(arguments)))
        return emitted(signature, lambda builder, values: emit(builder, *cgutils.unpack_tuple(builder, values)))

    return intrinsic(typed)


def _call_at(builder: Builder, address: Value, *arguments: Value) -> Value:
    kind = ir.FunctionType(WORD, [WORD] * len(arguments))
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


call_at = _taking_words(_call_at)


@intrinsic
def words(typing: Any, address: types.Integer) -> Typed:
    return emitted(
        types.CPointer(types.int64)(types.int64), lambda builder, at: builder.inttoptr(at, WORD.as_pointer())
    )


def on_stack(count: int) -> Any:
    """Gives compiled code the address of so many words, which last until its function returns."""

    def emit(builder: Builder) -> Value:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(WORD, count)), WORD)

    return intrinsic(lambda typing: emitted(types.int64(), emit))
