"""Euclidean projection onto the simplex: weights that sum to 1, and can be exactly 0."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mhc import options
from hf_mhc._upstream.torch import is_transformed
from hf_mhc.manifolds.base import Manifold, register_manifold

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
    return reserved + excess(values, reserved)


@dataclass(frozen=True)
class Simplex(Manifold):
    """Each new stream is a projected mix of the old ones, with at least `identity_floor` of its own."""

    identity_floor: float
    unit_sums = True

    def start(self, n: int) -> Tensor:
        return _START_GAP * torch.eye(n).flatten()

    def forward(self, logits: Tensor, n: int) -> Tensor:
        reserved = self._reserved(logits, n)
        return (reserved + excess(logits.unflatten(-1, (n, n)), reserved)).mT

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        n = grad.shape[-1]
        support = excess(logits.unflatten(-1, (n, n)), self._reserved(logits, n)) > 0
        mean = (grad.mT * support).sum(-1, keepdim=True) / _size(support)
        return ((grad.mT - mean) * support).flatten(-2)

    def _reserved(self, logits: Tensor, n: int) -> Tensor:
        return self.identity_floor * torch.eye(n, dtype=logits.dtype, device=logits.device)


def excess(values: Tensor, reserved: Tensor, revives: bool = False) -> Tensor:
    """What the projection of `values` gives each entry beyond the share that is `reserved` for it.

    If it `revives`, an entry at zero gets the gradient that it would have just above zero.
    """
    free = values.detach() - reserved
    # A common shift changes nothing, and large values would swallow the total.
    free = free - free.amax(-1, keepdim=True)
    total = 1 - reserved.sum(-1, keepdim=True)
    counts = torch.arange(1, free.shape[-1] + 1, device=free.device)
    # The candidate thresholds rise until the last entry of the support, and fall after it.
    threshold = ((free.sort(descending=True).values.cumsum(-1) - total) / counts).amax(-1, keepdim=True)
    result = (free - threshold).clamp(min=0)
    if not (values.requires_grad or is_transformed()):
        return result
    # The projection is piecewise linear. This term is 0, and has its slope.
    support, change = result > 0, (values - values.detach()).nan_to_num()
    change = change if revives else change * support
    return result + (change - support * change.sum(-1, keepdim=True) / _size(support))


def _size(support: Tensor) -> Tensor:
    return support.sum(-1, keepdim=True).clamp(min=1)


register_manifold("simplex", Simplex)
