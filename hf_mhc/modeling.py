"""The public config and model classes. They extend the core's with fused kernels, validation and the integrations."""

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

    An instance is also an instance of the base's config class, and has that class's name and `model_type`. Only the
    saved `config.json` has the model type "mhc". The attribute `base_config` is the plain config, and `mhc_options` is
    a dictionary of all the options.

    Args:
        text_config: The base model's config, or its dictionary with a `model_type`. The default is `LlamaConfig()`.
        base_model_name: The name of the pretrained model that was retrofitted, for the model card.
        **kwargs: The mHC options, such as `expansion_rate`, and overrides of the base config's settings.
    """

    push_to_hub = hub.push_to_hub


class MHCPreTrainedModel(BaseModel):
    """The base class of `MHCModel`, `MHCForCausalLM` and the other counterparts of the Auto classes."""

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
        """Check the model, find its layers and add their connections. Then set up the integrations."""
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
        """Load a model with mHC from an mHC checkpoint, a plain checkpoint or an adapter.

        An mHC checkpoint is loaded with its saved options. A plain checkpoint gets newly initialised connections, as
        `retrofit` gives them. An adapter is loaded on top of its base, and returned as a `PeftModel`.

        Args:
            pretrained_model_name_or_path: The name of a repository on the Hub, or a local folder.
            *args: Positional arguments for the constructor of a subclass.
            **kwargs: The mHC options, and the arguments of `PreTrainedModel.from_pretrained`. A plain checkpoint also
                takes `layers`, as `retrofit` does, and an adapter takes `is_trainable`.

        Raises:
            ValueError: If the checkpoint lacks tensors, an option contradicts the saved connections, or the model's
                layers cannot have connections.
        """
        source = pretrained_model_name_or_path
        wants_report = kwargs.pop("output_loading_info", False)
        if adapter := adapters.find(source, kwargs):
            model, report = adapters.load(cls, adapter, *args, **kwargs)
            return (model, report) if wants_report else model

        layers = kwargs.pop("layers", None)
        config, has_connections = loading.resolve_config(cls, source, kwargs)
        # A plain checkpoint is normally loaded by its family's class, and then retrofitted. That would skip the
        # constructor of a user's subclass, and would split a pipeline into stages before it has its connections.
        builds_connections_first = has_connections or cls.is_users_class() or loading.asks_for_pipeline(kwargs)
        if builds_connections_first and layers is not None:
            raise ValueError(
                "layers= cannot be used with an mHC checkpoint, a subclass of your own, or pipeline parallelism. "
                "Leave it out, or load the plain model and call hf_mhc.retrofit(model, layers=...)."
            )
        config.has_plain_base = not has_connections
        if builds_connections_first:
            model, report = loading.read(super().from_pretrained, source, config, *args, **kwargs)
        else:
            load_plain = cls.family_class(config).from_pretrained
            model, report = loading.read(load_plain, source, config.base_config, *args, **kwargs)
            if layers is not None:
                config.stacks = discovery.stored_stacks(model, config, layers)
            cls.public_class().connect(model, config)
            refuse_incomplete(source, model, report)
        origin.note(model, origin.origin_of_loaded(model, source, kwargs))
        return (model, report) if wants_report else model

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the model, or only the adapter that `add_adapter` gave it. The arguments are as in Transformers."""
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
        """Add a PEFT adapter as Transformers does. Connections that were never trained become part of the adapter."""
        adapters.add(self, super().add_adapter, adapter_config, adapter_name)

    def load_adapter(self, peft_model_id: Any = None, adapter_name: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Load a PEFT adapter as Transformers does, but refuse one that is incomplete or does not fit this model."""
        return adapters.load_into(self, super().load_adapter, peft_model_id, adapter_name, *args, **kwargs)

    @classmethod
    def maybe_distribute_model(cls, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Distribute the model as Transformers does, and let a pipeline's stages pass the streams to each other."""
        return pipelines.pass_streams_between_stages(super().maybe_distribute_model(model, *args, **kwargs))


class MHCModel(MHCPreTrainedModel):
    """A backbone with mHC and without a head: the counterpart of `AutoModel`.

    It returns the same outputs as the base model, with the streams collapsed into one hidden state. With
    `output_streams=True`, the entries of `hidden_states` between layers are the streams, `[B, S, n, C]`.
    """

    auto_class = transformers.AutoModel


class MHCForCausalLM(MHCPreTrainedModel):
    """A causal language model with mHC: the counterpart of `AutoModelForCausalLM`.

    Create one with `from_pretrained`, or from an `MHCConfig` to train from scratch. It is also an instance of the
    base's class, such as `LlamaForCausalLM`, whose `forward` and `generate` it uses.
    """

    auto_class = transformers.AutoModelForCausalLM


class MHCForImageTextToText(MHCPreTrainedModel):
    """A vision-language model with mHC: the counterpart of `AutoModelForImageTextToText`.

    By default, only its language model has connections.
    """

    auto_class = transformers.AutoModelForImageTextToText


class MHCForSequenceClassification(MHCPreTrainedModel):
    """A sequence classifier with mHC: the counterpart of `AutoModelForSequenceClassification`.

    With `num_labels=1`, it is a reward model.
    """

    auto_class = transformers.AutoModelForSequenceClassification


class MHCForTokenClassification(MHCPreTrainedModel):
    """A token classifier with mHC: the counterpart of `AutoModelForTokenClassification`."""

    auto_class = transformers.AutoModelForTokenClassification


# This defines the counterparts of the other Auto classes, such as MHCForImageClassification and MHCForSeq2SeqLM.
MODEL_CLASSES = define_model_classes(MHCPreTrainedModel)
globals().update(MODEL_CLASSES)
