"""Train the baseline for more and for fewer steps, until its runs bracket every method's time and loss."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pandas

from hf_mhc.app.comparison import equal_time
from hf_mhc.app.comparison.equal_time import Side
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.trial import Trial

_FACTORS = (1.5, 2, 3, 4)
_WOULD_REPEAT = "a longer run would see tokens twice, so give more data or plan fewer steps"


@dataclass
class Lengths:
    """The baseline's runs of every length, and for each side that still lacks runs, the reason."""

    runs: pandas.DataFrame
    limits: dict[Side, str] = field(default_factory=dict)


def extend(runs: pandas.DataFrame, baseline: str, train: Callable[[int, int], Figures]) -> Lengths:
    """Add the baseline runs that the planned `runs` need. `train` takes a seed and a number of steps."""
    planned = runs[runs.method == baseline]
    lengths = Lengths(planned)
    methods = [
        method
        for name, method in runs.groupby("method")
        if name != baseline and equal_time.can_compare(method, planned)
    ]
    for side in ("longer", "shorter"):
        if limit := _extend_side(lengths, side, planned, methods, train):
            lengths.limits[side] = limit
    return lengths


def _extend_side(
    lengths: Lengths,
    side: Side,
    planned: pandas.DataFrame,
    methods: list[pandas.DataFrame],
    train: Callable[[int, int], Figures],
) -> str | None:
    """Add ever longer, or ever shorter, runs to `lengths`. If some are still missing at the end, return the reason."""

    def is_lacking() -> bool:
        checks = equal_time.missing_for_time, equal_time.missing_for_loss
        return any(check(method, lengths.runs) == side for method in methods for check in checks)

    # A plan of several epochs has chosen to repeat its data.
    may_repeat = planned.repeats.any()
    steps_per_pass = planned.steps_a_pass.astype(float).min()
    most = math.inf if may_repeat or math.isnan(steps_per_pass) else steps_per_pass
    last = steps = int(planned.steps.max())
    for factor in _FACTORS:
        if not is_lacking():
            return None
        wanted = max(1, round(steps * factor if side == "longer" else steps / factor))
        if (length := int(min(wanted, most))) != last:
            more = []
            for seed in planned.seed:
                run = train(int(seed), length)
                more.append(run)
                if run["eval_loss"] is None:
                    return f"its run of {length} steps diverged"
                if run["repeats"] and not may_repeat:
                    return _WOULD_REPEAT
            lengths.runs = pandas.concat([lengths.runs, pandas.DataFrame(more)], ignore_index=True)
            last = length
        if wanted > most:
            return _WOULD_REPEAT if is_lacking() else None
    return f"no run is more than {_FACTORS[-1]} times {side} than planned" if is_lacking() else None


def stretched(trial: Trial, planned: int, steps: int) -> Trial:
    """Return the trial with its length, warm-up and schedules scaled from `planned` to `steps` steps."""
    recipe = trial.given.model_copy(deep=True)

    def scaled(count: float) -> float:
        """Scale a number of steps. A value below 1 is a fraction of the run, and stays as it is."""
        return count if not count or count < 1 else max(1, round(count * steps / planned))

    training = {key: value for key, value in recipe.training.items() if key not in ("max_tokens", "num_train_epochs")}
    if "warmup_steps" in training:
        training["warmup_steps"] = scaled(training["warmup_steps"])
    if given := training.get("lr_scheduler_kwargs"):
        given = json.loads(given) if isinstance(given, str) else given
        counts = {name: scaled(count) for name, count in given.items() if name.endswith("_steps")}
        training["lr_scheduler_kwargs"] = given | counts
    if (schedule := recipe.temperature_schedule) and schedule.steps:
        schedule.steps = int(scaled(schedule.steps))
    recipe.training = training | {"max_steps": steps}
    return replace(trial, given=recipe, second_text=None)
