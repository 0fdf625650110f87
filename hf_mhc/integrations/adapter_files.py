"""What an adapter's folder says about its mHC base."""

import json
import os
from pathlib import Path
from typing import Any

from peft.utils import CONFIG_NAME
from transformers import PreTrainedModel
from transformers.utils import cached_file

from hf_mhc.config import FORMAT_VERSION, check_format
from hf_mhc.connections import HistoryConnection, StreamConnection

# Under the name config.json, loaders would take the folder for a whole model.
SIDECAR = "mhc_config.json"
# Stands for a plain base in adapter_config.json. Auto classes would load that without connections; they stop at this.
PLAIN_BASE_GUARD = "(this is an mHC adapter: load it with hf_mhc.MHCForCausalLM.from_pretrained)"
HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

_SETTINGS = ("id2label", "label2id", "pad_token_id", "problem_type")


def complete(folder: Path, base: PreTrainedModel) -> None:
    """Add to what PEFT has saved."""
    write_sidecar(folder, base)
    # Auto classes would also miss a temperature other than the base's.
    temperatures = {m.temperature for m in base.modules() if isinstance(m, StreamConnection | HistoryConnection)}
    if vars(base)["name_or_path"] == PLAIN_BASE_GUARD or len(temperatures) > 1:
        stored = json.loads((folder / CONFIG_NAME).read_text(encoding="utf-8"))
        _write(folder / CONFIG_NAME, stored | {"base_model_name_or_path": PLAIN_BASE_GUARD})


def write_sidecar(folder: Path, base: PreTrainedModel) -> None:
    config = base.config
    settings = {name: getattr(config, name, None) for name in _SETTINGS}
    sidecar = {
        "format_version": FORMAT_VERSION,
        "base_model_name_or_path": base.name_or_path,
        "options": config.mhc_options,
        "settings": settings | {"dtype": str(base.dtype).removeprefix("torch.")},
        "vocab_size": config.vocab_size,
    }
    _write(folder / SIDECAR, sidecar)


def describe_base(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """If `source` is an adapter, how to load its base: the sidecar's content, and PEFT's `revision`."""
    adapter = _read(source, CONFIG_NAME, kwargs)
    if adapter is None:
        return None
    # An adapter that was trained without mHC has no sidecar.
    base = adapter.get("base_model_name_or_path")
    found = _read_sidecar(source, kwargs) or {"base_model_name_or_path": base, "options": {}, "settings": {}}
    if found["base_model_name_or_path"] in (PLAIN_BASE_GUARD, "", None):
        raise ValueError(
            f"The adapter {str(source)!r} has no {SIDECAR} that names its base. Restore that file, or load the mHC "
            "base yourself and pass it to peft.PeftModel.from_pretrained."
        )
    return found | {"revision": adapter.get("revision")}


def saved_options(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Empty for an adapter that was trained without mHC."""
    return dict((_read_sidecar(source, kwargs) or {}).get("options", {}))


def _read_sidecar(source: str | os.PathLike[str], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    sidecar = _read(source, SIDECAR, kwargs)
    if sidecar is not None:
        check_format(sidecar.get("format_version"))
        labels = sidecar["settings"]["id2label"]
        sidecar["settings"]["id2label"] = {int(index): label for index, label in labels.items()}
    return sidecar


def _read(source: str | os.PathLike[str], name: str, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    path = cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **{key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs},
    )
    return None if path is None else json.loads(Path(path).read_text(encoding="utf-8"))


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
