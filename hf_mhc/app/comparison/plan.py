"""Expand a recipe and its `compare` section into a plan, with one trial for each method and seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from hf_mhc.app import recipe as recipes
from hf_mhc.app import recipe_file
from hf_mhc.app.comparison import controls
from hf_mhc.app.comparison.trial import SecondText, Settings, Trial, as_file_name, dotted, with_changes
from hf_mhc.app.ignored_keys import ignored_keys, value_at
from hf_mhc.app.recipe import DataSource, Recipe, Section

MOST_RUNS = 1000

_SET_BY_COMPARE = ("seed", "data_seed", "push_to_hub", "resume_from_checkpoint")
_MAY_DIFFER_BY_SIZE = ("compare.seeds", "compare.tune_rates", "compare.timed_steps", "compare.keep_models")
_LENGTH_KEYS = ("max_steps", "max_tokens", "num_train_epochs")
_BATCH_KEYS = (*_LENGTH_KEYS, "per_device_train_batch_size", "gradient_accumulation_steps")


class CompareSection(Section):
    """The `compare` section. Each method and each size is a set of changes to the recipe."""

    methods: controls.Methods = pydantic.Field({})
    baseline: str | None = None
    seeds: list[Annotated[int, pydantic.Field(ge=0, lt=2**32)]] = pydantic.Field([0, 1, 2], min_length=1)
    second_text: SecondText | None = None
    tune_rates: bool | None = None
    validation: str | dict[str, Any] | None = None
    equal_time: bool = False
    timed_steps: Annotated[int, pydantic.Field(ge=2)] | None = None
    keep_models: bool = False
    sizes: dict[str, dict[str, Any] | None] = pydantic.Field({})

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(
                "A seed is listed twice, which would make the confidence interval too narrow. List each once."
            )
        if len(self.sizes) == 1:
            raise ValueError("A ladder needs two sizes or more. Add one to sizes, or remove that key.")
        return self


@dataclass(frozen=True)
class Plan:
    """The trials of a comparison at one size."""

    folder: Path  # The tables and plots go here. The runs are stored in `Trial.folder`, which all sizes share.
    baseline: str
    trials: list[Trial]
    tune_rates: bool = False
    validation: DataSource | None = None
    equal_time: bool = False
    timed_steps: int | None = None
    keep_models: bool = False

    @property
    def is_thorough(self) -> bool:
        """Return whether the held-out loss is also to be measured during training."""
        return self.tune_rates or self.equal_time

    @property
    def first_trials(self) -> list[Trial]:
        """Return one trial of each method: that of the first seed."""
        return [trial for trial in self.trials if trial.seed == self.trials[0].seed]


@dataclass(frozen=True)
class Ladder:
    """The same comparison at several sizes."""

    folder: Path
    baseline: str
    sizes: dict[str, Plan]


def load_plan(path: Path, overrides: Sequence[str] = ()) -> Plan | Ladder:
    """Read a recipe, and check every method's version of it before any runs."""
    values = recipe_file.read_values(path, overrides)
    section = _section(values, str(path))
    _refuse_too_many(max(2, len(section.methods)) * len(section.sizes), str(path))
    # Keys of the file that an override such as tune=full leaves without effect are not the user's mistake.
    in_file = recipe_file.read_values(path, ())
    newly_ignored = ignored_keys(values).keys() - ignored_keys(in_file)
    switched_off = {key for key in newly_ignored if value_at(in_file, key) == value_at(values, key)}
    if not section.sizes:
        return _plan(values, str(path), switched_off)
    sized = {
        name: _values_at_size(values, changes or {}, f"{path}: size {name!r}")
        for name, changes in section.sizes.items()
    }
    plans = {name: _plan(each, f"{path}: size {name!r}", switched_off) for name, each in sized.items()}
    _refuse_too_many(sum(len(each.trials) for each in plans.values()), str(path))
    first, *others = plans.values()
    if any(each.baseline != first.baseline for each in others):
        raise ValueError(f"{path}: every size needs the same baseline. Keep {first.baseline!r} in each.")
    folders = (first.folder / "sizes" / f"{number}-{as_file_name(name)}" for number, name in enumerate(plans, 1))
    sizes = {name: replace(plans[name], folder=folder) for name, folder in zip(plans, folders, strict=True)}
    return Ladder(first.folder, first.baseline, sizes)


def _section(values: Settings, where: str) -> CompareSection:
    return recipes.validate(CompareSection, values.get("compare") or {}, f"{where}: compare")


def _refuse_too_many(runs: int, where: str) -> None:
    if runs > MOST_RUNS:
        raise ValueError(
            f"{where} plans {runs:,} runs, and a comparison takes at most {MOST_RUNS:,}. "
            "List fewer compare.seeds, compare.methods or compare.sizes."
        )


def _values_at_size(values: Settings, changes: dict[str, Any], where: str) -> Settings:
    """Return the recipe's values with one size's changes."""
    values = dict(values)
    for key, value in dotted(changes):
        may_differ = key in _MAY_DIFFER_BY_SIZE or key.startswith("compare.methods.")
        if key == "training.output_dir" or (key.partition(".")[0] == "compare" and not may_differ):
            raise ValueError(f"{where} changes {key}, which all sizes share. Set it for all.")
        recipe_file.set_value(values, key, value)
    return values


def _plan(values: Settings, where: str, switched_off: set[str]) -> Plan:
    """Return the plan for one size. The keys in `switched_off` may be without effect."""
    section = _section(values, where)
    shared = recipes.validate(Recipe, {key: value for key, value in values.items() if key != "compare"}, where)
    methods = section.methods or controls.default_methods(shared)
    _refuse_too_many(len(methods) * len(section.seeds), where)
    if len(methods) < 2:
        raise ValueError("A comparison needs two methods or more. Add one to compare.methods.")
    baseline = section.baseline or next(iter(methods))
    if baseline not in methods:
        raise ValueError(f"compare.baseline is {baseline!r}, which is no method. Choose from {', '.join(methods)}.")
    changed = {
        name: _method_recipe(shared, changes or {}, f"{where}: method {name!r}") for name, changes in methods.items()
    }
    for key, remedy in _ignored(changed, methods):
        if key not in switched_off:
            raise ValueError(f"{where}: {key} would be ignored{remedy}")
    folder = Path(shared.training["output_dir"])
    tune_rates = section.validation is not None if section.tune_rates is None else section.tune_rates
    validation = _validation(section.validation, shared, f"{where}: compare.validation")
    splits_held_out = tune_rates and validation is None and not shared.data.eval
    reserved = (validation,) if validation else ()
    # The trials run seed by seed, so that a drift in the machine's speed affects every method alike.
    trials = [
        Trial(name, seed, recipe, section.second_text, folder, "reported" if splits_held_out else None, reserved)
        for seed in section.seeds
        for name, recipe in changed.items()
    ]
    return Plan(
        folder, baseline, trials, tune_rates, validation, section.equal_time, section.timed_steps, section.keep_models
    )


def _ignored(changed: dict[str, Recipe], methods: controls.Methods) -> Iterator[tuple[str, str]]:
    """Yield each key that has no effect in any method, or in the one that sets it, with the end of its error."""
    by_method = {name: ignored_keys(recipe.model_dump()) for name, recipe in changed.items()}
    for name, remedies in by_method.items():
        for key, remedy in remedies.items():
            if any(f"{each}.".startswith(f"{key}.") for each, _ in dotted(methods[name] or {})):
                yield key, f" in the method {name!r}. {remedy}, or remove it."
            elif all(key in each for each in by_method.values()):
                yield key, f". {remedy}, or remove it."


def _validation(given: str | dict[str, Any] | None, recipe: Recipe, where: str) -> DataSource | None:
    """Return the source that `compare.validation` names, with the recipe's shared data keys filled in."""
    if given is None:
        return None
    shared = recipe.data.model_dump(include={"subset", "template", "documents"}) | {"split": "validation"}
    source = recipes.validate(DataSource, shared | ({"source": given} if isinstance(given, str) else given), where)
    if source.weight:
        raise ValueError(f"{where} is read whole, so it takes no weight. Remove it.")
    return source


def _method_recipe(shared: Recipe, changes: dict[str, Any], where: str) -> Recipe:
    """Return one method's recipe. Raise if it would not get the same batches as the others."""
    recipe = with_changes(shared, changes, where)
    for key in _SET_BY_COMPARE:
        if recipe.training.get(key):
            raise ValueError(f"{where}: a comparison sets training.{key} itself. Remove it; seeds go in compare.seeds.")
    differing = [f"training.{key}" for key in _BATCH_KEYS if recipe.training.get(key) != shared.training.get(key)]
    if recipe.data != shared.data:
        differing.append("data")
    if differing:
        raise ValueError(f"{where} changes {differing[0]}, but all methods get the same batches. Set it for all.")
    return recipe
