"""Measure what `fuse` saves in one layer of each model that has hyper-connections of its own.

The layer has its real width and random weights, and its sublayers do nothing.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from benchmarks import tables
from hf_mhc.app.bench import Settings, native

# Transformers' default configs of these types have the real models' sizes.
TYPES = ("deepseek_v4", "glm5_next", "hy_v4", "qwen4")


def measure(tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    """Yield the rows of each model type."""
    for model_type in TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            AutoConfig.for_model(model_type).save_pretrained(scratch)
            settings = Settings(str(Path(scratch, "config.json")), torch.device("cpu"), tokens=tokens, rounds=rounds)
            yield from tables.rows(native.connections(settings), model=model_type)


if __name__ == "__main__":
    parser = tables.parser(__doc__, rounds=9)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    tables.write_rows(measure(args.tokens, args.rounds), args.out)
