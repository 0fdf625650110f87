"""Which model types are supported, and how their decoder layers are put together.

This is an allowlist: a layout guessed from attribute names can run and still be wrong.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Attribute names in a family's backbone, decoder layer and config."""

    layers: str = "layers"
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    ffn_norm: str = "post_attention_layernorm"
    ffn: str = "mlp"
    norm_eps: str = "rms_norm_eps"


_PRE_NORM = Layout()

FAMILIES: dict[str, Layout] = {
    "llama": _PRE_NORM,
    "mistral": _PRE_NORM,
    "qwen2": _PRE_NORM,
    "qwen3": _PRE_NORM,
}


def layout_of(model_type: str) -> Layout:
    """The layout of a supported model type."""
    if model_type not in FAMILIES:
        raise ValueError(
            f"hf-mhc does not support the model type {model_type!r}. "
            f"Use a model of one of these types: {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]
