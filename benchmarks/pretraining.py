"""Run the pretraining study of docs/results.md with `hf-mhc compare`, and gather its figures. It resumes."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas

from benchmarks import held_gates, probes, texts
from hf_mhc.app.comparison import equal_time
from hf_mhc.app.comparison.results import paired

FOLDER = Path("out/study")
RECIPE = "recipes/study/pretraining.yaml"
# These are the best learning rates for the plain model in the comparisons that are named "tuning".
RATES = {"code": 8e-3, "prose": 1.6e-2}

_TIED = {"model.mhc.enabled": False, "model.config.intermediate_size": 320}
_UNTIED = _TIED | {"model.config.intermediate_size": 288, "model.config.tie_word_embeddings": False}
# These all have as many parameters as the model with connections.
_BASELINES = {f"tied, {rate}": _TIED | {"training.learning_rate": rate} for rate in (4e-3, 8e-3, 1.6e-2)}
_BASELINES["untied, 0.004"] = _UNTIED | {"training.learning_rate": 4e-3}

# On a CPU that has bf16 instructions, this halves a run's time. On any other, it makes a run eight times as long.
_BF16 = {"training.bf16": True, "model.config.attn_implementation": "eager"}
_TUNING = _BF16 | {"compare.seeds": [9], "compare.methods": _BASELINES}
_DEFAULT = _BF16 | {"compare.methods": {"plain": _TIED, "default": {}}}
_TIMED = {"compare.timed_steps": 40}
_TWICE = {"training.max_steps": 2400}
_NO_CONTROL = {"compare.methods.one stream": None}
# Each comparison, with its changes to the recipe. Its name begins with its text.
STUDIES: dict[str, dict[str, object]] = {
    "code/tuning": _TUNING | {"data.eval": FOLDER / "code/tuning.jsonl"},
    "prose/tuning": _TUNING | {"data.eval": FOLDER / "prose/tuning.jsonl"},
    "code/comparison": _TIMED,
    "prose/comparison": _TIMED | _NO_CONTROL,
    "code/twice": _TWICE | _NO_CONTROL,
    "prose/twice": _TWICE | _NO_CONTROL,
    "code/default": _DEFAULT | _TIMED,
    "prose/default": _DEFAULT,
    "code/default-twice": _DEFAULT | _TWICE,
    "code/write-gates": {},
}
# Each timed comparison, with the one that has its plain model for twice the steps.
LONGER = {"code/comparison": "code/twice", "prose/comparison": "prose/twice", "code/default": "code/default-twice"}


def run(study: str) -> None:
    """Run one of `STUDIES` on one thread. Methods with connections take the plain model's rate, and get no tuning."""
    text, name = study.split("/")
    recipe = "recipes/study/write-gates.yaml" if name == "write-gates" else RECIPE
    changes: dict[str, object] = {
        "data.train": FOLDER / text / "train.jsonl",
        "data.eval": FOLDER / text / "test.jsonl",
        "training.output_dir": FOLDER / study,
    }
    if recipe == RECIPE:
        changes["training.learning_rate"] = RATES[text]
    overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in (changes | STUDIES[study]).items()]
    command = [sys.executable, "-m", "hf_mhc", "compare", recipe, *overrides, "--plugin", held_gates.__file__]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def gather(out: Path) -> None:
    """Write the table of each finished comparison, and each run's figures with what its model shows when probed.

    The rows that `out` has for other comparisons are kept, so the study can be run in parts.
    """
    folders = {str(path.parent.relative_to(FOLDER)): path.parent for path in sorted(FOLDER.glob("*/*/table.csv"))}
    tables = {study: pandas.read_csv(folder / "table.csv") for study, folder in folders.items()}
    runs = {study: probes.of_runs(folder) for study, folder in folders.items()}
    for name, parts in (("pretraining", tables), ("pretraining-runs", runs)):
        table = pandas.concat(parts, names=["study"]).reset_index("study")
        # Only these comparisons have interleaved times. Other work may have slowed the rest.
        table["seconds"] = table.seconds.where(table.study.isin(LONGER))
        table = table.drop(columns=["peak_mib", "model"], errors="ignore")
        if (path := out / f"{name}.csv").is_file():
            earlier = pandas.read_csv(path)
            table = pandas.concat([table, earlier[~earlier.study.isin(parts)]])
        table.sort_values("study", kind="stable").to_csv(path, index=False, float_format="%.6g")
    timed = at_equal_time(pandas.read_csv(out / "pretraining-runs.csv"))
    timed.to_csv(out / "pretraining-time.csv", index=False, float_format="%.6g")


def at_equal_time(runs: pandas.DataFrame) -> pandas.DataFrame:
    """Return each timed method's time against the plain model's, and its difference in loss after the same time.

    This is what `compare.equal_time` computes, but with the longer plain runs that the study has already made.
    """
    rows = []
    plain_runs = runs[runs.method == "plain"]
    for study, longer_study in LONGER.items():
        plain, longer = (plain_runs[plain_runs.study == each] for each in (study, longer_study))
        if plain.empty or longer.empty:
            continue
        longer = longer.assign(seconds=2 * longer.seed.map(plain.set_index("seed").seconds))
        for name, method in runs[(runs.study == study) & (runs.method != "plain")].groupby("method", sort=False):
            figures = paired("time", equal_time.differences(method, pandas.concat([plain, longer])))
            ratio = method.seconds.median() / plain.seconds.median()
            rows.append({"study": study, "method": name, "step_ratio": ratio, **figures})
    return pandas.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    parser.add_argument("--only", nargs="*", choices=STUDIES, default=STUDIES, help="the comparisons to run")
    args = parser.parse_args()
    if not (FOLDER / "prose/test.jsonl").is_file():
        texts.write_code(FOLDER / "code")
        texts.write_gsm8k(args.gsm8k, FOLDER / "prose")
    for study in args.only:
        run(study)
    gather(args.out)


if __name__ == "__main__":
    main()
