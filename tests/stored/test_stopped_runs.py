"""Runs that commit 040362f stopped, on texts that it cut and with rows that it held out. Never rewrite these files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_mhc.app.recipe import load_recipe


@pytest.fixture
def stored(cli, monkeypatch, tmp_path):
    for name in ("format-1", "stopped-runs"):
        shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    monkeypatch.chdir(tmp_path / "stopped-runs")


def assert_ends_as_it_did(name):
    expected = load_file(f"{name}-finished.safetensors")
    torch.testing.assert_close(load_file(f"{name}/model.safetensors"), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "loss"), [("streamed", 2.6303), ("whole", 2.6537)])
def test_it_ends_where_its_release_took_it(name, loss, stored, cli):
    assert json.loads(cli("train", f"{name}.yaml", "--json"))["eval_loss"] == pytest.approx(loss, abs=1e-4)
    assert_ends_as_it_did(name)


def test_it_refuses_other_data_of_which_it_cannot_tell_the_held_out_rows(stored, cli):
    Path("rows.txt").write_text("fog gull\n" + Path("rows.txt").read_text())
    assert "another data.train" in cli("train", "whole.yaml", "training.resume_from_checkpoint=true", status=1)


def test_a_run_keeps_the_rates_and_the_start_of_its_checkpoint_through_every_resume(stored, cli, monkeypatch):
    monkeypatch.chdir("../format-1/runs")
    for steps in (4, 5):
        cli("train", "scratch.yaml", f"training.max_steps={steps}", "training.resume_from_checkpoint=true")
        saved = load_recipe(Path("scratch/recipe.yaml"))
        assert (saved.connection_lr["bias"], saved.model.mhc["stream_start"]) == (pytest.approx(3e-3), "equal")
