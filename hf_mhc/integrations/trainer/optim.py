"""Learning rates for the connections, which hardly move at the rates that suit the base model.

Each default rate is one increasing function of the optimizer's rate, which `Rate.at` computes.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from hf_mhc import options
from hf_mhc.connections import Role, registry
from hf_mhc.connections.base import roles_of
from hf_mhc.core.mhc_connection import ChannelGain
from hf_mhc.core.mhc_kinds import LearnedEntry

Rates = Mapping[str, float]
Choice = Rates | Literal["pretraining"] | None

# From this rate of the optimizer on, the connections have their full rates. Below it, theirs fall in proportion.
_FULL_RATES_FROM = 2e-5
# The full rate of a role that has none of its own, on a frozen base. An adapter's rate would be far too high for it.
_RATE_ON_FROZEN_BASE = 2e-5


class Rate(NamedTuple):
    """How the learning rate of a role depends on the optimizer's."""

    value: float
    # A fixed rate is `value` itself, a capped one rises until it is `value`, and a multiple has no limit.
    rule: Literal["fixed", "capped", "multiple"]

    def at(self, lr: float | None) -> float | None:
        """Return the rate beside the optimizer's `lr`. If `lr` is unknown, return the full rate, if there is one."""
        if self.rule == "multiple":
            return None if lr is None else self.value * lr
        if self.rule == "fixed" or lr is None:
            return self.value
        return self.value * min(1.0, float(lr) / _FULL_RATES_FROM)


def param_groups(
    model: nn.Module, weight_decay: float = 0.0, connection_lr: Choice = None, lr: float | None = None
) -> list[dict[str, Any]]:
    """Group the trainable parameters of `model` for an Adam-like optimizer, with the connections at their own rates.

    Args:
        model: An mHC model, however it is wrapped.
        weight_decay: For the matrices alone.
        connection_lr: Rates by role, such as `{"phi": 1e-3}`, in place of the defaults, or "pretraining" for fixed
            multiples of `lr`. The base's weights get the optimizer's `lr`.
        lr: The optimizer's `lr`. Without it, the groups learn it from the optimizer that they are given to. Pass it
            for "pretraining", and if you copy the groups before the optimizer gets them.
    """
    if lr is not None and not 0 <= lr < math.inf:
        raise ValueError(f"lr must be a finite number, 0 or more, not {lr!r}.")
    roles = roles_of(model)
    rates = rates_for(model, chosen_rates(connection_lr, roles.values(), lr))
    base = [p for p in model.parameters() if p.requires_grad and p not in roles]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in base if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in base if p.ndim <= 1], "weight_decay": 0.0},
    ]
    for role, rate in rates.items():
        parameters = [p for p, its_role in roles.items() if its_role == role and p.requires_grad]
        group = {"params": parameters, **_settings(role, rate.at(lr), weight_decay)}
        groups.append(_GroupAwaitingLr(group, rate) if lr is None else group)
    return [group for group in groups if group["params"]]


class _GroupAwaitingLr(dict[str, Any]):
    """A group that sets its rate when an optimizer offers it the default `lr`, as PyTorch's do with `setdefault`."""

    def __init__(self, group: dict[str, Any], rate: Rate) -> None:
        super().__init__(group)
        self.rate = rate

    def setdefault(self, key: str, default: Any = None) -> Any:
        # A rate that the user has written into the group stays.
        if key == "lr" and self.get("lr") == self.rate.at(None):
            self["lr"] = self.rate.at(default)
        return super().setdefault(key, default)


def regroup(optimizer: Any, model: nn.Module, weight_decay: float, connection_lr: Choice) -> None:
    """Move the connections into groups of their own, at rates that follow those of the groups that they leave."""
    rates = rates_for(model, connection_lr)
    roles = {parameter: role for parameter, role in roles_of(model).items() if parameter.requires_grad}
    # A layer-wise optimizer, such as GaLore's, holds a separate optimizer for each parameter.
    if separate := getattr(optimizer, "optimizer_dict", None):
        for parameter, role in roles.items():
            group = separate[parameter].param_groups[0]
            group.update(_settings(role, rates[role].at(group["lr"]), weight_decay))
        return

    sources = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    new_groups: dict[tuple[Role, int], dict[str, Any]] = {}
    for parameter, role in roles.items():
        source = sources.get(parameter, optimizer.defaults)
        # A new group keeps the optimizer's other settings.
        kept = {key: value for key, value in source.items() if key not in ("initial_lr", "param_names")}
        settings = kept | _settings(role, rates[role].at(source.get("lr")), weight_decay)
        new_groups.setdefault((role, id(source)), settings | {"params": []})["params"].append(parameter)
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in roles]
    for group in new_groups.values():
        optimizer.add_param_group(group)
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]


def rates_for(model: nn.Module, connection_lr: Choice) -> dict[Role, Rate]:
    """Return the rate of each role that trains, in the model's order. Refuse a `connection_lr` that does not fit."""
    roles = roles_of(model)
    chosen = {} if connection_lr is None or connection_lr == "pretraining" else connection_lr
    check_rates(chosen, roles.values())
    base = [parameter for parameter in model.parameters() if parameter not in roles]
    is_alone = not any(parameter.requires_grad for parameter in base)
    is_base_frozen = is_alone or has_adapter(model) or _is_mostly_frozen(base)

    def rate_of(role: Role) -> Rate:
        if role.name in chosen:
            return Rate(role.factor * chosen[role.name], "fixed")
        if connection_lr == "pretraining" and role.in_pretraining is not None:
            return Rate(role.factor * role.in_pretraining, "multiple")
        if (full_rate := default_rate(role, is_alone)) is not None:
            return Rate(role.factor * full_rate, "capped")
        return Rate(role.factor * _RATE_ON_FROZEN_BASE, "capped") if is_base_frozen else Rate(role.factor, "multiple")

    return {role: rate_of(role) for parameter, role in roles.items() if parameter.requires_grad}


def has_adapter(model: nn.Module) -> bool:
    """Tell whether `model`, or a part of it, has a PEFT adapter, without importing PEFT."""
    return any(getattr(module, "peft_config", None) for module in model.modules())


def peak_rate(group: Mapping[str, Any]) -> float | None:
    """Return the rate that an optimizer's group has after its warm-up, which schedulers note beside the present one."""
    rate = group.get("max_lr", group.get("initial_lr", group.get("lr")))
    return None if rate is None else float(rate)


def chosen_rates(connection_lr: Choice, roles: Iterable[Role], lr: float | None) -> Rates | None:
    """Return `connection_lr` with "pretraining" written out as rates by role."""
    if connection_lr != "pretraining":
        return connection_lr
    if lr is None:
        raise ValueError("The rates for pretraining follow the base's. Pass lr, as you do to the optimizer.")
    return {role.name: role.in_pretraining * lr for role in roles if role.in_pretraining is not None}


def default_rate(role: Role, is_alone: bool) -> float | None:
    """Return a role's full rate, or None if it follows the base's."""
    return role.rate_alone if is_alone and role.rate_alone is not None else role.rate


def known_roles(*kinds: str) -> dict[str, Role]:
    """Return the roles of stream connections and of the named kinds, by name."""
    owners = (registry.CONNECTIONS["streams"], ChannelGain, LearnedEntry, *map(registry.CONNECTIONS.get, kinds))
    return {role.name: role for owner in owners if owner for role in owner.roles.values()}


def check_rates(connection_lr: Rates, roles: Iterable[Role]) -> None:
    """Refuse rates for unknown roles, and rates out of range."""
    if not isinstance(connection_lr, Mapping):
        raise ValueError(
            f"connection_lr gives a rate to each role, as in {{'phi': 1e-3}}, or is 'pretraining'; "
            f"it is not {connection_lr!r}."
        )
    known = {*known_roles(), *(role.name for role in roles)}
    for name, rate in connection_lr.items():
        if name not in known:
            raise options.unknown("key of connection_lr", name, known)
        if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
            raise ValueError(f"The connection_lr of {name} must be a finite number, 0 or more, not {rate!r}.")


def _is_mostly_frozen(parameters: list[nn.Parameter]) -> bool:
    """Tell whether most of the weights are frozen. A few, such as a router's fixed bias, do not make a frozen base."""
    # ZeRO-3 empties a parameter, and keeps its size in `ds_numel`.
    sizes = {parameter: getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters}
    frozen = sum(size for parameter, size in sizes.items() if not parameter.requires_grad)
    return frozen > sum(sizes.values()) / 2


def _settings(role: Role, lr: float | None, weight_decay: float) -> dict[str, float]:
    decay = {"weight_decay": weight_decay if role.decays else 0.0}
    return decay if lr is None else decay | {"lr": lr}
