"""PEFT's private names."""

from collections.abc import Callable, Iterable
from typing import Any

import peft
import wrapt
from peft.utils.constants import DUMMY_TARGET_MODULES
from peft.utils.other import set_additional_trainable_modules
from torch import nn


class AdapterModel:
    """Goes in front of a PeftModel's class, `host_class`, and gives the private hooks that we need public names."""

    host_class: Any

    def before_mixed_batch(self) -> None:
        """A call has named an adapter for each row."""

    def before_upload(self, folder: str, repo_id: str) -> None:
        """The folder is saved, with its card."""

    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adapter_names") is not None:
            self.before_mixed_batch()
        return self.host_class._enable_peft_forward_hooks(self, *args, **kwargs)

    def _upload_modified_files(self, working_dir: str, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        self.before_upload(working_dir, repo_id)
        return self.host_class._upload_modified_files(self, working_dir, repo_id, *args, **kwargs)


def empty_lora() -> peft.LoraConfig:
    """An adapter with no layers of its own."""
    return peft.LoraConfig(target_modules=DUMMY_TARGET_MODULES)


def add_modules_to_save(model: nn.Module, names: Iterable[str], adapter: str, inference_mode: bool) -> None:
    addition = peft.LoraConfig(modules_to_save=list(names), inference_mode=inference_mode)
    set_additional_trainable_modules(model, addition, {}, adapter)


INTERCEPTED = {
    "config": ("peft.tuners.tuners_utils", "BaseTuner.get_model_config"),
    "wrap": ("peft.peft_model", "PeftModel.__init__"),
    "load": ("peft.peft_model", "PeftModel.load_adapter"),
    "swap": ("peft.utils.hotswap", "hotswap_adapter_from_state_dict"),
    "shadow": ("peft.tuners.shadow", "ShadowModel.__init__"),
}


def intercept(**wrappers: Callable[..., Any]) -> None:
    """PEFT has no hook at these places, and TRL and users call them directly."""
    for name, wrapper in wrappers.items():
        wrapt.wrap_function_wrapper(*INTERCEPTED[name], wrapper)
