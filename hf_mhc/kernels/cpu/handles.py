"""Check a job's tensors, find their memory and run the kernel, all in compiled code.

From Python, that takes five calls a tensor, and in decoding longer than the kernel. Only the stable C interfaces of
Python and PyTorch are used.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hf_mhc._upstream.torch import HANDLE, shared_library
from hf_mhc.kernels.cpu import jobs
from hf_mhc.kernels.cpu.calls import WORD, as_builtin, call_at, of_python, on_stack, words
from hf_mhc.kernels.cpu.compiler import helper
from hf_mhc.kernels.cpu.memory import prefetch
from hf_mhc.kernels.cpu.vectors import INT, Builder, Value, call, emitted
from hf_mhc.kernels.types import Formula

_TORCH = shared_library()
# Windows does not look for a name in the libraries that a library loads.
ARE_AVAILABLE = hasattr(_TORCH, "aoti_torch_is_contiguous")

# Takes the tensors, and tells whether it ran.
Attempt = Callable[..., bool]

# A table is these words, a job without its tensors, and then for each tensor its place, dtype, dimensions and shape.
_KERNEL, _IN_PARALLEL, _PARTS, _COUNT, _NONE, _TENSOR, _PARAMETER, _HANDLE, _STRIDED, _CPU, _JOB = range(11)
_JOB_WORDS = jobs.JOB_BYTES // 8


class Expected(NamedTuple):
    """A contiguous tensor on the CPU."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


def checked(kernel: jobs.Kernel, sizes: jobs.Sizes, formula: Formula, expected: Sequence[Expected | None]) -> Attempt:
    """`expected` has a job's tensors from `out` on. The result takes them in that order, and skips None."""
    present = {jobs.FIRST_TENSOR + 8 * index: each for index, each in enumerate(expected) if each is not None}
    head = [jobs.address_of(kernel, sizes), jobs.IN_PARALLEL, sizes.parts, len(present)]
    head += map(id, (None, torch.Tensor, torch.nn.Parameter, HANDLE))
    head += _code("layout_strided"), _code("device_type_cpu")
    tensors: list[int] = []
    for place, each in present.items():
        tensors += place, _code("dtype_" + str(each.dtype).removeprefix("torch.")), len(each.shape), *each.shape
    job = jobs.pack(sizes, formula)
    return as_builtin(_attempt, struct.pack(f"{len(head)}q{len(job)}s{len(tensors)}q", *head, job, *tensors))


def _attempt(bound: int, tensors: int) -> int:
    table, job, handles, count = words(_contents(bound)), _room_for_job(), _room_for_job(), 0
    for index in range(_length(tensors)):
        tensor = _item(tensors, index)
        if tensor == table[_NONE]:
            continue
        kind = _type(tensor)
        _release(kind)
        # A subclass may mean something else than its memory holds.
        if count == table[_COUNT] or (kind != table[_TENSOR] and kind != table[_PARAMETER]):
            return _boolean(0)
        number = _attribute(tensor, table[_HANDLE])
        if not number:
            return 0  # It has raised an exception.
        words(handles)[count] = _as_address(number)
        _release(number)
        for offset in range(0, 192, 64):
            prefetch(words(handles)[count] + offset)
        count += 1
    for index in range(_JOB_WORDS):
        words(job)[index] = table[_JOB + index]
    # No other thread can change a tensor meanwhile, since this one holds the interpreter's lock.
    if count < table[_COUNT] or not _resolve(table, handles, job):
        return _boolean(0)
    thread = _unlock()
    if table[_PARTS] == 1:
        call_at(table[_KERNEL], job)
    else:
        call_at(table[_IN_PARALLEL], table[_KERNEL], job, table[_PARTS], 0)
    _lock(thread)
    return _boolean(1)


@helper
def _resolve(table: Any, handles: int, job: int) -> bool:
    """Put each tensor's address into the job, as long as the tensors are as the table says."""
    at = _JOB + _JOB_WORDS
    for tensor in range(handles, handles + 8 * table[_COUNT], 8):
        place, dtype, dimensions = table[at], table[at + 1], table[at + 2]
        # In this order, since a sparse tensor refuses the later questions.
        if _layout(tensor) != table[_STRIDED] or _device(tensor) != table[_CPU] or _dtype(tensor) != dtype:
            return False
        if _dimensions(tensor) != dimensions or not _is_contiguous(tensor):
            return False
        shape, address = _shape(tensor), _address(tensor)
        if not shape or not address:
            return False
        prefetch(address)
        for index in range(dimensions):
            if words(shape)[index] != table[at + 3 + index]:
                return False
        words(job + place)[0] = address
        at += 3 + dimensions
    return True


def _code(name: str) -> int:
    return getattr(_TORCH, f"aoti_torch_{name}")()


def _question(name: str, answer: ir.IntType) -> Any:
    """It takes the place of a handle. Where PyTorch fails, the answer is 0."""
    name = f"aoti_torch_{name}"
    if ARE_AVAILABLE:
        binding.add_symbol(name, ctypes.cast(getattr(_TORCH, name), ctypes.c_void_p).value)

    def emit(builder: Builder, place: Value) -> Value:
        result = cgutils.alloca_once_value(builder, answer(0))
        call(builder, name, INT, builder.inttoptr(place, WORD.as_pointer()), result)
        return builder.zext(builder.load(result), WORD)

    return intrinsic(lambda typing, place: emitted(types.int64(types.int64), emit))


_layout, _device, _dtype = (_question(f"get_{name}", INT) for name in ("layout", "device_type", "dtype"))
_dimensions, _shape, _address = (_question(f"get_{name}", WORD) for name in ("dim", "sizes", "data_ptr"))
_is_contiguous = _question("is_contiguous", ir.IntType(8))

_contents, _length, _item = map(of_python, ("PyBytes_AsString", "PyTuple_Size", "PyTuple_GetItem"))
_type, _attribute, _release = map(of_python, ("PyObject_Type", "PyObject_GetAttr", "Py_DecRef"))
_as_address, _boolean = map(of_python, ("PyLong_AsVoidPtr", "PyBool_FromLong"))
_unlock, _lock = map(of_python, ("PyEval_SaveThread", "PyEval_RestoreThread"))
_room_for_job = on_stack(_JOB_WORDS)
