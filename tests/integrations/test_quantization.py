import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitNetQuantConfig, BitsAndBytesConfig

import hf_mhc
from hf_mhc import MHCForCausalLM, kernels, retrofit
from tests.support import families, models
from tests.support.features import trl_trainer as trainer
from tests.support.models import IDS, assert_near, assert_same, logits


def in_4_bits(kind, folder, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    return kind.from_pretrained(folder, quantization_config=config, dtype=torch.bfloat16, device_map="cpu", **settings)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save(
        models.plain(hidden_size=64, intermediate_size=128, head_dim=16), tmp_path_factory.mktemp("base")
    )


def test_a_4_bit_base_starts_exact_and_reloads(base, tmp_path):
    model = in_4_bits(MHCForCausalLM, base)
    assert model.is_loaded_in_4bit
    assert_same(logits(model), logits(in_4_bits(AutoModelForCausalLM, base)))
    model = models.move_connections(in_4_bits(MHCForCausalLM, base))
    model.save_pretrained(tmp_path)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")), logits(model))


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_qlora_trains_with_connections_in_fp32(base, wrapped_first, tmp_path):
    model, lora = in_4_bits(MHCForCausalLM, base), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    start = model.model.layers[0].attn_hc.bias.clone()
    model, lora = (hf_mhc.get_peft_model(model, lora), None) if wrapped_first else (model, lora)
    run = hf_mhc.prepare_trainer(
        trainer("SFT on chats", model, tmp_path, {"bf16": True, "max_steps": 6}, peft_config=lora)
    )
    connection = run.model.get_base_model().model.layers[0].attn_hc
    assert_same(connection.bias.data, start)
    run.train()
    run.save_model()
    assert run.state.log_history[-2]["loss"] < run.state.log_history[0]["loss"]
    assert {parameter.dtype for parameter in models.connections(run.model).values()} == {torch.float32}
    loaded = in_4_bits(MHCForCausalLM, tmp_path).get_base_model().model.layers[0].attn_hc
    assert loaded.phi.abs().max() > 0
    assert_same(loaded.phi.data, connection.phi.data)


@pytest.mark.parametrize("full_precision", [True, False])
@torch.compiler.set_stance("force_eager")  # BitNet's own layers would be compiled.
def test_bitnet(full_precision, tmp_path, monkeypatch):
    plain = families.plain("bitnet")
    plain.config.quantization_config = BitNetQuantConfig(linear_class="autobitlinear", quantization_mode="online")
    plain.save_pretrained(tmp_path / "base")
    settings = {"dtype": torch.bfloat16, "device_map": "cpu"}
    model = MHCForCausalLM.from_pretrained(tmp_path / "base", full_prec_under_bitnet=full_precision, **settings)
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "AutoBitLinear"
    assert_same(logits(model), logits(AutoModelForCausalLM.from_pretrained(tmp_path / "base", **settings)))

    optimizer, losses = torch.optim.AdamW(hf_mhc.param_groups(models.freeze_base(model))), []
    for _ in range(10):
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    model.save_pretrained(tmp_path / "out")
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out", **settings)), logits(model))

    used, read = [], kernels.read
    watching = staticmethod(lambda *args: used.append(args[1].phi) or read(*args))
    monkeypatch.setattr(hf_mhc.StreamConnection, "read_state", watching)
    assert_same(model(IDS).logits.detach(), logits(model))
    assert (len(used[1].unique()) == 3) == (not full_precision)


def test_a_ternary_phi_is_the_rounded_one():
    ternary = models.move_connections(retrofit(families.plain("bitnet"), full_prec_under_bitnet=False))
    rounded = models.move_connections(retrofit(families.plain("bitnet")))
    for name, phi in models.connections(rounded).items():
        if "phi" in name:
            phi.data = phi.sign() * (phi.abs() > phi.abs().mean() / 2) * phi.abs().mean()
    assert_near(logits(ternary), logits(rounded))
    with pytest.raises(ValueError, match="is for BitNet models"):
        retrofit(models.plain(), full_prec_under_bitnet=False)
