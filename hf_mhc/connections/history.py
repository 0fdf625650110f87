"""A skip connection that mixes the last few states of a single stream."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_mhc.config import MHCConfig
from hf_mhc.connections.base import Connection, constant
from hf_mhc.manifolds.simplex import Excess, centred
from hf_mhc.ops.library import is_watched

States = tuple[Tensor, ...]  # The latest comes first.

_SOFTMAX_GAP = 6.0  # Each earlier state starts with a share of about 0.2%.


class HistoryConnection(Connection):
    """`x_next = sum(weights[k] * states[k]) + update`, with the same weights for every token.

    The logits are offsets from the plain skip, so the start is the same at any temperature.
    """

    bias_res: Tensor

    def __init__(self, config: MHCConfig, index: int, device: torch.device | None = None) -> None:
        super().__init__()
        self.history_size, self.states = config.history_size, min(config.history_size, index + 1)
        self.is_sparse = config.manifold == "simplex"
        self.floor, self.temperature = config.identity_floor, config.mixing_temperature
        self.create_parameters(device)

    def start(self) -> dict[str, Tensor]:
        return {"bias_res": constant(0, self.states)}

    def start_gates(self) -> Tensor:
        return _weights(self.start()["bias_res"], self.is_sparse, self.floor, 1.0)

    def forward(self, update: Tensor, states: States) -> tuple[States, Tensor | Sequence[float]]:
        """The states after this sublayer, and the weights that were used."""
        settings, mixed = (self.is_sparse, self.floor, self.temperature), update
        weights: Tensor | Sequence[float]
        if self.training or torch.is_grad_enabled() or is_watched():
            weights = _weights(self.bias_res, *settings)
            for state, weight in zip(states, weights.split(1), strict=True):
                mixed = torch.addcmul(mixed, state, weight)
        else:
            weights = _known_weights(tuple(self.bias_res.tolist()), *settings)
            # With several terms, a 16-bit sum is rounded once, as in training.
            mixed = mixed if weights[0] == 1 or mixed.dtype == torch.float64 else mixed.float()
            for state, share in zip(states, weights, strict=True):
                if share:
                    mixed = torch.add(mixed, state, alpha=share)
        return (mixed.to(states[0].dtype), *states[: self.history_size - 1]), weights

    def extra_repr(self) -> str:
        return f"states={self.states}, manifold={'simplex' if self.is_sparse else 'softmax'}"


def _weights(logits: Tensor, is_sparse: bool, floor: float, temperature: float) -> Tensor:
    values = logits.float() / temperature
    latest = torch.eye(1, len(values), dtype=values.dtype, device=values.device)[0]
    if is_sparse:
        free = _NeverDead.apply(values + latest, floor * latest)
    else:
        free = (1 - floor) * (values + _SOFTMAX_GAP * latest).softmax(0)
    earlier = free[1:]
    return torch.cat([1 - earlier.sum(0, keepdim=True), earlier])


class _NeverDead(Excess):
    """The simplex projection, in which a zero gets the gradient that it would have just above 0.

    The start is a vertex, where the true gradient is 0 for good. On the support, the gradient is the true one.
    """

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return centred(grad, *ctx.saved_tensors), None


@functools.lru_cache(maxsize=4096)
def _known_weights(logits: tuple[float, ...], is_sparse: bool, floor: float, temperature: float) -> tuple[float, ...]:
    return tuple(
        _weights(torch.tensor(logits, dtype=torch.float32, device="cpu"), is_sparse, floor, temperature).tolist()
    )
