"""The manifolds as functions, and users' own manifolds by name. The built-in classes are in the core."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mhc import options
from hf_mhc.core.mhc_manifolds import MANIFOLDS, Manifold, Sinkhorn, manifold_options, simplex_excess

__all__ = ["simplex", "sinkhorn"]

BUILT_IN = frozenset(MANIFOLDS)


def sinkhorn(logits: Tensor, iters: int = 20) -> Tensor:
    """Normalise `exp(logits)`, of shape `[..., n, n]`, by `iters` rounds of rows and then columns.

    Columns sum to 1, and row sums approach 1 with the rounds. The result is fp32 or wider. The backward pass
    keeps only `logits`, and gives the exact gradient of the truncated iteration.
    """
    options.validate({"sinkhorn_iters": iters})
    if logits.ndim < 2 or logits.shape[-1] != logits.shape[-2]:
        raise ValueError(f"sinkhorn needs square matrices [..., n, n], not the shape {list(logits.shape)}.")
    return Sinkhorn(iters)(logits.flatten(-2), logits.shape[-1])


def simplex(logits: Tensor, temperature: float = 1.0, floor: float = 0.0) -> Tensor:
    """Return the point of the simplex nearest to `logits / temperature`, whose last entry is at least `floor`.

    It works along the last axis, and the result is fp32 or wider. The gradient is analytic.
    """
    options.validate({"mixing_temperature": temperature, "identity_floor": floor})
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"simplex needs logits of shape [..., k], with k of 1 or more, not {list(logits.shape)}.")
    values = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    reserved = torch.nn.functional.pad(values.new_full((1,), floor), (values.shape[-1] - 1, 0))
    return reserved + simplex_excess(values, reserved)


def register_manifold(name: str, manifold: type[Manifold]) -> None:
    """Make `manifold=name` available in this process. It runs with the fused kernels as it is.

    Args:
        name: What configs and recipes call it.
        manifold: A subclass of `Manifold`.
    """
    if not (isinstance(manifold, type) and issubclass(manifold, Manifold)):
        raise ValueError(f"register_manifold takes a subclass of hf_mhc.Manifold, not {manifold!r}.")
    if name in BUILT_IN:
        raise ValueError(f"The manifold {name!r} is built in, and checkpoints rely on it. Choose another name.")
    for argument in manifold_options(manifold):
        if argument not in options.StreamOptions.model_fields:
            raise options.unknown("option as a manifold's field", argument, options.StreamOptions.model_fields)
    MANIFOLDS[name] = manifold


def named(name: str) -> type[Manifold]:
    """Return the manifold of this name, or say how to register it."""
    if name not in MANIFOLDS:
        remedy = "If it is a manifold of your own, register it first with hf_mhc.register_manifold, or pass --plugin."
        raise ValueError(f"{options.unknown('manifold', name, MANIFOLDS)} {remedy}")
    return MANIFOLDS[name]


@dataclass(frozen=True)
class SinkhornWithEps(Sinkhorn):
    """Sinkhorn as models with hyper-connections of their own have it, with an epsilon in each step."""

    eps: float
    unit_sums = False

    def forward(self, logits: Tensor, n: int) -> Tensor:
        rows, columns = -1, -2
        matrix = logits.unflatten(-1, (n, n)).softmax(rows) + self.eps
        for axis in (columns, *(rows, columns) * (self.sinkhorn_iters - 1)):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + self.eps)
        return matrix

    backward = Manifold.backward
