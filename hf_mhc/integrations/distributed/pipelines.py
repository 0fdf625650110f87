"""Pipeline parallelism: Transformers' `pp_size`, and stages for `torch.distributed.pipelining`."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_mhc._upstream import transformers as upstream
from hf_mhc.config import require_mhc
from hf_mhc.integrations.distributed import stages
from hf_mhc.models.stacks import decoder_of

# The layers of these types return more than their residual, or scale it.
_PASSING_MORE = (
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
        stages.make_stage(decoder := decoder_of(model))
        upstream.receive_streams(model, stages.arriving_streams(decoder))
    return model


def pipeline_stage(model: PreTrainedModel, index: int, count: int) -> nn.Module:
    """Cut `model` down to one stage of a pipeline, for `torch.distributed.pipelining.PipelineStage`.

    The first stage takes token ids, the last returns logits, and the streams pass between them. `model` keeps this
    stage's weights, under the keys that they have in the whole model.

    Args:
        model: A causal language model with mHC, whose head is not tied to its embeddings.
        index: Of this stage, from 0.
        count: Of the stages. They share the layers evenly.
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
        decoder.norm, model.lm_head = _OnAnotherStage(), _OnAnotherStage()
    stages.make_stage(decoder)
    return _Stage(model, index == 0, index == count - 1)


def _refuse_unsplittable(model: PreTrainedModel) -> None:
    decoder = decoder_of(model)
    stack = decoder.mhc_stacks[0]
    if not (stack.has_entry and stack.has_exit):
        raise ValueError("This model is a stage already. Give each stage a whole model of its own.")
    if getattr(model.config, "tie_word_embeddings", False):
        raise ValueError("A tied head would train apart from the embeddings. Set tie_word_embeddings=False.")
    owners = {name.removeprefix("model.").partition(".")[0] for name, _ in model.named_parameters()}
    if model.config.model_type in _PASSING_MORE or owners != {"embed_tokens", "layers", "norm", "lm_head"}:
        raise ValueError(
            f"A {model.config.model_type} model is not just embeddings, a chain of layers, a norm and a "
            "head, as a Llama is, so it cannot be cut into stages. Use FSDP."
        )


class _OnAnotherStage(nn.Identity):
    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input


class _Stage(nn.Module):
    def __init__(self, model: PreTrainedModel, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.model, self.is_first, self.is_last = model, is_first, is_last

    def forward(self, inputs: Tensor, **kwargs: Any) -> Tensor:
        kwargs |= {"input_ids" if self.is_first else "inputs_embeds": inputs, "use_cache": False}
        return self.model(**kwargs).logits if self.is_last else self.model.model(**kwargs)[0].contiguous()
