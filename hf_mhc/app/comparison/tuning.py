"""Choose each method's learning rate on validation data, with the same number of runs for each."""

import itertools
import math
import sys
from collections.abc import Callable

import pandas

from hf_mhc.app.comparison import store
from hf_mhc.app.comparison.plan import Plan
from hf_mhc.app.comparison.trial import Trial
from hf_mhc.app.recipe import DataSource

MOST_RATES = 8
_SEED = 1000

# The loss at each rate that was tried, which is infinite for a run that diverged.
Losses = dict[float, float]


def tune(plan: Plan) -> dict[str, Losses]:
    """Return each method's validation losses by rate. All of these runs use one seed, which no reported run has."""
    reported = {trial.seed for trial in plan.trials}
    seed = next(each for each in itertools.count(_SEED) if each not in reported)
    firsts = {trial.method: trial for trial in plan.first_trials}

    def loss(method: str, rate: float) -> float:
        print(f"Tuning {method!r} at the rate {rate:.3g}", file=sys.stderr)
        value = store.trained(_tuning_trial(firsts[method], rate, seed, plan.validation))["eval_loss"]
        return math.inf if value is None else float(value)

    return search({method: trial.rate for method, trial in firsts.items()}, loss)


def _tuning_trial(trial: Trial, rate: float, seed: int, validation: DataSource | None) -> Trial:
    """Return the trial that tries `rate`. Without `validation`, it evaluates on rows held out of the training data."""
    changes = {"training.learning_rate": rate, "data.eval": validation and [validation.model_dump()]}
    reported = tuple(trial.given.data.sources("eval"))
    return trial.changed(changes, seed=seed, second_text=None, half=trial.half and "validation", reserved=reported)


def search(guesses: dict[str, float], loss: Callable[[str, float], float]) -> dict[str, Losses]:
    """Search the rates around each guess. While any method's best is at an edge, every method gets one more run."""
    tried = {
        name: {rate: loss(name, rate) for rate in (guess, guess / 2, guess * 2)} for name, guess in guesses.items()
    }
    while any(is_at_edge(losses) and len(losses) < MOST_RATES for losses in tried.values()):
        for name, losses in tried.items():
            rate = next_rate(losses)
            losses[rate] = loss(name, rate)
    return tried


def best(losses: Losses) -> float:
    """Return the rate with the lowest loss, or the lowest rate if every run diverged."""
    return min(losses, key=lambda rate: (losses[rate], rate if math.isinf(losses[rate]) else 0))


def is_at_edge(losses: Losses) -> bool:
    return best(losses) in (min(losses), max(losses))


def next_rate(losses: Losses) -> float:
    """Return a rate beyond the edge if the best is there, and otherwise halfway, in log, to its better neighbour."""
    rates = sorted(losses)
    rate = best(losses)
    if is_at_edge(losses):
        return rate / 2 if rate == rates[0] else rate * 2
    index = rates.index(rate)
    return math.sqrt(rate * min(rates[index - 1], rates[index + 1], key=losses.__getitem__))


def as_table(tried: dict[str, Losses]) -> pandas.DataFrame:
    rows = [
        {"method": name, "learning_rate": rate, "validation_loss": losses[rate], "chosen": rate == best(losses)}
        for name, losses in tried.items()
        for rate in sorted(losses)
    ]
    return pandas.DataFrame(rows).replace({"validation_loss": {math.inf: math.nan}})
