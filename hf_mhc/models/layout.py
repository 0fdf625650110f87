"""How a family's decoder layer is put together."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_mhc._upstream.torch import children
from hf_mhc._upstream.transformers import renamed_arguments
from hf_mhc.connections.base import SUFFIX

# The base class of the families' decoder layers.
Layer: TypeAlias = GradientCheckpointingLayer
# The arguments of a layer's call, by name. A branch may leave its other results here.
Call = dict[str, Any]
Compute = Callable[[Layer, Tensor, Call], Tensor]
Finish = Callable[[Layer, Tensor, Call], Any]
# The key in a call for all that the attention returned.
RESULTS = "mhc_results"


class Branch(NamedTuple):
    """What a layer adds to its residual stream. The name is that of its connection, without the plan's suffix."""

    name: str
    compute: Compute

    @property
    def gain_names(self) -> tuple[str, str]:
        return f"{self.name}_read{SUFFIX}", f"{self.name}_write{SUFFIX}"

    def with_gains(self) -> Self:
        return self._replace(compute=partial(_between, *self.gain_names, self.compute))


def _between(before: str, after: str, compute: Compute, layer: nn.Module, hidden: Tensor, call: Call) -> Tensor:
    modules = children(layer)
    return modules[after](compute(layer, modules[before](hidden), call))


class Plan(NamedTuple):
    """One layer's sublayers. Each is one branch, or the two of a parallel block."""

    sublayers: tuple[tuple[Branch, ...], ...]
    sums_first: bool = False
    # For a layer that changes its whole state at the start or the end, or returns more than the state.
    prepare: Compute | None = None
    finish: Finish | None = None
    suffix: str = SUFFIX

    def with_gains(self) -> Self:
        return self._replace(sublayers=tuple(tuple(map(Branch.with_gains, each)) for each in self.sublayers))


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a decoder layer computes `x + scale * after(sublayer(before(x)))`, for attention and then for the FFN.

    The fields name attributes of the layer, and the defaults are Llama's. None skips a step.

    Args:
        before_attention: Usually a norm.
        attention: Gets the layer's other arguments. Of several names, each layer uses the first that it has.
        after_attention: A norm or a dropout.
        before_ffn: Usually a norm.
        ffn: Gets only the hidden state.
        after_ffn: A norm or a dropout.
        scale: A number by which both updates are multiplied.
        parallel: Both sublayers read the layer's input. Their updates are added to it "in turn", or "summed" first.
        layers: The list of layers, in the backbone.
        requires: Values that the config must have for this layout to hold.
    """

    before_attention: str | None = "input_layernorm"
    attention: str | tuple[str, ...] = "self_attn"
    after_attention: str | None = None
    before_ffn: str | None = "post_attention_layernorm"
    ffn: str = "mlp"
    after_ffn: str | None = None
    scale: str | None = None
    parallel: Literal["in turn", "summed"] | None = None
    layers: str = "layers"
    requires: Mapping[str, Any] = field(default_factory=dict)

    def plan(self, layer: nn.Module) -> Plan:
        attention = steps(layer, self.before_attention, self.attention, self.after_attention, self.scale)
        ffn = steps(layer, self.before_ffn, self.ffn, self.after_ffn, self.scale, takes_call=False)
        if self.parallel:
            return Plan(((Branch("attn", attention), Branch("ffn", ffn)),), sums_first=self.parallel == "summed")
        return in_sequence(attention, ffn)


def in_sequence(attention: Compute, ffn: Compute, finish: Finish | None = None) -> Plan:
    return Plan(((Branch("attn", attention),), (Branch("ffn", ffn),)), finish=finish)


class Steps(NamedTuple):
    """`scale * after(core(before(x)))`. Unless `renamed` is None, the core gets the layer's arguments."""

    before: str | None
    core: str
    after: str | None
    scale: str | None
    renamed: dict[str, str | None] | None
    takes_keyword: bool

    def compute(self, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
        before, core, after, scale, renamed, takes_keyword = self
        passed: dict[Any, Any] = call
        if renamed:
            passed = {renamed.get(name, name): value for name, value in call.items() if renamed.get(name, name)}
        modules = children(layer)  # Attribute lookup on a module is slow enough to show in decoding.
        inputs = (
            hidden if before is None else (modules[before] if before in modules else getattr(layer, before))(hidden)
        )
        sublayer = modules[core] if core in modules else getattr(layer, core)
        if renamed is None:
            update = sublayer(inputs)
        elif takes_keyword:
            update = sublayer(hidden_states=inputs, **passed)
        else:
            update = sublayer(inputs, **passed)
        if isinstance(update, tuple):
            call.setdefault(RESULTS, update)
            update = update[0]
        if update.ndim != hidden.ndim:  # Some mixtures of experts leave the tokens flattened.
            update = update.view_as(hidden)
        if after is not None:
            update = getattr(layer, after)(update)
        return update if scale is None else update * getattr(layer, scale)


def steps(
    layer: nn.Module,
    before: str | None,
    core: str | tuple[str, ...],
    after: str | None = None,
    scale: str | None = None,
    takes_call: bool = True,
    renames: Mapping[str, str | None] | None = None,
) -> Compute:
    for name in filter(None, (before, after, scale)):
        first_present(layer, name)
    core = first_present(layer, core)
    renamed = None
    if takes_call:
        renamed = renamed_arguments(getattr(layer, core), argument_names(layer)) | dict(renames or {})
    # As the families do. Hooks and wrappers of the attention rely on it.
    takes_keyword = (
        core == "self_attn" and "hidden_states" in inspect.signature(type(getattr(layer, core)).forward).parameters
    )
    return Steps(before, core, after, scale, renamed, takes_keyword).compute


def argument_names(layer: nn.Module) -> tuple[str, ...]:
    """Those after the hidden state."""
    return tuple(inspect.signature(type(layer).forward).parameters)[2:]


def first_present(module: nn.Module, names: str | tuple[str, ...]) -> str:
    for name in (names,) if isinstance(names, str) else names:
        if getattr(module, name, None) is not None:
            return name
    raise ValueError(
        f"The layout of this model type names {names!r}, but {type(module).__name__} has only "
        f"{', '.join(dict(module.named_children()))}. Correct it with hf_mhc.register_layout."
    )
