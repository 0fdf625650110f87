"""A recipe in several real processes, against one process."""

import json
from pathlib import Path

import pytest
import torch

import hf_mhc
from tests.support import data, many_runs, models, processes

pytestmark = pytest.mark.slow

ON_GPUS = torch.cuda.device_count() >= 4
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
NEW = ["model.name_or_path=null", f"model.config={json.dumps(SIZES | {'model_type': 'llama', 'vocab_size': 260})}"]
TIED, MUON = "model.config.tie_word_embeddings=true", "training.optim=muon"
STREAMED = ["data.streaming=true", "data.shuffle_buffer=4"]


@pytest.fixture
def runs(cli, plain_folder, moved_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_mhc.integrations.trainer.muon._product_dtype", lambda _: torch.float32)
    data.write(Path("rows.jsonl"), [f"Row {row} holds {row**3}." for row in range(200)])
    models.save(models.moved(**models.VARIANTS["tables"]), Path("base"))
    values = {
        "model": {"name_or_path": str(moved_folder), "tokenizer": str(plain_folder), "use_mhc": True},
        "data": {"train": "rows.jsonl", "pack": True, "max_length": 16, "max_eval_rows": 2},
        # A large epsilon keeps Adam from magnifying rounding errors in gradients that are near zero.
        "training": {"max_steps": 4, "save_steps": 2, "adam_epsilon": 1e-4, "learning_rate": 1e-3},
    }
    values["training"] |= {"output_dir": "unused", "gradient_accumulation_steps": 2, "disable_tqdm": True}
    Path("recipe.yaml").write_text(json.dumps(values))

    class Runs:
        @staticmethod
        def alone(name, *keys):
            cli("train", "recipe.yaml", *placed(name, {}), "training.use_cpu=true", *keys)

        @staticmethod
        def together(count, *cases):
            variables = {} if ON_GPUS else {"ACCELERATE_BYPASS_DEVICE_MAP": "true", "CUDA_VISIBLE_DEVICES": ""}
            processes.torchrun(count, "-m", many_runs.__name__, "recipe.yaml", *map(json.dumps, cases), **variables)

    return Runs


def placed(name, sizes):
    """A step has 8 sequences."""
    batch = 4 // sizes.get("dp_replicate_size", 1) // sizes.get("dp_shard_size", 1)
    keys = {"output_dir": name, "parallelism_config": json.dumps(sizes), "per_device_train_batch_size": batch}
    return [f"training.{key}={value}" for key, value in keys.items()]


def resuming(name):
    return f"training.resume_from_checkpoint={name}/checkpoint-2"


def assert_same_run(name, expected):
    found, wanted = (hf_mhc.MHCForCausalLM.from_pretrained(each) for each in (name, expected))
    found = found.merge_and_unload() if hasattr(found, "peft_config") else found
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=1e-5, msg=lambda x: f"{name}: {x}")
    found, wanted = (json.loads(Path(each, "metrics.json").read_text()) for each in (name, expected))
    assert found["eval_loss"] == pytest.approx(wanted["eval_loss"], abs=1e-4), name
    assert found["num_input_tokens_seen"] == wanted["num_input_tokens_seen"], name


def test_each_layout_ends_as_one_process_does_and_takes_over_from_another(runs):
    recipes = {
        "streams": [],
        "grouped": ["model.name_or_path=base", MUON],
        "new": [*NEW, TIED, MUON],
        "new-grouped": [*NEW, "model.mhc.connection=grouped"],
        "lora": ["tune=lora"],
    }
    layouts = {
        "replicated": ({"dp_replicate_size": 4}, ["grouped"]),
        "sharded": ({"dp_shard_size": 4}, ["streams", "new", "lora"]),
        "hybrid": ({"dp_replicate_size": 2, "dp_shard_size": 2}, ["grouped", "new"]),
        "tensor": ({"tp_size": 4}, ["new", "new-grouped"]),
        "both": ({"tp_size": 2, "dp_shard_size": 2}, ["streams", "grouped", "new"]),
    }
    for name, keys in recipes.items():
        runs.alone(name, *keys)
    cases = {
        (f"{layout}-{name}", name): [*placed(f"{layout}-{name}", sizes), *recipes[name]]
        for layout, (sizes, names) in layouts.items()
        for name in names
    }
    both = layouts["both"][0]
    cases["from-one", "grouped"] = [*placed("from-one", both), *recipes["grouped"], resuming("grouped")]
    cases["from-hybrid", "new"] = [*placed("from-hybrid", both), *recipes["new"], resuming("hybrid-new")]
    runs.together(4, *cases.values())
    runs.alone("from-both", resuming("both-streams"))
    for name, expected in [*cases, ("from-both", "streams")]:
        assert_same_run(name, expected)


def test_a_stream_goes_on_with_the_same_sequences_in_more_or_fewer_processes(runs):
    runs.alone("one", *STREAMED)
    runs.together(
        2,
        [*placed("two", {"dp_shard_size": 2}), *STREAMED],
        [*placed("more", {"dp_replicate_size": 2}), *STREAMED, resuming("one")],
        [*placed("tensor", {"tp_size": 2}), *STREAMED, resuming("two")],
    )
    runs.alone("fewer", *STREAMED, resuming("two"))
    for name, expected in (("more", "one"), ("tensor", "two"), ("fewer", "two")):
        assert_same_run(name, expected)


def test_context_parallelism_ends_as_one_process_does(runs):
    grouped, sharded = ["model.name_or_path=base", MUON], {"cp_size": 2, "dp_shard_size": 2}
    tensor, new = {"cp_size": 2, "tp_size": 2}, [*NEW, TIED, MUON]
    recipes = {"streams": [], "grouped": grouped, "streamed": STREAMED, "new": new, "lora": ["tune=lora"]}
    for name, keys in recipes.items():
        runs.alone(name, *keys)
    cases = {
        "context": ("streams", {"cp_size": 4}, "training.eval_strategy=steps", "training.eval_steps=4"),
        "context-streamed": ("streamed", {"cp_size": 4}),
        "context-lora": ("lora", sharded),
        "sharded": ("grouped", sharded),
        "replicated": ("new", {"cp_size": 2, "dp_replicate_size": 2}),
        "tensor": ("streams", tensor),
        "tensor-new": ("new", tensor),
        "tensor-resumed": ("grouped", tensor, resuming("sharded")),
    }
    runs.together(4, *([*placed(name, sizes), *recipes[like], *keys] for name, (like, sizes, *keys) in cases.items()))
    for name, (like, *_) in cases.items():
        assert_same_run(name, like)
    logged = json.loads(Path("context/checkpoint-4/trainer_state.json").read_text())["log_history"][-1]["eval_loss"]
    assert logged == pytest.approx(json.loads(Path("streams/metrics.json").read_text())["eval_loss"], abs=1e-4)


@pytest.mark.skipif(ON_GPUS and torch.cuda.device_count() < 8, reason="needs eight GPUs, or none")
def test_data_context_and_tensor_parallelism_together_end_as_one_process_does(runs):
    sizes = {"dp_shard_size": 2, "cp_size": 2, "tp_size": 2}
    recipes = {"streams": [], "grouped": ["model.name_or_path=base", MUON]}
    for name, keys in recipes.items():
        runs.alone(name, *keys)
    runs.together(8, *([*placed(f"all-{name}", sizes), *keys] for name, keys in recipes.items()))
    for name in recipes:
        assert_same_run(f"all-{name}", name)
