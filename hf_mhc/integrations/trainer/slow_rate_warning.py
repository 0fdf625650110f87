"""Warn, at an optimizer's first step, if it trains the connections at the base's rate, where they hardly move.

In a user's own training loop, the package never sees the optimizer, so the check is a global hook on all optimizers.
"""

import functools
import warnings
import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hf_mhc.connections.base import roles_of
from hf_mhc.integrations.trainer.optim import peak_rate

_SLOWEST_USEFUL_RATE = 3e-4

_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch_optimizers(model: nn.Module) -> None:
    """Check every optimizer that comes to train this model's connections."""
    _models.add(model)
    _register_hook()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if optimizer in _checked:
        return
    _checked.add(optimizer)
    roles = {id(parameter): role for model in _models for parameter, role in roles_of(model).items()}
    for group in optimizer.param_groups:
        # The base's parameters have no role, and appear in this set as None.
        group_roles = {roles.get(id(parameter)) for parameter in group["params"] if parameter.requires_grad}
        # The rate of a group with a single role was chosen on purpose, and so was a rate of 0.
        is_shared = len(group_roles) > 1 and any(role is not None and role.rate for role in group_roles)
        if is_shared and 0 < (rate := peak_rate(group) or 0) < _SLOWEST_USEFUL_RATE:
            warnings.warn(
                f"The mHC connections have a learning rate of {rate:g}, at which they hardly move. Give them rates of "
                "their own: leave the optimizer to Trainer, or build yours from hf_mhc.param_groups(model).",
                stacklevel=1,
            )
            return
