"""The four operations of a training step, with their allocations and checks planned once for each shape.

Each is as in `hf_mhc.kernels.library`, but returns None unless every tensor is exactly as expected. The library then
converts it, or says why not. In a narrow model, its checks take more than half as long as the kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_mhc._upstream.torch import cpu_allocator
from hf_mhc.kernels.cpu import NO_FORMULA, backward, forward, pages
from hf_mhc.kernels.cpu.handles import Attempt, Expected
from hf_mhc.kernels.cpu.shapes import Shapes, shapes_of
from hf_mhc.kernels.types import Downstream, Formula, Needs, Reading, Source, Weights

# What makes each result, and the kernel.
_Plan = tuple[list[Callable[[], Any]], Attempt]


def read(source: Source, weights: Weights, formula: Formula, keeps: bool) -> Reading | None:
    if (shapes := _of_read(source, weights, formula)) is None:
        return None
    makers, attempt = _plan_read(shapes, source.update is not None, keeps)
    out = Reading._make([make() for make in makers])
    return out if attempt(*source, *weights, *out) else None


def write(source: Source, formula: Formula) -> Tensor | None:
    if (shapes := _of_write(source.streams, source.gates, formula)) is None:
        return None
    [make], attempt = _plan_write(shapes, 1 + (source.second_update is not None))
    pages.prefer_huge(out := make())
    return out if attempt(out, *source) else None


def write_backward(grad: Tensor, gates: Tensor, update: Tensor) -> tuple[Tensor, Tensor] | None:
    if (shapes := _of_write(grad, gates, NO_FORMULA)) is None:
        return None
    (make_gates, make_update), attempt = _plan_write_backward(shapes)
    out = make_gates(), make_update()
    return out if attempt(grad, gates, update, *out) else None


def read_backward(
    source: Source, weights: Weights, formula: Formula, downstream: Downstream, needs: Needs
) -> tuple[Tensor | None, ...] | None:
    if (shapes := _of_read(source, weights, formula)) is None:
        return None
    makers, attempt = _plan_read_backward(shapes, source.update is not None, needs)
    by_part, *out = [make() for make in makers]
    pages.prefer_huge(out[0])
    return tuple(out) if attempt(by_part, *source, *weights, *downstream, *out) else None


def _of_read(source: Source, weights: Weights, formula: Formula) -> Shapes | None:
    streams, logits = source.streams, 0 if weights.bias_res is None else weights.bias_res.shape[0]
    return shapes_of(streams.shape, streams.dtype, formula, weights.phi is not None, logits, torch.get_num_threads())


def _of_write(streams: Tensor, gates: Tensor | None, formula: Formula) -> Shapes | None:
    shape = streams.shape
    mixes = gates is not None and gates.shape[-1] != 2 * shape[-2]
    return shapes_of(shape, streams.dtype, formula, False, mixes * shape[-2] ** 2, torch.get_num_threads())


@functools.lru_cache(maxsize=64)
def _plan_read(shapes: Shapes, writes: int, keeps: bool) -> _Plan:
    out = shapes.hidden, shapes.gates, shapes.projection if keeps else None
    return _makers(*out), shapes.attempt(forward.read, writes, None, weights=shapes.weights, reading=out)


@functools.lru_cache(maxsize=64)
def _plan_write(shapes: Shapes, writes: int) -> _Plan:
    return _makers(shapes.streams), shapes.attempt(forward.write, writes, shapes.streams)


@functools.lru_cache(maxsize=64)
def _plan_write_backward(shapes: Shapes) -> _Plan:
    out = shapes.gates, shapes.hidden
    return _makers(*out), shapes.attempt(backward.write_backward, 1, None, by_source=(None, *out, None, None))


@functools.lru_cache(maxsize=64)
def _plan_read_backward(shapes: Shapes, writes: int, needs: Needs) -> _Plan:
    by_part = Expected(backward.room_for_parts(shapes.sizes))
    downstream = shapes.gates, shapes.projection, shapes.streams, shapes.hidden, shapes.gates, shapes.grad_logits
    by_source = [each if needs.source else None for each in shapes.source(writes)]
    by_weights = [each if needs.phi or index % 3 else None for index, each in enumerate(shapes.weights)]
    sections = {"weights": shapes.weights, "downstream": downstream, "by_source": by_source, "by_weights": by_weights}
    attempt = shapes.attempt(backward.read_backward, writes, by_part, **sections)
    return _makers(by_part, *by_source[:3], *by_weights), attempt


def _makers(*results: Expected | None) -> list[Callable[[], Any]]:
    return [cpu_allocator(*each) if each else lambda: None for each in results]
