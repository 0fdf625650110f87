"""Time whole steps against the plain model where the host's work shows most, and print a table as CSV.

The part `stub` takes the Triton backend as far as a driver that does nothing, on a model so narrow that its arithmetic
is nothing too. The other parts run the CPU kernels. Each part has an ordinary process of its own, with the default
allocator, in which the contenders take turns.
"""

import argparse
import dataclasses
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas
import torch
from transformers import LlamaConfig

from hf_mhc.app.bench import Figure, Settings
from hf_mhc.app.bench.model import decoding, training_step

PARTS = ("stub", "width-16", "width-128", "model")
VARIANTS = {"four streams": {}, "grouped": {"connection": "grouped"}}
_LAYERS = 24  # Enough that little of a step lies outside the layers.


def measure(part: str, model: str, rounds: int, threads: int) -> list[Figure]:
    """Return one part's figures. It may change the process for good."""
    torch.set_num_threads(threads)
    settings = Settings(model, torch.device("cpu"), new_tokens=1, rounds=rounds, variants=VARIANTS)
    if part == "model":
        settings = dataclasses.replace(settings, variants={"four streams": {}})
        return training_step(settings) + decoding(dataclasses.replace(settings, turns=15))
    with tempfile.TemporaryDirectory() as folder:
        settings = dataclasses.replace(settings, model=_llama(128 if part == "width-128" else 16, Path(folder)))
        if part == "width-128":
            return training_step(dataclasses.replace(settings, turns=3))
        if part == "stub":
            from benchmarks.stub_driver import StubDriver

            StubDriver()
            torch.set_flush_denormal(True)  # What no kernel has written may hold numbers that are slow to multiply.
        # With more than 16 tokens, the Triton backend launches what it does for any large batch.
        training = dataclasses.replace(settings, tokens=20, turns=9)
        return training_step(training) + decoding(dataclasses.replace(settings, turns=31))


def _llama(width: int, folder: Path) -> str:
    """Write the config of a narrow Llama, and return its path."""
    path, heads = folder / "llama.json", max(2, width // 32)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 8 * width}
    LlamaConfig(num_hidden_layers=_LAYERS, num_attention_heads=heads, **sizes).to_json_file(path)
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a checkpoint, or a config's JSON file")
    parser.add_argument("--rounds", type=int, default=5, help="2 or more")
    parser.add_argument("--threads", type=int, default=1)
    args, rows = parser.parse_args(), []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for part in args.only:
            for figure in processes.submit(measure, part, args.model, args.rounds, args.threads).result():
                in_a_layer = None if part == "model" else 1e3 * figure.value / _LAYERS
                rows.append({"part": part, **figure._asdict(), "microseconds_a_layer": in_a_layer})
    pandas.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.3f")


if __name__ == "__main__":
    main()
