"""The handling of adapters in a model's `from_pretrained`, `add_adapter` and `load_adapter`.

PEFT is imported only once there is an adapter.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from hf_mhc import options
from hf_mhc._upstream import transformers as upstream
from hf_mhc.connections import is_connection_key, registry
from hf_mhc.core.mhc_config import HUB_ARGUMENTS
from hf_mhc.integrations.peft import adapter_files
from hf_mhc.models import loading
from hf_mhc.models.stacks import set_temperature


class StoredAdapter(NamedTuple):
    """An adapter that `from_pretrained` has been given."""

    source: str | os.PathLike[str]
    hub_arguments: dict[str, Any]
    base: dict[str, Any]  # This says how to load the base. `adapter_files.describe_base` gives it.


def find(source: loading.NameOrPath, kwargs: dict[str, Any]) -> StoredAdapter | None:
    """Return the adapter that a call of `from_pretrained` is about, or None if it is about a whole model."""
    adapter, adapter_arguments = upstream.pop_adapter_arguments(kwargs)
    if (source := adapter or source) is None:
        return None
    where = {name: value for name, value in (kwargs | adapter_arguments).items() if name in HUB_ARGUMENTS}
    base = adapter_files.describe_base(source, where)
    return None if base is None else StoredAdapter(source, where, base)


def load(model_class: Any, adapter: StoredAdapter, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """Load an adapter on its base, and return the PeftModel and the report on the base's checkpoint."""
    import peft

    source, where, base = adapter
    for_adapter = where | {name: kwargs.pop(name) for name in ("is_trainable", "adapter_name") if name in kwargs}
    chosen = options.pop_options(dict(kwargs), base["options"].get("connection"))
    registry.refuse_contradiction(source, base["options"], chosen)
    given = {name: value for name, value in kwargs.items() if name not in ("subfolder", "revision")}
    for_base = base["options"] | base["settings"] | base["base_arguments"] | given
    if "stacks" in base:
        for_base["stacks"] = base["stacks"]
    # A schedule may have left the adapter at another temperature than its base.
    temperature = for_base.pop("mixing_temperature", None)
    model, report = model_class.from_pretrained(
        base["base_model_name_or_path"], *args, output_loading_info=True, **for_base
    )
    adapter_files.refuse_other_base(source, base, model)
    if base.get("vocab_size") and base["vocab_size"] != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(base["vocab_size"])
    with loading.naming_damaged_file(source):
        adapted = peft.PeftModel.from_pretrained(model, source, **for_adapter)
    if temperature is not None and "mixing_temperature" in registry.in_effect(model.config.mhc_options):
        set_temperature(adapted, temperature)
    return adapted, report


def add(model: PreTrainedModel, add_adapter: Callable[..., None], config: Any, name: str | None) -> None:
    """Call Transformers' `add_adapter`, and put connections that were never trained into the adapter."""
    from hf_mhc.integrations.peft import wrapping

    with wrapping.adding_adapter(model, config) as with_connections:
        add_adapter(with_connections, name)


def load_into(
    model: PreTrainedModel, load_adapter: Callable[..., Any], source: Any, name: str | None, *args: Any, **kwargs: Any
) -> Any:
    """Call Transformers' `load_adapter`, and refuse an adapter that does not fit the model or is not whole."""
    from hf_mhc.integrations.peft import wrapping

    hub_arguments = kwargs | (kwargs.get("adapter_kwargs") or {})
    with wrapping.checked_load(model, source, name or "default", hub_arguments):
        report = load_adapter(source, name, *args, **kwargs)
        # Transformers 5.17 does not load an adapter's `modules_to_save`, so the connections are loaded here.
        if missing := set(filter(is_connection_key, getattr(report, "missing_keys", ()))):
            wrapping.load_connections(model, source, missing, hub_arguments)
            report.missing_keys -= missing
    return report
