"""Adapters as a model's own methods meet them: `from_pretrained`, and Transformers' `add_adapter` and `load_adapter`.

PEFT is imported only once there is an adapter.
"""

import os
from pathlib import Path
from typing import Any, ClassVar

from hf_mhc import options
from hf_mhc._upstream import transformers as upstream
from hf_mhc.connections import is_connection_key, registry
from hf_mhc.integrations import adapter_files
from hf_mhc.integrations.processes import is_writer
from hf_mhc.models import loading
from hf_mhc.models.base import Retrofitted
from hf_mhc.models.decoder import set_temperature


class Adaptable(Retrofitted):
    peft_task_type: ClassVar[str]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: loading.Source, *args: Any, **kwargs: Any) -> Any:
        """Load an mHC checkpoint, retrofit a plain one, or load an adapter on its base as a PeftModel.

        Args:
            pretrained_model_name_or_path: A Hub name or a folder.
            *args: For the constructor of a subclass.
            **kwargs: The mHC options, the arguments of `PreTrainedModel.from_pretrained`, and for an adapter
                `is_trainable`.
        """
        adapter, own_arguments = upstream.pop_adapter_arguments(kwargs)
        source = adapter or pretrained_model_name_or_path
        where = {name: value for name, value in (kwargs | own_arguments).items() if name in loading.HUB_ARGUMENTS}
        base = None if source is None else adapter_files.describe_base(source, where)
        if source is None or base is None:
            return super().from_pretrained(source, *args, **kwargs)

        import peft

        for_adapter = where | {name: kwargs.pop(name) for name in ("is_trainable", "adapter_name") if name in kwargs}
        with_report = kwargs.pop("output_loading_info", False)
        chosen = options.pop_options(dict(kwargs), base["options"].get("connection"))
        registry.refuse_contradiction(source, base["options"], chosen)
        given = {name: value for name, value in kwargs.items() if name not in ("subfolder", "revision")}
        for_base = base["options"] | base["settings"] | base["base_arguments"] | given
        # A schedule may have left the adapter at another temperature than its base.
        temperature = for_base.pop("mixing_temperature", None)
        model, report = cls.from_pretrained(
            base["base_model_name_or_path"], *args, output_loading_info=True, **for_base
        )
        adapter_files.refuse_other_base(source, base, model)
        vocabulary = model.config.get_text_config().vocab_size
        if base.get("vocab_size", vocabulary) != vocabulary:
            model.resize_token_embeddings(base["vocab_size"])
        with loading.naming_damage(source):
            adapted = peft.PeftModel.from_pretrained(model, source, **for_adapter)
        if temperature is not None and "mixing_temperature" in registry.in_effect(model.config.mhc_options):
            set_temperature(adapted, temperature)
        return (adapted, report) if with_report else adapted

    def add_adapter(self, adapter_config: Any, adapter_name: str | None = None) -> None:
        from hf_mhc.integrations import peft

        with peft.joined(self, adapter_config) as config:
            super().add_adapter(config, adapter_name)

    def load_adapter(self, peft_model_id: Any = None, adapter_name: Any = None, *args: Any, **kwargs: Any) -> Any:
        from hf_mhc.integrations import peft

        hub_arguments = kwargs | (kwargs.get("adapter_kwargs") or {})
        with peft.checked_load(self, peft_model_id, adapter_name or "default", hub_arguments):
            report = super().load_adapter(peft_model_id, adapter_name, *args, **kwargs)
            # Transformers 5.17 does not load what an adapter holds whole.
            if missing := set(filter(is_connection_key, getattr(report, "missing_keys", ()))):
                peft.load_connections(self, peft_model_id, missing, hub_arguments)
                report.missing_keys -= missing
        return report

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        if not upstream.has_native_adapter(self):
            result = super().save_pretrained(save_directory, *args, **kwargs)
            if is_writer(kwargs):
                adapter_files.set_adapter_aside(save_directory)
            return result
        adapter_files.refuse_model_folder(save_directory)
        result = super().save_pretrained(save_directory, *args, **kwargs)
        if is_writer(kwargs):
            adapter_files.complete(Path(save_directory), self, self.active_adapters()[0], kwargs.get("state_dict"))
        return result
