"""The examples, and the benchmark of other models, at a small size."""

import csv
import re
import runpy
import sys

import pytest
import torch
from transformers import AutoModelForImageClassification, ViTConfig

import hf_mhc
from tests.support import models, processes


@pytest.fixture
def script(monkeypatch):
    def run(path, *arguments):
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        return runpy.run_path(str(processes.ROOT / path), run_name="__main__")

    return run


def test_the_gpt_learns_and_its_weights_load(script, tmp_path, capsys):
    names = script("examples/own_gpt.py", tmp_path / "gpt.pt", "--steps", 3)
    first, last = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))
    assert last < first - 0.5
    ids = names["held_out"][:1, :16]
    again = hf_mhc.retrofit(names["GPT"](), (ids,))
    again.load_state_dict(torch.load(tmp_path / "gpt.pt"))
    models.assert_same(again(ids), names["model"](ids))


def test_the_vit_trains_its_connections_and_reloads(script, tmp_path):
    pytest.importorskip("sklearn")
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 32, "image_size": 32}
    AutoModelForImageClassification.from_config(ViTConfig(**sizes)).save_pretrained(tmp_path / "base")
    names = script("examples/vit_digits.py", tmp_path / "out", "--model", tmp_path / "base", "--steps", 3)
    batch, loaded = (
        names["collate"](names["rows"][:2]),
        AutoModelForImageClassification.from_pretrained(tmp_path / "out"),
    )
    assert hf_mhc.inspect(loaded, batch).summary["movement"] > 1e-4
    models.assert_same(loaded(**batch).logits, names["model"].eval()(**batch).logits)


@pytest.mark.slow
def test_the_benchmark_writes_a_row_for_each_contender(script, tmp_path):
    pytest.importorskip("hyper_connections")
    script("benchmarks/other_models.py", tmp_path / "times.csv", "--tiny", "--rounds", 2, "--modes", "eager")
    rows = list(csv.DictReader((tmp_path / "times.csv").read_text().splitlines()))
    assert [row["contender"] for row in rows] == ["plain", "hf-mhc", "hyper-connections"] * 3
    assert all(float(row["value"]) > 0 for row in rows) and {row["ratio"] for row in rows[::3]} == {"1.000"}
