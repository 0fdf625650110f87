"""PEFT's private names."""

from collections.abc import Iterable
from typing import Any

import peft
from torch import nn

from hf_mhc._upstream.patches import using_private_api


class AdapterModel:
    """A mixin for a PeftModel, whose class is `host_class`. It gives a public name to the private hook that we need."""

    host_class: Any

    def before_mixed_batch(self) -> None:
        """Run before a call that passes `adapter_names`, which choose an adapter for each row."""

    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adapter_names") is not None:
            self.before_mixed_batch()
        return self.host_class._enable_peft_forward_hooks(self, *args, **kwargs)


@using_private_api("peft")
def empty_lora() -> "peft.LoraConfig":
    """Return the config of a LoRA adapter that adapts no layer."""
    from peft.utils.constants import DUMMY_TARGET_MODULES

    return peft.LoraConfig(target_modules=DUMMY_TARGET_MODULES)


@using_private_api("peft")
def add_modules_to_save(model: nn.Module, names: Iterable[str], adapter: str, inference_mode: bool) -> None:
    """Give an existing adapter trainable copies of the modules with these names."""
    from peft.utils.other import set_additional_trainable_modules

    addition = peft.LoraConfig(modules_to_save=list(names), inference_mode=inference_mode)
    set_additional_trainable_modules(model, addition, {}, adapter)


@using_private_api("peft")
def remove_module_to_save(parent: nn.Module, name: str, adapter: str) -> None:
    """Remove an adapter's copy of a child module. If that is the last copy, remove PEFT's wrapper too."""
    wrapper = getattr(parent, name)
    if set(wrapper.modules_to_save) == {adapter}:
        setattr(parent, name, wrapper.original_module.requires_grad_(False))
    else:
        wrapper.delete_adapter(adapter, None)
