"""Connections as part of a PEFT adapter."""

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from peft.utils.constants import DUMMY_TARGET_MODULES
from peft.utils.other import set_additional_trainable_modules
from torch import nn
from transformers import PreTrainedModel

from hf_mhc import options
from hf_mhc.config import MHCConfig, require_mhc
from hf_mhc.connections import CONNECTION_NAMES, is_connection_key, set_temperature
from hf_mhc.integrations import adapter_files, hub, quantization
from hf_mhc.mixins import mix_into

# For `peft.get_peft_model`, which looks its default up by the model type. Nearly every supported family has this one.
TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[MHCConfig.model_type] = ["q_proj", "v_proj"]


def get_peft_model(
    model: PreTrainedModel, peft_config: peft.PeftConfig | None = None, adapter_name: str = "default", **kwargs: Any
) -> peft.PeftModel:
    """`peft.get_peft_model`, with the connections in the adapter. Without a config, they alone train."""
    if isinstance(model, peft.PeftModel):
        raise ValueError("This model already has an adapter. Give it another with model.add_adapter(name, config).")
    require_mhc(model)
    config = _with_connections(peft_config or peft.LoraConfig(target_modules=DUMMY_TARGET_MODULES))
    config.task_type = config.task_type or model.peft_task_type
    config.base_model_name_or_path = None
    with _seen_as_family(model):
        wrapped = peft.get_peft_model(model, config, adapter_name, **kwargs)
    return _adopt(wrapped)


def load_adapter(model: PreTrainedModel, source: str | os.PathLike[str], **kwargs: Any) -> peft.PeftModel:
    with _seen_as_family(model), _whole(source):
        wrapped = peft.PeftModel.from_pretrained(model, source, **kwargs)
    return include_connections(wrapped) if kwargs.get("is_trainable") else _adopt(wrapped)


def include_connections(model: peft.PeftModel) -> peft.PeftModel:
    """Add the connections to the active adapter of a model that PEFT itself has wrapped."""
    name = model.active_adapter
    config = model.peft_config[name]
    if not set(CONNECTION_NAMES) & set(config.modules_to_save or ()):
        config.modules_to_save = _with_connections(config).modules_to_save
        addition = peft.LoraConfig(modules_to_save=list(CONNECTION_NAMES), inference_mode=config.inference_mode)
        set_additional_trainable_modules(model.get_base_model(), addition, {}, name)
    return _adopt(model)


class _MHCAdapters:
    """Goes in front of a PeftModel's class."""

    host_class: Any

    def add_adapter(self: Any, adapter_name: str, peft_config: peft.PeftConfig, *args: Any, **kwargs: Any) -> None:
        # A stored adapter without connections, which is being loaded, runs on the base's.
        config = peft_config if self._is_loading else _with_connections(peft_config)
        with _seen_as_family(self.get_base_model()):
            self.host_class.add_adapter(self, adapter_name, config, *args, **kwargs)
        set_temperature(self, self.config.mixing_temperature)
        _adopt(self)

    def load_adapter(self: Any, model_id: str | os.PathLike[str], adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        saved, wanted = adapter_files.saved_options(model_id, kwargs), self.config.mhc_options
        # Where it replaces the only adapter, as in a resumed run, it brings its temperature along.
        if "mixing_temperature" in saved and list(self.peft_config) == [adapter_name]:
            wanted["mixing_temperature"] = saved["mixing_temperature"]
        options.refuse_contradiction(model_id, saved, wanted)
        self._is_loading = True
        try:
            with _whole(model_id):
                result = self.host_class.load_adapter(self, model_id, adapter_name, *args, **kwargs)
        finally:
            self._is_loading = False
        set_temperature(self, wanted["mixing_temperature"])
        return result

    def _enable_peft_forward_hooks(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adapter_names") is not None:
            raise ValueError("Connections cannot differ within a batch. Leave adapter_names out, and use set_adapter.")
        return self.host_class._enable_peft_forward_hooks(self, *args, **kwargs)

    def save_pretrained(
        self: Any, save_directory: str, safe_serialization: bool = True, selected_adapters: Any = None, **kwargs: Any
    ) -> None:
        self.host_class.save_pretrained(self, save_directory, safe_serialization, selected_adapters, **kwargs)
        if kwargs.get("is_main_process", True):
            for name in selected_adapters or self.peft_config:
                adapter_files.complete(Path(save_directory, "" if name == "default" else name), self.get_base_model())

    def create_or_update_model_card(self: Any, output_dir: str) -> None:
        self.host_class.create_or_update_model_card(self, output_dir)
        hub.update_card_file(output_dir, self.config, Path(output_dir).name, type(self.get_base_model()).__name__)

    def _upload_modified_files(self: Any, working_dir: str, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        hub.update_card_file(working_dir, self.config, repo_id, type(self.get_base_model()).__name__)
        return self.host_class._upload_modified_files(self, working_dir, repo_id, *args, **kwargs)


def _adopt(model: peft.PeftModel) -> peft.PeftModel:
    if not isinstance(model, _MHCAdapters):
        mix_into(model, _MHCAdapters)
        model._is_loading = False
    base = model.get_base_model()
    for config in model.peft_config.values():
        # PEFT reads the base's config while saving.
        config.base_model_name_or_path = base.name_or_path or None
    if getattr(base, "is_quantized", False):
        quantization.hold_in_fp32(p for name, p in model.named_parameters() if is_connection_key(name))
    return model


def _with_connections(config: peft.PeftConfig) -> peft.PeftConfig:
    if not isinstance(config, peft.PeftConfig) or config.is_prompt_learning or not hasattr(config, "modules_to_save"):
        raise ValueError(f"{type(config).__name__} cannot hold the connections. Pass a config such as LoraConfig(...).")
    config = copy.deepcopy(config)
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *CONNECTION_NAMES]))
    return config


@contextlib.contextmanager
def _seen_as_family(model: nn.Module) -> Iterator[None]:
    """PEFT chooses default targets, and finds the weights of experts, by the config's model type."""
    config: Any = model.config
    model.config = config.text_config
    try:
        yield
    finally:
        model.config = config


@contextlib.contextmanager
def _whole(source: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        if not is_connection_key(str(error)):
            raise
        raise ValueError(f"The adapter {str(source)!r} lacks {error}. Copy or download it again, whole.") from error
