"""The CPU backend: kernels that Numba compiles at first use. `hf_mhc.kernels.ops` describes each function."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_mhc.core.mhc_reference import Formula, StreamsAndWrites, Weights
from hf_mhc.kernels.cpu import backward, forward, pages, qwen4
from hf_mhc.kernels.cpu.jobs import Kernel, most_parts, prepare
from hf_mhc.kernels.types import Downstream, Gradients, Launch, Needs, OperandGradients, Operands, Reading

DTYPES, DEVICES = (torch.float32, torch.bfloat16), ("cpu",)

_NO_FORMULA = Formula(0.0, 0, False)


def read(source: StreamsAndWrites, weights: Weights, out: Reading, formula: Formula, keeps: bool) -> Launch:
    return prepare(forward.read, formula, source, weights, out)


def write(source: StreamsAndWrites, out: Tensor, formula: Formula) -> Launch:
    return pages.preferring_huge(prepare(forward.write, formula, source, has_out=True), out, -1)


def write_backward(given: StreamsAndWrites, out: Gradients) -> Launch:
    return prepare(backward.write_backward, _NO_FORMULA, given, out)


def mixing_gradient(source: StreamsAndWrites, downstream: Downstream, out: Tensor, formula: Formula) -> Launch:
    return prepare(backward.mixing_gradient, formula, source, downstream, has_out=True)


def read_backward(
    source: StreamsAndWrites, weights: Weights, downstream: Downstream, out: Gradients, formula: Formula, needs: Needs
) -> Launch:
    workspace = backward.room_for_a_part(source.streams.shape[-2], source.streams.shape[-1], weights.further_rows)
    run = _with_workspace(backward.read_backward, formula, torch.empty, workspace, source, weights, downstream, out)
    # The gradient of the streams is the first of the results.
    return pages.preferring_huge(run, out.streams, -sum(each is not None for each in out))


def norm_streams(given: Operands, out: Tensor, eps: float) -> Launch:
    return prepare(qwen4.norm_streams, Formula(eps, 0, False), given, has_out=True)


def norm_streams_backward(given: Operands, out: OperandGradients, eps: float) -> Launch:
    run = _with_workspace(
        qwen4.norm_streams_backward, Formula(eps, 0, False), torch.zeros, given.second.shape, given, out
    )

    def launch(addresses: list[int], given: Operands, out: OperandGradients) -> None:
        torch.sum(run(addresses), 0, out=out.second)

    return launch


def gated_mean(given: Operands, out: Tensor) -> Launch:
    return prepare(qwen4.gated_mean, _NO_FORMULA, given, has_out=True)


def gated_mean_backward(given: Operands, out: OperandGradients) -> Launch:
    return prepare(qwen4.gated_mean_backward, _NO_FORMULA, given, out)


def _with_workspace(
    kernel: Kernel, formula: Formula, new: Callable[..., Tensor], shape: tuple[int, ...], *records: Any
) -> Callable[..., Any]:
    """Prepare a kernel whose `job.out` is a workspace of this shape for each thread. The launch returns it."""
    limit, device = most_parts(records[0].streams), torch.device("cpu")
    in_parts = functools.cache(lambda parts: prepare(kernel, formula, *records, has_out=True, parts=parts))

    def launch(addresses: list[int], *_: object) -> Tensor:
        parts = min(limit, torch.get_num_threads())
        workspace = new(parts, *shape, dtype=torch.float32, device=device)
        in_parts(parts)([*addresses, workspace.data_ptr()])
        return workspace

    return launch
