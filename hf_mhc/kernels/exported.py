"""A read in few standard operations, for a graph that will run without this package."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mhc._upstream.torch import while_loop
from hf_mhc.core.mhc_manifolds import Manifold
from hf_mhc.core.mhc_reference import Formula, Weights, without_autocast

# An engine pays for each turn of a loop, and a graph for each round that is written out.
_ROUNDS_A_TURN = 2


class MixedRoute(NamedTuple):
    """Takes the place of a `Route`. Its streams are already mixed, so its write is one product and one sum."""

    mixed: Tensor  # [..., n, C], in fp32 or wider
    post: Tensor  # [..., n, 1]
    dtype: torch.dtype  # of the streams
    later: Tensor | None

    def write(self, update: Tensor) -> Tensor:
        """Return the streams after the sublayer."""
        return _as(self.mixed + self.post * update.unsqueeze(-2), self.dtype)

    def without_mixing(self, written: Tensor) -> "MixedRoute":
        """Return the route by which to add a second update to the result of this one's write."""
        return MixedRoute(written, self.post, self.dtype, self.later)


def read(streams: Tensor, weights: Weights, formula: Formula, manifold: Manifold) -> tuple[Tensor, MixedRoute]:
    """Return the sublayer's input, and the route by which its output returns to the streams."""
    is_cast = torch.is_autocast_enabled(streams.device.type)
    with without_autocast(streams) if is_cast else contextlib.nullcontext():
        n, x = streams.shape[-2], _as(streams, torch.promote_types(streams.dtype, torch.float32))
        logits, later = _logits(x, weights, formula)
        own, others = (logits, None) if weights.bias_res is None else logits.split((2 * n, len(weights.bias_res)), -1)
        pre, post = own.sigmoid().split((n, n), -1)
        pre, post = _plus(pre, formula.pre_eps), _plus(formula.post_scale * post, formula.post_eps)
        hidden = x.squeeze(-2) if formula.reads_whole else (pre.unsqueeze(-2) @ x).squeeze(-2)
        mixed = x if others is None else _h_res(others, n, formula, manifold) @ x
    return _as(hidden, streams.dtype), MixedRoute(mixed, post.unsqueeze(-1), streams.dtype, later)


def _logits(x: Tensor, weights: Weights, formula: Formula) -> tuple[Tensor, Tensor | None]:
    """Return the logits, and the projection for later reads.

    What depends on the weights alone is kept apart, so that an engine folds it.
    """
    phi, alpha, bias, phi_res, alpha_res, bias_res, phi_later, projection = (
        each if each is None else _as(each, x.dtype) for each in weights
    )
    assert bias is not None
    bias = bias if bias_res is None else torch.cat([bias, bias_res])
    if alpha is None:
        return bias, None
    n, flat, later = x.shape[-2], x.flatten(-2), None
    if phi is not None:
        norm = torch.linalg.vector_norm(flat, dim=-1, keepdim=True)
        further = phi_later if phi_res is None else phi_res
        projection = torch.nn.functional.linear(flat, phi if further is None else torch.cat([phi, further]))
        projection = projection / (norm * norm + flat.shape[-1] * formula.eps).sqrt()
    assert projection is not None
    if alpha_res is not None:
        alpha = torch.cat([alpha, alpha_res])
    elif phi_later is not None:
        projection, later = projection.split((2 * n, len(phi_later)), -1)
    spread = [[flat.shape[-1] ** 0.5 * (min(k // n, 2) == row) for k in range(len(bias))] for row in range(len(alpha))]
    return projection * (alpha @ torch.tensor(spread, dtype=x.dtype, device=x.device)) + bias, later


def _h_res(logits: Tensor, n: int, formula: Formula, manifold: Manifold) -> Tensor:
    if not formula.iters:
        return manifold.forward(logits, n).mT
    matrix, eps, count = logits.contiguous().unflatten(-1, (n, n)), formula.sinkhorn_eps, formula.iters

    def normalised(values: Tensor, axis: int) -> Tensor:
        # Without an epsilon the rounds can stay in the log domain, where each is one operation.
        return values / (values.sum(axis, keepdim=True) + eps) if eps else values.log_softmax(axis)

    def rounds(values: Tensor, number: int) -> Tensor:
        for axis in (-1, -2) * number:
            values = normalised(values, axis)
        return values

    if eps:
        matrix, count = normalised(matrix.softmax(-1) + eps, -2), count - 1
    turns, rest = divmod(count, _ROUNDS_A_TURN)
    # In a strict export, a loop makes the compiler lose state that the `kernels` package keeps around each attention.
    if torch.compiler.is_dynamo_compiling():
        turns, rest = 0, count
    if turns:
        start = torch.zeros((), dtype=torch.int64, device="cpu")
        _, matrix = while_loop(
            lambda turn, _: turn < turns, lambda turn, m: (turn + 1, rounds(m, _ROUNDS_A_TURN)), (start, matrix)
        )
    matrix = rounds(matrix, rest)
    return (matrix if eps else matrix.exp()).mT


def _plus(values: Tensor, constant: float) -> Tensor:
    return values + constant if constant else values


def _as(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype is dtype else values.to(dtype)
