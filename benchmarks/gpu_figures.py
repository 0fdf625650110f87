"""Measure on a GPU, with random weights in bf16, and write the figures to the CSV file that is named."""

import dataclasses
import sys
from pathlib import Path

import pandas
import torch

from benchmarks.peers import peers
from hf_mhc.app.bench import BENCHMARKS, Figure, Settings
from hf_mhc.app.bench.sublayer import sublayer

CONFIGS = Path(__file__).parent


def measure(device: torch.device, model: Path, wide_model: Path, tokens: int) -> list[Figure]:
    """Whole-model figures for `model`, and those of one sublayer at the width of `wide_model`."""
    whole = Settings(str(model), device, torch.bfloat16, tokens=tokens, batch_size=4, memory_tokens=tokens, rounds=9)
    figures = [figure for name in ("train", "prefill", "decode", "memory") for figure in BENCHMARKS[name](whole)]
    return figures + sublayer(dataclasses.replace(whole, model=str(wide_model), with_reference=True), peers(device))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pandas.DataFrame(measure(torch.device("cuda"), CONFIGS / "llama-1b.json", CONFIGS / "llama-7b.json", 2048))
    table.assign(device=torch.cuda.get_device_name()).to_csv(path, index=False, float_format="%.3f")
    print(table.to_string(index=False))
