"""The names of the connections in a language model, which its checkpoint's config does not spell out."""

import inspect
from typing import Any

from torch import nn

from .mhc_layer import Branches, Sublayers
from .mhc_stack import StackSpec

# The attention and the FFN of these types read the same input. The layer adds their outputs in turn, or their sum.
_IN_TURN = ("cohere", "cohere2", "cohere2_moe", "cohere_compass_text")
_PARALLEL = dict.fromkeys((*_IN_TURN, "phi"), Branches("self_attn", "input_layernorm")) | {
    "codegen": Branches("attn", "ln_1"),
    "gptj": Branches("attn", "ln_1"),
    "gpt_neox": Branches("attention", "post_attention_layernorm"),
}
_ONE_MIXER = ("falcon_mamba", "mamba", "mamba2", "nemotron_h")


def backbone_of(model: Any) -> Any:
    """Return a Transformers model without its head."""
    # Llama 4's base_model_prefix names no attribute of its text model.
    if model.base_model is model and model.config.model_type.startswith("llama4"):
        return getattr(model, "model", model)
    # DINOv3's names only its layers, which cannot take the model's input.
    takes = inspect.signature(model.base_model.forward).parameters
    return model if "hidden_states" in takes and model.main_input_name not in takes else model.base_model


def decoder_layers_name(backbone: Any) -> str:
    """Return the name of the list that holds the layers of a backbone's language model."""
    decoder = backbone_of(backbone.get_decoder())
    layers = next(each for name in ("layers", "h", "blocks") if (each := getattr(decoder, name, None)) is not None)
    return next(name for name, module in backbone.named_modules() if module is layers)


def decoder_stack(backbone: Any, first_layer: int) -> StackSpec:
    """Describe the stack of a backbone's language model."""
    config, name = backbone.config.get_text_config(), decoder_layers_name(backbone)
    layers = list(backbone.get_submodule(name))
    if first_layer >= len(layers):
        raise ValueError(
            f"first_layer={first_layer} leaves no layer with connections. "
            f"This model has {len(layers)}, so use 0 to {len(layers) - 1}."
        )
    sublayers = [_sublayers(config, layer) for layer in layers[first_layer:]]
    return StackSpec(name, first_layer, config.hidden_size, sublayers, branches=_PARALLEL.get(config.model_type))


def _sublayers(config: Any, layer: nn.Module) -> Sublayers:
    model_type = config.model_type
    if model_type in _IN_TURN:
        return (("attn", "ffn"),)
    if model_type in _ONE_MIXER:
        return (("ffn" if getattr(layer, "block_type", None) in ("mlp", "moe") else "attn",),)
    if model_type in _PARALLEL or (
        model_type == "falcon" and (config.new_decoder_architecture or config.parallel_attn)
    ):
        return (("attn",),)
    if model_type == "longcat_flash":
        return ("attn",), ("ffn",), ("attn2",), ("ffn2", "experts")
    # Gemma 4 may add an embedding of the layer's own.
    if getattr(layer, "hidden_size_per_layer_input", 0):
        return ("attn",), ("ffn",), ("embedding",)
    return ("attn",), ("ffn",)
