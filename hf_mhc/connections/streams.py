"""The parameters that connect one sublayer to the residual streams."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import initialization

from hf_mhc import ops
from hf_mhc.config import MHCConfig
from hf_mhc.manifolds.sinkhorn import Sinkhorn

CONNECTION_NAMES = ("attn_hc", "ffn_hc")
_FAVOURED_SHARE = 0.7
_WEIGHT_NAMES = ("phi", "rmsnorm_alpha", "bias", "phi_res", "rmsnorm_alpha_res", "bias_res")


def is_connection_key(key: str) -> bool:
    """Whether a parameter or state-dict key belongs to a connection."""
    return "_hc." in key


class StreamConnection(nn.Module):
    """Reads a sublayer's input from the streams, and works out how its output is written back.

    At its initial values the sublayer sees, and leaves, what it would with a plain residual connection.
    """

    def __init__(self, config: MHCConfig, index: int, eps: float, device: torch.device | None = None) -> None:
        super().__init__()
        self.n = n = config.expansion_rate
        self.manifold = Sinkhorn(config.sinkhorn_iters)
        self.gating_init = config.gating_init
        self.index = index
        self.eps = eps

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=torch.float32, device=device))

        # Trainer exempts names with "bias" or "rmsnorm" from weight decay; alpha is the gain after the RMS norm.
        self.phi = parameter(2 * n, n * config.hidden_size)
        self.rmsnorm_alpha = parameter(2)
        self.bias = parameter(2 * n)
        self.phi_res = parameter(n * n, n * config.hidden_size)
        self.rmsnorm_alpha_res = parameter(1)
        self.bias_res = parameter(n * n)
        self.reset_parameters()
        # Keeps a later `post_init`, as in a wrapping model, from resetting trained values.
        self._is_hf_initialized = not self.phi.is_meta

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set the exact start."""
        n = self.n
        bias = torch.zeros(2 * n, dtype=torch.float32, device="cpu")
        if n > 1:
            # Each sublayer favours another stream. With equal shares, all streams would get the same gradient.
            bias[:n] = (1 - _FAVOURED_SHARE) / (n - 1)
            bias[self.index % n] = _FAVOURED_SHARE
            bias[:n].logit_()
        initialization.copy_(self.bias, bias)
        initialization.copy_(self.bias_res, self.manifold.start(n))
        for phi, alpha in ((self.phi, self.rmsnorm_alpha), (self.phi_res, self.rmsnorm_alpha_res)):
            initialization.zeros_(phi)
            initialization.constant_(alpha, self.gating_init)

    def forward(self, source: Tensor | ops.Route, update: Tensor | None = None) -> tuple[Tensor, ops.Route]:
        """Read from streams, or from the previous sublayer's route once its `update` is written."""
        # Attribute lookup on a module is slow enough to show in decoding, but DataParallel's replicas have only that.
        stored: Any = self._parameters
        weights = ops.Weights(*[stored[name] if name in stored else getattr(self, name) for name in _WEIGHT_NAMES])
        if isinstance(source, Tensor):
            return ops.read(source, weights, self.eps, self.manifold)
        assert update is not None
        return ops.step(source, update, weights, self.eps, self.manifold)

    def extra_repr(self) -> str:
        return f"streams={self.n}, manifold={self.manifold}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow moves between devices, but stay in fp32 when the model is cast."""

        def keep_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keep_dtype, recurse)
