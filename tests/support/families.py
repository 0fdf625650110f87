"""A tiny random model of any causal type in Transformers."""

import copy

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.support import models

LAYERS = 4
# Each of these is set if the type's config has a field of that name.
SIZES = {
    "vocab_size": models.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1,
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": LAYERS, "max_position_embeddings": 64,
    "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8, "kv_channels": 8, "sliding_window": 6,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "intermediate_size_mlp": 48,
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "moe_num_experts": 4,
    "num_experts_per_tok": 2, "moe_k": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8,
    "index_n_heads": 2, "index_head_dim": 16, "index_topk": 64,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_head_dim": 8, "linear_num_heads": 4,
    "mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_d_head": 8, "mamba_head_dim": 8, "mamba_d_ssm": 64, "n_groups": 1,
    "mamba_d_state": 8, "ssm_state_size": 8, "state_size": 8, "mamba_chunk_size": 8, "chunk_size": 8,
    "moe_shared_expert_intermediate_size": 16, "shared_intermediate_size": 16, "rotary_dim": 4, "ffn_dim": 48,
    "global_head_dim": 8, "vocab_size_per_layer_input": models.VOCABULARY, "hidden_size_per_layer_input": 8,
    "residual_multiplier": 0.6, "ssm_out_multiplier": 0.7, "attention_in_multiplier": 0.8,
    "attention_out_multiplier": 0.9,
}  # fmt: skip
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
_WITH_MROPE = (
    "cosmos3_edge_text",
    "glm4v_text",
    "glm_ocr_text",
    "paddleocr_vl_text",
    "qwen2_5_vl_text",
    "qwen2_vl_text",
)
# Further settings that some types need in order to run at these sizes.
PARTICULAR = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon": {"ffn_hidden_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "kolibri1_1": {"head_dim": 16, "num_key_value_heads": 2, "index_num_heads": 2},
    **{name: {"rope_parameters": _MROPE} for name in _WITH_MROPE},
    "glm4v_moe_text": {"rope_parameters": _MROPE, "head_dim": 16, "hidden_size": 32},
    "dots1": {"n_shared_experts": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"expert_ffn_hidden_size": 16, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
}


def fitting(kind, values):
    """Return those of `values` that the config class `kind` has fields for, under the names that it uses."""
    renamed = {kind.attribute_map.get(name, name): value for name, value in values.items()}
    return {name: value for name, value in (values | renamed).items() if name in kind.__dataclass_fields__}


def config(model_type, **fields):
    kind = CONFIG_MAPPING[model_type]
    return kind(**fitting(kind, SIZES) | copy.deepcopy(PARTICULAR.get(model_type, {})) | fields)


def plain(model_type, **fields):
    torch.manual_seed(0)
    return models.randomise_base(AutoModelForCausalLM.from_config(config(model_type, **fields))).eval()
