"""`record_mappings`."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig

import hf_mhc
from hf_mhc import nn as mhc
from tests.support import families, kernels, manual, models, modules, native
from tests.support.models import IDS, VARIANTS, assert_near, assert_same, logits

NAME = "model.layers.1.ffn_hc"
GREEDY = {"do_sample": False, "max_new_tokens": 5, "min_new_tokens": 5}


def recorded(model, *args, **kwargs):
    with hf_mhc.record_mappings(model) as found:
        model(*args, **kwargs)
    return found


def tensors(found):
    return {f"{name}.{part}": each for name in found for part, each in found[name]._asdict().items()}


def step(streams, mappings, branch):
    pre, post, h_res = mappings
    return h_res @ streams + post[..., None] * branch((pre[..., None] * streams).sum(-2))[..., None, :]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "variant", ["sinkhorn", "permutations", "simplex", "identity", "unconstrained", "grouped", "history", "static"]
)
def test_the_mappings_reproduce_the_streams(variant, backend):
    model = modules.moved_gpt(**VARIANTS[variant])
    with kernels.backend(backend), hf_mhc.record_mappings(model) as found:
        expected = model(modules.IDS)
    sublayers = modules.sublayers_of(model.transformer.h)
    assert [model.get_submodule(name) for name in found] == [connection for connection, _ in sublayers]
    n = found["transformer.h.0.attn_hc"].pre.shape[-1]
    streams = torch.stack([model.embed(modules.IDS)] * n, -2)
    for mappings, (_, branch) in zip(found.values(), sublayers, strict=True):
        assert mappings.H_res.shape == (*modules.IDS.shape, n, n) and not mappings.H_res.requires_grad
        streams = step(streams, mappings, branch)
    assert_near(model.head(streams[..., 0, :] if variant == "history" else streams.mean(-2)), expected)


def test_a_parallel_block_has_one_record_for_both_branches():
    model, updates = models.move_connections(hf_mhc.retrofit(families.plain("cohere"))), []
    model.model.layers[1].self_attn.register_forward_hook(lambda _, __, output: updates.append(output[0]))
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: updates.append(output))
    with hf_mhc.record_mappings(model) as found:
        states = model(IDS, output_streams=True).hidden_states
    assert len(found) == families.LAYERS
    assert_near(step(states[1], found["model.layers.1.attn_hc"], lambda _: sum(updates)), states[2])


def test_building_blocks_are_recorded_however_they_are_called():
    model = modules.built_gpt(1)
    block, streams = model.transformer.h[0], mhc.expand(model.embed(modules.IDS))
    with hf_mhc.record_mappings(model) as found:
        block(streams)
    assert list(found) == ["transformer.h.0.streams_hc"]
    expected = modules.mappings_by_hand(block.streams_hc, streams)
    for actual, by_hand in zip(found["transformer.h.0.streams_hc"], expected, strict=True):
        assert_near(actual, by_hand)


@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate_gives_every_token_that_the_model_read(settings):
    model, prompt = models.moved(), IDS[:1, :4].repeat(1, 3)
    with hf_mhc.record_mappings(model) as found:
        ids = [model.generate(prompt, **GREEDY, **settings) for _ in range(2)]
    assert len(found.passes(NAME)) == 2
    expected = tensors(recorded(model, torch.cat(ids)[:, :-1]))
    assert_near(tensors(found), expected)


def test_a_recurrent_cache_is_continued_too():
    model = models.move_connections(hf_mhc.retrofit(families.plain("mamba")))
    with hf_mhc.record_mappings(model) as found:
        ids = model.generate(IDS, **GREEDY)
    assert_near(tensors(found), tensors(recorded(model, ids[:, :-1])))


def test_an_encoder_runs_once_and_its_decoder_for_each_token():
    config = transformers.T5Config(
        vocab_size=40, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = models.move_connections(hf_mhc.retrofit(transformers.T5ForConditionalGeneration(config).eval()))
    with hf_mhc.record_mappings(model) as found:
        ids = model.generate(modules.IDS, **GREEDY)
    assert [each.pre.shape[1] for each in found.values()] == [6, 6, 5, 5, 5]
    assert_near(tensors(found), tensors(recorded(model, modules.IDS, decoder_input_ids=ids[:, :-1])))


def test_separate_passes_are_joined_along_the_batch_or_listed():
    model = models.moved()
    with hf_mhc.record_mappings(model) as found:
        for row in IDS.split(1):
            model(row)
        assert_near(tensors(found), tensors(recorded(model, IDS)))
        model(IDS[:, :5])
    model(IDS)
    assert [each.pre.shape for each in found.passes(NAME)] == [(1, 12, 4), (1, 12, 4), (2, 12, 4), (2, 5, 4)]
    assert NAME in found
    with pytest.raises(ValueError, match=r"found\.passes"):
        found[NAME]
    with pytest.raises(KeyError, match=f"Did you mean '{NAME}'"):
        found["layers.1.ffn_hc"]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_records_once_and_recording_changes_nothing(is_reentrant):
    model = models.moved().train()
    expected = tensors(recorded(model, IDS))
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    with hf_mhc.record_mappings(model) as found:
        gradients = models.gradients(model)
    assert_near(tensors(found), expected)
    assert_same(gradients, models.gradients(model))
    assert not any(module._forward_hooks for module in model.model.layers.modules())


def test_a_layer_that_widens_its_residual_is_recorded_once():
    model = hf_mhc.retrofit(families.plain("mamba", residual_in_fp32=True).bfloat16())
    for mappings in recorded(models.move_connections(model), IDS).values():
        assert (mappings.pre.shape, mappings.pre.dtype) == ((2, 12, 4), torch.float32)


def test_an_adapter_is_recorded_under_the_name_of_its_wrapper():
    model = models.move_adapter(hf_mhc.get_peft_model(hf_mhc.retrofit(models.plain()), LoraConfig()))
    found = recorded(model, IDS)
    assert set(found) < dict(model.named_modules()).keys()
    merged = recorded(model.merge_and_unload(), IDS)
    assert_near(found[f"base_model.model.{NAME}"].H_res, merged[NAME].H_res)


def test_a_model_that_was_compiled_before_is_recorded():
    model = modules.moved_gpt(1)
    compiled = torch.compile(model, backend="eager")
    compiled(modules.IDS)
    expected = {f"_orig_mod.{name}": each for name, each in tensors(recorded(model, modules.IDS)).items()}
    assert_same(tensors(recorded(compiled, modules.IDS)), expected)


@pytest.mark.parametrize("model_type", [name for name in ("deepseek_v4", "qwen4") if name in native.TYPES])
def test_a_native_model_gives_the_gates_of_its_own_modules(model_type):
    model = native.eager(model_type)
    found = recorded(copy.deepcopy(model), IDS)
    name, seen = list(found)[3], []
    model.get_submodule(name).register_forward_hook(lambda _, __, output: seen.extend(output))
    logits(model)
    assert_near(found[name].post, seen[2 if model_type == "qwen4" else 0])
    assert_near(found[name].H_res, torch.eye(4).expand(2, 12, 4, 4) if model_type == "qwen4" else seen[1].mT)


def test_a_users_kind_must_say_what_its_mappings_are(own_registries):
    kind = manual.own_kinds().OnceALayer
    model = models.moved(connection="once_a_layer")
    with pytest.raises(ValueError, match="Give OnceALayer a method mappings"):
        recorded(model, IDS)
    kind.mappings = lambda self, hidden, pending: (hidden[..., :2], hidden[..., 2:4], hidden[..., :2].diag_embed())
    assert recorded(model, IDS)[NAME].H_res.shape == (2, 12, 2, 2)
    with pytest.raises(ValueError, match="no mHC"):
        recorded(models.plain(), IDS)
