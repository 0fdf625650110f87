"""A run folder cannot be spoiled."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from safetensors.torch import load_file

from hf_mhc.app import output
from tests.support import processes
from tests.support.processes import contents

RECIPE, SAVING = "smollm2-135m/full", ["training.max_steps=4", "training.save_steps=2", "training.save_total_limit=1"]


def test_a_second_run_is_told_and_a_killed_one_frees_the_folder(train, tmp_path):
    code = "import sys, pathlib; from hf_mhc.app.output import locked\n"
    code += "with locked(pathlib.Path(sys.argv[1])): print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-uc", code, tmp_path / "out"], env=processes.environment(), **pipes
    ) as first:
        first.stdout.readline()
        assert "in use by another run" in train(RECIPE, status=1)
        first.kill()
    train(RECIPE, *SAVING)
    assert not (tmp_path / "out/.in-use").exists()


def test_a_result_is_all_old_or_all_new_or_does_not_load(tmp_path):
    def export(folder, version, *names):
        with output.locked(folder), output.staged(folder, replaces_result=True) as scratch:
            for name in ("config.json", "model.safetensors", *names):
                (scratch / name).write_text(version)

    def versions(folder):
        return {path.read_text() for path in folder.glob("[!.]*")}

    replace = os.replace
    for moment in itertools.count():
        export(folder := tmp_path / str(moment), "old", "only-old.jinja")
        moves = itertools.count()

        def interrupted(*paths, moves=moves, moment=moment):
            return sys.exit() if next(moves) == moment else replace(*paths)

        with mock.patch("os.replace", interrupted), contextlib.suppress(SystemExit):
            export(folder, "new", "metrics.json")
            break
        assert not (folder / "config.json").exists() or versions(folder) == {"old"}
        with output.locked(folder):
            assert versions(folder) == {"new" if moment else "old"} and (folder / "config.json").exists()
    assert moment == 5 and versions(folder) == {"new"}


def test_overwriting_starts_afresh_and_removes_only_what_the_run_wrote(train, tmp_path):
    out, again = tmp_path / "out", ["training.resume_from_checkpoint=true", "training.learning_rate=1e-3", *SAVING]
    train(RECIPE, *SAVING, "training.max_steps=3", "training.report_to=tensorboard")
    for name in ("checkpoint-2024/trainer_state.json", "checkpoint-2/notes.txt", "checkpoint-3/notes.txt", "notes.txt"):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text('{"global_step": 2024}')
    users = {path: content for path, content in contents(out).items() if content == b'{"global_step": 2024}'}
    fresh = train(RECIPE, *again, f"training.output_dir={tmp_path / 'fresh'}", "model.mhc.enabled=false")
    assert train(RECIPE, *again, "--overwrite", "model.mhc.enabled=false")["eval_loss"] == fresh["eval_loss"]
    assert users.items() <= contents(out).items()
    own = {path.relative_to(out) for path in contents(out).keys() - users}
    assert own == {path.relative_to(tmp_path / "fresh") for path in contents(tmp_path / "fresh")}


def test_a_save_never_writes_over_anothers_checkpoint(train, tmp_path):
    (tmp_path / "out/checkpoint-2").mkdir(parents=True)
    (tmp_path / "out/checkpoint-2/model.safetensors").write_text("weights")
    assert "checkpoint-2' is not this run's" in train(RECIPE, *SAVING, "--overwrite", status=1)
    assert (tmp_path / "out/checkpoint-2/model.safetensors").read_text() == "weights"


@pytest.mark.parametrize(("key", "still"), [("training.learning_rate", "q_proj"), ("connection_lr.bias", "_hc.bias")])
def test_a_resume_runs_what_it_records(key, still, train, tmp_path):
    out, common = (
        tmp_path / "out",
        [*SAVING, "training.lr_scheduler_type=constant", "training.resume_from_checkpoint=true"],
    )
    train(RECIPE, *common)
    before = {name: tensor.clone() for name, tensor in load_file(out / "model.safetensors").items()}
    assert "another training.optim" in train(RECIPE, *common, "training.optim=sgd", status=1)
    train(RECIPE, *common, "training.max_steps=6", "training.logging_steps=1", f"{key}=0")
    after = load_file(out / "model.safetensors")
    assert {before[name].equal(after[name]) for name in after if still in name} == {True}
    # The connections' default rates follow the base's down to zero.
    assert {before[name].equal(after[name]) for name in after if name.endswith(".phi")} == {still == "q_proj"}
    assert json.loads((out / "checkpoint-6/trainer_state.json").read_text())["log_history"][-2]["step"] == 5
