"""Check a job's tensors and find their memory in compiled code, through PyTorch's stable C interface.

From Python, that takes five calls a tensor, and in decoding as long as the kernel.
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

from hf_mhc._upstream.torch import handle, shared_library
from hf_mhc.kernels.cpu.compiler import compiled
from hf_mhc.kernels.cpu.jobs import FIRST_TENSOR, Kernel, Sizes, prepare
from hf_mhc.kernels.cpu.vectors import INT, Builder, Typed, Value, call, emitted
from hf_mhc.kernels.types import Formula

_TORCH, _WORD = shared_library(), ir.IntType(64)
# Windows does not look for a name in the libraries that a library loads.
ARE_AVAILABLE = hasattr(_TORCH, "aoti_torch_is_contiguous")
# A subclass may mean something else than its memory holds.
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))

# Takes the tensors, and tells whether it ran.
Attempt = Callable[..., bool]


class Expected(NamedTuple):
    """A contiguous tensor on the CPU."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


def checked(kernel: Kernel, sizes: Sizes, formula: Formula, expected: Sequence[Expected | None]) -> Attempt:
    """`expected` has a job's tensors from `out` on. The result takes those that are not None."""
    function, pack = prepare(kernel, sizes, formula, tuple(each is not None for each in expected))
    numbers, count = [_code("layout_strided"), _code("device_type_cpu")], sum(each is not None for each in expected)
    for index, each in enumerate(expected):
        if each is not None:
            dtype = _code("dtype_" + str(each.dtype).removeprefix("torch."))
            numbers += FIRST_TENSOR + 8 * index, dtype, len(each.shape), *each.shape
    table = struct.pack(f"{len(numbers)}q8x", *numbers)
    # It keeps the interpreter's lock, so that no other thread changes a tensor meanwhile.
    prototype = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_char_p)
    resolve = prototype(compiled(_resolve, types.boolean(types.int64, types.int64)).address)

    def attempt(*tensors: Any) -> bool:
        if len(tensors) != count or not _PLAIN.issuperset(map(type, tensors)):
            return False
        if not resolve(job := pack(*map(handle, tensors)), table):
            return False
        function(job)
        return True

    return attempt


def _resolve(job: int, table: int) -> bool:
    """Replace each handle in the job by its tensor's address, as long as the tensors are as the table says."""
    numbers, at = _words(table), 2
    while numbers[at]:
        tensor, dtype, dimensions = job + numbers[at], numbers[at + 1], numbers[at + 2]
        # In this order, since a sparse tensor refuses the later questions.
        if _layout(tensor) != numbers[0] or _device(tensor) != numbers[1] or _dtype(tensor) != dtype:
            return False
        if _dimensions(tensor) != dimensions or not _is_contiguous(tensor):
            return False
        shape, address = _shape(tensor), _address(tensor)
        if not shape or not address:
            return False
        for index in range(dimensions):
            if _words(shape)[index] != numbers[at + 3 + index]:
                return False
        _words(tensor)[0] = address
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
        call(builder, name, INT, builder.inttoptr(place, _WORD.as_pointer()), result)
        return builder.zext(builder.load(result), _WORD)

    return intrinsic(lambda typing, place: emitted(types.int64(types.int64), emit))


_layout, _device, _dtype = (_question(f"get_{name}", INT) for name in ("layout", "device_type", "dtype"))
_dimensions, _shape, _address = (_question(f"get_{name}", _WORD) for name in ("dim", "sizes", "data_ptr"))
_is_contiguous = _question("is_contiguous", ir.IntType(8))


@intrinsic
def _words(typing: Any, address: types.Integer) -> Typed:
    return emitted(
        types.CPointer(types.int64)(types.int64), lambda builder, at: builder.inttoptr(at, _WORD.as_pointer())
    )
