"""The benchmarks run and count correctly. No test here judges a time."""

import json

import pytest
import torch

from hf_mhc import cli
from hf_mhc.app.bench import measure
from tests.support import models

CPU = torch.device("cpu")


@pytest.mark.parametrize("extra", [[], ["--lora", "--dtype", "bfloat16"]])
def test_the_command_reports_every_measure(extra, tmp_path, capsys):
    models.config().to_json_file(tmp_path / "tiny.json")
    sizes = ["--tokens", "8", "--memory-tokens", "16", "--rounds", "2"]
    assert cli.main(["bench", str(tmp_path / "tiny.json"), "--json", *sizes, *extra]) == 0
    figures = json.loads(capsys.readouterr().out)
    compared = {figure["measure"] for figure in figures if figure["contender"] == "plain"}
    assert compared == {"training step", "prefill", "decoding 16 tokens", "training memory", "checkpointed memory"}
    assert all(
        figure["value"] > 0 and figure["ratio_low"] <= figure["ratio"] <= figure["ratio_high"] for figure in figures
    )


def test_contenders_take_turns_in_a_turning_order():
    order = []
    measure.race("any", {name: lambda name=name: order.append(name) for name in "ab"}, 2, CPU)
    assert "".join(order) == "abbaabba"


def test_peak_bytes_counts_what_is_held_at_once():
    def work():
        torch.empty(3000, dtype=torch.uint8)
        return [torch.empty(2000, dtype=torch.uint8) for _ in range(2)]

    assert measure.peak_bytes(work, CPU) == 4000
