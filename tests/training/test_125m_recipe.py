import json

import pytest

from hf_mhc.app.recipe import load_recipe
from hf_mhc.app.training import model
from tests.support import data, models, processes

RECIPE = processes.ROOT / "recipes/llama-125m/pretraining.yaml"


def test_the_model_has_about_125_million_parameters():
    skeleton = model.skeleton(load_recipe(RECIPE), models.tokenizer())
    added = sum(each.numel() for each in models.connections(skeleton).values())
    assert skeleton.num_parameters() - added == pytest.approx(125e6, rel=0.03) and 0 < added < 2e6


def test_it_learns_from_a_stream_at_a_tiny_size(cli, plain_folder, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "README.md").write_text("---\nconfigs:\n- {config_name: sample-10BT, data_files: '*.jsonl'}\n---\n")
    data.write(corpus / "rows.jsonl", [f"The tide turned at {hour} bells." for hour in range(100)])
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    keys = {f"model.config.{name}": size for name, size in (sizes | {"vocab_size": models.VOCABULARY}).items()} | {
        "model.tokenizer": plain_folder,
        "data.train": corpus,
        "data.max_length": 16,
        "training.max_tokens": 8 * 2 * 16 * 8,
        "training.gradient_accumulation_steps": 2,
        "training.use_cpu": "true",
        "training.output_dir": tmp_path / "out",
    }
    metrics = json.loads(cli("train", RECIPE, "--json", *(f"{key}={value}" for key, value in keys.items())))
    assert metrics["eval_loss"] < metrics["eval_loss_before"] - 0.1
    assert (tmp_path / "out/checkpoint-8/stream-1-of-1.pt").is_file()
