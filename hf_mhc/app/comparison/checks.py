"""What would make a comparison's figures mean something else than they say."""

from collections.abc import Iterable

from hf_mhc.app.comparison import inputs
from hf_mhc.app.comparison.plan import Plan
from hf_mhc.app.comparison.trial import processes
from hf_mhc.app.data import files
from hf_mhc.app.recipe import DataSource


def check(plan: Plan) -> None:
    if plan.tune_rates:
        _check_search(plan)
    if processes() > 1 and any(trial.needs_own_process for trial in plan.first_trials):
        raise ValueError("Under a launcher, that tracker would log all runs as one. Set report_to to tensorboard.")
    if processes() > 1 and plan.timed_steps:
        raise ValueError("compare.timed_steps needs a process for each method. Remove it, or the launcher.")
    if second := plan.trials[0].second_text:
        train, held_out = (_contents(plan.trials[0].recipe.data.sources(part)) for part in ("train", "eval"))
        if (own := _contents([second.as_source()])) & (train - held_out) and own != train:
            raise ValueError("compare.second_text lies within data.train, so it would be trained on. Move it.")


def _check_search(plan: Plan) -> None:
    for trial in plan.first_trials:
        if not trial.rate:
            raise ValueError(
                f"Method {trial.method!r} has a learning rate of 0, from which no search can begin. "
                "Give it a first guess, or set compare.tune_rates to false."
            )
    if plan.validation is None:
        return
    own, data = _contents([plan.validation]), plan.trials[0].recipe.data
    for part, harm in (("eval", "chosen on the data that is reported"), ("train", "chosen for learning it by heart")):
        if own & _contents(data.sources(part)):
            raise ValueError(
                f"compare.validation shares data with data.{part}, so the rates would be {harm}. "
                "Name other data, or set compare.tune_rates to true in its place."
            )


def _contents(sources: Iterable[DataSource]) -> set[object]:
    found: set[object] = set()
    for source in sources:
        if files.is_on_hub(source):
            found.add((source.source, source.subset, source.split))
        else:
            alone = (source.model_copy(update={"source": part}) for part in files.find(source).parts)
            found |= {inputs.data(each, streaming=True) for each in alone}
    return found
