"""Mixins for a model's native connections. Each computes its family's formula on the kernels, from its parameters."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hf_mhc import kernels
from hf_mhc._upstream.transformers import norm_epsilon_of
from hf_mhc.connections import figures
from hf_mhc.connections.base import Figures, Mappings, Select
from hf_mhc.core.mhc_manifolds import Identity
from hf_mhc.core.mhc_reference import widen
from hf_mhc.kernels import qwen4, recompute
from hf_mhc.manifolds import SinkhornWithEps

State = Tensor | kernels.Unwritten

_IDENTITY = Identity()


class NativeConnection(nn.Module):
    """A connection whose `forward` takes the streams, and returns the sublayer's input and the route for its output."""

    def mappings(self, hidden: Tensor, route: kernels.Route) -> Mappings:
        """Return each token's `pre`, `post` and `H_res`, given the two results of `forward`."""
        return figures.mappings_of(route)

    def measure(
        self, hidden: Tensor, route: kernels.Route, select: Select, carried: Tensor | None
    ) -> tuple[Figures, Tensor]:
        """Return the figures for `inspect`, as `hf_mhc.Connection.measure` does."""
        return figures.of_streams(route, select, carried)

    def settings(self) -> dict[str, int | str]:
        """Return the connection's settings, under the names of the nearest mHC options."""
        raise NotImplementedError


class ProjectedConnection(NativeConnection):
    """A connection that computes its gates as mHC does: from `phi`, `alpha` and a bias."""

    read_state: ClassVar[Any] = staticmethod(kernels.read)

    hc_mult: int
    hc_eps: float
    # These three are the model's names for `phi`, `alpha` and the bias.
    fn: Tensor
    scale: Tensor
    base: Tensor
    input_norm: nn.Module


class SinkhornConnection(ProjectedConnection):
    """The connection of DeepSeek-V4 and GLM-5.3, which mixes the streams by Sinkhorn's iteration."""

    hc_sinkhorn_iters: int

    def forward(self, state: State) -> tuple[Tensor, kernels.Route]:
        n = self.hc_mult
        eps = self.hc_eps
        iters = max(1, self.hc_sinkhorn_iters)
        phi, phi_res = widen(self.fn).split_with_sizes((2 * n, n * n))
        bias, bias_res = widen(self.base).split_with_sizes((2 * n, n * n))
        alpha, alpha_res = widen(self.scale).split_with_sizes((2, 1))
        formula = kernels.Formula(norm_epsilon_of(self.input_norm), iters, False, pre_eps=eps, sinkhorn_eps=eps)
        weights = kernels.Weights(phi, alpha, bias, phi_res, alpha_res, bias_res)
        return self.read_state(state, weights, formula, SinkhornWithEps(iters, eps))

    def settings(self) -> dict[str, int | str]:
        return {"expansion_rate": self.hc_mult, "manifold": "sinkhorn", "sinkhorn_iters": self.hc_sinkhorn_iters}


class UnmixedConnection(ProjectedConnection):
    """The connection of Hunyuan V4, which does not mix the streams."""

    hc_post_magnitude: float

    def forward(self, state: State) -> tuple[Tensor, kernels.Route]:
        eps = self.hc_eps
        scale = float(self.hc_post_magnitude)
        formula = kernels.Formula(
            norm_epsilon_of(self.input_norm), 0, False, pre_eps=eps, post_scale=scale, post_eps=eps
        )
        phi, alpha, bias = map(widen, (self.fn, self.scale, self.base))
        return self.read_state(state, kernels.Weights(phi, alpha, bias, None, None, None), formula, _IDENTITY)

    def settings(self) -> dict[str, int | str]:
        return {"expansion_rate": self.hc_mult, "manifold": "identity"}


class GatedConnection(NativeConnection):
    """The connection of Qwen4, which has a read gate for each channel of each normalised stream.

    Its three matrix products stay in the model's own modules, because those may be adapted or quantized.
    """

    hc_count: int
    hidden_size: int
    hc_norm: nn.Module
    input_mix_weight_down: nn.Module
    input_mix_weight_up: nn.Module
    block_inject_weight: nn.Module

    def forward(self, state: State) -> tuple[Tensor, kernels.Route]:
        shape = (self.hc_count, self.hidden_size)
        streams = state if isinstance(state, Tensor) else kernels.write(state)
        normed = self._normed(streams)
        with recompute.recompute_in_backward(normed, self._normed, streams):
            hidden = qwen4.gated_mean(normed.unflatten(-1, shape), self.read_logits(normed))
            post = 2 * torch.sigmoid(self.block_inject_weight(normed).float() / self.hc_count)
        return hidden, qwen4.route(streams, post)

    def mappings(self, hidden: Tensor, route: kernels.Route) -> Mappings:
        """Return each token's coefficients, in which `pre` is a stream's weight in the mean over its channels."""
        gates = self.read_logits(self._normed(kernels.streams_of(route))).float().sigmoid()
        return super().mappings(hidden, route)._replace(pre=gates.mean(-1) / self.hc_count)

    def measure(
        self, hidden: Tensor, route: kernels.Route, select: Select, carried: Tensor | None
    ) -> tuple[Figures, Tensor]:
        found, product = super().measure(hidden, route, select, carried)
        return found | {"pre": select(self.mappings(hidden, route).pre).mean(0)}, product

    def settings(self) -> dict[str, int | str]:
        return {"expansion_rate": self.hc_count, "manifold": "identity"}

    def read_logits(self, normed: Tensor) -> Tensor:
        """Return the logits of the read gates, `[..., n, C]`, from the normalised streams side by side."""
        low_rank = nn.functional.silu(self.input_mix_weight_down(normed) / self.hc_count)
        return self.input_mix_weight_up(low_rank).unflatten(-1, (self.hc_count, self.hidden_size))

    def _normed(self, streams: Tensor) -> Tensor:
        return self.hc_norm(streams.flatten(-2))


class StreamNorm(nn.Module):
    """The norm within Qwen4's connection, which normalises each stream by itself."""

    group_size: int
    eps: float
    weight: Tensor

    def forward(self, flat: Tensor) -> Tensor:
        streams, weight = (each.unflatten(-1, (-1, self.group_size)) for each in (flat, self.weight))
        return qwen4.norm_streams(streams, weight, self.eps).flatten(-2)
