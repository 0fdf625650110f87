"""Tell the user, at an optimizer's first step, when it is too slow to move the connections."""

import functools
import warnings
import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hf_mhc.config import MHCConfig
from hf_mhc.connections.base import roles_of
from hf_mhc.models.base import Retrofitted

_SLOWEST_USEFUL_RATE = 3e-4

_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Watched(Retrofitted):
    def complete(self, config: MHCConfig) -> None:
        """Check every optimizer that comes to train the connections."""
        super().complete(config)
        _models.add(self)
        _register_hook()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if optimizer in _checked:
        return
    _checked.add(optimizer)
    connections = {id(parameter) for model in _models for parameter in roles_of(model) if parameter.requires_grad}
    # During warm-up, "lr" is below the peak that schedulers keep as "initial_lr".
    rates = [
        group.get("max_lr", group.get("initial_lr", group.get("lr")))
        for group in optimizer.param_groups
        if any(id(parameter) in connections for parameter in group["params"])
    ]
    fastest = max((float(rate) for rate in rates if rate is not None), default=_SLOWEST_USEFUL_RATE)
    # A rate of 0 is deliberate.
    if 0 < fastest < _SLOWEST_USEFUL_RATE:
        warnings.warn(
            f"The mHC connections have a learning rate of {fastest:g}, at which they hardly move. Give them rates of "
            "their own: leave the optimizer to Trainer, or build yours from hf_mhc.param_groups(model).",
            stacklevel=1,
        )
