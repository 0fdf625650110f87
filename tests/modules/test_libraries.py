"""Models of timm and diffusers. Install timm yourself: it needs the torchvision that fits your PyTorch."""

import pytest
import torch

import hf_mhc
from tests.support import models
from tests.support.modules import assert_same_function, by_hand, exact_then_moved, noise, plain, sublayers_of

IMAGES = noise(2, 3, 32, 32)


def timm_models():
    pytest.importorskip("torchvision")
    return pytest.importorskip("timm").models


def test_timms_vit():
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}
    base = plain(timm_models().VisionTransformer, **sizes, init_values=0.5, drop_path_rate=0.1).eval()
    model, seen = exact_then_moved(base, (IMAGES,)), []
    model.norm_pre.register_forward_hook(lambda _, __, output: seen.append(output))
    model(IMAGES)

    def branches(block):
        return [lambda x: block.ls1(block.attn(block.norm1(x))), lambda x: block.ls2(block.mlp(block.norm2(x)))]

    expected = model.forward_head(model.norm(by_hand(seen[0], sublayers_of(model.blocks, branches))))
    assert_same_function(model, model(IMAGES), expected)
    # This uses timm's own stochastic depth and activation checkpointing.
    results = []
    for is_checkpointed in (False, True):
        model.train().set_grad_checkpointing(is_checkpointed)
        torch.manual_seed(0)
        results.append(model(IMAGES))
    assert_same_function(model, *results)


def test_timms_swin():
    sizes = {"img_size": 32, "patch_size": 4, "window_size": 4, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 2)}
    model = exact_then_moved(plain(timm_models().SwinTransformer, **sizes, num_classes=5).eval(), (IMAGES,))

    def branches(block):
        return [lambda x: block._attn(block.norm1(x)), lambda x: block.mlp(block.norm2(x))]

    x = model.patch_embed(IMAGES)
    for stage in model.layers:
        x = by_hand(stage.downsample(x), sublayers_of(stage.blocks, branches))
    assert_same_function(model, model(IMAGES), model.forward_head(model.norm(x)))
    assert len(hf_mhc.inspect(model, IMAGES).sublayers) == 8


def test_diffusers_dit():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
    base = plain(diffusers.DiTTransformer2DModel, **sizes, num_embeds_ada_norm=10).eval()
    conditions = {"timestep": torch.tensor([3, 7]), "class_labels": torch.tensor([1, 2])}
    inputs = {"hidden_states": noise(2, 4, 8, 8), **conditions}
    model, seen = exact_then_moved(base, inputs), []
    model.norm_out.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(**inputs)
    embedded = model.pos_embed(inputs["hidden_states"])

    def branches(block):
        _, attention_gate, shift, scale, gate = block.norm1(embedded, **conditions)
        return [
            lambda x: attention_gate[:, None] * block.attn1(block.norm1(x, **conditions)[0]),
            lambda x: gate[:, None] * block.ff(block.norm3(x) * (1 + scale[:, None]) + shift[:, None]),
        ]

    models.assert_near(seen[0], by_hand(embedded, sublayers_of(model.transformer_blocks, branches)))
    results = [model(**inputs).sample]
    model.enable_gradient_checkpointing()
    assert_same_function(model, model(**inputs).sample, *results)
