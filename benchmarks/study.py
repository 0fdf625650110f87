"""Run the comparisons of docs/results.md, and gather their figures. It resumes where it was stopped."""

import argparse
import shutil
from pathlib import Path

import pandas

from hf_mhc.app.comparison.job import compare
from hf_mhc.app.comparison.plan import load_plan

STUDIES = ("tuning", "gsm8k", "wikitext", "long", "360m", "bf16", "from-scratch")
DATA = Path("out/study/data")
# An article begins after this line.
WIKITEXT_TRAINING_LINES = 2975


def write_data(gsm8k: Path, wikitext: Path) -> None:
    def lines(path: Path) -> list[bytes]:
        return path.read_bytes().splitlines(keepends=True)

    parts = {
        "gsm8k-train.jsonl": lines(gsm8k / "train.jsonl")[:3000],
        "gsm8k-test.jsonl": lines(gsm8k / "test.jsonl")[:500],
        "wikitext-train.txt": lines(wikitext)[:WIKITEXT_TRAINING_LINES],
        # Every tenth line, so that a short text covers all the remaining articles.
        "wikitext-test.txt": lines(wikitext)[WIKITEXT_TRAINING_LINES + 4 :: 10],
    }
    DATA.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        (DATA / name).write_bytes(b"".join(part))


def figures(folder: Path) -> pandas.DataFrame:
    """Time and memory are left to the benchmarks, which interleave their contenders."""
    runs = pandas.read_csv(folder / "runs.csv", index_col=["method", "seed"]).drop(columns=["seconds", "peak_mib"])
    largest = pandas.read_csv(folder / "curves.csv").groupby(["method", "seed"]).max()
    return runs.join(largest.filter(["grad_norm", "gain"]).add_prefix("largest_"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("wikitext", type=Path, help="WikiText-2's word-level valid.txt")
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    args, runs = parser.parse_args(), {}
    write_data(args.gsm8k, args.wikitext)
    for study in STUDIES:
        plan = load_plan(Path(f"recipes/study/{study}.yaml"))
        print(compare(plan).to_string(index=False, float_format="{:.4f}".format))
        runs[study] = figures(plan.folder)
    pandas.concat(runs, names=["study"]).to_csv(args.out / "study.csv", float_format="%.4f")
    shutil.copyfile("out/study/from-scratch/curves.png", args.out / "from-scratch.png")
