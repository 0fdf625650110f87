import contextlib
import io
import json
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlavaConfig, ProcessorMixin

from hf_mhc import MHCForCausalLM
from hf_mhc.app import pretrained
from hf_mhc.cli import main
from tests.support import models, processes
from tests.support.processes import contents

HELD_OUT = "recipes/data/harbour-log-test.txt"


@pytest.mark.parametrize(
    ("recipe", "enabled"),
    [
        ("smollm2-135m/connections", True),
        ("smollm2-135m/lora", True),
        ("smollm2-135m/lora", False),
        ("smollm2-135m/full", True),
        ("smollm2-135m/full", False),
        ("tiny-llama/from-scratch", True),
        ("tiny-llama/from-scratch", False),
    ],
)
def test_recipes_learn_and_leave_a_loadable_result(train, cli, tmp_path, recipe, enabled):
    metrics, out = train(recipe, f"model.mhc.enabled={enabled}"), tmp_path / "out"
    assert metrics["eval_loss"] < metrics["eval_loss_before"] - 0.02
    assert json.loads((out / "metrics.json").read_text()) == metrics
    reloaded = json.loads(cli("evaluate", out, "--data", HELD_OUT, "--max-length", 48, "--json"))
    assert reloaded["eval_loss"] == pytest.approx(metrics["eval_loss"], rel=1e-5)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert isinstance(model, MHCForCausalLM) == enabled and model.config.use_cache
    if enabled:
        layer = model.model.layers[1]
        assert layer.attn_hc.phi.abs().max() > 1e-3
        # A layer's grouped connections share the first one's `phi`.
        assert model.config.connection == "grouped" or layer.ffn_hc.phi.abs().max() > 1e-3


def test_the_saved_recipe_repeats_the_run(train, cli, tmp_path):
    first = train("smollm2-135m/lora")
    again = cli("train", tmp_path / "out/recipe.yaml", f"training.output_dir={tmp_path / 'again'}", "--json")
    assert json.loads(again)["eval_loss"] == first["eval_loss"]


def test_retrofit_then_generate(cli, plain_folder, tmp_path):
    cli("retrofit", plain_folder, tmp_path, "--expansion-rate", 2)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.expansion_rate == 2
    tokens = models.plain().generate(torch.tensor([models.tokenizer().encode("Tide")]), max_new_tokens=5)
    expected = models.tokenizer().decode(tokens[0], skip_special_tokens=True)
    assert cli("generate", tmp_path, "Tide", "--max-new-tokens", 5) == expected + "\n"


def test_the_loss_is_of_the_text_alone(cli, tmp_path):
    model = models.plain("mixtral", num_hidden_layers=1, output_router_logits=True, router_aux_loss_coef=0.5)
    (tmp_path / "text.txt").write_text("Tide")
    ids = torch.tensor([[*models.tokenizer().encode("Tide"), 1]])
    expected = torch.nn.functional.cross_entropy(models.logits(model, ids)[0, :-1], ids[0, 1:]).item()
    found = json.loads(cli("evaluate", models.save(model, tmp_path / "moe"), "--data", tmp_path / "text.txt", "--json"))
    assert (found["eval_loss"], found["perplexity"]) == pytest.approx((expected, math.exp(expected)), rel=1e-5)


def test_text_beyond_a_table_of_positions(cli, tmp_path):
    config = GPT2Config(
        vocab_size=258, n_embd=8, n_layer=1, n_head=2, n_positions=16, bos_token_id=1, eos_token_id=None
    )
    folder = models.save(AutoModelForCausalLM.from_config(config), tmp_path)
    assert "positions for 16. Lower --max-length" in cli("evaluate", folder, "--data", HELD_OUT, status=1)
    assert "eval_loss" in cli("evaluate", folder, "--data", HELD_OUT, "--max-length", 16, "--max-rows", 1)
    assert "Shorten the prompt" in cli("generate", folder, "x" * 17, status=1)
    assert cli("generate", folder, "x" * 12).startswith("x" * 12)


def test_a_result_goes_into_a_file_as_utf_8(plain_folder):
    with contextlib.redirect_stdout(io.TextIOWrapper(written := io.BytesIO(), "cp1252")) as stream:
        assert main(["generate", str(plain_folder), "潮", "--max-new-tokens", "1"]) == 0
        stream.flush()
    assert written.getvalue().decode().startswith("潮")


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize("template", [None, "{{ messages }}"])
def test_a_processor_keeps_its_template_unless_the_run_had_another(file, template, tmp_path):
    base = tmp_path / "base"
    models.tokenizer().save_pretrained(base)
    (base / file).write_text(json.dumps({"chat_template": "with images"}))
    (base / "preprocessor_config.json").write_text("{}")
    tokenizer = pretrained.load_tokenizer(str(base))
    tokenizer.chat_template = template or tokenizer.chat_template
    (out := tmp_path / "out").mkdir()
    pretrained.save_preprocessors(SimpleNamespace(name_or_path=str(base), config=LlavaConfig()), tokenizer, out)
    assert ProcessorMixin.get_processor_dict(out)[0]["chat_template"] == (template or "with images")


def test_errors_leave_earlier_output_as_it_was(train, cli, plain_folder, moved_folder, tmp_path):
    out = shutil.copytree(moved_folder, tmp_path / "out")
    doge = models.save(models.plain("doge"), tmp_path / "doge")
    before, recipe = contents(out), "smollm2-135m/connections"
    assert "--overwrite" in cli("retrofit", plain_folder, out, status=1)
    assert "--overwrite" in train(recipe, status=1)
    assert "from 1 to" in cli("retrofit", plain_folder, out, "--overwrite", "--expansion-rate", 0, status=1)
    assert "already has mHC" in cli("retrofit", moved_folder, out, "--overwrite", status=1)
    assert "'doge'" in cli("retrofit", doge, out, "--overwrite", status=1)
    assert "no file" in train(recipe, "--overwrite", "data.train=absent.txt", status=1)
    contradiction = [f"model.name_or_path={moved_folder}", "model.mhc.expansion_rate=2"]
    assert "saved with expansion_rate=4" in train(recipe, "--overwrite", *contradiction, status=1)
    assert "no saved mHC model" in cli("push", plain_folder, "tester/model", status=1)
    assert contents(out) == before


def test_the_installed_command_prints_one_line_for_an_error():
    with pytest.raises(AssertionError) as failure:
        processes.run(Path(sys.executable).with_name("hf-mhc"), "train", "absent.yaml")
    assert str(failure.value).startswith("hf-mhc: error: There is no recipe")
    assert "Traceback" not in str(failure.value)
