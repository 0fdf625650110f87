"""Mistakes get one message, which names the cause."""

import contextlib
import json
import shutil

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoTokenizer

import hf_mhc
from hf_mhc.app.recipe import load_recipe
from hf_mhc.cli import main
from tests.support import hub, processes

RECIPE = "model: {name_or_path: base}\ndata: {train: a.txt}\ntraining:\n  output_dir: out\n"
ALIASES = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(9))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_people_type_it(encoding, tmp_path):
    typed = RECIPE + "  learning_rate: 2e-3\n\n  max_steps: 1e3\n  bf16: no\n  seed: '7'\nlora: {use_dora: off}\n"
    typed += "tune: lora\n"
    (tmp_path / "My recipe [2].YML").write_bytes(typed.replace("\n", "\r\n").encode(encoding))
    recipe = load_recipe(tmp_path / "My recipe [2].YML")
    expected = {"output_dir": "out", "learning_rate": 0.002, "max_steps": 1000, "bf16": False, "seed": 7}
    assert repr(recipe.training) == repr(expected) and recipe.lora == {"use_dora": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE + "  max_steps: many", "training.max_steps is 'many'"),
        (RECIPE + "  learning_rate: 0,001", "training.learning_rate is '0,001'"),
        (RECIPE + "data: {}", "duplicate key"),
        (RECIPE + "#" * 300_000, "over 256 KiB"),
        ("a: " + "[" * 40 + "]" * 40, "nested more than 32"),
        ("a: " + "[" * 100_000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        (ALIASES, "more than 100,000 values"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_recipe(text, message, cli, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    error = cli("train", tmp_path / "recipe.yaml", status=1)
    assert message in error and "recipe.yaml" in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expansion_rate": 10**9}, "from 1 to 32"),
        ({"sinkhorn_iters": 10**12}, "from 1 to 1000"),
        ({"connection": "history", "history_size": 10**9}, "from 1 to 64"),
        ({"format_version": 2}, "Upgrade hf-mhc"),
    ],
)
def test_a_bad_config_is_refused_before_the_data_is_read(changes, message, train, moved_folder, tmp_path):
    (tmp_path / "base").mkdir()
    edit(shutil.copyfile(moved_folder / "config.json", tmp_path / "base/config.json"), **changes)
    assert message in train("smollm2-135m/lora", f"model.name_or_path={tmp_path}/base", "data.train=no.txt", status=1)


@pytest.mark.parametrize("kind", ["plain", "mHC", "adapter"])
def test_truncated_weights_are_named(kind, cli, plain_folder, moved_folder, tmp_path):
    if kind == "adapter":
        model = hf_mhc.MHCForCausalLM.from_pretrained(plain_folder)
        hf_mhc.get_peft_model(model, LoraConfig(r=2)).save_pretrained(tmp_path)
    else:
        shutil.copytree(plain_folder if kind == "plain" else moved_folder, tmp_path, dirs_exist_ok=True)
    [weights] = tmp_path.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert f"{weights}' are cut short" in cli("generate", tmp_path, "Tide", status=1)


def test_a_missing_or_gated_model_is_named(tmp_path):
    code = """
        import sys
        from hf_mhc.cli import main
        for name in ("tester/absent", "tester/gated", "recipes", "./no/such/folder"):
            assert main(["train", "recipes/smollm2-135m/lora.yaml", f"model.name_or_path={name}", sys.argv[1]]) == 1
    """
    out = f"training.output_dir={tmp_path / 'out'}"
    with hub.serve() as server:
        server.gated.add("tester/gated")
        errors = processes.python(code, out, cwd=processes.ROOT, **server.client_environment(tmp_path)).stderr
    _, absent, gated, empty, folder = errors.split("hf-mhc: error:")
    assert "tester/absent is not a local folder" in absent and "gated repo" in gated and "tester/gated" in gated
    assert "no config.json" in empty and "no/such/folder" in folder and "Traceback" not in errors


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_no_command_runs_a_checkpoints_code(file, cli, plain_folder, tmp_path, monkeypatch, capsys):
    base = shutil.copytree(plain_folder, tmp_path / "base")
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M", "AutoTokenizer": ["own.T", "own.T"]}
    edit(base / file, auto_map=own, **{"model_type": "own"} if file == "config.json" else {"tokenizer_class": "T"})
    monkeypatch.setattr("builtins.input", lambda _: "y")
    quick = ["--only", "prefill", "--rounds", 2, "--tokens", 4, "--threads", torch.get_num_threads()]
    commands = [["generate", base, "Tide"], ["retrofit", base, tmp_path / "new"], ["bench", base, *quick]]
    for enabled in (True, False):
        places = [f"model.name_or_path={base}", f"training.output_dir={tmp_path / str(enabled)}"]
        commands.append(["train", "recipes/smollm2-135m/full.yaml", f"model.mhc.enabled={enabled}", *places])
        commands[-1].append("training.max_steps=1")
    for command in commands:
        # Each must get as far as the file: to refuse it, or to do without its code.
        status, error = main(list(map(str, command))), capsys.readouterr().err
        assert status == 0 or "custom code" in error or "'own'" in error, error
    assert not (tmp_path / "ran").exists()
    with contextlib.suppress(AttributeError):
        (AutoConfig if file == "config.json" else AutoTokenizer).from_pretrained(base, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
