"""The Triton backend. `hf_mhc.kernels.library` describes each function.

No size depends on a value, and nothing waits for the GPU while a CUDA graph is captured. Beyond decoding, what is
compiled does not depend on the number of tokens, so a check with few of them runs the code of any batch.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2

from hf_mhc.core.mhc_reference import Formula, Source, Weights
from hf_mhc.kernels.triton import backward, forward, gated, launcher, phi
from hf_mhc.kernels.triton.tiles import Constants, Shape
from hf_mhc.kernels.types import Downstream, Operands, Reading

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DEVICES = ("cuda", "cpu") if triton.knobs.runtime.interpret else ("cuda",)

_VECTOR_BYTES = 16  # The widest load. A thread takes that much of each stream at a time.
_WARP, _THREADS, _ROW_THREADS = 32, 128, 512
_FEW = 16  # tokens, for which a read is one launch
_FEW_THREADS, _FEW_SHARES = 256, 64
_COUNTERS = 1 << 16
_WEIGHT_SHARES = 128

_counters: dict[torch.device, Tensor] = {}
_counters_taken = itertools.count(0, _FEW)


def read(source: Source, weights: Weights, formula: Formula, out: Reading) -> None:
    tokens, width, shape = _sizes(source, formula, weights)
    streams, constants, sums = source.streams, _constants(formula), None
    if weights.phi is not None and tokens <= _FEW:
        columns = max(1, _FEW_THREADS // shape.ROWS) * shape.VECTOR
        sums = out.gates.new_empty((tokens, min(_FEW_SHARES, cdiv(width, columns)), shape.PADDED))
        given = (source, weights, constants, formula.iters, sums, *_take_counters(streams.device), out, tokens, width)
        blocks = (columns, _FEW_SHARES, _FEW_THREADS * shape.VECTOR)
        # Left to itself, the assembler spills for a higher occupancy, or takes all the registers there are.
        # A width that is no multiple of 16 gets narrow loads, which need more of them.
        registers = 128 if shape.N <= 4 and width % 16 == 0 else 255
        launcher.launch(
            forward.read_few, sums.shape[:2], _FEW_THREADS, streams, *given, shape, *blocks, registers=registers
        )
        return
    if weights.phi is not None:
        if source.update is not None:
            write(source, formula, streams := torch.empty_like(streams))
            source, shape = Source(streams), shape._replace(FIRST_GATES=0)
        sums = phi.product_in_fp32(streams.view(tokens, -1), phi.in_pieces(weights, streams, shape).T)
    threads, columns = _row_tile(streams, _ROW_THREADS)
    given = (source, weights, constants, sums, out, tokens, width)
    launcher.launch(forward.read, (tokens,), threads, streams, *given, shape, columns)
    if shape.ONE_PASS:
        return
    block = max(1, _THREADS // shape.SLOTS**2)
    given = (weights, constants, formula.iters, sums, out, tokens, width)
    launcher.launch(forward.find_gates, (cdiv(tokens, block),), _THREADS, streams, *given, shape, block)


def write(source: Source, formula: Formula, out: Tensor) -> None:
    (tokens, width, shape), (threads, columns) = _sizes(source, formula), _row_tile(out)
    grid = (tokens * cdiv(width, columns),)
    launcher.launch(forward.write, grid, threads, out, source, out, tokens, width, shape, columns)


def write_backward(given: Source, grad_gates: Tensor, grad_update: Tensor) -> None:
    sizes = _sizes(given, Formula(0.0, 0, False))
    _along_rows(backward.write_backward, given.streams, sizes, given, grad_gates, grad_update)


def mixing_gradient(source: Source, formula: Formula, grad_mixed: Tensor, out: Tensor) -> None:
    _along_rows(backward.mixing_gradient, source.streams, _sizes(source, formula), source, grad_mixed, out)


def read_backward(
    source: Source,
    weights: Weights,
    formula: Formula,
    downstream: Downstream,
    grad_source: Source,
    grad_weights: Weights,
) -> None:
    tokens, width, shape = sizes = _sizes(source, formula, weights)
    streams, new = source.streams, weights.bias.new_empty
    threads, columns = _row_tile(streams)
    tiles, written, phi_shares = 1 if shape.ONE_PASS else cdiv(width, columns), None, None
    if grad_weights.phi is not None and source.update is not None:
        # The product needs the written streams in memory, and that of their gradient is still free.
        written = torch.empty_like(streams) if grad_source.streams is None else grad_source.streams
    factors = None if weights.phi is None else streams.new_empty((tokens, shape.PIECES * shape.PADDED))
    work = backward.Work(
        factors,
        None if weights.phi is None else new(tokens),
        new((tokens, 2 * formula.iters * shape.SLOTS)) if shape.SINKHORN else None,
        new((shape.SIZE + 3, tokens)),
        None if grad_source.gates is None else new((tiles, tokens, shape.N)),
        grad_weights.projected,
    )
    given = (source, weights, _constants(formula), formula.iters, downstream, work, written, grad_source)
    _along_rows(backward.through_gates, streams, sizes, *given)
    if factors is not None and grad_weights.phi is not None:
        phi_shares = phi.product_in_fp32(factors.T, (streams if written is None else written).view(tokens, -1))
    if grad_source.streams is not None and not shape.ONE_PASS:
        if factors is not None:
            # The result is rounded to the streams' dtype, so the high pieces are enough.
            pieces, flat = phi.in_pieces(weights, streams, shape), grad_source.streams.view(tokens, -1)
            torch.mm(factors[:, : shape.PADDED], pieces[: shape.PADDED], out=flat)
        given = (source, downstream, work, grad_source, tokens, width, shape, columns)
        launcher.launch(backward.through_streams, (tokens * tiles,), threads, streams, *given)
    of_phi = 0 if phi_shares is None else cdiv(shape.SIZE * shape.N * width, 8 * _THREADS)
    grid = (shape.SIZE + 3 + cdiv(tokens * shape.N, _THREADS) + of_phi,)
    given = (work, tiles, phi_shares, grad_source.gates, grad_weights, tokens, width, shape, _THREADS)
    launcher.launch(backward.add_up, grid, _THREADS, streams, *given)


def norm_streams(given: Operands, eps: float, out: Tensor) -> None:
    (tokens, n, width), (threads, _) = given.streams.flatten(0, -3).shape, _row_tile(out, _ROW_THREADS)
    arguments = (given, out, eps, tokens, width, n, next_power_of_2(width))
    launcher.launch(gated.norm_streams, (tokens, n), threads, out, *arguments)


def norm_streams_backward(given: Operands, eps: float) -> None:
    streams, new = given.streams, given.second.new_empty
    (tokens, n, width), (threads, _) = streams.flatten(0, -3).shape, _row_tile(streams, _ROW_THREADS)
    inverse_rms, shares = new((tokens, n)), new((min(tokens, _WEIGHT_SHARES), n, width))
    arguments = (given, inverse_rms, eps, tokens, width, n, next_power_of_2(width))
    launcher.launch(gated.norm_streams_backward, (tokens, n), threads, streams, *arguments)
    threads, columns = _row_tile(streams)
    grid, arguments = (len(shares), n, cdiv(width, columns)), (given, inverse_rms, shares, tokens, width, n, columns)
    launcher.launch(gated.norm_weight_backward, grid, threads, streams, *arguments)
    torch.sum(shares, 0, out=given.grad_second)


def gated_mean(given: Operands, out: Tensor) -> None:
    _for_each_tile(gated.gated_mean, given, out)


def gated_mean_backward(given: Operands) -> None:
    _for_each_tile(gated.gated_mean_backward, given)


def _sizes(source: Source, formula: Formula, weights: Weights | None = None) -> tuple[int, int, Shape]:
    n, width = source.streams.shape[-2:]
    logits, mixes = (0, False) if weights is None else (weights.further_rows, weights.bias_res is not None)
    shape = Shape(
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
    """The threads and the columns of a program that takes one token."""
    vector = _VECTOR_BYTES // streams.itemsize
    threads = min(most_threads, max(_WARP, next_power_of_2(cdiv(streams.shape[-1], vector))))
    return threads, threads * vector


def _along_rows(kernel: triton.JITFunction, streams: Tensor, sizes: tuple[int, int, Shape], *arguments: object) -> None:
    """For many sums along a token. A program is one warp, which needs no barrier to add them up."""
    tokens, _, shape = sizes
    launcher.launch(kernel, (tokens,), _WARP, streams, *arguments, *sizes, _WARP * shape.VECTOR)


def _for_each_tile(kernel: triton.JITFunction, given: Operands, *out: Tensor) -> None:
    (tokens, n, width), (threads, columns) = given.streams.flatten(0, -3).shape, _row_tile(given.streams)
    grid = (tokens * cdiv(width, columns),)
    launcher.launch(kernel, grid, threads, given.streams, given, *out, tokens, width, n, columns)


def _take_counters(device: torch.device) -> tuple[Tensor, int]:
    """Zeros, which `read_few` leaves at zero. Launches take them in turn, so concurrent ones do not meet."""
    if device not in _counters:
        # While a graph is captured, nothing would fill them.
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return torch.zeros(_FEW, dtype=torch.int32, device=device), 0
        # What this thread allocates may go into the pool of torch.compile's CUDA graphs, where nothing may stay.
        with ThreadPoolExecutor(1) as other:
            _counters[device] = other.submit(lambda: torch.zeros(_COUNTERS, dtype=torch.int32).to(device)).result()
    return _counters[device], next(_counters_taken) % _COUNTERS
