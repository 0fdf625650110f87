"""The CPU backend: kernels that Numba compiles at first use. `hf_mhc.kernels.library` describes each function."""

import torch
from torch import Tensor

from hf_mhc.kernels.cpu import backward, forward, gated, pages
from hf_mhc.kernels.cpu.jobs import Sizes, count_parts, run, run_on_operands
from hf_mhc.kernels.types import Downstream, Formula, Operands, Reading, Source, Weights

DTYPES, DEVICES = (torch.float32, torch.bfloat16), ("cpu",)

NO_FORMULA = Formula(0.0, 0, False)
_NO_WEIGHTS, _NO_READING, _NO_DOWNSTREAM = ((None,) * len(kind._fields) for kind in (Weights, Reading, Downstream))


def read(source: Source, weights: Weights, formula: Formula, out: Reading) -> None:
    run(forward.read, None, _sizes(source, weights.bias_res), formula, *source, *weights, *out)


def write(source: Source, formula: Formula, out: Tensor) -> None:
    pages.prefer_huge(out)
    run(forward.write, out, _sizes(source), formula, *source)


def write_backward(given: Source, grad_gates: Tensor, grad_update: Tensor) -> None:
    unused = (*_NO_WEIGHTS, *_NO_READING, *_NO_DOWNSTREAM)
    run(backward.write_backward, None, _sizes(given), NO_FORMULA, *given, *unused, None, grad_gates, grad_update)


def mixing_gradient(source: Source, formula: Formula, grad_mixed: Tensor, out: Tensor) -> None:
    run(
        backward.mixing_gradient,
        out,
        _sizes(source),
        formula,
        *source,
        *_NO_WEIGHTS,
        *_NO_READING,
        None,
        None,
        grad_mixed,
    )


def read_backward(
    source: Source, weights: Weights, formula: Formula, downstream: Downstream, by_source: Source, by_weights: Weights
) -> None:
    sizes = _sizes(source, weights.bias_res)
    pages.prefer_huge(by_source.streams)
    by_part = weights.bias.new_empty(backward.room_for_parts(sizes))
    run(
        backward.read_backward,
        by_part,
        sizes,
        formula,
        *source,
        *weights,
        *_NO_READING,
        *downstream,
        *by_source,
        *by_weights,
    )


def norm_streams(given: Operands, eps: float, out: Tensor) -> None:
    run_on_operands(gated.norm_streams, out, _sizes(Source(given.streams)), eps, given)


def norm_streams_backward(given: Operands, eps: float) -> None:
    sizes = _sizes(Source(given.streams))
    by_part = given.second.new_zeros((sizes.parts, sizes.n, sizes.width))
    run_on_operands(gated.norm_streams_backward, by_part, sizes, eps, given)
    torch.sum(by_part, 0, out=given.by_second)


def gated_mean(given: Operands, out: Tensor) -> None:
    run_on_operands(gated.gated_mean, out, _sizes(Source(given.streams)), 0.0, given)


def gated_mean_backward(given: Operands) -> None:
    run_on_operands(gated.gated_mean_backward, None, _sizes(Source(given.streams)), 0.0, given)


def _sizes(source: Source, bias_res: Tensor | None = None) -> Sizes:
    streams, gates, _, second_gates, _ = source
    n, width = streams.shape[-2:]
    tokens = streams.numel() // (n * width)
    return Sizes(
        count_parts(tokens, n * width, torch.get_num_threads()),
        tokens,
        n,
        width,
        streams.dtype is torch.bfloat16,
        0 if bias_res is None else bias_res.shape[0],
        0 if gates is None else gates.shape[-1],
        0 if second_gates is None else second_gates.shape[-1],
    )
