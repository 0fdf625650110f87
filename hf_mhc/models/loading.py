"""Read a checkpoint with its family's own class, so that the family's key conversions and initialisers apply."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from hf_mhc import options
from hf_mhc.config import MHCConfig
from hf_mhc.connections import CONNECTION_NAMES, is_connection_key
from hf_mhc.integrations.adapter_files import HUB_ARGUMENTS, describe_base
from hf_mhc.models.families import layout_of
from hf_mhc.models.wiring import add_connections

Source = str | os.PathLike[str] | None

_LOADER_SETTINGS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


def public_name(name_or_path: Source) -> str | None:
    """A Hub name as it is; of a folder only its name, since the result is published."""
    if not name_or_path:
        return None
    path = Path(name_or_path)
    return path.resolve().name if path.is_dir() else str(name_or_path)


def is_mhc_checkpoint(source: str) -> bool:
    """Whether `source` holds connections: as a whole model, or as an adapter."""
    adapter = describe_base(source, {})
    if adapter is not None:
        return bool(adapter["options"])
    stored = PreTrainedConfig.get_config_dict(source)[0]
    if "model_type" not in stored:
        raise _not_a_model(source)
    if stored["model_type"] == MHCConfig.model_type:
        MHCConfig.from_dict(stored)  # Refuses a newer format, and options beyond their limits.
    return bool(stored["model_type"] == MHCConfig.model_type)


def load_plain(source: str, **kwargs: Any) -> PreTrainedModel:
    with naming_damage(source):
        return AutoModelForCausalLM.from_pretrained(source, trust_remote_code=False, **kwargs)


def load_tokenizer(source: str) -> Any:
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


@contextlib.contextmanager
def naming_damage(source: Source) -> Iterator[None]:
    """The errors of safetensors do not say which file is at fault."""
    try:
        yield
    except SafetensorError as error:
        damaged = next(filter(_is_damaged, sorted(Path(source or "").glob("*.safetensors"))), source)
        raise ValueError(
            f"The weights in {str(damaged)!r} are cut short or damaged ({error}). Copy or download them again."
        ) from error


def _is_damaged(path: Path) -> bool:
    with contextlib.suppress(SafetensorError), safe_open(path, "pt"):
        return False
    return True


def _not_a_model(source: Source) -> ValueError:
    return ValueError(f"{str(source)!r} has no config.json with a model_type. Give a model's Hub name or folder.")


def resolve_config(source: Source, kwargs: dict[str, Any]) -> tuple[MHCConfig, bool]:
    """The config to load with, and whether the checkpoint has connections. Takes what it uses out of `kwargs`."""
    chosen = options.pop_options(kwargs)
    given = kwargs.pop("config", None)
    hub = {name: kwargs[name] for name in (*HUB_ARGUMENTS, "gguf_file") if name in kwargs}
    stored = PreTrainedConfig.get_config_dict(source, **hub)[0] if source is not None else {}
    has_connections = stored.get("model_type") == MHCConfig.model_type

    if isinstance(given, MHCConfig):
        config = copy.deepcopy(given)
    elif isinstance(given, PreTrainedConfig):
        config = MHCConfig.from_dict(stored) if has_connections else MHCConfig()
        config.text_config = copy.deepcopy(given)
    elif given is not None:
        config = MHCConfig.from_pretrained(given, **hub)
    elif has_connections:
        config = MHCConfig.from_dict(stored)
    elif "model_type" in stored:
        layout_of(stored["model_type"])
        config = MHCConfig(AutoConfig.from_pretrained(source, trust_remote_code=False, **hub))
    else:
        raise _not_a_model(source)

    if has_connections:
        options.refuse_contradiction(source, MHCConfig.from_dict(stored).mhc_options, config.mhc_options | chosen)
    else:
        config.base_model_name = config.base_model_name or public_name(source)
    # As in Transformers, an argument that names a setting of the config overrides it.
    settings = [name for name in kwargs if hasattr(config, name) and name not in _LOADER_SETTINGS]
    config.update(options.merge(config.mhc_options, chosen) | {name: kwargs.pop(name) for name in settings})
    return config, has_connections or any(map(is_connection_key, kwargs.get("state_dict") or ()))


def load_family_model(
    family: type[PreTrainedModel],
    source: Source,
    config: MHCConfig,
    has_connections: bool,
    new_head: bool,
    **kwargs: Any,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """An instance of `family` with the checkpoint's tensors, connections included, and the loading report.

    With `new_head`, the checkpoint need hold only the backbone.
    """

    def build(self: PreTrainedModel, text_config: PreTrainedConfig, **unused: Any) -> None:
        for name in unused:
            raise options.unknown("argument or mHC option", name, options.DEFAULTS)
        family.__init__(self, text_config)
        # The loader works on a copy of the config, and the layers hold that copy.
        config.text_config = text_config
        if has_connections:
            add_connections(self, config)
            self._keep_in_fp32_modules_strict.update(CONNECTION_NAMES)

    # Transformers finds a family's conversions by the name and the module of its class.
    loader: Any = type(family.__name__, (family,), {"__init__": build, "__module__": family.__module__})
    with naming_damage(source):
        model, report = loader.from_pretrained(source, config=config.text_config, output_loading_info=True, **kwargs)
    model.__class__ = family
    _refuse_incomplete(source, report, has_connections, f"{model.base_model_prefix}." if new_head else "")
    return model, report


def _refuse_incomplete(source: Source, report: dict[str, Any], has_connections: bool, needed_prefix: str) -> None:
    misshapen = [key for key, *_ in report["mismatched_keys"] if is_connection_key(key)]
    if missing := [key for key in (*report["missing_keys"], *misshapen) if key.startswith(needed_prefix)]:
        raise ValueError(
            f"{str(source)!r} lacks {_some(missing)}, which would silently get fresh values. "
            "Copy or download the whole checkpoint again."
        )
    stray = [key for key in report["unexpected_keys"] if is_connection_key(key)]
    if stray and not has_connections:
        raise ValueError(
            f"{str(source)!r} holds connections ({_some(stray)}), but its config.json is a plain model's. "
            "Restore the config.json that was saved with these weights."
        )


def _some(keys: Iterable[str], shown: int = 4) -> str:
    names = sorted(keys)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
