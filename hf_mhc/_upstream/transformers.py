"""Transformers' private names, and what it has renamed within the supported versions."""

import inspect
import os
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file, output_capturing


def register_recorders(model: nn.Module) -> None:
    """Tell Transformers of any part's class that has a name of its own, so that `output_hidden_states` works."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            dict.__setitem__(output_capturing._CAN_RECORD_REGISTRY, str(type(part)), part._can_record_outputs)


def mark_initialised(module: Any) -> None:
    """Keeps a later `post_init`, as in a wrapping model, from resetting trained values."""
    module._is_hf_initialized = True


def has_native_adapter(model: Any) -> bool:
    return isinstance(model, PreTrainedModel) and bool(model._hf_peft_config_loaded)


# The method by which a Trainer loads a checkpoint's weights. It takes the checkpoint's folder.
TRAINER_LOADS_WEIGHTS = "_load_from_checkpoint"


def pop_adapter_arguments(kwargs: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Given an adapter, an Auto class calls `from_pretrained` with its base. Returns the adapter and its arguments."""
    passed = dict(kwargs.pop("adapter_kwargs", None) or {})
    return passed.pop("_adapter_model_path", None), passed


def optional_file(source: str | os.PathLike[str], name: str, **hub_arguments: Any) -> str | None:
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(source, name, **quiet, **hub_arguments)


def is_pipelined(model: Any) -> bool:
    return hasattr(model, "_pp_stage")


def receive_streams(model: Any, count: int) -> None:
    """A stage allocates `[B, S, C]` for what the one before it sends."""
    communicate = model._pp_stage.communicate

    def with_streams(*args: Any, shape: tuple[int, ...] | None = None, **kwargs: Any) -> Tensor | None:
        return communicate(*args, shape=shape and (*shape[:2], count, shape[-1]), **kwargs)

    model._pp_stage.communicate = with_streams


def cache_argument(model: nn.Module) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def norm_epsilon_of(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def renamed_arguments(attention: nn.Module, passed: tuple[str, ...]) -> dict[str, str | None]:
    """The layer's arguments that its attention knows by another name, or not at all, as in 5.17's hybrid models."""
    taken = inspect.signature(type(attention).forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    renamed: dict[str, str | None] = {}
    if not takes_any:
        flags = ("use_cache", "output_attentions", "output_hidden_states", "return_dict")
        renamed = {name: None for name in (*passed, *flags) if name not in taken}
    if "past_key_values" in passed and "cache_params" in taken:
        renamed["past_key_values"] = "cache_params"
    return renamed
