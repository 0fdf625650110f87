"""The ops in plain PyTorch, written to read like the formulas in docs/method.md."""

import torch
from torch import Tensor

from hf_mhc.manifolds.base import Manifold
from hf_mhc.kernels.types import Route, Weights


def read(streams: Tensor, weights: Weights, eps: float, manifold: Manifold) -> tuple[Tensor, Route]:
    """The sublayer's input `pre @ X`, and the route by which its output returns to the streams."""
    n = streams.shape[-2]
    with _without_autocast(streams):
        x = _widen(streams)
        flat = x.flatten(-2)
        inverse_rms = torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)

        def logits(phi: Tensor | None, alpha: Tensor | None, bias: Tensor) -> Tensor:
            if phi is None or alpha is None:
                return bias.to(x.dtype).expand(*flat.shape[:-1], -1)
            return alpha.repeat_interleave(len(bias) // len(alpha)) * (flat @ phi.to(x.dtype).T) * inverse_rms + bias

        z = logits(weights.phi, weights.alpha, weights.bias)
        # A sigmoid cannot reach 1, so a single stream is read whole.
        pre = torch.sigmoid(z[..., :n]) if n > 1 else torch.ones_like(z[..., :n])
        gates = [pre, 2 * torch.sigmoid(z[..., n:])]
        if weights.bias_res is not None:
            gates.append(manifold(logits(weights.phi_res, weights.alpha_res, weights.bias_res), n).flatten(-2))
        sublayer_input = (pre.unsqueeze(-2) @ x).squeeze(-2)
        return sublayer_input.to(streams.dtype), Route(streams, torch.cat(gates, -1), manifold.unit_sums, "reference")


def write(route: Route, update: Tensor) -> Tensor:
    """The new streams, `H_res @ X + outer(post, update)`."""
    with _without_autocast(update):
        x, mix = _widen(route.streams), route.mix
        if mix is not None:
            # Where H_res has unit row sums, any origin cancels. Taking a stream keeps equal streams equal to the bit.
            origin = x[..., :1, :] if route.unit_sums else 0
            x = origin + mix.mT @ (x - origin)
        written = x + route.post.unsqueeze(-1) * update.unsqueeze(-2)
    return written.to(route.streams.dtype)


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
