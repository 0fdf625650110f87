"""Describe how each method's improvement over the baseline changes across a ladder of sizes, without extrapolating.

An improvement is how much lower the method's loss is. Its column is named `gain`, as in `ladder.csv`.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pandas
from scipy import stats

from hf_mhc.app.comparison import equal_time, results
from hf_mhc.app.comparison.results import CONFIDENCE, Outcome
from hf_mhc.app.output import printable

_FLOPS_PER_PARAMETER = 6  # This is for one token, forward and backward.


def improvements(outcomes: Mapping[str, Outcome], baseline: str) -> pandas.DataFrame:
    """Return a row for each size, method and seed, at equal tokens and at equal time, in order of compute."""
    unit = results.unit_of(pandas.concat([outcome.runs for outcome in outcomes.values()]))
    rows = []
    for size, outcome in outcomes.items():
        runs = results.in_unit(outcome.runs, unit)
        base = runs[runs.method == baseline]
        shared = {"size": size, "flops": _FLOPS_PER_PARAMETER * float((base.parameters * base.tokens).mean())}
        for method, method_runs in runs[runs.method != baseline].groupby("method", sort=False):
            differences_at = {"tokens": method_runs.set_index("seed").eval_loss - base.set_index("seed").eval_loss}
            if outcome.lengths is not None:
                ends = results.in_unit(outcome.lengths, unit)
                is_known = equal_time.can_compare(method_runs, ends) and equal_time.can_time(method_runs, ends)
                differences_at["time"] = (
                    equal_time.differences(method_runs, ends) if is_known else differences_at["tokens"] * math.nan
                )
            diverged = ""
            if method_runs.eval_loss.isna().any():
                diverged = method
            elif base.eval_loss.isna().any():
                diverged = baseline
            for equal, by_seed in differences_at.items():
                named = shared | {"method": method, "equal": equal, "diverged": diverged}
                rows += [named | {"gain": -each} for each in by_seed]
    return pandas.DataFrame(rows).assign(unit=unit).sort_values("flops", kind="stable")


def over_seeds(by_seed: pandas.DataFrame) -> pandas.DataFrame:
    """Return the mean improvement over the seeds, with its confidence interval."""
    keys = ["size", "flops", "method", "equal", "unit"]
    rows = (
        dict(zip(keys, names, strict=True)) | results.paired("gain", group.gain)
        for names, group in by_seed.groupby(keys, sort=False)
    )
    return pandas.DataFrame(rows).rename(columns={"gain_difference": "gain"})


def verdicts(by_seed: pandas.DataFrame, baseline: str) -> Iterator[str]:
    """Yield a sentence on each method's trend, at equal tokens and at equal time."""
    for (method, equal), group in by_seed.groupby(["method", "equal"], sort=False):
        known = group.groupby("size").filter(lambda size: size.gain.notna().all())
        subject = f"At equal {equal}, the improvement of {printable(method)} over {printable(baseline)}"
        failed = group[group.diverged != ""].drop_duplicates("size")
        failures = printable(" and ".join(failed.diverged + " diverged at " + failed["size"]))
        unknown = printable(", ".join(group["size"][group.gain.isna()].unique()))
        if known.flops.nunique() < 2:
            reason = f", because {failures}" if failures else ""
            yield f"{subject} is known for too few sizes{reason}."
        elif failures:
            yield f"{subject} has no trend, because {failures}."
        else:
            caveat = f", and it is not known at {unknown}" if unknown else ""
            yield f"{subject} {_trend(known)}{caveat}."


def _trend(by_seed: pandas.DataFrame) -> str:
    """Describe the regression line of the seeds' improvements against the logarithm of the compute."""
    means = over_seeds(by_seed)
    first, last = means.iloc[0], means.iloc[-1]
    span = f"from {first.gain:+.4f} at {printable(first['size'])} to {last.gain:+.4f} at {printable(last['size'])}"
    if len(by_seed) == len(means):
        return f"goes {span} (one seed, so it may be chance)"
    line = stats.linregress(np.log10(by_seed.flops), by_seed.gain)
    quantile = results.student_quantile(len(by_seed) - 2)
    low, high = line.slope - quantile * line.stderr, line.slope + quantile * line.stderr
    # An improvement holds if it is clearly above zero, and even the steepest slope in the interval leaves half of it.
    fall = -low * math.log10(last.flops / first.flops)
    mean = results.paired("gain", by_seed.gain)
    if low > 0:
        trend = "grows" if last.gain > 0 else "is still below zero, but rises"
    elif high < 0:
        trend = "fades" if first.gain > 0 else "is below zero, and falls"
    elif mean["gain_low"] > 0 and fall < mean["gain_difference"] / 2:
        trend = "holds"
    else:
        trend = "is not shown to grow, hold or fade"
    interval = f"{CONFIDENCE:.0%} confidence interval {low:+.4f} to {high:+.4f}"
    return f"{trend}: it goes {span}, or {line.slope:+.4f} for ten times the compute ({interval})"
