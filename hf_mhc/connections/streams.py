"""Hyper-connections: n residual streams, which each sublayer reads, writes and mixes."""

from typing import ClassVar

import torch
from torch import Tensor

from hf_mhc import kernels
from hf_mhc._upstream.torch import own_parameters
from hf_mhc.connections import figures
from hf_mhc.connections.base import Connection, ConnectionModule, Figures, Role, Select, Site, constant
from hf_mhc.connections.registry import register_connection
from hf_mhc.kernels import reference
from hf_mhc.manifolds import base as manifolds
from hf_mhc.manifolds.sinkhorn import Sinkhorn
from hf_mhc.options import StreamOptions

PHI = Role("phi", 1e-3, rate_alone=3e-3, decays=True, in_pretraining=0.5)
# Decay would pull the biases, and so the mixing matrix, away from the identity.
BIAS = Role("bias", 3e-3, rate_alone=3e-2, in_pretraining=3.75)
ALPHA = Role("alpha", 1e-3, rate_alone=1e-2, in_pretraining=1.25)

_FAVOURED_SHARE = 0.7
_OWN_WRITE, _OTHER_WRITE = 0.5, 0.1
_LONE_WRITE = 0.2  # A single stream gets what the mean of four does.
_MIXING_OF_BLOCKS = 8.0  # Each sublayer then keeps 99.9% of what tells the streams apart. At 2, it keeps 62%.
# Trainer exempts names with "bias" or "rmsnorm" from weight decay; alpha is the gain after the RMS norm.
_ROLES = {
    "phi": PHI,
    "rmsnorm_alpha": ALPHA,
    "bias": BIAS,
    "phi_res": PHI,
    "rmsnorm_alpha_res": ALPHA,
    "bias_res": BIAS,
}


class StreamConnection(Connection):
    """The built-in kind "streams". A subclass, registered under a name of its own, runs on the same kernels.

    It may add options, change `start` and `boundaries`, compute the `weights` from other parameters, or wrap `read`.
    Within a layer, the state is not yet a tensor: `settle` makes it one.
    """

    Options: ClassVar[type[StreamOptions]] = StreamOptions
    roles: ClassVar = _ROLES
    stored_as: ClassVar[tuple[str, ...]] = tuple(_ROLES)  # The parameter for each field of `Weights`.

    def __init__(self, site: Site, device: torch.device | None = None) -> None:
        super().__init__(site, device)
        self.weight_names = tuple(
            (index, name) for index, name in enumerate(self.stored_as) if name in own_parameters(self)
        )

    def move_to(self, site: Site) -> None:
        self.site, self.manifold = site, manifolds.create(site.options)
        iters = self.manifold.sinkhorn_iters if type(self.manifold) is Sinkhorn else 0
        # A sigmoid cannot reach 1, so a single stream is read whole.
        self.formula = kernels.Formula(site.eps, iters, self.manifold.unit_sums, site.options.expansion_rate == 1)
        # All that comes between the parameters and the kernels.
        wanted = {
            _with_ternary_phi: not site.options.full_prec_under_bitnet,
            _tempered: site.options.mixing_temperature != 1,
        }
        self.adjustments = tuple(filter(wanted.get, wanted))

    @classmethod
    def unused(cls, options: StreamOptions) -> set[str]:
        if options.manifold == "softmax" and "softmax" not in manifolds.MANIFOLDS:
            raise ValueError(
                f"manifold='softmax' is for connection='history'. Set that, or use {', '.join(manifolds.MANIFOLDS)}."
            )
        manifold = manifolds.named(options.manifold)
        if options.expansion_rate > manifold.most_streams:
            raise ValueError(
                f"manifold={options.manifold!r} needs too many logits for expansion_rate={options.expansion_rate}. "
                f"Use at most {manifold.most_streams} streams, or manifold='sinkhorn'."
            )
        unused = {"sinkhorn_iters", "mixing_init", "identity_floor"} - set(manifolds.arguments(manifold))
        unused |= set() if options.dynamic else {"gating_init", "full_prec_under_bitnet"}
        return unused if manifold.has_temperature else unused | {"mixing_temperature"}

    @classmethod
    def starts_exactly(cls, options: StreamOptions) -> bool:
        if options.stream_start == "blocks":
            return False
        manifold, n = manifolds.create(options), options.expansion_rate
        return manifold.unit_sums or torch.allclose(manifold(manifold.start(n), n).sum(0), torch.ones(n))

    @classmethod
    def boundaries(cls, options: StreamOptions) -> dict[str, type[ConnectionModule]]:
        if options.boundary == "tables":
            return {"enter": TableEntry}
        return {"enter": LearnedEntry, "exit": LearnedExit} if options.boundary == "learned" else {}

    def role(self, parameter: str) -> Role:
        role = super().role(parameter)
        return role._replace(factor=self.manifold.rate_factor) if parameter.endswith("_res") else role

    def start(self) -> dict[str, Tensor]:
        options, n = self.site.options, self.site.options.expansion_rate
        bias = torch.zeros(2 * n, dtype=torch.float32)
        manifold, alpha = self.manifold, options.gating_init
        if options.stream_start == "blocks":
            # A single stream is read whole, whatever its bias.
            bias[:n], bias[n:] = 1 / max(n, 2), _OTHER_WRITE / 2
            bias[n + self.site.position * n // self.site.total] = (_OWN_WRITE if n > 1 else _LONE_WRITE) / 2
            bias, alpha = bias.logit(), 10 * alpha
            if options.mixing_init is None:
                manifold = manifolds.create(options.model_copy(update={"mixing_init": _MIXING_OF_BLOCKS}))
        elif n > 1:
            # Each sublayer favours another stream. With equal shares, all streams would get the same gradient.
            bias[:n] = (1 - _FAVOURED_SHARE) / (n - 1)
            bias[self.site.position % n] = _FAVOURED_SHARE
            bias[:n].logit_()
        # A low temperature would saturate the start, where nothing learns.
        bias_res = min(1.0, options.mixing_temperature) * manifold.start(n).float()
        values = {}
        for suffix, biases, alphas in (("", bias, 2), ("_res", bias_res, 1)):
            if len(biases) and options.dynamic:
                values[f"phi{suffix}"] = constant(0, len(biases), n * self.site.width)
                values[f"rmsnorm_alpha{suffix}"] = constant(alpha, alphas)
            if len(biases):
                values[f"bias{suffix}"] = biases
        return values

    @staticmethod
    def enter(hidden: Tensor, options: StreamOptions) -> Tensor:
        return hidden.unsqueeze(-2).expand(*hidden.shape[:-1], options.expansion_rate, hidden.shape[-1])

    def read(self, state: Tensor | kernels.Unwritten) -> tuple[Tensor, kernels.Route]:
        weights = self.weights()
        for adjust in self.adjustments:
            weights = adjust(weights, self.site.options)
        return kernels.read(state, weights, self.formula, self.manifold)

    @staticmethod
    def write(pending: kernels.Route, update: Tensor) -> kernels.Unwritten:
        return kernels.Unwritten(pending, update)

    @classmethod
    def write_in_turn(cls, pending: kernels.Route, first: Tensor, second: Tensor) -> kernels.Unwritten:
        return cls.write(pending.without_mixing(kernels.write(cls.write(pending, first))), second)

    @staticmethod
    def settle(state: Tensor | kernels.Unwritten) -> Tensor:
        return state if isinstance(state, Tensor) else kernels.write(state)

    @staticmethod
    def exit(state: Tensor) -> Tensor:
        return state.mean(-2)

    def measure(
        self, hidden: Tensor, pending: kernels.Route, select: Select, carried: Tensor | None
    ) -> tuple[Figures, Tensor]:
        found, product = figures.of_streams(pending, select, carried)
        return found | {"movement": figures.movement(select(pending.gates).float(), self._start_gates())}, product

    def extra_repr(self) -> str:
        return f"streams={self.site.options.expansion_rate}, manifold={self.manifold}"

    def weights(self) -> kernels.Weights:
        """For the kernels: a named tuple of `phi`, `alpha` and `bias`, and the same three with `_res`, in fp32.

        Of n streams, the first n rows give `pre`, the next n `post`, and those with `_res` the mixing logits.
        """
        stored = own_parameters(self)
        found: list[Tensor | None] = [None] * len(kernels.Weights._fields)
        for index, name in self.weight_names:
            if (weight := stored[name] if name in stored else getattr(self, name)) is None:
                raise ValueError(f"A connection's {name} is None. Restore it, or set the option that goes without it.")
            # DeepSpeed may have cast it.
            found[index] = weight if weight.dtype is torch.float32 else reference.widen(weight)
        return kernels.Weights._make(found)

    def _start_gates(self) -> Tensor:
        start = self.initial_values()
        weights = _tempered(
            kernels.Weights(None, None, start["bias"], None, None, start.get("bias_res")), self.site.options
        )
        streams = torch.ones(self.site.options.expansion_rate, 1, device="cpu")
        return reference.read(streams, weights, self.formula, self.manifold)[1]


class _Projection(ConnectionModule):
    """An addition to the plain boundary, which starts at zero."""

    roles: ClassVar = {"weight": Role("boundary", decays=True)}
    weight: Tensor

    def project(self, values: Tensor) -> Tensor:
        return torch.nn.functional.linear(values.to(self.weight.dtype), self.weight)


class LearnedEntry(_Projection):
    def start(self) -> dict[str, Tensor]:
        return {"weight": constant(0, self.site.options.expansion_rate * self.site.width, self.site.width)}

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        streams = hidden.unsqueeze(-2) + self.project(hidden).unflatten(-1, (-1, hidden.shape[-1]))
        return streams.to(hidden.dtype), None


class LearnedExit(_Projection):
    def start(self) -> dict[str, Tensor]:
        return {"weight": constant(0, self.site.width, self.site.options.expansion_rate * self.site.width)}

    def forward(self, streams: Tensor) -> tuple[Tensor, None]:
        return (streams.mean(-2) + self.project(streams.flatten(-2))).to(streams.dtype), None


class TableEntry(ConnectionModule):
    """Each stream begins with an embedding of its own, beside the model's. It starts at zero."""

    roles: ClassVar = {"table": Role("boundary")}
    needs_token_ids = True
    table: Tensor

    def start(self) -> dict[str, Tensor]:
        return {"table": constant(0, self.site.vocab_size, self.site.options.expansion_rate * self.site.width)}

    def resized(self, parameter: str, shape: torch.Size) -> Tensor:
        return torch.nn.functional.pad(self.table, (0, 0, 0, shape[0] - len(self.table)))

    def forward(self, hidden: Tensor, token_ids: Tensor) -> tuple[Tensor, None]:
        own = torch.nn.functional.embedding(token_ids, self.table).unflatten(-1, (-1, hidden.shape[-1]))
        return (hidden.unsqueeze(-2) + own).to(hidden.dtype), None


def _tempered(weights: kernels.Weights, options: StreamOptions) -> kernels.Weights:
    temperature = options.mixing_temperature
    alpha, bias = (None if each is None else each / temperature for each in (weights.alpha_res, weights.bias_res))
    return weights._replace(alpha_res=alpha, bias_res=bias)


def _with_ternary_phi(weights: kernels.Weights, options: StreamOptions) -> kernels.Weights:
    return weights._replace(phi=_ternary(weights.phi), phi_res=_ternary(weights.phi_res))


def _ternary(weight: Tensor | None) -> Tensor | None:
    """BitNet's rule: -1, 0 or 1 times the mean magnitude. The gradient passes straight through."""
    if weight is None:
        return None
    latent = weight.detach()
    step = latent.abs().mean().clamp(min=1e-5)
    return (latent / step).round().clamp(-1, 1) * step + (weight - latent)


register_connection("streams", StreamConnection)
