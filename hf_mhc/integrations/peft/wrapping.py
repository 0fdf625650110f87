"""PEFT around an mHC model: `get_peft_model`, and the mixins that monkeypatches add to every PeftModel of one."""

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
    """Call `peft.get_peft_model`, and put the connections into the adapter even if they have been trained before.

    Args:
        model: An mHC model, or any module with connections.
        peft_config: The adapter's config, such as a `LoraConfig`. Without one, only the connections train.
        adapter_name: The adapter's name.
        **kwargs: Further arguments of `peft.get_peft_model`.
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
    """Load the parameters with these keys from the adapter at `source`, or raise a KeyError if it lacks one."""
    hub_arguments = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
    stored = kwargs.get("adapter_state_dict") or peft.load_peft_weights(str(source), "cpu", **hub_arguments)
    stored = {key.removeprefix("base_model.model."): value for key, value in stored.items()}
    for key in keys:
        model.get_parameter(key).data.copy_(stored[re.sub(r"\.modules_to_save\.[^.]+", "", key)])


def include_connections(model: Any, adapter: str | None = None) -> None:
    """Add the connections to an adapter, by default the active one. If it cannot hold them, they train in the base."""
    name = adapter or _active_adapter(model)
    base = _base_of(model)
    config = model.peft_config[name]
    if not _can_hold(config):
        for parameter in roles_of(model):
            parameter.requires_grad_(True)
    elif missing := [each for each in connection_names(base) if each not in (config.modules_to_save or ())]:
        # The config is replaced by a copy, because the user may go on to use it for another model.
        model.peft_config[name] = with_connections(config, base)
        upstream.add_modules_to_save(base, missing, name, config.inference_mode)
    refresh(base)


def _exclude_connections(model: Any, adapter: str) -> None:
    """Remove an adapter's copies of the connections, so that it runs on the base's."""
    config = model.peft_config[adapter]
    held = [name for name in config.modules_to_save if name.endswith(SUFFIX)]
    config.modules_to_save = [name for name in config.modules_to_save if name not in held] or None
    for layer in list(model.modules()):
        for name in held & dict(layer.named_children()).keys():
            upstream.remove_module_to_save(layer, name, adapter)
    refresh(_base_of(model))


def adapted_parts(model: nn.Module) -> Iterator[Any]:
    """Yield the outermost parts of `model`, or `model` itself, that have both adapters and connections.

    A wrapper that exposes the `peft_config` of the model inside it, but lacks PEFT's methods, does not count.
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
    """Freeze the connections if the stored run did not train them, since its optimizer has no state for them."""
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
def adding_adapter(model: Any, config: peft.PeftConfig) -> Iterator[peft.PeftConfig]:
    """Yield the config with which to create a new adapter inside this context.

    The config includes the connections if they are untrained, or if another adapter holds them. Frozen at their
    initialisation, they would cost time and change nothing.
    """
    if getattr(config, "peft_type", None) == "SHADOW":
        raise ValueError("ShadowPEFT edits the one residual stream between layers, and mHC has several. Use LoRA.")
    base = _base_for_new_adapter(model)
    is_config = isinstance(config, peft.PeftConfig)
    includes = is_config and (holds_connections(model) or (not config.inference_mode and _need_training(base)))
    yield with_connections(config, base) if includes and _can_hold(config) else config
    if includes and not _can_hold(config):
        for parameter in roles_of(base):
            parameter.requires_grad_(True)
    refresh(base)


def _need_training(model: nn.Module) -> bool:
    """Tell whether the connections are untrained, and the user has not frozen them on purpose.

    They count as frozen on purpose only if other weights train. QLoRA's preparation freezes every weight of a model.
    """
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    if trainable and trainable.isdisjoint(roles_of(model)):
        return False
    is_retrofit = all(owner.mhc_config is None or owner.mhc_config.has_plain_base for owner in stack_owners(model))
    return all(_is_untrained(module, is_retrofit) for _, module in connection_modules(model))


def _is_untrained(module: ConnectionModule, is_retrofit: bool) -> bool:
    checksum = module.checksum()
    # Sharded or offloaded weights cannot be read, so they count as untrained if the model is a new retrofit.
    if checksum is None or (is_retrofit and checksum == module.checksum_as_loaded):
        return is_retrofit
    # The comparison has a tolerance, because another machine may have rounded the initial values differently.
    return all(
        torch.allclose(getattr(module, name).cpu().float(), initial, rtol=1e-6, atol=1e-7)
        for name, initial in module.initial_values().items()
    )


def with_connections(config: peft.PeftConfig, model: nn.Module) -> peft.PeftConfig:
    """Return a copy of `config` whose `modules_to_save` include the model's connections."""
    if not _can_hold(config):
        raise ValueError(f"{type(config).__name__} cannot hold the connections. Pass a config such as LoraConfig(...).")
    config = copy.deepcopy(config)
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *connection_names(model)]))
    return config


def holds_connections(model: Any) -> bool:
    """Tell whether any adapter of `model` has copies of the connections."""
    return any(map(_holds, getattr(model, "peft_config", {}).values()))


def refresh(base: nn.Module) -> None:
    """Bring the connections and the adapters' configs up to date, after any change of adapters."""
    for name, module in connection_modules(base):
        # PEFT runs `original_module` while the adapter is disabled, so that one keeps the base's mixing temperature.
        module.follows_config = not name.endswith(".original_module")
    follow_config(base)
    for config in getattr(base, "peft_config", {}).values():
        # While saving, PEFT loads the base's config by this name, so it must be the real name and not BASE_GUARD.
        config.base_model_name_or_path = getattr(base, "name_or_path", None) or None
    if getattr(base, "is_quantized", False):
        quantization.hold_in_fp32(roles_of(base))


@contextlib.contextmanager
def checked_load(model: Any, source: Any, adapter: str, kwargs: dict[str, Any]) -> Iterator[None]:
    """Check that the adapter which is loaded inside this context fits the model and has all of its connections.

    Also restore what the adapter stores about its base: changed connections, and the mixing temperature.
    """
    base = _base_for_new_adapter(model)
    saved = {} if source is None else adapter_files.read_sidecar(source, kwargs).get("options", {})
    wanted = base.config.mhc_options
    is_alone = set(getattr(model, "peft_config", ())) <= {adapter}
    # If there is no other adapter, as in a resumed run, the model takes this adapter's mixing temperature.
    if "mixing_temperature" in saved and is_alone:
        wanted["mixing_temperature"] = saved["mixing_temperature"]
    registry.refuse_contradiction(source, saved, wanted)
    # The live adapter may hold connections that the stored one lacks, because that was trained on the base's. They are
    # then taken out for the load, and afterwards copied from the base again.
    needs_new_copies = _holds(getattr(model, "peft_config", {}).get(adapter)) and _lacks_connections(source, kwargs)
    if needs_new_copies:
        _exclude_connections(model, adapter)
    if saved:
        adapter_files.restore_changed(base, source, kwargs, is_alone)
    try:
        yield
    except KeyError as error:
        if not is_connection_key(str(error)):
            raise
        raise ValueError(f"The adapter {str(source)!r} lacks {error}. Copy or download it again, whole.") from error
    if needs_new_copies:
        include_connections(model, adapter)
    refresh(base)
    set_temperature(base, wanted["mixing_temperature"])


class _MHCAdapters(upstream.AdapterModel):
    """The mixin for a PeftModel of an mHC model."""

    is_loading = False
    push_to_hub = hub.push_to_hub

    def add_adapter(self: Any, adapter_name: str, peft_config: peft.PeftConfig, *args: Any, **kwargs: Any) -> None:
        # An adapter that is being loaded keeps its stored config. If that has no connections, it runs on the base's.
        with contextlib.nullcontext(peft_config) if self.is_loading else adding_adapter(self, peft_config) as config:
            self.host_class.add_adapter(self, adapter_name, config, *args, **kwargs)

    def merge_and_unload(self: Any, *args: Any, **kwargs: Any) -> PreTrainedModel:
        changes_base = any(hasattr(module, "merged_adapters") for module in self.modules())
        merging.untie_adapted(self)
        merged = self.base_model.merge_and_unload(*args, **kwargs)
        # The weights are no longer those of the base's checkpoint. The usual check compares only a sample of them,
        # and would miss a merge that changed a few rows.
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
    """The mixin for a PEFT tuner that can combine adapters. It refuses those that hold connections."""

    host_class: Any

    def add_weighted_adapter(self: Any, adapters: list[str], *args: Any, **kwargs: Any) -> None:
        if holders := [name for name in adapters if _holds(self.peft_config.get(name))]:
            raise ValueError(
                f"The adapter {holders[0]!r} holds mHC connections, whose effects do not add up as LoRA's do. "
                "Use set_adapter to choose one adapter, or combine adapters that were trained without connections."
            )
        self.host_class.add_weighted_adapter(self, adapters, *args, **kwargs)


def _can_hold(config: Any) -> bool:
    """Tell whether an adapter of this type supports `modules_to_save`, and so can hold connections."""
    is_config = isinstance(config, peft.PeftConfig) and hasattr(config, "modules_to_save")
    return is_config and not (config.is_prompt_learning or config.is_adaption_prompt)


def _holds(config: Any) -> bool:
    return names_connections(getattr(config, "modules_to_save", None))


def _lacks_connections(source: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether `source` is a stored adapter that holds no connections."""
    stored = None if source is None else adapter_files.read_config(source, kwargs)
    return stored is not None and not names_connections(stored.get("modules_to_save"))


def _base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def _base_for_new_adapter(model: Any) -> Any:
    """Return the base model, and before its first adapter check that it still has its checkpoint's weights.

    The check cannot wait, because some methods, such as PiSSA, change the base's weights in their initialisation.
    """
    patches.require("PEFT")
    base = _base_of(model)
    if has_mhc(base) and not getattr(model, "peft_config", None):
        base.origin = origin.confirmed(base, base.origin)
    return base


def _active_adapter(model: Any) -> str:
    return (model.active_adapters() if callable(model.active_adapters) else model.active_adapters)[0]


def on_swap(call: patches.PatchedCall) -> Any:
    """Run PEFT's hot-swapping of an adapter, unless the old or the new one holds connections."""
    if holds_connections(call.arguments["model"]) or any(map(is_connection_key, call.arguments["state_dict"])):
        raise ValueError("Adapters with mHC connections cannot be hot-swapped. Use load_adapter and set_adapter.")
    return call.proceed()


def on_wrap(call: patches.PatchedCall) -> None:
    """Run a PeftModel's constructor, with the connections in the adapter if they need training, and add our mixins."""
    wrapped = call.instance
    model = call.arguments["model"]
    with adding_adapter(model, call.arguments["peft_config"]) as config:
        call.arguments["peft_config"] = config
        call.proceed()
    if has_mhc(model) and isinstance(wrapped, peft.PeftModel) and not isinstance(wrapped, _MHCAdapters):
        add_mixin(wrapped, _MHCAdapters)
        if hasattr(type(wrapped.base_model), "add_weighted_adapter"):
            add_mixin(wrapped.base_model, _MHCTuner)


def on_load(call: patches.PatchedCall) -> None:
    """Raise if a plain model has loaded an adapter with connections, which PEFT would silently ignore."""
    wrapped = call.instance
    source = call.arguments["model_id"]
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
