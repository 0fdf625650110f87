"""PEFT around an mHC model. Every PeftModel of one gets these methods, whoever made it."""

import contextlib
import copy
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_mhc._upstream import patches
from hf_mhc._upstream import peft as upstream
from hf_mhc.config import has_mhc, require_mhc
from hf_mhc.connections import ConnectionModule, is_connection_key, registry
from hf_mhc.connections.base import roles_of
from hf_mhc.core.mhc_config import HUB_ARGUMENTS
from hf_mhc.core.mhc_connection import SUFFIX, connection_modules
from hf_mhc.core.mhc_mixins import add_mixin
from hf_mhc.core.mhc_model import make_storable
from hf_mhc.core.mhc_stack import connection_names, stack_owners
from hf_mhc.integrations import hub
from hf_mhc.integrations.patching import names_connections
from hf_mhc.integrations.peft import adapter_files, merging, quantization
from hf_mhc.models import origin
from hf_mhc.models.stacks import follow_config, set_temperature

_TASK_TYPES = {
    "AutoModel": "FEATURE_EXTRACTION",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForImageTextToText": "CAUSAL_LM",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
}


def get_peft_model(
    model: nn.Module, peft_config: peft.PeftConfig | None = None, adapter_name: str = "default", **kwargs: Any
) -> peft.PeftModel:
    """`peft.get_peft_model`, with the connections in the adapter even if they have been trained before.

    Args:
        model: An mHC model, or any module with connections.
        peft_config: Such as a `LoraConfig`. Without one, the connections alone train.
        adapter_name: As in PEFT.
        **kwargs: As in PEFT.
    """
    if isinstance(model, peft.PeftModel):
        raise ValueError("This model already has an adapter. Give it another with model.add_adapter(name, config).")
    if not (isinstance(model, nn.Module) and roles_of(model)):
        require_mhc(model)
    config = with_connections(peft_config or upstream.empty_lora(), model)
    config.task_type = config.task_type or (_task_type(model) if has_mhc(model) else None)
    config.base_model_name_or_path = None
    return peft.get_peft_model(model, config, adapter_name, **kwargs)


def _task_type(model: PreTrainedModel) -> str | None:
    """Return PEFT's name for the model's task. Without one, a PeftModel passes its arguments on as they are."""
    name = model.auto_class.__name__
    if name == "AutoModel" and "inputs_embeds" not in inspect.signature(model.forward).parameters:
        return None
    return _TASK_TYPES.get(name)


def load_connections(model: nn.Module, source: Any, keys: set[str], kwargs: dict[str, Any]) -> None:
    """Fill these parameters from an adapter. Raises a KeyError if it lacks one."""
    hub_arguments = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
    stored = kwargs.get("adapter_state_dict") or peft.load_peft_weights(str(source), "cpu", **hub_arguments)
    stored = {key.removeprefix("base_model.model."): value for key, value in stored.items()}
    for key in keys:
        model.get_parameter(key).data.copy_(stored[re.sub(r"\.modules_to_save\.[^.]+", "", key)])


def include_connections(model: Any, adapter: str | None = None) -> None:
    """Add the connections to an adapter, by default the active one. If it cannot hold them, they train in the base."""
    name, base = adapter or _active_adapter(model), _base_of(model)
    config = model.peft_config[name]
    if not _can_hold(config):
        for parameter in roles_of(model):
            parameter.requires_grad_(True)
    elif missing := [each for each in connection_names(base) if each not in (config.modules_to_save or ())]:
        # The user may go on to use this config for another model.
        model.peft_config[name] = with_connections(config, base)
        upstream.add_modules_to_save(base, missing, name, config.inference_mode)
    refresh(base)


def _exclude_connections(model: Any, adapter: str) -> None:
    config = model.peft_config[adapter]
    held = [name for name in config.modules_to_save if name.endswith(SUFFIX)]
    config.modules_to_save = [name for name in config.modules_to_save if name not in held] or None
    for layer in list(model.modules()):
        for name in held & dict(layer.named_children()).keys():
            upstream.remove_module_to_save(layer, name, adapter)
    refresh(_base_of(model))


def adapted_parts(model: nn.Module) -> Iterator[Any]:
    """Yield the outermost parts of `model`, or `model` itself, that have both adapters and connections.

    A wrapper may show the `peft_config` of the model inside it, and lack PEFT's methods.
    """
    if not roles_of(model):
        return
    can_adapt = isinstance(model, peft.PeftModel | peft.PeftMixedModel | PreTrainedModel)
    if can_adapt and getattr(model, "peft_config", None):
        yield model
    else:
        for child in model.children():
            yield from adapted_parts(child)


def follow_stored_run(model: nn.Module, checkpoint: Path) -> None:
    """Freeze the connections if the stored run did not train them, since its optimizer has no place for them."""
    for part in adapted_parts(model):
        for name, config in part.peft_config.items():
            folder = checkpoint / ("" if name == "default" else name)
            if _can_hold(config):
                if _holds(config) and _lacks_connections(folder, {}):
                    _exclude_connections(part, name)
            elif (sidecar := adapter_files.read_sidecar(folder, {})) and not sidecar.get("has_changed_connections"):
                for parameter in roles_of(part):
                    parameter.requires_grad_(False)


def reload_adapter(model: Any, folder: Path) -> None:
    """Fill the active adapter of `model` with the weights that it once saved in `folder`."""
    name = _active_adapter(model)
    # A PeftModel saves each adapter but the default one in a subfolder, and Transformers' own methods do not.
    is_wrapped = isinstance(model, peft.PeftModel)
    folder = folder / name if is_wrapped and name != "default" else folder
    if adapter_files.read_config(folder, {}) is None:
        raise ValueError(f"{str(folder)!r} holds no adapter. Resume it with a model that has none either.")
    with checked_load(model, folder, name, {}):
        weights = peft.load_peft_weights(str(folder), "cpu")
        if not is_wrapped:
            weights = {key.removeprefix("base_model.model."): value for key, value in weights.items()}
        if unexpected := peft.set_peft_model_state_dict(model, weights, name).unexpected_keys:
            raise ValueError(
                f"The adapter in {str(folder)!r} has {unexpected[0]}, which this model's lacks. "
                "Give the model the adapter's config that the stored run had."
            )


@contextlib.contextmanager
def joined(model: Any, config: peft.PeftConfig) -> Iterator[peft.PeftConfig]:
    """Around the making of a new adapter, whose config it gives. Frozen at their start, connections would only cost."""
    if getattr(config, "peft_type", None) == "SHADOW":
        raise ValueError("ShadowPEFT edits the one residual stream between layers, and mHC has several. Use LoRA.")
    base = _base_for_new_adapter(model)
    is_config = isinstance(config, peft.PeftConfig)
    joins = is_config and (holds_connections(model) or (not config.inference_mode and _want_training(base)))
    yield with_connections(config, base) if joins and _can_hold(config) else config
    if joins and not _can_hold(config):
        for parameter in roles_of(base):
            parameter.requires_grad_(True)
    refresh(base)


def _want_training(model: nn.Module) -> bool:
    """Those that the user has frozen beside other weights stay so. Freezing a whole model, as QLoRA does, says less."""
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    if trainable and trainable.isdisjoint(roles_of(model)):
        return False
    is_retrofit = all(owner.mhc_config is None or owner.mhc_config.has_plain_base for owner in stack_owners(model))
    return all(_is_untrained(module, is_retrofit) for _, module in connection_modules(model))


def _is_untrained(module: ConnectionModule, is_retrofit: bool) -> bool:
    checksum = module.checksum()
    # Sharded or offloaded weights cannot be read.
    if checksum is None or (is_retrofit and checksum == module.checksum_as_loaded):
        return is_retrofit
    # Another machine may have computed the start, and rounded differently.
    start = module.initial_values()
    return all(torch.allclose(getattr(module, name).cpu().float(), start[name], 1e-6, 1e-7) for name in start)


def with_connections(config: peft.PeftConfig, model: nn.Module) -> peft.PeftConfig:
    if not _can_hold(config):
        raise ValueError(f"{type(config).__name__} cannot hold the connections. Pass a config such as LoraConfig(...).")
    config = copy.deepcopy(config)
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *connection_names(model)]))
    return config


def holds_connections(model: Any) -> bool:
    return any(map(_holds, getattr(model, "peft_config", {}).values()))


def refresh(base: nn.Module) -> None:
    """Bring the connections and the adapters' configs up to date, after any change of adapters."""
    for name, module in connection_modules(base):
        # What PEFT keeps for when its adapter is disabled stays at the base's temperature.
        module.follows_config = not name.endswith(".original_module")
    follow_config(base)
    for config in getattr(base, "peft_config", {}).values():
        # PEFT reads the base's config while saving.
        config.base_model_name_or_path = getattr(base, "name_or_path", None) or None
    if getattr(base, "is_quantized", False):
        quantization.hold_in_fp32(roles_of(base))


@contextlib.contextmanager
def checked_load(model: Any, source: Any, adapter: str, kwargs: dict[str, Any]) -> Iterator[None]:
    """Around the loading of an adapter's tensors. It must fit the model, and be whole."""
    base = _base_for_new_adapter(model)
    saved = {} if source is None else adapter_files.read_sidecar(source, kwargs).get("options", {})
    wanted, is_alone = base.config.mhc_options, set(getattr(model, "peft_config", ())) <= {adapter}
    # Where it is the only adapter, as in a resumed run, it brings its temperature along.
    if "mixing_temperature" in saved and is_alone:
        wanted["mixing_temperature"] = saved["mixing_temperature"]
    registry.refuse_contradiction(source, saved, wanted)
    # Connections that have joined this adapter stay in it, as the stored one left them: in the base.
    rejoins = _holds(getattr(model, "peft_config", {}).get(adapter)) and _lacks_connections(source, kwargs)
    if rejoins:
        _exclude_connections(model, adapter)
    if saved:
        adapter_files.restore_changed(base, source, kwargs, is_alone)
    try:
        yield
    except KeyError as error:
        if not is_connection_key(str(error)):
            raise
        raise ValueError(f"The adapter {str(source)!r} lacks {error}. Copy or download it again, whole.") from error
    if rejoins:
        include_connections(model, adapter)
    refresh(base)
    set_temperature(base, wanted["mixing_temperature"])


class _MHCAdapters(upstream.AdapterModel):
    """Goes in front of a PeftModel's class."""

    is_loading = False
    push_to_hub = hub.push_to_hub

    def add_adapter(self: Any, adapter_name: str, peft_config: peft.PeftConfig, *args: Any, **kwargs: Any) -> None:
        # A stored adapter without connections, which is being loaded, runs on the base's.
        with contextlib.nullcontext(peft_config) if self.is_loading else joined(self, peft_config) as config:
            self.host_class.add_adapter(self, adapter_name, config, *args, **kwargs)

    def merge_and_unload(self: Any, *args: Any, **kwargs: Any) -> PreTrainedModel:
        changes_base = any(hasattr(module, "merged_adapters") for module in self.modules())
        merging.untie_adapted(self)
        merged = self.base_model.merge_and_unload(*args, **kwargs)
        # The change may be confined to a few rows, which a sample of the weights would miss.
        if changes_base:
            merged.origin = None
        return merged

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
        make_storable(self.get_base_model(), with_layers=False)
        self.host_class.save_pretrained(self, save_directory, safe_serialization, selected_adapters, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            for name, folder in folders.items():
                adapter_files.complete(folder, self.get_base_model(), name, kwargs.get("state_dict"))

    def create_or_update_model_card(self: Any, output_dir: str) -> None:
        self.host_class.create_or_update_model_card(self, output_dir)
        hub.write_adapter_card(self, output_dir)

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
    return names_connections(getattr(config, "modules_to_save", None))


def _lacks_connections(source: Any, kwargs: dict[str, Any]) -> bool:
    stored = None if source is None else adapter_files.read_config(source, kwargs)
    return stored is not None and not names_connections(stored.get("modules_to_save"))


def _base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def _base_for_new_adapter(model: Any) -> Any:
    """Its weights are checked before the first adapter, because some methods change them as they start."""
    patches.require("PEFT")
    base = _base_of(model)
    if has_mhc(base) and not getattr(model, "peft_config", None):
        base.origin = origin.confirmed(base, base.origin)
    return base


def _active_adapter(model: Any) -> str:
    return (model.active_adapters() if callable(model.active_adapters) else model.active_adapters)[0]


def on_swap(call: patches.PatchedCall) -> Any:
    if holds_connections(call.arguments["model"]) or any(map(is_connection_key, call.arguments["state_dict"])):
        raise ValueError("Adapters with mHC connections cannot be hot-swapped. Use load_adapter and set_adapter.")
    return call.proceed()


def on_wrap(call: patches.PatchedCall) -> None:
    wrapped, model = call.instance, call.arguments["model"]
    with joined(model, call.arguments["peft_config"]) as call.arguments["peft_config"]:
        call.proceed()
    if has_mhc(model) and isinstance(wrapped, peft.PeftModel) and not isinstance(wrapped, _MHCAdapters):
        add_mixin(wrapped, _MHCAdapters)
        if hasattr(type(wrapped.base_model), "add_weighted_adapter"):
            add_mixin(wrapped.base_model, _MHCTuner)


def on_load(call: patches.PatchedCall) -> None:
    """On a plain model, PEFT would pass over the connections without a word."""
    wrapped, source = call.instance, call.arguments["model_id"]
    if roles_of(wrapped):
        return
    sidecar = adapter_files.read_sidecar(source, call.bound.kwargs)
    if sidecar and (
        _holds(wrapped.peft_config[call.arguments["adapter_name"]]) or sidecar.get("has_changed_connections")
    ):
        raise ValueError(
            f"The adapter {str(source)!r} holds mHC connections, and this model has none. "
            "Load the adapter with hf_mhc.MHCForCausalLM.from_pretrained."
        )
