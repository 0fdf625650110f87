"""How each method's gain changes with the size of the run. Nothing is said of sizes beyond those that were run."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pandas
from scipy import stats

from hf_mhc.app.comparison import equal_time, results
from hf_mhc.app.comparison.report import printable
from hf_mhc.app.comparison.results import CONFIDENCE, Outcome

_FLOPS_A_PARAMETER = 6  # For a token, forward and backward.


def gains(outcomes: Mapping[str, Outcome], baseline: str) -> pandas.DataFrame:
    """A row for each size, method and seed, at equal tokens and at equal time, from the least compute."""
    unit, rows = results.unit_of(pandas.concat([outcome.runs for outcome in outcomes.values()])), []
    for size, outcome in outcomes.items():
        runs = results.in_unit(outcome.runs, unit)
        base = runs[runs.method == baseline]
        shared = {"size": size, "flops": _FLOPS_A_PARAMETER * float((base.parameters * base.tokens).mean())}
        for method, own in runs[runs.method != baseline].groupby("method", sort=False):
            found = {"tokens": own.set_index("seed").eval_loss - base.set_index("seed").eval_loss}
            if outcome.lengths is not None:
                ends = results.in_unit(outcome.lengths, unit)
                is_known = equal_time.can_compare(own, ends) and equal_time.can_time(own, ends)
                found["time"] = equal_time.differences(own, ends) if is_known else found["tokens"] * math.nan
            diverged = method if own.eval_loss.isna().any() else baseline if base.eval_loss.isna().any() else ""
            for equal, by_seed in found.items():
                named = shared | {"method": method, "equal": equal, "diverged": diverged}
                rows += [named | {"gain": -each} for each in by_seed]
    return pandas.DataFrame(rows).assign(unit=unit).sort_values("flops", kind="stable")


def over_seeds(gains: pandas.DataFrame) -> pandas.DataFrame:
    keys = ["size", "flops", "method", "equal", "unit"]
    rows = (
        dict(zip(keys, names, strict=True)) | results.paired("gain", own.gain)
        for names, own in gains.groupby(keys, sort=False)
    )
    return pandas.DataFrame(rows).rename(columns={"gain_difference": "gain"})


def verdicts(gains: pandas.DataFrame, baseline: str) -> Iterator[str]:
    for (method, equal), own in gains.groupby(["method", "equal"], sort=False):
        known = own.groupby("size").filter(lambda size: size.gain.notna().all())
        subject = f"At equal {equal}, the gain of {printable(method)} over {printable(baseline)}"
        failed = own[own.diverged != ""].drop_duplicates("size")
        failures = printable(" and ".join(failed.diverged + " diverged at " + failed["size"]))
        unknown = printable(", ".join(own["size"][own.gain.isna()].unique()))
        if known.flops.nunique() < 2:
            yield f"{subject} is known for too few sizes{failures and f', because {failures}'}."
        elif failures:
            yield f"{subject} has no trend, because {failures}."
        else:
            yield f"{subject} {_trend(known)}{unknown and f', and it is not known at {unknown}'}."


def _trend(gains: pandas.DataFrame) -> str:
    """Describe the line through the seeds' gains, against the logarithm of the compute."""
    means = over_seeds(gains)
    first, last = means.iloc[0], means.iloc[-1]
    span = f"from {first.gain:+.4f} at {printable(first['size'])} to {last.gain:+.4f} at {printable(last['size'])}"
    if len(gains) == len(means):
        return f"goes {span} (one seed, so it may be chance)"
    line = stats.linregress(np.log10(gains.flops), gains.gain)
    quantile = results.student_quantile(len(gains) - 2)
    low, high = line.slope - quantile * line.stderr, line.slope + quantile * line.stderr
    # It holds if it is there, and even the steepest fall in the interval leaves half of it.
    fall, mean = -low * math.log10(last.flops / first.flops), results.paired("gain", gains.gain)
    if low > 0:
        trend = "grows" if last.gain > 0 else "is still below zero, but rises"
    elif high < 0:
        trend = "fades" if first.gain > 0 else "is below zero, and falls"
    elif mean["gain_low"] > 0 and fall < mean["gain_difference"] / 2:
        trend = "holds"
    else:
        trend = "is not shown to grow, hold or fade"
    interval = f"{CONFIDENCE:.0%} interval {low:+.4f} to {high:+.4f}"
    return f"{trend}: it goes {span}, or {line.slope:+.4f} for ten times the compute ({interval})"
