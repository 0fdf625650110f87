"""Carry out a comparison, and write its results."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import pandas
from tqdm.auto import tqdm

from hf_mhc.app import output
from hf_mhc.app.comparison import (
    checks,
    controls,
    equal_time,
    inputs,
    ladder,
    launcher,
    lengths,
    plots,
    report,
    results,
    store,
    timing,
    tuning,
    worker,
)
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.plan import Ladder, Plan
from hf_mhc.app.comparison.results import Outcome
from hf_mhc.app.comparison.trial import FINISHED

VERDICT = "verdict.txt"

_NOT_IN_CSV = ["curve", "held_out", "repeats", "steps_a_pass", "eval_loss_in_bits", "second_loss_in_bits", "parameters"]


def compare(plan: Plan | Ladder) -> pandas.DataFrame | None:
    """Run what the plan still lacks, and write its tables, plots and verdict. Return the table, or None off rank 0."""
    sizes = plan.sizes if isinstance(plan, Ladder) else {"": plan}
    with launcher.process_group(next(iter(sizes.values())).trials[0]) as is_leader:
        return _lead(plan, sizes) if is_leader else None


def _lead(plan: Plan | Ladder, sizes: dict[str, Plan]) -> pandas.DataFrame:
    """Run the whole comparison from the leading process, with the output folder locked."""
    inputs.clear_caches()
    with output.locked(plan.folder):
        if output.holds_anything(plan.folder) and not (plan.folder / FINISHED).is_dir():
            raise ValueError(f"{str(plan.folder)!r} holds something other than a comparison. Set training.output_dir.")
        try:
            for each in sizes.values():
                checks.check(each)
            # All untrained models are measured first, so that one that cannot be built fails before any has trained.
            for trial in (trial for each in sizes.values() for trial in each.first_trials):
                store.untrained(trial)
            # The ledger marks the folder as a run's output, so that no later run reads its tables as data.
            if not (plan.folder / output.LEDGER).is_file():
                output.write_file(plan.folder / output.LEDGER, "[]")
            outcomes = {name: _compare(each) for name, each in sizes.items()}
        finally:
            worker.stop()
        return _across_sizes(plan, outcomes) if isinstance(plan, Ladder) else outcomes[""].table


def _compare(plan: Plan) -> Outcome:
    """Tune, train and time the trials of one size, and write its results."""
    tried = tuning.tune(plan) if plan.tune_rates else {}
    if rates := {method: tuning.best(losses) for method, losses in tried.items()}:
        tuned = [each.changed({"training.learning_rate": rates[each.method]}) for each in plan.trials]
        plan = replace(plan, trials=tuned)
    records = [
        {"method": trial.method, "seed": trial.seed}
        | store.untrained(trial)
        | store.trained(trial, tracks_loss=plan.is_thorough, keeps_model=plan.keep_models)
        for trial in tqdm(plan.trials, desc="Runs")
    ]
    step_seconds = timing.measure_interleaved(plan, records)
    records = [timing.retimed(record, step_seconds) for record in records]
    numbers = [name for name in (*results.LOSSES, "seconds", "peak_mib") if name in records[0]]
    runs = results.with_bits(pandas.DataFrame(records).astype(dict.fromkeys(numbers, float)))
    unit = results.unit_of(runs)
    ranked = results.in_unit(runs, unit)
    table = results.summarise(ranked, plan.baseline)
    notes = [*report.unit_notes(unit), *report.tuning_notes(tried), *report.data_notes(records)]
    if rates:
        table["learning_rate"] = table.method.map(rates)
    baseline_runs = None
    if plan.equal_time:
        extended = _baseline_lengths(plan, ranked, unit, step_seconds)
        table = equal_time.added_to(table, ranked, plan.baseline, extended.runs)
        notes += report.length_notes(ranked, plan.baseline, extended)
        baseline_runs = _per_token(extended.runs, runs[runs.method == plan.baseline].eval_loss_in_bits.iloc[0], unit)
    table = results.with_copies(results.with_each_unit(table, runs, unit), runs, plan.baseline)
    notes += report.copy_notes(table, plan.baseline)
    stream_counts = {trial.method: controls.streams(trial.given) for trial in plan.first_trials}
    boundaries = {trial.method: trial.given.model.mhc.get("boundary", "mean") for trial in plan.first_trials}
    ranked_baseline_runs = None if baseline_runs is None else results.in_unit(baseline_runs, unit)
    notes += report.stream_notes(ranked, plan.baseline, stream_counts, ranked_baseline_runs, boundaries)
    loss_name = "Loss on training data" if report.ON_TRAINING_DATA in runs else results.LOSSES["eval_loss"]
    lines = [*notes, report.verdict(table, plan.baseline, tried, loss_name.lower())]
    with output.staged(plan.folder) as scratch:
        _write_table(runs.drop(columns=_NOT_IN_CSV, errors="ignore"), scratch / "runs.csv")
        _write_table(table, scratch / "table.csv")
        plots.differences(table, plan.baseline, scratch / "plot.png", loss_name)
        if len(curves := pandas.json_normalize(records, "curve", ["method", "seed"])):
            _write_table(curves, scratch / "curves.csv")
            plots.curves(curves, scratch / "curves.png")
        if len(points := _held_out_points(pandas.concat([runs, baseline_runs]))):
            _write_table(points, scratch / "held-out.csv")
            plots.held_out(results.in_unit(points, unit), unit, scratch / "held-out.png", loss_name)
        if tried:
            _write_table(tuning.as_table(tried), scratch / "tuning.csv")
        (scratch / VERDICT).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return Outcome(table, runs, baseline_runs, lines)


def _across_sizes(plan: Ladder, outcomes: dict[str, Outcome]) -> pandas.DataFrame:
    """Write a ladder's combined table, plot and verdict, and return the table."""
    table = pandas.concat({name: each.table for name, each in outcomes.items()}, names=["size"]).reset_index("size")
    improvements = ladder.improvements(outcomes, plan.baseline)
    lines = [f"{output.printable(name)}: {line}" for name, each in outcomes.items() for line in each.verdict]
    with output.staged(plan.folder) as scratch:
        _write_table(table, scratch / "table.csv")
        means = ladder.over_seeds(improvements)
        _write_table(means, scratch / "ladder.csv")
        plots.ladder(means, plan.baseline, scratch / "ladder.png")
        lines += ladder.verdicts(improvements, plan.baseline)
        (scratch / VERDICT).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return table.reset_index(drop=True)


def _baseline_lengths(
    plan: Plan, ranked: pandas.DataFrame, unit: str, step_seconds: timing.StepSeconds
) -> lengths.Lengths:
    """Train the baseline at the further lengths that equal time needs. Their losses are in `unit`."""
    by_seed = {trial.seed: trial for trial in plan.trials if trial.method == plan.baseline}
    planned = ranked[ranked.method == plan.baseline].set_index("seed")

    def train(seed: int, steps: int) -> Figures:
        print(f"Training {plan.baseline!r} for {steps} steps, with seed {seed}", file=sys.stderr)
        run = store.trained(lengths.stretched(by_seed[seed], int(planned.steps[seed]), steps))
        if unit == results.PER_BYTE and run["eval_loss"] is not None:
            run["eval_loss"] *= planned.eval_loss_in_bits[seed]
        return timing.retimed(run, step_seconds)

    return lengths.extend(ranked, plan.baseline, train)


def _per_token(ranked: pandas.DataFrame, in_bits: float, unit: str) -> pandas.DataFrame:
    """Convert the baseline's runs from `unit` back to nats per token, with the columns that the planned runs have."""
    loss = ranked.eval_loss / (in_bits if unit == results.PER_BYTE else 1)
    return ranked.assign(eval_loss=loss, eval_loss_in_bits=in_bits, bits_per_byte=loss * in_bits)


def _held_out_points(runs: pandas.DataFrame) -> pandas.DataFrame:
    """Return each held-out loss of the runs that did not diverge. A run's final loss has `step` equal to `steps`."""
    runs = runs.dropna(subset=["tokens", "eval_loss"]).drop_duplicates(["method", "seed", "steps"])
    points = []
    for run in runs.itertuples():
        final = {"step": int(run.steps), "tokens": int(run.tokens), "eval_loss": run.eval_loss, "seconds": run.seconds}
        for point in [*run.held_out, final]:
            bits = (point["eval_loss"] or math.nan) * run.eval_loss_in_bits
            points.append(
                {"method": run.method, "seed": run.seed, "steps": int(run.steps), **point, "bits_per_byte": bits}
            )
    return pandas.DataFrame(points)


def _write_table(table: pandas.DataFrame, path: Path) -> None:
    """Write a CSV file, with an apostrophe before any name such as =1+1 that a spreadsheet would run as a formula."""
    names = table.filter(["size", "method"]).replace(r"^(\s*[-=+@]|[\t\r])", r"'\1", regex=True)
    table.assign(**names).to_csv(path, index=False)
