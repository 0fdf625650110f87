"""Carry out a comparison, and write its results."""

import os
from pathlib import Path

import pandas

from hf_mhc.app import output
from hf_mhc.app.comparison import plots, results, trials
from hf_mhc.app.comparison.plan import Plan


def compare(plan: Plan) -> pandas.DataFrame:
    """Finish the plan's runs, and write their figures and pictures. Returns the table."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("A comparison starts its own processes, on one device. Run it without a launcher.")
    with output.locked(plan.folder):
        return _compare(plan)


def _compare(plan: Plan) -> pandas.DataFrame:
    finished = plan.folder / "finished-runs"
    if output.holds_anything(plan.folder) and not finished.is_dir():
        raise ValueError(f"{str(plan.folder)!r} holds something other than a comparison. Set training.output_dir.")
    records = trials.run_unfinished(plan, finished)
    runs = pandas.DataFrame(records).drop(columns="curve")
    curves = pandas.json_normalize(records, "curve", ["method", "seed"])
    table = results.summarise(runs, plan.baseline)
    with output.staged(plan.folder) as scratch:
        _write_table(runs, scratch / "runs.csv")
        _write_table(table, scratch / "table.csv")
        plots.differences(table, plan.baseline, scratch / "plot.png")
        if len(curves):
            _write_table(curves, scratch / "curves.csv")
            plots.curves(curves, scratch / "curves.png")
    return table


def _write_table(table: pandas.DataFrame, path: Path) -> None:
    """A spreadsheet would run a name such as =1+1, unless an apostrophe comes first."""
    table.assign(method=table.method.str.replace(r"^(\s*[-=+@]|[\t\r])", r"'\1", regex=True)).to_csv(path, index=False)
