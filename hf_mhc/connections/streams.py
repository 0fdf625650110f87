"""The kinds "streams" and "grouped", on the fused kernels."""

from typing import ClassVar

import torch
from torch import Tensor

from hf_mhc import kernels, manifolds
from hf_mhc.connections import figures
from hf_mhc.connections.base import Connection, Figures, Select
from hf_mhc.connections.registry import register_connection
from hf_mhc.core import mhc_reference as reference
from hf_mhc.core.mhc_kinds import GroupedStreams, Streams, tempered
from hf_mhc.core.mhc_manifolds import MANIFOLDS, create_manifold, manifold_options
from hf_mhc.core.mhc_reference import Route, Weights
from hf_mhc.options import GroupedOptions, StreamOptions


class StreamConnection(Streams, Connection):
    """The built-in kind "streams". A subclass, registered under a name of its own, runs on the same kernels.

    It may add options, change `start` and `boundaries`, compute the `weights` from other parameters, or wrap `read`.
    Within a layer, the state is not yet a tensor: `settle` makes it one.
    """

    Options: ClassVar[type[StreamOptions]] = StreamOptions
    read_state = staticmethod(kernels.read)
    write_state = staticmethod(kernels.write)

    @classmethod
    def unused(cls, options: StreamOptions) -> set[str]:
        if options.manifold == "softmax" and "softmax" not in MANIFOLDS:
            raise ValueError(
                f"manifold='softmax' is for connection='history'. Set that, or use {', '.join(MANIFOLDS)}."
            )
        manifold = manifolds.named(options.manifold)
        if options.expansion_rate > manifold.most_streams:
            raise ValueError(
                f"manifold={options.manifold!r} needs too many logits for expansion_rate={options.expansion_rate}. "
                f"Use at most {manifold.most_streams} streams, or manifold='sinkhorn'."
            )
        unused = {"sinkhorn_iters", "mixing_init", "identity_floor"} - set(manifold_options(manifold))
        unused |= set() if options.dynamic else {"gating_init", "full_prec_under_bitnet"}
        return unused if manifold.has_temperature else unused | {"mixing_temperature"}

    @classmethod
    def starts_exactly(cls, options: StreamOptions) -> bool:
        if options.stream_start == "blocks":
            return False
        manifold, n = create_manifold(options), options.expansion_rate
        return manifold.unit_sums or torch.allclose(manifold(manifold.start(n), n).sum(0), torch.ones(n))

    def measure(self, hidden: Tensor, pending: Route, select: Select, carried: Tensor | None) -> tuple[Figures, Tensor]:
        found, product = figures.of_streams(pending, select, carried)
        return found | {"movement": figures.movement(select(pending.gates).float(), self._start_gates())}, product

    def _start_gates(self) -> Tensor:
        start = self.initial_values()
        weights = tempered(Weights(None, None, start["bias"], None, None, start.get("bias_res")), self.temperature)
        streams = torch.ones(self.site.options.expansion_rate, 1, device="cpu")
        return reference.read(streams, weights, self.formula, self.manifold)[1]


class GroupedConnection(GroupedStreams, StreamConnection):
    """The built-in kind "grouped": unmixed streams, and all of a layer's gates from the streams as they enter it."""

    Options = GroupedOptions


register_connection("streams", StreamConnection)
register_connection("grouped", GroupedConnection)
