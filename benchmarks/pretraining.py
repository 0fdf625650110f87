"""Run the pretraining study of docs/results.md with `hf-mhc compare`, and gather its figures. It resumes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pandas

from benchmarks import held_gates, probes, texts

FOLDER = Path("out/study")
RECIPE = "recipes/study/pretraining.yaml"
_CONTROLS = ["default", "one stream", "fixed gates"]
# Each comparison, with the recipe's methods that it leaves out to save time.
STUDIES = {
    "code/comparison": [],
    "prose/comparison": ["default", "fixed gates"],
    "wikitext/comparison": _CONTROLS,
    "code/twice": ["one stream", "fixed gates"],
    "prose/twice": _CONTROLS,
    "code/write-gates": [],
}

_TIED = {"model.mhc.enabled": False, "model.config.intermediate_size": 320}
_UNTIED = _TIED | {"model.config.intermediate_size": 288, "model.config.tie_word_embeddings": False}
# The learning rates that are tried for the plain model on each text.
RATES = {"code": (4e-3, 8e-3, 1.6e-2), "prose": (1.6e-2, 3.2e-2, 6.4e-2), "wikitext": (8e-3, 1.6e-2, 3.2e-2)}


def compare(study: str, recipe: str, changes: dict[str, object]) -> None:
    """Run one comparison on one thread, on the text that the study's name begins with."""
    text = (FOLDER / study).parent
    paths = {
        "data.train": text / "train.jsonl",
        "data.eval": text / "test.jsonl",
        "training.output_dir": FOLDER / study,
    }
    overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in (paths | changes).items()]
    command = [sys.executable, "-m", "hf_mhc", "compare", recipe, *overrides, "--plugin", held_gates.__file__]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def best_baseline(text: str) -> dict[str, object]:
    """Return the settings of the plain model with the lowest loss on the tuning text, with a seed of its own."""
    # These all have as many parameters as the model with connections.
    baselines = {f"tied, {rate}": _TIED | {"training.learning_rate": rate} for rate in RATES[text]}
    middle_rate = statistics.median_low(RATES[text])
    baselines[f"untied, {middle_rate}"] = _UNTIED | {"training.learning_rate": middle_rate}
    study = f"{text}/tuning"
    changes = {"data.eval": FOLDER / text / "tuning.jsonl", "compare.seeds": [9], "compare.methods": baselines}
    compare(study, RECIPE, changes)
    return baselines[pandas.read_csv(FOLDER / study / "table.csv", index_col="method").eval_loss.idxmin()]


def run(study: str) -> None:
    """Run one of `STUDIES`. The methods with connections take the plain model's rate, and get no tuning."""
    text, name = study.split("/")
    if name == "write-gates":
        compare(study, "recipes/study/write-gates.yaml", {})
        return
    baseline = best_baseline(text)
    changes = {"compare.methods.plain": baseline, "training.learning_rate": baseline["training.learning_rate"]}
    changes |= {f"compare.methods.{method}": None for method in STUDIES[study]}
    if name == "twice":
        changes |= {"training.max_steps": 2400}
    else:
        changes |= {"compare.timed_steps": 40, "compare.equal_time": True}
    compare(study, RECIPE, changes)


def gather(out: Path) -> None:
    """Write the table of each finished comparison, and each run's figures with what its model shows when probed.

    The rows that `out` has for other comparisons are kept, so the study can be run in parts.
    """
    folders = {str(path.parent.relative_to(FOLDER)): path.parent for path in sorted(FOLDER.glob("*/*/table.csv"))}
    tables = {study: pandas.read_csv(folder / "table.csv") for study, folder in folders.items()}
    runs = {study: probes.of_runs(folder) for study, folder in folders.items()}
    for name, parts in (("pretraining", tables), ("pretraining-runs", runs)):
        table = pandas.concat(parts, names=["study"]).reset_index("study")
        # Only the first comparison on each text has interleaved times. Other work may have slowed the rest.
        table["seconds"] = table.seconds.where(table.study.str.endswith("/comparison"))
        table = table.drop(columns=["peak_mib", "model"], errors="ignore")
        if (path := out / f"{name}.csv").is_file():
            earlier = pandas.read_csv(path)
            table = pandas.concat([table, earlier[~earlier.study.isin(parts)]])
        table.sort_values("study", kind="stable").to_csv(path, index=False, float_format="%.6g")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("wikitext", type=Path, help="WikiText-2's word-level valid.txt")
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    parser.add_argument("--only", nargs="*", choices=STUDIES, default=STUDIES, help="the comparisons to run")
    args = parser.parse_args()
    if not (FOLDER / "wikitext/test.jsonl").is_file():
        texts.write_code(FOLDER / "code")
        texts.write_gsm8k(args.gsm8k, FOLDER / "prose")
        texts.write_wikitext(args.wikitext, FOLDER / "wikitext")
    for study in args.only:
        run(study)
    gather(args.out)


if __name__ == "__main__":
    main()
