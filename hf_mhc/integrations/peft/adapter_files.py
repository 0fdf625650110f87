"""The files that describe an adapter's mHC base. The main one, mhc_config.json, is called the sidecar."""

import functools
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from hf_mhc._upstream.transformers import optional_file
from hf_mhc.config import is_multimodal
from hf_mhc.connections import ConnectionModule
from hf_mhc.core.mhc_config import FORMAT_VERSION, HUB_ARGUMENTS, check_format
from hf_mhc.core.mhc_connection import connection_modules
from hf_mhc.integrations.patching import BASE_GUARD, CHANGED, SIDECAR
from hf_mhc.models import origin

_SETTINGS = ("id2label", "label2id", "pad_token_id", "problem_type")
# The sidecar stores samples of at most this many of the base's weights, to recognise the base when loading.
_SAMPLED = 12


def refuse_model_folder(folder: str | os.PathLike[str]) -> None:
    """Raise if `folder`, in which an adapter is to be saved, holds a whole model."""
    if Path(folder, CONFIG_NAME).is_file() and any(Path(folder).glob("model*.safetensors")):
        raise ValueError(
            f"{str(folder)!r} holds a whole model, and loaders cannot tell an adapter beside it from that model. "
            "Give the adapter a folder of its own."
        )


def set_adapter_aside(folder: str | os.PathLike[str]) -> None:
    """Rename the config of any adapter in `folder`, since loaders would prefer it to the model just saved there."""
    if (config := Path(folder, ADAPTER_CONFIG_NAME)).is_file():
        kept = config.replace(config.with_name(f"{config.name}.replaced"))
        warnings.warn(f"The folder held an adapter. So that the model loads, its config is now {kept}.", stacklevel=1)


def complete(folder: Path, base: PreTrainedModel, adapter: str, state_dict: Mapping[str, Tensor] | None) -> None:
    """Add the sidecar and any changed connections to the adapter that PEFT has saved, and correct its base's name.

    For a sharded model, `state_dict` holds the gathered weights.
    """
    changed = {}
    for stored_name, (name, module) in _connections_not_in(base, adapter).items():
        if _has_changed(module):
            for key, parameter in module.named_parameters():
                gathered = (value for each, value in (state_dict or {}).items() if each.endswith(f"{name}.{key}"))
                changed[f"{stored_name}.{key}"] = next(gathered, parameter).detach().clone()
    if changed:
        save_file(changed, folder / CHANGED)
    write_sidecar(folder, base, bool(changed))
    base_name, arguments = _base_name(base)
    if base_name is None:
        warnings.warn(
            f"The adapter in {str(folder)!r} cannot name its base: no checkpoint is known to hold these weights, as "
            "after a merge, after training, or in a model from a config. Save the base as well, and later pass it to "
            "peft.PeftModel.from_pretrained with this adapter.",
            stacklevel=1,
        )
    # The Auto classes would load the base wrongly if its checkpoint is plain, has another mixing temperature than the
    # adapter, or needs an argument such as a subfolder. BASE_GUARD then stops them.
    temperatures = {getattr(module.site.options, "mixing_temperature", 1) for _, module in connection_modules(base)}
    needs_guard = base.config.has_plain_base or len(temperatures) > 1 or arguments.keys() - {"revision"}
    stored = json.loads((folder / ADAPTER_CONFIG_NAME).read_text(encoding="utf-8"))
    stored["base_model_name_or_path"] = BASE_GUARD if needs_guard or base_name is None else base_name
    _write(folder / ADAPTER_CONFIG_NAME, stored | {"revision": arguments.get("revision", stored.get("revision"))})


def _base_name(base: PreTrainedModel) -> tuple[str | None, dict[str, str]]:
    """Return the name of the base's checkpoint, or None if it is unknown, and the arguments that load it."""
    return (None, {}) if base.origin is None else (base.name_or_path, base.origin.arguments or {})


def write_sidecar(folder: Path, base: PreTrainedModel, has_changed: bool = False) -> None:
    """Write the file that says how to load `base`. `has_changed` tells whether changed connections are stored too."""
    config = base.config
    settings = {name: getattr(config, name, None) for name in _SETTINGS if hasattr(config, name)}
    name, arguments = _base_name(base)
    sample = list(base.origin.sample.items()) if base.origin else []
    sidecar = {
        "format_version": FORMAT_VERSION,
        "base_model_name_or_path": name,
        "base_arguments": arguments,
        "base_sample": dict(sample[:: len(sample) // _SAMPLED + 1]),
        "options": config.mhc_options,
        "settings": settings | {"dtype": str(base.dtype).removeprefix("torch.")},
        "vocab_size": getattr(config.get_text_config(), "vocab_size", None),
        "has_changed_connections": has_changed,
    }
    if config.stacks is not None:
        sidecar["stacks"] = config.stacks
    if is_multimodal(config):
        sidecar["is_multimodal"] = True
    _write(folder / SIDECAR, sidecar)


@torch.no_grad()
def restore_changed(
    base: PreTrainedModel, source: str | os.PathLike[str], kwargs: dict[str, Any], is_alone: bool
) -> None:
    """Load into `base` any changed connections that are stored with the adapter at `source`.

    Unless the adapter `is_alone` on the model, they must equal the current ones, which the other adapters use.
    """
    if not read_sidecar(source, kwargs).get("has_changed_connections"):
        return
    if (path := _find(source, CHANGED, kwargs)) is None:
        raise ValueError(f"The adapter {str(source)!r} lacks {CHANGED}. Copy or download it again, whole.")
    modules = _connections_not_in(base, None)
    for key, value in load_file(path).items():
        name, _, attribute = key.rpartition(".")
        parameter = getattr(modules[name][1], attribute)
        if not is_alone and not torch.equal(parameter.cpu(), value):
            raise ValueError(
                f"The adapter {str(source)!r} was trained with changed connections in its base, which this model's "
                "other adapters share. Load it on a model of its own."
            )
        parameter.copy_(value)


def describe_base(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return how to load the base of the adapter at `source`, in the sidecar's format, or None if it is no adapter."""
    adapter = read_config(source, kwargs)
    if adapter is None:
        return None
    # An adapter that was trained without mHC has no sidecar.
    base = adapter.get("base_model_name_or_path")
    found = read_sidecar(source, kwargs) or {"base_model_name_or_path": base, "options": {}, "settings": {}}
    if found["base_model_name_or_path"] in (BASE_GUARD, "", None):
        raise ValueError(
            f"The adapter {str(source)!r} has no {SIDECAR} that names its base, as when that was a local folder or "
            "a merged model. Load the mHC base yourself, and pass it to peft.PeftModel.from_pretrained."
        )
    arguments = {"revision": adapter.get("revision")} | found.get("base_arguments", {})
    is_same = Path(found["base_model_name_or_path"]).resolve() == Path(source, kwargs.get("subfolder") or "").resolve()
    # On the Hub, the same name is allowed if the adapter is on another branch than its base.
    if is_same and (Path(source).is_dir() or arguments["revision"] == kwargs.get("revision")):
        raise ValueError(f"The adapter {str(source)!r} lies in its base's folder. Move its files to one of their own.")
    return found | {"base_arguments": arguments}


def refuse_other_base(source: str | os.PathLike[str], described: dict[str, Any], base: PreTrainedModel) -> None:
    """Raise if the weights of `base` differ from the sample that the adapter's sidecar has of them."""
    if origin.differs_clearly(described.get("base_sample", {}), base.origin.sample):
        raise ValueError(
            f"The adapter {str(source)!r} was trained on other weights than {base.name_or_path!r} holds now. Restore "
            "those, or load the base that you want and pass it to peft.PeftModel.from_pretrained."
        )


def read_config(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the content of PEFT's adapter_config.json, or None if `source` is not an adapter."""
    return _read(source, ADAPTER_CONFIG_NAME, kwargs)


def read_sidecar(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the content of the sidecar, or {} for an adapter that was trained without mHC."""
    sidecar = _read(source, SIDECAR, kwargs)
    if sidecar is not None:
        check_format(sidecar.get("format_version"))
        labels = sidecar["settings"]["id2label"]
        sidecar["settings"]["id2label"] = {int(index): label for index, label in labels.items()}
    return sidecar or {}


def _connections_not_in(base: nn.Module, adapter: str | None) -> dict[str, tuple[str, ConnectionModule]]:
    """Return the base's connections of which `adapter` has no copy.

    The result maps the name of each in a checkpoint to its name in the wrapped model and the module itself.
    """
    live = dict(connection_modules(base))
    stored = {name.removesuffix(".original_module"): name for name in live if ".modules_to_save." not in name}
    return {key: (name, live[name]) for key, name in stored.items() if f"{key}.modules_to_save.{adapter}" not in live}


def _has_changed(module: ConnectionModule) -> bool:
    """Tell whether a connection has changed since it was loaded. Without a checksum, assume so if it is trainable."""
    if module.checksum_as_loaded is None or (checksum := module.checksum()) is None:
        return any(parameter.requires_grad for parameter in module.parameters())
    return checksum != module.checksum_as_loaded


def _find(source: str | os.PathLike[str], name: str, kwargs: dict[str, Any]) -> str | None:
    """Return the local path of a file, or None if it is missing, and raise an OSError if the Hub fails.

    Transformers returns None in both cases, so the Hub is asked again unless the cache has the answer.
    """
    where = {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
    path = optional_file(source, name, **where)
    if path is not None or Path(source).is_dir() or where.get("local_files_only") or huggingface_hub.is_offline_mode():
        return path
    # The cache records each file that the Hub has reported missing, which saves a request.
    in_cache = functools.partial(
        huggingface_hub.try_to_load_from_cache,
        str(source),
        cache_dir=where.get("cache_dir"),
        revision=where.get("revision"),
    )
    folder = PurePosixPath(where.get("subfolder") or "")
    is_cached_model = name == ADAPTER_CONFIG_NAME and isinstance(in_cache(str(folder / CONFIG_NAME)), str)
    if is_cached_model or in_cache(str(folder / name)) is not None:
        return None
    try:
        huggingface_hub.hf_hub_download(str(source), name, **{key: value for key, value in where.items() if value})
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        # A mirror may answer with this status alone, without the Hub's headers.
        if any(
            isinstance(each, HfHubHTTPError) and each.response.status_code == 404 for each in (error, error.__cause__)
        ):
            return None
        raise OSError(
            f"The Hub did not answer for {name} of {str(source)!r} ({error.__cause__ or error}). Try again later."
        ) from error
    return optional_file(source, name, **where)


def _read(source: str | os.PathLike[str], name: str, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    path = _find(source, name, kwargs)
    return None if path is None else json.loads(Path(path).read_text(encoding="utf-8"))


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
