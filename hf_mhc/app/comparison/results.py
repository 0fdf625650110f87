"""From the runs' figures to a table, with a verdict for each method."""

import math
from typing import Any

import numpy as np
import pandas

CONFIDENCE = 0.95
LOSSES = {"eval_loss": "Held-out loss", "second_loss": "Loss on the second text"}


def summarise(runs: pandas.DataFrame, baseline: str) -> pandas.DataFrame:
    """One row for each method. Differences are from the baseline's run of the same seed."""
    rows = []
    for method, own in runs.groupby("method", sort=False):
        row: dict[str, Any] = {"method": method}
        for loss in (name for name in LOSSES if name in runs):
            by_seed = runs.pivot(index="seed", columns="method", values=loss).astype(float)
            row[loss] = by_seed[method].mean(skipna=False)
            row |= paired(loss.removesuffix("_loss"), by_seed[method] - by_seed[baseline])
        # Medians, since other work on the machine may slow one run.
        row |= own[["seconds", "peak_mib"]].median().to_dict()
        row |= {"trained_parameters": own.trained_parameters.iloc[0], "verdict": _verdict(row, baseline)}
        rows.append(row)
    return pandas.DataFrame(rows)


def over_seeds(points: pandas.DataFrame, by: str) -> pandas.DataFrame:
    """For each value of the column `by`, in rising order, the loss and what it cost."""
    return points.groupby(by).agg({"tokens": "mean", "seconds": "median", "eval_loss": "mean"})


def paired(name: str, differences: pandas.Series) -> dict[str, float]:
    """The mean, and Student's interval. A single seed, or a run that diverged, leaves no interval."""
    mean = differences.mean(skipna=False)
    reach = student_quantile(len(differences) - 1) * differences.sem()
    return {f"{name}_difference": mean, f"{name}_low": mean - reach, f"{name}_high": mean + reach}


def student_quantile(freedom: int) -> float:
    """The t within which Student's distribution has CONFIDENCE of its mass."""
    if freedom < 1:
        return math.nan
    # With t = sqrt(freedom) * tan(angle), the density is in proportion to cos(angle) ** (freedom - 1).
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def _verdict(row: dict[str, Any], baseline: str) -> str:
    if math.isnan(row["eval_loss"]):
        return "diverged"
    if row["method"] == baseline:
        return "baseline"
    if row["eval_high"] < 0:
        return "lower loss"
    return "higher loss" if row["eval_low"] > 0 else "no difference shown"
