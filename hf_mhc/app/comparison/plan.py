"""A recipe with a `compare` section, spread out into one run for each method and seed."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from hf_mhc.app import recipe as recipes
from hf_mhc.app import recipe_file
from hf_mhc.app.idle_keys import idle_keys, value_at
from hf_mhc.app.recipe import Recipe, Section, Source

FINISHED, UNFINISHED = "finished-runs", "unfinished-runs"
MOST_RUNS = 1000

# Plain values, as they are stored in JSON.
Settings = dict[str, Any]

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
    """Each method and each size is a set of changes to the recipe."""

    methods: dict[str, dict[str, Any] | None] = pydantic.Field({})
    baseline: str | None = None
    seeds: list[Annotated[int, pydantic.Field(ge=0, lt=2**32)]] = pydantic.Field([0, 1, 2], min_length=1)
    second_text: SecondText | None = None
    tune_rates: bool | None = None
    validation: str | dict[str, Any] | None = None
    equal_time: bool = False
    sizes: dict[str, dict[str, Any] | None] = pydantic.Field({})

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("A seed is listed twice, which would make the interval too narrow. List each once.")
        if len(self.sizes) == 1:
            raise ValueError("A ladder needs two sizes or more. Add one to sizes, or remove that key.")
        return self

    @property
    def runs(self) -> int:
        return max(2, len(self.methods)) * len(self.seeds)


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
    has_earlier_runs: bool = False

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
    def settings(self) -> Settings:
        """All that decides the figures."""
        from hf_mhc.app.comparison import inputs

        return self._settings(inputs.data) | {"contents": inputs.contents(self.recipe)}

    @functools.cached_property
    def earlier_settings(self) -> Settings:
        """As they were before they held the contents of every input."""
        from hf_mhc.app.data import files

        values = self._settings(files.earlier_identity)
        values["data"].pop("version", None)
        return values

    def _settings(self, identify: Callable[[Source, bool], str]) -> Settings:
        values = self.recipe.settings(identify)
        if second := self.second_text:
            values["second_text"] = second.model_dump() | {"source": identify(second.as_source(), False)}
        return values | ({"half": self.half} if self.half else {})

    @property
    def name(self) -> str:
        """For a tracker. The hash tells the rates, lengths and sizes of a method apart."""
        return f"{_as_file_name(self.method)}-seed-{self.seed}-{key_of(self.settings)[:8]}"

    @property
    def tokenizer(self) -> Path:
        """Where the comparison keeps a tokenizer that is trained on its data."""
        if self.tokenizer_of:
            return self.tokenizer_of.tokenizer
        data = (self.earlier_settings if self.recipe.data.version == 1 else self.settings)["data"]
        settings = {"data": data, "size": (self.recipe.model.config or {}).get("vocab_size")}
        return self.folder / FINISHED / f"tokenizer-{key_of(settings)}"

    @property
    def start_settings(self) -> Settings:
        return self.start_of(self.settings)

    def start_of(self, settings: Settings) -> Settings:
        """All that decides the losses before training. The methods that start exactly share these."""
        from hf_mhc.connections import registry

        values = {name: settings.get(name) for name in ("data", "second_text")}
        model, chosen = self.recipe.model, registry.typed(self.recipe.model.mhc_options)
        kind = registry.CONNECTIONS[chosen.connection]
        chosen = chosen if model.config is None else chosen.model_copy(update=kind.from_scratch(chosen))
        is_exact = not model.mhc_enabled or kind.starts_exactly(chosen)
        values["model"] = model.model_dump(exclude={"mhc"} if is_exact else None)
        values |= {name: settings[name] for name in ("half", "contents") if name in settings}
        return values | ({} if self.recipe.model.config is None else {"seed": self.seed})


def key_of(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def _as_file_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name)[:60]


@dataclass(frozen=True)
class Plan:
    folder: Path  # For its results. The runs are kept in each trial's.
    baseline: str
    trials: list[Trial]
    tune_rates: bool = False
    validation: Source | None = None
    equal_time: bool = False
    idle_key: str | None = None  # The message about a key that would be ignored.

    @property
    def is_thorough(self) -> bool:
        return self.tune_rates or self.equal_time

    @property
    def first_trials(self) -> list[Trial]:
        """One of each method."""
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
    _refuse_too_many(section.runs * max(1, len(section.sizes)), path)
    # An override such as tune=full may switch a part of the file off.
    in_file = recipe_file.read_values(path, ())
    switched_off = {
        key for key in idle_keys(values).keys() - idle_keys(in_file) if value_at(in_file, key) == value_at(values, key)
    }
    if not section.sizes:
        return _plan(values, str(path), switched_off)
    sized = {name: _sized(values, changes or {}, f"{path}: size {name!r}") for name, changes in section.sizes.items()}
    _refuse_too_many(sum(_section(each, f"{path}: size {name!r}").runs for name, each in sized.items()), path)
    plans = {name: _plan(each, f"{path}: size {name!r}", switched_off) for name, each in sized.items()}
    first, *others = plans.values()
    if any([t.method for t in each.first_trials] != [t.method for t in first.first_trials] for each in others):
        raise ValueError(f"{path}: every size needs the same methods. List them all in compare.methods.")
    folders = (first.folder / "sizes" / f"{number}-{_as_file_name(name)}" for number, name in enumerate(plans, 1))
    sizes = {name: replace(plans[name], folder=folder) for name, folder in zip(plans, folders, strict=True)}
    return Ladder(first.folder, first.baseline, sizes)


def _section(values: Settings, where: str) -> CompareSection:
    return recipes.validate(CompareSection, values.get("compare") or {}, f"{where}: compare")


def _refuse_too_many(runs: int, path: Path) -> None:
    if runs > MOST_RUNS:
        raise ValueError(
            f"{path} plans {runs:,} runs, and a comparison takes at most {MOST_RUNS:,}. "
            "List fewer compare.seeds, compare.methods or compare.sizes."
        )


def _sized(values: Settings, changes: dict[str, Any], where: str) -> Settings:
    values = dict(values)
    for key, value in _dotted(changes):
        is_own = key == "compare.seeds" or key.startswith("compare.methods.")
        if key == "training.output_dir" or (key.partition(".")[0] == "compare" and not is_own):
            raise ValueError(f"{where} changes {key}, which all sizes share. Set it for all.")
        recipe_file.set_value(values, key, value)
    return values


def _plan(values: Settings, where: str, switched_off: set[str]) -> Plan:
    section = _section(values, where)
    shared = recipes.validate(Recipe, {key: value for key, value in values.items() if key != "compare"}, where)
    methods = section.methods or _with_and_without_mhc(shared)
    if len(methods) < 2:
        raise ValueError("A comparison needs two methods or more. Add one to compare.methods.")
    baseline = section.baseline or next(iter(methods))
    if baseline not in methods:
        raise ValueError(f"compare.baseline is {baseline!r}, which is no method. Choose from {', '.join(methods)}.")
    changed = {name: _changed(shared, changes or {}, f"{where}: method {name!r}") for name, changes in methods.items()}
    folder = Path(shared.training["output_dir"])
    tune_rates = section.validation is not None if section.tune_rates is None else section.tune_rates
    validation = _validation(section.validation, shared, f"{where}: compare.validation")
    is_halved = tune_rates and validation is None and not shared.data.eval
    # Seed by seed, so that a drift in the machine's speed falls on every method.
    trials = [
        Trial(name, seed, recipe, section.second_text, folder, "reported" if is_halved else None)
        for seed in section.seeds
        for name, recipe in changed.items()
    ]
    idle = (
        f"{where}: {key} would be ignored{which}" for key, which in _idle(changed, methods) if key not in switched_off
    )
    return Plan(folder, baseline, trials, tune_rates, validation, section.equal_time, next(idle, None))


def _idle(changed: dict[str, Recipe], methods: dict[str, dict[str, Any] | None]) -> Iterator[tuple[str, str]]:
    """The keys that have no effect in any method, or in the one that sets them, each with the end of its message."""
    idle = {name: idle_keys(recipe.model_dump()) for name, recipe in changed.items()}
    for name, own in idle.items():
        for key, remedy in own.items():
            if any(f"{each}.".startswith(f"{key}.") for each, _ in _dotted(methods[name] or {})):
                yield key, f" in the method {name!r}. {remedy}, or remove it."
            elif all(key in each for each in idle.values()):
                yield key, f". {remedy}, or remove it."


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
        own_rate = {"training.learning_rate": None} if "learning_rate" in recipe.training else {}
        return {"LoRA": plain | {"tune": "lora"} | own_rate, "mHC": None}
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
