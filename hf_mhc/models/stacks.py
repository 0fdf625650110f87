"""What the package adds to the core's layers, and how it finds them in a model."""

import contextlib
from typing import Any

from torch import nn

from hf_mhc.core.mhc_layer import MHCLayer
from hf_mhc.core.mhc_stack import StackOwner, stack_owners
from hf_mhc.kernels import recompute


def recomputing(layer: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return the context of a layer's call, in which autograd keeps few streams and recomputes the others."""
    is_checkpointed = getattr(layer, "gradient_checkpointing", None)
    if is_checkpointed is None:
        is_checkpointed = isinstance(layer, MHCLayer) and layer.mhc_wiring.stack.site.options.checkpoint
    return recompute.around_layer(layer.training and is_checkpointed)


class RecomputingLayer(MHCLayer):
    """A layer whose streams are written again in the backward pass."""

    mhc_keeping = staticmethod(recomputing)


def decoder_of(model: nn.Module) -> StackOwner:
    """Return the module that runs the layers of a language model with mHC, however it is wrapped."""
    return stack_owners(model)[0]


def follow_config(model: nn.Module) -> None:
    """Give the connections the options of their config that may change on a live model."""
    for owner in stack_owners(model):
        if owner.mhc_config is not None:
            owner.mhc_config.pass_options_to(owner)


def set_temperature(model: Any, temperature: float) -> None:
    """Change the `mixing_temperature` of a Transformers model with mHC."""
    model.config.mixing_temperature = temperature
    follow_config(model)
