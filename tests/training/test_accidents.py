"""Whatever ends a run, what was saved stays, and the same command finishes the job."""

import json
import resource

import pytest
from safetensors.torch import load_file

from tests.support import hub, models, processes
from tests.support.processes import contents

# Runs the command once for each moment, in a fork that kills itself when it comes to open or rename that path.
KILLED_AT_EACH_MOMENT = """
import json, os, signal, sys
import hf_mhc.app.training.job  # Once, for all the forks.
from hf_mhc.cli import main

for event, ending in json.loads(sys.argv[1]):
    if not os.fork():
        def kill(name, arguments):
            if name == event and str(arguments[0]).endswith(ending) and "r" not in str(arguments[1])[:1]:
                if event == "open":
                    os.close(os.open(str(arguments[0]) + ".part", os.O_CREAT))
                    os.replace(str(arguments[0]) + ".part", arguments[0])
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        os._exit(main(sys.argv[2:]))
    assert os.wait()[1] == signal.SIGKILL, ending
"""
MOMENTS = [
    ("open", "checkpoint-3/tokenizer_config.json"),
    ("open", "checkpoint-6/trainer_state.json"),
    ("open", "checkpoint-9/tokenizer_config.json"),
    ("open", "metrics.json"),
    ("os.rename", "model.safetensors"),
]
SAVING = ["training.save_steps=3", "training.save_total_limit=1"]


@pytest.mark.parametrize(
    "tune", ["full", *(pytest.param(each, marks=pytest.mark.slow) for each in ("connections", "lora"))]
)
def test_a_run_killed_again_and_again_ends_with_the_weights_of_an_unbroken_one(tune, cli, plain_folder, tmp_path):
    command = ["train", f"recipes/smollm2-135m/{tune}.yaml", f"model.name_or_path={plain_folder}", *SAVING]
    command += ["training.max_steps=12", "data.max_length=48", "training.use_cpu=true"]
    command += ["lora.lora_dropout=0.1"] * (tune == "lora")
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    cli(*command, f"training.output_dir={unbroken}")
    command.append(f"training.output_dir={broken}")
    processes.python(KILLED_AT_EACH_MOMENT, json.dumps(MOMENTS), *command, cwd=processes.ROOT)
    last = (broken / "checkpoint-12/trainer_state.json").stat().st_mtime_ns
    cli(*command)
    assert (broken / "checkpoint-12/trainer_state.json").stat().st_mtime_ns == last
    models.assert_same(load_file(broken / "model.safetensors"), load_file(unbroken / "model.safetensors"))
    assert {path.name for path in broken.iterdir()} == {path.name for path in unbroken.iterdir()}
    assert "--overwrite" in cli(*command, status=1)


@pytest.fixture
def disk_fills_at():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_the_earlier_result(train, disk_fills_at, tmp_path):
    out, recipe = tmp_path / "out", "smollm2-135m/full"
    train(recipe, "training.save_strategy=no")
    before, size = contents(out), (out / "model.safetensors").stat().st_size
    # The weights of the result do not fit; then they do, but a checkpoint's optimizer state does not.
    for limit, saving in ((size // 2, ["training.save_strategy=no"]), (size + 1000, SAVING)):
        disk_fills_at(limit)
        message = train(recipe, "--overwrite", *saving, status=1)
        disk_fills_at(None)
        assert "make room and run the same command again" in message and before.items() <= contents(out).items()
    train(recipe, "--overwrite", *SAVING)


def test_divergence_keeps_the_last_good_checkpoint(train, tmp_path):
    out, recipe = tmp_path / "out", "smollm2-135m/full"
    # Decay of this size multiplies the weights by nearly ten at each step, until they overflow.
    worse = ["training.max_steps=60", "training.weight_decay=1e5", "training.logging_strategy=no"]
    assert "diverged" in train(recipe, *SAVING, *worse, status=1)
    [kept] = out.glob("checkpoint-*")
    assert all(tensor.isfinite().all() for tensor in load_file(kept / "model.safetensors").values())
    assert not (out / "model.safetensors").exists()


def test_an_unfinished_run_is_not_continued_with_other_settings_unasked(train, tmp_path):
    out, recipe = tmp_path / "out", "smollm2-135m/lora"
    train(recipe, *SAVING)
    (out / ".unfinished.json").write_text("{}")
    before = contents(out)
    assert "other settings or data" in train(recipe, *SAVING, status=1)
    assert "would delete" in train(recipe, "--overwrite", f"model.name_or_path={out}/checkpoint-12", status=1)
    assert "not a whole checkpoint" in train(recipe, f"training.resume_from_checkpoint={out}", status=1)
    assert contents(out) == before
    train(recipe, *SAVING, "--overwrite", "training.max_steps=3")
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-3"]


def test_a_failed_push_keeps_the_model_and_no_file_or_log_has_the_token(train, tmp_path, caplog):
    token, out = "hf_" + "s3cret" * 5, tmp_path / "my model"
    keys = ["training.max_steps=2", f"training.output_dir={out}", "training.push_to_hub=true"]
    with hub.in_this_process(tmp_path / "downloads") as server:
        server.is_read_only = True
        errors = train("smollm2-135m/lora", *keys, f"training.hub_token={token}", status=1)
    assert f"run: hf-mhc push '{out}' 'my model'" in errors and token not in errors + caplog.text
    assert (out / "model.safetensors").is_file() and (out / "checkpoint-2/training_args.bin").is_file()
    assert not any(token.encode() in content for content in contents(out).values())
