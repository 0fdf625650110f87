"""Work out what a checkpoint holds, and refuse one that would load wrongly."""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from hf_mhc import options
from hf_mhc.config import MHCConfig
from hf_mhc.connections import is_connection_key, registry
from hf_mhc.models.families import refuse_unsupported

Source = str | os.PathLike[str] | None

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

_LOADER_SETTINGS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


def public_name(name_or_path: Source) -> str | None:
    """A Hub name as it is; of a folder only its name, since the result is published."""
    if not name_or_path:
        return None
    path = Path(name_or_path)
    return path.resolve().name if path.is_dir() else str(name_or_path)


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


def not_a_model(source: Source) -> ValueError:
    return ValueError(f"{str(source)!r} has no config.json with a model_type. Give a model's Hub name or folder.")


def asks_for_pipeline(kwargs: dict[str, Any]) -> bool:
    distributed = kwargs.get("distributed_config") or {}
    return ((distributed if isinstance(distributed, dict) else vars(distributed)).get("pp_size") or 1) > 1


def resolve_config(source: Source, kwargs: dict[str, Any], family_classes: Any) -> tuple[MHCConfig, bool]:
    """The config to load with, and whether the checkpoint has connections. Takes what it uses out of `kwargs`."""
    given = kwargs.pop("config", None)
    hub = {name: kwargs[name] for name in (*HUB_ARGUMENTS, "gguf_file") if name in kwargs}
    stored = PreTrainedConfig.get_config_dict(source, **hub)[0] if source is not None else {}
    has_connections = stored.get("model_type") == MHCConfig.model_type
    chosen = options.pop_options(kwargs, given.connection if isinstance(given, MHCConfig) else stored.get("connection"))

    if isinstance(given, MHCConfig):
        config = copy.deepcopy(given)
    elif isinstance(given, PreTrainedConfig):
        config = MHCConfig.from_dict(stored) if has_connections else MHCConfig()
        config.base_config = copy.deepcopy(given)
    elif given is not None:
        config = MHCConfig.from_pretrained(given, **hub)
    elif has_connections:
        config = MHCConfig.from_dict(stored)
    elif "model_type" in stored:
        refuse_unsupported(stored["model_type"])
        config = MHCConfig(AutoConfig.from_pretrained(source, trust_remote_code=False, **hub))
    else:
        raise not_a_model(source)

    config = narrowed(config, family_classes)
    if has_connections:
        registry.refuse_contradiction(source, MHCConfig.from_dict(stored).mhc_options, config.mhc_options | chosen)
    else:
        config.base_model_name = config.base_model_name or public_name(source)
        config.stream_start = None  # The config may have built a model from scratch.
    # As in Transformers, an argument that names a setting of the config overrides it.
    settings = [name for name in kwargs if hasattr(config, name) and name not in _LOADER_SETTINGS]
    config.update({name: kwargs.pop(name) for name in settings})
    config.set_options(chosen)
    config.has_plain_base, config.is_loaded = False, True
    return config, has_connections or any(map(is_connection_key, kwargs.get("state_dict") or ()))


def class_for(config: PreTrainedConfig, family_classes: Any) -> Any:
    """The family's class, or None. A user's subclass of a config has that of the config which it extends."""
    return next((family_classes[kind] for kind in type(config).__mro__ if kind in family_classes), None)


def narrowed(config: MHCConfig, family_classes: Any) -> MHCConfig:
    """As the Auto classes do: a class that takes only a multimodal model's text config gets that."""
    base = config.base_config
    text_class, family = base.sub_configs.get("text_config"), class_for(base, family_classes)
    if text_class is None or getattr(family, "config_class", None) is not text_class:
        return config
    narrow = copy.deepcopy(config)
    narrow.base_config = narrow.base_config.get_text_config()
    narrow.dtype = narrow.dtype or base.dtype
    if quantization := getattr(base, "quantization_config", None):
        narrow.quantization_config = quantization
    return narrow


def read(
    load: Callable[..., Any], source: Source, config: PreTrainedConfig, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """The model that `load`, a `from_pretrained` of Transformers, gives, and its report."""
    try:
        with naming_damage(source):
            return load(source, *args, config=config, output_loading_info=True, **kwargs)
    except TypeError as error:
        # What Transformers does not know, it passes to the constructor.
        for name in kwargs.keys() & re.findall(r"unexpected keyword argument '(\w+)'", str(error)):
            raise options.unknown("argument or mHC option", name, options.BUILT_IN) from None
        raise


def refuse_incomplete(source: Source, model: PreTrainedModel, report: dict[str, Any], new: set[str]) -> None:
    misshapen = [key for key, *_ in report["mismatched_keys"] if is_connection_key(key)]
    if missing := [key for key in (*report["missing_keys"], *misshapen) if key not in new]:
        raise ValueError(
            f"{str(source)!r} lacks {_some(missing)}, which would silently get fresh values. "
            "Copy or download the whole checkpoint again."
        )
    # A model may be loaded with fewer layers than were saved.
    dropped = range(model.config.get_text_config().num_hidden_layers, 10_000)
    stray = [key for key in filter(is_connection_key, report["unexpected_keys"]) if _layer_index(key) not in dropped]
    if stray:
        raise ValueError(
            f"{str(source)!r} holds connections ({_some(stray)}) that its config.json does not call for. "
            "Restore the config.json that was saved with these weights."
        )


def _layer_index(key: str) -> int:
    return int(next(iter(re.findall(r"\.(\d+)\.", key)), 0))


def _some(keys: Iterable[str], shown: int = 4) -> str:
    names = sorted(keys)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
