"""The layer mixin that recomputes streams in the backward pass, and helpers for a model's stacks of layers."""

import contextlib
from typing import Any

from torch import nn

from hf_mhc.core.mhc_layer import MHCLayer
from hf_mhc.core.mhc_stack import StackOwner, stack_owners
from hf_mhc.kernels import recompute


def recomputing(layer: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return the context for a layer's call, in which autograd saves few of the streams and recomputes the others."""
    is_checkpointed = getattr(layer, "gradient_checkpointing", None)
    # Only the layers of Transformers have that attribute. For other layers, our own option decides.
    if is_checkpointed is None:
        is_checkpointed = isinstance(layer, MHCLayer) and layer.mhc_wiring.stack.site.options.checkpoint
    return recompute.around_layer(layer.training and is_checkpointed)


class RecomputingLayer(MHCLayer):
    """A layer mixin that saves memory by recomputing streams in the backward pass."""

    mhc_recompute_context = staticmethod(recomputing)


def decoder_of(model: nn.Module) -> StackOwner:
    """Return the module that runs the layers of a language model with mHC, however it is wrapped."""
    return stack_owners(model)[0]


def follow_config(model: nn.Module) -> None:
    """Copy the options that may change after a model is built, such as the temperature, from config to connections."""
    for owner in stack_owners(model):
        if owner.mhc_config is not None:
            owner.mhc_config.pass_options_to(owner)


def set_temperature(model: Any, temperature: float) -> None:
    """Change the `mixing_temperature` of a Transformers model with mHC."""
    model.config.mixing_temperature = temperature
    follow_config(model)
