"""The monkeypatches: which calls of other libraries are about an mHC model, and which function handles each.

Importing the package runs this module, so it imports nothing that a release of another library could break.
"""

import sys
from collections.abc import Iterable
from typing import Any

from hf_mhc._upstream import patches, vllm

# In adapter_config.json, this replaces the name of a base that the Auto classes would load wrongly. They then fail
# with an error that quotes it.
BASE_GUARD = "(this is an mHC adapter: load it with hf_mhc.MHCForCausalLM.from_pretrained)"
# This file describes an adapter's mHC base. If it were named config.json, loaders would see a whole model there.
SIDECAR = "mhc_config.json"
# This file stores the connections that are not part of an adapter, and differ from those in the base's checkpoint.
CHANGED = "mhc_changed_connections.safetensors"


def install() -> None:
    """Install all monkeypatches. Each takes effect when its library is imported."""
    patches.before("trainer.train", _trains_connections, _handler("trainer.hooks:on_train"))
    patches.before("trainer.optimizer", _trains_connections, _handler("trainer.hooks:on_create_optimizer"))
    patches.after("trainer.repository", _trains_connections, _handler("hub.trainer:on_init_repository"))
    patches.before("trainer.push", _trains_connections, _handler("hub.trainer:on_push"))
    patches.before("trainer.checkpoint_push", _trains_connections, _handler("hub.trainer:on_checkpoint"))
    patches.before("peft.wrap", _has_connections, _handler("peft.wrapping:on_wrap"))
    patches.before("peft.mix", _has_connections, _handler("peft.wrapping:on_wrap"))
    patches.after("peft.load", _has_mhc_adapter, _handler("peft.wrapping:on_load"))
    patches.before("peft.swap", _has_mhc, _handler("peft.wrapping:on_swap"))
    patches.before("fsdp.state", _lists_connections, _handler("distributed.fsdp:on_state"))
    patches.before("fsdp.group", _lists_connections, _handler("distributed.fsdp:on_group"))
    for method in patches.TRL_METHODS:
        patches.after(f"trl.{method}", _trains_connections, _handler("trainer.trl:on_init"))
    patches.before("sentence_transformers.push", _has_connections, _handler("hub.sentence_transformers:on_push"))
    patches.after("vllm.stage", _has_mhc, _handler("vllm:on_built"))
    patches.before("vllm.eagle", _has_mhc, _handler("vllm:on_choose_draft_inputs"))
    patches.before("vllm.compile", _is_class_with_mixin, _handler("vllm:on_compile_class"))
    patches.before("vllm.adapter", _requests_mhc_adapter, _handler("vllm:on_load_adapter"))


def names_connections(modules_to_save: Iterable[str] | None) -> bool:
    """Tell whether an adapter with these `modules_to_save` holds connections."""
    return any(name.endswith("_hc") for name in modules_to_save or ())


def _handler(name: str) -> str:
    return f"{__package__}.{name}"


def _is_instance_of(value: Any, module: str, name: str) -> bool:
    """Tell whether `value` is an instance of one of our classes, without importing the class's module."""
    return isinstance(value, getattr(sys.modules.get(f"hf_mhc.{module}"), name, ()))


def _has_mhc(model: Any) -> bool:
    return _is_instance_of(getattr(model, "config", None), "core.mhc_config", "BaseConfig")


def _has_connections(model: Any) -> bool:
    """Tell whether any part of `model` is a connection. An mHC model may be inside the user's own module."""
    return any(_is_instance_of(module, "core.mhc_connection", "ConnectionModule") for module in model.modules())


def _lists_connections(modules: Any) -> bool:
    return isinstance(modules, tuple | list) and any(map(_has_connections, modules))


def _trains_connections(trainer: Any) -> bool:
    return _has_connections(trainer.model)


def _has_mhc_adapter(model: Any) -> bool:
    return any(
        config.base_model_name_or_path == BASE_GUARD or names_connections(getattr(config, "modules_to_save", None))
        for config in model.peft_config.values()
    )


def _is_class_with_mixin(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "host_class")


def _requests_mhc_adapter(request: Any) -> bool:
    return hasattr(request, "lora_path") and (vllm.adapter_folder(request) / SIDECAR).is_file()
