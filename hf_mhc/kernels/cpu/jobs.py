"""A kernel's arguments, and how it runs on PyTorch's own threads.

Numba's thread pool would compete with PyTorch's, which spins between operations, and it does not survive a fork.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hf_mhc._upstream.torch import shared_library
from hf_mhc.kernels.cpu.compiler import compiled, helper
from hf_mhc.kernels.cpu.records import Fixed
from hf_mhc.kernels.cpu.vectors import TILE, Builder, Typed, Value, emitted
from hf_mhc.kernels.types import Downstream, Formula, Operands, Reading, Source, Weights


class Sizes(NamedTuple):
    parts: int  # The tokens are split into this many, one for each thread.
    tokens: int
    n: int
    width: int
    is_bf16: bool
    logits: int = 0  # of the mixing matrix
    gate_count: int = 0  # of the source's first write
    second_gate_count: int = 0


class Gains(NamedTuple):
    """The logarithms of channel gains, `[C]` in fp32: for a source's two updates, and for what a read returns."""

    update: Any = None
    second_update: Any = None
    hidden: Any = None


def _record(kind: Any) -> np.dtype:
    return np.dtype([(name, "f8" if hint is float else "i8") for name, hint in kind.__annotations__.items()])


_CONSTANTS = {"size": Sizes, "formula": Formula}
# A tensor is its address, or 0 if it is absent. A kernel gets as many of these sections as it uses.
_SECTIONS: dict[str, Any] = {
    "source": Source,
    "weights": Weights,
    "reading": Reading,
    "downstream": Downstream,
    "by_source": Source,
    "by_weights": Weights,
    "operands": Operands,
    "gains": Gains,
}
_COUNTERS = ("claimed", "finished")
_JOB = np.dtype(
    [
        *((name, "i8") for name in _COUNTERS),
        *((name, _record(kind)) for name, kind in _CONSTANTS.items()),
        ("out", "i8"),
        *((name, _record(kind)) for name, kind in _SECTIONS.items()),
    ]
)
_HEAD = struct.Struct(
    f"{8 * len(_COUNTERS)}x"
    + "".join("d" if hint is float else "q" for kind in _CONSTANTS.values() for hint in kind.__annotations__.values())
)
FIRST_TENSOR = _HEAD.size  # The offset of `out`.
JOB_BYTES = _JOB.itemsize
Job = Any  # A record of that dtype, as compiled code sees it.
Kernel = Callable[[Job], None]

_LEAST_VALUES_A_THREAD = 1 << 15
_USUAL_STREAMS = (2, 4)  # Kernels are compiled for each of these by itself, and once for all others.

_in_parallel = getattr(shared_library(), "GOMP_parallel", None)
if _in_parallel is not None:
    _in_parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
    _in_parallel.restype = None
IN_PARALLEL = ctypes.cast(_in_parallel or 0, ctypes.c_void_p).value or 0  # Its address, for compiled code.


def count_parts(tokens: int, values_a_token: int, threads: int) -> int:
    """How many threads to use. It is 1 where PyTorch has no OpenMP runtime to share."""
    worthwhile = min(tokens // TILE, tokens * values_a_token // _LEAST_VALUES_A_THREAD)
    return min(threads, worthwhile) if worthwhile > 1 and _in_parallel else 1


def run(
    kernel: Kernel, out: torch.Tensor | None, sizes: Sizes, formula: Formula, *tensors: torch.Tensor | None
) -> None:
    """The tensors are the fields of the sections from `source` on."""
    function = _compiled(kernel, sizes.n, sizes.is_bf16)
    job = pack(sizes, formula, *[0 if tensor is None else tensor.data_ptr() for tensor in (out, *tensors)])
    if sizes.parts == 1:
        function(job)
    else:
        _in_parallel(function, job, sizes.parts, 0)  # type: ignore[misc]


def run_on_operands(kernel: Kernel, out: torch.Tensor | None, sizes: Sizes, eps: float, operands: Operands) -> None:
    run(kernel, out, sizes, Formula(eps, 0, False), *in_order(operands=operands))


def in_order(**sections: Sequence[Any]) -> list[Any]:
    """The fields of all sections, with None for those that are left out."""
    return [each for name, kind in _SECTIONS.items() for each in sections.get(name) or (None,) * len(kind._fields)]


def pack(sizes: Sizes, formula: Formula, *addresses: int) -> bytes:
    """A job, with the tensors from `out` on. Threads count in it, so it serves one run."""
    return _layout(len(addresses)).pack(*sizes, *formula, *addresses)


def address_of(kernel: Kernel, sizes: Sizes) -> int:
    return ctypes.cast(_compiled(kernel, sizes.n, sizes.is_bf16), ctypes.c_void_p).value or 0


@functools.cache
def _layout(tensors: int) -> struct.Struct:
    return struct.Struct(f"{_HEAD.format}{tensors}q{JOB_BYTES - FIRST_TENSOR - 8 * tensors}x")


@functools.cache
def _compiled(kernel: Kernel, n: int, is_bf16: bool) -> Any:
    job = numba.from_dtype(_JOB)
    signature = types.void(Fixed(job, n, is_bf16) if n in _USUAL_STREAMS else job)
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(compiled(kernel, signature).address)


def _counter(index: int) -> Any:
    def emit(builder: Builder, job: Value) -> Value:
        number = ir.IntType(64)
        place = builder.gep(builder.bitcast(job, number.as_pointer()), [number(index)])
        return builder.atomic_rmw("add", place, number(1), "acq_rel")

    def count(typing: Any, job: types.Record) -> Typed:
        return emitted(types.int64(job), emit)

    return intrinsic(count)


_count_claim, _count_finish = _counter(0), _counter(1)


@helper
def claim(job: Job) -> tuple[int, int, int]:
    """The next part that no thread has taken, and its range of tokens, which is empty once all are taken.

    Results do not depend on which thread takes which part.
    """
    parts, tokens = job.size.parts, job.size.tokens
    part = min(_count_claim(job), parts)
    return part, tokens * part // parts, min(tokens * (part + 1) // parts, tokens)


@helper
def finishes_last(job: Job) -> bool:
    """Call it once for each part, when that is done."""
    return _count_finish(job) == job.size.parts - 1
