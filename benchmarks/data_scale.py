"""Time and memory of reading, splitting and tokenising 100,000 and 1,000,000 rows. For Linux."""

import json
import re
import tempfile
import threading
import time
from pathlib import Path

import datasets
from transformers import AutoTokenizer

from hf_mhc.app.recipe import DataSection
from hf_mhc.app.training import data

LINES = (Path(__file__).parents[1] / "recipes/data/harbour-log-train.txt").read_text(encoding="utf-8").splitlines()


def own_mib() -> float:
    """Without the pages of mapped files, which the system takes back at will."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def watch(samples: list[float]) -> None:
    while True:
        samples.append(own_mib())
        time.sleep(0.1)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    tokenizer, samples = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M"), [own_mib()]
    threading.Thread(target=watch, args=(samples,), daemon=True).start()
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            datasets.config.HF_DATASETS_CACHE, path = Path(folder), Path(folder, "rows.jsonl")
            with path.open("w") as file:
                file.writelines(json.dumps({"text": f"{i}. {LINES[i % len(LINES)]}"}) + "\n" for i in range(rows))
            start = time.perf_counter()
            for split in data.load_splits(DataSection(train=str(path))):
                data.tokenize(split, tokenizer, 512)
            seconds, size, added = time.perf_counter() - start, path.stat().st_size / 2**20, max(samples) - samples[0]
            print(f"{rows:,} rows, {size:.0f} MiB: {seconds:.1f} s, and at most {added:.0f} MiB more memory")
