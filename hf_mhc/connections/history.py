"""History connections: a single stream, whose skip mixes its last few states."""

import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_transformed, is_watched
from hf_mhc.connections import figures
from hf_mhc.connections.base import Connection, Figures, Select, constant
from hf_mhc.connections.registry import register_connection
from hf_mhc.connections.streams import BIAS
from hf_mhc.manifolds.simplex import excess
from hf_mhc.options import HistoryOptions

States = tuple[Tensor, ...]  # The latest comes first.

_SOFTMAX_GAP = 6.0  # Each earlier state starts with a share of about 0.2%.
_NEVER = -1e4  # The logit of a state that has no share.


class Skip(NamedTuple):
    states: States
    weights: Tensor | Sequence[float]
    history_size: int


class HistoryConnection(Connection):
    """`x_next = sum(weights[k] * states[k]) + update`, with the same weights for every token.

    The logits are offsets from the plain skip, so the start is the same at any temperature.
    """

    Options = HistoryOptions
    roles: ClassVar = {"bias_res": BIAS}
    bias_res: Tensor

    @classmethod
    def unused(cls, options: HistoryOptions) -> set[str]:
        if options.manifold not in ("simplex", "softmax"):
            raise ValueError(
                f"manifold={options.manifold!r} does not fit a history connection, which mixes its states by a single "
                "row of weights. Use manifold='simplex' or 'softmax', or connection='streams'."
            )
        return set()

    @classmethod
    def starts_exactly(cls, options: HistoryOptions) -> bool:
        return options.manifold == "simplex"

    def start(self) -> dict[str, Tensor]:
        return {"bias_res": constant(0, min(self.site.options.history_size, self.site.position + 1))}

    def resized(self, parameter: str, shape: torch.Size) -> Tensor:
        return torch.nn.functional.pad(self.bias_res, (0, shape[0] - len(self.bias_res)), value=_NEVER)

    @staticmethod
    def enter(hidden: Tensor, options: HistoryOptions) -> Tensor:
        return hidden.unsqueeze(-2)

    def read(self, state: Tensor | States) -> tuple[Tensor, Skip]:
        states, options = state.unbind(-2) if isinstance(state, Tensor) else state, self.site.options
        # The two lengths differ once layers have been removed or added.
        logits = self.bias_res if len(self.bias_res) == len(states) else self.resized("bias_res", (len(states),))  # type: ignore[arg-type]
        settings = (options.manifold, options.identity_floor, options.mixing_temperature)
        if self.training or torch.is_grad_enabled() or is_watched() or is_transformed() or not logits.is_cpu:
            return states[0], Skip(states, _weights(logits, *settings), options.history_size)
        return states[0], Skip(states, _known_weights(tuple(logits.tolist()), *settings), options.history_size)

    @staticmethod
    def write(pending: Skip, update: Tensor) -> States:
        (states, weights, history_size), mixed = pending, update
        if isinstance(weights, Tensor):
            for state, weight in zip(states, weights.split(1), strict=True):
                mixed = torch.addcmul(mixed, state, weight)
        else:
            # With several terms, a 16-bit sum is rounded once, as in training.
            mixed = mixed if weights[0] == 1 or mixed.dtype == torch.float64 else mixed.float()
            for state, share in zip(states, weights, strict=True):
                if share:
                    mixed = torch.add(mixed, state, alpha=share)
        return (mixed.to(states[0].dtype).contiguous(), *states[: history_size - 1])

    @classmethod
    def write_in_turn(cls, pending: Skip, first: Tensor, second: Tensor) -> States:
        latest, *earlier = cls.write(pending, first)
        return (latest + second, *earlier)

    @staticmethod
    def settle(state: States) -> Tensor:
        return torch.stack(state, -2)

    @staticmethod
    def exit(state: Tensor) -> Tensor:
        return state[..., 0, :]

    def measure(self, hidden: Tensor, pending: Skip, select: Select, carried: Tensor | None) -> tuple[Figures, Tensor]:
        """Carries how much of the embedding the skips bring into each state."""
        options, size = self.site.options, pending.history_size
        weights = torch.as_tensor(pending.weights, dtype=torch.float32, device=hidden.device)
        paths = weights.new_ones(1) if carried is None else carried.to(weights.device)
        paths = torch.cat([(weights @ paths)[None], paths])[:size]
        row, plain = torch.nn.functional.pad(weights, (0, size - len(weights))), torch.eye(1, size).to(weights)
        start = _weights(torch.zeros_like(weights), options.manifold, options.identity_floor, 1.0)
        return figures.of_mixing(row[None, None], plain[None], paths[0].view(1, 1, 1)) | {
            "pre": weights.new_ones(1),
            "post": weights.new_ones(1),
            "zero_share": (weights == 0).float().mean(),
            "stream_norms": select(hidden).float().norm(dim=1).mean()[None],
            "movement": figures.movement(weights, start),
        }, paths


def _weights(logits: Tensor, manifold: str, floor: float, temperature: float) -> Tensor:
    values = logits.float() / temperature
    latest = torch.eye(1, len(values), dtype=values.dtype, device=values.device)[0]
    if manifold == "simplex":
        # The start is a vertex, where the true gradient is 0 for good.
        free = excess(values + latest, floor * latest, revives=True)
    else:
        free = (1 - floor) * (values + _SOFTMAX_GAP * latest).softmax(0)
    earlier = free[1:]
    return torch.cat([1 - earlier.sum(0, keepdim=True), earlier])


@functools.lru_cache(maxsize=4096)
def _known_weights(logits: tuple[float, ...], manifold: str, floor: float, temperature: float) -> tuple[float, ...]:
    values = torch.tensor(logits, dtype=torch.float32, device="cpu")
    return tuple(_weights(values, manifold, floor, temperature).tolist())


register_connection("history", HistoryConnection)
