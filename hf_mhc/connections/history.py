"""The kind "history": a single stream, whose skip connection mixes its last few states."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_mhc._upstream.torch import is_watched
from hf_mhc.connections import figures
from hf_mhc.connections.base import Connection, Figures, Mappings, Select
from hf_mhc.connections.registry import register_connection
from hf_mhc.core.mhc_kinds import History, Skip, history_weights
from hf_mhc.core.mhc_manifolds import is_transformed
from hf_mhc.options import HistoryOptions


class HistoryConnection(History, Connection):
    """The built-in kind "history". In inference on a CPU, it caches its weights, which are the same for every token."""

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
        # Cached numbers carry no gradient, would be constants to a compiler, and would make the host wait for a GPU.
        if self.training or torch.is_grad_enabled() or is_watched() or is_transformed() or not logits.is_cpu:
            return super().skip_weights(logits)
        options = self.site.options
        return _cached_weights(
            tuple(logits.tolist()), options.manifold, options.identity_floor, options.mixing_temperature
        )

    def mappings(self, hidden: Tensor, pending: Skip) -> Mappings:
        """Return the connection as one over `history_size` streams, which are the states with the latest first.

        The sublayer reads and writes the latest state. The first row of `H_res` holds the skip's weights, and the other
        rows move each state one place back.
        """
        size = pending.history_size
        weights = torch.as_tensor(pending.weights, dtype=torch.float32, device=hidden.device)
        identity = torch.eye(size, device=hidden.device)
        h_res = torch.cat([_as_row(weights, size), identity[:-1]])
        latest = identity[0].expand(*hidden.shape[:-1], size)
        return Mappings(latest, latest, h_res.expand(*hidden.shape[:-1], size, size))

    def measure(self, hidden: Tensor, pending: Skip, select: Select, carried: Tensor | None) -> tuple[Figures, Tensor]:
        """Return this sublayer's figures, and how much of the embedding the skips have brought into each state."""
        options = self.site.options
        size = pending.history_size
        weights = torch.as_tensor(pending.weights, dtype=torch.float32, device=hidden.device)
        one = weights.new_ones(1)
        shares = one if carried is None else carried.to(weights.device)
        shares = torch.cat([(weights @ shares)[None], shares])[:size]

        row = _as_row(weights, size)
        initial_weights = history_weights(torch.zeros_like(weights), options.manifold, options.identity_floor, 1.0)
        found = figures.of_mixing(row[None], _as_row(one, size)[None], shares[0].view(1, 1, 1))
        found |= figures.since_initialisation(
            Mappings(one[None], one[None], row[None]), Mappings(one, one, _as_row(initial_weights, size))
        )
        return found | {
            "pre": one,
            "post": one,
            "zero_share": (weights == 0).float().mean(),
            "stream_norms": select(hidden).float().norm(dim=1).mean()[None],
        }, shares


def _as_row(weights: Tensor, size: int) -> Tensor:
    """Return `weights` as a matrix `[1, size]`. The first sublayers have fewer states, and get zeros for the rest."""
    return torch.nn.functional.pad(weights, (0, size - len(weights)))[None]


@functools.lru_cache(maxsize=4096)
def _cached_weights(logits: tuple[float, ...], manifold: str, floor: float, temperature: float) -> tuple[float, ...]:
    """Return `history_weights` as Python numbers, which spares each step of decoding several small operations."""
    values = torch.tensor(logits, dtype=torch.float32, device="cpu")
    return tuple(history_weights(values, manifold, floor, temperature).tolist())


register_connection("history", HistoryConnection)
