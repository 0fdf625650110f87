"""A kernel's arguments, and how it runs on PyTorch's own threads.

Numba's thread pool would compete with PyTorch's, which spins between operations, and it does not survive a fork.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.typing import Context
from numba.extending import intrinsic
from torch import Tensor

from hf_mhc._upstream.torch import shared_library
from hf_mhc.core.mhc_reference import Formula, Source, Weights
from hf_mhc.kernels.cpu.compiler import compiled, helper
from hf_mhc.kernels.cpu.records import Fixed
from hf_mhc.kernels.cpu.vectors import TILE, Builder, Typed, Value, emitted
from hf_mhc.kernels.types import Downstream, Operands, Reading


class Sizes(NamedTuple):
    parts: int  # The tokens are split into this many, one for each thread.
    tokens: int
    n: int
    width: int
    is_bf16: bool
    logits: int  # beyond the first 2n: of the mixing matrix, or for later reads
    gate_count: int  # of the source's first write
    second_gate_count: int


def _record(kind: type) -> np.dtype:
    return np.dtype([(name, "f8" if hint is float else "i8") for name, hint in kind.__annotations__.items()])


_CONSTANTS = {"size": Sizes, "formula": Formula}
# A tensor is its address, or 0 if it is absent. A kernel gets as many of these sections as it uses.
_SECTIONS: dict[str, Any] = {
    "source": Source,
    "weights": Weights,
    "reading": Reading,
    "downstream": Downstream,
    "grad_source": Source,
    "grad_weights": Weights,
    "operands": Operands,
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
# The counters, which start at 0, and the constants.
_HEAD = struct.Struct(
    f"{8 * len(_COUNTERS)}x"
    + "".join("d" if hint is float else "q" for kind in _CONSTANTS.values() for hint in kind.__annotations__.values())
)
Job = Any  # A record of that dtype, as compiled code sees it.
Kernel = Callable[[Job], None]
Tensors = tuple[Tensor | None, ...]

_LEAST_VALUES_A_THREAD = 1 << 15
_USUAL_STREAMS = (1, 2, 4)  # Kernels are compiled for each of these by itself, and once for all others.

_in_parallel = getattr(shared_library(), "GOMP_parallel", None)
if _in_parallel is not None:
    _in_parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
    _in_parallel.restype = None


def run(
    kernel: Kernel, formula: Formula, out: Tensor | None, source: Source, others: Tensors = (), logits: int = 0
) -> None:
    """The other tensors are the fields of the sections from `weights` on."""
    streams, gates, _, second_gates, _ = source
    function, pack, parts = _prepared(
        kernel,
        formula,
        streams.shape,
        streams.dtype,
        logits,
        0 if gates is None else gates.shape[-1],
        0 if second_gates is None else second_gates.shape[-1],
        len(others),
        torch.get_num_threads(),
    )
    job = pack(*[0 if tensor is None else tensor.data_ptr() for tensor in (out, *source, *others)])
    if parts == 1:
        function(job)
    else:
        _in_parallel(function, job, parts, 0)  # type: ignore[misc]


def in_order(**sections: Tensors) -> Tensors:
    """The fields of the sections from `weights` on, with None for those that are left out."""
    _, *later = _SECTIONS.items()
    return tuple(each for name, kind in later for each in sections.get(name) or (None,) * len(kind._fields))


def count_parts(shape: torch.Size, threads: int) -> int:
    """How many threads to use for streams of this shape. It is 1 where PyTorch has no OpenMP runtime to share."""
    worthwhile = min(shape[:-2].numel() // TILE, shape.numel() // _LEAST_VALUES_A_THREAD)
    return min(threads, worthwhile) if worthwhile > 1 and _in_parallel else 1


@functools.lru_cache(maxsize=256)
def _prepared(
    kernel: Kernel,
    formula: Formula,
    shape: torch.Size,
    dtype: torch.dtype,
    logits: int,
    gate_count: int,
    second_gate_count: int,
    other_count: int,
    threads: int,
) -> tuple[Callable[[bytes], None], Callable[..., bytes], int]:
    """The compiled kernel, what packs a job from addresses, and the parts. Threads count in a job: run it once."""
    (n, width), parts, is_bf16 = shape[-2:], count_parts(shape, threads), dtype is torch.bfloat16
    head = _HEAD.pack(
        *Sizes(parts, shape[:-2].numel(), n, width, is_bf16, logits, gate_count, second_gate_count), *formula
    )
    addresses = 1 + len(Source._fields) + other_count
    job = struct.Struct(f"{len(head)}s{addresses}q{_JOB.itemsize - len(head) - 8 * addresses}x")
    return _compiled(kernel, n, is_bf16), functools.partial(job.pack, head), parts


@functools.cache
def _compiled(kernel: Kernel, n: int, is_bf16: bool) -> Callable[[bytes], None]:
    job = numba.from_dtype(_JOB)
    signature = types.void(Fixed(job, n, is_bf16) if n in _USUAL_STREAMS else job)
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(compiled(kernel, signature).address)  # type: ignore[arg-type]


def _counter(index: int) -> Callable[[Job], int]:
    def emit(builder: Builder, job: Value) -> Value:
        number = ir.IntType(64)
        place = builder.gep(builder.bitcast(job, number.as_pointer()), [number(index)])
        return builder.atomic_rmw("add", place, number(1), "acq_rel")

    def count(typing: Context, job: types.Record) -> Typed:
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
