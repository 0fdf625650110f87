"""Read and write the residual streams in plain PyTorch. This is the definition that the fused kernels must match.

There are n streams X of width C, and the manifold takes R logits. A token's gates are `pre`, `post` and, if the
streams mix, the transpose of H_res: 2n or 2n + n * n values in fp32.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .mhc_manifolds import Manifold

# It takes a result, the function that computed it, and that function's input. In the context that it returns, autograd
# may drop the result and compute it again in the backward pass.
Recompute = Callable[[Tensor, Callable[[Tensor], Tensor], Tensor], contextlib.AbstractContextManager[Any]]


class Weights(NamedTuple):
    """One connection's parameters, in fp32: those for `pre` and `post`, then those for the mixing matrix.

    Without `phi` and `alpha`, the connection is the same for every token. Without `bias_res`, H_res is the identity.

    In a grouped layer, the first read also projects the streams by `phi_later`. Each later read gets its part of the
    result as `projected`, in place of a `phi`.
    """

    phi: Tensor | None  # [2n, nC]
    alpha: Tensor | None  # [2]
    bias: Tensor  # [2n]
    phi_res: Tensor | None  # [R, nC]
    alpha_res: Tensor | None  # [1]
    bias_res: Tensor | None  # [R]
    phi_later: Tensor | None = None  # [2n for each later read, nC]
    projected: Tensor | None = None  # [..., 2n]

    @property
    def further_rows(self) -> int:
        """Return the number of logits beyond the first 2n, which are for the mixing or for later reads."""
        rows = self.phi_later if self.bias_res is None else self.bias_res
        return 0 if rows is None else rows.shape[0]


class Formula(NamedTuple):
    """A connection's constants. The last four are for models that were trained with hyper-connections of their own."""

    eps: float  # It is added under the root of the RMS.
    iters: int  # The number of Sinkhorn's rounds, or 0 if the mixing matrix comes from another manifold.
    unit_sums: bool  # Whether the weights that make up each new stream sum to 1.
    reads_whole: bool = False  # Whether `pre` is the constant 1.
    pre_eps: float = 0.0
    post_scale: float = 2.0
    post_eps: float = 0.0
    sinkhorn_eps: float = 0.0


class StreamsAndWrites(NamedTuple):
    """Streams, and up to two writes to them that fused kernels apply on the fly."""

    streams: Tensor  # [..., n, C]
    gates: Tensor | None = None
    update: Tensor | None = None  # [..., C]
    second_gates: Tensor | None = None
    second_update: Tensor | None = None


class ReadInputs:
    """The inputs of a read. This is no tuple, so that hooks which wrap a module's tensors, as FSDP's do, skip it."""

    __slots__ = ("backend", "formula", "source")

    def __init__(self, source: StreamsAndWrites, formula: Formula, backend: str) -> None:
        self.source, self.formula, self.backend = source, formula, backend


class Route(NamedTuple):
    """What a read leaves for the write that follows the sublayer."""

    skip: Tensor  # The origin's streams, as the tensor through which the gradient of the written streams flows back.
    gates: Tensor
    origin: ReadInputs
    later: Tensor | None = None  # What has been projected for the layer's later reads, 2n values for each.

    @property
    def mix(self) -> Tensor | None:
        """Return the transpose of H_res, `[..., n, n]`, or None if the streams do not mix."""
        n = self.skip.shape[-2]
        return self.gates[..., 2 * n :].unflatten(-1, (n, n)) if self.gates.shape[-1] > 2 * n else None

    def without_mixing(self, written: Tensor) -> "Route":
        """Return the route by which to add a second update to the result of this one's write."""
        origin = ReadInputs(StreamsAndWrites(written), self.origin.formula, self.origin.backend)
        return Route(written, self.gates[..., : 2 * written.shape[-2]].contiguous(), origin, self.later)


class Unwritten(NamedTuple):
    """The streams after a sublayer, before any memory has been written for them."""

    route: Route
    update: Tensor


def _keep(result: Tensor, compute: Callable[[Tensor], Tensor], source: Tensor) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def read_state(
    state: Tensor | Unwritten, weights: Weights, formula: Formula, manifold: Manifold, recompute: Recompute = _keep
) -> tuple[Tensor, Route]:
    """Return the sublayer's input, and the route by which its output returns to the streams."""
    streams = state if isinstance(state, Tensor) else write_state(state)
    hidden, gates = read(streams, weights, formula, manifold, recompute)
    later = project_for_later(streams, weights, formula, recompute)
    return hidden, Route(streams, gates, ReadInputs(StreamsAndWrites(streams), formula, "reference"), later)


def write_state(state: Unwritten) -> Tensor:
    """Return the streams after the sublayer."""
    return write(state.route.skip, state.route.gates, state.update, state.route.origin.formula)


def read(
    streams: Tensor, weights: Weights, formula: Formula, manifold: Manifold, recompute: Recompute = _keep
) -> tuple[Tensor, Tensor]:
    """Return the sublayer's input `pre @ X`, and the gates."""
    x, n = widen(streams), streams.shape[-2]
    with without_autocast(streams), recompute(x, widen, streams):
        logits = _logits(x, weights, formula)
        pre, post = logits[..., : 2 * n].sigmoid().split(n, -1)
        pre = torch.ones_like(pre) if formula.reads_whole else plus(pre, formula.pre_eps)
        gates = [pre, plus(formula.post_scale * post, formula.post_eps)]
        if weights.bias_res is not None:
            gates.append(manifold(logits[..., 2 * n :], n).flatten(-2))
        return (pre.unsqueeze(-2) @ x).squeeze(-2).to(streams.dtype), torch.cat(gates, -1)


def project_for_later(
    streams: Tensor, weights: Weights, formula: Formula, recompute: Recompute = _keep
) -> Tensor | None:
    """Return `phi @ vec(X) / rms(X)` for the later reads of a grouped layer, if this is its first read."""
    if weights.phi_later is None:
        return None
    x = widen(streams)
    with without_autocast(streams), recompute(x, widen, streams):
        return _project(x, [weights.phi_later], formula)


def mix(streams: Tensor, gates: Tensor, formula: Formula, recompute: Recompute = _keep) -> Tensor:
    """Return `H_res @ X`, in fp32 or wider."""
    x, n = widen(streams), streams.shape[-2]
    if gates.shape[-1] == 2 * n:
        return x

    def offset(x: Tensor) -> Tensor | int:
        # Where H_res has unit row sums, any offset cancels, and so needs no gradient. With a stream as the offset,
        # equal streams stay bit-identical.
        return x.detach()[..., :1, :] if formula.unit_sums else 0

    base = offset(x)
    differences = x - base
    with without_autocast(streams), recompute(differences, lambda kept: widen(kept) - offset(widen(kept)), streams):
        return (gates[..., 2 * n :].unflatten(-1, (n, n)).mT @ differences).add_(base)


def write(streams: Tensor, gates: Tensor, update: Tensor, formula: Formula, recompute: Recompute = _keep) -> Tensor:
    """Return the new streams, `H_res @ X + outer(post, update)`."""
    n = streams.shape[-2]
    mixed = mix(streams, gates, formula, recompute)
    return torch.addcmul(mixed, gates[..., n : 2 * n, None], update.unsqueeze(-2)).to(streams.dtype)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which autocast is off on the tensor's device."""
    device = "cpu" if tensor.is_meta else tensor.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else contextlib.nullcontext()


def widen(tensor: Tensor) -> Tensor:
    """Return `tensor` in fp32, unless it is in fp64."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def plus(values: Tensor, constant: float) -> Tensor:
    """Return `values + constant`, with no operation if the constant is 0."""
    return values + constant if constant else values


def _logits(x: Tensor, weights: Weights, formula: Formula) -> Tensor:
    """Return `alpha * phi @ vec(X) / rms(X) + bias`: the logits of `pre`, of `post` and of any mixing matrix."""
    bias = weights.bias if weights.bias_res is None else torch.cat([weights.bias, weights.bias_res])
    if weights.alpha is None:
        return bias.to(x.dtype).expand(*x.shape[:-2], -1)
    alpha = weights.alpha.repeat_interleave(x.shape[-2])
    if weights.phi is None:
        assert weights.projected is not None
        return alpha * weights.projected + bias
    phis = [weights.phi]
    if weights.phi_res is not None:
        assert weights.alpha_res is not None
        phis.append(weights.phi_res)
        alpha = torch.cat([alpha, weights.alpha_res.expand(len(weights.phi_res))])
    return alpha * _project(x, phis, formula) + bias


def _project(x: Tensor, phis: list[Tensor], formula: Formula) -> Tensor:
    """Return `phi @ vec(X) / rms(X)` for each `phi`, concatenated."""
    flat = x.flatten(-2)
    products = torch.cat([functional.linear(flat, phi.to(x.dtype)) for phi in phis], -1)
    # The backward pass of a mean would write another tensor as large as the streams.
    squares = flat.square().sum(-1, keepdim=True)
    return products * torch.rsqrt(squares / flat.shape[-1] + formula.eps)
