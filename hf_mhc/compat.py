"""What Transformers has renamed within the supported versions."""

import inspect

from torch import nn


def enable_checkpointing(model: nn.Module) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})  # type: ignore[operator]


def cache_argument(model: nn.Module) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def renamed_arguments(attention: nn.Module, passed: tuple[str, ...]) -> dict[str, str | None]:
    """The layer's arguments that its attention knows by another name, or not at all, as in 5.17's hybrid models."""
    taken = inspect.signature(type(attention).forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    renamed: dict[str, str | None] = {}
    if not takes_any:
        renamed = {name: None for name in (*passed, "use_cache") if name not in taken}
    if "past_key_values" in passed and "cache_params" in taken:
        renamed["past_key_values"] = "cache_params"
    return renamed
