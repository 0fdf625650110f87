"""A tokenizer from the data, a budget in tokens, Muon, and the preview of it all."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_mhc
from tests.support import models, processes, training
from tests.support.models import assert_near

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


@pytest.fixture
def recipe(tmp_path):
    values = {
        "model": {"config": {"model_type": "qwen2", "vocab_size": 300, **SIZES}, "use_mhc": True},
        "data": {
            "train": str(processes.ROOT / "recipes/data"),
            "max_length": 16,
            "pack": True,
            "isolate_documents": True,
        },
        "training": {"output_dir": str(tmp_path / "out"), "optim": "muon", "max_tokens": 1e3, "use_cpu": True},
    }
    values["model"]["config"]["attention_dropout"] = 0.1
    values["training"] |= {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "save_steps": 4,
        "logging_steps": 4,
        "save_total_limit": None,
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(values))
    return tmp_path / "recipe.yaml"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_keeps_its_budget_and_its_preview_and_resumes_to_the_bit(streaming, recipe, cli, tmp_path):
    out, keys = tmp_path / "out", [f"data.streaming={streaming}", "data.shuffle_buffer=10", "--json"]
    preview = json.loads(cli("preview", recipe, *keys))
    assert not out.exists()
    metrics = json.loads(cli("train", recipe, *keys))
    state = json.loads((out / f"checkpoint-{preview['steps']}/trainer_state.json").read_text())
    assert (
        1000 <= metrics["num_input_tokens_seen"] < 1000 + 128 and state["log_history"][0]["train_tokens_per_second"] > 0
    )
    assert metrics["eval_loss"] < metrics["eval_loss_before"] and metrics["bits_per_byte"] > 0
    model = AutoModelForCausalLM.from_pretrained(out)
    assert preview["parameters"] == model.num_parameters()
    assert preview["connection_parameters"] == sum(p.numel() for p in models.connections(model).values())
    expected = {name: tensor.clone() for name, tensor in load_file(out / "model.safetensors").items()}
    for step in (preview["steps"], 4):
        cli("train", recipe, *keys, "--overwrite", f"training.resume_from_checkpoint={out}/checkpoint-{step}")
        models.assert_same(load_file(out / "model.safetensors"), expected)


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_a_trained_tokenizer_repeats_and_reloads_as_it_was(family, recipe, cli, tmp_path):
    keys = [
        f"model.config.model_type={family}",
        "model.use_mhc=false",
        "data.pack=false",
        "data.isolate_documents=false",
        "data.max_length=999",
    ]
    [runs] = json.loads(cli("preview", recipe, *keys, "--rows", 1, "--json"))["examples"]
    cli("train", recipe, *keys)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert len(tokenizer) == 300 and tokenizer.decode(tokenizer.encode("Ü 港\n")) == "Ü 港\n"
    assert tokenizer.encode("".join(run["text"] for run in runs)) == [
        token for run in runs for token in run["input_ids"]
    ]


def test_a_preview_needs_no_weights(cli, plain_folder, tmp_path):
    base = shutil.copytree(plain_folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    keys = [f"model.name_or_path={base}", "training.max_steps=null", "training.num_train_epochs=2", "data.max_length=9"]
    found = json.loads(cli("preview", "recipes/smollm2-135m/connections.yaml", *keys, "--json"))
    lengths = [
        len(line) + 1 for line in (processes.ROOT / "recipes/data/harbour-log-train.txt").read_bytes().splitlines()
    ]
    sequences, tokens = sum((each + 7) // 9 for each in lengths), sum(each - (each % 9 == 1) for each in lengths)
    assert [found[name] for name in ("files", "rows", "cut_tokens", "tokens")] == [1, 48, 0, tokens]
    assert (found["sequences"], found["steps"]) == (sequences, 2 * math.ceil(sequences / 4))
    assert found["parameters"] == models.moved(channel_gains=True).num_parameters()


def test_the_start_with_blocks_gives_each_stream_a_block_of_layers():
    model = hf_mhc.MHCForCausalLM(
        hf_mhc.MHCConfig(models.config(num_hidden_layers=5), first_layer=1, stream_start="blocks")
    )
    own = [each for layer in model.model.layers[1:] for each in (layer.attn_hc, layer.ffn_hc)]
    gates = torch.stack([each(torch.randn(1, 4, 32))[1].gates[0] for each in own])
    assert model.config.stream_start == "blocks"
    assert_near(gates[:, :4], torch.full((8, 4), 0.25))
    assert_near(gates[:, 4:8], 0.1 + 0.4 * torch.eye(4).repeat_interleave(2, 0))
    assert_near(gates[:, 8:], torch.eye(4).flatten().expand(8, -1), 2e-3)
    assert own[0].rmsnorm_alpha.tolist() == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_neox"])
@pytest.mark.parametrize("options", [{}, {"connection": "grouped"}, {"expansion_rate": 1, "dynamic": False}], ids=str)
def test_the_start_with_a_small_ffn_scales_only_the_ffns_output(family, options, tmp_path):
    torch.manual_seed(5)
    plain = AutoModelForCausalLM.from_config(models.config(family))
    # GPT-NeoX has no `down_proj`. Its attention and FFN share one connection, which is left as it is.
    for name, weight in plain.named_parameters():
        if "down_proj" in name:
            weight.data *= 0.2
    torch.manual_seed(5)
    model = hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(models.config(family), stream_start="small_ffn", **options))
    assert_near(models.logits(model), models.logits(plain))
    assert hf_mhc.inspect(model, models.IDS).verdict == "not_moved"
    model.save_pretrained(tmp_path)
    models.assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("options", [{"manifold": "simplex"}, {"mixing_init": 4}])
def test_other_models_from_a_config_start_as_the_plain_one(options):
    torch.manual_seed(5)
    plain = AutoModelForCausalLM.from_config(models.config())
    torch.manual_seed(5)
    assert_near(
        models.logits(hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(models.config(), **options))), models.logits(plain)
    )


def test_the_start_of_a_model_from_a_config_reaches_no_retrofit(tmp_path):
    def diagonal(model):
        return model.model.layers[0].attn_hc.bias_res[0].item()

    built = hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(models.config(), stream_start="blocks"))
    assert diagonal(hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(models.config(), mixing_init=3))) == 3
    built.save_pretrained(tmp_path)
    assert diagonal(hf_mhc.MHCForCausalLM.from_pretrained(tmp_path, config=hf_mhc.MHCConfig(models.config()))) == 8
    hf_mhc.retrofit(models.plain()).save_pretrained(tmp_path)
    models.plain().save_pretrained(tmp_path / "plain")
    for model in (
        hf_mhc.MHCForCausalLM.from_pretrained(tmp_path / "plain", config=built.config),
        hf_mhc.MHCForCausalLM.from_pretrained(tmp_path),
        hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig.from_pretrained(tmp_path)),
    ):
        assert diagonal(model) == 2 and model.config.stream_start is None


def test_the_rates_for_pretraining_follow_the_bases(tmp_path):
    model = models.moved()
    trainer = hf_mhc.prepare_trainer(training.trainer(model, tmp_path, learning_rate=2e-3), "pretraining")
    for groups in (
        hf_mhc.muon(model, lr=2e-3, connection_lr="pretraining").param_groups,
        hf_mhc.param_groups(model, connection_lr="pretraining", lr=2e-3),
        trainer.create_optimizer().param_groups,
    ):
        rates, connection = {p: g.get("lr") for g in groups for p in g["params"]}, model.model.layers[0].attn_hc
        found = [rates[each] for each in (connection.phi, connection.bias, connection.rmsnorm_alpha)]
        assert found == pytest.approx([1e-3, 7.5e-3, 2.5e-3])
    with pytest.raises(ValueError, match="Pass lr"):
        hf_mhc.param_groups(model, connection_lr="pretraining")
