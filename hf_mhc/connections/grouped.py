"""Grouped connections: unmixed streams, and all of a layer's gates from the streams as they enter it."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from hf_mhc import kernels
from hf_mhc.connections.base import constant
from hf_mhc.connections.registry import register_connection
from hf_mhc.connections.streams import PHI, StreamConnection
from hf_mhc.kernels import reference
from hf_mhc.kernels.types import Origin, Source
from hf_mhc.options import GroupedOptions, StreamOptions


class GroupedConnection(StreamConnection):
    """A layer's first connection projects the streams for all of them: by `phi` for itself, and by `phi_later`."""

    Options = GroupedOptions
    roles: ClassVar = {**StreamConnection.roles, "phi_later": PHI}
    stored_as = ("phi", "rmsnorm_alpha", "bias", "phi_later")

    @classmethod
    def from_scratch(cls, options: StreamOptions) -> dict[str, Any]:
        return {"stream_start": options.stream_start or "blocks"}

    def start(self) -> dict[str, Tensor]:
        values, later = super().start(), self.site.total_in_layer - 1
        if self.site.position_in_layer:
            values.pop("phi", None)
        elif later and "phi" in values:
            values["phi_later"] = constant(0, later * len(values["phi"]), values["phi"].shape[1])
        return values

    def read(self, state: Tensor | kernels.Unwritten) -> tuple[Tensor, kernels.Route]:
        weights, streams = self.weights(), self.settle(state)
        for adjust in self.adjustments:
            weights = adjust(weights, self.site.options)
        x, n, later = reference.widen(streams), streams.shape[-2], None
        with reference.without_autocast(streams):
            z = weights.bias.expand(*x.shape[:-2], -1)
            if weights.alpha is not None:
                if weights.phi is None:
                    projection = state.route.later  # type: ignore[union-attr]
                else:
                    flat = x.flatten(-2)
                    phi = weights.phi if weights.phi_res is None else torch.cat([weights.phi, weights.phi_res])
                    projection = flat @ phi.to(x).T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + self.site.eps)
                assert projection is not None
                z = z + weights.alpha.repeat_interleave(n) * projection[..., : 2 * n]
                later = projection[..., 2 * n :]
            pre = torch.ones_like(z[..., :n]) if n == 1 else z[..., :n].sigmoid()
            gates = torch.cat([pre, 2 * z[..., n:].sigmoid()], -1).to(x.dtype)
            hidden = (gates[..., None, :n] @ x).squeeze(-2).to(streams.dtype)
        return hidden, kernels.Route(streams, gates, Origin(Source(streams), self.formula, "reference"), later)


register_connection("grouped", GroupedConnection)
