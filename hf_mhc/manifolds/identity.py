"""No mixing: H_res is the identity, and has no parameters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mhc.manifolds.base import Manifold, register_manifold


@dataclass(frozen=True)
class Identity(Manifold):
    """Given no logits, the kernels skip the mixing and never ask for the matrix."""

    unit_sums = True
    has_temperature = False

    def start(self, n: int) -> Tensor:
        return torch.empty(0)

    def forward(self, logits: Tensor, n: int) -> Tensor:
        return torch.eye(n).to(logits).expand(*logits.shape[:-1], n, n)


register_manifold("identity", Identity)
