"""Compile kernels, and run them on PyTorch's own threads.

Numba's thread pool would compete with PyTorch's, which spins between operations, and it does not survive a fork.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from hf_mhc.kernels.cpu.vectors import Typed

Record = Any  # A Job, as compiled code sees it.

_SIZES = "parts tokens n width logits gate_count iters is_bf16 unit_sums"
_TENSORS = (
    "streams earlier update phi alpha bias phi_res alpha_res bias_res written hidden gates projection mixing_logits "
    "grad grad_hidden grad_gates grad_projection grad_logits grad_streams grad_earlier grad_update grad_phi"
)
_LEAST_VALUES_A_THREAD = 1 << 15
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class Job(ctypes.Structure):
    """A kernel's arguments. A tensor is its address, or 0 if it is absent. The tokens are split into `parts`."""

    _fields_ = [
        ("claimed", ctypes.c_int64),
        ("eps", ctypes.c_double),
        *((name, ctypes.c_int64) for name in f"{_SIZES} {_TENSORS}".split()),
    ]


_JOB = numba.from_dtype(np.dtype(Job))

allocating_helper = numba.njit(**_OPTIONS)
# Without Numba's runtime, a slice costs no reference count.
helper = numba.njit(_nrt=False, **_OPTIONS)
# For what is small, or returns a view, which a function without the runtime cannot.
inlined = numba.njit(inline="always", **_OPTIONS)
# For sums that may be taken in any order, and so in vectors.
summing_helper = numba.njit(_nrt=False, fastmath={"reassoc", "contract"}, **_OPTIONS)

_in_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _in_parallel is not None:
    _in_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _in_parallel.restype = None


def count_parts(tokens: int, values_a_token: int) -> int:
    """How many threads to use. It is 1 where PyTorch has no OpenMP runtime to share."""
    worthwhile = min(tokens, tokens * values_a_token // _LEAST_VALUES_A_THREAD)
    return min(torch.get_num_threads(), worthwhile) if worthwhile > 1 and _in_parallel else 1


def run(kernel: Callable[[Record], None], job: Job) -> None:
    function = compiled(kernel)
    if job.parts == 1:
        function(ctypes.addressof(job))
    else:
        _in_parallel(function, ctypes.addressof(job), job.parts, 0)  # type: ignore[misc]


@functools.cache
def compiled(kernel: Callable[[Record], None]) -> Any:
    build = functools.partial(numba.cfunc, types.void(_JOB), error_model="numpy")
    try:
        function = build(cache=True)(kernel)
    except (RuntimeError, OSError):  # No folder for the cache is writable, or the disk is full.
        function = build()(kernel)
    call: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.address)
    call.owner = function
    return call


@intrinsic
def _count_claim(typing: Any, job: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = context.get_value_type(types.int64)
        return builder.atomic_rmw("add", builder.bitcast(args[0], counter.as_pointer()), counter(1), "monotonic")

    return types.int64(job), emit


@helper
def claim(job: Record) -> tuple[int, int, int]:
    """The next part that no thread has taken, and its range of tokens, which is empty once all are taken.

    Results do not depend on which thread takes which part.
    """
    part = min(_count_claim(job), job.parts)
    return part, job.tokens * part // job.parts, min(job.tokens * (part + 1) // job.parts, job.tokens)


@intrinsic
def matrix(typing: Any, address: Any, rows: Any, columns: Any) -> Typed:
    """A view of fp32 memory. Numba's own `carray` needs its runtime."""
    kind = types.Array(types.float32, 2, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, size = context.make_array(kind)(context, builder), args[2].type(4)
        data, strides = builder.inttoptr(args[0], array.data.type), [builder.mul(args[2], size), size]
        context.populate_array(array, data=data, shape=args[1:], strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(types.int64, types.intp, types.intp), emit
