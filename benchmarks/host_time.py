"""Time whole steps of a very narrow Llama, where the host's Python takes all the time, against the plain model.

The part `stub` runs the Triton backend through Triton's real launcher, against a CUDA driver that does nothing. It
needs Linux and gcc, and no GPU. The parts `width-16` and `width-128` run the CPU kernels. Each part has a process of
its own with one thread, in which the contenders are interleaved.
"""

import dataclasses
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from benchmarks import tables
from hf_mhc.app.bench import Figure, Settings
from hf_mhc.app.bench.model import decoding, training_step

PARTS = ("stub", "width-16", "width-128")
VARIANTS = {"four streams": {}, "grouped": {"connection": "grouped"}}
_LAYERS = 24  # With this many, little of a step lies outside the layers.


def measure(part: str, rounds: int) -> list[dict[str, Any]]:
    """Return one part's rows. The part `stub` changes the process for good, so call this in a process of its own."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        config = _write_config(128 if part == "width-128" else 16, Path(folder))
        settings = Settings(config, torch.device("cpu"), new_tokens=1, rounds=rounds, variants=VARIANTS)
        rows = tables.rows(_figures(part, settings), part=part)
    return [row | {"microseconds_a_layer": 1e3 * row["value"] / _LAYERS} for row in rows]


def _figures(part: str, settings: Settings) -> list[Figure]:
    if part == "width-128":
        return training_step(dataclasses.replace(settings, repeats=3))
    if part == "stub":
        from benchmarks.stub_driver import StubDriver

        StubDriver()
        # No kernel runs, so the results are uninitialised memory, whose denormal numbers would be slow to multiply.
        torch.set_flush_denormal(True)
    # With more than 16 tokens, the Triton backend launches the same kernels as for any large batch.
    training = dataclasses.replace(settings, tokens=20, repeats=9)
    return training_step(training) + decoding(dataclasses.replace(settings, repeats=31))


def _write_config(width: int, folder: Path) -> str:
    """Write the config of a narrow Llama, and return its path."""
    path = folder / "llama.json"
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 8 * width}
    LlamaConfig(num_hidden_layers=_LAYERS, num_attention_heads=max(2, width // 32), **sizes).to_json_file(path)
    return str(path)


def measure_parts(parts: Sequence[str], rounds: int) -> Iterator[dict[str, Any]]:
    """Yield the rows of each part, from a new process for each."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for part in parts:
            yield from processes.submit(measure, part, rounds).result()


if __name__ == "__main__":
    parser = tables.parser(__doc__, rounds=5)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    args = parser.parse_args()
    tables.write_rows(measure_parts(args.only, args.rounds), args.out)
