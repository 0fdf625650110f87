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
from hf_mhc.core.mhc_reference import Formula, StreamsAndWrites, Weights
from hf_mhc.kernels.cpu.compiler import compiled, helper
from hf_mhc.kernels.cpu.records import Fixed
from hf_mhc.kernels.cpu.vectors import TILE, Builder, Typed, Value, emitted
from hf_mhc.kernels.types import Downstream, Gradients, Launch, OperandGradients, Operands, Reading


class Sizes(NamedTuple):
    """The sizes and dtypes that a kernel reads from its job."""

    parts: int  # The tokens are split into this many, one for each thread. It comes first, and each launch sets it.
    tokens: int
    n: int
    width: int
    is_bf16: bool
    logits: int  # Those beyond the first 2n, which are for the mixing matrix or for later reads.
    gate_count: int  # The gates of a token in the source's first write.
    second_gate_count: int
    has_bf16_update: bool
    has_bf16_second_update: bool


def _record(kind: type) -> np.dtype:
    return np.dtype([(name, "f8" if hint is float else "i8") for name, hint in kind.__annotations__.items()])


_CONSTANTS = {"size": Sizes, "formula": Formula}
# A tensor is its address, or 0 if it is absent. An op's records come in the order of these sections.
_SECTIONS: dict[str, Any] = {
    "source": StreamsAndWrites,
    "weights": Weights,
    "downstream": Downstream,
    "operands": Operands,
    "reading": Reading,
    "gradients": Gradients,
    "operand_gradients": OperandGradients,
}
_COUNTERS = ("claimed", "finished")
_JOB = np.dtype(
    [
        *((name, "i8") for name in _COUNTERS),
        *((name, _record(kind)) for name, kind in _CONSTANTS.items()),
        *((name, _record(kind)) for name, kind in _SECTIONS.items()),
        ("out", "i8"),
    ]
)
_PACKED_CONSTANTS = struct.Struct(
    "".join("d" if hint is float else "q" for kind in _CONSTANTS.values() for hint in kind.__annotations__.values())
)
Job = Any  # A record of that dtype, as compiled code sees it.
Kernel = Callable[[Job], None]

_LEAST_VALUES_A_THREAD = 1 << 15
_USUAL_STREAMS = (1, 2, 4)  # Kernels are compiled for each of these by itself, and once for all others.

_in_parallel = getattr(shared_library(), "GOMP_parallel", None)
if _in_parallel is not None:
    _in_parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
    _in_parallel.restype = None


def prepare(kernel: Kernel, formula: Formula, *records: Any, has_out: bool = False, parts: int = 0) -> Launch:
    """Return the launch of a kernel for records like these. With `has_out`, one more address follows theirs.

    The number of parts follows PyTorch's threads at each launch, unless it is given.
    """
    sections = {type(record): record for record in records}
    assert [*sections] == [kind for kind in _SECTIONS.values() if kind in sections]
    sizes = _sizes(sections.get(StreamsAndWrites) or StreamsAndWrites(records[0].streams), sections.get(Weights))
    constants = _PACKED_CONSTANTS.pack(*sizes, *formula)[8:]
    # The counters start at 0, and so does the address of each tensor that is absent.
    fields = [each for kind in _SECTIONS.values() for each in sections.get(kind, [None] * len(kind._fields))]
    layout = "".join("8x" if each is None else "q" for each in fields) + ("q" if has_out else "8x")
    pack = struct.Struct(f"{8 * len(_COUNTERS)}xq{len(constants)}s{layout}").pack
    function, limit = _compiled(kernel, sizes.n, sizes.is_bf16), most_parts(records[0].streams)

    def launch(addresses: list[int], *_: object) -> None:
        # The threads write to the job's counters, so launches cannot share a job.
        count = parts or (limit if limit == 1 else min(limit, torch.get_num_threads()))
        if count == 1:
            function(pack(1, constants, *addresses))
        else:
            _in_parallel(function, pack(count, constants, *addresses), count, 0)  # type: ignore[misc]

    return launch


def most_parts(streams: Tensor) -> int:
    """Return how many threads these streams are worth. It is 1 where PyTorch has no OpenMP runtime to share."""
    worthwhile = min(streams.shape[:-2].numel() // TILE, streams.numel() // _LEAST_VALUES_A_THREAD)
    return max(1, worthwhile) if _in_parallel else 1


def _sizes(source: StreamsAndWrites, weights: Weights | None) -> Sizes:
    def count(gates: Tensor | None) -> int:
        return 0 if gates is None else gates.shape[-1]

    def is_bf16(tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.dtype is torch.bfloat16

    return Sizes(
        parts=0,
        tokens=source.streams.shape[:-2].numel(),
        n=source.streams.shape[-2],
        width=source.streams.shape[-1],
        is_bf16=is_bf16(source.streams),
        logits=0 if weights is None else weights.further_rows,
        gate_count=count(source.gates),
        second_gate_count=count(source.second_gates),
        has_bf16_update=is_bf16(source.update),
        has_bf16_second_update=is_bf16(source.second_update),
    )


@functools.cache
def _compiled(kernel: Kernel, n: int, is_bf16: bool) -> Callable[[bytes], None]:
    """Compile a kernel for this number of streams and dtype, and return it as a C function of a packed job."""
    job = numba.from_dtype(_JOB)
    signature = types.void(Fixed(job, n, is_bf16) if n in _USUAL_STREAMS else job)
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(compiled(kernel, signature).address)  # type: ignore[arg-type]


def _counter(index: int) -> Callable[[Job], int]:
    """Return an intrinsic that atomically adds 1 to this counter of a job, and returns the value before."""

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
    """Take the next free part of the job, and return its index and its range of tokens, which is empty if none is left.

    Results do not depend on which thread takes which part.
    """
    parts, tokens = job.size.parts, job.size.tokens
    part = min(_count_claim(job), parts)
    return part, tokens * part // parts, min(tokens * (part + 1) // parts, tokens)


@helper
def finishes_last(job: Job) -> bool:
    """Count one part as finished, and tell whether it was the last. Call this once for each part."""
    return _count_finish(job) == job.size.parts - 1
