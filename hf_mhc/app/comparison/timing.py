"""Replace each run's own wall-clock time with one from interleaved timing, for `compare.timed_steps`."""

import itertools
import sys
from collections.abc import Sequence

from hf_mhc.app.comparison import store
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.plan import Plan

# The seconds per step, by method and seed.
StepSeconds = dict[tuple[str, int], float]


def measure_interleaved(plan: Plan, records: Sequence[Figures]) -> StepSeconds:
    """Time the methods that did not diverge, seed by seed, so that the confidence intervals cover timing noise too."""
    if plan.timed_steps is None:
        return {}
    finished = (trial for trial, run in zip(plan.trials, records, strict=True) if run["eval_loss"] is not None)
    step_seconds: StepSeconds = {}
    for seed, group in itertools.groupby(finished, lambda trial: trial.seed):
        print(f"Timing the methods with their steps interleaved, for seed {seed}", file=sys.stderr)
        trials = list(group)
        for trial, seconds in zip(trials, store.seconds_per_step(trials, plan.timed_steps), strict=True):
            step_seconds[trial.method, seed] = seconds
    return step_seconds


def retimed(run: Figures, step_seconds: StepSeconds) -> Figures:
    """Return the run's figures with every time recomputed from its seconds per step, if those were measured."""
    if (per_step := step_seconds.get((run["method"], run["seed"]))) is None or run["eval_loss"] is None:
        return run
    held_out = [point | {"seconds": per_step * point["step"]} for point in run["held_out"]]
    return run | {"seconds": per_step * run["steps"], "held_out": held_out}
