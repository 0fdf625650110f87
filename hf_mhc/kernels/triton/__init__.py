"""The Triton backend. `hf_mhc.kernels.library` describes each function.

No size depends on a value, and nothing waits for the GPU while a CUDA graph is captured.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from torch import Tensor
from triton import cdiv, next_power_of_2

from hf_mhc.kernels.triton import backward, forward, gated, launcher
from hf_mhc.kernels.triton.launcher import Grid, Settings, precision, settings
from hf_mhc.kernels.triton.tiles import Constants, Shape
from hf_mhc.kernels.types import Downstream, Formula, Operands, Reading, Source, Weights

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DEVICES = ("cuda", "cpu") if triton.knobs.runtime.interpret else ("cuda",)

_PROGRAMS = 512  # Enough to fill a large GPU. Sums are split into shares until there are this many.
_MOST_SHARES = 32
_DOT_SIDE = 16  # The least that tl.dot takes.
_FEW = 16  # tokens, for which a read is one launch
_ROW_TOKENS = 4  # in a program that goes along whole rows: one for each warp
_SUM_COLUMNS = 128
_COUNTERS = 1 << 16
_GATED_COLUMNS = 1024

_counters: dict[torch.device, Tensor] = {}
_counters_taken = itertools.count(0, _FEW)


def read(source: Source, weights: Weights, formula: Formula, out: Reading) -> None:
    tokens, width, shape = _sizes(source, formula, weights.bias_res)
    streams, given, partial, shares = source.streams, (source, weights, _constants(formula), formula.iters), None, 0
    if weights.phi is not None and tokens <= _FEW:
        columns, most_shares = 8192 // shape.ROWS // shape.SLOTS, 2 * _MOST_SHARES
        partial = out.gates.new_empty((tokens, min(most_shares, cdiv(width, columns)), shape.SIZE + 1))
        choices = [settings(8, COLUMNS=columns, SHARES=most_shares, ROW=8192 // shape.SLOTS)]
        arguments = (*given, partial, *_take_counters(streams.device), out, tokens, width, shape)
        launcher.launch(forward.read_few, partial.shape[:2], streams, choices, *arguments)
        return
    most_shares = _MOST_SHARES if tokens < 4096 else 8
    if weights.phi is not None:
        # Each program reads its columns of phi for this many tokens.
        block, warps = (32, 8) if shape.ROWS > 32 else (128, 16) if tokens >= 1024 else (64, 8)
        # With 64 tokens, the wider tile would spill.
        columns = (64 if streams.dtype == torch.bfloat16 and block != 64 else 32) // shape.SLOTS
        shares = _shares(cdiv(tokens, block), min(most_shares, cdiv(width, 4 * columns)))
        partial = out.gates.new_empty((tokens, shares, shape.SIZE + 1))
        choices = [settings(warps, STAGES=2, TOKENS=block, COLUMNS=columns)]
        arguments = (source, weights, partial, tokens, width, shape, precision())
        launcher.launch(forward.project, (cdiv(tokens, block), shares), streams, choices, *arguments)
    gate_tokens = max(1, 1024 // most_shares // max(shape.ROWS, shape.SLOTS**2))
    arguments = (*given, partial, shares, out, tokens, width, shape, most_shares, gate_tokens)
    launcher.launch(forward.read, _grid(tokens, width, cdiv(tokens, gate_tokens)), streams, _tiles(shape), *arguments)


def write(source: Source, formula: Formula, out: Tensor) -> None:
    tokens, width, shape = _sizes(source, formula)
    launcher.launch(forward.write, _grid(tokens, width), out, _tiles(shape), source, out, tokens, width, shape)


def write_backward(given: Source, grad_gates: Tensor, grad_update: Tensor) -> None:
    tokens, width, shape = _sizes(given, Formula(0.0, 0, False))
    arguments, gates = (given, grad_gates, grad_update, tokens, width, shape), next_power_of_2(shape.FIRST_GATES)
    grid = (cdiv(tokens, _ROW_TOKENS),)
    launcher.launch(backward.write_backward, grid, given.streams, _along_rows(shape), *arguments, ALL_GATES=gates)


def mixing_gradient(source: Source, formula: Formula, grad_mixed: Tensor, out: Tensor) -> None:
    tokens, width, shape = _sizes(source, formula)
    arguments, grid = (source, grad_mixed, out, tokens, width, shape), (cdiv(tokens, _ROW_TOKENS),)
    launcher.launch(backward.mixing_gradient, grid, source.streams, _along_rows(shape), *arguments)


def read_backward(
    source: Source, weights: Weights, formula: Formula, downstream: Downstream, by_source: Source, by_weights: Weights
) -> None:
    tokens, width, shape = _sizes(source, formula, weights.bias_res)
    streams, new, rows = source.streams, weights.bias.new_empty, cdiv(tokens, _ROW_TOKENS)
    is_in_pieces = weights.phi is not None and streams.dtype == torch.bfloat16
    choices = _down_columns(shape, is_in_pieces)
    programs = cdiv(width, min(tile["COLUMNS"] for tile in choices))
    shares = _shares(cdiv(width, choices[0]["COLUMNS"]), cdiv(tokens, _DOT_SIDE))
    work = backward.Work(
        None if weights.phi is None else (streams.new_empty if is_in_pieces else new)((tokens, shape.SIZE)),
        streams.new_empty((tokens, shape.SIZE)) if is_in_pieces else None,
        None if weights.phi is None else new(tokens),
        new((rows * _ROW_TOKENS, 2 * formula.iters * shape.SLOTS)) if shape.SINKHORN else None,
        new((shape.SIZE + 3, rows)),
        None if by_weights.phi is None else new((shares, shape.SIZE, shape.N * width)),
        None if by_source.gates is None else new((programs, tokens, shape.N)),
    )
    arguments = (source, weights, _constants(formula), formula.iters, downstream, work, tokens, width, shape)
    launcher.launch(backward.through_gates, (rows,), streams, _along_rows(shape), *arguments)
    if by_source.streams is not None or by_weights.phi is not None:

        def across(tile: Settings) -> tuple[int, int]:
            nonlocal programs  # The tuner's last call is the real launch.
            programs = cdiv(width, tile["COLUMNS"])
            return programs, shares

        arguments = (source, weights, downstream, work, by_source, tokens, width, shape, precision())
        launcher.launch(backward.through_streams, across, streams, choices, *arguments)
    of_phi = 0 if by_weights.phi is None else cdiv(shape.SIZE * shape.N * width, 8 * _SUM_COLUMNS)
    grid = (shape.SIZE + 3 + cdiv(tokens * shape.N, _SUM_COLUMNS) + of_phi,)
    arguments = (work, rows, shares, programs, by_source.gates, by_weights, tokens, width, shape)
    launcher.launch(backward.add_up, grid, streams, [settings(4, COLUMNS=_SUM_COLUMNS)], *arguments)


def norm_streams(given: Operands, eps: float, out: Tensor) -> None:
    tokens, n, width = given.streams.flatten(0, -3).shape
    choices = [settings(8, N=n, COLUMNS=next_power_of_2(width))]
    launcher.launch(gated.norm_streams, (tokens, n), out, choices, given, out, eps, tokens, width)


def norm_streams_backward(given: Operands, eps: float) -> None:
    tokens, n, width = given.streams.flatten(0, -3).shape
    partial = given.second.new_empty((min(tokens, cdiv(_PROGRAMS, n)), n, width))
    choices, arguments = [settings(8, N=n, COLUMNS=next_power_of_2(width))], (given, partial, eps, tokens, width)
    launcher.launch(gated.norm_streams_backward, partial.shape[:2], given.streams, choices, *arguments)
    torch.sum(partial, 0, out=given.by_second)


def gated_mean(given: Operands, out: Tensor) -> None:
    tokens, n, width = given.streams.flatten(0, -3).shape
    grid, choices = (tokens, cdiv(width, _GATED_COLUMNS)), [settings(4, N=n, COLUMNS=_GATED_COLUMNS)]
    launcher.launch(gated.gated_mean, grid, out, choices, given, out, tokens, width)


def gated_mean_backward(given: Operands) -> None:
    tokens, n, width = given.streams.flatten(0, -3).shape
    grid, choices = (tokens, cdiv(width, _GATED_COLUMNS)), [settings(4, N=n, COLUMNS=_GATED_COLUMNS)]
    launcher.launch(gated.gated_mean_backward, grid, given.streams, choices, given, tokens, width)


def _sizes(source: Source, formula: Formula, bias_res: Tensor | None = None) -> tuple[int, int, Shape]:
    n, width = source.streams.shape[-2:]
    logits = 0 if bias_res is None else len(bias_res)
    shape = Shape(
        N=n,
        SLOTS=next_power_of_2(n),
        LOGITS=logits,
        SIZE=2 * n + logits,
        ROWS=max(_DOT_SIDE, next_power_of_2(2 * n + logits)),
        GATES=n * (n + 2) if logits else 2 * n,
        FIRST_GATES=0 if source.gates is None else source.gates.shape[-1],
        SECOND_GATES=0 if source.second_gates is None else source.second_gates.shape[-1],
        UNIT_SUMS=formula.unit_sums,
        READS_WHOLE=formula.reads_whole,
        SINKHORN=bool(formula.iters and logits),
        SINKHORN_HAS_EPS=formula.sinkhorn_eps > 0,
        SELECTS_POINTERS=launcher.is_nvidia(),
    )
    return source.streams.numel() // (n * width), width, shape


def _constants(formula: Formula) -> Constants:
    return Constants(*(float(getattr(formula, name)) for name in Constants._fields))


def _tiles(shape: Shape) -> list[Settings]:
    return [settings(4, TOKENS=block, COLUMNS=4096 // shape.SLOTS // block) for block in (1, 4)]


def _grid(tokens: int, width: int, others: int = 0) -> Grid:
    return lambda tile: (others + cdiv(tokens, tile["TOKENS"]) * cdiv(width, tile["COLUMNS"]),)


def _along_rows(shape: Shape) -> list[Settings]:
    columns = min(256, 1024 // shape.SLOTS)
    return [settings(warps, TOKENS=_ROW_TOKENS, COLUMNS=columns * warps // 4) for warps in (4, 8)]


def _down_columns(shape: Shape, is_in_pieces: bool) -> list[Settings]:
    """With two stages, the next tokens load meanwhile. Beside a write, only half the columns then fit."""
    columns = min(128, 4096 // shape.ROWS) // shape.SLOTS
    choices = [settings(16, STAGES=1, TOKENS=_DOT_SIDE, COLUMNS=columns)]
    if is_in_pieces:
        choices.append(settings(8, STAGES=2, TOKENS=_DOT_SIDE, COLUMNS=columns // 2 if shape.FIRST_GATES else columns))
    return choices


def _shares(programs: int, most: int) -> int:
    return min(cdiv(_PROGRAMS, programs), most, _MOST_SHARES)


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
