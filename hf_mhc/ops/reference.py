"""The ops in plain PyTorch, written to read like the formulas in docs/method.md."""

import torch
from torch import Tensor

from hf_mhc.manifolds.sinkhorn import sinkhorn
from hf_mhc.ops.types import Route, Weights


def read(streams: Tensor, weights: Weights, eps: float, iters: int) -> tuple[Tensor, Route]:
    """The sublayer's input `pre @ X`, and the route by which its output returns to the streams."""
    n = streams.shape[-2]
    with torch.autocast(streams.device.type, enabled=False):
        x = _widen(streams)
        phi, alpha, bias, phi_res, alpha_res, bias_res = (weight.to(x.dtype) for weight in weights)
        flat = x.flatten(-2)
        inverse_rms = torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
        z = alpha.repeat_interleave(n) * (flat @ phi.T) * inverse_rms + bias
        z_res = alpha_res * (flat @ phi_res.T) * inverse_rms + bias_res

        # A sigmoid cannot reach 1, so a single stream is read whole.
        pre = torch.sigmoid(z[..., :n]) if n > 1 else torch.ones_like(z[..., :n])
        post = 2 * torch.sigmoid(z[..., n:])
        mix = sinkhorn(z_res.unflatten(-1, (n, n)), iters)
        sublayer_input = (pre.unsqueeze(-2) @ x).squeeze(-2)
    return sublayer_input.to(streams.dtype), Route(streams, post, mix)


def write(route: Route, update: Tensor) -> Tensor:
    """The new streams, `H_res @ X + outer(post, update)`."""
    streams, post, mix = route.streams, route.post, route.mix
    with torch.autocast(streams.device.type, enabled=False):
        x = _widen(streams)
        identity = torch.eye(mix.shape[-1], dtype=mix.dtype, device=mix.device)
        # As rows of H_res sum to 1, this is H_res @ X. Mixing differences leaves equal streams equal to the bit.
        mixed = x + (mix.mT - identity) @ (x - x[..., :1, :])
        written = mixed + post.unsqueeze(-1) * update.unsqueeze(-2)
    return written.to(torch.promote_types(streams.dtype, update.dtype))


def step(route: Route, update: Tensor, weights: Weights, eps: float, iters: int) -> tuple[Tensor, Route]:
    """One sublayer's write, then the next one's read."""
    return read(write(route, update), weights, eps, iters)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
