"""One run of a comparison, and the settings that identify it among the stored runs."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pydantic

from hf_mhc.app import recipe as recipes
from hf_mhc.app import recipe_file
from hf_mhc.app.recipe import DataSource, Recipe, Section

FINISHED, UNFINISHED = "finished-runs", "unfinished-runs"
# This is in every run's key. Raise it when the same settings come to give other figures, so that runs are repeated.
_RULES = 2

# Plain values, as they are stored in JSON.
Settings = dict[str, Any]


class SecondText(Section):
    """Text that no method trains on, to show forgetting."""

    source: str
    subset: str | None = None
    split: str = "test"
    template: str = "{text}"
    max_rows: pydantic.PositiveInt | None = None

    def as_source(self) -> DataSource:
        return DataSource(**self.model_dump(exclude={"max_rows"}))


@dataclass(frozen=True)
class Trial:
    """One run. `given` is its recipe without defaults, so that derived rates still follow a changed learning rate."""

    method: str
    seed: int
    given: Recipe
    second_text: SecondText | None
    folder: Path
    # Which half of the held-out rows to evaluate on, where they must serve both for tuning and for reporting.
    half: Literal["validation", "reported"] | None = None
    reserved: tuple[DataSource, ...] = ()  # Sources that other runs are evaluated on, and this one may not train on.

    @functools.cached_property
    def recipe(self) -> Recipe:
        from hf_mhc.app.training.defaults import with_defaults

        recipe = with_defaults(self.given)
        recipe.training |= {"seed": self.seed, "data_seed": self.seed, "save_strategy": "no"}
        return recipe

    @property
    def rate(self) -> float:
        return float(self.recipe.training["learning_rate"])

    @property
    def needs_own_process(self) -> bool:
        """Return whether the run has a tracker that logs a whole process as one run, as most but TensorBoard do."""
        named = self.recipe.training["report_to"]
        return not set(named if isinstance(named, list) else [named]) <= {"none", "tensorboard", None}

    def changed(self, changes: dict[str, Any], **fields: Any) -> "Trial":
        """Return a copy with these dotted keys set in its recipe, and these fields replaced."""
        return replace(self, given=with_changes(self.given, changes, f"method {self.method!r}"), **fields)

    @functools.cached_property
    def settings(self) -> Settings:
        """Return all that determines the run's figures."""
        from hf_mhc.app.comparison import inputs

        values = self.recipe.settings(inputs.data) | {"contents": inputs.contents(self.recipe), "rules": _RULES}
        streaming = self.recipe.data.streaming
        values["reserved"] = [each.model_dump() | {"source": inputs.data(each, streaming)} for each in self.reserved]
        if second := self.second_text:
            values["second_text"] = second.model_dump() | {"source": inputs.data(second.as_source())}
        if processes() > 1:
            values["processes"] = processes()
        if self.half:
            values["half"] = self.half
        return values

    @property
    def name(self) -> str:
        """Return the name of the run's logs and model. A hash tells a method's rates, lengths and sizes apart."""
        return f"{as_file_name(self.method)}-seed-{self.seed}-{key_of(self.settings)[:8]}"

    @property
    def tokenizer(self) -> Path:
        """Return the folder in which the comparison keeps a tokenizer that is trained on its data."""
        settings = {name: self.settings[name] for name in ("data", "reserved")}
        settings["size"] = (self.recipe.model.config or {}).get("vocab_size")
        return self.folder / FINISHED / f"tokenizer-{key_of(settings)}"

    @property
    def untrained_settings(self) -> Settings:
        """Return all that determines the losses before training. Methods with an exact initialisation share these."""
        from hf_mhc.connections import registry

        values = {name: self.settings.get(name) for name in ("data", "second_text", "reserved", "half", "contents")}
        model = self.recipe.model
        chosen = registry.typed(model.mhc_options)
        kind = registry.CONNECTIONS[chosen.connection]
        is_exact = not model.mhc_enabled or kind.starts_exactly(chosen)
        values["model"] = model.model_dump(exclude={"mhc"} if is_exact else None)
        if model.config is not None:
            values["seed"] = self.seed
        return values


def key_of(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def as_file_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name)[:60]


def processes() -> int:
    """Return the number of processes that a launcher has started. It multiplies the batch."""
    return int(os.environ.get("WORLD_SIZE", 1))


def with_changes(recipe: Recipe, changes: dict[str, Any], where: str) -> Recipe:
    values = recipe.model_dump()
    for key, value in dotted(changes):
        recipe_file.set_value(values, key, value)
    return recipes.validate(Recipe, values, where)


def dotted(changes: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested changes into pairs of a dotted key and a value, so that they set only the keys that they name."""
    for key, value in changes.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
