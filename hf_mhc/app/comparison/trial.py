"""One run of a comparison, and the settings by which it is known."""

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
# Part of every run's key. Raise it when the same settings come to give other figures, so that runs are made again.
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
    """One run. `given` has no defaults filled in, so that the rates that follow another still do."""

    method: str
    seed: int
    given: Recipe
    second_text: SecondText | None
    folder: Path
    half: Literal["validation", "reported"] | None = None  # Of the held-out rows, where they must serve as both.
    reserved: tuple[DataSource, ...] = ()  # What other runs are measured on, and this one may not train on.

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
        """Most trackers take a process for one run, and send their last logs as it exits."""
        named = self.recipe.training["report_to"]
        return not set(named if isinstance(named, list) else [named]) <= {"none", "tensorboard", None}

    def changed(self, changes: dict[str, Any], **fields: Any) -> "Trial":
        """With these dotted keys set in its recipe."""
        return replace(self, given=with_changes(self.given, changes, f"method {self.method!r}"), **fields)

    @functools.cached_property
    def settings(self) -> Settings:
        """All that decides the figures."""
        from hf_mhc.app.comparison import inputs

        values = self.recipe.settings(inputs.data) | {"contents": inputs.contents(self.recipe), "rules": _RULES}
        streaming = self.recipe.data.streaming
        values["reserved"] = [each.model_dump() | {"source": inputs.data(each, streaming)} for each in self.reserved]
        if second := self.second_text:
            values["second_text"] = second.model_dump() | {"source": inputs.data(second.as_source())}
        values |= {"processes": processes()} if processes() > 1 else {}
        return values | ({"half": self.half} if self.half else {})

    @property
    def name(self) -> str:
        """For a tracker. The hash tells the rates, lengths and sizes of a method apart."""
        return f"{as_file_name(self.method)}-seed-{self.seed}-{key_of(self.settings)[:8]}"

    @property
    def tokenizer(self) -> Path:
        """Where the comparison keeps a tokenizer that is trained on its data."""
        settings = {name: self.settings[name] for name in ("data", "reserved")}
        settings["size"] = (self.recipe.model.config or {}).get("vocab_size")
        return self.folder / FINISHED / f"tokenizer-{key_of(settings)}"

    @property
    def start_settings(self) -> Settings:
        """All that decides the losses before training. The methods that start exactly share these."""
        from hf_mhc.connections import registry

        values = {name: self.settings.get(name) for name in ("data", "second_text", "reserved", "half", "contents")}
        model, chosen = self.recipe.model, registry.typed(self.recipe.model.mhc_options)
        kind = registry.CONNECTIONS[chosen.connection]
        is_exact = not model.mhc_enabled or kind.starts_exactly(chosen)
        values["model"] = model.model_dump(exclude={"mhc"} if is_exact else None)
        return values | ({} if self.recipe.model.config is None else {"seed": self.seed})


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
    """A nested change sets only the keys that it names."""
    for key, value in changes.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
