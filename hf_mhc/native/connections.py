"""Each class goes in front of that of a model's own connection, and computes its formula from its parameters."""

import torch
from torch import Tensor, nn

from hf_mhc import kernels
from hf_mhc._upstream.transformers import norm_epsilon_of
from hf_mhc.connections import figures
from hf_mhc.connections.base import Figures, Select
from hf_mhc.core.mhc_manifolds import Identity
from hf_mhc.core.mhc_reference import widen
from hf_mhc.kernels import qwen4, recompute
from hf_mhc.manifolds import SinkhornWithEps

State = Tensor | kernels.Unwritten

_IDENTITY = Identity()


class NativeConnection(nn.Module):
    """Its `forward` takes the streams, and returns the sublayer's input and the route back."""

    def measure(
        self, hidden: Tensor, route: kernels.Route, select: Select, carried: Tensor | None
    ) -> tuple[Figures, Tensor]:
        return figures.of_streams(route, select, carried)

    def settings(self) -> dict[str, int | str]:
        """By the names of the nearest mHC options."""
        raise NotImplementedError


class _ProjectedConnection(NativeConnection):
    hc_mult: int
    hc_eps: float
    fn: Tensor  # phi
    scale: Tensor  # alpha
    base: Tensor  # bias
    input_norm: nn.Module


class SinkhornConnection(_ProjectedConnection):
    """DeepSeek-V4's and GLM-5.3's."""

    hc_sinkhorn_iters: int

    def forward(self, state: State) -> tuple[Tensor, kernels.Route]:
        n, eps, iters = self.hc_mult, self.hc_eps, max(1, self.hc_sinkhorn_iters)
        phi, phi_res = widen(self.fn).split_with_sizes((2 * n, n * n))
        bias, bias_res = widen(self.base).split_with_sizes((2 * n, n * n))
        alpha, alpha_res = widen(self.scale).split_with_sizes((2, 1))
        formula = kernels.Formula(norm_epsilon_of(self.input_norm), iters, False, pre_eps=eps, sinkhorn_eps=eps)
        weights = kernels.Weights(phi, alpha, bias, phi_res, alpha_res, bias_res)
        return kernels.read(state, weights, formula, SinkhornWithEps(iters, eps))

    def settings(self) -> dict[str, int | str]:
        return {"expansion_rate": self.hc_mult, "manifold": "sinkhorn", "sinkhorn_iters": self.hc_sinkhorn_iters}


class UnmixedConnection(_ProjectedConnection):
    """Hunyuan V4's."""

    hc_post_magnitude: float

    def forward(self, state: State) -> tuple[Tensor, kernels.Route]:
        norm_eps, eps, scale = norm_epsilon_of(self.input_norm), self.hc_eps, float(self.hc_post_magnitude)
        formula = kernels.Formula(norm_eps, 0, False, pre_eps=eps, post_scale=scale, post_eps=eps)
        phi, alpha, bias = map(widen, (self.fn, self.scale, self.base))
        return kernels.read(state, kernels.Weights(phi, alpha, bias, None, None, None), formula, _IDENTITY)

    def settings(self) -> dict[str, int | str]:
        return {"expansion_rate": self.hc_mult, "manifold": "identity"}


class GatedConnection(NativeConnection):
    """Qwen4's. Its three products stay the model's own modules, which may be adapted or quantized."""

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
            hidden = qwen4.gated_mean(normed.unflatten(-1, shape), self._read_logits(normed))
            post = 2 * torch.sigmoid(self.block_inject_weight(normed).float() / self.hc_count)
        return hidden, qwen4.route(streams, post)

    def measure(
        self, hidden: Tensor, route: kernels.Route, select: Select, carried: Tensor | None
    ) -> tuple[Figures, Tensor]:
        found, product = super().measure(hidden, route, select, carried)
        gates = select(self._read_logits(self._normed(route.origin.source.streams))).float().sigmoid()
        return found | {"pre": gates.mean((0, 2)) / self.hc_count}, product

    def settings(self) -> dict[str, int | str]:
        return {"expansion_rate": self.hc_count, "manifold": "identity"}

    def _normed(self, streams: Tensor) -> Tensor:
        return self.hc_norm(streams.flatten(-2))

    def _read_logits(self, normed: Tensor) -> Tensor:
        low = nn.functional.silu(self.input_mix_weight_down(normed) / self.hc_count)
        return self.input_mix_weight_up(low).unflatten(-1, (self.hc_count, self.hidden_size))


class StreamNorm(nn.Module):
    """The norm within Qwen4's connection."""

    group_size: int
    eps: float
    weight: Tensor

    def forward(self, flat: Tensor) -> Tensor:
        streams, weight = (each.unflatten(-1, (-1, self.group_size)) for each in (flat, self.weight))
        return qwen4.norm_streams(streams, weight, self.eps).flatten(-2)
