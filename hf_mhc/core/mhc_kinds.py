"""The built-in kinds of connection, on the reference: several streams, grouped streams, and a history of states."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .mhc_connection import BaseConnection, ConnectionModule, Role, Site, constant
from .mhc_manifolds import Sinkhorn, create_manifold, simplex_excess
from .mhc_reference import Formula, Route, Unwritten, Weights, read_state, widen, write_state

PHI = Role("phi", 1e-3, rate_alone=3e-3, decays=True, in_pretraining=0.5)
# Decay would pull the biases, and so the mixing matrix, away from the identity.
BIAS = Role("bias", 3e-3, rate_alone=3e-2, in_pretraining=3.75)
ALPHA = Role("alpha", 1e-3, rate_alone=1e-2, in_pretraining=1.25)

# These options affect only how a model runs or was initialised, so they may differ from a checkpoint's.
RUN_TIME = ("checkpoint", "mixing_init", "stream_start")

# The parameter for each field of `Weights`.
_STORED_AS = ("phi", "rmsnorm_alpha", "bias", "phi_res", "rmsnorm_alpha_res", "bias_res", "phi_later")

_FAVOURED_SHARE = 0.7  # At initialisation, a sublayer reads this much from one stream, and the rest from the others.
# With `stream_start="blocks"`, a sublayer first writes this much to the stream of its block, and to each other one.
_OWN_WRITE, _OTHER_WRITE = 0.5, 0.1
_LONE_WRITE = 0.2  # A single stream gets what the mean of four does.
_MIXING_OF_BLOCKS = 8.0  # Each sublayer then keeps 99.9% of what tells the streams apart. At 2, it keeps 62%.
_SMALL_FFN_WRITE = 0.2  # With `stream_start="small_ffn"`, an FFN first writes this much to every stream.
_SOFTMAX_GAP = 6.0  # Each earlier state of a history starts with a share of about 0.2%.
_NEVER = -1e4  # The logit of a state that has no share.


class Streams(BaseConnection):
    """Hyper-connections: n residual streams, which each sublayer reads, writes and mixes."""

    # Trainer exempts names with "bias" or "rmsnorm" from weight decay; alpha is the scale after the RMS norm.
    roles: ClassVar = {
        "phi": PHI,
        "rmsnorm_alpha": ALPHA,
        "bias": BIAS,
        "phi_res": PHI,
        "rmsnorm_alpha_res": ALPHA,
        "bias_res": BIAS,
    }
    # The package's subclass replaces these two by the fused kernels.
    read_state: ClassVar[Any] = staticmethod(read_state)
    write_state: ClassVar[Any] = staticmethod(write_state)

    def __init__(self, site: Site, device: torch.device | None = None) -> None:
        super().__init__(site, device)
        self.weight_dtypes = [torch.float32 if name in self._parameters else None for name in _STORED_AS]

    def move_to(self, site: Site) -> None:
        self.site, self.manifold = site, create_manifold(site.options)
        iters = self.manifold.sinkhorn_iters if type(self.manifold) is Sinkhorn else 0
        # A sigmoid cannot reach 1, so a single stream is read whole.
        self.formula = Formula(site.eps, iters, self.manifold.unit_sums, site.options.expansion_rate == 1)
        self.is_ternary = not site.options.full_prec_under_bitnet
        self.temperature = site.options.mixing_temperature

    @classmethod
    def boundaries(cls, options: Any) -> dict[str, type[ConnectionModule]]:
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
                manifold = create_manifold(changed_options(options, {"mixing_init": _MIXING_OF_BLOCKS}))
        elif n > 1:
            # Each sublayer favours another stream. With equal shares, all streams would get the same gradient.
            bias[:n] = (1 - _FAVOURED_SHARE) / (n - 1)
            bias[self.site.position % n] = _FAVOURED_SHARE
            bias[:n].logit_()
        if options.stream_start == "small_ffn" and self.site.sublayer.startswith("ffn"):
            bias[n:].fill_(_SMALL_FFN_WRITE / 2).logit_()
        # A low temperature would saturate the initial matrix, and its gradient would vanish.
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
    def enter(hidden: Tensor, options: Any) -> Tensor:
        return hidden.unsqueeze(-2).expand(*hidden.shape[:-1], options.expansion_rate, hidden.shape[-1])

    def forward(self, state: Any) -> tuple[Tensor, Any]:
        # Offloading libraries walk a module's arguments and results, and give named tuples back as plain ones.
        return self.read(Unwritten(Route(*state[0]), state[1]) if type(state) is tuple else state)

    def read(self, state: Tensor | Unwritten) -> tuple[Tensor, Route]:
        weights = self.weights()
        if self.is_ternary:
            weights = weights._replace(
                phi=_ternary(weights.phi), phi_res=_ternary(weights.phi_res), phi_later=_ternary(weights.phi_later)
            )
        if self.temperature != 1:
            weights = tempered(weights, self.temperature)
        return self.read_state(state, weights, self.formula, self.manifold)

    @staticmethod
    def write(pending: Route, update: Tensor) -> Unwritten:
        return Unwritten(Route(*pending) if type(pending) is tuple else pending, update)

    @classmethod
    def write_in_turn(cls, pending: Route, first: Tensor, second: Tensor) -> Unwritten:
        written = cls.write(pending, first)
        return cls.write(written.route.without_mixing(cls.write_state(written)), second)

    @classmethod
    def settle(cls, state: Tensor | Unwritten) -> Tensor:
        return state if isinstance(state, Tensor) else cls.write_state(state)

    @staticmethod
    def exit(state: Tensor) -> Tensor:
        return state.mean(-2)

    def extra_repr(self) -> str:
        return f"streams={self.site.options.expansion_rate}, manifold={self.manifold}"

    def weights(self) -> Weights:
        """Return a named tuple of `phi`, `alpha` and `bias`, and the same three with `_res`, in fp32.

        Of n streams, the first n rows give `pre`, the next n `post`, and those with `_res` the mixing logits.
        """
        # Attribute lookup on a module is slow enough to show in decoding.
        found: list[Any] = [*map(self._parameters.get, _STORED_AS)]
        if [getattr(weight, "dtype", None) for weight in found] != self.weight_dtypes:
            # DeepSpeed casts the parameters, and a parametrisation replaces them by properties.
            expected = zip(_STORED_AS, self.weight_dtypes, strict=True)
            found = [None if dtype is None else self._widened(name) for name, dtype in expected]
        return Weights(*found)

    def _widened(self, name: str) -> Tensor:
        if (weight := getattr(self, name)) is None:
            raise ValueError(
                f"An mHC connection's parameter {name} is None. Restore it. For connections "
                "without it, build the model with dynamic=False or manifold='identity'."
            )
        return widen(weight)


class GroupedStreams(Streams):
    """Unmixed streams, projected once a layer: by `phi` for its first connection, and by `phi_later` for the rest."""

    roles: ClassVar = {**Streams.roles, "phi_later": PHI}

    def start(self) -> dict[str, Tensor]:
        values = super().start()
        later = self.site.total_in_layer - 1
        if self.site.position_in_layer:
            values.pop("phi", None)
        elif later and "phi" in values:
            values["phi_later"] = constant(0, later * len(values["phi"]), values["phi"].shape[1])
        return values

    def read(self, state: Tensor | Unwritten) -> tuple[Tensor, Route]:
        later = None if isinstance(state, Tensor) else state.route.later
        if later is None:
            return super().read(state)
        rows = 2 * self.site.options.expansion_rate
        is_last = later.shape[-1] == rows
        weights = self.weights()._replace(projected=later if is_last else later[..., :rows])
        hidden, route = self.read_state(state, weights, self.formula, self.manifold)
        return hidden, route if is_last else route._replace(later=later[..., rows:])


class _Projection(ConnectionModule):
    """A linear map that is added to the plain entry or exit. It is initialised to zero."""

    roles: ClassVar = {"weight": Role("boundary", decays=True)}
    weight: Tensor

    def project(self, values: Tensor) -> Tensor:
        return torch.nn.functional.linear(values.to(self.weight.dtype), self.weight)


class LearnedEntry(_Projection):
    """Each stream begins as the embedding plus a linear map of it."""

    def start(self) -> dict[str, Tensor]:
        return {"weight": constant(0, self.site.options.expansion_rate * self.site.width, self.site.width)}

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        streams = hidden.unsqueeze(-2) + self.project(hidden).unflatten(-1, (-1, hidden.shape[-1]))
        return streams.to(hidden.dtype), None


class LearnedExit(_Projection):
    """The streams end as their mean plus a linear map of them all."""

    def start(self) -> dict[str, Tensor]:
        return {"weight": constant(0, self.site.width, self.site.options.expansion_rate * self.site.width)}

    def forward(self, streams: Tensor) -> tuple[Tensor, None]:
        return (streams.mean(-2) + self.project(streams.flatten(-2))).to(streams.dtype), None


class TableEntry(ConnectionModule):
    """Each stream begins with an embedding of its own, added to the model's. It is initialised to zero."""

    roles: ClassVar = {"table": Role("boundary")}
    needs_token_ids = True
    table: Tensor

    def start(self) -> dict[str, Tensor]:
        return {"table": constant(0, self.site.vocab_size, self.site.options.expansion_rate * self.site.width)}

    def resized(self, parameter: str, shape: torch.Size) -> Tensor:
        return torch.nn.functional.pad(self.table, (0, 0, 0, shape[0] - len(self.table)))

    def forward(self, hidden: Tensor, token_ids: Tensor) -> tuple[Tensor, None]:
        rows = torch.nn.functional.embedding(token_ids, self.table).unflatten(-1, (-1, hidden.shape[-1]))
        return (hidden.unsqueeze(-2) + rows).to(hidden.dtype), None


States = tuple[Tensor, ...]  # The latest comes first.


class Skip(NamedTuple):
    """What the read of a history leaves for its write."""

    states: States
    weights: Tensor | Sequence[float]
    history_size: int


class History(BaseConnection):
    """One stream, with `x_next = sum(weights[k] * states[k]) + update`, and the same weights for every token.

    The logits are offsets from the plain skip, so the initialisation is the same at any temperature.
    """

    roles: ClassVar = {"bias_res": BIAS}
    bias_res: Tensor

    def start(self) -> dict[str, Tensor]:
        return {"bias_res": constant(0, min(self.site.options.history_size, self.site.position + 1))}

    def resized(self, parameter: str, shape: Sequence[int]) -> Tensor:
        return torch.nn.functional.pad(self.bias_res, (0, shape[0] - len(self.bias_res)), value=_NEVER)

    @staticmethod
    def enter(hidden: Tensor, options: Any) -> Tensor:
        return hidden.unsqueeze(-2)

    def read(self, state: Tensor | States) -> tuple[Tensor, Skip]:
        states = state.unbind(-2) if isinstance(state, Tensor) else state
        # The two lengths differ once layers have been removed or added.
        logits = self.bias_res if len(self.bias_res) == len(states) else self.resized("bias_res", (len(states),))
        return states[0], Skip(states, self.skip_weights(logits), self.site.options.history_size)

    def skip_weights(self, logits: Tensor) -> Tensor | Sequence[float]:
        """Return the share of each state in the skip."""
        options = self.site.options
        return history_weights(logits, options.manifold, options.identity_floor, options.mixing_temperature)

    @staticmethod
    def write(pending: Skip, update: Tensor) -> States:
        states, weights, history_size = pending
        mixed = update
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

    @classmethod
    def settle(cls, state: States) -> Tensor:
        return torch.stack(state, -2)

    @staticmethod
    def exit(state: Tensor) -> Tensor:
        return state[..., 0, :]


KINDS: dict[str, type[BaseConnection]] = {"streams": Streams, "grouped": GroupedStreams, "history": History}


def history_weights(logits: Tensor, manifold: str, floor: float, temperature: float) -> Tensor:
    """Return weights that sum to 1, of which the first, for the latest state, is at least `floor`."""
    values = logits.float() / temperature
    latest = torch.eye(1, len(values), dtype=values.dtype, device=values.device)[0]
    if manifold == "simplex":
        # The initial point is a vertex of the simplex, where the true gradient would stay 0.
        free = simplex_excess(values + latest, floor * latest, revives=True)
    else:
        free = (1 - floor) * (values + _SOFTMAX_GAP * latest).softmax(0)
    earlier = free[1:]
    return torch.cat([1 - earlier.sum(0, keepdim=True), earlier])


def changed_options(options: Any, changes: dict[str, Any]) -> Any:
    """Return a copy of a kind's options, with those of `changes` that the kind has."""
    changed = copy.copy(options)
    vars(changed).update({name: value for name, value in changes.items() if name in vars(options)})
    return changed


def tempered(weights: Weights, temperature: float) -> Weights:
    """Divide the mixing logits by `temperature`."""
    alpha, bias = (None if each is None else each / temperature for each in (weights.alpha_res, weights.bias_res))
    return weights._replace(alpha_res=alpha, bias_res=bias)


def _ternary(weight: Tensor | None) -> Tensor | None:
    """Round to -1, 0 or 1 times the mean magnitude, as BitNet does. The gradient passes straight through."""
    if weight is None:
        return None
    latent = weight.detach()
    step = latent.abs().mean().clamp(min=1e-5)
    return (latent / step).round().clamp(-1, 1) * step + (weight - latent)
