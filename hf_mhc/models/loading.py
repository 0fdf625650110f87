"""Work out what a checkpoint holds, and refuse one that would load wrongly."""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from hf_mhc import options
from hf_mhc._upstream.transformers import is_pipelined
from hf_mhc.config import ValidatedConfig
from hf_mhc.connections import registry
from hf_mhc.core.mhc_config import HUB_ARGUMENTS, STORED_TYPE
from hf_mhc.core.mhc_connection import is_connection_key
from hf_mhc.core.mhc_model import apply_config_overrides
from hf_mhc.models.families import refuse_unsuited

NameOrPath = str | os.PathLike[str] | None


def public_name(name_or_path: NameOrPath) -> str | None:
    """Return a name for the base that is safe to publish: a Hub name as it is, or a folder's name without its path."""
    if not name_or_path:
        return None
    path = Path(name_or_path)
    return path.resolve().name if path.is_dir() else str(name_or_path)


@contextlib.contextmanager
def naming_damaged_file(source: NameOrPath) -> Iterator[None]:
    """Turn an error of safetensors, which names no file, into a ValueError that names the damaged one."""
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


def not_a_model(source: NameOrPath) -> ValueError:
    """Return the error for a name or folder that holds no model."""
    return ValueError(f"{str(source)!r} has no config.json with a model_type. Give a model's Hub name or folder.")


def asks_for_pipeline(kwargs: dict[str, Any]) -> bool:
    """Tell whether the arguments of `from_pretrained` ask for pipeline parallelism."""
    distributed = kwargs.get("distributed_config") or {}
    settings = distributed if isinstance(distributed, dict) else vars(distributed)
    return (settings.get("pp_size") or 1) > 1


def resolve_config(model_class: Any, source: NameOrPath, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Return the mHC config to load `source` with, and whether the checkpoint has connections.

    `kwargs` are the arguments of `from_pretrained`. The config, the mHC options and any overrides of the config's
    settings are removed from it. An option that contradicts the saved connections raises a ValueError.
    """
    config_class = model_class.config_class
    given = kwargs.pop("config", None)
    hub = {name: kwargs[name] for name in (*HUB_ARGUMENTS, "gguf_file") if name in kwargs}
    stored = PreTrainedConfig.get_config_dict(source, **hub)[0] if source is not None else {}
    has_connections = stored.get("model_type") == STORED_TYPE
    hub["trust_remote_code"] = kwargs.get("trust_remote_code") or False
    saved = config_class.from_pretrained(source, name_or_path=source, **hub) if has_connections else None
    kind = given.connection if isinstance(given, config_class) else stored.get("connection")
    chosen = options.pop_options(kwargs, kind)

    if isinstance(given, config_class):
        config = copy.deepcopy(given)
    elif isinstance(given, PreTrainedConfig):
        config = config_class.around(copy.deepcopy(given), saved)
    elif given is not None:
        config = config_class.from_pretrained(given, **hub)
    elif saved is not None:
        config = copy.deepcopy(saved)
    elif "model_type" in stored:
        refuse_unsuited(stored["model_type"])
        config = config_class(AutoConfig.from_pretrained(source, **hub))
    else:
        raise not_a_model(source)

    config = model_class.config_for_class(config)
    if saved is not None:
        registry.refuse_contradiction(source, saved.mhc_options, config.mhc_options | chosen)
        config.stacks = saved.stacks
    else:
        config.base_model_name = config.base_model_name or public_name(source)
        # A pretrained model gets the exact initialisation, unless this call itself passes `stream_start`.
        config.stream_start = None
    apply_config_overrides(config, kwargs)
    config.set_options(chosen)
    return config, has_connections or any(map(is_connection_key, kwargs.get("state_dict") or ()))


def read(
    load: Callable[..., Any], source: NameOrPath, config: PreTrainedConfig, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """Call `load`, a `from_pretrained` method, and return the model and its loading report.

    A damaged file or an unknown keyword argument raises a ValueError that names it.
    """
    try:
        with naming_damaged_file(source):
            return load(source, *args, config=config, output_loading_info=True, **kwargs)
    except TypeError as error:
        # Transformers passes unknown keyword arguments, such as a mistyped option, on to the model's constructor.
        for name in kwargs.keys() & re.findall(r"unexpected keyword argument '(\w+)'", str(error)):
            raise options.unknown("argument or mHC option", name, options.BUILT_IN) from None
        raise


def refuse_unfit(model: PreTrainedModel, config: ValidatedConfig) -> None:
    """Raise a ValueError if this model cannot have connections with the config's options, whatever its layers are."""
    refuse_unsuited(config.model_type)
    if is_pipelined(model):
        raise ValueError(
            "This model is one stage of a pipeline, but connections must be added before a model is split. "
            "Pass the distributed_config to MHCForCausalLM.from_pretrained instead."
        )
    quantization = dict(getattr(model.config, "quantization_config", None) or {})
    if not config.full_prec_under_bitnet and "bitnet" not in (config.model_type, quantization.get("quant_method")):
        raise ValueError(
            f"full_prec_under_bitnet=False is for BitNet models, and this is a {config.model_type}. Leave it out."
        )
