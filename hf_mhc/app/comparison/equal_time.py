"""Compare a method with the baseline at equal time, by interpolating between baseline runs of several lengths.

Only the final losses of complete runs count, and nothing is extrapolated. Throughout, `method` has one run for each
seed, and `baseline` one for each seed and length.
"""

import itertools
import math
from typing import Literal

import numpy as np
import pandas

from hf_mhc.app.comparison.results import over_seeds, paired

Side = Literal["longer", "shorter"]
_COSTS = ("baseline_tokens", "baseline_seconds", "tokens_ratio", "time_ratio")
COLUMNS = ("time_difference", "time_low", "time_high", *_COSTS)
_TIMED = ("time_difference", "time_low", "time_high", "baseline_seconds", "time_ratio")
_CLEARLY_LONGER = 1.1  # A run with this many times the steps must take longer. Closer ones may swap by chance.
_MOST_SPREAD = 2  # The seconds per step of one method's runs may differ by at most this factor.


def added_to(
    table: pandas.DataFrame, runs: pandas.DataFrame, baseline_name: str, baseline: pandas.DataFrame
) -> pandas.DataFrame:
    """Return `table` with the equal-time columns for each method among the planned `runs`."""
    rows = []
    for name, method in runs.groupby("method"):
        figures = {} if name == baseline_name else _figures(method, baseline)
        rows.append({"method": name, "tokens": method.tokens.mean(), **figures})
    return table.merge(pandas.DataFrame(rows), "left", "method")


def _figures(method: pandas.DataFrame, baseline: pandas.DataFrame) -> dict[str, float]:
    """Return the values of `COLUMNS` for one method, with NaN for those that the runs do not support."""
    if not can_compare(method, baseline):
        return dict.fromkeys(COLUMNS, math.nan)
    tokens, seconds = _cost_of(method.eval_loss.mean(), over_seeds(baseline, "steps"))
    costs = tokens, seconds, tokens / method.tokens.mean(), seconds / method.seconds.median()
    figures = paired("time", differences(method, baseline)) | dict(zip(_COSTS, costs, strict=True))
    return figures if can_time(method, baseline) else figures | dict.fromkeys(_TIMED, math.nan)


def differences(method: pandas.DataFrame, baseline: pandas.DataFrame) -> pandas.Series:
    """Return, for each seed, how much higher the method's loss is than the baseline's after the same time."""
    losses = {run.seed: _loss_at(run.seconds, baseline[baseline.seed == run.seed]) for run in method.itertuples()}
    return method.set_index("seed").eval_loss - pandas.Series(losses)


def contradiction(runs: pandas.DataFrame) -> tuple[pandas.Series, pandas.Series] | None:
    """Return two runs of one method whose times cannot both be right, with the slower first, or None."""
    for first, second in itertools.permutations((run for _, run in runs.iterrows()), 2):
        is_shorter = first.seed == second.seed and first.steps * _CLEARLY_LONGER <= second.steps
        is_far_slower = first.seconds / first.steps > _MOST_SPREAD * second.seconds / second.steps
        if is_far_slower or (is_shorter and first.seconds >= second.seconds):
            return first, second
    return None


def can_time(method: pandas.DataFrame, baseline: pandas.DataFrame) -> bool:
    """Return whether the times of both are consistent."""
    return contradiction(method) is None and contradiction(baseline) is None


def can_compare(method: pandas.DataFrame, baseline: pandas.DataFrame) -> bool:
    """Return whether no run of either has diverged."""
    return not (method.eval_loss.isna().any() or baseline.eval_loss.isna().any())


def missing_for_time(method: pandas.DataFrame, baseline: pandas.DataFrame) -> Side | None:
    """Return which baseline runs are missing for its times to bracket the method's in every seed, or None."""
    if not can_time(method, baseline):
        return None
    seconds = method.set_index("seed").seconds.sort_index()
    by_seed = baseline.groupby("seed").seconds
    if (seconds > by_seed.max()).any():
        return "longer"
    return "shorter" if (seconds < by_seed.min()).any() else None


def missing_for_loss(method: pandas.DataFrame, baseline: pandas.DataFrame) -> Side | None:
    """Return which baseline runs are missing for its losses to bracket the method's mean loss, or None."""
    loss = method.eval_loss.mean()
    ends = over_seeds(baseline, "steps").eval_loss
    if ends.min() > loss:
        return "longer"
    return "shorter" if ends.iloc[0] < loss else None


def _loss_at(seconds: float, runs: pandas.DataFrame) -> float:
    """Interpolate the loss in log time. If a longer run ends worse, the shorter counts, as it fits in the time."""
    runs = runs.sort_values("seconds")
    return float(np.interp(math.log(seconds), np.log(runs.seconds), runs.eval_loss.cummin(), math.nan, math.nan))


def _cost_of(loss: float, ends: pandas.DataFrame) -> tuple[float, float]:
    """Return the tokens and the seconds at which the line through the final losses `ends` first falls to `loss`."""
    [reached] = np.nonzero(ends.eval_loss.to_numpy() <= loss)
    if not len(reached) or ends.eval_loss.iloc[0] < loss:
        return math.nan, math.nan
    bracket = ends.iloc[max(reached[0] - 1, 0) : reached[0] + 1]
    tokens, seconds = (np.interp(-loss, -bracket.eval_loss, np.log(bracket[cost])) for cost in ("tokens", "seconds"))
    return math.exp(tokens), math.exp(seconds)
