"""The kinds "streams" and "grouped", on the fused kernels."""

from typing import ClassVar

import torch
from torch import Tensor

from hf_mhc import kernels, manifolds
from hf_mhc.connections import figures
from hf_mhc.connections.base import Connection, Figures, Mappings, Select
from hf_mhc.connections.registry import register_connection
from hf_mhc.core import mhc_reference as reference
from hf_mhc.core.mhc_kinds import GroupedStreams, Streams, tempered
from hf_mhc.core.mhc_manifolds import MANIFOLDS, create_manifold, manifold_options
from hf_mhc.core.mhc_reference import Route, Weights
from hf_mhc.options import GroupedOptions, StreamOptions


class StreamConnection(Streams, Connection):
    """The built-in kind "streams". A subclass, registered under a name of its own, runs on the same kernels.

    It may add options, override `start` and `boundaries`, compute the `weights` from other parameters, or wrap `read`.
    Within a layer, the state is not yet a tensor: `settle` makes it one.
    """

    Options: ClassVar[type[StreamOptions]] = StreamOptions
    read_state = staticmethod(kernels.read)
    write_state = staticmethod(kernels.write)

    @classmethod
    def unused(cls, options: StreamOptions) -> set[str]:
        if options.manifold == "softmax" and "softmax" not in MANIFOLDS:
            raise ValueError(
                "manifold='softmax' is for connection='history'. "
                f"Set that option too, or use one of these manifolds: {', '.join(MANIFOLDS)}."
            )
        manifold = manifolds.named(options.manifold)
        if options.expansion_rate > manifold.most_streams:
            raise ValueError(
                f"manifold={options.manifold!r} needs too many logits for expansion_rate={options.expansion_rate}. "
                f"Use at most {manifold.most_streams} streams, or manifold='sinkhorn'."
            )
        unused = {"sinkhorn_iters", "mixing_init", "identity_floor"} - set(manifold_options(manifold))
        if not options.dynamic:
            unused |= {"gating_init", "full_prec_under_bitnet"}
        if not manifold.has_temperature:
            unused.add("mixing_temperature")
        return unused

    @classmethod
    def starts_exactly(cls, options: StreamOptions) -> bool:
        if options.stream_start not in (None, "equal"):
            return False
        manifold = create_manifold(options)
        n = options.expansion_rate
        return manifold.unit_sums or torch.allclose(manifold(manifold.start(n), n).sum(0), torch.ones(n))

    def mappings(self, hidden: Tensor, pending: Route) -> Mappings:
        return figures.mappings_of(pending)

    def measure(self, hidden: Tensor, pending: Route, select: Select, carried: Tensor | None) -> tuple[Figures, Tensor]:
        found, product = figures.of_streams(pending, select, carried)
        current = Mappings(*(select(each).float() for each in figures.mappings_of(pending)))
        return found | figures.since_initialisation(current, self._initial_mappings()), product

    def _initial_mappings(self) -> Mappings:
        """Return the coefficients that the initial biases give. They hold for every token, because `phi` is 0 then."""
        initial = self.initial_values()
        weights = Weights(None, None, initial["bias"], None, None, initial.get("bias_res"))
        streams = torch.ones(self.site.options.expansion_rate, 1, device="cpu")
        _, gates = reference.read(streams, tempered(weights, self.temperature), self.formula, self.manifold)
        return figures.mappings(gates, len(streams))


class GroupedConnection(GroupedStreams, StreamConnection):
    """The built-in kind "grouped": unmixed streams, and all of a layer's gates from the streams as they enter it."""

    Options = GroupedOptions


register_connection("streams", StreamConnection)
register_connection("grouped", GroupedConnection)
