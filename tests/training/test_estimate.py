"""What a lab learns before it launches, and the parts of a large run that one process can show."""

import gzip
import itertools
import json
from pathlib import Path

import pandas
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import TrainingArguments

from hf_mhc.app.bench.measure import peak_bytes
from hf_mhc.app.cluster import corpus_size
from hf_mhc.app.cluster.sharded_stream import ShardedStream
from hf_mhc.app.recipe import load_recipe
from hf_mhc.app.training.run import Run, arguments
from tests.support import data, models, processes

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4}
EXPERTS = ["model.config.model_type=mixtral", "model.config.num_local_experts=4", "model.config.num_key_value_heads=4"]
ROWS = [f"Row {row} holds {row**3}." for row in range(3000)]


@pytest.fixture
def preview(cli, plain_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {
        "model": {"config": {"model_type": "llama", **SIZES}, "tokenizer": str(plain_folder), "use_mhc": True},
        "data": {"train": str(data.write(Path("rows.jsonl"), ROWS)), "pack": True, "max_length": 64},
        "training": {"output_dir": "out", "max_steps": 2, "per_device_train_batch_size": 4, "use_cpu": True},
    }
    values["data"]["max_eval_rows"] = 2
    Path("recipe.yaml").write_text(json.dumps(values))
    return lambda *keys: json.loads(cli("preview", "recipe.yaml", "--json", *keys))


def run_of(*keys):
    recipe = load_recipe(Path("recipe.yaml"), keys)
    return Run(recipe, arguments(recipe))


@pytest.mark.parametrize(
    "keys",
    [
        [],
        ["training.optim=muon", "training.gradient_accumulation_steps=2", "model.mhc.connection=grouped"],
        ["model.config.hidden_size=256", "training.per_device_train_batch_size=1", "model.mhc.checkpoint=true"],
    ],
    ids=["streams", "grouped with Muon", "mostly weights"],
)
def test_the_memory_is_within_15_per_cent_of_a_run(keys, preview):
    found, keys = preview(*keys), [*keys, "training.save_strategy=no"]
    measured = peak_bytes(lambda: run_of(*keys).train(), torch.device("cpu"))
    assert found["mib_a_device"] * 2**20 == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("keys", [[], ["model.mhc.boundary=tables", "model.config.vocab_size=8000"]])
def test_the_streams_share_is_what_the_plain_model_does_not_need(keys, preview):
    found, plain = preview(*keys), preview(*keys, "model.use_mhc=false")
    added = found["mib_a_device"] - plain["mib_a_device"]
    assert found["mib_of_that_for_the_streams"] == pytest.approx(added, abs=0.11)  # Each is rounded to a tenth.
    # A parameter and its two moments take 12 bytes.
    assert added > 12 * found["connection_parameters"] / 2**20


def test_the_streams_share_on_a_frozen_base_holds_no_state_for_the_base(preview, plain_folder):
    base = [f"model={{name_or_path: {plain_folder}, use_mhc: true}}", "model.mhc.boundary=tables"]
    with_lora, plain = (preview(*base, "tune=lora", f"model.use_mhc={each}") for each in ("true", "false"))
    added = with_lora["mib_a_device"] - plain["mib_a_device"]
    assert with_lora["mib_of_that_for_the_streams"] == pytest.approx(added, abs=0.11)
    alone = preview(*base, "tune=connections")
    assert alone["mib_of_that_for_the_streams"] > 12 * alone["connection_parameters"] / 2**20


def test_the_memory_with_lora_is_within_15_per_cent_of_a_run(preview):
    base = models.save(models.plain(**SIZES), Path("base"))
    keys = [f"model={{name_or_path: {base}, use_mhc: true}}", "tune=lora"]
    found = preview(*keys)
    measured = peak_bytes(lambda: run_of(*keys, "training.save_strategy=no").train(), torch.device("cpu"))
    assert found["mib_a_device"] * 2**20 == pytest.approx(measured, rel=0.15)


def test_the_flops_are_those_that_pytorch_counts(preview):
    keys = ["model.use_mhc=false", *EXPERTS]
    model, ids = run_of(*keys).model, torch.arange(64)[None]
    model.set_attn_implementation("eager"), model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    masked = 6 * 3 * 64 * 64  # Eager attention also computes what its mask hides.
    assert preview(*keys)["flops_a_token"] + masked == pytest.approx(counter.get_total_flops() / 64, rel=0.01)


@pytest.mark.parametrize("name", ["rows.jsonl", "parts/*.gz", "rows.parquet"])
def test_the_passes_over_a_stream_are_estimated(name, preview, monkeypatch):
    rows = [f"{hash((row, 1)) % 10**15:015}" for row in range(60_000)]
    if name == "rows.parquet":
        pandas.DataFrame({"text": rows}).to_parquet(name)
    elif name == "rows.jsonl":
        data.write(Path(name), rows)
    else:
        Path("parts").mkdir()
        for part in range(12):
            Path(f"parts/{part}.txt.gz").write_bytes(gzip.compress("\n".join(rows[part::12]).encode()))
    monkeypatch.setattr(corpus_size, "_MOST_READ", 400_000)
    monkeypatch.setattr(corpus_size, "_MOST_ENCODED", 2000)
    budget = ["training.max_steps=null", f"training.max_tokens={10 * 16 * len(rows)}", "model.use_mhc=false"]
    found = preview(f"data.train={name}", "data.streaming=true", "data.shuffle_buffer=2", *budget)
    assert found["passes_over_the_data"] == pytest.approx(10, rel=0.05)


def test_the_recipe_for_two_machines(cli, plain_folder):
    keys = ["data.train=recipes/data/harbour-log-train.txt", f"model.tokenizer={plain_folder}", "data.shuffle_buffer=2"]
    shown = cli("preview", "recipes/llama-1b/pretraining.yaml", *keys, "training.use_cpu=true", "--rows", 1)
    found = dict(line.split(": ") for line in shown.splitlines()[3:] if ": " in line)
    parameters, memory = (float(found[name].replace(",", "")) for name in ("parameters", "mib a device"))
    assert (found["devices"], found["tokens a step"]) == ("16", "1,048,576") and "The run repeats its data" in shown
    assert parameters == pytest.approx(1e9, rel=0.03) and memory < 70 * 1024
    assert "num_processes: 16" in (processes.ROOT / "recipes/launch/two-machines.yaml").read_text()


def test_another_number_of_processes_is_refused(preview, cli):
    assert "multiply to 2" in cli("train", "recipe.yaml", "training.parallelism_config.dp_shard_size=2", status=1)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3), (2, 3), (3, 2)])
def test_other_processes_go_on_with_the_same_sequences(before, after, plain_folder, tmp_path):
    found = data.of_recipe(plain_folder, train=data.write(tmp_path / "a.jsonl", ROWS), streaming=True, shuffle_buffer=5)

    def lanes(count, earlier=None):
        kinds = (type("Own", (TrainingArguments,), {"process_index": at, "world_size": count}) for at in range(count))
        return [
            ShardedStream(found.open_shard, kind(per_device_train_batch_size=6 // count, use_cpu=True), earlier)
            for kind in kinds
        ]

    def steps(group):
        rows = [iter(each) for each in group]
        return [data.shown(row) for _ in range(4) for each in rows for row in itertools.islice(each, 6 // len(group))]

    steps(first := lanes(before))
    for each in first:
        each.save(tmp_path)
    for each in (second := lanes(after, tmp_path)):
        each.restore(tmp_path, False)
    assert steps(second) == steps(first)


def test_experts_from_scratch_are_balanced_alike_in_any_batches_and_resume(preview, cli):
    def router(folder, *keys):
        sgd = ["training.optim=sgd", "training.learning_rate=0.1", "training.max_grad_norm=0", "training.save_steps=1"]
        common = [*EXPERTS, *sgd, "model.use_mhc=false", "data.train=same.jsonl", "data.pack=false"]
        cli(
            "train",
            "recipe.yaml",
            *common,
            "model.config.router_aux_loss_coef=1.0",
            f"training.output_dir={folder}",
            *keys,
        )
        return next(
            value for name, value in sorted(load_file(f"{folder}/model.safetensors").items()) if "gate." in name
        )

    data.write(Path("same.jsonl"), ROWS[:1] * 20)
    whole = router("whole")
    models.assert_near(
        router("halves", "training.per_device_train_batch_size=2", "training.gradient_accumulation_steps=2"), whole
    )
    assert (router("without", "model.config.output_router_logits=false") - whole).abs().max() > 1e-3
    assert router("resumed", "training.resume_from_checkpoint=whole/checkpoint-1").equal(whole)
    assert not json.loads(Path("whole/config.json").read_text())["output_router_logits"]
