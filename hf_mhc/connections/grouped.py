"""Grouped connections: unmixed streams, and all of a layer's gates from the streams as they enter it."""

from typing import ClassVar

from torch import Tensor

from hf_mhc import kernels
from hf_mhc.connections.base import constant
from hf_mhc.connections.registry import register_connection
from hf_mhc.connections.streams import PHI, StreamConnection
from hf_mhc.options import GroupedOptions


class GroupedConnection(StreamConnection):
    """A layer's first connection projects the streams for all of them: by `phi` for itself, and by `phi_later`."""

    Options = GroupedOptions
    roles: ClassVar = {**StreamConnection.roles, "phi_later": PHI}
    stored_as = ("phi", "rmsnorm_alpha", "bias", "phi_later")

    def start(self) -> dict[str, Tensor]:
        values, later = super().start(), self.site.total_in_layer - 1
        if self.site.position_in_layer:
            values.pop("phi", None)
        elif later and "phi" in values:
            values["phi_later"] = constant(0, later * len(values["phi"]), values["phi"].shape[1])
        return values

    def read(self, state: Tensor | kernels.Unwritten) -> tuple[Tensor, kernels.Route]:
        later = None if isinstance(state, Tensor) else state.route.later
        if later is None:
            return super().read(state)
        own, weights = 2 * self.site.options.expansion_rate, self.weights()
        if later.shape[-1] == own:
            return kernels.read(state, weights._replace(projected=later), self.formula, self.manifold)
        hidden, route = kernels.read(state, weights._replace(projected=later[..., :own]), self.formula, self.manifold)
        return hidden, route._replace(later=later[..., own:])


register_connection("grouped", GroupedConnection)
