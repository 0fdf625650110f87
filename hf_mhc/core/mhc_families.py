"""Where the layers of a known language model are, and which connections each of them has.

The config of such a model does not list its connections, so they are derived here from its model type.
"""

import inspect
from typing import Any

from torch import nn

from .mhc_layer import Branches, Sublayers
from .mhc_stack import StackSpec

# In a parallel block, the attention and the FFN read the same input, so they share one connection. These types add the
# two outputs to the residual one after the other. The other parallel types add their sum.
_ADDS_BRANCHES_IN_TURN = ("cohere", "cohere2", "cohere2_moe", "cohere_compass_text")
_PARALLEL_BRANCHES = dict.fromkeys((*_ADDS_BRANCHES_IN_TURN, "phi"), Branches("self_attn", "input_layernorm")) | {
    "codegen": Branches("attn", "ln_1"),
    "gptj": Branches("attn", "ln_1"),
    "gpt_neox": Branches("attention", "post_attention_layernorm"),
}
# A layer of these types is a single sublayer: a state-space mixer, an attention or an FFN.
_ONE_SUBLAYER = ("falcon_mamba", "mamba", "mamba2", "nemotron_h")


def backbone_of(model: Any) -> Any:
    """Return a Transformers model without its head."""
    # Llama 4's base_model_prefix names no attribute of its text model.
    if model.base_model is model and model.config.model_type.startswith("llama4"):
        return getattr(model, "model", model)
    # DINOv3's base_model_prefix names only its layers, which take hidden states and not the model's input.
    parameters = inspect.signature(model.base_model.forward).parameters
    return model if "hidden_states" in parameters and model.main_input_name not in parameters else model.base_model


def decoder_layers_name(backbone: Any) -> str:
    """Return the name of the list that holds the layers of a backbone's language model."""
    decoder = backbone_of(backbone.get_decoder())
    layers = next(each for name in ("layers", "h", "blocks") if (each := getattr(decoder, name, None)) is not None)
    return next(name for name, module in backbone.named_modules() if module is layers)


def decoder_stack(backbone: Any, first_layer: int) -> StackSpec:
    """Return the `StackSpec` of a backbone's language model, from the layer `first_layer` on."""
    config, name = backbone.config.get_text_config(), decoder_layers_name(backbone)
    layers = list(backbone.get_submodule(name))
    if first_layer >= len(layers):
        raise ValueError(
            f"first_layer={first_layer} leaves no layer with connections. "
            f"This model has {len(layers)} layers, so use 0 to {len(layers) - 1}."
        )
    sublayers = [_sublayers(config, layer) for layer in layers[first_layer:]]
    return StackSpec(
        name, first_layer, config.hidden_size, sublayers, branches=_PARALLEL_BRANCHES.get(config.model_type)
    )


def _sublayers(config: Any, layer: nn.Module) -> Sublayers:
    """Return, for each connection of a layer, the names of the residual additions that it covers."""
    model_type = config.model_type
    if model_type in _ADDS_BRANCHES_IN_TURN:
        return (("attn", "ffn"),)
    if model_type in _ONE_SUBLAYER:
        return (("ffn" if getattr(layer, "block_type", None) in ("mlp", "moe") else "attn",),)
    if model_type in _PARALLEL_BRANCHES or (
        model_type == "falcon" and (config.new_decoder_architecture or config.parallel_attn)
    ):
        return (("attn",),)
    if model_type == "longcat_flash":
        return ("attn",), ("ffn",), ("attn2",), ("ffn2", "experts")
    # Gemma 4 may add a per-layer token embedding to the residual, as a third sublayer.
    if getattr(layer, "hidden_size_per_layer_input", 0):
        return ("attn",), ("ffn",), ("embedding",)
    return ("attn",), ("ffn",)
