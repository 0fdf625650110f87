"""The same kernels without gradients, by a short way.

Between two sublayers, the base's weights have flushed the caches, so each line of Python costs about a microsecond, and
in decoding they outweigh the kernel. So a layer's streams are checked once, and what their shape implies is cached.

Each step returns None unless every tensor is exactly as expected. The usual way then converts it, or says why not.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_mhc.kernels.cpu import forward, pages
from hf_mhc.kernels.cpu.jobs import Kernel, Sizes, count_parts, on_threads, prepared
from hf_mhc.kernels.cpu.vectors import TILE
from hf_mhc.kernels.types import Formula, Origin, Reading, Route, Source, Weights

_FLOAT, _PLAIN, _NO_WRITE = torch.float32, (Tensor, nn.Parameter), (0, 0)
_Expected = tuple[tuple[int, ...], torch.dtype] | None


class _Launch(NamedTuple):
    function: Callable[[bytes], None]
    pack: Callable[..., bytes]
    constants: tuple[Any, ...]


class _Plan(NamedTuple):
    formula: Formula
    is_small: bool
    hidden: Tensor  # These two are never filled. `empty_like` is the quickest way to a new tensor.
    gates: Tensor
    update: tuple[_Expected]
    weights: tuple[_Expected, ...]
    # By the number of writes that a read has applied.
    reads: tuple[_Launch, ...]
    writes: tuple[_Launch, ...]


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
        is_second, out = self.source.update is not None, torch.empty_like(self.source.streams)
        if not self.plan.is_small:
            pages.prefer_huge(out)
        function, pack, constants = self.plan.writes[is_second]
        function(pack(0, 0, out.data_ptr(), *constants, *self.addresses, *found, *(() if is_second else _NO_WRITE)))
        return out


def read(streams: Tensor, weights: Weights, formula: Formula) -> tuple[Tensor, Route] | None:
    """A layer's first read."""
    plan = _plan(streams.shape, streams.dtype, formula, weights.phi is not None, torch.get_num_threads())
    if plan is None or type(streams) is not Tensor:
        return None
    streams = streams.contiguous()  # The first layer's are one embedding, expanded.
    return _read(plan, Source(streams), (address,), weights) if (address := streams.data_ptr()) else None


def _read(plan: _Plan, source: Source, addresses: tuple[int, ...], weights: Weights) -> tuple[Tensor, Route] | None:
    if not (found := _addresses(weights, plan.weights)):
        return None
    hidden, gates, is_second = torch.empty_like(plan.hidden), torch.empty_like(plan.gates), len(addresses) > 1
    function, pack, constants = plan.reads[is_second]
    unused, place = _NO_WRITE * (2 - is_second), gates.data_ptr()
    function(pack(0, 0, 0, *constants, *addresses, *unused, *found, hidden.data_ptr(), place, 0))
    return hidden, Route(source.streams, gates, _Step(plan, source, gates, (*addresses, place)))


def _addresses(tensors: tuple[Any, ...], expected: tuple[_Expected, ...]) -> Any:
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


@functools.lru_cache(maxsize=64)
def _plan(shape: torch.Size, dtype: torch.dtype, formula: Formula, is_dynamic: bool, threads: int) -> _Plan | None:
    *tokens, n, width = shape
    count, logits = shape[:-2].numel(), n * n * (formula.iters > 0)
    if not count or dtype not in (_FLOAT, torch.bfloat16):
        return None

    def launch(kernel: Kernel, tensors: int, logits: int, writes: int) -> _Launch:
        gate_counts = (gates.shape[-1] * (writes > index) for index in range(2))
        sizes = Sizes(count_parts(count, n * width, threads), count, n, width, is_bf16, logits, *gate_counts)
        function, pack = prepared(kernel, tensors, n, is_bf16)
        return _Launch(on_threads(function, sizes.parts), pack, (*sizes, *formula))

    def pattern(size: int, kind: torch.dtype) -> Tensor:
        # The cache must not hold on to much memory.
        return torch.empty((*tokens, size) if is_small else 1, dtype=kind, device="cpu").expand(*tokens, size)

    is_small, is_bf16 = count <= TILE, dtype is torch.bfloat16
    hidden, gates = pattern(width, dtype), pattern(2 * n + logits, _FLOAT)
    weights = tuple(
        (each, _FLOAT) if rows and exists else None
        for rows, alphas in ((2 * n, 2), (logits, 1))
        for each, exists in (((rows, n * width), is_dynamic), ((alphas,), is_dynamic), ((rows,), True))
    )
    in_a_read = sum(len(kind._fields) for kind in (Source, Weights, Reading))
    reads = tuple(launch(forward.read, in_a_read, logits, writes) for writes in (0, 1))
    writes = tuple(launch(forward.write, len(Source._fields), 0, writes) for writes in (1, 2))
    return _Plan(formula, is_small, hidden, gates, ((hidden.shape, dtype),), weights, reads, writes)
