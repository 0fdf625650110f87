"""Tiny random models that have hyper-connections of their own, far from their start."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import families, models, wrappers

# Large epsilons and few rounds, so that a formula that is nearly right shows.
_FORMULA = {"hc_eps": 0.03, "hc_sinkhorn_iters": 3, "rms_norm_eps": 0.01, "hc_magnitude": 1.5, "hc_lowrank": 8}
_INDEXER = {"indexer_n_heads": 2, "indexer_head_dim": 8, "indexer_budget": 16}
_INDEXER |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 4}
_EMBEDDINGS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 64, "split_ngram_parts": 1}
_TEXT = {
    "deepseek_v4": {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 8, "partial_rotary_factor": 0.5},
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0},
    "hy_v4": {},
    "hy_v4_vl": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}},
    "qwen4": _INDEXER,
    "qwen4_exp": _INDEXER,
    "qwen4_moe": _INDEXER | _EMBEDDINGS,
}
TYPES = [name for name in _TEXT if name in CONFIG_MAPPING]


def config(model_type, **fields):
    outer = CONFIG_MAPPING[model_type]
    inner = outer.sub_configs.get("text_config", outer)
    text = inner(**families.fitting(inner, families.SIZES | _FORMULA | _TEXT[model_type] | fields))
    if inner is outer or model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return text
    tower = outer.sub_configs["vision_config"]
    sizes = wrappers.TOWER | {"projection_intermediate_size": 32, "max_image_size": 16}
    return outer(text_config=text, vision_config=tower(**families.fitting(tower, sizes)))


def auto_class(model_type):
    return AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText


@torch.no_grad()
def eager(model_type, **fields):
    torch.manual_seed(0)
    model = models.randomise_base(auto_class(model_type).from_config(config(model_type, **fields))).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("_hc.base", "_hc.scale")):
            parameter.add_(torch.randn_like(parameter))
    return model
