"""Learning rates for the connections, which hardly move at the rates that suit the base model."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torch import nn

from hf_mhc import options
from hf_mhc.connections import Role, registry
from hf_mhc.connections.base import roles_of
from hf_mhc.connections.gains import ChannelGain
from hf_mhc.connections.streams import LearnedEntry

Rates = Mapping[str, float]
Choice = Rates | Literal["pretraining"] | None

# For a role that follows the base. Where any of the base is frozen, the optimizer's rate may be far too high.
_RATE_ON_FROZEN_BASE = 2e-5


def param_groups(
    model: nn.Module, weight_decay: float = 0.0, connection_lr: Choice = None, lr: float | None = None
) -> list[dict[str, Any]]:
    """The trainable parameters of `model`, grouped for an Adam-like optimizer.

    Args:
        model: An mHC model, however it is wrapped.
        weight_decay: For the matrices alone.
        connection_lr: Rates by role, such as `{"phi": 1e-3}`, in place of the defaults, or "pretraining" for those of
            a model from scratch. The base's weights get the optimizer's `lr`.
        lr: The optimizer's `lr`. "pretraining" needs it.
    """
    follows_optimizer = lr is None and connection_lr != "pretraining"
    rates = rates_for(model, connection_lr, 1.0 if follows_optimizer else lr)
    settings = connection_settings(model, weight_decay, rates)
    others = [p for p in model.parameters() if p.requires_grad and p not in settings]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in others if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
        *_grouped(settings, {}),
    ]
    if follows_optimizer:
        relative = rates.keys() - dict(connection_lr or {})  # type: ignore[arg-type]
        groups[2:] = [
            _Relative(each) if settings[each["params"][0]][0].name in relative else each for each in groups[2:]
        ]
    return [group for group in groups if group["params"]]


class _Relative(dict[str, Any]):
    """A group whose rate is a multiple of the optimizer's, which the optimizer offers to each group as a default."""

    def __init__(self, group: dict[str, Any]) -> None:
        super().__init__(group)
        self.multiple = self.pop("lr", None)

    def setdefault(self, key: str, default: Any = None) -> Any:
        return super().setdefault(key, self.multiple * default if key == "lr" and default is not None else default)


def rates_for(model: nn.Module, connection_lr: Choice, lr: float | None) -> Rates:
    """Return the rates that the user has chosen, checked against the model's roles."""
    roles = roles_of(model)
    chosen = chosen_rates(connection_lr, roles.values(), lr) or {}
    check_rates(chosen, roles.values())
    return chosen


def regroup(optimizer: Any, model: nn.Module, weight_decay: float, connection_lr: Rates | None) -> None:
    """Move the connections out of the groups that hold them now, into groups with their own rates."""
    settings = connection_settings(model, weight_decay, connection_lr)
    # A layer-wise optimizer has a real one for each parameter.
    if separate := getattr(optimizer, "optimizer_dict", None):
        for parameter, (_, own) in settings.items():
            separate[parameter].param_groups[0].update(own)
        return
    sources = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in settings]
    for group in _grouped(settings, sources):
        optimizer.add_param_group(group)
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]


def connection_settings(
    model: nn.Module, weight_decay: float, connection_lr: Rates | None
) -> dict[nn.Parameter, tuple[Role, dict[str, float]]]:
    """For each trainable parameter of a connection, its role, and its decay and rate unless that is the base's."""
    roles = roles_of(model)
    base = [parameter.requires_grad for parameter in model.parameters() if parameter not in roles]
    settings = {}
    for parameter, role in roles.items():
        if parameter.requires_grad:
            rate = default_rate(role, is_alone=not any(base)) or (None if all(base) else _RATE_ON_FROZEN_BASE)
            rate = (connection_lr or {}).get(role.name, rate)
            own = {"weight_decay": weight_decay if role.decays else 0.0}
            settings[parameter] = role, own if rate is None else own | {"lr": role.factor * rate}
    return settings


def chosen_rates(connection_lr: Choice, roles: Iterable[Role], lr: float | None) -> Rates | None:
    if connection_lr != "pretraining":
        return connection_lr
    if lr is None:
        raise ValueError("The rates for pretraining follow the base's. Pass lr, as you do to the optimizer.")
    return {role.name: role.in_pretraining * lr for role in roles if role.in_pretraining is not None}


def default_rate(role: Role, is_alone: bool) -> float | None:
    return role.rate_alone if is_alone and role.rate_alone is not None else role.rate


def known_roles(*kinds: str) -> dict[str, Role]:
    """Those of stream connections, and of the kinds that are named."""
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


def _grouped(
    settings: Mapping[nn.Parameter, tuple[Role, dict[str, float]]], sources: Mapping[nn.Parameter, dict[str, Any]]
) -> list[dict[str, Any]]:
    """A new group keeps the other keys of the one that its parameters come from."""
    groups: dict[tuple[Role, int], dict[str, Any]] = {}
    for parameter, (role, own) in settings.items():
        source = sources.get(parameter)
        kept = {key: value for key, value in (source or {}).items() if key not in ("initial_lr", "param_names")}
        groups.setdefault((role, id(source)), kept | own | {"params": []})["params"].append(parameter)
    return list(groups.values())
