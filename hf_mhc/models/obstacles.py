"""Why a model cannot be retrofitted."""

from collections.abc import Iterable

from torch import nn
from transformers import CONFIG_MAPPING

_NATIVE = ("deepseek_v4", "glm5_next", "hy_v4", "qwen4")

_TABLE = {
    """
    bert bert-generation big_bird camembert data2vec-text electra ernie git openai-gpt rembert roberta roc_bert roformer
    xlm xlm-roberta xlnet xmod
    """: "its layers normalise after each residual addition, so no stream runs through them unchanged",
    """
    bart bigbird_pegasus blenderbot blenderbot-small marian mbart musicgen musicgen_melody mvp pegasus plbart prophetnet
    trocr whisper
    """: "it is the decoder of an encoder-decoder model, whose layers attend to the encoder on some calls only",
    "megatron-bert roberta-prelayernorm xlm-roberta-xl": "the residual additions are inside its attention and its FFN",
    "beam doge dory ergo minimax muse_spark zaya": "its layers scale or gate the residual itself before adding to it",
    "gemma3n gemma3n_text": "its layers already predict and correct several copies of the state (AltUp)",
    "inkling2 inkling2_loop inkling2_loop_text inkling2_text": "its layers already attend to earlier residuals",
    "zamba zamba2": "its layers share one attention block, which also reads the embeddings",
    "gemma4_assistant gemma4_unified_assistant": "it is a draft model, whose layers read another model's cache",
    "hrm_text": "it runs its layers in a loop, and adds to the state between the rounds",
    "blt": "it has three stacks of layers, with cross-attention between them",
    "reformer": "its reversible layers already keep two streams",
    "idefics mllama": "some of its layers are gated cross-attention, which is skipped when there is no image",
    "granite4_vision": "its backbone writes image features into the state between layers, with no method to override",
    "rwkv": "its layers hand on a recurrent state beside the hidden one, which its backbone rescales between them",
}
OBSTACLES = {name: obstacle for names, obstacle in _TABLE.items() for name in names.split()}


def refusal(model_type: str) -> ValueError:
    if model_type.startswith(_NATIVE):
        return ValueError(
            f"The model type {model_type!r} has native hyper-connections. Load it with Transformers, and pass it to "
            "hf_mhc.fuse to run them on fused kernels."
        )
    refused = f"hf-mhc does not support the model type {model_type!r}"
    others = "Use one of those in docs/families.md, such as llama or qwen3"
    if model_type in OBSTACLES:
        return ValueError(f"{refused}: {OBSTACLES[model_type]}. {others}.")
    if model_type in CONFIG_MAPPING and "text_config" in CONFIG_MAPPING[model_type].sub_configs:
        return ValueError(
            f"{refused}: what it does around its language model has not been tested with several streams. {others}, "
            "or load its language model alone and pass that to hf_mhc.retrofit."
        )
    return ValueError(
        f"{refused}: no layout says how its layers add to the residual. {others}, or describe its layers with "
        "hf_mhc.register_layout."
    )


def overridden_by_user(kind: type) -> type | None:
    """The class of Transformers whose `forward` a user's subclass, `kind`, overrides."""
    owners = [base for base in kind.__mro__ if "forward" in vars(base) and not _only_passes_on(base)]
    family = next((base for base in owners if base.__module__.startswith("transformers.models.")), None)
    return None if family is None or family is owners[0] else family


def _only_passes_on(kind: type) -> bool:
    """Our own classes, and those that FSDP puts in front."""
    return "host_class" in vars(kind) or kind.__module__.startswith(("hf_mhc.", "torch."))


def refuse_own_layers(model_type: str, layers: Iterable[nn.Module]) -> None:
    """A layer with connections follows its family's layout, so it would pass over a subclass's `forward`."""
    if model_type not in CONFIG_MAPPING or not CONFIG_MAPPING[model_type].__module__.startswith("transformers.models."):
        return
    for layer in layers:
        if family := overridden_by_user(type(layer)):
            raise ValueError(
                f"{type(layer).__name__} overrides the forward method of {family.__name__}, which connections replace. "
                "Move your change into its attention, FFN or norms, or into a hook. Or give the model a type of its "
                "own, and describe its layers with hf_mhc.register_layout."
            )
