"""What reading a corpus costs: `python -m benchmarks.data_scale FILE.csv`. For Linux.

The corpus is made of paragraphs of Python's own manual, in a random order. Each figure comes from a fresh process.
"""

import csv
import gzip
import json
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
SMALL, LARGE = 20, 200  # MB, before compression
ROUNDS = 2
MODEL = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_corpus(path: Path, megabytes: int) -> None:
    paragraphs, draws, size = "\n\n".join(topics.values()).split("\n\n"), random.Random(0), 0
    with gzip.open(path, "wt", compresslevel=1) as file:
        while size < megabytes * 10**6:
            size += file.write(json.dumps({"text": "\n\n".join(draws.choices(paragraphs, k=20))}) + "\n")


def recipe(path: Path, streaming: bool) -> Any:
    from hf_mhc.app.recipe import Recipe

    return Recipe(
        model={"config": MODEL | {"intermediate_size": 64}, "tokenizer": TOKENIZER},
        data={"train": str(path), "pack": True, "streaming": streaming, "max_eval_rows": 2},
        training={"output_dir": f"{os.environ['HF_DATASETS_CACHE']}/run", "max_steps": 1, "disable_tqdm": True},
    )


def tokenizer_alone(path: Path) -> dict[str, float]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    with gzip.open(path, "rt") as file:
        texts = [json.loads(line)["text"] for line in file]
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        tokenizer(texts[first : first + 1000], verbose=False)
    return {"seconds": time.perf_counter() - start}


def read_whole(path: Path) -> dict[str, float]:
    from hf_mhc.app.training import data, run

    args = run.arguments(whole := recipe(path, streaming=False))
    start = time.perf_counter()
    data.Data(whole, args)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def first_streamed_step(path: Path) -> dict[str, float]:
    """A whole run of one step, with its imports."""
    start = time.perf_counter()
    from hf_mhc.app.training import job

    job.train(recipe(path, streaming=True))
    return {"seconds": time.perf_counter() - start}


def in_fresh_process(job: Callable[[Path], dict[str, float]], path: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        os.environ["HF_DATASETS_CACHE"] = cache
        return pool.submit(job, path).result()


def main(out: Path) -> None:
    jobs = [(tokenizer_alone, LARGE), (read_whole, LARGE), (read_whole, SMALL)]
    jobs += [(first_streamed_step, LARGE), (first_streamed_step, SMALL)]
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder, f"{size}.jsonl.gz") for size in (SMALL, LARGE)}
        for size, path in paths.items():
            write_corpus(path, size)
        rounds = [[in_fresh_process(job, paths[size]) for job, size in jobs] for _ in range(ROUNDS)]
    ratios = {
        f"time to read and tokenize {LARGE} MB, against the tokenizer alone": (1, 0, "seconds"),
        f"peak memory at {LARGE} MB, against {SMALL} MB": (1, 2, "peak_mib"),
        f"time to a streamed run's first step at {LARGE} MB, against {SMALL} MB": (3, 4, "seconds"),
    }
    with out.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["figure", "ratio", "lowest", "highest", "unit", "value", "against"])
        for name, (own, other, unit) in ratios.items():
            each = [figures[own][unit] / figures[other][unit] for figures in rounds]
            values = [statistics.mean(figures[index][unit] for figures in rounds) for index in (own, other)]
            spread = [round(summary(each), 3) for summary in (statistics.median, min, max)]
            writer.writerow([name, *spread, unit, *(round(value, 1) for value in values)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
