"""Approximately doubly stochastic matrices, by Sinkhorn-Knopp iteration."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_mhc import options
from hf_mhc.manifolds.base import Manifold, register_manifold

_ROW, _COLUMN = -1, -2


def sinkhorn(logits: Tensor, iters: int = 20) -> Tensor:
    """Normalise `exp(logits)`, of shape `[..., n, n]`, by `iters` rounds of rows and then columns.

    Columns sum to 1, and row sums approach 1 with the rounds. The result is fp32 or wider. The backward pass
    keeps only `logits`, and gives the exact gradient of the truncated iteration.
    """
    options.validate({"sinkhorn_iters": iters})
    if logits.ndim < 2 or logits.shape[-1] != logits.shape[-2]:
        raise ValueError(f"sinkhorn needs square matrices [..., n, n], not the shape {list(logits.shape)}.")
    return Sinkhorn(iters)(logits.flatten(-2), logits.shape[-1])


@dataclass(frozen=True)
class Sinkhorn(Manifold):
    sinkhorn_iters: int
    mixing_init: float | None = field(default=None, kw_only=True)
    unit_sums = True

    def start(self, n: int) -> Tensor:
        # Far from saturation, where the matrix would never learn.
        return (2.0 if self.mixing_init is None else self.mixing_init) * torch.eye(n).flatten()

    def forward(self, logits: Tensor, n: int) -> Tensor:
        _, matrix = _first_round(logits.unflatten(-1, (n, n)))
        for _axis, _sums, normalised in _later_rounds(matrix, self.sinkhorn_iters - 1):
            matrix = normalised
        return matrix

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        log_rows, first = _first_round(logits.reshape_as(grad))
        for axis, sums, matrix in reversed(list(_later_rounds(first, self.sinkhorn_iters - 1))):
            grad = (grad - (grad * matrix).sum(axis, keepdim=True)) / sums
        grad = first * (grad - (grad * first).sum(_COLUMN, keepdim=True))
        return (grad - log_rows.exp() * grad.sum(_ROW, keepdim=True)).flatten(-2)


@dataclass(frozen=True)
class SinkhornWithEps(Sinkhorn):
    """As models with hyper-connections of their own have it: an epsilon in the first matrix, and in every sum."""

    eps: float
    unit_sums = False

    def forward(self, logits: Tensor, n: int) -> Tensor:
        matrix = logits.unflatten(-1, (n, n)).softmax(_ROW) + self.eps
        for axis in (_COLUMN, *(_ROW, _COLUMN) * (self.sinkhorn_iters - 1)):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + self.eps)
        return matrix

    backward = Manifold.backward


def _first_round(logits: Tensor) -> tuple[Tensor, Tensor]:
    # In the log domain no column can underflow. Afterwards every sum is at least 1 / n^2, so division is safe.
    log_rows = logits.log_softmax(_ROW)
    return log_rows, log_rows.softmax(_COLUMN)


def _later_rounds(matrix: Tensor, rounds: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    for axis in (_ROW, _COLUMN) * rounds:
        sums = matrix.sum(axis, keepdim=True)
        matrix = matrix / sums
        yield axis, sums, matrix


register_manifold("sinkhorn", Sinkhorn)
