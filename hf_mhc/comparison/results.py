"""From the runs' figures to a table, with a verdict for each method, and a plot."""

import math
from pathlib import Path
from typing import Any

import pandas
from matplotlib.figure import Figure
from scipy import stats

_CONFIDENCE = 0.95
_TITLES = {"eval_loss": "Held-out loss", "second_loss": "Loss on the second text"}


def summarise(runs: pandas.DataFrame, baseline: str) -> pandas.DataFrame:
    """One row for each method. Differences are from the baseline's run of the same seed."""
    rows = []
    for method, own in runs.groupby("method", sort=False):
        row: dict[str, Any] = {"method": method}
        for loss in _losses(runs):
            by_seed = runs.pivot(index="seed", columns="method", values=loss).astype(float)
            row[loss] = by_seed[method].mean(skipna=False)
            row |= _paired(loss.removesuffix("_loss"), by_seed[method] - by_seed[baseline])
        # Medians, since the first run with mHC may also compile the kernels.
        row |= own[["seconds", "peak_mib"]].median().to_dict()
        row |= {"trained_parameters": own.trained_parameters.iloc[0], "verdict": _verdict(row, baseline)}
        rows.append(row)
    return pandas.DataFrame(rows)


def _losses(table: pandas.DataFrame) -> list[str]:
    return [name for name in _TITLES if name in table]


def _paired(name: str, differences: pandas.Series) -> dict[str, float]:
    """The mean, and Student's interval. A single seed, or a run that diverged, leaves no interval."""
    mean = differences.mean(skipna=False)
    reach = stats.t.ppf((1 + _CONFIDENCE) / 2, len(differences) - 1) * differences.sem()
    return {f"{name}_difference": mean, f"{name}_low": mean - reach, f"{name}_high": mean + reach}


def _verdict(row: dict[str, Any], baseline: str) -> str:
    if math.isnan(row["eval_loss"]):
        return "diverged"
    if row["method"] == baseline:
        return "baseline"
    if row["eval_high"] < 0:
        return "lower loss"
    return "higher loss" if row["eval_low"] > 0 else "no difference shown"


def plot(table: pandas.DataFrame, baseline: str, path: Path) -> None:
    losses = _losses(table)
    figure = Figure(figsize=(2 + 4 * len(losses), 1.6 + 0.35 * len(table)), layout="constrained")
    panels = figure.subplots(1, len(losses), sharey=True, squeeze=False)[0]
    for axes, loss in zip(panels, losses, strict=True):
        mean, high = (table[f"{loss.removesuffix('_loss')}_{part}"] for part in ("difference", "high"))
        axes.errorbar(mean, table.index, xerr=high - mean, fmt="o", capsize=3)
        axes.axvline(0, color="black", linewidth=1)
        axes.locator_params("x", nbins=5)
        axes.set_title(_TITLES[loss], fontsize="medium")
    panels[0].set_yticks(table.index, table.method, parse_math=False)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    caption = f"Difference from {baseline}, with its {_CONFIDENCE:.0%} interval over the seeds. Left is better."
    figure.supxlabel(caption, fontsize="small", parse_math=False)
    figure.savefig(path, dpi=110)
