"""What an adapter's folder says about its mHC base."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from hf_mhc._upstream.transformers import optional_file
from hf_mhc.config import FORMAT_VERSION, check_format, is_multimodal
from hf_mhc.connections import ConnectionModule
from hf_mhc.connections.base import connection_modules
from hf_mhc.models.loading import HUB_ARGUMENTS

Source = str | os.PathLike[str]

# Under the name config.json, loaders would take the folder for a whole model.
SIDECAR = "mhc_config.json"
# Connections that the adapter does not hold, and that are no longer as the base's checkpoint has them.
CHANGED = "mhc_changed_connections.safetensors"
# Stands for a plain base in adapter_config.json. Auto classes would load that without connections; they stop at this.
PLAIN_BASE_GUARD = "(this is an mHC adapter: load it with hf_mhc.MHCForCausalLM.from_pretrained)"

_SETTINGS = ("id2label", "label2id", "pad_token_id", "problem_type")


def refuse_model_folder(folder: Source) -> None:
    if Path(folder, CONFIG_NAME).is_file() and any(Path(folder).glob("model*.safetensors")):
        raise ValueError(
            f"{str(folder)!r} holds a whole model, and loaders cannot tell an adapter beside it from that model. "
            "Give the adapter a folder of its own."
        )


def set_adapter_aside(folder: Source) -> None:
    """Loaders would prefer an earlier adapter to the model that has now been saved beside it."""
    if (config := Path(folder, ADAPTER_CONFIG_NAME)).is_file():
        kept = config.replace(config.with_name(f"{config.name}.replaced"))
        warnings.warn(f"The folder held an adapter. So that the model loads, its config is now {kept}.", stacklevel=1)


def complete(folder: Path, base: PreTrainedModel, adapter: str, state_dict: Mapping[str, Tensor] | None) -> None:
    """Add to what PEFT has saved. A sharded model gives its gathered `state_dict`."""
    changed = {}
    for stored_name, (name, module) in _outside_of(base, adapter).items():
        if _has_changed(module):
            for key, parameter in module.named_parameters():
                gathered = (value for each, value in (state_dict or {}).items() if each.endswith(f"{name}.{key}"))
                changed[f"{stored_name}.{key}"] = next(gathered, parameter).detach().clone()
    if changed:
        save_file(changed, folder / CHANGED)
    write_sidecar(folder, base, bool(changed))
    # Auto classes would also miss a temperature other than the base's.
    temperatures = {getattr(module.site.options, "mixing_temperature", 1) for _, module in connection_modules(base)}
    source = PLAIN_BASE_GUARD if base.config.has_plain_base or len(temperatures) > 1 else base.name_or_path or None
    stored = json.loads((folder / ADAPTER_CONFIG_NAME).read_text(encoding="utf-8"))
    _write(folder / ADAPTER_CONFIG_NAME, stored | {"base_model_name_or_path": source})


def write_sidecar(folder: Path, base: PreTrainedModel, has_changed: bool = False) -> None:
    config = base.config
    settings = {name: getattr(config, name, None) for name in _SETTINGS if hasattr(config, name)}
    sidecar = {
        "format_version": FORMAT_VERSION,
        "base_model_name_or_path": base.name_or_path,
        "options": config.mhc_options,
        "settings": settings | {"dtype": str(base.dtype).removeprefix("torch.")},
        "vocab_size": config.get_text_config().vocab_size,
        "has_changed_connections": has_changed,
    }
    _write(folder / SIDECAR, sidecar | ({"is_multimodal": True} if is_multimodal(config) else {}))


@torch.no_grad()
def restore_changed(base: PreTrainedModel, source: Source, kwargs: dict[str, Any], is_alone: bool) -> None:
    if not read_sidecar(source, kwargs).get("has_changed_connections"):
        return
    if (path := _find(source, CHANGED, kwargs)) is None:
        raise ValueError(f"The adapter {str(source)!r} lacks {CHANGED}. Copy or download it again, whole.")
    modules = _outside_of(base, None)
    for key, value in load_file(path).items():
        name, _, attribute = key.rpartition(".")
        parameter = getattr(modules[name][1], attribute)
        if not is_alone and not torch.equal(parameter.cpu(), value):
            raise ValueError(
                f"The adapter {str(source)!r} was trained with changed connections in its base, which this model's "
                "other adapters share. Load it on a model of its own."
            )
        parameter.copy_(value)


def describe_base(source: Source, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """If `source` is an adapter, how to load its base: the sidecar's content, and PEFT's `revision`."""
    adapter = _read(source, ADAPTER_CONFIG_NAME, kwargs)
    if adapter is None:
        return None
    # An adapter that was trained without mHC has no sidecar.
    base = adapter.get("base_model_name_or_path")
    found = read_sidecar(source, kwargs) or {"base_model_name_or_path": base, "options": {}, "settings": {}}
    if found["base_model_name_or_path"] in (PLAIN_BASE_GUARD, "", None):
        raise ValueError(
            f"The adapter {str(source)!r} has no {SIDECAR} that names its base. Restore that file, or load the mHC "
            "base yourself and pass it to peft.PeftModel.from_pretrained."
        )
    if Path(found["base_model_name_or_path"]).resolve() == Path(source, kwargs.get("subfolder") or "").resolve():
        raise ValueError(f"The adapter {str(source)!r} lies in its base's folder. Move its files to one of their own.")
    return found | {"revision": adapter.get("revision")}


def read_sidecar(source: Source, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Empty for an adapter that was trained without mHC."""
    sidecar = _read(source, SIDECAR, kwargs)
    if sidecar is not None:
        check_format(sidecar.get("format_version"))
        labels = sidecar["settings"]["id2label"]
        sidecar["settings"]["id2label"] = {int(index): label for index, label in labels.items()}
    return sidecar or {}


def _outside_of(base: nn.Module, adapter: str | None) -> dict[str, tuple[str, ConnectionModule]]:
    """The base's own connections for which `adapter` has no copy, by their stored names, with their live names."""
    live = dict(connection_modules(base))
    stored = {name.removesuffix(".original_module"): name for name in live if ".modules_to_save." not in name}
    return {key: (name, live[name]) for key, name in stored.items() if f"{key}.modules_to_save.{adapter}" not in live}


def _has_changed(module: ConnectionModule) -> bool:
    if module.checksum_as_loaded is None or (checksum := module.checksum()) is None:
        return any(parameter.requires_grad for parameter in module.parameters())
    return checksum != module.checksum_as_loaded


def _find(source: Source, name: str, kwargs: dict[str, Any]) -> str | None:
    return optional_file(source, name, **{key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs})


def _read(source: Source, name: str, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    path = _find(source, name, kwargs)
    return None if path is None else json.loads(Path(path).read_text(encoding="utf-8"))


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
