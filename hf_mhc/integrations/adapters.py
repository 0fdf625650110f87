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
from hf_mhc.models import loading
from hf_mhc.models.base import Retrofitted
from hf_mhc.models.decoder import set_temperature


class Adaptable(Retrofitted):
    peft_task_type: ClassVar[str]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: loading.Source, **kwargs: Any) -> Any:
        """Load an mHC checkpoint, retrofit a plain one, or load an adapter on its base as a PeftModel.

        Args:
            pretrained_model_name_or_path: A Hub name or a folder.
            **kwargs: The mHC options, the arguments of `PreTrainedModel.from_pretrained`, and for an adapter
                `is_trainable`.
        """
        source = pretrained_model_name_or_path
        adapter, revision = upstream.pop_adapter_from_auto_class(kwargs)
        if adapter:
            source, kwargs["revision"] = adapter, revision
        base = None if source is None else adapter_files.describe_base(source, kwargs)
        if source is None or base is None:
            return super().from_pretrained(source, **kwargs)

        from hf_mhc.integrations import peft

        chosen = options.pop_options(dict(kwargs), base["options"].get("connection"))
        registry.refuse_contradiction(source, base["options"], chosen)
        for_adapter = {name: kwargs[name] for name in (*loading.HUB_ARGUMENTS, "is_trainable") if name in kwargs}
        for_base = {name: value for name, value in kwargs.items() if name not in ("subfolder", "is_trainable")}
        for_base = base["options"] | base["settings"] | for_base | {"revision": base["revision"]}
        # A schedule may have left the adapter at another temperature than its base.
        temperature = for_base.pop("mixing_temperature", None)
        model = cls.from_pretrained(base["base_model_name_or_path"], **for_base)
        vocabulary = model.config.get_text_config().vocab_size
        if base.get("vocab_size", vocabulary) != vocabulary:
            model.resize_token_embeddings(base["vocab_size"])
        with loading.naming_damage(source):
            adapted = peft.load_adapter(model, source, **for_adapter)
        if temperature is not None and "mixing_temperature" in registry.in_effect(model.config.mhc_options):
            set_temperature(adapted, temperature)
        return adapted

    def add_adapter(self, adapter_config: Any, adapter_name: str | None = None) -> None:
        from hf_mhc.integrations import peft

        config = peft.with_connections(adapter_config, self) if peft.holds_connections(self) else adapter_config
        super().add_adapter(config, adapter_name)
        peft.settle(self)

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
            if _is_writer(kwargs):
                adapter_files.set_adapter_aside(save_directory)
            return result
        adapter_files.refuse_model_folder(save_directory)
        result = super().save_pretrained(save_directory, *args, **kwargs)
        if _is_writer(kwargs):
            adapter_files.complete(Path(save_directory), self, self.active_adapters()[0], kwargs.get("state_dict"))
        return result

    def before_upload(self, folder: str | os.PathLike[str], repo_id: str) -> None:
        # `save_pretrained(push_to_hub=True)` uploads before it returns.
        if upstream.has_native_adapter(self) and not Path(folder, adapter_files.SIDECAR).is_file():
            adapter_files.complete(Path(folder), self, self.active_adapters()[0], None)
        super().before_upload(folder, repo_id)


def _is_writer(kwargs: dict[str, Any]) -> bool:
    import torch.distributed as processes

    return kwargs.get("is_main_process", True) and not (processes.is_initialized() and processes.get_rank())
