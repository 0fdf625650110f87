"""The projections onto the manifolds as functions, and the registration of users' manifolds.

The classes of the built-in manifolds are in `core/mhc_manifolds.py`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mhc import options
from hf_mhc.core.mhc_manifolds import MANIFOLDS, Manifold, Sinkhorn, manifold_options, simplex_excess

__all__ = ["simplex", "sinkhorn"]

BUILT_IN = frozenset(MANIFOLDS)


def sinkhorn(logits: Tensor, iters: int = 20) -> Tensor:
    """Return the approximately doubly stochastic matrices that Sinkhorn-Knopp iteration makes of `exp(logits)`.

    The columns sum to 1, and the row sums approach 1 as `iters` grows. The result is in fp32 or wider. Autograd saves
    only `logits`, and the backward pass gives the exact gradient of the truncated iteration.

    Args:
        logits: Square matrices, `[..., n, n]`.
        iters: The number of rounds, each of which normalises the rows and then the columns.
    """
    options.validate({"sinkhorn_iters": iters})
    if logits.ndim < 2 or logits.shape[-1] != logits.shape[-2]:
        raise ValueError(f"sinkhorn needs square matrices [..., n, n], not the shape {list(logits.shape)}.")
    return Sinkhorn(iters)(logits.flatten(-2), logits.shape[-1])


def simplex(logits: Tensor, temperature: float = 1.0, floor: float = 0.0) -> Tensor:
    """Return the Euclidean projection of `logits / temperature` onto the probability simplex, along the last axis.

    Unlike a softmax, it can give exact zeros. The result is in fp32 or wider, and its gradient is analytic.

    Args:
        logits: The values to project, `[..., k]`.
        temperature: The divisor of the logits. A lower one gives more zeros.
        floor: The least value of the result's last entry, from 0 to 1.
    """
    options.validate({"mixing_temperature": temperature, "identity_floor": floor})
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"simplex needs logits of shape [..., k], with k of 1 or more, not {list(logits.shape)}.")
    values = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    reserved = torch.nn.functional.pad(values.new_full((1,), floor), (values.shape[-1] - 1, 0))
    return reserved + simplex_excess(values, reserved)


def register_manifold(name: str, manifold: type[Manifold]) -> None:
    """Register a manifold, so that the option `manifold=name` selects it in this process.

    It works with the fused kernels, and needs no kernel of its own. A checkpoint stores the name but not the code, so
    register the manifold wherever such a model is loaded.

    Args:
        name: The name by which configs and recipes select it.
        manifold: A subclass of `Manifold`. If it is a dataclass, each field must have the name of an mHC option.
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
    """Return the manifold of this name, or raise a ValueError that says how to register it."""
    if name not in MANIFOLDS:
        remedy = "If it is a manifold of your own, register it first with hf_mhc.register_manifold, or pass --plugin."
        raise ValueError(f"{options.unknown('manifold', name, MANIFOLDS)} {remedy}")
    return MANIFOLDS[name]


@dataclass(frozen=True)
class SinkhornWithEps(Sinkhorn):
    """Sinkhorn's iteration with an epsilon added in each step, as in models with native hyper-connections."""

    eps: float
    unit_sums = False

    def forward(self, logits: Tensor, n: int) -> Tensor:
        rows, columns = -1, -2
        matrix = logits.unflatten(-1, (n, n)).softmax(rows) + self.eps
        later_rounds = (rows, columns) * (self.sinkhorn_iters - 1)
        for axis in (columns, *later_rounds):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + self.eps)
        return matrix

    # The analytic gradient of `Sinkhorn` does not account for the epsilon, so autograd derives this one.
    backward = Manifold.backward
