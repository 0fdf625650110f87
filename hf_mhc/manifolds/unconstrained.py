"""Any matrix, as in the original hyper-connections: a control for studies of stability."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mhc.manifolds.base import Manifold, register_manifold


@dataclass(frozen=True)
class Unconstrained(Manifold):
    has_temperature = False
    # Nothing damps a step, and its effect compounds over depth. At the full rates, SmolLM2 diverges.
    rate_factor = 0.1

    def start(self, n: int) -> Tensor:
        return torch.eye(n).flatten()

    def forward(self, logits: Tensor, n: int) -> Tensor:
        return logits.unflatten(-1, (n, n))

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        return grad.flatten(-2)


register_manifold("unconstrained", Unconstrained)
