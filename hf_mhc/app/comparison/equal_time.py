"""Read a method against the baseline's runs of several lengths. Only the ends of complete runs count."""

import itertools
import math
from typing import Literal

import numpy as np
import pandas

from hf_mhc.app.comparison.results import over_seeds, paired

Side = Literal["longer", "shorter"]
_NEEDS = ("baseline_tokens", "baseline_seconds", "tokens_ratio", "time_ratio")
COLUMNS = ("time_difference", "time_low", "time_high", *_NEEDS)
_TIMED = ("time_difference", "time_low", "time_high", "baseline_seconds", "time_ratio")
# Runs within a tenth of each other's length may swap places by chance. Their speeds may not lie twice apart.
_CLEARLY_LONGER, _MOST_SPREAD = 1.1, 2


def added_to(
    table: pandas.DataFrame, runs: pandas.DataFrame, baseline: str, ends: pandas.DataFrame
) -> pandas.DataFrame:
    """`runs` are the planned ones, and `ends` the baseline's of every length."""
    rows = [
        {"method": method, "tokens": own.tokens.mean()} | ({} if method == baseline else _figures(own, ends))
        for method, own in runs.groupby("method")
    ]
    return table.merge(pandas.DataFrame(rows), "left", "method")


def _figures(own: pandas.DataFrame, baseline: pandas.DataFrame) -> dict[str, float]:
    """`own` has a run for each seed, and `baseline` one for each seed and length. Nothing is extrapolated."""
    if not can_compare(own, baseline):
        return dict.fromkeys(COLUMNS, math.nan)
    tokens, seconds = _cost_of(own.eval_loss.mean(), over_seeds(baseline, "steps"))
    needs = tokens, seconds, tokens / own.tokens.mean(), seconds / own.seconds.median()
    figures = paired("time", differences(own, baseline)) | dict(zip(_NEEDS, needs, strict=True))
    return figures if can_time(own, baseline) else figures | dict.fromkeys(_TIMED, math.nan)


def differences(own: pandas.DataFrame, baseline: pandas.DataFrame) -> pandas.Series:
    """For each seed, how much higher the method's loss is than the baseline's after the same time."""
    losses = {run.seed: _loss_at(run.seconds, baseline[baseline.seed == run.seed]) for run in own.itertuples()}
    return own.set_index("seed").eval_loss - pandas.Series(losses)


def contradiction(runs: pandas.DataFrame) -> tuple[pandas.Series, pandas.Series] | None:
    """Two runs of one method whose times cannot both be right. The first was the slower."""
    for first, second in itertools.permutations((run for _, run in runs.iterrows()), 2):
        is_shorter = first.seed == second.seed and first.steps * _CLEARLY_LONGER <= second.steps
        is_far_slower = first.seconds / first.steps > _MOST_SPREAD * second.seconds / second.steps
        if is_far_slower or (is_shorter and first.seconds >= second.seconds):
            return first, second
    return None


def can_time(own: pandas.DataFrame, baseline: pandas.DataFrame) -> bool:
    return contradiction(own) is None and contradiction(baseline) is None


def can_compare(own: pandas.DataFrame, baseline: pandas.DataFrame) -> bool:
    return not (own.eval_loss.isna().any() or baseline.eval_loss.isna().any())


def lacks_for_time(own: pandas.DataFrame, baseline: pandas.DataFrame) -> Side | None:
    """The runs that the baseline lacks, to lie on both sides of the method's time in every seed."""
    if not can_time(own, baseline):
        return None
    seconds, by_seed = own.set_index("seed").seconds.sort_index(), baseline.groupby("seed").seconds
    if (seconds > by_seed.max()).any():
        return "longer"
    return "shorter" if (seconds < by_seed.min()).any() else None


def lacks_for_loss(own: pandas.DataFrame, baseline: pandas.DataFrame) -> Side | None:
    """The runs that the baseline lacks, to lie on both sides of the method's mean loss."""
    loss, ends = own.eval_loss.mean(), over_seeds(baseline, "steps").eval_loss
    if ends.min() > loss:
        return "longer"
    return "shorter" if ends.iloc[0] < loss else None


def _loss_at(seconds: float, runs: pandas.DataFrame) -> float:
    """Where a longer run ends worse, the shorter one counts, since it would have fitted into the time."""
    runs = runs.sort_values("seconds")
    return float(np.interp(math.log(seconds), np.log(runs.seconds), runs.eval_loss.cummin(), math.nan, math.nan))


def _cost_of(loss: float, ends: pandas.DataFrame) -> tuple[float, float]:
    """The tokens and the seconds at which the line through `ends` first comes down to `loss`."""
    [reached] = np.nonzero(ends.eval_loss.to_numpy() <= loss)
    if not len(reached) or ends.eval_loss.iloc[0] < loss:
        return math.nan, math.nan
    around = ends.iloc[max(reached[0] - 1, 0) : reached[0] + 1]
    tokens, seconds = (np.interp(-loss, -around.eval_loss, np.log(around[cost])) for cost in ("tokens", "seconds"))
    return math.exp(tokens), math.exp(seconds)
