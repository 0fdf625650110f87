"""Summarise the runs' figures in a table, with paired confidence intervals and a verdict for each method."""

import math
from typing import Any, NamedTuple

import pandas
from scipy import stats

CONFIDENCE = 0.95
LOSSES = {"eval_loss": "Held-out loss", "second_loss": "Loss on the second text"}
BITS = {"eval_loss": "bits_per_byte", "second_loss": "second_bits_per_byte"}
PER_TOKEN, PER_BYTE = "nats per token", "bits per byte"


class Outcome(NamedTuple):
    """The results of a comparison at one size."""

    table: pandas.DataFrame
    runs: pandas.DataFrame  # The planned runs.
    lengths: pandas.DataFrame | None  # The baseline's runs of every length, if equal time was measured.
    verdict: list[str]


def with_bits(runs: pandas.DataFrame) -> pandas.DataFrame:
    """Return `runs` with a column of bits per byte for each loss."""
    return runs.assign(**{BITS[loss]: runs[loss] * runs[f"{loss}_in_bits"] for loss in LOSSES if loss in runs})


def unit_of(runs: pandas.DataFrame) -> str:
    """Return the unit of differences: bits per byte if the tokenizers differ, and otherwise nats per token."""
    return PER_BYTE if any(runs[f"{loss}_in_bits"].nunique() > 1 for loss in LOSSES if loss in runs) else PER_TOKEN


def in_unit(runs: pandas.DataFrame, unit: str) -> pandas.DataFrame:
    """Return `runs` with the loss columns in `unit`."""
    return runs.assign(**{loss: runs[BITS[loss]] for loss in LOSSES if loss in runs and unit == PER_BYTE})


def with_each_unit(table: pandas.DataFrame, runs: pandas.DataFrame, unit: str) -> pandas.DataFrame:
    """Return `table`, whose differences are in `unit`, with each method's losses both per token and per byte."""
    losses = [name for loss in LOSSES if loss in runs for name in (loss, BITS[loss])]
    means = runs.groupby("method")[losses].agg(lambda column: column.mean(skipna=False))
    return table.assign(**{name: table.method.map(means[name]) for name in losses}, unit=unit)


def with_copies(table: pandas.DataFrame, runs: pandas.DataFrame, baseline: str) -> pandas.DataFrame:
    """Return `table` with each method's loss on copies and on other tokens, and their differences from the baseline."""
    for part in ("copy", "other"):
        if f"{part}_loss" not in runs:
            continue
        by_seed = runs.pivot(index="seed", columns="method", values=f"{part}_loss").astype(float)
        table = table.assign(**{f"{part}_loss": table.method.map(by_seed.mean(skipna=False))})
        # Under different tokenizers, different tokens count as copies, so those losses cannot be compared.
        if unit_of(runs) == PER_TOKEN:
            rows = [paired(part, by_seed[method] - by_seed[baseline]) for method in table.method]
            table = table.join(pandas.DataFrame(rows, table.index))
    return table


def summarise(runs: pandas.DataFrame, baseline: str) -> pandas.DataFrame:
    """Return a row for each method. Differences are from the baseline's run of the same seed."""
    rows = []
    for method, method_runs in runs.groupby("method", sort=False):
        row: dict[str, Any] = {"method": method}
        for loss in (name for name in LOSSES if name in runs):
            by_seed = runs.pivot(index="seed", columns="method", values=loss).astype(float)
            row[loss] = by_seed[method].mean(skipna=False)
            row |= paired(loss.removesuffix("_loss"), by_seed[method] - by_seed[baseline])
        # These are medians, since other work on the machine may slow one run.
        row |= method_runs[["seconds", "peak_mib"]].median().to_dict()
        row |= {"trained_parameters": method_runs.trained_parameters.iloc[0], "verdict": _verdict(row, baseline)}
        rows.append(row)
    return pandas.DataFrame(rows)


def over_seeds(points: pandas.DataFrame, by: str) -> pandas.DataFrame:
    """Return the mean loss, mean tokens and median seconds for each value of the column `by`, in rising order."""
    return points.groupby(by).agg({"tokens": "mean", "seconds": "median", "eval_loss": "mean"})


def paired(name: str, differences: pandas.Series) -> dict[str, float]:
    """Return the mean and its Student's t confidence interval, which is NaN for one seed or if a run diverged."""
    mean = differences.mean(skipna=False)
    half_width = student_quantile(len(differences) - 1) * differences.sem()
    return {f"{name}_difference": mean, f"{name}_low": mean - half_width, f"{name}_high": mean + half_width}


def student_quantile(degrees_of_freedom: int) -> float:
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, degrees_of_freedom))


def _verdict(row: dict[str, Any], baseline: str) -> str:
    if math.isnan(row["eval_loss"]):
        return "diverged"
    if row["method"] == baseline:
        return "baseline"
    if row["eval_high"] < 0:
        return "lower loss"
    return "higher loss" if row["eval_low"] > 0 else "no difference shown"
