"""Refuse a plan whose figures would be misleading, before anything is trained."""

from collections.abc import Iterable

from hf_mhc.app.comparison import inputs
from hf_mhc.app.comparison.plan import Plan
from hf_mhc.app.comparison.trial import processes
from hf_mhc.app.data import files
from hf_mhc.app.recipe import DataSource


def check(plan: Plan) -> None:
    """Raise if the plan does not suit the launcher, or would evaluate on data that it trains or tunes on."""
    if plan.tune_rates:
        _check_search(plan)
    if processes() > 1 and any(trial.needs_own_process for trial in plan.first_trials):
        raise ValueError(
            "Under torchrun or accelerate launch, all runs share their processes, so the tracker in training.report_to "
            "would log them as one run. Set report_to to tensorboard."
        )
    if processes() > 1 and plan.timed_steps:
        raise ValueError(
            "compare.timed_steps starts a process for each method, which it cannot do under torchrun or accelerate "
            "launch. Remove that key, or run without a launcher."
        )
    if second := plan.trials[0].second_text:
        train, held_out = (_contents(plan.trials[0].recipe.data.sources(part)) for part in ("train", "eval"))
        second_files = _contents([second.as_source()])
        if second_files & (train - held_out) and second_files != train:
            raise ValueError("compare.second_text lies within data.train, so it would be trained on. Move it.")


def _check_search(plan: Plan) -> None:
    """Raise if the search for rates has no first guess, or if its validation data overlaps other data."""
    for trial in plan.first_trials:
        if not trial.rate:
            raise ValueError(
                f"Method {trial.method!r} has a learning rate of 0, from which no search can begin. "
                "Give it a first guess, or set compare.tune_rates to false."
            )
    if plan.validation is None:
        return
    validation = _contents([plan.validation])
    data = plan.trials[0].recipe.data
    for part, harm in (("eval", "chosen on the data that is reported"), ("train", "chosen for memorising it")):
        if validation & _contents(data.sources(part)):
            raise ValueError(
                f"compare.validation shares data with data.{part}, so the rates would be {harm}. "
                "Name other data, or set compare.tune_rates to true in its place."
            )


def _contents(sources: Iterable[DataSource]) -> set[object]:
    """Return an identity for each local file and each Hub split of the sources, so that an overlap can be found."""
    identities: set[object] = set()
    for source in sources:
        if files.is_on_hub(source):
            identities.add((source.source, source.subset, source.split))
        else:
            single_files = (source.model_copy(update={"source": part}) for part in files.find(source).parts)
            identities |= {inputs.data(each, streaming=True) for each in single_files}
    return identities
