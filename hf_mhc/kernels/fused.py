"""The autograd functions around the kernels.

A write applies the mixing, but the read before it differentiates that: the write hands the gradient of its result to
the route's skip unchanged. The read's backward pass then forms the streams' whole gradient in one sweep. A layer's
second read applies the first write on the fly, so the streams are written once a layer, and kept once.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hf_mhc._upstream.torch import apply_function, has_saved_tensor_hooks, is_watched
from hf_mhc.core.mhc_manifolds import Manifold
from hf_mhc.core.mhc_reference import Formula, ReadInputs, Route, StreamsAndWrites, Unwritten, Weights, without_autocast
from hf_mhc.kernels import ops, recompute, reference
from hf_mhc.kernels.types import Downstream, Needs

_Gradients = tuple[Tensor | None, ...]


# Where each input of `_Read` is among its arguments.
_INDEX = {
    name: index for index, name in enumerate(("settings", "skip", *StreamsAndWrites._fields[:3], *Weights._fields))
}
_SOURCE_INDICES = slice(_INDEX["skip"], _INDEX["update"] + 1)


class _Settings(NamedTuple):
    backend: str
    formula: Formula
    manifold: Manifold


def read(
    state: Tensor | Unwritten, weights: Weights, formula: Formula, manifold: Manifold, backend: str
) -> tuple[Tensor, Route]:
    """Return the sublayer's input, and the route by which its output returns to the streams."""
    if isinstance(state, Tensor):
        source, skip = StreamsAndWrites(state), None
    else:
        source, skip = _with_write(state), state.route.skip
        # The kernels apply two writes at most, and the one after this read is the second.
        if source.second_update is not None:
            source, skip = StreamsAndWrites(write(state)), None
    if torch.is_grad_enabled():
        if torch.compiler.is_compiling():
            # With `dynamic=True` the constants are symbols, on which the compiler fails inside an autograd function.
            formula = Formula._make([guard_scalar(each) for each in formula])
        settings = _Settings(backend, formula, manifold)
        skip, hidden, gates, *later = apply_function(_Read)(settings, skip, *source[:3], *weights)
        recompute.register_recomputation(hidden, source.streams)
        return hidden, Route(skip, gates, ReadInputs(source, formula, backend), *later)
    hidden, gates, _, for_later = _read(backend, source, weights, formula, manifold, False)
    return hidden, Route(source.streams, gates, ReadInputs(source, formula, backend), for_later)


def write(state: Unwritten) -> Tensor:
    """Return the streams after the sublayer."""
    source = _with_write(state)
    skip, _, origin, _ = state.route
    backend, formula = origin.backend, origin.formula
    if not torch.is_grad_enabled():
        return ops.write(backend, source, formula)
    # torch.compile refuses an autograd function that gets the same tensor as two of its arguments.
    skip = skip.view_as(skip) if skip is source.streams else skip
    # Activation checkpointing stops its recomputation once the last tensor is saved, and a function saves only after
    # its `forward`. Launching after the function therefore spares a layer's last write from being repeated.
    saves_first = not is_watched() and has_saved_tensor_hooks() and type(skip) is Tensor
    written = apply_function(_Write)(backend, None if saves_first else formula, skip, *source)
    if saves_first:
        with torch.no_grad():
            written.data = ops.write(backend, source, formula)
    recompute.note_how_to_recompute(written, ReadInputs(source, formula, backend))
    return written


def update_dtype(streams: Tensor) -> torch.dtype:
    """Return the dtype that sublayers give under the present autocast, if the kernels take it, or else the streams'."""
    device = "cuda" if streams.is_cuda else "cpu"
    if streams.dtype is not torch.float32 or not torch.is_autocast_enabled(device):
        return streams.dtype
    dtype = torch.get_autocast_dtype(device)
    return dtype if dtype is torch.bfloat16 or (dtype is torch.float16 and device == "cuda") else streams.dtype


def _with_write(state: Unwritten) -> StreamsAndWrites:
    """Return what the read saw, with the write that follows it."""
    route, update = state
    streams, gates, first_update, _, _ = route.origin.source
    if update.dtype is not streams.dtype and update.dtype is not update_dtype(streams):
        update = update.to(streams.dtype)
    if first_update is None:
        return StreamsAndWrites(streams, route.gates, update)
    return StreamsAndWrites(streams, gates, first_update, route.gates, update)


def _read(
    backend: str, source: StreamsAndWrites, weights: Weights, formula: Formula, manifold: Manifold, keeps: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return the fields of a `Reading`, with the mixing matrix filled in for any manifold."""
    if weights.bias_res is None or formula.iters:
        return ops.read(backend, source, weights, formula, keeps)
    # The kernels know only Sinkhorn, so any other manifold runs in PyTorch, on the logits that they have projected.
    n = source.streams.shape[-2]
    hidden, gates, projection, _ = ops.read(backend, source, weights, formula, True)
    with without_autocast(gates):
        mix = manifold.forward(_mixing_logits(gates, projection, weights.alpha_res, weights.bias_res), n)
    gates[..., 2 * n :] = mix.flatten(-2)
    return hidden, gates, projection, None


def _mixing_logits(gates: Tensor, projection: Tensor | None, alpha: Tensor | None, bias: Tensor) -> Tensor:
    if projection is None or alpha is None:
        return bias.expand(*gates.shape[:-1], -1)
    return torch.addcmul(bias, alpha, projection[..., -1 - len(bias) : -1])


class _Write(torch.autograd.Function):
    """Writes the streams. Its backward pass hands their gradient to `skip` unchanged, as the module describes."""

    @staticmethod
    def forward(ctx: Any, backend: str, formula: Formula | None, skip: Tensor, *tensors: Any) -> Tensor:
        """Without a formula, return a stand-in of the right shape, to which the caller gives its data."""
        source = StreamsAndWrites(*tensors)
        ctx.backend, ctx.is_second = backend, source.second_update is not None
        ctx.save_for_backward(*(source[3:] if ctx.is_second else source[1:3]))
        if formula is None:
            return skip.new_empty_strided(skip.shape, (0,) * skip.ndim)
        return ops.write(backend, source, formula)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        grad = grad.contiguous()
        gates, update = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradients = _differentiable_write_gradients(grad, gates, update)
        else:
            gradients = ops.write_backward(ctx.backend, grad, gates, update)
        if ctx.is_second:
            return None, None, grad, None, None, None, *gradients
        return None, None, grad, None, *gradients, None, None


class _Read(torch.autograd.Function):
    """Reads the streams, and returns the route's skip, the sublayer's input, the gates and any later projection."""

    @staticmethod
    def forward(ctx: Any, settings: _Settings, skip: Tensor | None, *tensors: Any) -> tuple[Tensor, ...]:
        source, weights = StreamsAndWrites(*tensors[:3]), Weights(*tensors[3:])
        backend, formula, manifold = settings
        hidden, gates, projection, later = _read(backend, source, weights, formula, manifold, True)
        ctx.settings = settings
        ctx.save_for_backward(*tensors, gates, projection)
        return source.streams.view_as(source.streams), hidden, gates, *(() if later is None else (later,))

    @staticmethod
    def backward(ctx: Any, grad_mixed: Tensor, grad_hidden: Tensor, grad_gates: Tensor, *others: Tensor) -> _Gradients:
        *tensors, gates, projection = ctx.saved_tensors
        source, weights = StreamsAndWrites(*tensors[:3]), Weights(*tensors[3:])
        grad_later = others[0] if others else None
        wanted = ctx.needs_input_grad
        downstream = Downstream(gates, projection, grad_mixed, grad_hidden, grad_gates, grad_later)
        # With `create_graph=True`, the gradients must have gradients of their own.
        if torch.is_grad_enabled():
            grad_streams, *rest = _differentiable_read_gradients(ctx.settings, source, weights, downstream)
        else:
            wants_phi = wanted[_INDEX["phi"]] or wanted[_INDEX["phi_res"]] or wanted[_INDEX["phi_later"]]
            needs = Needs(any(wanted[_SOURCE_INDICES]), bool(wants_phi))
            grad_streams, *rest = _read_gradients(ctx.settings, source, weights, downstream, needs)
        # After a write, the streams' gradient goes back through the skip, to the read that differentiates the mixing.
        return (None, None, grad_streams, *rest) if source.update is None else (None, grad_streams, None, *rest)


def _read_gradients(
    settings: _Settings, source: StreamsAndWrites, weights: Weights, downstream: Downstream, needs: Needs
) -> _Gradients:
    """Return a read's gradients from the kernels, in the order of `Gradients`."""
    backend, formula, manifold = settings
    if weights.bias_res is not None and not formula.iters:
        n = source.streams.shape[-2]
        gates, projection, grad_mixed, grad_hidden, grad_gates, _ = downstream
        grad_mix = ops.mixing_gradient(backend, source, formula, grad_mixed)
        with without_autocast(grad_mix):
            grad_mix = grad_mix + grad_gates[..., 2 * n :].unflatten(-1, (n, n))
            logits = _mixing_logits(gates, projection, weights.alpha_res, weights.bias_res)
            grad_logits = manifold.backward(logits, grad_mix)
        downstream = Downstream(gates, projection, grad_mixed, grad_hidden, grad_gates, grad_logits)
    return ops.read_backward(backend, source, weights, formula, downstream, needs)


def _differentiable_write_gradients(grad: Tensor, gates: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `ops.write_backward` does, from PyTorch operations that have second derivatives."""
    n, wide = grad.shape[-2], grad.float()
    grad_post = (wide * update.unsqueeze(-2)).sum(-1)
    grad_update = (wide * gates[..., n : 2 * n, None]).sum(-2).to(update.dtype)
    return torch.nn.functional.pad(grad_post, (n, gates.shape[-1] - 2 * n)), grad_update


def _differentiable_read_gradients(
    settings: _Settings, source: StreamsAndWrites, weights: Weights, downstream: Downstream
) -> _Gradients:
    """Return what `_read_gradients` does, from the reference, which has second derivatives."""
    _, formula, manifold = settings
    streams, gates, update, _, _ = source
    if gates is not None and update is not None:
        streams = reference.write(streams, gates, update, formula)
    # A view has its own autograd node, so the gradients below leave out any other use of the same weight.
    streams = streams.view_as(streams).requires_grad_()
    weights = Weights._make(x if x is None else x.view_as(x).requires_grad_() for x in weights)
    hidden, new_gates = reference.read(streams, weights, formula, manifold)
    outputs = [reference.mix(streams, new_gates, formula).to(streams.dtype), hidden, new_gates]
    if (later := reference.project_for_later(streams, weights, formula)) is not None:
        outputs.append(later)
    directions = [each for each in downstream[2:] if each is not None]
    inputs = (streams, *weights)
    present = [each for each in inputs if each is not None]
    found = iter(torch.autograd.grad(outputs, present, directions, create_graph=True, materialize_grads=True))
    grad_streams, *grad_weights = (each if each is None else next(found) for each in inputs)
    if gates is None or update is None:
        return grad_streams, None, None, *grad_weights
    return grad_streams, *_differentiable_write_gradients(grad_streams, gates, update), *grad_weights  # type: ignore[arg-type]
