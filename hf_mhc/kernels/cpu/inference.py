"""The same kernels without gradients, by a short way.

Between two sublayers, the base's weights have flushed the caches, so each line of Python costs about a microsecond, and
in decoding they outweigh the kernel. So what the streams' shape implies is cached, and compiled code does the checks.

Each step gives up unless every tensor is exactly as expected. The usual way then converts it, or says why not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like

from hf_mhc.kernels.cpu import forward, handles, pages
from hf_mhc.kernels.cpu.handles import Attempt, Expected
from hf_mhc.kernels.cpu.jobs import Kernel, Sizes, count_parts
from hf_mhc.kernels.cpu.vectors import TILE
from hf_mhc.kernels.types import Formula, Origin, Route, Source, Weights


class _Plan(NamedTuple):
    is_small: bool
    hidden: Tensor  # These two are never filled. `empty_like` is the quickest way to a new tensor.
    gates: Tensor
    # A read takes the source's tensors, the weights, `hidden` and `gates`. A write takes `out` and the source's.
    first_read: Attempt
    second_read: Attempt
    write_one: Attempt
    write_two: Attempt


class _Step(Origin):
    """A read that took the short way."""

    __slots__ = ("plan",)
    has_short_way = True

    def __init__(self, plan: _Plan, source: Source, formula: Formula) -> None:
        self.source, self.formula, self.backend, self.plan = source, formula, "cpu", plan

    def read(self, gates: Tensor, update: Tensor, weights: Weights, formula: Formula) -> tuple[Tensor, Route] | None:
        """The layer's second read."""
        if self.source.update is not None or formula != self.formula:
            return None
        return _read(self.plan, self.plan.second_read, (self.source.streams, gates, update), weights, formula)

    def write(self, gates: Tensor, update: Tensor) -> Tensor | None:
        plan, (streams, earlier_gates, earlier_update, _, _) = self.plan, self.source
        if earlier_update is None:
            return _write(plan, plan.write_one, streams, gates, update)
        return _write(plan, plan.write_two, streams, earlier_gates, earlier_update, gates, update)


def read(streams: Tensor, weights: Weights, formula: Formula) -> tuple[Tensor, Route] | None:
    """A layer's first read."""
    plan = _plan(streams.shape, streams.dtype, formula, weights.phi is not None, torch.get_num_threads())
    # The first layer's streams are one embedding, expanded.
    return plan and _read(plan, plan.first_read, (streams.contiguous(),), weights, formula)


def through_layer(
    streams: Tensor,
    formula: Formula,
    weights: tuple[Sequence[Any], Sequence[Any]],
    sublayers: tuple[Callable[..., Tensor], Callable[..., Tensor]],
    layer: Any,
    call: Any,
) -> Tensor | tuple[Tensor, ...]:
    """Both reads and the write. Where it must give up, it returns the updates that it has by then.

    The weights are the fields of a `Weights` that exist. A sublayer is called with `(layer, hidden, call)`.
    """
    plan = _plan(streams.shape, streams.dtype, formula, len(weights[0]) > 2, torch.get_num_threads())
    if plan is None:
        return ()
    streams, hidden = streams.contiguous(), empty_like(plan.hidden)
    gates, second_gates = empty_like(plan.gates), empty_like(plan.gates)
    if not plan.first_read(streams, *weights[0], hidden, gates):
        return ()
    first, hidden = sublayers[0](layer, hidden, call), empty_like(plan.hidden)
    if not plan.second_read(streams, gates, first, *weights[1], hidden, second_gates):
        return (first,)
    second = sublayers[1](layer, hidden, call)
    written = _write(plan, plan.write_two, streams, gates, first, second_gates, second)
    return (first, second) if written is None else written


def _read(
    plan: _Plan, attempt: Attempt, source: tuple[Tensor, ...], weights: Weights, formula: Formula
) -> tuple[Tensor, Route] | None:
    hidden, gates = empty_like(plan.hidden), empty_like(plan.gates)
    if not attempt(*source, *[each for each in weights if each is not None], hidden, gates):
        return None
    return hidden, Route(source[0], gates, _Step(plan, Source(*source), formula))


def _write(plan: _Plan, attempt: Attempt, streams: Tensor, *writes: Tensor | None) -> Tensor | None:
    out = empty_like(streams)
    if not plan.is_small:
        pages.prefer_huge(out)
    return out if attempt(out, streams, *writes) else None


@functools.lru_cache(maxsize=64)
def _plan(shape: torch.Size, dtype: torch.dtype, formula: Formula, is_dynamic: bool, threads: int) -> _Plan | None:
    *tokens, n, width = shape
    count, logits = shape[:-2].numel(), n * n * (formula.iters > 0)
    if not count or dtype not in (torch.float32, torch.bfloat16) or not handles.ARE_AVAILABLE:
        return None
    is_small, is_bf16 = count <= TILE, dtype is torch.bfloat16
    streams, hidden, gates = (
        Expected(shape, dtype),
        Expected((*tokens, width), dtype),
        Expected((*tokens, 2 * n + logits)),
    )
    weights = [
        Expected(each) if rows and exists else None
        for rows, alphas in ((2 * n, 2), (logits, 1))
        for each, exists in (((rows, n * width), is_dynamic), ((alphas,), is_dynamic), ((rows,), True))
    ]

    def attempt(kernel: Kernel, logits: int, writes: int, out: Expected | None, *others: Expected | None) -> Attempt:
        gate_counts = (gates.shape[-1] * (writes > index) for index in range(2))
        sizes = Sizes(count_parts(count, n * width, threads), count, n, width, is_bf16, logits, *gate_counts)
        source = streams, *(gates, hidden) * writes, *(None, None) * (2 - writes)
        return handles.checked(kernel, sizes, formula, (out, *source, *others))

    def pattern(like: Expected) -> Tensor:
        # The cache must not hold on to much memory.
        return torch.empty(like.shape if is_small else 1, dtype=like.dtype, device="cpu").expand(like.shape)

    reads = (attempt(forward.read, logits, writes, None, *weights, hidden, gates) for writes in (0, 1))
    writes = (attempt(forward.write, 0, writes, streams) for writes in (1, 2))
    return _Plan(is_small, pattern(hidden), pattern(gates), *reads, *writes)
