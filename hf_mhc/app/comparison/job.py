"""Carry out a comparison, and write its results."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pandas
from tqdm.auto import tqdm

from hf_mhc.app import output
from hf_mhc.app.comparison import equal_time, lengths, plots, report, results, trials, tuning
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.plan import Plan

VERDICT = "verdict.txt"

_COSTS = ["steps", "tokens"]
_NOT_IN_RUNS_CSV = ["curve", "held_out", "repeats", "steps_a_pass"]


def compare(plan: Plan) -> pandas.DataFrame:
    """Finish the plan's runs, and write their figures, pictures and verdict. Returns the table."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("A comparison starts its own processes, on one device. Run it without a launcher.")
    if plan.tune_rates:
        tuning.check(plan)
    with output.locked(plan.folder):
        if output.holds_anything(plan.folder) and not (plan.folder / trials.FINISHED).is_dir():
            raise ValueError(f"{str(plan.folder)!r} holds something other than a comparison. Set training.output_dir.")
        return _compare(plan)


def _compare(plan: Plan) -> pandas.DataFrame:
    # A model that cannot be built then fails before any has trained.
    for trial in plan.first_trials:
        trials.untrained(trial)
    tried = tuning.tune(plan) if plan.tune_rates else {}
    if rates := {method: tuning.best(losses) for method, losses in tried.items()}:
        plan = replace(
            plan, trials=[each.changed({"training.learning_rate": rates[each.method]}) for each in plan.trials]
        )
    records = [
        {"method": trial.method, "seed": trial.seed}
        | trials.untrained(trial)
        | trials.trained(trial, follows_loss=plan.is_thorough, needs_costs=plan.equal_time)
        for trial in tqdm(plan.trials, desc="Runs")
    ]
    runs = ends = pandas.DataFrame(records).astype({"eval_loss": float, "seconds": float})
    table, notes = results.summarise(runs, plan.baseline), list(report.tuning_notes(tried))
    if rates:
        table["learning_rate"] = table.method.map(rates)
    if plan.equal_time:
        found = _baseline_lengths(plan, runs)
        table = equal_time.added_to(table, runs, plan.baseline, found.runs)
        ends = pandas.concat([runs, found.runs])
        notes += report.length_notes(runs, plan.baseline, found)
    with output.staged(plan.folder) as scratch:
        left_out = _NOT_IN_RUNS_CSV + ([] if plan.is_thorough else _COSTS)
        _write_table(runs.drop(columns=left_out, errors="ignore"), scratch / "runs.csv")
        _write_table(table, scratch / "table.csv")
        plots.differences(table, plan.baseline, scratch / "plot.png")
        if len(curves := pandas.json_normalize(records, "curve", ["method", "seed"])):
            _write_table(curves, scratch / "curves.csv")
            plots.curves(curves, scratch / "curves.png")
        if "tokens" in ends and len(points := _held_out_points(ends)):
            _write_table(points, scratch / "held-out.csv")
            plots.held_out(points, scratch / "held-out.png")
        if tried:
            _write_table(tuning.as_table(tried), scratch / "tuning.csv")
        lines = [*notes, report.verdict(table, plan.baseline, tried)]
        (scratch / VERDICT).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return table


def _baseline_lengths(plan: Plan, runs: pandas.DataFrame) -> lengths.Lengths:
    by_seed = {trial.seed: trial for trial in plan.trials if trial.method == plan.baseline}
    planned = runs[runs.method == plan.baseline].set_index("seed").steps

    def train(seed: int, steps: int) -> Figures:
        print(f"Training {plan.baseline!r} for {steps} steps, with seed {seed}", file=sys.stderr)
        return trials.trained(lengths.stretched(by_seed[seed], int(planned[seed]), steps), needs_costs=True)

    return lengths.extend(runs, plan.baseline, train)


def _held_out_points(runs: pandas.DataFrame) -> pandas.DataFrame:
    """Each measured loss of the runs that ended well. That at a run's end has `step` equal to `steps`."""
    runs = runs.dropna(subset=["tokens", "eval_loss"]).drop_duplicates(["method", "seed", "steps"])
    points = [
        {"method": run.method, "seed": run.seed, "steps": int(run.steps)} | point
        for run in runs.itertuples()
        for point in [
            *run.held_out,
            {"step": int(run.steps), "tokens": int(run.tokens), "eval_loss": run.eval_loss, "seconds": run.seconds},
        ]
    ]
    return pandas.DataFrame(points)


def _write_table(table: pandas.DataFrame, path: Path) -> None:
    """A spreadsheet would run a name such as =1+1, unless an apostrophe comes first."""
    table.assign(method=table.method.str.replace(r"^(\s*[-=+@]|[\t\r])", r"'\1", regex=True)).to_csv(path, index=False)
