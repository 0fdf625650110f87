"""The kind "history": a single stream, whose skip mixes its last few states."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_watched
from hf_mhc.connections import figures
from hf_mhc.connections.base import Connection, Figures, Select
from hf_mhc.connections.registry import register_connection
from hf_mhc.core.mhc_kinds import History, Skip, history_weights
from hf_mhc.core.mhc_manifolds import is_transformed
from hf_mhc.options import HistoryOptions


class HistoryConnection(History, Connection):
    """The built-in kind "history". In decoding on a CPU, it works its weights out once."""

    Options = HistoryOptions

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

    def skip_weights(self, logits: Tensor) -> Tensor | Sequence[float]:
        if self.training or torch.is_grad_enabled() or is_watched() or is_transformed() or not logits.is_cpu:
            return super().skip_weights(logits)
        options = self.site.options
        return _known_weights(
            tuple(logits.tolist()), options.manifold, options.identity_floor, options.mixing_temperature
        )

    def measure(self, hidden: Tensor, pending: Skip, select: Select, carried: Tensor | None) -> tuple[Figures, Tensor]:
        """Carry on how much of the embedding the skips bring into each state."""
        options, size = self.site.options, pending.history_size
        weights = torch.as_tensor(pending.weights, dtype=torch.float32, device=hidden.device)
        paths = weights.new_ones(1) if carried is None else carried.to(weights.device)
        paths = torch.cat([(weights @ paths)[None], paths])[:size]
        row, plain = torch.nn.functional.pad(weights, (0, size - len(weights))), torch.eye(1, size).to(weights)
        start = history_weights(torch.zeros_like(weights), options.manifold, options.identity_floor, 1.0)
        return figures.of_mixing(row[None, None], plain[None], paths[0].view(1, 1, 1)) | {
            "pre": weights.new_ones(1),
            "post": weights.new_ones(1),
            "zero_share": (weights == 0).float().mean(),
            "stream_norms": select(hidden).float().norm(dim=1).mean()[None],
            "movement": figures.movement(weights, start),
        }, paths


@functools.lru_cache(maxsize=4096)
def _known_weights(logits: tuple[float, ...], manifold: str, floor: float, temperature: float) -> tuple[float, ...]:
    values = torch.tensor(logits, dtype=torch.float32, device="cpu")
    return tuple(history_weights(values, manifold, floor, temperature).tolist())


register_connection("history", HistoryConnection)
