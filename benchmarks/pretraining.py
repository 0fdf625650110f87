"""The pretraining study of docs/results.md. It keeps each finished run, and makes only those that are missing."""

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch
from matplotlib.figure import Figure

from benchmarks import books
from benchmarks.side_by_side import ROWS_A_STEP, Result, Run, step_times, train_all
from hf_mhc.app.comparison import tuning
from hf_mhc.app.comparison.results import paired

SEEDS = (1, 2, 3)  # Rates are chosen with seed 0.
PLAIN, DEFAULTS = Run(), "{}"
WIDER = PLAIN._replace(width=128, steps=2400)
LONGER = (1, 1.5)
_UNMIXED = {"manifold": "identity", "stream_start": "blocks"}
# The candidates for a run of equal time.
SETTINGS = [
    json.dumps(options)
    for options in (
        {},
        {"first_layer": 6},
        _UNMIXED,
        _UNMIXED | {"first_layer": 6},
        _UNMIXED | {"dynamic": False},
        _UNMIXED | {"expansion_rate": 2},
        _UNMIXED | {"expansion_rate": 2, "dynamic": False},
    )
]
WARM_UPS = (400, 800)
Rows = Iterator[dict[str, Any]]


class Missing(Exception):
    """Its arguments are runs that have yet to be made."""


class Study:
    def __init__(self, path: Path) -> None:
        self.path = path
        stored = pandas.read_csv(path, keep_default_na=False, na_values="").to_dict("records") if path.exists() else []
        self.rows = {Run(*(row[name] for name in Run._fields)): row for row in stored}

    def add(self, results: dict[Run, Result], device: str) -> None:
        for run, result in results.items():
            self.rows[run] = run._asdict() | result._asdict() | {"device": device}
        pandas.DataFrame([self.rows[run] for run in sorted(self.rows)]).to_csv(self.path, index=False)

    def costs(self) -> dict[str, float]:
        """Each setting's step at width 128, against the plain model's. They are stored, since run lengths follow."""
        path = self.path.with_name("pretraining-steps.csv")
        if not path.exists():
            torch.set_num_threads(1)
            runs = [WIDER, *(WIDER._replace(options=options) for options in SETTINGS)]
            pandas.DataFrame(step_times(runs, books.rows()["train"])).to_csv(path, index=False, float_format="%.3f")
        return pandas.read_csv(path, index_col="contender").ratio.to_dict()

    def need(self, runs: Iterable[Run]) -> None:
        if missing := [run for run in runs if run not in self.rows]:
            raise Missing(*missing)

    def tuned(self, *guesses: Run) -> list[Run]:
        """Each at its best rate, on a grid that grows while that is at an edge."""
        chosen, wanted = [], []
        for guess in guesses:
            rates = [guess.rate / 2, guess.rate, guess.rate * 2]
            while all(guess._replace(rate=rate) in self.rows for rate in rates):
                losses = {rate: self.tuning_loss(guess._replace(rate=rate)) for rate in rates}
                if not tuning.is_at_edge(losses):
                    chosen.append(guess._replace(rate=tuning.best(losses)))
                    break
                rates.append(tuning.next_rate(losses))
            wanted += [guess._replace(rate=rate) for rate in rates]
        self.need(wanted)
        return chosen

    def tuning_loss(self, run: Run) -> float:
        return float(np.nan_to_num(self.rows[run]["tuning_loss"], nan=math.inf))

    def with_best_warm_up(self, *runs: Run) -> list[Run]:
        trials = [[run._replace(warm_up=steps) for steps in WARM_UPS] for run in runs]
        self.need(itertools.chain(*trials))
        return [min(own, key=self.tuning_loss) for own in trials]

    def against(self, baseline: Run, runs: dict[str, Run]) -> Rows:
        """On the test text, seed by seed."""
        repeated = [[run._replace(seed=seed) for seed in SEEDS] for run in (baseline, *runs.values())]
        self.need(itertools.chain(*repeated))
        theirs, *own = (pandas.Series([self.rows[run]["test_loss"] for run in each]) for each in repeated)
        for (name, run), losses in zip(runs.items(), own, strict=True):
            parameters = self.rows[run._replace(seed=SEEDS[0])]["parameters"]
            row = {"model": name, "parameters": parameters, "seeds": len(SEEDS)}
            row |= {"steps": run.steps, "warm_up": run.warm_up, "rate": run.rate, "loss": losses.mean()}
            yield row | paired("loss", losses - theirs)


def with_tokens_needed(study: Study, plain: Run, methods: dict[str, Run]) -> Rows:
    """Between the ends of the plain model's runs, the loss is a straight line in the logarithm of the tokens.

    Beyond the longest of them, nothing is read.
    """
    lengths = {f"plain, {each} times the tokens": plain._replace(steps=round(each * plain.steps)) for each in LONGER}
    rows = list(study.against(plain, lengths | methods))
    ends = [-row["loss"] for row in rows[: len(LONGER)]]
    for row in rows:
        yield row | {"tokens_needed": math.exp(np.interp(-row["loss"], ends, np.log(LONGER), math.nan, math.nan))}


def width_64(study: Study) -> Rows:
    [plain] = study.tuned(PLAIN)
    return with_tokens_needed(study, plain, {"mHC": plain._replace(options=DEFAULTS)})


def deeper(study: Study) -> Rows:
    plain, deep = study.tuned(PLAIN, PLAIN._replace(layers=15))
    return study.against(deep, {"plain, 15 layers": deep, "mHC": plain._replace(options=DEFAULTS)})


def width_128(study: Study) -> Rows:
    """Only the plain model is tuned again."""
    [plain] = study.tuned(WIDER)
    return study.against(plain, {"plain": plain, "mHC": plain._replace(options=DEFAULTS)})


def equal_time(study: Study) -> Rows:
    """The setting is chosen at width 64, by its tuning loss less what the plain model would gain in its added time."""
    narrow, plain = study.tuned(PLAIN, WIDER)
    trials = {options: narrow._replace(options=options) for options in SETTINGS}
    study.need(trials.values())
    _, longer, _ = width_64(study)
    slope, costs = -longer["loss_difference"] / math.log(LONGER[-1]), study.costs()
    best = min(trials, key=lambda options: study.tuning_loss(trials[options]) + slope * math.log(costs[options]))
    shorter = {each: plain._replace(options=each, steps=int(plain.steps / costs[each])) for each in (best, DEFAULTS)}
    return study.against(plain, {"plain": plain, **shorter})


def adamw(study: Study) -> Rows:
    llama = Run("llama", "adamw", warm_up=WARM_UPS[0], rate=4e-3)
    plain, mhc = study.with_best_warm_up(*study.tuned(llama, llama._replace(options=DEFAULTS)))
    return study.against(plain, {"plain": plain, "mHC": mhc})


def halfway(study: Study) -> Rows:
    [plain] = study.tuned(PLAIN)
    retrofitted = plain._replace(options='{"mixing_init": 4}', plain_steps=plain.steps // 2)
    return study.against(plain, {"plain": plain, "retrofitted halfway": retrofitted})


def stability(study: Study) -> Rows:
    [plain] = study.tuned(PLAIN._replace(width=32, layers=24, steps=300, rate=1.6e-2))
    kinds = {
        "plain": "plain",
        "sinkhorn": DEFAULTS,
        "unconstrained": '{"manifold": "unconstrained", "stream_start": "blocks"}',
    }
    runs = {
        f"{kind}, {factor} times the rate": plain._replace(options=options, rate=factor * plain.rate)
        for factor in (1, 2, 4)
        for kind, options in kinds.items()
    }
    return study.against(plain, runs)


PARTS: dict[str, Callable[[Study], Rows]] = {
    part.__name__: part for part in (width_64, deeper, width_128, equal_time, adamw, halfway, stability)
}


def _train(runs: list[Run], device: str) -> tuple[dict[Run, Result], str]:
    torch.set_num_threads(1)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return dict(train_all(runs, books.rows(), device, compiled=device == "cpu")), name


def complete(study: Study, parts: list[str], device: str, processes: int) -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # So that no two streams share a queue.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        while True:
            missing: dict[Run, None] = {}
            for name in parts:
                try:
                    list(PARTS[name](study))
                except Missing as runs:
                    missing |= dict.fromkeys(runs.args)
            if not missing:
                return
            size = min(12, math.ceil(len(missing) / processes)) if device == "cuda" else 1
            groups = [list(missing)[first : first + size] for first in range(0, len(missing), size)]
            for done in as_completed([pool.submit(_train, group, device) for group in groups]):
                study.add(*done.result())
                print(f"{len(study.rows)} runs are finished.", flush=True)


def plot(table: pandas.DataFrame, path: Path) -> None:
    parts = table.dropna(subset="tokens_needed").part.unique()
    figure = Figure(figsize=(1 + 4.2 * len(parts), 3.4), layout="constrained")
    for axes, part in zip(figure.subplots(1, len(parts), squeeze=False)[0], parts, strict=True):
        rows = table[table.part == part].assign(tokens=lambda rows: rows.steps * ROWS_A_STEP * books.LENGTH / 1e6)
        plain, mhc = rows[rows.model.str.startswith("plain")], rows[rows.model == "mHC"]
        axes.plot(plain.tokens, plain.loss, "o-", color="gray", label="plain")
        axes.errorbar(mhc.tokens, mhc.loss, mhc.loss_high - mhc.loss_difference, fmt="o", capsize=3, label="mHC")
        axes.axhline(mhc.loss.item(), linestyle=":")
        axes.set(title=part.replace("_", " "), xlabel="training tokens, in millions", ylabel="held-out loss")
        axes.legend()
    figure.supxlabel("Each dot is the end of three runs. The bar is the 95% interval of the gain.", fontsize="small")
    figure.savefig(path, dpi=110)


def report(study: Study, folder: Path) -> None:
    rows = []
    for name, part in PARTS.items():
        with contextlib.suppress(Missing):
            rows += [{"part": name} | row for row in part(study)]
    table = pandas.DataFrame(rows)
    table.to_csv(folder / "pretraining.csv", index=False, float_format="%.4f")
    plot(table, folder / "pretraining.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, nargs="?", help="the nine books, one paragraph a line; needed once")
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    parser.add_argument("--only", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    if args.books:
        books.write(args.books)
    study = Study(args.out / "pretraining-runs.csv")
    complete(study, args.only, args.device, args.processes)
    report(study, args.out)
