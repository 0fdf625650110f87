"""Checkpoints that a release wrote, with the logits that it gave. Add to these files, and never rewrite one."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_mhc import MHCForCausalLM
from hf_mhc.cli import main
from hf_mhc.config import FORMAT_VERSION
from tests.support.models import assert_near, logits


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["full", "adapter", "history", "extras"])
def test_a_stored_checkpoint_gives_its_logits_and_saves_again(version, name, monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).with_name(f"format-{version}"))  # The adapter names its base by a relative path.
    expected, model = load_file("expected.safetensors"), MHCForCausalLM.from_pretrained(name)
    assert_near(logits(model, expected["input_ids"]), expected[name])
    model.save_pretrained(tmp_path)
    assert_near(logits(MHCForCausalLM.from_pretrained(tmp_path), expected["input_ids"]), expected[name])


@pytest.mark.parametrize("name", ["scratch", "lora"])
def test_a_half_finished_run_ends_where_its_release_took_it(name, monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored") / "runs")
    state = Path(name, "checkpoint-3/optimizer.pt")
    written = state.stat().st_mtime_ns
    assert main(["train", f"{name}.yaml", "--traceback"]) == 0
    assert state.stat().st_mtime_ns == written
    expected = load_file(f"{name}-finished.safetensors")
    torch.testing.assert_close(load_file(f"{name}/model.safetensors"), expected, rtol=0, atol=1e-5)
