"""The known language models, which need no trial pass because the tests check each one's exact initialisation.

Their checkpoints do not list their connections: `core/mhc_families.py` derives them from the model type. Any other type
is examined in a trial pass, and its checkpoint stores what that pass found.
"""

from transformers import PreTrainedConfig

FAMILIES = frozenset({
    "afmoe", "apertus", "apertus1p5_text", "arcee", "aria_text", "axk1", "axk2", "bailing_hybrid", "bamba", "biogpt",
    "bitnet", "bloom", "codegen", "cohere", "cohere2", "cohere2_moe", "cohere_compass_text", "cosmos3_edge_text", "cwm",
    "dbrx", "deepseek_v2", "deepseek_v3", "deepseek_v32", "diffllama", "dots1", "dots3_note_text", "ernie4_5",
    "ernie4_5_moe", "exaone", "exaone4", "exaone_moe", "falcon", "falcon_h1", "falcon_mamba", "flex_olmo", "flint",
    "gemma", "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text", "glm", "glm4", "glm4_moe", "glm4_moe_lite",
    "glm4v_moe_text", "glm4v_text", "glm_moe_dsa", "glm_ocr_text", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox",
    "gpt_oss", "gptj", "granite", "granite_swa", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared",
    "helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "hy_v3", "hyperclovax", "inkling_text", "internlm3", "iquestcoder",
    "jais2", "jamba", "jetmoe", "kimi_linear", "kolibri1", "kolibri1_1", "laguna", "lara_mini", "lfm2", "lfm2_moe",
    "lfm3", "llama", "llama4_text", "longcat_flash", "mamba", "mamba2", "mellum", "mimo_v2_flash", "minicpm3",
    "minicpm5_moe", "minimax_m2", "minimax_m3_vl_text", "ministral", "ministral3", "mistral", "mistral4",
    "mistral_large4_text", "mixtral", "modernbert-decoder", "mpt", "muse_glimmer_text", "nanochat", "nemotron",
    "nemotron_h", "olmo", "olmo2", "olmo3", "olmo_hybrid", "olmoe", "opt", "paddleocr_vl_text", "param2moe",
    "persimmon", "phi", "phi3", "phimoe", "qwen2", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl_text", "qwen3",
    "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_vl_moe_text", "qwen3_vl_text",
    "recurrent_gemma", "sarvam_mla", "sarvam_moe", "seed_oss", "smollm3", "solar_open", "stablelm", "starcoder2",
    "step3p5", "vaultgemma", "xglm", "youtu",
})  # fmt: skip

# Multimodal types that leave the hidden state alone between the layers of their language model, or only add to it.
WRAPPERS = frozenset({
    "aria", "aya_vision", "cohere2_vision", "cohere_compass", "cosmos3_edge", "cosmos3_omni", "deepseek_vl",
    "exaone4_5", "fuyu", "gemma3", "gemma4", "gemma4_unified", "glm46v", "glm4v", "glm4v_moe", "glm_ocr", "glmga",
    "got_ocr2", "hyperclovax_vision_v2", "idefics2", "idefics3", "internvl", "janus", "kimi_k25", "lfm2_vl", "lfm3_vl",
    "lighton_ocr", "llama4", "llava", "llava_next", "llava_next_video", "llava_onevision", "llava_onevision1_5",
    "minimax_m3_vl", "mistral3", "mistral_large4", "muse_glimmer", "ovis2", "paddleocr_vl", "paligemma", "qianfan_ocr",
    "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "smolvlm", "video_llama_3",
    "video_llava", "vipllava",
})  # fmt: skip

# With another value of one of these settings, a layer adds to its residual differently, and needs a trial pass.
_REQUIRED_SETTINGS = {
    "add_cross_attention": False,
    "apply_residual_connection_post_layernorm": False,
    "do_layer_norm_before": True,
}
_REQUIRED_PARALLEL_RESIDUAL = {"gpt_neox": True, "stablelm": False}
# Model types with these prefixes have hyper-connections of their own.
_NATIVE_PREFIXES = ("deepseek_v4", "glm5_next", "hy_v4", "qwen4")


def is_known(config: PreTrainedConfig) -> bool:
    """Tell whether `core/mhc_families.py` describes the config's language model, so that it needs no trial pass."""
    text = config.get_text_config()
    if text.model_type not in FAMILIES or (text is not config and config.model_type not in WRAPPERS):
        return False
    required = dict(_REQUIRED_SETTINGS)
    if text.model_type in _REQUIRED_PARALLEL_RESIDUAL:
        required["use_parallel_residual"] = _REQUIRED_PARALLEL_RESIDUAL[text.model_type]
    return all(getattr(text, name, value) == value for name, value in required.items())


def refuse_unsuited(model_type: str) -> None:
    """Raise a ValueError for a model type that cannot have connections for a reason that a trial pass would miss."""
    if model_type.startswith(_NATIVE_PREFIXES):
        raise ValueError(
            f"The model type {model_type!r} has native hyper-connections. Load it with Transformers, and pass it to "
            "hf_mhc.fuse to run them on fused kernels."
        )
    if model_type == "granite4_vision":
        raise ValueError(
            f"The model type {model_type!r} writes image features into the residual between its layers, where they "
            "would not reach the streams. Retrofit its language model alone."
        )
