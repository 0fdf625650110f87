"""The public config and model classes: the core's, with the kernels, validation and the integrations."""

import os
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel

from hf_mhc._upstream import transformers as upstream
from hf_mhc.config import ValidatedConfig
from hf_mhc.core.mhc_model import BaseModel, define_model_classes, refuse_incomplete
from hf_mhc.integrations import hub, vllm
from hf_mhc.integrations.distributed import fsdp, pipelines
from hf_mhc.integrations.peft import adapter_files, adapters
from hf_mhc.integrations.processes import is_writer
from hf_mhc.integrations.trainer.slow_rate_warning import watch_optimizers
from hf_mhc.models import discovery, loading, origin
from hf_mhc.models.stacks import RecomputingLayer


class MHCConfig(ValidatedConfig):
    """The config of an mHC model: the base model's config, with each mHC option as a further attribute.

    The result is an instance of the base's config class too, and has that class's name and `model_type`. Only the
    `config.json` that it saves says "mhc". `base_config` gives the plain config, and `mhc_options` all the options.

    Args:
        text_config: The base model's config, or its dictionary with a `model_type`.
        base_model_name: The pretrained model that was retrofitted, for the model card.
        **kwargs: The mHC options, and settings of the base's config.
    """

    push_to_hub = hub.push_to_hub


class MHCPreTrainedModel(BaseModel):
    """What `MHCModel`, `MHCForCausalLM` and the other counterparts of the Auto classes share."""

    config_class = MHCConfig
    layer_mixin = RecomputingLayer
    push_to_hub = hub.push_to_hub
    # The checkpoint that the base's weights came from.
    origin: "origin.LoadedFrom | None" = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        fsdp.require_fit(cls)

    @classmethod
    def connect(cls, model: PreTrainedModel, config: MHCConfig) -> None:
        vllm.require_fit()
        loading.refuse_unfit(model, config)
        if config.stacks is None:
            config = config.around(model.config, config)
            config.stacks = discovery.stored_stacks(model, config)
        super().connect(model, config)
        upstream.register_recorders(model)
        fsdp.shard_like_base(model)
        watch_optimizers(model)
        model.add_model_tags(list(hub.TAGS))

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: loading.NameOrPath, *args: Any, **kwargs: Any) -> Any:
        """Load an mHC checkpoint, retrofit a plain one, or load an adapter on its base as a PeftModel.

        Args:
            pretrained_model_name_or_path: A Hub name or a folder.
            *args: For the constructor of a subclass.
            **kwargs: The mHC options, and the arguments of `PreTrainedModel.from_pretrained`. For a plain checkpoint
                also `layers`, as in `retrofit`, and for an adapter `is_trainable`.
        """
        source, with_report = pretrained_model_name_or_path, kwargs.pop("output_loading_info", False)
        if adapter := adapters.find(source, kwargs):
            model, report = adapters.load(cls, adapter, *args, **kwargs)
            return (model, report) if with_report else model

        layers = kwargs.pop("layers", None)
        config, has_connections = loading.resolve_config(cls, source, kwargs)
        # A user's constructor must run, and a pipeline must be cut after the connections have taken their places.
        is_built_whole = has_connections or cls.is_users_class() or loading.asks_for_pipeline(kwargs)
        if is_built_whole and layers is not None:
            raise ValueError(
                "layers= is for a plain checkpoint and a class such as MHCForCausalLM. Leave it out, or load the plain "
                "model and pass that to hf_mhc.retrofit."
            )
        config.has_plain_base = not has_connections
        if is_built_whole:
            model, report = loading.read(super().from_pretrained, source, config, *args, **kwargs)
        else:
            load_plain = cls.family_class(config).from_pretrained
            model, report = loading.read(load_plain, source, config.base_config, *args, **kwargs)
            if layers is not None:
                config.stacks = discovery.stored_stacks(model, config, layers)
            cls.public_class().connect(model, config)
            refuse_incomplete(source, model, report)
        origin.note(model, origin.origin_of_loaded(model, source, kwargs))
        return (model, report) if with_report else model

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the model, or the adapter that `add_adapter` gave it. It takes the arguments that Transformers does."""
        kwargs |= {"is_main_process": is_main_process, "state_dict": state_dict}
        if push_to_hub:
            hub.save_and_push(self, save_directory, **kwargs)
        elif upstream.has_native_adapter(self):
            adapter_files.refuse_model_folder(save_directory)
            super().save_pretrained(save_directory, **kwargs)
            if is_writer(kwargs):
                adapter_files.complete(Path(save_directory), self, self.active_adapters()[0], state_dict)
        else:
            super().save_pretrained(save_directory, **kwargs)
            if is_writer(kwargs):
                adapter_files.set_adapter_aside(save_directory)

    def add_adapter(self, adapter_config: Any, adapter_name: str | None = None) -> None:
        adapters.add(self, super().add_adapter, adapter_config, adapter_name)

    def load_adapter(self, peft_model_id: Any = None, adapter_name: Any = None, *args: Any, **kwargs: Any) -> Any:
        return adapters.load_into(self, super().load_adapter, peft_model_id, adapter_name, *args, **kwargs)

    @classmethod
    def maybe_distribute_model(cls, model: Any, *args: Any, **kwargs: Any) -> Any:
        return pipelines.pass_streams_between_stages(super().maybe_distribute_model(model, *args, **kwargs))


class MHCModel(MHCPreTrainedModel):
    """A backbone with mHC. It returns the family's outputs, with the streams collapsed.

    With `output_streams=True`, the entries of `hidden_states` between layers are the streams, `[B, S, n, C]`.
    """

    auto_class = transformers.AutoModel


class MHCForCausalLM(MHCPreTrainedModel):
    """A causal language model with mHC. Its `forward` and `generate` are the base family's."""

    auto_class = transformers.AutoModelForCausalLM


class MHCForImageTextToText(MHCPreTrainedModel):
    """A vision-language model with mHC. By default, only its language model has connections."""

    auto_class = transformers.AutoModelForImageTextToText


class MHCForSequenceClassification(MHCPreTrainedModel):
    """The base family's sequence classifier with mHC. With `num_labels=1`, it is a reward model."""

    auto_class = transformers.AutoModelForSequenceClassification


class MHCForTokenClassification(MHCPreTrainedModel):
    """The base family's token classifier with mHC."""

    auto_class = transformers.AutoModelForTokenClassification


# The other Auto classes get theirs here, such as MHCForImageClassification and MHCForSeq2SeqLM.
MODEL_CLASSES = define_model_classes(MHCPreTrainedModel)
globals().update(MODEL_CLASSES)
