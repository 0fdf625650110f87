"""The same kernels without gradients, by a short way.

Between two sublayers, the base's weights have flushed the caches, so each line of Python costs about a microsecond, and
in decoding they outweigh the kernel. So a layer's streams are checked once, and what their shape implies is cached.

Each step gives up unless every tensor is exactly as expected. The usual way then converts it, or says why not.
"""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_mhc.kernels.cpu import forward, pages
from hf_mhc.kernels.cpu.jobs import Kernel, Launch, Sizes, count_parts, prepare
from hf_mhc.kernels.cpu.vectors import TILE
from hf_mhc.kernels.types import Formula, Origin, Route, Source, Weights

_FLOAT, _PLAIN = torch.float32, frozenset((Tensor, nn.Parameter))
_describe, _is_contiguous, _address = (
    operator.attrgetter("shape", "dtype", "is_cpu"),
    Tensor.is_contiguous,
    Tensor.data_ptr,
)
_Description = tuple[tuple[int, ...], torch.dtype, bool]


class _Plan(NamedTuple):
    formula: Formula
    is_small: bool
    hidden: Tensor  # These two are never filled. `empty_like` is the quickest way to a new tensor.
    gates: Tensor
    both_gates: Any  # A ctypes array, for where nobody sees them, is quicker still.
    weights: list[_Description]
    update: list[_Description]
    update_and_weights: list[_Description]
    # By the number of writes that a read has applied.
    reads: tuple[Launch, ...]
    writes: tuple[Launch, ...]


class _Step(Origin):
    """A read, which knows where its source and gates lie."""

    __slots__ = ("addresses", "gates", "plan")
    has_short_way = True

    def __init__(self, plan: _Plan, source: Source, gates: Tensor, addresses: tuple[int, ...]) -> None:
        self.source, self.formula, self.backend = source, plan.formula, "cpu"
        self.plan, self.gates, self.addresses = plan, gates, addresses

    def read(self, gates: Tensor, update: Tensor, weights: Weights, formula: Formula) -> tuple[Tensor, Route] | None:
        """The layer's second read."""
        plan, source = self.plan, self.source
        if gates is not self.gates or source.update is not None or formula != plan.formula:
            return None
        found = _addresses((update,), plan.update)
        return found and _read(plan, Source(source.streams, gates, update), (*self.addresses, *found), weights)

    def write(self, gates: Tensor, update: Tensor) -> Tensor | None:
        if gates is not self.gates or not (found := _addresses((update,), self.plan.update)):
            return None
        return _write(self.plan, self.source.streams, *self.addresses, *found)


def read(streams: Tensor, weights: Weights, formula: Formula) -> tuple[Tensor, Route] | None:
    """A layer's first read."""
    plan = _plan(streams.shape, streams.dtype, formula, weights.phi is not None, torch.get_num_threads())
    if plan is None or type(streams) is not Tensor:
        return None
    streams = streams.contiguous()  # The first layer's are one embedding, expanded.
    return _read(plan, Source(streams), (address,), weights) if (address := streams.data_ptr()) else None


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
    if plan is None or type(streams) is not Tensor or not (found := _addresses(weights[0], plan.weights)):
        return ()
    streams = streams.contiguous()
    if not (source := streams.data_ptr()):
        return ()
    room, (function, pack), hidden = plan.both_gates(), plan.reads[0], torch.empty_like(plan.hidden)
    first_gates = ctypes.addressof(room)
    second_gates = first_gates + len(room) // 2
    function(pack(0, source, *found, hidden.data_ptr(), first_gates))

    first = sublayers[0](layer, hidden, call)
    if not (found := _addresses((first, *weights[1]), plan.update_and_weights)):
        return (first,)
    (function, pack), hidden, first_update = plan.reads[1], torch.empty_like(plan.hidden), found[0]
    function(pack(0, source, first_gates, *found, hidden.data_ptr(), second_gates))

    second = sublayers[1](layer, hidden, call)
    if not (found := _addresses((second,), plan.update)):
        return first, second
    return _write(plan, streams, source, first_gates, first_update, second_gates, *found)


def _read(plan: _Plan, source: Source, addresses: tuple[int, ...], weights: Weights) -> tuple[Tensor, Route] | None:
    if not (found := _addresses([each for each in weights if each is not None], plan.weights)):
        return None
    hidden, gates = torch.empty_like(plan.hidden), torch.empty_like(plan.gates)
    (function, pack), place = plan.reads[len(addresses) > 1], gates.data_ptr()
    function(pack(0, *addresses, *found, hidden.data_ptr(), place))
    return hidden, Route(source.streams, gates, _Step(plan, source, gates, (*addresses, place)))


def _write(plan: _Plan, streams: Tensor, *addresses: int) -> Tensor:
    out, (function, pack) = torch.empty_like(streams), plan.writes[len(addresses) > 3]
    if not plan.is_small:
        pages.prefer_huge(out)
    function(pack(out.data_ptr(), *addresses))
    return out


def _addresses(tensors: Sequence[Any], expected: list[_Description]) -> Any:
    is_expected = _PLAIN.issuperset(map(type, tensors)) and [*map(_describe, tensors)] == expected
    if is_expected and all(map(_is_contiguous, tensors)) and all(found := [*map(_address, tensors)]):
        return found
    return None


@functools.lru_cache(maxsize=64)
def _plan(shape: torch.Size, dtype: torch.dtype, formula: Formula, is_dynamic: bool, threads: int) -> _Plan | None:
    *tokens, n, width = shape
    count, logits = shape[:-2].numel(), n * n * (formula.iters > 0)
    if not count or dtype not in (_FLOAT, torch.bfloat16):
        return None

    def launch(kernel: Kernel, logits: int, writes: int, *others: bool) -> Launch:
        gate_counts = (gates.shape[-1] * (writes > index) for index in range(2))
        sizes = Sizes(count_parts(count, n * width, threads), count, n, width, is_bf16, logits, *gate_counts)
        return prepare(
            kernel, sizes, formula, [index <= 2 * writes for index in range(len(Source._fields))] + [*others]
        )

    def pattern(size: int, kind: torch.dtype) -> Tensor:
        # The cache must not hold on to much memory.
        return torch.empty((*tokens, size) if is_small else 1, dtype=kind, device="cpu").expand(*tokens, size)

    is_small, is_bf16 = count <= TILE, dtype is torch.bfloat16
    hidden, gates = pattern(width, dtype), pattern(2 * n + logits, _FLOAT)
    shapes: list[tuple[int, ...] | None] = [
        each if rows and exists else None
        for rows, alphas in ((2 * n, 2), (logits, 1))
        for each, exists in (((rows, n * width), is_dynamic), ((alphas,), is_dynamic), ((rows,), True))
    ]
    weights, update = [(each, _FLOAT, True) for each in shapes if each], [_describe(hidden)]
    reads = tuple(launch(forward.read, logits, writes, *map(bool, shapes), True, True) for writes in (0, 1))
    writes = tuple(launch(forward.write, 0, writes) for writes in (1, 2))
    both_gates = ctypes.c_char * (2 * gates.nbytes)
    return _Plan(formula, is_small, hidden, gates, both_gates, weights, update, update + weights, reads, writes)
