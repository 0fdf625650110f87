"""Transformers' private names, and what it has renamed within the supported versions."""

import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file, output_capturing

from hf_mhc.mixins import innermost_host

_LIBRARIES = ("hf_mhc.", "transformers.", "torch.", "builtins")


class FamilyModel(PreTrainedModel):
    """Goes in front of a family's class, `host_class`, and gives the private hooks that we need public names."""

    host_class: Any

    def start_module(self, module: nn.Module) -> bool:
        """Initialise `module` and return True, or leave it to the family."""
        raise NotImplementedError

    @classmethod
    def is_users_class(cls) -> bool:
        return any(not base.__module__.startswith(_LIBRARIES) for base in cls.__mro__)

    def _init_weights(self, module: nn.Module) -> None:
        if not self.start_module(module):
            super()._init_weights(module)

    def _initialize_weights(self, module: nn.Module, is_custom_code: bool = False) -> None:
        """The flag keeps loaded weights from an `_init_weights` that writes to `.data`, as users' own often do."""
        super()._initialize_weights(module, is_custom_code or self.is_users_class())

    # Transformers answers these from the module or the name of the class.
    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return not hasattr(cls, "host_class") or bool(innermost_host(cls)._can_set_attn_implementation())

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return hasattr(cls, "host_class") and bool(innermost_host(cls)._can_set_experts_implementation())

    @classmethod
    def is_custom_code(cls) -> bool:
        return hasattr(cls, "host_class") and bool(innermost_host(cls).is_custom_code())


class FamilyDecoder(nn.Module):
    """Goes in front of a family's module that holds the layers."""

    def add_between_layers(self, state: Tensor, change: Tensor) -> Tensor:
        raise NotImplementedError

    def _deepstack_process(self, hidden_states: Tensor, visual_pos_masks: Tensor, visual_embeds: Tensor) -> Tensor:
        """Qwen3-VL and its like add image features to the states of the first layers."""
        zeros = hidden_states.new_zeros(*hidden_states.shape[:2], hidden_states.shape[-1])
        change = super()._deepstack_process(zeros, visual_pos_masks, visual_embeds)  # type: ignore[misc]
        return self.add_between_layers(hidden_states, change)


def capabilities(model_class: type) -> dict[str, Any]:
    """What libraries ask of a class before they have an instance."""
    asked = ("_supports_", "supports_", "_can_compile", "base_model_prefix")
    found = {name: getattr(model_class, name) for name in dir(model_class) if name.startswith(asked)}
    return {name: value for name, value in found.items() if isinstance(value, bool | str)}


def register_recorders(model: PreTrainedModel) -> None:
    """What the constructor does for a model's class, so that `output_hidden_states` and its like work."""
    dict.__setitem__(output_capturing._CAN_RECORD_REGISTRY, str(type(model)), model._can_record_outputs)


def keep_in_fp32(model: PreTrainedModel, names: Iterable[str]) -> None:
    model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), *names}


def mark_initialised(module: Any) -> None:
    """Keeps a later `post_init`, as in a wrapping model, from resetting trained values."""
    module._is_hf_initialized = True


def has_native_adapter(model: Any) -> bool:
    return isinstance(model, PreTrainedModel) and bool(model._hf_peft_config_loaded)


# The method by which a Trainer loads a checkpoint's weights. It takes the checkpoint's folder.
TRAINER_LOADS_WEIGHTS = "_load_from_checkpoint"


def expect_missing(model: PreTrainedModel, pattern: str) -> None:
    """Keeps the keys that match out of the report on a checkpoint."""
    model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), pattern}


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


def expose(architecture: type) -> None:
    """`transformers serve` and TRL look a checkpoint's architecture up in the transformers package."""
    # Transformers replaces its own module object while importing, so the server may hold an earlier one.
    current = sys.modules["transformers"]
    loader = sys.modules.get("transformers.cli.serving.model_manager")
    for package in (current, getattr(loader, "transformers", current)):
        setattr(package, str(architecture.__name__), architecture)


def enable_checkpointing(model: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def is_checkpointed(layer: nn.Module) -> bool:
    return bool(getattr(layer, "gradient_checkpointing", False))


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
