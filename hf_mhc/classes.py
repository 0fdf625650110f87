"""The public model classes: the core, with the integrations in front of it."""

import functools
import os
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    GenerationMixin,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    LlamaForTokenClassification,
    LlamaModel,
    LlavaForConditionalGeneration,
    PreTrainedModel,
)

from hf_mhc import options as mhc_options
from hf_mhc._upstream import transformers as upstream
from hf_mhc.config import MHCConfig
from hf_mhc.integrations import hub, vllm
from hf_mhc.integrations.adapters import Adaptable
from hf_mhc.integrations.fsdp import Shardable
from hf_mhc.integrations.pipelines import Pipelined
from hf_mhc.integrations.trainer.slow_rate_warning import Watched
from hf_mhc.mixins import Alias
from hf_mhc.models import loading
from hf_mhc.models.families import layout_of
from hf_mhc.models.layer import MHCLayer

_PUBLIC: list[Any] = []

# The config's module lies below the integrations, and no config is made before this one is imported.
MHCConfig.push_to_hub = hub.push_to_hub


class MHCPreTrainedModel(Adaptable, Pipelined, Shardable, Watched):
    """What the mHC classes share."""

    push_to_hub = hub.push_to_hub

    def __init_subclass__(cls, auto: Any = None, like: Any = None, **kwargs: Any) -> None:
        """Register a public class. Until an instance gives it a family, it answers questions as the class `like`."""
        super().__init_subclass__(**kwargs)
        if auto is None:
            return

        @functools.wraps(like.forward, assigned=())
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return super(cls, self).forward(*args, **kwargs)

        answers = upstream.capabilities(like) | {"forward": forward}
        for name, answer in answers.items():
            setattr(cls, name, answer)
        cls.placeholders = tuple(answers)
        cls.__name__ = Alias(cls.__name__, like.__name__)
        auto.register(MHCConfig, cls)
        upstream.expose(cls)
        _PUBLIC.append(cls)

    def complete(self, config: MHCConfig) -> None:
        vllm.require_fit()
        super().complete(config)
        self.add_model_tags(list(hub.TAGS))

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"is_main_process": is_main_process, "state_dict": state_dict}
        if push_to_hub:
            return hub.save_and_push(self, save_directory, **kwargs)
        return super().save_pretrained(save_directory, **kwargs)


class MHCModel(MHCPreTrainedModel, auto=AutoModel, like=LlamaModel):
    """A backbone with mHC. It returns the family's outputs, with the streams collapsed.

    With `output_streams=True`, the entries of `hidden_states` between layers are the streams, `[B, S, n, C]`.
    """

    family_classes = MODEL_MAPPING
    peft_task_type = "FEATURE_EXTRACTION"


class MHCForCausalLM(MHCPreTrainedModel, GenerationMixin, auto=AutoModelForCausalLM, like=LlamaForCausalLM):
    """A causal language model with mHC. Its `forward` and `generate` are the base family's."""

    family_classes = MODEL_FOR_CAUSAL_LM_MAPPING
    peft_task_type = "CAUSAL_LM"


class MHCForImageTextToText(
    MHCPreTrainedModel, GenerationMixin, auto=AutoModelForImageTextToText, like=LlavaForConditionalGeneration
):
    """A vision-language model whose language model has mHC. Its towers are as they were."""

    family_classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    peft_task_type = "CAUSAL_LM"


class MHCForSequenceClassification(
    MHCPreTrainedModel, auto=AutoModelForSequenceClassification, like=LlamaForSequenceClassification
):
    """The base family's sequence classifier with mHC. With `num_labels=1`, it is a reward model."""

    family_classes = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    peft_task_type = "SEQ_CLS"
    has_new_head = True


class MHCForTokenClassification(
    MHCPreTrainedModel, auto=AutoModelForTokenClassification, like=LlamaForTokenClassification
):
    """The base family's token classifier with mHC."""

    family_classes = MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    peft_task_type = "TOKEN_CLS"
    has_new_head = True


def retrofit(model: PreTrainedModel, **options: Any) -> MHCPreTrainedModel:
    """Give a loaded model mHC, at an exact start.

    No weight is copied: `model` itself becomes the mHC model, and is returned. To keep a plain model as well,
    pass `copy.deepcopy(model)`.

    Args:
        model: A Transformers model of a supported family, or of your subclass of one.
        **options: The mHC options.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"retrofit takes a loaded model. For {model!r}, use MHCForCausalLM.from_pretrained.")
    if any(isinstance(module, MHCLayer) for module in model.modules()):
        raise ValueError("This model already has mHC. Use it as it is, or load the plain base again to retrofit that.")
    if not isinstance(model, PreTrainedModel):
        raise ValueError(
            f"retrofit takes a Transformers model, not a {type(model).__name__}. Retrofit first, then wrap it."
        )
    config = MHCConfig(model.config, loading.public_name(model.name_or_path), **mhc_options.validate(options))
    layout_of(model.config)
    for public in reversed(_PUBLIC):
        family = loading.class_for(model.config, public.family_classes)
        if family and isinstance(model, family):
            public.retrofit(model, config)
            return model
    raise ValueError(
        f"retrofit does not support {type(model).__name__}. Load the model with AutoModelForCausalLM, AutoModel, "
        "AutoModelForImageTextToText, AutoModelForSequenceClassification or AutoModelForTokenClassification."
    )
