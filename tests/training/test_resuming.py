"""A resume continues the run, or says why it cannot."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hf_mhc.app.recipe import load_recipe
from hf_mhc.app.training.data import RecipeData
from hf_mhc.app.training.run import arguments
from tests.support import data, models

ROWS = [f"row {number}" for number in range(400)]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
AGAIN = "training.resume_from_checkpoint=true"
STREAMED = ["data.streaming=true", "data.shuffle_buffer=2"]


@pytest.fixture
def run(cli, plain_folder, tmp_path, monkeypatch):
    """Trains for 4 steps, in a folder that is also its data's. With `stop`, it is interrupted after a save."""
    monkeypatch.chdir(tmp_path)
    data.write(Path("data/rows.jsonl"), ROWS)
    values = {
        "model": {"config": {"model_type": "llama", **SIZES}, "tokenizer": str(plain_folder), "use_mhc": True},
        "data": {"train": "data", "max_eval_rows": 2},
        "training": {"output_dir": "data/out", "max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 32},
    }
    values["training"] |= {"learning_rate": 8e-3, "use_cpu": True}
    Path("recipe.yaml").write_text(json.dumps(values))

    def call(*overrides, recipe="recipe.yaml", stop=False, status=0):
        steps = itertools.count()

        def interrupt(*_):
            if next(steps) == 2:
                raise KeyboardInterrupt

        with register_optimizer_step_pre_hook(interrupt) if stop else contextlib.nullcontext():
            return cli("train", recipe, *overrides, status=130 if stop else status)

    return call


def assert_same_weights(first, second):
    models.assert_same(*(load_file(f"{folder}/model.safetensors") for folder in (first, second)))


def test_a_run_goes_on_without_its_hidden_files_and_a_checkpoint_without_its_record(run):
    run("training.output_dir=unbroken")
    run(stop=True)
    shutil.copytree("data/out", "copy", ignore=shutil.ignore_patterns(".*"))
    shutil.copytree("data/out/checkpoint-2", "bare", ignore=shutil.ignore_patterns("run.json"))
    run("training.output_dir=copy")
    run("training.output_dir=from-bare", "training.resume_from_checkpoint=bare")
    run()
    for folder in ("copy", "from-bare", "data/out"):
        assert_same_weights(folder, "unbroken")


def test_a_run_that_began_with_faster_default_rates_and_blocks_keeps_them_through_every_resume(run):
    earlier = ["connection_lr=pretraining", "model.mhc.stream_start=blocks"]
    run(*earlier, "training.output_dir=unbroken")
    run(*earlier, stop=True)
    # When these two were the defaults, a run's settings did not name them.
    for path in map(Path, ("data/out/.unfinished.json", "data/out/checkpoint-2/run.json")):
        path.write_text(path.read_text().replace('"pretraining"', "{}").replace(', "stream_start": "blocks"', ""))
    run()
    assert_same_weights("data/out", "unbroken")
    run(AGAIN, "training.max_steps=5")
    saved = load_recipe(Path("data/out/recipe.yaml"))
    assert saved.connection_lr == pytest.approx({"phi": 4e-3, "bias": 3e-2, "alpha": 1e-2})
    assert saved.model.mhc["stream_start"] == "blocks"


def test_the_last_checkpoint_takes_no_further_step(run):
    keys = ["training.lr_scheduler_type=constant", "training.eval_strategy=steps", "training.eval_steps=4", "--json"]
    first, second = (json.loads(run(*keys, AGAIN))["eval_loss"] for _ in range(2))
    state = json.loads(Path("data/out/checkpoint-4/trainer_state.json").read_text())
    assert first == second == pytest.approx(state["log_history"][-1]["eval_loss"])


def test_a_checkpoint_without_an_optimizer_is_refused(run):
    run("training.save_only_model=true", stop=True)
    assert "has no optimizer" in run("training.save_only_model=true", status=1)
    run("training.save_only_model=true", "--overwrite")


@pytest.mark.parametrize("keys", [[], STREAMED])
def test_added_rows_do_not_change_which_are_held_out(keys, run):
    def rows(checkpoint):
        recipe = load_recipe(Path("recipe.yaml"), [*keys, "data.max_eval_rows=null"])
        found = RecipeData(recipe, arguments(recipe), checkpoint)
        return [{data.shown(row)[0] for row in itertools.islice(part, 500)} for part in (found.train, found.held_out)]

    _, before = rows(None)
    run(*keys, "data.max_eval_rows=null", stop=True)
    data.write(Path("data/rows.jsonl"), [*ROWS, *(f"new {number}" for number in range(33))])
    assert "other settings or data" in run(*keys, "data.max_eval_rows=null", status=1)
    run(*keys, AGAIN)
    trained, after = rows(Path("data/out/checkpoint-4"))
    assert after == before and not trained & after and "new 0<end>" in trained


def test_a_stream_goes_on_once_a_bad_line_is_mended_but_not_after_a_change_to_what_it_read(run):
    keys = [*STREAMED, f"data.eval={data.write(Path('held.jsonl'), ['held'])}"]
    run(*keys, "training.output_dir=unbroken")
    good = Path("data/rows.jsonl").read_text()
    Path("data/rows.jsonl").write_text(good.replace('"row 150"}', '"row 150"}\n{"text": "cut sh'))
    assert "Line 152 is not JSON" in run(*keys, status=1)
    Path("data/rows.jsonl").write_text(good.replace('"row 50"', '"row 05"'))
    assert "has changed in rows that the run has read" in run(*keys, AGAIN, status=1)
    Path("data/rows.jsonl").write_text("\n" + good)
    run(*keys, AGAIN)
    assert_same_weights("data/out", "unbroken")


def test_fewer_processes_take_steps_of_the_same_size(run):
    budget = ["training.max_steps=null", "training.max_tokens=1000", "--json"]
    planned = json.loads(run(*budget, "training.output_dir=unbroken"))
    run(*budget, stop=True)
    halved = "training.per_device_train_batch_size=16"
    assert "has 32 sequences" in run(*budget, AGAIN, halved, status=1)
    # As two processes with half of the batch each would have recorded it.
    record = Path("data/out/checkpoint-2/run.json")
    record.write_text(record.read_text().replace('batch_size": 32', 'batch_size": 16'))
    resumed = json.loads(run(*budget, AGAIN, halved))
    assert resumed["num_input_tokens_seen"] == planned["num_input_tokens_seen"]
    assert resumed["eval_loss"] == pytest.approx(planned["eval_loss"], abs=1e-4)


def test_the_saved_recipe_trains_as_the_original_does_at_another_rate(run):
    run("connection_lr.bias=1e-2", AGAIN)
    other = "training.learning_rate=5e-4"
    run(other, "training.output_dir=original", "connection_lr.bias=1e-2")
    run(other, "training.output_dir=saved", recipe="data/out/recipe.yaml")
    assert_same_weights("saved", "original")
    assert "--overwrite" in run(recipe="data/out/recipe.yaml", status=1)
