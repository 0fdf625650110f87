"""Which model types are supported, and how their decoder layers are put together.

This is an allowlist: a layout guessed from attribute names can run and still be wrong.
"""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from hf_mhc.models import irregular, obstacles
from hf_mhc.models.irregular import Irregular, Returning
from hf_mhc.models.layout import Layout

_SANDWICH = Layout(
    after_attention="post_attention_layernorm",
    before_ffn="pre_feedforward_layernorm",
    after_ffn="post_feedforward_layernorm",
)
_SCALED = Layout(scale="residual_multiplier")
_GLM: dict[str, Any] = {"after_attention": "post_self_attn_layernorm", "after_ffn": "post_mlp_layernorm"}
_GPT: dict[str, Any] = {"before_attention": "ln_1", "attention": "attn", "before_ffn": "ln_2", "layers": "h"}
_JAMBA: dict[str, Any] = {"attention": ("self_attn", "mamba"), "before_ffn": "pre_ff_layernorm", "ffn": "feed_forward"}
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
    cosmos3_edge_text glm4v_moe_text mistral4 paddleocr_vl_text qwen2_5_vl_text qwen2_vl_text
    qwen3_vl_moe_text qwen3_vl_text step3p5
    """: Layout(),
    "lara_mini qwen3_5_moe_text qwen3_5_text qwen3_next": Layout(attention=("self_attn", "linear_attn")),
    "apertus apertus1p5_text": Layout(before_attention="attention_layernorm", before_ffn="feedforward_layernorm"),
    "jetmoe": Layout(attention="self_attention"),
    "llama4_text": Layout(ffn="feed_forward"),
    "persimmon": Layout(after_ffn="dropout"),
    "phi3": Layout(after_attention="resid_attn_dropout", after_ffn="resid_mlp_dropout"),
    "stablelm": Layout(after_ffn="dropout", requires={"use_parallel_residual": False}),
    "vaultgemma": Layout(before_ffn="pre_feedforward_layernorm"),
    "gpt2 gpt_bigcode": Layout(**_GPT, requires={"add_cross_attention": False}),
    "codegen gptj": Irregular(describe=irregular.gptj, layers="h"),
    "gpt_neo": Returning(**_GPT),
    "lfm2 lfm2_moe": _LFM,
    "lfm3": replace(_LFM, after_attention="post_operator_norm", after_ffn="post_ffn_norm"),
    "gemma2 gemma3_text muse_glimmer_text": _SANDWICH,
    "afmoe": replace(_SANDWICH, before_ffn="pre_mlp_layernorm", after_ffn="post_mlp_layernorm"),
    "glm4 glm4v_text glm_ocr_text kolibri1": Layout(**_GLM),
    "kolibri1_1": Returning(**_GLM, index=2),
    "glm_moe_dsa mistral_large4_text": Returning(index=2),
    "jamba": Layout(**_JAMBA),
    "bamba": Returning(**_JAMBA),
    "modernbert-decoder": Layout(before_attention="attn_norm", attention="attn", before_ffn="mlp_norm"),
    "recurrent_gemma": Layout(
        before_attention="temporal_pre_norm", attention="temporal_block", before_ffn="channel_pre_norm", ffn="mlp_block"
    ),
    "exaone4 flex_olmo olmo2 olmo3": replace(_SANDWICH, before_attention=None, before_ffn=None),
    "granite granite_swa": _SCALED,
    "granitemoe": replace(_SCALED, ffn="block_sparse_moe"),
    "hyperclovax": replace(_SCALED, after_attention="post_norm1", after_ffn="post_norm2"),
    "minicpm3": Layout(scale="residual_scale"),
    "cohere cohere2 cohere2_moe cohere_compass_text": Layout(before_ffn="input_layernorm", parallel="in turn"),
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
    "falcon_mamba mamba mamba2 nemotron_h": Irregular(describe=irregular.one_mixer),
    "falcon_h1": Irregular(describe=irregular.falcon_h1),
    "granitemoe_swa granitemoehybrid granitemoeshared": Irregular(describe=irregular.granite_with_shared_experts),
    "olmo_hybrid": Irregular(describe=irregular.olmo_hybrid),
    "gemma4_text gemma4_unified_text": Irregular(describe=irregular.gemma4),
    "falcon": Irregular(describe=irregular.falcon, layers="h"),
    # A dropped last layer would leave the streams open.
    "biogpt opt xglm": Irregular(
        describe=irregular.opt, requires={"do_layer_norm_before": True, "layerdrop": 0, "add_cross_attention": False}
    ),
    "bloom": Irregular(
        describe=irregular.bloom, layers="h", requires={"apply_residual_connection_post_layernorm": False}
    ),
    "mpt": Irregular(describe=irregular.mpt, layers="blocks"),
    "dbrx": Irregular(describe=irregular.dbrx, layers="blocks"),
    "inkling_text": Irregular(describe=irregular.inkling),
    "longcat_flash": Irregular(describe=irregular.longcat),
}
BUILT_IN = {name: layout for names, layout in _TABLE.items() for name in names.split()}
FAMILIES: dict[str, Layout] = dict(BUILT_IN)

# Multimodal types. Each takes the layout of the language model within it.
_WRAPPERS = """
    aria aya_vision cohere2_vision cohere_compass cosmos3_edge cosmos3_omni deepseek_vl exaone4_5 fuyu gemma3
    gemma4 gemma4_unified glm46v glm4v glm4v_moe glm_ocr glmga got_ocr2 hyperclovax_vision_v2
    idefics2 idefics3 internvl janus kimi_k25 lfm2_vl lfm3_vl lighton_ocr llama4 llava llava_next llava_next_video
    llava_onevision llava_onevision1_5 minimax_m3_vl mistral3 mistral_large4 muse_glimmer ovis2 paddleocr_vl paligemma
    qianfan_ocr qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm video_llama_3 video_llava vipllava
"""
WRAPPERS = frozenset(_WRAPPERS.split())

_EPSILON_NAMES = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")


def register_layout(model_type: str, layout: Layout) -> None:
    """Support another model type in this process. Test the layout with `check_layout`."""
    if not isinstance(layout, Layout):
        raise ValueError(f"register_layout takes an hf_mhc.Layout, not {layout!r}.")
    FAMILIES[model_type] = layout


def layout_of(config: PreTrainedConfig) -> Layout:
    """The layout of a supported model."""
    refuse_unsupported(config.model_type)
    if config.model_type not in FAMILIES:
        return layout_of(config.get_text_config())
    layout = FAMILIES[config.model_type]
    for name, value in layout.requires.items():
        if getattr(config, name, value) != value:
            raise ValueError(
                f"hf-mhc supports the model type {config.model_type!r} only with {name}={value}. Use such a model."
            )
    return layout


def refuse_unsupported(model_type: str) -> None:
    if model_type not in FAMILIES and model_type not in WRAPPERS:
        raise obstacles.refusal(model_type)


def norm_epsilon(config: PreTrainedConfig) -> float:
    """That of the base's norms, which the connections share."""
    return next((float(value) for name in _EPSILON_NAMES if (value := getattr(config, name, None))), 1e-6)
