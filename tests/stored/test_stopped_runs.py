"""Runs that commit 040362f stopped, on texts that it cut and with rows that it held out. Never rewrite these files."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hf_mhc.app.data.rows import Text
from hf_mhc.app.recipe import load_recipe
from hf_mhc.app.training.run import Run, arguments

AGAIN = "training.resume_from_checkpoint=true"


@pytest.fixture
def stored(cli, monkeypatch, tmp_path):
    for name in ("format-1", "stopped-runs"):
        shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    monkeypatch.chdir(tmp_path / "stopped-runs")


def tokens(part):
    return {tuple(row["input_ids"].tolist()) for row in itertools.islice(part, 300)}


@pytest.mark.parametrize("name", ["streamed", "whole"])
def test_it_goes_on_with_its_weights_optimizer_and_step_and_says_what_changes(name, stored, cli, caplog):
    # At a rate of zero, the result has the weights that the run was resumed with.
    cli("train", f"{name}.yaml", AGAIN, "training.learning_rate=0", "training.logging_steps=1")
    before, after = (load_file(f"{name}/{folder}/model.safetensors") for folder in ("checkpoint-3", "."))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    log = json.loads(Path(name, "checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in log] == [3, 4, 5, 6]
    assert {int(each["step"]) for each in torch.load(f"{name}/checkpoint-6/optimizer.pt")["state"].values()} == {6}
    assert "reads the rest of its data as this release does" in caplog.text


@pytest.mark.parametrize("name", ["streamed", "whole"])
def test_it_keeps_its_held_out_rows_through_every_resume_and_trains_on_no_copy(name, stored, cli):
    rows = Path("rows.txt").read_text().splitlines()
    places = range(0, 150, 10) if name == "streamed" else np.random.default_rng(0).permutation(150)[:15]
    cli("train", f"{name}.yaml", AGAIN)
    recipe = load_recipe(Path(f"{name}.yaml"))
    for checkpoint in Path(name).glob("checkpoint-*"):
        (run := Run(recipe, arguments(recipe), checkpoint)).resume(checkpoint)
        expected = run.data.encoder.documents(("", Text(rows[place])) for place in places)
        assert tokens(run.held_out) == {tuple(each.ids.tolist()) for each in expected}
        assert tokens(run.held_out).isdisjoint(tokens(run.data.train))


def test_a_checkpoint_without_a_record_is_never_pruned(stored, cli, monkeypatch):
    monkeypatch.chdir("../format-1/runs")
    cli("train", "scratch.yaml", AGAIN, "training.save_steps=1", "training.save_total_limit=1")
    assert sorted(path.name for path in Path("scratch").glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-6"]


def test_a_run_that_knew_its_data_only_by_a_hub_name_resumes_when_asked(stored, cli):
    Path("whole/checkpoint-3/.written.json").unlink()
    settings = json.loads(Path("whole/.unfinished.json").read_text())
    settings["data"]["train"] = "harbour/logs"
    Path("whole/.unfinished.json").write_text(json.dumps(settings))
    cli("train", "whole.yaml", AGAIN)
    assert json.loads(Path("whole/checkpoint-6/trainer_state.json").read_text())["log_history"][0]["step"] == 3


def test_it_refuses_other_data_of_which_it_cannot_tell_the_held_out_rows(stored, cli):
    Path("rows.txt").write_text("fog gull\n" + Path("rows.txt").read_text())
    assert "another data.train" in cli("train", "whole.yaml", "training.resume_from_checkpoint=true", status=1)


def test_a_run_keeps_the_rates_and_the_start_of_its_checkpoint_through_every_resume(stored, cli, monkeypatch):
    monkeypatch.chdir("../format-1/runs")
    for steps in (4, 5):
        cli("train", "scratch.yaml", f"training.max_steps={steps}", "training.resume_from_checkpoint=true")
        rates = [torch.load(f"scratch/checkpoint-{each}/scheduler.pt")["base_lrs"] for each in (3, steps)]
        assert rates[0] == rates[1] and load_recipe(Path("scratch/recipe.yaml")).model.mhc["stream_start"] == "equal"
