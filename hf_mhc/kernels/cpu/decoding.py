"""The same kernels for a few tokens, by a short way: there, Python's time is more than the kernel's.

Each function returns None unless every tensor is exactly as expected. The usual way then converts it, or says why not.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from hf_mhc.kernels.cpu import forward
from hf_mhc.kernels.cpu.jobs import Sizes, prepared
from hf_mhc.kernels.cpu.vectors import TILE
from hf_mhc.kernels.types import Formula, Source, Weights

_FLOAT, _PLAIN = torch.float32, (Tensor, nn.Parameter)


def read(source: Source, weights: Weights, formula: Formula) -> tuple[Tensor, Tensor] | None:
    """The sublayer's input, and the gates."""
    streams, mixes = source[0], weights[5] is not None
    plan = _plan(streams.shape, streams.dtype, source[2] is not None, mixes, formula, True)
    if plan is None or (addresses := _addresses(source + weights, plan[0])) is None:
        return None
    _, function, pack, head, hidden_shape, gates_shape = plan
    hidden, gates = streams.new_empty(hidden_shape), weights[2].new_empty(gates_shape)
    function(pack(0, 0, 0, *head, *addresses, hidden.data_ptr(), gates.data_ptr(), 0))
    return hidden, gates


def write(source: Source, formula: Formula) -> Tensor | None:
    streams = source[0]
    plan = _plan(streams.shape, streams.dtype, 1 + (source[4] is not None), formula.iters > 0, formula, False)
    if plan is None or (addresses := _addresses(source, plan[0])) is None:
        return None
    out = torch.empty_like(streams)
    plan[1](plan[2](0, 0, out.data_ptr(), *plan[3], *addresses))
    return out


def _addresses(tensors: tuple[Any, ...], expected: tuple[Any, ...]) -> list[int] | None:
    found = []
    for tensor, wanted in zip(tensors, expected):  # noqa: B905
        if tensor is None and wanted is None:
            found.append(0)
        elif (
            type(tensor) in _PLAIN
            and (tensor.shape, tensor.dtype) == wanted
            and tensor.is_cpu
            and tensor.is_contiguous()
            and (address := tensor.data_ptr())
        ):
            found.append(address)
        else:
            return None
    return found


@functools.lru_cache(maxsize=256)
def _plan(shape: torch.Size, dtype: torch.dtype, writes: int, mixes: bool, formula: Formula, reads: bool) -> Any:
    """Each tensor's shape and dtype, the kernel, its job's constants, and the shapes of a read's results."""
    *tokens, n, width = shape
    count = shape[:-2].numel()
    if not 0 < count <= TILE or dtype not in (_FLOAT, torch.bfloat16) or mixes != (formula.iters > 0):
        return None
    logits = n * n * mixes
    hidden_shape, gates_shape = (*tokens, width), (*tokens, 2 * n + logits)
    expected = [(shape, dtype), *[(gates_shape, _FLOAT), (hidden_shape, dtype)] * writes, *[None, None] * (2 - writes)]
    for rows, alphas in ((2 * n, 2), (logits, 1)) if reads else ():
        expected += [(each, _FLOAT) if rows else None for each in ((rows, n * width), (alphas,), (rows,))]
    gate_counts = (gates_shape[-1] * (writes > index) for index in range(2))
    sizes = Sizes(1, count, n, width, dtype is torch.bfloat16, logits * reads, *gate_counts)
    kernel = prepared(forward.read if reads else forward.write, len(expected) + 3 * reads, n, sizes.is_bf16)
    return tuple(expected), *kernel, (*sizes, *formula), hidden_shape, gates_shape
