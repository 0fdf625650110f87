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

# The loss at each rate that was tried. That of a run that diverged is infinite.
Losses = dict[float, float]


def tune(plan: Plan) -> dict[str, Losses]:
    """Every run has one seed, which no reported run has."""
    reported = {trial.seed for trial in plan.trials}
    seed = next(each for each in itertools.count(_SEED) if each not in reported)
    firsts = {trial.method: trial for trial in plan.first_trials}

    def loss(method: str, rate: float) -> float:
        print(f"Tuning {method!r} at the rate {rate:.3g}", file=sys.stderr)
        found = store.trained(_screening(firsts[method], rate, seed, plan.validation))["eval_loss"]
        return math.inf if found is None else float(found)

    return search({method: trial.rate for method, trial in firsts.items()}, loss)


def _screening(trial: Trial, rate: float, seed: int, validation: DataSource | None) -> Trial:
    # Without data.eval, rows of the training data are held out.
    changes = {"training.learning_rate": rate, "data.eval": validation and [validation.model_dump()]}
    reported = tuple(trial.given.data.sources("eval"))
    return trial.changed(changes, seed=seed, second_text=None, half=trial.half and "validation", reserved=reported)


def search(guesses: dict[str, float], loss: Callable[[str, float], float]) -> dict[str, Losses]:
    """While any method's best rate is at the edge of its grid, every method gets one more run."""
    tried = {
        name: {rate: loss(name, rate) for rate in (guess, guess / 2, guess * 2)} for name, guess in guesses.items()
    }
    while any(is_at_edge(losses) and len(losses) < MOST_RATES for losses in tried.values()):
        for name, losses in tried.items():
            rate = next_rate(losses)
            losses[rate] = loss(name, rate)
    return tried


def best(losses: Losses) -> float:
    """If every run diverged, the lowest rate."""
    return min(losses, key=lambda rate: (losses[rate], rate if math.isinf(losses[rate]) else 0))


def is_at_edge(losses: Losses) -> bool:
    return best(losses) in (min(losses), max(losses))


def next_rate(losses: Losses) -> float:
    """Beyond the edge, or else halfway to the better neighbour of the best rate."""
    rates, rate = sorted(losses), best(losses)
    if is_at_edge(losses):
        return rate / 2 if rate == rates[0] else rate * 2
    place = rates.index(rate)
    return math.sqrt(rate * min(rates[place - 1], rates[place + 1], key=losses.__getitem__))


def as_table(tried: dict[str, Losses]) -> pandas.DataFrame:
    rows = [
        {"method": name, "learning_rate": rate, "validation_loss": losses[rate], "chosen": rate == best(losses)}
        for name, losses in tried.items()
        for rate in sorted(losses)
    ]
    return pandas.DataFrame(rows).replace({"validation_loss": {math.inf: math.nan}})
