"""Every causal type in Transformers is initialised exactly, trains, reloads and generates, or else is refused."""

import copy
import re

import pytest
import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import hf_mhc
from hf_mhc import MHCConfig, MHCForCausalLM, retrofit
from hf_mhc.models.families import FAMILIES, WRAPPERS
from tests.support import families, models, processes
from tests.support.models import IDS, assert_near, assert_same, logits

SUPPORTED = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name in FAMILIES]


def generated(model, **settings):
    settings |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(IDS, attention_mask=torch.ones_like(IDS), do_sample=False, **settings).logits)


def with_aligned_weights(model):
    """Copy each weight to new memory. Loaded weights have their file's alignment, on which BLAS's rounding depends."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model.requires_grad_(False)


@pytest.mark.parametrize("model_type", SUPPORTED)
def test_a_supported_type(model_type, tmp_path):
    families.plain(model_type).save_pretrained(tmp_path / "plain")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    model = MHCForCausalLM.from_pretrained(tmp_path / "plain")
    assert_same({key: value for key, value in model.state_dict().items() if "_hc." not in key}, plain.state_dict())
    assert_near(logits(model), logits(plain))
    assert_near(generated(model), generated(plain))

    # A residual that is kept in fp32 is not bit-identical, only close. The next test covers that case.
    residual = {"residual_in_fp32": False} if hasattr(plain.config, "residual_in_fp32") else {}
    half = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.bfloat16, **residual)
    assert_same(logits(retrofit(copy.deepcopy(half))), logits(half))

    models.move_connections(models.freeze_base(model))
    optimizer = torch.optim.AdamW(hf_mhc.param_groups(model))
    before = model(IDS, labels=IDS).loss
    for _ in range(4):
        model(IDS, labels=IDS).loss.backward()
        assert all(parameter.grad is not None for parameter in models.connections(model).values())
        optimizer.step()
        optimizer.zero_grad()
    assert model(IDS, labels=IDS).loss < before

    model.save_pretrained(tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())
    assert_same(logits(with_aligned_weights(loaded)), logits(with_aligned_weights(model)))
    assert_near(generated(loaded), generated(loaded, use_cache=False))


def test_a_residual_in_fp32_stays_so_in_a_bf16_model():
    plain = families.plain("mamba2").bfloat16()
    expected = plain(IDS, output_hidden_states=True).hidden_states
    actual = retrofit(plain)(IDS, output_hidden_states=True).hidden_states
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    first = next(index for index, each in enumerate(expected) if each.dtype == torch.float32)
    assert_near(actual[first], expected[first], 1e-6)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("falcon", {"parallel_attn": False}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("falcon", {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}),
        ("granitemoehybrid", {"num_local_experts": 0}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention", "moe"]}),
    ],
    ids=str,
)
def test_each_form_of_an_irregular_layer_with_padding(model_type, fields):
    plain, mask = families.plain(model_type, **fields), (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    for name, buffer in plain.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.8)
    expected = plain(IDS, attention_mask=mask).logits
    assert_near(retrofit(plain)(IDS, attention_mask=mask).logits[mask == 1], expected[mask == 1])


@pytest.mark.parametrize("model_type", SUPPORTED)
def test_a_supported_type_with_history_connections(model_type):
    plain = families.plain(model_type)
    model = retrofit(copy.deepcopy(plain), connection="history")
    mask = torch.arange(12) >= torch.tensor([[0], [3]])
    assert_near(*(each(IDS, attention_mask=mask.long()).logits[mask] for each in (model, plain)))
    models.move_connections(model)
    assert_near(generated(model), generated(model, use_cache=False))
    assert models.connections(model).keys() <= models.gradients(model.train()).keys()


def test_the_docs_list_is_the_table():
    listed = re.findall(r"```text\n(.*?)```", (processes.ROOT / "docs/families.md").read_text(), re.DOTALL)
    assert [names.split() for names in listed] == [sorted(FAMILIES), sorted(WRAPPERS)]
    assert len(SUPPORTED) >= 100


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("deepseek_v4", {}, "native hyper-connections"),
        ("opt", {"do_layer_norm_before": False}, "OPTDecoderLayer.* loses its residual after addition number 1"),
        ("opt", {"layerdrop": 0.1}, "LayerDrop"),
        ("bert", {}, "BertLayer.* goes on through layer_norm"),
        ("doge", {}, "DogeDecoderLayer.* never adds to its input as it is"),
    ],
)
def test_a_refusal_gives_its_reason(model_type, fields, message):
    with pytest.raises(ValueError, match=message):
        MHCForCausalLM(MHCConfig(families.config(model_type, **fields)))


def test_a_class_that_the_type_lacks_names_those_that_it_has():
    with pytest.raises(ValueError, match=r"Use .*MHCForImageTextToText"):
        MHCForCausalLM(MHCConfig({"model_type": "llava"}))


@pytest.mark.parametrize(
    ("model_type", "fields", "connections"),
    [
        ("gpt_neox", {"use_parallel_residual": False}, "attn ffn"),
        ("stablelm", {"use_parallel_residual": True}, "attn+attn"),
        ("gpt2", {"add_cross_attention": True}, "attn ffn"),
    ],
)
def test_a_setting_that_changes_the_layers_is_found_by_a_trial_pass(model_type, fields, connections, tmp_path):
    plain = families.plain(model_type, **fields)
    model = retrofit(copy.deepcopy(plain), channel_gains=True)
    assert model.config.stacks[0]["connections"] == [connections] * families.LAYERS
    assert_near(logits(model), logits(plain))
    models.move_connections(model).save_pretrained(tmp_path)
    assert_near(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model), 1e-6)
    assert models.connections(model).keys() <= models.gradients(model).keys()


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"])
def test_the_auxiliary_loss_is_the_bases_and_reaches_the_connections(model_type):
    expected = families.plain(model_type)(IDS, labels=IDS, output_router_logits=True)
    model = retrofit(families.plain(model_type))
    actual = model(IDS, labels=IDS, output_router_logits=True)
    assert_near({"aux": actual.aux_loss, "loss": actual.loss}, {"aux": expected.aux_loss, "loss": expected.loss})
    actual.aux_loss.backward()
    assert model.model.layers[0].attn_hc.bias.grad.abs().max() > 0
    model.set_experts_implementation("eager")
    assert model.config.text_config._experts_implementation == "eager"


@pytest.mark.parametrize("model_type", ["cohere", "gpt2", "gpt_neox"])
def test_other_wirings_have_the_references_gradients_with_checkpointing(model_type, monkeypatch):
    model = models.move_connections(retrofit(families.plain(model_type), sinkhorn_iters=2, checkpoint=True)).train()
    torch.manual_seed(0)
    actual = models.gradients(model)
    monkeypatch.setenv("HF_MHC_BACKEND", "reference")
    torch.manual_seed(0)
    expected = models.gradients(model)
    names = [name for name in expected if "phi" in name]
    assert_near({name: actual[name] for name in names}, {name: expected[name] for name in names})


def test_a_users_own_model(monkeypatch, tmp_path):
    class OwnConfig(LlamaConfig):
        model_type = "own"

    class OwnLayer(LlamaDecoderLayer):
        gain = 0.5

        def forward(self, hidden, **kwargs):
            hidden = hidden + self.gain * self.input_layernorm(self.self_attn(hidden, **kwargs)[0])
            return hidden + self.gain * self.mlp(self.post_attention_layernorm(hidden))

    class OwnForCausalLM(LlamaForCausalLM):
        config_class = OwnConfig

        def __init__(self, config):
            super().__init__(config)
            for layer in self.model.layers:
                layer.__class__ = OwnLayer

    for registry in (CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):  # Transformers has no way to unregister.
        monkeypatch.setattr(registry, "_extra_content", dict(registry._extra_content))
    AutoConfig.register("own", OwnConfig)
    AutoModelForCausalLM.register(OwnConfig, OwnForCausalLM)
    fields = {name: value for name, value in models.config().to_dict().items() if name != "model_type"}
    model = OwnForCausalLM(OwnConfig(**fields)).eval()
    assert_near(logits(retrofit(copy.deepcopy(model))), logits(model))
    models.move_connections(retrofit(model)).save_pretrained(tmp_path)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))
