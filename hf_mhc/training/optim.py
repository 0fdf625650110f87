"""Learning rates for the connections, which hardly move at the rates that suit the base model."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from hf_mhc import options
from hf_mhc.connections import StreamConnection, is_connection_key

RATES_ALONE = {"phi": 3e-3, "bias": 3e-2, "alpha": 1e-2, "gain": 1e-2}
RATES_BESIDE_OTHER_WEIGHTS = {"phi": 1e-3, "bias": 3e-3, "alpha": 1e-3, "gain": 3e-3}
# A learned boundary trains at the base's rate. Where any of the base is frozen, the optimizer's may be far higher.
_BOUNDARY_RATE_ON_FROZEN_BASE = 2e-5
_KINDS = (*RATES_ALONE, "boundary")


def param_groups(
    model: nn.Module, weight_decay: float = 0.0, connection_lr: Mapping[str, float] | None = None
) -> list[dict[str, Any]]:
    """The trainable parameters of `model`, grouped for an Adam-like optimizer.

    Connections get rates of their own, and the rest the optimizer's `lr`. Only matrices get `weight_decay`.
    `connection_lr` overrides the rate of any of "phi", "bias", "alpha", "gain" and "boundary".
    """
    others = [p for name, p in model.named_parameters() if p.requires_grad and not is_connection_key(name)]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in others if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
        *_connection_groups(model, weight_decay, connection_lr),
    ]
    return [group for group in groups if group["params"]]


def check_rates(connection_lr: Mapping[str, float]) -> None:
    """Refuse rates for unknown kinds of parameter, and rates out of range."""
    if not isinstance(connection_lr, Mapping):
        raise ValueError(f"connection_lr gives a rate to each kind, as in {RATES_ALONE}; it is not {connection_lr!r}.")
    for kind, rate in connection_lr.items():
        if kind not in _KINDS:
            raise options.unknown("key of connection_lr", kind, _KINDS)
        if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
            raise ValueError(f"The connection_lr of {kind} must be a finite number, 0 or more, not {rate!r}.")


def _connection_groups(
    model: nn.Module, weight_decay: float, connection_lr: Mapping[str, float] | None
) -> list[dict[str, Any]]:
    check_rates(connection_lr or {})
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rates = dict(RATES_ALONE if all(map(is_connection_key, trainable)) else RATES_BESIDE_OTHER_WEIGHTS)
    if not all(p.requires_grad for name, p in model.named_parameters() if not is_connection_key(name)):
        rates["boundary"] = _BOUNDARY_RATE_ON_FROZEN_BASE
    rates |= connection_lr or {}
    mixing_factor = next((m.manifold.rate_factor for m in model.modules() if isinstance(m, StreamConnection)), 1.0)
    members: dict[tuple[str, float], list[nn.Parameter]] = {}
    for name, parameter in trainable.items():
        if is_connection_key(name):
            members.setdefault((_kind_of(name), mixing_factor if name.endswith("_res") else 1.0), []).append(parameter)
    return [
        # Decay would pull the biases, and so the mixing matrix, away from the identity.
        {"params": parameters, "weight_decay": weight_decay if kind in ("phi", "boundary") else 0.0}
        | ({"lr": factor * rates[kind]} if kind in rates else {})
        for (kind, factor), parameters in members.items()
    ]


def _kind_of(name: str) -> str:
    return next((kind for kind in RATES_ALONE if kind in name.rpartition(".")[2]), "boundary")


def regroup(optimizer: Any, model: nn.Module, weight_decay: float, connection_lr: Mapping[str, float] | None) -> None:
    """Move the connections out of the groups that hold them now, into groups with their own rates."""
    groups = _connection_groups(model, weight_decay, connection_lr)
    moved = {id(p) for group in groups for p in group["params"]}
    for group in optimizer.param_groups:
        group["params"] = [p for p in group["params"] if id(p) not in moved]
    for group in groups:
        optimizer.add_param_group(group)
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
