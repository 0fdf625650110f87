"""Checkpoints that a release wrote, with the logits that it gave. Add to these files, and never rewrite one."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_mhc import MHCForCausalLM, MHCForImageTextToText
from hf_mhc.cli import main
from hf_mhc.core.mhc_config import FORMAT_VERSION
from hf_mhc.core.mhc_connection import connection_modules
from tests.support.models import assert_near, logits

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["full", "adapter", "history", "extras"])
def test_a_stored_checkpoint_gives_its_logits_and_saves_again(version, name, monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).with_name(f"format-{version}"))  # The adapter names its base by a relative path.
    expected, model = load_file("expected.safetensors"), MHCForCausalLM.from_pretrained(name)
    assert_near(logits(model, expected["input_ids"]), expected[name])
    model.save_pretrained(tmp_path)
    assert_near(logits(MHCForCausalLM.from_pretrained(tmp_path), expected["input_ids"]), expected[name])


@pytest.mark.parametrize(("name", "kind"), [("blocks", MHCForCausalLM), ("vision", MHCForImageTextToText)])
def test_so_do_a_model_from_scratch_and_one_that_sees_images(name, kind, tmp_path):
    inputs, model = load_file(FORMAT_1 / f"{name}-expected.safetensors"), kind.from_pretrained(FORMAT_1 / name)
    expected, _ = inputs.pop("logits"), inputs.pop("start", None)
    model.save_pretrained(tmp_path)
    for each in (model, kind.from_pretrained(tmp_path)):
        assert_near(each(**inputs).logits, expected)


def test_a_model_from_scratch_keeps_the_start_from_which_its_movement_is_measured():
    modules = connection_modules(MHCForCausalLM.from_pretrained(FORMAT_1 / "blocks"))
    start = torch.cat([value.flatten() for _, module in modules for value in module.initial_values().values()])
    assert_near(start, load_file(FORMAT_1 / "blocks-expected.safetensors")["start"], 1e-6)


@pytest.mark.parametrize("name", ["scratch", "lora"])
def test_a_half_finished_run_ends_where_its_release_took_it(name, monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "stored") / "runs")
    state = Path(name, "checkpoint-3/optimizer.pt")
    written = state.stat().st_mtime_ns
    assert main(["train", f"{name}.yaml", "--traceback"]) == 0
    assert state.stat().st_mtime_ns == written
    expected = load_file(f"{name}-finished.safetensors")
    torch.testing.assert_close(load_file(f"{name}/model.safetensors"), expected, rtol=0, atol=1e-5)
