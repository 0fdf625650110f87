"""Euclidean projection onto the simplex: weights that sum to 1, and can be exactly 0."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_mhc import options
from hf_mhc.manifolds.base import Manifold

_START_GAP = 0.6  # At a gap of 1, the projection is a vertex, and has no gradient.


def simplex(logits: Tensor, temperature: float = 1.0, floor: float = 0.0) -> Tensor:
    """The point of the simplex nearest to `logits / temperature`, among those whose last entry is at least `floor`.

    It works along the last axis, and the result is fp32 or wider. The gradient is analytic.
    """
    options.validate({"mixing_temperature": temperature, "identity_floor": floor})
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"simplex needs logits of shape [..., k], with k of 1 or more, not {list(logits.shape)}.")
    values = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    reserved = torch.nn.functional.pad(values.new_full((1,), floor), (values.shape[-1] - 1, 0))
    return reserved + Excess.apply(values, reserved)


@dataclass(frozen=True)
class Simplex(Manifold):
    """Each new stream is a projected mix of the old ones, with at least `floor` of its own."""

    floor: float

    def start(self, n: int) -> Tensor:
        return _START_GAP * torch.eye(n).flatten()

    def forward(self, logits: Tensor, n: int) -> Tensor:
        reserved = self._reserved(logits, n)
        return (reserved + excess(logits.unflatten(-1, (n, n)), reserved)).mT

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        n = grad.shape[-1]
        support = excess(logits.unflatten(-1, (n, n)), self._reserved(logits, n)) > 0
        return (centred(grad.mT, support) * support).flatten(-2)

    def _reserved(self, logits: Tensor, n: int) -> Tensor:
        return self.floor * torch.eye(n, dtype=logits.dtype, device=logits.device)


def excess(values: Tensor, reserved: Tensor) -> Tensor:
    """What the projection of `values` gives each entry beyond the share that is `reserved` for it."""
    free = values - reserved
    # A common shift changes nothing, and large values would swallow the total.
    free = free - free.amax(-1, keepdim=True)
    total = 1 - reserved.sum(-1, keepdim=True)
    counts = torch.arange(1, free.shape[-1] + 1, device=free.device)
    # The candidate thresholds rise until the last entry of the support, and fall after it.
    threshold = ((free.sort(descending=True).values.cumsum(-1) - total) / counts).amax(-1, keepdim=True)
    return (free - threshold).clamp(min=0)


def centred(grad: Tensor, support: Tensor) -> Tensor:
    """`grad` less its mean over the support. On the support, that is the projection's gradient."""
    return grad - (grad * support).sum(-1, keepdim=True) / support.sum(-1, keepdim=True).clamp(min=1)


class Excess(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, reserved: Tensor) -> Tensor:
        result = excess(values, reserved)
        ctx.save_for_backward(result > 0)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (support,) = ctx.saved_tensors
        return centred(grad, support) * support, None
