"""Which model types are supported, and how their decoder layers are put together.

This is an allowlist: a layout guessed from attribute names can run and still be wrong.
"""

from dataclasses import replace

from transformers import PreTrainedConfig

from hf_mhc.models.layout import Layout

_SANDWICH = Layout(
    after_attention="post_attention_layernorm",
    before_ffn="pre_feedforward_layernorm",
    after_ffn="post_feedforward_layernorm",
)
_SCALED = Layout(scale="residual_multiplier")
_LFM = Layout(
    before_attention="operator_norm", attention=("self_attn", "conv"), before_ffn="ffn_norm", ffn="feed_forward"
)

_TABLE: dict[str, Layout] = {
    """
    arcee aria_text axk1 axk2 bailing_hybrid bitnet cwm deepseek_v2 deepseek_v3 deepseek_v32 diffllama dots1
    dots3_note_text ernie4_5 ernie4_5_moe exaone exaone_moe flint gemma glm glm4_moe glm4_moe_lite gpt_oss helium
    hunyuan_v1_dense hunyuan_v1_moe hy_v3 internlm3 iquestcoder jais2 kimi_linear laguna llama mellum mimo_v2_flash
    minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral nanochat nemotron olmo olmoe
    param2moe phimoe qwen2 qwen2_moe qwen3 qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3 solar_open starcoder2 youtu
    """: Layout(),
    "lara_mini qwen3_5_moe_text qwen3_5_text qwen3_next": Layout(attention=("self_attn", "linear_attn")),
    "apertus apertus1p5_text": Layout(before_attention="attention_layernorm", before_ffn="feedforward_layernorm"),
    "jetmoe": Layout(attention="self_attention"),
    "llama4_text": Layout(ffn="feed_forward"),
    "persimmon": Layout(after_ffn="dropout"),
    "phi3": Layout(after_attention="resid_attn_dropout", after_ffn="resid_mlp_dropout"),
    "stablelm": Layout(after_ffn="dropout", requires={"use_parallel_residual": False}),
    "vaultgemma": Layout(before_ffn="pre_feedforward_layernorm"),
    "gpt2 gpt_bigcode": Layout(
        before_attention="ln_1",
        attention="attn",
        before_ffn="ln_2",
        layers="h",
        requires={"add_cross_attention": False},
    ),
    "lfm2 lfm2_moe": _LFM,
    "lfm3": replace(_LFM, after_attention="post_operator_norm", after_ffn="post_ffn_norm"),
    "gemma2 gemma3_text": _SANDWICH,
    "afmoe": replace(_SANDWICH, before_ffn="pre_mlp_layernorm", after_ffn="post_mlp_layernorm"),
    "glm4 kolibri1": Layout(after_attention="post_self_attn_layernorm", after_ffn="post_mlp_layernorm"),
    "exaone4 flex_olmo olmo2 olmo3": replace(_SANDWICH, before_attention=None, before_ffn=None),
    "granite granite_swa": _SCALED,
    "granitemoe": replace(_SCALED, ffn="block_sparse_moe"),
    "hyperclovax": replace(_SCALED, after_attention="post_norm1", after_ffn="post_norm2"),
    "minicpm3": Layout(scale="residual_scale"),
    "cohere cohere2 cohere2_moe": Layout(before_ffn="input_layernorm", parallel="in turn"),
    "phi": Layout(
        after_attention="resid_dropout", before_ffn="input_layernorm", after_ffn="resid_dropout", parallel="summed"
    ),
    "gpt_neox": Layout(
        attention="attention",
        after_attention="post_attention_dropout",
        after_ffn="post_mlp_dropout",
        parallel="summed",
        requires={"use_parallel_residual": True},
    ),
}
FAMILIES: dict[str, Layout] = {name: layout for names, layout in _TABLE.items() for name in names.split()}

_WITH_HYPER_CONNECTIONS = ("deepseek_v4", "glm5_next", "hy_v4", "qwen4")
_EPSILON_NAMES = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")


def register_layout(model_type: str, layout: Layout) -> None:
    """Support another model type in this process. Test the layout with `check_layout`."""
    if not isinstance(layout, Layout):
        raise ValueError(f"register_layout takes an hf_mhc.Layout, not {layout!r}.")
    FAMILIES[model_type] = layout


def layout_of(config: PreTrainedConfig) -> Layout:
    """The layout of a supported model."""
    refuse_unsupported(config.model_type)
    layout = FAMILIES[config.model_type]
    for name, value in layout.requires.items():
        if getattr(config, name, value) != value:
            raise ValueError(
                f"hf-mhc supports the model type {config.model_type!r} only with {name}={value}. Use such a model."
            )
    return layout


def refuse_unsupported(model_type: str) -> None:
    if model_type in FAMILIES:
        return
    if model_type.startswith(_WITH_HYPER_CONNECTIONS):
        raise ValueError(f"The model type {model_type!r} has native hyper-connections. Use it without hf-mhc.")
    if f"{model_type}_text" in FAMILIES:
        raise ValueError(
            f"Of the model type {model_type!r}, hf-mhc supports only the text model, '{model_type}_text'. "
            "Load that with its own causal class, and pass it to hf_mhc.retrofit."
        )
    raise ValueError(
        f"hf-mhc does not support the model type {model_type!r}. Use one of those in docs/families.md, such as "
        "llama or qwen3, or describe its layers with hf_mhc.register_layout."
    )


def norm_epsilon(config: PreTrainedConfig) -> float:
    """That of the base's norms, which the connections share."""
    return next((float(value) for name in _EPSILON_NAMES if (value := getattr(config, name, None))), 1e-6)
