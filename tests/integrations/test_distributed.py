"""Two real processes under the shipped launch configs, against one process."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from hf_mhc import MHCForCausalLM
from hf_mhc.cli import main
from tests.support import models, processes

ON_GPUS = torch.cuda.device_count() > 1
ENGINES = ["ddp", "fsdp2", "zero2", "zero3"]


def recipe(folder, base, tune):
    # With one length, DeepSpeed's mean over processes is the mean over tokens.
    (folder / "text.txt").write_text("".join(f"Row {row:02} holds {row * 37 % 100:02}.\n" for row in range(16)))
    values = {
        "model": {"name_or_path": str(base), "use_mhc": True},
        "data": {"train": str(folder / "text.txt"), "eval": str(folder / "text.txt")},
        "tune": tune,
        # A large epsilon keeps Adam from magnifying rounding errors in gradients that are near zero.
        "training": {"max_steps": 4, "adam_epsilon": 1e-4, "optim": "adamw_torch", "save_steps": 2},
    }
    (folder / "recipe.yaml").write_text(json.dumps(values))
    return ["train", str(folder / "recipe.yaml"), "--traceback"]


def on_one_process(command, folder):
    settings = ["training.per_device_train_batch_size=16", "training.use_cpu=true"]
    assert main([*command, f"training.output_dir={folder}", *settings]) == 0
    return folder


def on_two_processes(engine, command, folder):
    config = processes.ROOT / "recipes/launch" / f"{engine}.yaml"
    launcher = ["-m", "accelerate.commands.launch", "--config_file", config]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", processes.free_port()]
    program = ["-m", "hf_mhc" if ON_GPUS else "tests.support.launch_on_cpu"]
    settings = [f"training.output_dir={folder}", "training.per_device_train_batch_size=8"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    variables |= {} if ON_GPUS else {"DS_ACCELERATOR": "cpu", "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
    processes.run(sys.executable, *launcher, *address, *program, *command, *settings, **variables)
    return folder


def weights(folder):
    model = MHCForCausalLM.from_pretrained(folder)
    return (model.merge_and_unload() if hasattr(model, "peft_config") else model).state_dict()


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.mark.parametrize(
    ("engine", "base", "tune"),
    [
        pytest.param(engine, base, tune, marks=[] if (engine, tune) == ("fsdp2", "lora") else [pytest.mark.slow])
        for engine in ENGINES
        for base, tune in (("moved_folder", "full"), ("plain_folder", "connections"), ("moved_folder", "lora"))
        if (engine, tune) != ("ddp", "full")
    ],
)
def test_two_processes_match_one(engine, base, tune, request, tmp_path):
    base = request.getfixturevalue(base)
    command = recipe(tmp_path, base, tune)
    two, one = on_two_processes(engine, command, tmp_path / "two"), on_one_process(command, tmp_path / "one")
    start, expected = weights(base), weights(one)
    assert max((expected[key] - start[key]).abs().max() for key in start if "phi" in key) > 1e-3
    torch.testing.assert_close(weights(two), expected, rtol=0, atol=1e-5)
    for name in ("eval_loss_before", "eval_loss"):
        assert metrics(two)[name] == pytest.approx(metrics(one)[name], abs=1e-4)


def test_ddp_fine_tunes_every_weight_as_one_process_does_and_resumes_to_the_bit(moved_folder, tmp_path):
    command = recipe(tmp_path, moved_folder, "full")
    two, one = on_two_processes("ddp", command, tmp_path / "two"), on_one_process(command, tmp_path / "one")
    start, expected = weights(moved_folder), weights(one)
    assert not any(torch.equal(expected[key], start[key]) for key in start if "proj" in key)
    assert max((expected[key] - start[key]).abs().max() for key in start if "phi" in key) > 1e-3
    torch.testing.assert_close(weights(two), expected, rtol=0, atol=1e-5)
    for name in ("eval_loss_before", "eval_loss"):
        assert metrics(two)[name] == pytest.approx(metrics(one)[name], abs=1e-4)

    resume = f"training.resume_from_checkpoint={two / 'checkpoint-2'}"
    resumed = on_two_processes("ddp", [*command, resume], tmp_path / "resumed")
    assert not (resumed / "checkpoint-2").exists(), "The run began again from its first step."
    models.assert_same(weights(resumed), weights(two))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
@pytest.mark.parametrize("options", ["connection=history", "boundary=learned", "connection=grouped boundary=tables"])
def test_other_connections_shard_too(engine, options, plain_folder, tmp_path):
    command = [*recipe(tmp_path, plain_folder, "full"), *(f"model.mhc.{each}" for each in options.split())]
    command += ["diagnostics=true"] + ["temperature_schedule.start=2"] * ("grouped" not in options)
    two, one = on_two_processes(engine, command, tmp_path / "two"), on_one_process(command, tmp_path / "one")
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_in_bf16_the_connections_learn_and_a_run_resumes(engine, moved_folder, tmp_path):
    command = [*recipe(tmp_path, moved_folder, "connections"), "model.dtype=bfloat16", "training.bf16=true"]
    unbroken = on_two_processes(engine, command, tmp_path / "unbroken")
    assert metrics(unbroken)["eval_loss"] < metrics(unbroken)["eval_loss_before"] - 0.05
    bias = load_file(unbroken / "model.safetensors")["model.layers.1.ffn_hc.bias"]
    assert torch.equal(bias, bias.bfloat16().to(bias.dtype)) == (engine == "zero2")

    resume = f"training.resume_from_checkpoint={unbroken / 'checkpoint-2'}"
    models.assert_same(weights(on_two_processes(engine, [*command, resume], tmp_path / "resumed")), weights(unbroken))


@pytest.mark.slow
def test_fsdp2_with_its_own_checkpointing_in_bf16_learns_what_it_does_without(moved_folder, tmp_path):
    command = [*recipe(tmp_path, moved_folder, "full"), "training.bf16=true"]
    expected = weights(on_two_processes("fsdp2", command, tmp_path / "without"))
    config = (processes.ROOT / "recipes/launch/fsdp2.yaml").read_text() + "  fsdp_activation_checkpointing: true\n"
    (tmp_path / "checkpointed.yaml").write_text(config)
    models.assert_same(weights(on_two_processes(tmp_path / "checkpointed", command, tmp_path / "with")), expected)


@pytest.mark.slow
def test_two_processes_share_a_stream_and_resume_it_to_the_bit(plain_folder, tmp_path):
    command = [*recipe(tmp_path, plain_folder, "full"), "data.streaming=true", "data.shuffle_buffer=4"]
    whole = on_two_processes("ddp", command, tmp_path / "whole")
    resume = f"training.resume_from_checkpoint={whole / 'checkpoint-2'}"
    models.assert_same(weights(on_two_processes("ddp", [*command, resume], tmp_path / "resumed")), weights(whole))
