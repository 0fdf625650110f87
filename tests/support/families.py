"""A tiny random model of any causal type in Transformers."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.support import models

LAYERS = 4
# Each is set where the type's config has it.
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
    "residual_multiplier": 0.6,
}  # fmt: skip
PARTICULAR = {
    "bailing_hybrid": {"layer_group_size": 2},
    "dots1": {"n_shared_experts": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
}


def config(model_type):
    kind = CONFIG_MAPPING[model_type]
    fields = kind.__dataclass_fields__
    sizes = {kind.attribute_map.get(name, name): value for name, value in SIZES.items()}
    sizes = {name: value for name, value in (SIZES | sizes).items() if name in fields}
    return kind(**sizes | PARTICULAR.get(model_type, {}))


def plain(model_type):
    torch.manual_seed(0)
    return models.randomise_base(AutoModelForCausalLM.from_config(config(model_type))).eval()
