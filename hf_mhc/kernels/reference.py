"""The kernels in plain PyTorch, written to read like the formulas in docs/method.md.

Autograd would keep copies of the streams in fp32. `made_again` lets it keep none, and changes no bit.
"""

import torch
from torch import Tensor

from hf_mhc.kernels.recompute import made_again
from hf_mhc.kernels.types import Formula, Weights
from hf_mhc.manifolds.base import Manifold


def read(streams: Tensor, weights: Weights, formula: Formula, manifold: Manifold) -> tuple[Tensor, Tensor]:
    """The sublayer's input `pre @ X`, and the gates."""
    x, n = widen(streams), streams.shape[-2]
    with without_autocast(streams), made_again(x, widen, streams):
        flat = x.flatten(-2)
        inverse_rms = _inverse_rms(flat, formula)

        def logits(phi: Tensor | None, alpha: Tensor | None, bias: Tensor) -> Tensor:
            if alpha is None:
                return bias.to(x.dtype).expand(*flat.shape[:-1], -1)
            alpha = alpha.repeat_interleave(len(bias) // len(alpha))
            if phi is None:
                assert weights.projected is not None
                return alpha * weights.projected + bias
            return alpha * (flat @ phi.to(x.dtype).T) * inverse_rms + bias

        z = logits(weights.phi, weights.alpha, weights.bias)
        pre = torch.ones_like(z[..., :n]) if formula.reads_whole else torch.sigmoid(z[..., :n]) + formula.pre_eps
        gates = [pre, formula.post_scale * torch.sigmoid(z[..., n:]) + formula.post_eps]
        if weights.bias_res is not None:
            gates.append(manifold(logits(weights.phi_res, weights.alpha_res, weights.bias_res), n).flatten(-2))
        return (pre.unsqueeze(-2) @ x).squeeze(-2).to(streams.dtype), torch.cat(gates, -1)


def project_for_later(streams: Tensor, weights: Weights, formula: Formula) -> Tensor | None:
    """In a grouped layer's first read: `phi @ vec(X) / rms(X)` for each of the later ones."""
    if weights.phi_res is None or weights.bias_res is not None:
        return None
    x = widen(streams)
    with without_autocast(streams), made_again(x, widen, streams):
        return x.flatten(-2) @ weights.phi_res.to(x.dtype).T * _inverse_rms(x.flatten(-2), formula)


def _inverse_rms(flat: Tensor, formula: Formula) -> Tensor:
    return torch.rsqrt(flat.square().mean(-1, keepdim=True) + formula.eps)


def mix(streams: Tensor, gates: Tensor, formula: Formula) -> Tensor:
    """`H_res @ X`, in fp32 or wider."""
    x, n = widen(streams), streams.shape[-2]
    if gates.shape[-1] == 2 * n:
        return x

    def origin(x: Tensor) -> Tensor | int:
        # Where H_res has unit row sums, any origin cancels. Taking a stream keeps equal streams equal to the bit.
        return x[..., :1, :] if formula.unit_sums else 0

    base = origin(x)
    moved = x - base
    with without_autocast(streams), made_again(moved, lambda kept: widen(kept) - origin(widen(kept)), streams):
        return base + gates[..., 2 * n :].unflatten(-1, (n, n)).mT @ moved


def write(streams: Tensor, gates: Tensor, update: Tensor, formula: Formula) -> Tensor:
    """The new streams, `H_res @ X + outer(post, update)`."""
    n = streams.shape[-2]
    return (mix(streams, gates, formula) + gates[..., n : 2 * n, None] * update.unsqueeze(-2)).to(streams.dtype)


def norm_streams(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The first step of a gated read: each stream by its own RMS."""
    x = widen(streams)
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (1 + weight)).to(streams.dtype)


def gated_mean(streams: Tensor, logits: Tensor) -> Tensor:
    """The last step of a gated read, which has a gate for each channel of each stream."""
    return (widen(logits).sigmoid() * streams).mean(-2).to(streams.dtype)


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
