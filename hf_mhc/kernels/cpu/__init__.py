"""The CPU backend: kernels that Numba compiles at first use. `hf_mhc.kernels.library` describes each function."""

import torch
from torch import Tensor

from hf_mhc.core.mhc_reference import Formula, Source, Weights
from hf_mhc.kernels.cpu import backward, forward, gated, pages
from hf_mhc.kernels.cpu.jobs import Kernel, count_parts, in_order, run
from hf_mhc.kernels.types import Downstream, Operands, Reading

DTYPES, DEVICES = (torch.float32, torch.bfloat16), ("cpu",)

_NO_FORMULA = Formula(0.0, 0, False)
_NO_READING = (None,) * len(Reading._fields)
# The fields of a job up to the gradients of the source's write.
_NOTHING_BEFORE = (None,) * (len(Weights._fields + Reading._fields + Downstream._fields) + 1)


def read(source: Source, weights: Weights, formula: Formula, out: Reading) -> None:
    run(forward.read, formula, None, source, weights + out, weights.further_rows)


def write(source: Source, formula: Formula, out: Tensor) -> None:
    pages.prefer_huge(out)
    run(forward.write, formula, out, source)


def write_backward(given: Source, grad_gates: Tensor, grad_update: Tensor) -> None:
    run(backward.write_backward, _NO_FORMULA, None, given, (*_NOTHING_BEFORE, grad_gates, grad_update))


def mixing_gradient(source: Source, formula: Formula, grad_mixed: Tensor, out: Tensor) -> None:
    run(backward.mixing_gradient, formula, out, source, in_order(downstream=(None, None, grad_mixed, None, None, None)))


def read_backward(
    source: Source,
    weights: Weights,
    formula: Formula,
    downstream: Downstream,
    grad_source: Source,
    grad_weights: Weights,
) -> None:
    shape, logits = source.streams.shape, weights.further_rows
    room = backward.room_for_parts(count_parts(shape, torch.get_num_threads()), shape[-2], shape[-1], logits)
    pages.prefer_huge(grad_source.streams)
    others = (*weights, *_NO_READING, *downstream, *grad_source, *grad_weights)
    run(backward.read_backward, formula, weights.bias.new_empty(room), source, others, logits)


def norm_streams(given: Operands, eps: float, out: Tensor) -> None:
    _run_gated(gated.norm_streams, given, out, eps)


def norm_streams_backward(given: Operands, eps: float) -> None:
    shares = given.second.new_zeros((count_parts(given.streams.shape, torch.get_num_threads()), *given.second.shape))
    _run_gated(gated.norm_streams_backward, given, shares, eps)
    torch.sum(shares, 0, out=given.grad_second)


def gated_mean(given: Operands, out: Tensor) -> None:
    _run_gated(gated.gated_mean, given, out)


def gated_mean_backward(given: Operands) -> None:
    _run_gated(gated.gated_mean_backward, given, None)


def _run_gated(kernel: Kernel, given: Operands, out: Tensor | None, eps: float = 0.0) -> None:
    run(kernel, Formula(eps, 0, False), out, Source(given.streams), in_order(operands=given))
