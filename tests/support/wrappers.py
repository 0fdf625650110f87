"""A tiny random vision-language model of any supported type, and inputs with an image for it."""

import inspect

import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from tests.support import families, models

SIDE, PATCH, GRID = 16, 4, 4
IMAGE_TOKEN = models.VOCABULARY - 1
# Sizes for the vision tower and for the outer config. Each is set if the config has a field of that name.
TOWER = {
    "hidden_size": 32, "embed_dim": 32, "intermediate_size": 48, "mlp_dim": 48, "num_hidden_layers": 2, "depth": 2,
    "num_attention_heads": 2, "num_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "image_size": SIDE,
    "patch_size": PATCH, "out_hidden_size": 32, "output_channels": 32, "projection_dim": 32, "text_hidden_size": 32,
    "num_position_embeddings": 16, "num_patches": 16, "fullatt_block_indexes": [1], "global_attn_indexes": [1],
    "deepstack_visual_indexes": [0, 1], "position_embedding_size": 16, "pooling_kernel_size": 2,
    "vision_output_dim": 32, "vocab_size": 64, "image_token_embed_dim": 32,
}  # fmt: skip
OUTER = {
    "image_token_id": IMAGE_TOKEN, "image_token_index": IMAGE_TOKEN, "video_token_id": IMAGE_TOKEN - 1,
    "video_token_index": IMAGE_TOKEN - 1, "pad_token_id": 0, "vocab_size": models.VOCABULARY, "hidden_size": 32,
    "projection_dim": 32, "mm_tokens_per_image": 4, "alignment_intermediate_size": 32, "projector_hidden_size": 32,
    "image_grid_pinpoints": [[SIDE, SIDE]], "vision_feature_layers": [-1, -2], "projection_hidden_size": 32,
}  # fmt: skip
# Further settings that some types need in order to run at these sizes.
PARTICULAR = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "gemma4": {"text_config": {"enable_moe_block": True, "top_k_experts": 2, "num_kv_shared_layers": 0}},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "pooling_kernel_size": 1}},
    "janus": {"vq_config": {"num_embeddings": 8, "base_channels": 32, "channel_multiplier": [1], "latent_channels": 8}},
    "llama4": {"vision_config": {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32}},
    "muse_glimmer": {"out_hidden_size": 128, "vision_config": {"patch_temporal": 1}},
}
# These types take each patch as `[3, height, width]`, and not as one vector.
_UNFLATTENED = ("kimi_k25", "paddleocr_vl")


def config(model_type):
    kind, particular = CONFIG_MAPPING[model_type], PARTICULAR.get(model_type, {})
    default_config, parts = kind(), {}
    for name in kind.sub_configs:
        part = getattr(default_config, name, None)
        if name == "text_config":
            parts[name] = families.config(part.model_type, **particular.get(name, {}))
        elif part is not None or name == "vision_config":
            part_class = type(part) if part is not None else CONFIG_MAPPING[f"{model_type}_vision"]
            parts[name] = part_class(**families.fitting(part_class, TOWER) | particular.get(name, {}))
    return kind(**families.fitting(kind, OUTER) | particular | parts)


def plain(model_type):
    torch.manual_seed(0)
    return models.randomise_base(AutoModelForImageTextToText.from_config(config(model_type))).eval()


def image(model):
    """Return the model's arguments for one random image, in the form that its processor gives."""
    parameters, tower = inspect.signature(model.forward).parameters, getattr(model.config, "vision_config", None)
    generator = torch.Generator().manual_seed(0)

    def pixels(*shape):
        return {"pixel_values": torch.randn(shape, generator=generator)}

    if "image_patches" in parameters:
        return pixels(1, GRID, 3 * model.config.patch_size**2)
    if "image_position_ids" in parameters:
        positions = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID))
        return pixels(1, GRID**2, 3 * PATCH**2) | {"image_position_ids": positions[None]}
    if "spatial_shapes" in parameters:
        shapes = {"spatial_shapes": torch.tensor([[GRID, GRID]]), "pixel_attention_mask": torch.ones(1, GRID**2).long()}
        return pixels(1, GRID**2, 3 * PATCH**2) | shapes
    if "image_grid_thw" in parameters:
        frames = getattr(tower, "temporal_patch_size", 1)
        patch = (3, PATCH, PATCH) if model.config.model_type in _UNFLATTENED else (3 * frames * PATCH**2,)
        merges = {"image_merge_sizes": torch.tensor([2])} if "image_merge_sizes" in parameters else {}
        return pixels(GRID**2, *patch) | {"image_grid_thw": torch.tensor([[1, GRID, GRID]])} | merges
    sizes = {"image_sizes": torch.tensor([[SIDE, SIDE]])}
    if hasattr(model.config, "image_grid_pinpoints"):
        return pixels(1, 2, 3, SIDE, SIDE) | sizes
    if "pixel_attention_mask" in parameters:
        return pixels(1, 1, 3, SIDE, SIDE) | {"pixel_attention_mask": torch.ones(1, 1, SIDE, SIDE, dtype=torch.bool)}
    return pixels(1, 3, SIDE, SIDE) | (sizes if tower.model_type == "pixtral" else {})


@torch.no_grad()
def inputs(model):
    """Return the arguments of an fp32 model for one sequence: text, an image, and text again."""
    found = image(model)
    output = model.base_model.get_image_features(**found, return_dict=True)
    features = output.last_hidden_state if output.pooler_output is None else output.pooler_output
    count = sum(each.numel() for each in features) // model.config.get_text_config().hidden_size
    text = models.IDS[:1].clamp(max=IMAGE_TOKEN - 2)
    ids = torch.cat([text[:, :3], torch.full((1, count), IMAGE_TOKEN), text[:, 3:7]], 1)
    kinds = {"token_type_ids", "mm_token_type_ids"} & inspect.signature(model.forward).parameters.keys()
    found |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return found | dict.fromkeys(kinds, (ids == IMAGE_TOKEN).long())
