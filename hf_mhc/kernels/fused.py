"""The ops through a backend's kernels, with their gradients.

The mixing is applied by the write but differentiated by the read: a write hands the gradient of its result back
unchanged, as that of `route.streams`. The read's backward pass then forms the streams' whole gradient in one sweep,
and a write need not keep the streams. A step recomputes its own, so a layer keeps only those that it was given.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_mhc.manifolds.base import Manifold
from hf_mhc.manifolds.sinkhorn import Sinkhorn
from hf_mhc.kernels import library
from hf_mhc.kernels.library import Maybe
from hf_mhc.kernels.types import Route, Weights


def read(route: Route, update: Maybe, weights: Weights, eps: float, manifold: Manifold) -> tuple[Tensor, Route]:
    """Read from `route.streams`, after writing `update` to them if there is one."""
    streams, backend = route.streams, route.backend
    source = (streams, None, None) if update is None else _source(route, update)
    tensors = (*source, *[w if w is None or w.dtype == torch.float32 else w.float() for w in weights])
    if torch.is_grad_enabled():
        streams, hidden, gates = _Read.apply(backend, eps, manifold, *tensors)
    else:
        streams, hidden, gates, _ = _read(backend, eps, manifold, False, *tensors)
    return hidden, Route(streams, gates, manifold.unit_sums, backend)


def write(route: Route, update: Tensor) -> Tensor:
    """The new streams."""
    function = _Write.apply if torch.is_grad_enabled() else library.write
    return function(route.backend, *_source(route, update), route.unit_sums)


def _source(route: Route, update: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    streams = route.streams
    return streams, route.gates, update if update.dtype == streams.dtype else update.to(streams.dtype)


def _read(backend: str, eps: float, manifold: Manifold, keep: bool, *tensors: Any) -> tuple[Any, ...]:
    streams, earlier, update, phi, alpha, bias, phi_res, alpha_res, bias_res = tensors
    iters = manifold.sinkhorn_iters if isinstance(manifold, Sinkhorn) else 0
    is_external = bias_res is not None and not iters
    written, hidden, gates, projection = library.read(
        backend, streams, earlier, update, manifold.unit_sums, phi, alpha, bias, phi_res, alpha_res, bias_res,
        eps, iters, phi is not None and (keep or is_external),
    )  # fmt: skip
    if is_external:
        n = streams.shape[-2]
        with torch.autocast(streams.device.type, enabled=False):
            mix = manifold.forward(_mixing_logits(gates, projection, alpha_res, bias_res), n)
        gates[..., 2 * n :] = mix.flatten(-2)
    return streams if written is None else written, hidden, gates, projection


def _mixing_logits(gates: Tensor, projection: Maybe, alpha_res: Tensor, bias_res: Tensor) -> Tensor:
    if projection is None:
        return bias_res.expand(*gates.shape[:-1], -1)
    return torch.addcmul(bias_res, alpha_res, projection[..., -1 - bias_res.shape[0] : -1])


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, streams: Tensor, gates: Tensor, update: Tensor, unit_sums: bool) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(gates, update)
        return library.write(backend, streams, gates, update, unit_sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        grad = grad.contiguous()
        grad_update, grad_gates = library.write_backward(ctx.backend, grad, *ctx.saved_tensors)
        return None, grad, grad_gates, grad_update, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, eps: float, manifold: Manifold, *tensors: Any) -> tuple[Tensor, ...]:
        streams, hidden, gates, projection = _read(backend, eps, manifold, True, *tensors)
        ctx.backend, ctx.manifold = backend, manifold
        ctx.save_for_backward(gates, projection, *tensors)
        return streams, hidden, gates

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_hidden: Tensor, grad_gates: Tensor) -> tuple[Maybe, ...]:
        gates, projection, streams, earlier, update, phi, alpha, _, phi_res, alpha_res, bias_res = ctx.saved_tensors
        needs = Weights(*ctx.needs_input_grad[6:])
        n, width = streams.shape[-2:]
        shared = (ctx.backend, streams, earlier, update, ctx.manifold.unit_sums, gates, grad, grad_hidden)

        # The derivatives of sigmoid(z) and 2 sigmoid(z), from their values. A single stream's `pre` is 1, and has none.
        grad_gates = grad_gates + library.gate_gradients(*shared)
        pre, post = gates[..., :n], gates[..., n : 2 * n]
        parts = [grad_gates[..., :n] * pre * (1 - pre), grad_gates[..., n : 2 * n] * post * (1 - post / 2)]
        if bias_res is not None:
            logits, grad_mix = _mixing_logits(gates, projection, alpha_res, bias_res), grad_gates[..., 2 * n :]
            if isinstance(ctx.manifold, Sinkhorn):
                parts.append(library.sinkhorn_backward(ctx.backend, logits, grad_mix, n, ctx.manifold.sinkhorn_iters))
            else:
                with torch.autocast(streams.device.type, enabled=False):
                    parts.append(ctx.manifold.backward(logits, grad_mix.unflatten(-1, (n, n))))
        grad_z = torch.cat(parts, -1)

        grad_projection: Any = None
        by_alpha: Any = None
        by_bias: Any = None
        if projection is not None:
            gains = [alpha.repeat_interleave(n)] + ([] if phi_res is None else [alpha_res.expand(phi_res.shape[0])])
            gain, inverse_rms, products = torch.cat(gains), projection[..., -1:], grad_z * projection[..., :-1]
            through_rms = (products * gain).sum(-1, keepdim=True) * inverse_rms / (-n * width)
            grad_projection = torch.cat([grad_z * gain, through_rms], -1) * inverse_rms
            if needs.alpha or needs.alpha_res:
                by_alpha = products.reshape(-1, products.shape[-1]).sum(0)
        if needs.bias or needs.bias_res:
            by_bias = grad_z.reshape(-1, grad_z.shape[-1]).sum(0)

        for_source, for_phi = any(ctx.needs_input_grad[3:6]), bool(needs.phi or needs.phi_res)
        by_phi: Any
        *of_source, by_phi = (
            library.read_backward(*shared, phi, phi_res, grad_projection, for_source, for_phi)
            if for_source or for_phi
            else (None,) * 4
        )
        return (
            *(None, None, None),
            *of_source,
            by_phi[: 2 * n] if needs.phi else None,
            by_alpha[: 2 * n].view(2, n).sum(1) if needs.alpha else None,
            by_bias[: 2 * n] if needs.bias else None,
            by_phi[2 * n :] if needs.phi_res else None,
            by_alpha[2 * n :].sum(0, keepdim=True) if needs.alpha_res else None,
            by_bias[2 * n :] if needs.bias_res else None,
        )
