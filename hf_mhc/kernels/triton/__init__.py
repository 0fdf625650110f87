"""The Triton backend. `hf_mhc.kernels.ops` describes each function.

No size depends on a value, and nothing waits for the GPU while a CUDA graph is captured. Beyond decoding, what is
compiled does not depend on the number of tokens, so a check with few of them runs the code of any batch.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2

from hf_mhc.core.mhc_reference import Formula, StreamsAndWrites, Weights
from hf_mhc.kernels.triton import backward, forward, phi, qwen4
from hf_mhc.kernels.triton.launcher import Kernel, planned
from hf_mhc.kernels.triton.tiles import Constants, KernelSpec
from hf_mhc.kernels.types import Downstream, Gradients, Needs, OperandGradients, Operands, Reading

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DEVICES = ("cuda", "cpu") if triton.knobs.runtime.interpret else ("cuda",)

_VECTOR_BYTES = 16  # The widest load. A thread takes that much of each stream at a time.
_WARP, _THREADS, _ROW_THREADS = 32, 128, 512
_FEW = 16  # Up to this many tokens, a read is one launch.
_FEW_THREADS, _FEW_SHARES = 256, 64
_COUNTERS = 1 << 16
_WEIGHT_SHARES = 128

_Run = Callable[..., None]  # Takes an op's records, and launches its kernels.

_counters: dict[torch.device, Tensor] = {}
_counters_taken = itertools.count(0, _FEW)


@planned
def read(source: StreamsAndWrites, weights: Weights, out: Reading, formula: Formula, keeps: bool) -> _Run:
    tokens, width, shape = _sizes(source, formula, weights)
    constants, is_dynamic = _constants(formula), weights.phi is not None
    if is_dynamic and tokens <= _FEW:
        return _read_few(tokens, width, shape, formula)
    # The product with `phi` needs the written streams in memory.
    write_first = _write_kernel(source, formula) if is_dynamic and source.update is not None else None
    shape = shape._replace(FIRST_GATES=0) if write_first else shape
    in_pieces = phi.splitter(shape, width)
    threads, columns = _row_tile(source.streams, _ROW_THREADS)
    read_rows = Kernel(forward.read, (tokens,), threads, tokens, width, shape, columns)
    block = max(1, _THREADS // shape.SLOTS**2)
    find_gates = Kernel(forward.find_gates, (cdiv(tokens, block),), _THREADS, tokens, width, shape, block)

    def run(source: StreamsAndWrites, weights: Weights, out: Reading) -> None:
        streams, sums = source.streams, None
        if write_first:
            write_first(source, streams := torch.empty_like(streams))
            source = StreamsAndWrites(streams)
        if is_dynamic:
            sums = phi.product_in_fp32(streams.view(tokens, -1), in_pieces(weights, streams).T)
        read_rows(source, weights, constants, sums, out)
        if shape.SINKHORN:
            find_gates(weights, constants, formula.iters, sums, out)

    return run


@planned
def write(source: StreamsAndWrites, out: Tensor, formula: Formula) -> _Run:
    return _write_kernel(source, formula)


@planned
def write_backward(given: StreamsAndWrites, out: Gradients) -> _Run:
    kernel = _along_rows(backward.write_backward, *_sizes(given, Formula(0.0, 0, False)))
    return lambda given, out: kernel(given, out.gates, out.update)


@planned
def mixing_gradient(source: StreamsAndWrites, downstream: Downstream, out: Tensor, formula: Formula) -> _Run:
    kernel = _along_rows(backward.mixing_gradient, *_sizes(source, formula))
    return lambda source, downstream, out: kernel(source, downstream.grad_mixed, out)


@planned
def read_backward(
    source: StreamsAndWrites, weights: Weights, downstream: Downstream, out: Gradients, formula: Formula, needs: Needs
) -> _Run:
    tokens, width, shape = sizes = _sizes(source, formula, weights)
    constants, is_dynamic = _constants(formula), weights.phi is not None
    threads, columns = _row_tile(source.streams)
    tiles = 1 if shape.ONE_PASS else cdiv(width, columns)
    in_pieces = phi.splitter(shape, width)
    through_gates = _along_rows(backward.through_gates, *sizes)
    through_streams = Kernel(backward.through_streams, (tokens * tiles,), threads, *sizes, columns)
    of_phi = 0 if out.phi is None else cdiv(shape.SIZE * shape.N * width, 8 * _THREADS)
    grid = (shape.SIZE + 3 + cdiv(tokens * shape.N, _THREADS) + of_phi,)
    add_up = Kernel(backward.add_up, grid, _THREADS, *sizes, _THREADS)

    def run(source: StreamsAndWrites, weights: Weights, downstream: Downstream, out: Gradients) -> None:
        streams, new, written, phi_shares = source.streams, weights.bias.new_empty, None, None
        if out.phi is not None and source.update is not None:
            # The product needs the written streams in memory. They go where their gradient will go afterwards.
            written = torch.empty_like(streams) if out.streams is None else out.streams
        factors = streams.new_empty(tokens, shape.PIECES * shape.PADDED) if is_dynamic else None
        work = backward.Scratch(
            factors,
            new(tokens) if is_dynamic else None,
            new(tokens, 2 * formula.iters * shape.SLOTS) if shape.SINKHORN else None,
            new(shape.SIZE + 3, tokens),
            None if out.gates is None else new(tiles, tokens, shape.N),
            out.projected,
        )
        through_gates(source, weights, constants, formula.iters, downstream, work, written, out)
        if factors is not None and out.phi is not None:
            phi_shares = phi.product_in_fp32(factors.T, (streams if written is None else written).view(tokens, -1))
        if out.streams is not None and not shape.ONE_PASS:
            if factors is not None:
                pieces = in_pieces(weights, streams)
                if shape.PIECES > 1:
                    # The result is rounded to the streams' dtype, so the high pieces are enough.
                    factors, pieces = factors[:, : shape.PADDED], pieces[: shape.PADDED]
                torch.mm(factors, pieces, out=out.streams.view(tokens, -1))
            through_streams(source, downstream, work, out)
        add_up(work, tiles, phi_shares, out)

    return run


@planned
def norm_streams(given: Operands, out: Tensor, eps: float) -> _Run:
    return _for_each_stream(qwen4.norm_streams, given.streams, eps)


@planned
def norm_streams_backward(given: Operands, out: OperandGradients, eps: float) -> _Run:
    (tokens, n, width), (threads, columns) = given.streams.flatten(0, -3).shape, _row_tile(given.streams)
    to_streams, count = _for_each_stream(qwen4.norm_streams_backward, given.streams, eps), min(tokens, _WEIGHT_SHARES)
    to_weight = Kernel(qwen4.norm_weight_backward, (count, n, cdiv(width, columns)), threads, tokens, width, n, columns)

    def run(given: Operands, out: OperandGradients) -> None:
        inverse_rms, shares = given.second.new_empty(tokens, n), given.second.new_empty(count, n, width)
        to_streams(given, out, inverse_rms)
        to_weight(given, inverse_rms, shares)
        torch.sum(shares, 0, out=out.second)

    return run


@planned
def gated_mean(given: Operands, out: Tensor) -> _Run:
    return _for_each_tile(qwen4.gated_mean, given.streams)


@planned
def gated_mean_backward(given: Operands, out: OperandGradients) -> _Run:
    return _for_each_tile(qwen4.gated_mean_backward, given.streams)


def _read_few(tokens: int, width: int, shape: KernelSpec, formula: Formula) -> _Run:
    """Prepare a read of so few tokens that one launch does all of it."""
    columns, constants = max(1, _FEW_THREADS // shape.ROWS) * shape.VECTOR, _constants(formula)
    grid, blocks = (tokens, min(_FEW_SHARES, cdiv(width, columns))), (columns, _FEW_SHARES, _FEW_THREADS * shape.VECTOR)
    # Left to itself, the assembler spills for a higher occupancy, or takes all the registers there are.
    # A width that is no multiple of 16 gets narrow loads, which need more of them.
    registers = 128 if shape.N <= 4 and width % 16 == 0 else 255
    kernel = Kernel(forward.read_few, grid, _FEW_THREADS, tokens, width, shape, *blocks, registers=registers)

    def run(source: StreamsAndWrites, weights: Weights, out: Reading) -> None:
        sums = out.gates.new_empty(*grid, shape.PADDED)
        kernel(source, weights, constants, formula.iters, sums, *_take_counters(sums.device), out)

    return run


def _write_kernel(source: StreamsAndWrites, formula: Formula) -> Kernel:
    tokens, width, shape = _sizes(source, formula)
    threads, columns = _row_tile(source.streams)
    return Kernel(forward.write, (tokens * cdiv(width, columns),), threads, tokens, width, shape, columns)


def _sizes(source: StreamsAndWrites, formula: Formula, weights: Weights | None = None) -> tuple[int, int, KernelSpec]:
    """Return the number of tokens, the width, and the constants that the kernels are compiled for."""
    n, width = source.streams.shape[-2:]
    logits, mixes = (0, False) if weights is None else (weights.further_rows, weights.bias_res is not None)
    shape = KernelSpec(
        N=n,
        SLOTS=next_power_of_2(n),
        VECTOR=_VECTOR_BYTES // source.streams.itemsize,
        PIECES=4 // source.streams.itemsize,
        LOGITS=logits,
        SIZE=2 * n + logits,
        ROWS=next_power_of_2(2 * n + logits),
        PADDED=8 * cdiv(2 * n + logits + 1, 8),
        GATES=n * (n + 2) if mixes else 2 * n,
        FIRST_GATES=0 if source.gates is None else source.gates.shape[-1],
        SECOND_GATES=0 if source.second_gates is None else source.second_gates.shape[-1],
        MIXES=mixes,
        ONE_PASS=weights is not None and weights.phi is None and not mixes,
        UNIT_SUMS=formula.unit_sums,
        READS_WHOLE=formula.reads_whole,
        SINKHORN=bool(formula.iters and logits),
        SINKHORN_HAS_EPS=formula.sinkhorn_eps > 0,
    )
    return source.streams.numel() // (n * width), width, shape


def _constants(formula: Formula) -> Constants:
    return Constants(*(float(getattr(formula, name)) for name in Constants._fields))


def _row_tile(streams: Tensor, most_threads: int = _THREADS) -> tuple[int, int]:
    """Return the threads and the columns of a program that takes one token."""
    vector = _VECTOR_BYTES // streams.itemsize
    threads = min(most_threads, max(_WARP, next_power_of_2(cdiv(streams.shape[-1], vector))))
    return threads, threads * vector


def _along_rows(function: triton.JITFunction, tokens: int, width: int, shape: KernelSpec) -> Kernel:
    """Prepare a kernel with many sums along a token. A program is one warp, which needs no barrier to add them up."""
    return Kernel(function, (tokens,), _WARP, tokens, width, shape, _WARP * shape.VECTOR)


def _for_each_stream(function: triton.JITFunction, streams: Tensor, eps: float) -> Kernel:
    (tokens, n, width), (threads, _) = streams.flatten(0, -3).shape, _row_tile(streams, _ROW_THREADS)
    return Kernel(function, (tokens, n), threads, eps, tokens, width, n, next_power_of_2(width))


def _for_each_tile(function: triton.JITFunction, streams: Tensor) -> Kernel:
    (tokens, n, width), (threads, columns) = streams.flatten(0, -3).shape, _row_tile(streams)
    return Kernel(function, (tokens * cdiv(width, columns),), threads, tokens, width, n, columns)


def _take_counters(device: torch.device) -> tuple[Tensor, int]:
    """Return a tensor of zeroed counters, and the index of this launch's. `read_few` sets them to zero again.

    Each launch gets the next ones, so that concurrent launches do not share any.
    """
    if device not in _counters:
        # A CUDA graph that is being captured runs nothing, so counters that are made now would never be zeroed.
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return torch.zeros(_FEW, dtype=torch.int32, device=device), 0
        # What this thread allocates may go into the pool of torch.compile's CUDA graphs, where nothing may stay.
        with ThreadPoolExecutor(1) as other:
            _counters[device] = other.submit(lambda: torch.zeros(_COUNTERS, dtype=torch.int32).to(device)).result()
    return _counters[device], next(_counters_taken) % _COUNTERS
