"""Pipeline parallelism: Transformers' `pp_size`, and stages for `torch.distributed.pipelining`."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_mhc._upstream import transformers as upstream
from hf_mhc.config import require_mhc
from hf_mhc.integrations.distributed import stages
from hf_mhc.models.stacks import decoder_of

# The layers of these model types return more than their residual, or scale it, so a stage cannot pass it on alone.
_UNSPLITTABLE_TYPES = (
    "bamba",
    "falcon_h1",
    "gemma4_text",
    "gemma4_unified_text",
    "glm_moe_dsa",
    "kolibri1_1",
    "mistral_large4_text",
)


def pass_streams_between_stages(model: PreTrainedModel) -> PreTrainedModel:
    """If Transformers has cut `model` down to a stage, let it send and receive all of the streams."""
    if upstream.is_pipelined(model):
        decoder = decoder_of(model)
        stages.make_stage(decoder)
        upstream.receive_streams(model, stages.arriving_streams(decoder))
    return model


def pipeline_stage(model: PreTrainedModel, index: int, count: int) -> nn.Module:
    """Cut `model` down to one stage of a pipeline, for `torch.distributed.pipelining.PipelineStage`.

    The first stage takes token ids, the last returns logits, and the streams pass between them. `model` keeps this
    stage's weights, under the keys that they have in the whole model.

    Args:
        model: A causal language model with mHC, whose head is not tied to its embeddings.
        index: The index of this stage, from 0.
        count: The number of stages. They share the layers evenly.
    """
    require_mhc(model)
    decoder = decoder_of(model)
    _refuse_unsplittable(model)
    layers: Any = decoder.get_submodule(decoder.mhc_stacks[0].path)
    if not 0 <= index < count <= len(layers):
        raise ValueError(
            f"{len(layers)} layers have no stage {index} of {count}. Give 0 <= index < count <= {len(layers)}."
        )
    for number in range(len(layers)):
        if number * count // len(layers) != index:
            layers[number] = _OnAnotherStage()
    if index > 0:
        decoder.embed_tokens = _OnAnotherStage()
    if index < count - 1:
        decoder.norm = _OnAnotherStage()
        model.lm_head = _OnAnotherStage()
    stages.make_stage(decoder)
    return _Stage(model, is_first=index == 0, is_last=index == count - 1)


def _refuse_unsplittable(model: PreTrainedModel) -> None:
    decoder = decoder_of(model)
    stack = decoder.mhc_stacks[0]
    if not (stack.has_entry and stack.has_exit):
        raise ValueError("This model is a stage already. Give each stage a whole model of its own.")
    if getattr(model.config, "tie_word_embeddings", False):
        raise ValueError(
            "The head is tied to the embeddings, but the two would be in different stages, and train separately. "
            "Set tie_word_embeddings=False."
        )
    owners = {name.removeprefix("model.").partition(".")[0] for name, _ in model.named_parameters()}
    if model.config.model_type in _UNSPLITTABLE_TYPES or owners != {"embed_tokens", "layers", "norm", "lm_head"}:
        raise ValueError(
            f"A {model.config.model_type} model is not just embeddings, a chain of layers, a norm and a "
            "head, as a Llama is, so it cannot be cut into stages. Use FSDP."
        )


class _OnAnotherStage(nn.Identity):
    """A placeholder for a module that another stage holds."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input


class _Stage(nn.Module):
    """A model with the interface of a pipeline stage: one tensor in, and one tensor out."""

    def __init__(self, model: PreTrainedModel, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.model = model
        self.is_first = is_first
        self.is_last = is_last

    def forward(self, inputs: Tensor, **kwargs: Any) -> Tensor:
        kwargs |= {"input_ids" if self.is_first else "inputs_embeds": inputs, "use_cache": False}
        return self.model(**kwargs).logits if self.is_last else self.model.model(**kwargs)[0].contiguous()
