"""Put a comparison into words: its table, notes on how to read it, and a verdict in one sentence."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas

from hf_mhc.app.comparison import equal_time, tuning
from hf_mhc.app.comparison.lengths import Lengths
from hf_mhc.app.comparison.results import CONFIDENCE, PER_BYTE, over_seeds, paired
from hf_mhc.app.output import printable

ON_TRAINING_DATA = "eval_loss_is_on_training_data"

_FORMATS = {"learning_rate": "{:.3g}", "tokens": "{:.0f}", "baseline_tokens": "{:.0f}"}


def as_text(table: pandas.DataFrame) -> str:
    """Return the table as text. The figures on copies and at equal time are set apart, or it would be too wide."""
    timed = [name for name in ("tokens", *equal_time.COLUMNS) if name in table]
    copies = [name for name in table.columns if name.startswith(("copy_", "other_"))]
    names = [name for name in ("size", "method") if name in table]
    parts = [table.drop(columns=[*copies, *timed, "unit"])]
    parts += [table[[*names, *columns]] for columns in (copies, timed) if columns]
    formats = {name: text.format for name, text in _FORMATS.items()} | dict.fromkeys(names, printable)
    return "\n\n".join(part.to_string(index=False, float_format="{:.4f}".format, formatters=formats) for part in parts)


def unit_notes(unit: str) -> Iterator[str]:
    if unit == PER_BYTE:
        yield (
            "The methods have different tokenizers, so their differences are in bits per byte. "
            "For equal tokens, they have read different amounts of text."
        )


def data_notes(runs: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if any(run.get(ON_TRAINING_DATA) for run in runs):
        yield "Every loss here is on rows of data.train, so it shows what was memorised. Give data.eval other rows."
    if dropped := max(run.get("dropped_rows", 0) for run in runs):
        yield f"{dropped:,} rows of data.train were dropped, because they are held out too."


def copy_notes(table: pandas.DataFrame, baseline: str) -> Iterator[str]:
    """Name each method that is clearly worse than the baseline on tokens that it could copy from its context."""
    for _, row in table.iterrows():
        if _is_worse_on_copies(row):
            yield (
                f"On tokens that can be copied from the context, the loss of {printable(row.method)} is "
                f"{_figure(row, 'copy', 'tokens')}, so it may not have learned to copy as {printable(baseline)} has."
            )


def _is_worse_on_copies(row: pandas.Series) -> bool:
    return bool(row.get("copy_low", math.nan) > 0)


def tuning_notes(tried: dict[str, tuning.Losses]) -> Iterator[str]:
    """Yield a note for each method whose search for a rate ended without a best rate inside its range."""
    for method, losses in tried.items():
        name = printable(method)
        rate = tuning.best(losses)
        if math.isinf(losses[rate]):
            yield f"For {name}, every rate down to {rate:.3g} diverged. Give it a lower training.learning_rate."
        elif tuning.is_at_edge(losses):
            yield (
                f"For {name}, the best rate, {rate:.3g}, is still at the edge of the {len(losses)} that were tried. "
                "To search further, make it that method's training.learning_rate."
            )


def length_notes(runs: pandas.DataFrame, baseline: str, lengths: Lengths) -> Iterator[str]:
    """Yield what limits the figures at equal time: repeated data, contradictory times, or missing baseline runs."""
    base = printable(baseline)
    ends = over_seeds(lengths.runs, "steps")
    if runs.repeats.any():
        yield "The planned runs see tokens twice, and any longer runs see them more often still."
    for method, method_runs in runs.groupby("method", sort=False):
        if pair := equal_time.contradiction(lengths.runs if method == baseline else method_runs):
            slow, fast = (f"{run.seconds:,.1f} seconds for {run.steps:,.0f} steps with seed {run.seed}" for run in pair)
            yield (
                f"The times of {printable(method)} contradict each other: it took {slow}, but {fast}. So no figure "
                "rests on them. Set compare.timed_steps, or compare again in a new folder on an idle machine."
            )
    for method, method_runs in runs[runs.method != baseline].groupby("method", sort=False):
        if not equal_time.can_compare(method_runs, lengths.runs):
            continue
        name = printable(method)
        if side := equal_time.missing_for_time(method_runs, lengths.runs):
            yield f"Equal time with {name} needs a {side} run of {base}, but {lengths.limits[side]}."
        if side := equal_time.missing_for_loss(method_runs, lengths.runs):
            verb, end = ("did not reach", ends.iloc[-1]) if side == "longer" else ("had passed", ends.iloc[0])
            yield (
                f"In {end.tokens:,.0f} tokens and {end.seconds:,.1f} seconds, {base} {verb} the loss of {name}; "
                f"{lengths.limits[side]}."
            )


def stream_notes(
    runs: pandas.DataFrame,
    baseline: str,
    streams: dict[str, int | None],
    lengths: pandas.DataFrame | None,
    boundaries: Mapping[str, str] = {},
) -> Iterator[str]:
    """Yield how each method with several `streams` differs from a single stream. `lengths` are the baseline's runs.

    The single stream must have the same boundary, or the effect of tables would be credited to the streams.
    """
    finished = {
        name: method_runs
        for name, method_runs in runs.groupby("method", sort=False)
        if method_runs.eval_loss.notna().all()
    }
    if baseline not in finished or streams[baseline]:
        return
    singles = {boundaries.get(name): name for name in reversed(finished) if streams[name] == 1}
    loss = {name: method_runs.set_index("seed").eval_loss for name, method_runs in finished.items()}
    for method in (name for name in finished if (streams[name] or 0) > 1):
        if (single := singles.get(boundaries.get(method))) is None:
            continue
        row = paired("all", loss[method] - loss[baseline]) | paired("eval", loss[method] - loss[single])
        note = f"Against {printable(single)}, the loss of {printable(method)} is {_figure(row, 'eval', 'tokens')}"
        if lengths is not None and all(equal_time.can_time(finished[name], lengths) for name in (method, single)):
            several, one = (equal_time.differences(finished[name], lengths) for name in (method, single))
            row |= paired("time", several - one)
            if not math.isnan(row["time_difference"]):
                note += f" and {_figure(row, 'time', 'time')}"
        if row["all_high"] < 0 and row["eval_high"] < 0:
            share = min(1, row["eval_difference"] / row["all_difference"])
            note += (
                f", so {share:.0%} of its improvement over {printable(baseline)} at equal tokens is due to the streams"
            )
        elif row["all_high"] < 0:
            note += f", so none of its improvement over {printable(baseline)} is shown to be due to the streams"
        yield f"{note}."


def verdict(
    table: pandas.DataFrame, baseline: str, tried: dict[str, tuning.Losses], loss_name: str = "held-out loss"
) -> str:
    """Return the verdict on the method that did best: at equal time if that is known for all, else at equal tokens."""
    base = printable(baseline)
    others = table[table.method != baseline]
    if table.eval_loss[table.method == baseline].isna().all():
        return f"There is no verdict, because the baseline, {base}, diverged."
    if (finished := others[others.eval_loss.notna()]).empty:
        return f"Every method but the baseline, {base}, diverged."
    is_timed = "time_difference" in table and finished.time_difference.notna().all()
    row = finished.loc[finished["time_difference" if is_timed else "eval_difference"].idxmin()]
    name = printable(row.method) + (f", the best of {len(others)} methods," if len(others) > 1 else "")
    figures = _figure(row, "eval", "tokens")
    caveats = ["it is clearly worse on copies"] if _is_worse_on_copies(row) else []
    if math.isnan(row.get("time_difference", math.nan)):
        claim = _claim(
            row, "eval", "learns more from each token", "learns less from each token", "is not shown to differ"
        )
        caveats.append("equal time was not measured")
    else:
        claim = _claim(row, "time", "is worth its time", "is not worth its time", "is not shown to be worth its time")
        figures += f" and {_figure(row, 'time', 'time')}"
    if not math.isnan(row.get("tokens_ratio", math.nan)) and (row.eval_high < 0 or row.eval_low > 0):
        time = "" if math.isnan(row.time_ratio) else f" and {row.time_ratio:.2f} times the time"
        figures += f", and {base} needs {row.tokens_ratio:.2f} times the tokens{time} to reach it"
    if not tried:
        caveats.append("the rates were not tuned here")
    elif any(tuning.is_at_edge(tried[method]) for method in (row.method, baseline)):
        caveats.append("a best rate is at the edge of its search")
    ending = f"; but {' and '.join(caveats)}" if caveats else ""
    unit = f", in {PER_BYTE}," if row.get("unit") == PER_BYTE else ""
    return f"Against {base}, {name} {claim}: its {loss_name}{unit} is {figures}{ending}."


def _claim(row: pandas.Series, prefix: str, better: str, worse: str, unclear: str) -> str:
    """Choose the claim that the confidence interval in the columns with this prefix supports."""
    if row[f"{prefix}_high"] < 0:
        return better
    return worse if row[f"{prefix}_low"] > 0 else unclear


def _figure(row: Mapping[str, float], prefix: str, equal: str) -> str:
    """Describe the difference in the columns with this prefix, as in "0.0100 lower at equal time (...)"."""
    mean = row[f"{prefix}_difference"]
    return f"{abs(mean):.4f} {'lower' if mean < 0 else 'higher'} at equal {equal} ({_interval(row, prefix)})"


def _interval(row: Mapping[str, float], prefix: str) -> str:
    low, high = row[f"{prefix}_low"], row[f"{prefix}_high"]
    if math.isnan(low):
        return "one seed, so it may be chance"
    interval = f"{CONFIDENCE:.0%} confidence interval {low:+.4f} to {high:+.4f}"
    return f"{interval}, which includes zero" if low <= 0 <= high else interval
