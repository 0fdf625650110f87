"""The read and the write in few standard operations, for an exported graph that runs without this package."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_mhc._upstream.torch import while_loop
from hf_mhc.core.mhc_manifolds import Manifold
from hf_mhc.core.mhc_reference import Formula, Weights, plus, without_autocast

# Each iteration of a loop costs an engine time, and each round that is written out makes the graph larger.
_ROUNDS_PER_ITERATION = 2


class MixedRoute(NamedTuple):
    """The exporters' form of a `Route`. Its streams are already mixed, so its write is one product and one sum."""

    mixed: Tensor  # [..., n, C], in fp32 or wider
    post: Tensor  # [..., n, 1]
    dtype: torch.dtype  # The dtype in which the streams are stored.
    later: Tensor | None

    def write(self, update: Tensor) -> Tensor:
        """Return the streams after the sublayer."""
        return _as(self.mixed + self.post * update.unsqueeze(-2), self.dtype)

    def without_mixing(self, written: Tensor) -> "MixedRoute":
        """Return the route by which to add a second update to the result of this one's write."""
        return MixedRoute(written, self.post, self.dtype, self.later)


def read(streams: Tensor, weights: Weights, formula: Formula, manifold: Manifold) -> tuple[Tensor, MixedRoute]:
    """Return the sublayer's input, and the route by which its output returns to the streams."""
    with without_autocast(streams):
        n = streams.shape[-2]
        x = _as(streams, torch.promote_types(streams.dtype, torch.float32))
        logits, later = _logits(x, weights, formula)
        mixing_logits = None
        if weights.bias_res is not None:
            logits, mixing_logits = logits.split((2 * n, len(weights.bias_res)), -1)
        pre, post = logits.sigmoid().split((n, n), -1)
        pre, post = plus(pre, formula.pre_eps), plus(formula.post_scale * post, formula.post_eps)
        hidden = x.squeeze(-2) if formula.reads_whole else (pre.unsqueeze(-2) @ x).squeeze(-2)
        mixed = x if mixing_logits is None else _h_res(mixing_logits, n, formula, manifold) @ x
    return _as(hidden, streams.dtype), MixedRoute(mixed, post.unsqueeze(-1), streams.dtype, later)


def _logits(x: Tensor, weights: Weights, formula: Formula) -> tuple[Tensor, Tensor | None]:
    """Return the logits, and the projection for later reads.

    Terms that depend only on the weights are computed separately, so that an engine folds them into constants.
    """
    phi, alpha, bias, phi_res, alpha_res, bias_res, phi_later, projection = (
        each if each is None else _as(each, x.dtype) for each in weights
    )
    assert bias is not None
    bias = bias if bias_res is None else torch.cat([bias, bias_res])
    if alpha is None:
        return bias, None
    n = x.shape[-2]
    flat = x.flatten(-2)
    later = None
    if phi is not None:
        squares = (flat * flat).sum(-1, keepdim=True)
        further = phi_later if phi_res is None else phi_res
        projection = torch.nn.functional.linear(flat, phi if further is None else torch.cat([phi, further]))
        projection = projection / (squares + flat.shape[-1] * formula.eps).sqrt()
    assert projection is not None
    if alpha_res is not None:
        alpha = torch.cat([alpha, alpha_res])
    elif phi_later is not None:
        projection, later = projection.split((2 * n, len(phi_later)), -1)
    # This matrix gives each logit its alpha, and the factor that turns the norm above into the RMS.
    factor = flat.shape[-1] ** 0.5
    spread = [[factor if min(k // n, 2) == row else 0.0 for k in range(len(bias))] for row in range(len(alpha))]
    return projection * (alpha @ torch.tensor(spread, dtype=x.dtype, device=x.device)) + bias, later


def _h_res(logits: Tensor, n: int, formula: Formula, manifold: Manifold) -> Tensor:
    """Return H_res. Sinkhorn's rounds become a loop, so that the graph does not grow with their number."""
    if not formula.iters:
        return manifold.forward(logits, n).mT
    eps = formula.sinkhorn_eps
    # The matrix stays flat, and a product with a constant gives each entry the sum of its row or its column. An engine
    # runs that several times as fast as a reduction over an axis of length n.
    entries = range(n * n)
    same_row = logits.new_tensor([[i // n == j // n for i in entries] for j in entries])
    same_column = logits.new_tensor([[i % n == j % n for i in entries] for j in entries])

    def normalised(values: Tensor, same_line: Tensor) -> Tensor:
        return values / plus(values @ same_line, eps)

    def rounds(count: int, values: Tensor, same_row: Tensor, same_column: Tensor) -> Tensor:
        for _ in range(count):
            values = normalised(normalised(values, same_row), same_column)
        return values

    square = logits.contiguous().unflatten(-1, (n, n))
    if eps:
        matrix = normalised(square.softmax(-1).flatten(-2) + eps, same_column)
    else:
        # In the log domain no column can underflow. Afterwards every sum is at least 1 / n^2, so division is safe.
        matrix = square.log_softmax(-1).softmax(-2).flatten(-2)
    iterations, rest = divmod(formula.iters - 1, _ROUNDS_PER_ITERATION)
    # In a strict export, a loop makes the compiler lose state that the `kernels` package keeps around each attention.
    if torch.compiler.is_dynamo_compiling():
        iterations, rest = 0, formula.iters - 1
    if iterations:

        def iterate(index: Tensor, values: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
            # The body of a loop may capture no tensor, and may return none of its arguments as they are.
            return index + 1, rounds(_ROUNDS_PER_ITERATION, values, *constants), *(each.clone() for each in constants)

        zero = torch.zeros((), dtype=torch.int64, device="cpu")
        matrix = while_loop(lambda index, *_: index < iterations, iterate, (zero, matrix, same_row, same_column))[1]
    return rounds(rest, matrix, same_row, same_column).unflatten(-1, (n, n)).mT


def _as(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `values` only if their dtype differs, since an exporter records even a cast that does nothing."""
    return values if values.dtype is dtype else values.to(dtype)
