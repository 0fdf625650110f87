"""Exactly doubly stochastic matrices, as a softmax over all permutation matrices (mHC-lite, arXiv 2601.05732)."""

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_exporting
from hf_mhc.manifolds.base import Manifold, register_manifold


@dataclass(frozen=True)
class Permutations(Manifold):
    unit_sums = True
    most_streams = 5

    def start(self, n: int) -> Tensor:
        # The identity comes first. Its share gives a diagonal of about 0.7, as Sinkhorn's start has.
        logits = torch.zeros(math.factorial(n))
        logits[0] = math.log(len(logits)) + 0.5
        return logits

    def forward(self, logits: Tensor, n: int) -> Tensor:
        return (logits.softmax(-1) @ _vertices(n, logits.device, logits.dtype)).unflatten(-1, (n, n))

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        shares = logits.softmax(-1)
        grad_shares = grad.flatten(-2) @ _vertices(grad.shape[-1], logits.device, logits.dtype).T
        return shares * (grad_shares - (shares * grad_shares).sum(-1, keepdim=True))


@torch.compiler.assume_constant_result
def _vertices(n: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    # An exporter's tensor has no values, and must not be kept.
    return (_stored_vertices.__wrapped__ if is_exporting() else _stored_vertices)(n, device, dtype)


@functools.cache
def _stored_vertices(n: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    rows = [[float(to == column) for to in order for column in range(n)] for order in itertools.permutations(range(n))]
    return torch.tensor(rows, device=device, dtype=dtype)


register_manifold("permutations", Permutations)
