"""Take each run's time from steps that the methods make in turns, in place of the run's own clock."""

import itertools
import sys
from collections.abc import Sequence

from hf_mhc.app.comparison import store
from hf_mhc.app.comparison.measure import Figures
from hf_mhc.app.comparison.plan import Plan

# The seconds of a step, by method and seed.
StepSeconds = dict[tuple[str, int], float]


def in_turns(plan: Plan, records: Sequence[Figures]) -> StepSeconds:
    """Each seed is timed by itself, so that the intervals over the seeds also cover the noise of the timing."""
    if plan.timed_steps is None:
        return {}
    finished = (trial for trial, run in zip(plan.trials, records, strict=True) if run["eval_loss"] is not None)
    paces: StepSeconds = {}
    for seed, group in itertools.groupby(finished, lambda trial: trial.seed):
        print(f"Timing the methods in turns, with seed {seed}", file=sys.stderr)
        trials = list(group)
        paces |= zip(((trial.method, seed) for trial in trials), store.paces(trials, plan.timed_steps), strict=True)
    return paces


def at_pace(run: Figures, paces: StepSeconds) -> Figures:
    if (pace := paces.get((run["method"], run["seed"]))) is None or run["eval_loss"] is None:
        return run
    on_the_way = [point | {"seconds": pace * point["step"]} for point in run["held_out"]]
    return run | {"seconds": pace * run["steps"], "held_out": on_the_way}
