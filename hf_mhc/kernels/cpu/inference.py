"""The same kernels without gradients, by a short way.

Between two sublayers, the base's weights have flushed the caches, so each line of Python costs about a microsecond, and
in decoding they outweigh the kernel. So what the streams' shape implies is cached, and compiled code does the checks.

Each step gives up unless every tensor is exactly as expected. The usual way then converts it, or says why not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_mhc._upstream.torch import cpu_allocator
from hf_mhc.kernels.cpu import NO_FORMULA, forward, handles, pages
from hf_mhc.kernels.cpu.handles import Attempt, Expected
from hf_mhc.kernels.cpu.jobs import Gains, in_order
from hf_mhc.kernels.cpu.shapes import shapes_of
from hf_mhc.kernels.cpu.vectors import TILE
from hf_mhc.kernels.types import Formula, Origin, Route, Source, Weights


class _Plan(NamedTuple):
    is_small: bool
    new_streams: Callable[[], Tensor]
    new_hidden: Callable[[], Tensor]
    new_gates: Callable[[], Tensor]
    # A read takes the source's tensors, the weights, `hidden` and `gates`. A write takes `out` and the source's.
    # Any gains come last.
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
    plan = _plan(streams.shape, streams.dtype, formula, weights.phi is not None, False, torch.get_num_threads())
    # The first layer's streams are one embedding, expanded.
    return plan and _read(plan, plan.first_read, (streams.contiguous(),), weights, formula)


def through_layer(
    streams: Tensor,
    formula: Formula,
    weights: tuple[Sequence[Any], Sequence[Any]],
    gains: Sequence[Any],
    sublayers: tuple[Callable[..., Tensor], Callable[..., Tensor]],
    layer: Any,
    call: Any,
) -> Tensor | tuple[Tensor, ...]:
    """Both reads and the write. Where it must give up, it returns the updates that it has by then.

    The weights are the fields of a `Weights` that exist. `gains` is empty, or has the logarithms of the four channel
    gains, in the order of their use. A sublayer is called with `(layer, hidden, call)`.
    """
    plan = _plan(streams.shape, streams.dtype, formula, len(weights[0]) > 2, bool(gains), torch.get_num_threads())
    if plan is None:
        return ()
    streams, hidden = streams.contiguous(), plan.new_hidden()
    gates, second_gates = plan.new_gates(), plan.new_gates()
    if not plan.first_read(streams, *weights[0], hidden, gates, *gains[:1]):
        return ()
    first, hidden = sublayers[0](layer, hidden, call), plan.new_hidden()
    if not plan.second_read(streams, gates, first, *weights[1], hidden, second_gates, *gains[1:3]):
        return (first,)
    second = sublayers[1](layer, hidden, call)
    written = _write(plan, plan.write_two, streams, gates, first, second_gates, second, *gains[1::2])
    return (first, second) if written is None else written


def scaled(values: Tensor, log_gain: Tensor) -> Tensor | None:
    """The values times a gain for each channel, to the bits that `through_layer` gives."""
    if (attempt := _scaling(values.shape, values.dtype, torch.get_num_threads())) is None:
        return None
    out = torch.empty_like(values := values.contiguous())
    return out if attempt(out, values, log_gain) else None


def _read(
    plan: _Plan, attempt: Attempt, source: tuple[Tensor, ...], weights: Weights, formula: Formula
) -> tuple[Tensor, Route] | None:
    hidden, gates = plan.new_hidden(), plan.new_gates()
    if not attempt(*source, *weights, hidden, gates):
        return None
    return hidden, Route(source[0], gates, _Step(plan, Source(*source), formula))


def _write(plan: _Plan, attempt: Attempt, streams: Tensor, *writes: Tensor | None) -> Tensor | None:
    out = plan.new_streams()
    if not plan.is_small:
        pages.prefer_huge(out)
    return out if attempt(out, streams, *writes) else None


@functools.lru_cache(maxsize=64)
def _plan(
    shape: torch.Size, dtype: torch.dtype, formula: Formula, is_dynamic: bool, has_gains: bool, threads: int
) -> _Plan | None:
    # Only Sinkhorn's mixing is within the kernel. The weights of any other do not fit this plan.
    if (shapes := shapes_of(shape, dtype, formula, is_dynamic, formula.iters, threads)) is None:
        return None
    gain = Expected(shape[-1:]) if has_gains else None
    read = functools.partial(
        shapes.attempt, forward.read, weights=shapes.weights, reading=(shapes.hidden, shapes.gates, None)
    )
    return _Plan(
        shapes.sizes.tokens <= TILE,
        cpu_allocator(*shapes.streams),
        cpu_allocator(*shapes.hidden),
        cpu_allocator(*shapes.gates),
        read(0, None, gains=Gains(hidden=gain)),
        read(1, None, gains=Gains(update=gain, hidden=gain)),
        shapes.attempt(forward.write, 1, shapes.streams, gains=Gains(update=gain)),
        shapes.attempt(forward.write, 2, shapes.streams, gains=Gains(update=gain, second_update=gain)),
    )


@functools.lru_cache(maxsize=64)
def _scaling(shape: torch.Size, dtype: torch.dtype, threads: int) -> Attempt | None:
    if (shapes := shapes_of((*shape[:-1], 1, shape[-1]), dtype, NO_FORMULA, False, 0, threads)) is None:
        return None
    sections = in_order(source=(None, None, shapes.hidden, None, None), gains=Gains(update=Expected(shape[-1:])))
    return handles.checked(forward.scale, shapes.sizes, NO_FORMULA, (shapes.hidden, *sections))
