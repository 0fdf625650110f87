"""`retrofit` on modules that are not Transformers models, against the same blocks wired by hand."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import hf_mhc
from tests.support import models, modules
from tests.support.models import VARIANTS, assert_near, assert_same
from tests.support.modules import (
    GPT,
    IDS,
    WIDTH,
    Block,
    MLPBlock,
    assert_same_function,
    by_hand,
    exact_then_moved,
    noise,
    plain,
    sublayers_of,
)


def names_with_connections(model):
    return [name for name, module in model.named_modules() if module in models.layers_with_connections(model)]


def test_a_gpt():
    model = exact_then_moved(plain(), (IDS,))
    assert isinstance(model, GPT) and model.lm_head.weight is model.transformer.wte.weight
    for ids in (IDS, IDS[:1, :3]):
        expected = model.head(by_hand(model.embed(ids), sublayers_of(model.transformer.h)))
        assert_same_function(model, model(ids), expected)


@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - {"tables"}))
def test_every_kind_computes_what_it_does_in_a_llama(variant):
    """The layers of a tiny Llama, in a module of the user's own, are found by the trial pass and not by their type."""

    class Own(nn.Module):
        def __init__(self, llama):
            super().__init__()
            self.embed, self.layers, self.rotary, self.norm = (
                llama.embed_tokens,
                llama.layers,
                llama.rotary_emb,
                llama.norm,
            )

        def forward(self, ids):
            x = self.embed(ids)
            angles = self.rotary(x, torch.arange(ids.shape[1])[None])
            for layer in self.layers:
                x = layer(x, position_embeddings=angles)
            return self.norm(x)

    llama = models.moved(**VARIANTS[variant]).model
    own = hf_mhc.retrofit(Own(models.plain().model), (models.IDS,), **VARIANTS[variant])
    own.layers.load_state_dict(llama.layers.state_dict())
    assert_near(own(models.IDS), llama(models.IDS).last_hidden_state, 1e-5)


def test_tables_need_a_language_model():
    with pytest.raises(ValueError, match="looks up each token's id"):
        hf_mhc.retrofit(plain(), (IDS,), boundary="tables")


@pytest.mark.parametrize("shape", [(WIDTH,), (5, WIDTH), (2, 3, 5, WIDTH), (2, 4, 4, WIDTH)], ids=str)
def test_any_leading_axes_in_a_root_sequential(shape):
    x = noise(*shape)
    stem, head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
    model = exact_then_moved(plain(nn.Sequential, stem, MLPBlock(), MLPBlock(), head), (x,))
    assert names_with_connections(model) == ["1", "2"]
    # The axes may differ from the example's.
    for each in (x, noise(2, 4, WIDTH)):
        assert_same_function(model, model(each), model[3](by_hand(model[0](each), sublayers_of([model[1], model[2]]))))


def test_each_stage_has_its_own_streams():
    x = noise(2, 6, WIDTH)
    model = exact_then_moved(plain(modules.Staged), (x,))
    between = by_hand(x, sublayers_of(model.early)).reshape(2, 3, -1)
    assert_same_function(model, model(x), by_hand(between, sublayers_of(model.late)))


@pytest.mark.parametrize("between", [nn.Linear(WIDTH, 2 * WIDTH), nn.AvgPool2d((2, 1))], ids=["width", "length"])
def test_stages_within_one_list(between):
    x = noise(2, 6, WIDTH)
    width = between(x).shape[-1]
    model = exact_then_moved(plain(nn.Sequential, Block(), Block(), between, Block(width), Block(width)), (x,))
    blocks = list(model)
    expected = by_hand(blocks[2](by_hand(x, sublayers_of(blocks[:2]))), sublayers_of(blocks[3:]))
    assert_same_function(model, model(x), expected)


def test_a_slice_of_a_root_sequential_runs():
    x = noise(2, 6, WIDTH)
    model = exact_then_moved(plain(nn.Sequential, Block(), Block(), nn.Linear(WIDTH, 3)), (x,))
    assert_same(model[2](model[:2](x)), model(x))


def test_layers_chooses_a_stack():
    x = noise(2, 6, WIDTH)
    model = exact_then_moved(plain(modules.Staged), {"x": x}, layers="late")
    assert names_with_connections(model) == ["late.0", "late.1"]
    between = model.early[1](model.early[0](x)).reshape(2, 3, -1)
    assert_same_function(model, model(x), by_hand(between, sublayers_of(model.late)))
    with pytest.raises(ValueError, match="Did you mean 'late'"):
        hf_mhc.retrofit(plain(modules.Staged), (x,), layers="latte")


def encoder(**settings):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0, **{"norm_first": True} | settings)
    return plain(nn.TransformerEncoder, layer, 2, enable_nested_tensor=False)


@pytest.mark.parametrize("case", ["batch first", "length first", "unbatched"])
@pytest.mark.parametrize("is_training", [True, False])
def test_pytorchs_encoder(case, is_training):
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    x = {"batch first": noise(2, 5, WIDTH), "length first": noise(5, 2, WIDTH), "unbatched": noise(5, WIDTH)}[case]
    padding = padding[1] if case == "unbatched" else padding
    base = encoder(batch_first=case != "length first").train(is_training)
    model = exact_then_moved(base, {"src": x, "src_key_padding_mask": padding})

    def branches(layer):
        def attend(x):
            return layer.self_attn(*[layer.norm1(x)] * 3, key_padding_mask=padding)[0]

        return [attend, lambda x: layer.linear2(layer.linear1(layer.norm2(x)).relu())]

    expected = by_hand(x, sublayers_of(model.layers, branches))
    assert_same_function(model, model(x, src_key_padding_mask=padding), expected)
    # Without gradients, a plain layer in evaluation mode takes a fused path that would bypass the connections.
    with torch.no_grad():
        assert_near(model(x, src_key_padding_mask=padding), expected)


def test_pytorchs_decoder():
    layer = nn.TransformerDecoderLayer(WIDTH, 2, 32, dropout=0.0, norm_first=True, batch_first=True)
    x, memory, causal = noise(2, 5, WIDTH), noise(2, 7, WIDTH), nn.Transformer.generate_square_subsequent_mask(5)
    model = exact_then_moved(plain(nn.TransformerDecoder, layer, 2).eval(), (x, memory, causal))

    def branches(layer):
        return [
            lambda x: layer.self_attn(*[layer.norm1(x)] * 3, attn_mask=causal)[0],
            lambda x: layer.multihead_attn(layer.norm2(x), memory, memory)[0],
            lambda x: layer.linear2(layer.linear1(layer.norm3(x)).relu()),
        ]

    assert_same_function(model, model(x, memory, causal), by_hand(x, sublayers_of(model.layers, branches)))
    assert_near(model(x[0], memory[0], causal), model(x, memory, causal)[0])


class PostNorm(MLPBlock):
    def forward(self, x):
        return self.norm(x + self.mlp(x))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm1d(6), nn.Conv1d(6, 6, 3, padding=1)

    def forward(self, x):
        return x + self.conv(self.norm(x))


class ActivatedFirst(Convolutional):
    def forward(self, x):
        return x + self.conv(self.norm(x.relu()))


class Host(nn.Module):
    """A model with running statistics and random numbers before its blocks, which calls `between` after each block."""

    def __init__(self, block, between=None):
        super().__init__()
        self.stem = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout())
        self.blocks, self.between = nn.ModuleList([block(), block(), block()]), between

    def forward(self, x):
        x, features = self.stem(x) + torch.randn_like(x) + random.random() + np.random.rand(), []
        for block in self.blocks:
            x = block(x)
            x = x if self.between is None else self.between(x, features)
        return x, features


def keep(x, features):
    features.append(x)
    return x


def keep_first_token(x, features):
    features.append(x[:, 0])
    return x


def state_of(model):
    parts = [(name, type(each), each.training, sorted(vars(each))) for name, each in model.named_modules()]
    generators = {"torch": torch.get_rng_state(), "python": random.getstate()[1], "numpy": np.random.get_state()[2]}
    return parts, copy.deepcopy(model.state_dict()) | generators


@pytest.mark.parametrize(
    ("block", "between", "reason"),
    [
        (PostNorm, None, r"blocks\.0 \(PostNorm\) loses its residual.*post-norm"),
        (Convolutional, None, r"blocks\.0 \(Convolutional\) has its channels first"),
        (ActivatedFirst, None, r"blocks\.0 \(ActivatedFirst\) has its channels first"),
        (MLPBlock, keep, "'blocks'.*other shapes.*nothing with a block's output"),
        (MLPBlock, keep_first_token, "'blocks'.*other shapes"),
        (lambda: nn.Linear(WIDTH, WIDTH), None, "no list of residual blocks"),
    ],
)
def test_a_refusal_names_its_reason_and_changes_nothing(block, between, reason):
    model, x = Host(block, between).train(), noise(2, 6, WIDTH)
    parts, tensors = state_of(model)
    with pytest.raises(ValueError, match=reason):
        hf_mhc.retrofit(model, (x,))
    assert state_of(model)[0] == parts
    assert_same(state_of(model)[1], tensors)


def test_a_batch_norm_of_vectors_and_a_convolution_over_tokens_have_their_channels_last():
    class OverTokens(nn.Conv1d):
        def forward(self, x):
            return super().forward(x.mT).mT

    vectors, tokens = nn.Sequential(MLPBlock(), MLPBlock()), nn.Sequential(MLPBlock(), MLPBlock())
    for of_vectors, of_tokens in zip(vectors, tokens, strict=True):
        of_vectors.norm, of_tokens.mlp = nn.BatchNorm1d(WIDTH), OverTokens(WIDTH, WIDTH, 3, padding=1)
    for base, x in ((vectors, noise(5, WIDTH)), (tokens, noise(2, WIDTH, WIDTH))):
        model = exact_then_moved(base, (x,))
        assert_same_function(model, model(x), by_hand(x, sublayers_of(model)))


def test_pytorchs_default_layer_is_refused():
    with pytest.raises(ValueError, match=r"layers\.0 \(TransformerEncoderLayer\).*post-norm"):
        hf_mhc.retrofit(encoder(norm_first=False, batch_first=True), (noise(2, 5, WIDTH),))


def test_a_retrofit_leaves_the_modes_statistics_and_random_state():
    model, x = Host(MLPBlock).train(), noise(2, 6, WIDTH)
    model.blocks[1].eval()
    parts, tensors = state_of(model)
    hf_mhc.retrofit(model, (x,))
    assert_same({name: state_of(model)[1][name] for name in tensors}, tensors)
    assert all(model.get_submodule(name).training == mode for name, _, mode, _ in parts)
    assert_same(x, noise(2, 6, WIDTH))


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [(None, "Pass example_inputs"), ([IDS], "not a list"), ((IDS.float(),), "does not run on the example")],
)
def test_a_bad_example_is_refused(inputs, reason):
    with pytest.raises(ValueError, match=reason):
        hf_mhc.retrofit(plain(), inputs)
