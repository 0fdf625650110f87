"""Transformers' private names, and what it has renamed within the supported versions."""

import inspect
import os
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file, output_capturing


def register_recorders(model: nn.Module) -> None:
    """Register the classes of the model's parts with Transformers, which `output_hidden_states` looks up by name."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            dict.__setitem__(output_capturing._CAN_RECORD_REGISTRY, str(type(part)), part._can_record_outputs)


def mark_initialised(module: Any) -> None:
    """Mark a module so that a later `post_init`, as of a wrapping model, does not reset its weights."""
    module._is_hf_initialized = True


def has_native_adapter(model: Any) -> bool:
    """Tell whether `model` has an adapter from Transformers' own `add_adapter` or `load_adapter`."""
    return isinstance(model, PreTrainedModel) and bool(model._hf_peft_config_loaded)


# A Trainer loads a checkpoint's weights with this method, which takes the checkpoint's folder.
TRAINER_LOADS_WEIGHTS = "_load_from_checkpoint"


def pop_adapter_arguments(kwargs: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Remove and return the adapter's path, if any, and its arguments from those of `from_pretrained`.

    An Auto class that is given an adapter calls `from_pretrained` with the base, and passes the adapter this way.
    """
    passed = dict(kwargs.pop("adapter_kwargs", None) or {})
    return passed.pop("_adapter_model_path", None), passed


def optional_file(source: str | os.PathLike[str], name: str, **hub_arguments: Any) -> str | None:
    """Return the local path of a file in a folder or on the Hub, or None if it is missing or the Hub fails."""
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(source, name, **quiet, **hub_arguments)


def is_pipelined(model: Any) -> bool:
    """Tell whether Transformers has cut `model` down to one stage of a pipeline."""
    return hasattr(model, "_pp_stage")


def receive_streams(model: Any, count: int) -> None:
    """Make a pipeline stage allocate `[B, S, count, C]` for what the previous stage sends, in place of `[B, S, C]`."""
    communicate = model._pp_stage.communicate

    def with_streams(*args: Any, shape: tuple[int, ...] | None = None, **kwargs: Any) -> Tensor | None:
        if shape:
            shape = (*shape[:2], count, shape[-1])
        return communicate(*args, shape=shape, **kwargs)

    model._pp_stage.communicate = with_streams


def cache_argument(model: nn.Module) -> str:
    """Return the name of the argument by which the model's `forward` takes its cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def norm_epsilon_of(norm: Any) -> float:
    """Return a norm's epsilon, for which the families have two names."""
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def renamed_arguments(attention: nn.Module, passed: tuple[str, ...]) -> dict[str, str | None]:
    """Map the layer's arguments that `attention` does not take to its own names for them, or to None if it has none.

    The hybrid models of Transformers 5.17 need this.
    """
    taken = inspect.signature(type(attention).forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    renamed: dict[str, str | None] = {}
    if not takes_any:
        flags = ("use_cache", "output_attentions", "output_hidden_states", "return_dict")
        renamed = {name: None for name in (*passed, *flags) if name not in taken}
    if "past_key_values" in passed and "cache_params" in taken:
        renamed["past_key_values"] = "cache_params"
    return renamed
