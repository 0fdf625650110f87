"""PEFT around an mHC model. Every PeftModel of one gets these methods, whoever made it."""

import contextlib
import copy
import inspect
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
from torch import nn
from transformers import PreTrainedModel

from hf_mhc._upstream import peft as upstream
from hf_mhc.config import has_mhc, require_mhc
from hf_mhc.connections import is_connection_key, registry
from hf_mhc.connections.base import SUFFIX, connection_modules, roles_of
from hf_mhc.integrations import adapter_files, hub, quantization
from hf_mhc.mixins import mix_into
from hf_mhc.models.decoder import decoder_of, set_temperature
from hf_mhc.models.loading import HUB_ARGUMENTS
from hf_mhc.models.wiring import connection_names


def get_peft_model(
    model: PreTrainedModel, peft_config: peft.PeftConfig | None = None, adapter_name: str = "default", **kwargs: Any
) -> peft.PeftModel:
    """`peft.get_peft_model`, with the connections in the adapter, so that they train and are saved with it.

    Args:
        model: An mHC model.
        peft_config: Such as a `LoraConfig`. Without one, the connections alone train.
        adapter_name: As in PEFT.
        **kwargs: As in PEFT.
    """
    if isinstance(model, peft.PeftModel):
        raise ValueError("This model already has an adapter. Give it another with model.add_adapter(name, config).")
    require_mhc(model)
    config = with_connections(peft_config or upstream.empty_lora(), model)
    config.task_type = config.task_type or model.peft_task_type
    config.base_model_name_or_path = None
    return peft.get_peft_model(model, config, adapter_name, **kwargs)


def load_adapter(model: PreTrainedModel, source: str | os.PathLike[str], **kwargs: Any) -> peft.PeftModel:
    wrapped = peft.PeftModel.from_pretrained(model, source, **kwargs)
    wrapped.adds_connections = True
    if kwargs.get("is_trainable"):
        include_connections(wrapped)
    return wrapped


def load_connections(model: nn.Module, source: Any, keys: set[str], kwargs: dict[str, Any]) -> None:
    """Fill these parameters from an adapter. Raises a KeyError if it lacks one."""
    hub_arguments = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
    stored = kwargs.get("adapter_state_dict") or peft.load_peft_weights(str(source), "cpu", **hub_arguments)
    stored = {key.removeprefix("base_model.model."): value for key, value in stored.items()}
    for key in keys:
        model.get_parameter(key).data.copy_(stored[re.sub(r"\.modules_to_save\.[^.]+", "", key)])


def include_connections(model: Any) -> None:
    """Add the connections to the active adapter, if its method can hold them. Otherwise they train in the base."""
    is_wrapped = isinstance(model, peft.PeftModel)
    name = (model.active_adapters if is_wrapped else model.active_adapters())[0]
    config, base = model.peft_config[name], model.get_base_model() if is_wrapped else model
    if not _can_hold(config):
        for parameter in roles_of(model):
            parameter.requires_grad_(True)
    elif missing := [each for each in connection_names(base) if each not in (config.modules_to_save or ())]:
        config.modules_to_save = [*(config.modules_to_save or ()), *missing]
        upstream.add_modules_to_save(base, missing, name, config.inference_mode)
    settle(base)


def with_connections(config: peft.PeftConfig, model: nn.Module) -> peft.PeftConfig:
    if not _can_hold(config):
        raise ValueError(f"{type(config).__name__} cannot hold the connections. Pass a config such as LoraConfig(...).")
    config = copy.deepcopy(config)
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *connection_names(model)]))
    return config


def holds_connections(model: Any) -> bool:
    return any(map(_holds, getattr(model, "peft_config", {}).values()))


def settle(base: PreTrainedModel) -> None:
    """After any change of adapters."""
    for name, module in connection_modules(base):
        # What PEFT keeps for when its adapter is disabled stays at the base's temperature.
        module.follows_config = not name.endswith(".original_module")
    decoder_of(base).follow_config()
    for config in getattr(base, "peft_config", {}).values():
        # PEFT reads the base's config while saving.
        config.base_model_name_or_path = base.name_or_path or None
    if getattr(base, "is_quantized", False):
        quantization.hold_in_fp32(roles_of(base))


@contextlib.contextmanager
def checked_load(model: Any, source: Any, adapter: str, kwargs: dict[str, Any]) -> Iterator[None]:
    """Around the loading of an adapter's tensors. It must fit the model, and be whole."""
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    saved = {} if source is None else adapter_files.read_sidecar(source, kwargs).get("options", {})
    wanted, is_alone = base.config.mhc_options, set(getattr(model, "peft_config", ())) <= {adapter}
    # Where it is the only adapter, as in a resumed run, it brings its temperature along.
    if "mixing_temperature" in saved and is_alone:
        wanted["mixing_temperature"] = saved["mixing_temperature"]
    registry.refuse_contradiction(source, saved, wanted)
    if saved:
        adapter_files.restore_changed(base, source, kwargs, is_alone)
    try:
        yield
    except KeyError as error:
        if not is_connection_key(str(error)):
            raise
        raise ValueError(f"The adapter {str(source)!r} lacks {error}. Copy or download it again, whole.") from error
    settle(base)
    set_temperature(base, wanted["mixing_temperature"])


class _MHCAdapters(upstream.AdapterModel):
    """Goes in front of a PeftModel's class."""

    adds_connections = False
    is_loading = False

    def add_adapter(self: Any, adapter_name: str, peft_config: peft.PeftConfig, *args: Any, **kwargs: Any) -> None:
        # A stored adapter without connections, which is being loaded, runs on the base's.
        if not self.is_loading and (self.adds_connections or holds_connections(self)):
            peft_config = with_connections(peft_config, self)
        self.host_class.add_adapter(self, adapter_name, peft_config, *args, **kwargs)
        settle(self.get_base_model())

    def load_adapter(self: Any, model_id: str | os.PathLike[str], adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        self.is_loading = True
        try:
            with checked_load(self, model_id, adapter_name, kwargs):
                return self.host_class.load_adapter(self, model_id, adapter_name, *args, **kwargs)
        finally:
            self.is_loading = False

    def save_pretrained(
        self: Any,
        save_directory: str,
        safe_serialization: bool = True,
        selected_adapters: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        names = selected_adapters or self.peft_config
        folders = {name: Path(save_directory, "" if name == "default" else name) for name in names}
        for folder in folders.values():
            adapter_files.refuse_model_folder(folder)
        decoder_of(self).make_storable(with_layers=False)
        self.host_class.save_pretrained(self, save_directory, safe_serialization, selected_adapters, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            for name, folder in folders.items():
                adapter_files.complete(folder, self.get_base_model(), name, kwargs.get("state_dict"))

    def create_or_update_model_card(self: Any, output_dir: str) -> None:
        self.host_class.create_or_update_model_card(self, output_dir)
        self.before_upload(output_dir, Path(output_dir).name)

    def before_upload(self: Any, folder: str, repo_id: str) -> None:
        hub.update_card_file(folder, self.config, repo_id, self.get_base_model().public_class().__name__)

    def before_mixed_batch(self) -> None:
        if holds_connections(self):
            raise ValueError("Connections cannot differ within a batch. Leave adapter_names out, and use set_adapter.")


class _MHCTuner:
    """Goes in front of the class of a tuner that can combine adapters."""

    host_class: Any

    def add_weighted_adapter(self: Any, adapters: list[str], *args: Any, **kwargs: Any) -> None:
        if holders := [name for name in adapters if _holds(self.peft_config.get(name))]:
            raise ValueError(
                f"The adapter {holders[0]!r} holds mHC connections, whose effects do not add up as LoRA's do. "
                "Use set_adapter to choose one adapter, or combine adapters that were trained without connections."
            )
        self.host_class.add_weighted_adapter(self, adapters, *args, **kwargs)


def _can_hold(config: Any) -> bool:
    is_config = isinstance(config, peft.PeftConfig) and hasattr(config, "modules_to_save")
    return is_config and not (config.is_prompt_learning or config.is_adaption_prompt)


def _holds(config: Any) -> bool:
    return any(name.endswith(SUFFIX) for name in getattr(config, "modules_to_save", None) or ())


def _on_config(read: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """PEFT takes default targets and tied weights from the config's dictionary, which for us is the base's."""
    model = args[0] if args else kwargs["model"]
    return model.config.base_config.to_dict() if has_mhc(model) else read(model)


def _on_shadow(init: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    if any(map(has_mhc, (*args, *kwargs.values()))):
        raise ValueError("ShadowPEFT edits the one residual stream between layers, and mHC has several. Use LoRA.")
    init(*args, **kwargs)


def _on_swap(swap: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    arguments = inspect.signature(swap).bind(*args, **kwargs).arguments
    model = arguments["model"]
    if has_mhc(model) and (holds_connections(model) or any(map(is_connection_key, arguments["state_dict"]))):
        raise ValueError("Adapters with mHC connections cannot be hot-swapped. Use load_adapter and set_adapter.")
    swap(*args, **kwargs)


def _on_wrap(init: Callable[..., None], wrapped: peft.PeftModel, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    if has_mhc(wrapped.get_base_model()) and not isinstance(wrapped, _MHCAdapters):
        mix_into(wrapped, _MHCAdapters)
        if hasattr(type(wrapped.base_model), "add_weighted_adapter"):
            mix_into(wrapped.base_model, _MHCTuner)
        settle(wrapped.get_base_model())


def _on_load(load: Callable[..., Any], wrapped: peft.PeftModel, args: Any, kwargs: Any) -> Any:
    """On a plain model, PEFT would pass over the connections without a word."""
    result = load(*args, **kwargs)
    if isinstance(wrapped, _MHCAdapters):
        return result
    arguments = inspect.signature(load).bind(*args, **kwargs).arguments
    config, source = wrapped.peft_config.get(arguments["adapter_name"]), arguments["model_id"]
    if _holds(config) or getattr(config, "base_model_name_or_path", None) == adapter_files.PLAIN_BASE_GUARD:
        sidecar = adapter_files.read_sidecar(source, kwargs)
        if sidecar and (_holds(config) or sidecar.get("has_changed_connections")):
            raise ValueError(
                f"The adapter {str(source)!r} holds mHC connections, and this model has none. "
                "Load the adapter with hf_mhc.MHCForCausalLM.from_pretrained."
            )
    return result


upstream.intercept(config=_on_config, wrap=_on_wrap, load=_on_load, swap=_on_swap, shadow=_on_shadow)
