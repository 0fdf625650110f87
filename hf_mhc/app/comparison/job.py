"""Carry out a comparison, and write its results."""

import os

import pandas

from hf_mhc.app import output
from hf_mhc.app.comparison import plots, results, trials
from hf_mhc.app.comparison.plan import Plan


def compare(plan: Plan) -> pandas.DataFrame:
    """Finish the plan's runs, and write their figures and pictures. Returns the table."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("A comparison starts its own processes, on one device. Run it without a launcher.")
    finished = plan.folder / "finished-runs"
    output.refuse_occupied(plan.folder, overwrite=True)
    if output.holds_anything(plan.folder) and not finished.is_dir():
        raise ValueError(f"{str(plan.folder)!r} holds something other than a comparison. Set training.output_dir.")
    records = trials.run_unfinished(plan, finished)
    runs = pandas.DataFrame(records).drop(columns="curve")
    curves = pandas.json_normalize(records, "curve", ["method", "seed"])
    table = results.summarise(runs, plan.baseline)
    with output.staged(plan.folder) as scratch:
        runs.to_csv(scratch / "runs.csv", index=False)
        table.to_csv(scratch / "table.csv", index=False)
        plots.differences(table, plan.baseline, scratch / "plot.png")
        if len(curves):
            curves.to_csv(scratch / "curves.csv", index=False)
            plots.curves(curves, scratch / "curves.png")
    return table
