"""A recipe with a `compare` section, spread out into one run for each method and seed."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from hf_mhc.app import recipe as recipes
from hf_mhc.app import recipe_file
from hf_mhc.app.recipe import Recipe, Section, Source

_SET_BY_COMPARE = ("seed", "data_seed", "push_to_hub", "resume_from_checkpoint")
_BATCH_KEYS = (
    "max_steps",
    "max_tokens",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
)


class SecondText(Section):
    """Text that no method trains on, to show forgetting."""

    source: str
    subset: str | None = None
    split: str = "test"
    template: str = "{text}"
    max_rows: pydantic.PositiveInt | None = None

    def as_source(self) -> Source:
        return Source(**self.model_dump(exclude={"max_rows"}))


class CompareSection(Section):
    """Each method is a set of changes to the recipe."""

    methods: dict[str, dict[str, Any] | None] = pydantic.Field({})
    baseline: str | None = None
    seeds: list[Annotated[int, pydantic.Field(ge=0, lt=2**32)]] = pydantic.Field([0, 1, 2], min_length=1)
    second_text: SecondText | None = None
    tune_rates: bool | None = None
    validation: str | dict[str, Any] | None = None
    equal_time: bool = False

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("A seed is listed twice, which would make the interval too narrow. List each once.")
        return self


@dataclass(frozen=True)
class Trial:
    """One run. `given` has no defaults filled in, so that the rates that follow another still do."""

    method: str
    seed: int
    given: Recipe
    second_text: SecondText | None
    folder: Path
    half: Literal["validation", "reported"] | None = None  # Of the held-out rows, where they must serve as both.
    tokenizer_of: "Trial | None" = None

    @functools.cached_property
    def recipe(self) -> Recipe:
        from hf_mhc.app.training.defaults import with_defaults

        recipe = with_defaults(self.given)
        recipe.training |= {"seed": self.seed, "data_seed": self.seed, "save_strategy": "no"}
        return recipe

    @property
    def rate(self) -> float:
        return float(self.recipe.training["learning_rate"])

    def changed(self, changes: dict[str, Any], **fields: Any) -> "Trial":
        """With these dotted keys set in its recipe."""
        return replace(self, given=_with(self.given, changes, f"method {self.method!r}"), **fields)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides the figures."""
        from hf_mhc.app.data import files

        values = self.recipe.settings(files.identity)
        if second := self.second_text:
            values["second_text"] = second.model_dump() | {"source": files.identity(second.as_source())}
        return values | ({"half": self.half} if self.half else {})

    @property
    def tokenizer(self) -> Path:
        """Where the comparison keeps a tokenizer that is trained on its data."""
        if self.tokenizer_of:
            return self.tokenizer_of.tokenizer
        settings = {"data": self.settings["data"], "size": (self.recipe.model.config or {}).get("vocab_size")}
        return self.folder / "finished-runs" / f"tokenizer-{key_of(settings)}"

    @property
    def start_settings(self) -> dict[str, Any]:
        """All that decides the losses before training. The methods that start exactly share these."""
        from hf_mhc.connections import registry

        values = {name: self.settings.get(name) for name in ("data", "second_text")}
        model, chosen = self.recipe.model, registry.typed(self.recipe.model.mhc_options)
        kind = registry.CONNECTIONS[chosen.connection]
        chosen = chosen if model.config is None else chosen.model_copy(update=kind.from_scratch(chosen))
        is_exact = not model.mhc_enabled or kind.starts_exactly(chosen)
        values["model"] = model.model_dump(exclude={"mhc"} if is_exact else None)
        values |= {"half": self.half} if self.half else {}
        return values | ({} if self.recipe.model.config is None else {"seed": self.seed})


def key_of(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Plan:
    folder: Path
    baseline: str
    trials: list[Trial]
    tune_rates: bool = False
    validation: Source | None = None
    equal_time: bool = False

    @property
    def is_thorough(self) -> bool:
        return self.tune_rates or self.equal_time

    @property
    def first_trials(self) -> list[Trial]:
        """One of each method."""
        return [trial for trial in self.trials if trial.seed == self.trials[0].seed]


def load_plan(path: Path, overrides: Sequence[str] = ()) -> Plan:
    """Read a recipe, and check every method's version of it before any runs."""
    values = recipe_file.read_values(path, overrides)
    section = recipes.validate(CompareSection, values.pop("compare", None) or {}, f"{path}: compare")
    shared = recipes.validate(Recipe, values, str(path))
    methods = section.methods or _with_and_without_mhc(shared)
    if len(methods) < 2:
        raise ValueError("A comparison needs two methods or more. Add one to compare.methods.")
    baseline = section.baseline or next(iter(methods))
    if baseline not in methods:
        raise ValueError(f"compare.baseline is {baseline!r}, which is no method. Choose from {', '.join(methods)}.")
    changed = {name: _changed(shared, changes or {}, f"{path}: method {name!r}") for name, changes in methods.items()}
    folder = Path(shared.training["output_dir"])
    tune_rates = section.validation is not None if section.tune_rates is None else section.tune_rates
    validation = _validation(section.validation, shared, f"{path}: compare.validation")
    is_halved = tune_rates and validation is None and not shared.data.eval
    # Seed by seed, so that a drift in the machine's speed falls on every method.
    trials = [
        Trial(name, seed, recipe, section.second_text, folder, "reported" if is_halved else None)
        for seed in section.seeds
        for name, recipe in changed.items()
    ]
    return Plan(folder, baseline, trials, tune_rates, validation, section.equal_time)


def _validation(given: str | dict[str, Any] | None, recipe: Recipe, where: str) -> Source | None:
    if given is None:
        return None
    shared = recipe.data.model_dump(include={"subset", "template", "documents"}) | {"split": "validation"}
    source = recipes.validate(Source, shared | ({"source": given} if isinstance(given, str) else given), where)
    if source.weight:
        raise ValueError(f"{where} is read whole, so it takes no weight. Remove it.")
    return source


def _with_and_without_mhc(recipe: Recipe) -> dict[str, dict[str, Any] | None]:
    if not recipe.model.mhc_enabled:
        raise ValueError("mHC is off, so there is nothing to compare. Set model.mhc.enabled, or list compare.methods.")
    plain = {"model.mhc.enabled": False}
    if recipe.tune == "connections":
        # A frozen plain model has nothing to train.
        return {"LoRA": plain | {"tune": "lora", "training.learning_rate": None}, "mHC": None}
    return {"plain": plain, "mHC": None}


def _with(recipe: Recipe, changes: dict[str, Any], where: str) -> Recipe:
    values = recipe.model_dump()
    for key, value in _dotted(changes):
        recipe_file.set_value(values, key, value)
    return recipes.validate(Recipe, values, where)


def _changed(shared: Recipe, changes: dict[str, Any], where: str) -> Recipe:
    recipe = _with(shared, changes, where)
    for key in _SET_BY_COMPARE:
        if recipe.training.get(key):
            raise ValueError(f"{where}: a comparison sets training.{key} itself. Remove it; seeds go in compare.seeds.")
    differing = [f"training.{key}" for key in _BATCH_KEYS if recipe.training.get(key) != shared.training.get(key)]
    differing += ["data"] * (recipe.data != shared.data)
    if differing:
        raise ValueError(f"{where} changes {differing[0]}, but all methods get the same batches. Set it for all.")
    return recipe


def _dotted(changes: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested change sets only the keys that it names."""
    for key, value in changes.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
