"""The parameters that connect one sublayer to the residual streams."""

from typing import Any

import torch
from torch import Tensor

from hf_mhc import ops
from hf_mhc.config import MHCConfig
from hf_mhc.connections.base import Connection, constant
from hf_mhc.manifolds import base as manifolds
from hf_mhc.ops import reference

_FAVOURED_SHARE = 0.7
# Trainer exempts names with "bias" or "rmsnorm" from weight decay; alpha is the gain after the RMS norm.
_WEIGHT_NAMES = ("phi", "rmsnorm_alpha", "bias", "phi_res", "rmsnorm_alpha_res", "bias_res")


class StreamConnection(Connection):
    """Reads a sublayer's input from the streams, and works out how its output is written back."""

    def __init__(self, config: MHCConfig, index: int, eps: float, device: torch.device | None = None) -> None:
        super().__init__()
        self.n, self.width = config.expansion_rate, config.hidden_size
        self.manifold = manifolds.create(config.mhc_options)
        self.is_dynamic, self.gating_init = config.dynamic, config.gating_init
        self.temperature = config.mixing_temperature
        # A low temperature would saturate the start, where nothing learns.
        self.start_scale = min(1.0, self.temperature)
        self.is_ternary = not config.full_prec_under_bitnet
        self.index = index
        self.eps = eps
        self.create_parameters(device)
        for name in _WEIGHT_NAMES:
            if name not in self._parameters:
                self.register_parameter(name, None)

    def start(self) -> dict[str, Tensor]:
        n = self.n
        with torch.device("cpu"):
            bias, bias_res = torch.zeros(2 * n, dtype=torch.float32), self.manifold.start(n).float()
        if n > 1:
            # Each sublayer favours another stream. With equal shares, all streams would get the same gradient.
            bias[:n] = (1 - _FAVOURED_SHARE) / (n - 1)
            bias[self.index % n] = _FAVOURED_SHARE
            bias[:n].logit_()
        values = {}
        for suffix, biases, gains in (("", bias, 2), ("_res", self.start_scale * bias_res, 1)):
            if len(biases) and self.is_dynamic:
                values[f"phi{suffix}"] = constant(0, len(biases), n * self.width)
                values[f"rmsnorm_alpha{suffix}"] = constant(self.gating_init, gains)
            if len(biases):
                values[f"bias{suffix}"] = biases
        return values

    def start_gates(self) -> Tensor:
        start = self.start()
        weights = self._tempered(ops.Weights(None, None, start["bias"], None, None, start.get("bias_res")))
        return reference.read(constant(1, self.n, 1), weights, self.eps, self.manifold)[1].gates

    def forward(self, source: Tensor | ops.Route, update: Tensor | None = None) -> tuple[Tensor, ops.Route]:
        """Read from streams, or from the previous sublayer's route once its `update` is written."""
        # Attribute lookup on a module is slow enough to show in decoding, but DataParallel's replicas have only that.
        stored: Any = self._parameters
        weights = ops.Weights(*[stored[name] if name in stored else getattr(self, name) for name in _WEIGHT_NAMES])
        if self.is_ternary:
            weights = weights._replace(phi=_ternary(weights.phi), phi_res=_ternary(weights.phi_res))
        if self.temperature != 1:
            weights = self._tempered(weights)
        if isinstance(source, Tensor):
            return ops.read(source, weights, self.eps, self.manifold)
        assert update is not None
        return ops.step(source, update, weights, self.eps, self.manifold)

    def _tempered(self, weights: ops.Weights) -> ops.Weights:
        alpha, bias = (None if each is None else each / self.temperature for each in weights[-2:])
        return weights._replace(alpha_res=alpha, bias_res=bias)

    def extra_repr(self) -> str:
        return f"streams={self.n}, manifold={self.manifold}"


def _ternary(weight: Tensor | None) -> Tensor | None:
    """BitNet's rule: -1, 0 or 1 times the mean magnitude. The gradient passes straight through."""
    if weight is None:
        return None
    latent = weight.detach()
    step = latent.abs().mean().clamp(min=1e-5)
    return (latent / step).round().clamp(-1, 1) * step + (weight - latent)
