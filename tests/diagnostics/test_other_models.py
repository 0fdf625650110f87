"""`inspect` on models that are no decoders: plain modules, several stacks, and inputs that are no token ids."""

import types

import pytest
import torch
import transformers
from torch import nn

import hf_mhc
from hf_mhc import nn as mhc
from hf_mhc.diagnostics import Recorder
from tests.support import models, modules
from tests.support.modules import IDS, WIDTH, MLPBlock, noise


def moved(model, *inputs):
    return models.move_connections(hf_mhc.retrofit(models.randomise_base(model), inputs or None))


def assert_same_figures(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            *({k: torch.tensor(v) for k, v in each.items() if k != "name"} for each in (first, second)),
            rtol=1e-4,
            atol=1e-5,
        )


def test_the_figures_of_building_blocks_are_their_mappings():
    model = modules.built_gpt(2)
    report, streams, product = hf_mhc.inspect(model, IDS), mhc.expand(model.embed(IDS)), torch.eye(4)
    assert (report.model, report.tokens, report.options["expansion_rate"]) == ("BuiltGPT", 12, 4)
    for index, (figures, block) in enumerate(zip(report.sublayers, model.transformer.h, strict=True)):
        pre, _, res = modules.mappings_by_hand(block.streams_hc, streams)
        streams, product = block(streams), res @ product
        assert figures["name"] == f"transformer.h.{index}"
        models.assert_near(torch.tensor(figures["pre"]), pre.mean((0, 1)))
        models.assert_near(torch.tensor(figures["h_res"]), res.mean((0, 1)))
        assert figures["forward_gain"] == pytest.approx(product.sum(-1).amax(-1).mean().item())


def test_every_form_of_input_gives_the_same_report():
    model = modules.moved_gpt(2)
    expected = hf_mhc.inspect(model, IDS)
    assert [each["name"] for each in expected.sublayers][:2] == ["transformer.h.0.attn", "transformer.h.0.ffn"]
    for inputs in ((IDS,), (IDS, IDS), {"input_ids": IDS}, [IDS[:1], {"input_ids": IDS[1:]}]):
        report = hf_mhc.inspect(model, inputs)
        assert report.tokens == 12
        assert_same_figures(report.sublayers, expected.sublayers)
    assert_same_figures(hf_mhc.inspect(model, input_ids=IDS, labels=IDS).sublayers, expected.sublayers)


def test_a_tuple_of_ids_is_several_batches_for_a_language_model():
    assert hf_mhc.inspect(models.moved(), models.IDS.split(1)).tokens == models.IDS.numel()


@pytest.mark.parametrize("connection", ["streams", "history"])
def test_the_leading_axes_change_nothing(connection):
    x = noise(24, WIDTH)
    model = hf_mhc.retrofit(nn.Sequential(MLPBlock(), MLPBlock()), (x,), connection=connection)
    flat = hf_mhc.inspect(models.move_connections(model), x)
    for inputs in (x.view(2, 3, 4, WIDTH), list(x)):
        report = hf_mhc.inspect(model, inputs)
        assert report.tokens == flat.tokens == 24
        assert_same_figures(report.sublayers, flat.sublayers)


def test_each_stage_has_its_own_tokens_and_gains():
    x = noise(2, 6, WIDTH)
    model = hf_mhc.retrofit(modules.plain(modules.Staged), (x,), manifold="unconstrained")
    report = hf_mhc.inspect(models.move_connections(model), x)
    between = model.early[1](model.early[0](x)).reshape(2, 3, -1)
    assert_same_figures(report.sublayers[4:], hf_mhc.inspect(nn.Sequential(*model.late), between).sublayers)


def test_blocks_with_different_numbers_of_streams_can_be_shown():
    class Mixed(nn.ModuleList):
        def forward(self, x):
            return mhc.reduce(self[1](mhc.expand(mhc.reduce(self[0](mhc.expand(x, 3))), 1)))

    model = Mixed(mhc.HyperConnection(WIDTH, modules.mlp(WIDTH), index=0, expansion_rate=n) for n in (3, 1))
    report = hf_mhc.inspect(model, noise(5, WIDTH))
    assert report.summary["post"] == pytest.approx(1) and str(report).startswith("The connections have not moved.")
    assert list(report.figures()) == ["Over depth"]


def test_t5_leaves_each_stacks_padding_out():
    config = transformers.T5Config(vocab_size=40, d_model=WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model, mask = moved(transformers.T5ForConditionalGeneration(config)), torch.ones_like(IDS)
    mask[1, 4:] = 0
    padded = hf_mhc.inspect(model, IDS, mask, decoder_input_ids=IDS)
    rows = [
        {"input_ids": IDS[row, None, :length], "decoder_input_ids": IDS[row, None]} for row, length in enumerate((6, 4))
    ]
    assert [each["name"].partition(".")[0] for each in padded.sublayers] == ["encoder"] * 2 + ["decoder"] * 3
    assert_same_figures(padded.sublayers, hf_mhc.inspect(model, rows).sublayers)
    report = hf_mhc.inspect(model, IDS, decoder_input_ids=IDS.flip(1), tokenizer=types.SimpleNamespace(decode=sum))
    assert [each.tokens for each in report.along_text] == [IDS[0].tolist(), IDS[0].flip(0).tolist()]


def test_whisper_and_its_mask_over_frames():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = transformers.WhisperConfig(vocab_size=40, pad_token_id=0, d_model=WIDTH, max_source_positions=5, **sizes)
    model = moved(transformers.WhisperForConditionalGeneration(config))
    inputs = {"input_features": noise(2, 80, 10), "decoder_input_ids": IDS[:, :3]}
    report = hf_mhc.inspect(model, inputs, (torch.arange(10) < 7).expand(2, 10))
    assert (len(report.sublayers), report.tokens) == (5, 10)
    assert_same_figures(report.sublayers, hf_mhc.inspect(model, **inputs).sublayers)
    with Recorder(model, once=True) as recorder:
        model(**inputs), model(inputs["input_features"] + 1, decoder_input_ids=IDS)
    assert_same_figures(recorder.report().sublayers, report.sublayers)
    matrices = {p for name, p in model.named_parameters() if ".layers." in name and "_hc." not in name and p.ndim == 2}
    assert set(hf_mhc.muon(model).param_groups[0]["params"]) == matrices


def test_clip_has_both_towers():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 40}, vision_config=sizes | {"image_size": 8, "patch_size": 4}
    )
    model, images = moved(transformers.CLIPModel(config)), noise(2, 3, 8, 8)
    report = hf_mhc.inspect(model, (IDS, images))
    assert [each["name"].partition(".")[0] for each in report.sublayers] == ["vision_model"] * 2 + ["text_model"] * 2
    assert_same_figures(report.sublayers[:2], hf_mhc.inspect(model.vision_model, images).sublayers)
