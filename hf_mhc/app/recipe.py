"""Recipes, as typed and checked objects."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import pydantic

from hf_mhc import options
from hf_mhc.app import recipe_file

_FLAT_PREFIX = "mhc_"
_SCALARS: dict[type, Any] = {kind: pydantic.TypeAdapter(kind) for kind in (bool, int, float)}


class Section(pydantic.BaseModel):
    """A mapping in a recipe. An unknown key is refused, with the nearest known one."""

    model_config = pydantic.ConfigDict(extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = cls._normalise(values)
        _refuse_unknown(values, cls.model_fields)
        return values

    @classmethod
    def _normalise(cls, values: dict[str, Any]) -> dict[str, Any]:
        # A key with nothing after it is YAML for null: it means the default.
        return {key: value for key, value in values.items() if value is not None}


_AnySection = TypeVar("_AnySection", bound=Section)


class ModelSection(Section):
    """A pretrained model by `name_or_path`, or a new one by `config`."""

    name_or_path: str | None = None
    config: dict[str, Any] | None = None
    tokenizer: str | None = None
    dtype: Literal["float32", "bfloat16", "auto"] = "float32"
    mhc: dict[str, Any] = {}

    @property
    def mhc_enabled(self) -> bool:
        return bool(self.mhc["enabled"])

    @property
    def mhc_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.mhc.items() if name != "enabled"}

    @classmethod
    def _normalise(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Move the flat spellings under `mhc`."""
        values = super()._normalise(values)
        nested = values.get("mhc", {})
        if not isinstance(nested, dict):
            raise ValueError(f"mhc holds options, as in `mhc: {{enabled: true}}`; it cannot be {nested!r}.")
        nested = dict(nested)
        flat = {"use_mhc": "enabled", "use_mixture_of_depths": "use_mixture_of_depths"}
        flat |= {
            _FLAT_PREFIX + name: name for name in options.names(nested.get("connection", values.get("mhc_connection")))
        }
        _refuse_unknown(values, [*cls.model_fields, *flat])
        for key in sorted(flat.keys() & values.keys()):
            value = values.pop(key)
            if nested.setdefault(flat[key], value) != value:
                raise ValueError(f"{key} is {value!r}, but mhc.{flat[key]} is {nested[flat[key]]!r}. Keep one of them.")
        return values | {"mhc": nested}

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.name_or_path is None) == (self.config is None):
            raise ValueError("Give either name_or_path, for a pretrained model, or config, to train from scratch.")
        if self.config is not None and self.tokenizer is None:
            raise ValueError("Training from scratch needs a tokenizer. Give its Hub name or folder as model.tokenizer.")
        _refuse_unknown(self.mhc, ["enabled", *options.names(self.mhc.get("connection"))])
        chosen = options.validate(self.mhc_options)
        enabled = self.mhc.get("enabled")
        if enabled is None and chosen:
            raise ValueError(
                f"{', '.join(chosen)} would be ignored, because mHC is off by default. Set mhc.enabled (or use_mhc) "
                "to true, or to false for the plain baseline."
            )
        if not isinstance(enabled, bool | None):
            raise ValueError(f"mhc.enabled must be true or false, not {enabled!r}.")
        self.mhc = {"enabled": bool(enabled)} | chosen
        return self


class DataSection(Section):
    """`train` and `eval` are files or Hub data sets."""

    train: str
    eval: str | None = None
    subset: str | None = None
    train_split: str = "train"
    eval_split: str = "test"
    template: str = "{text}"
    max_length: int = pydantic.Field(512, ge=2)
    pack: bool = False
    max_eval_rows: pydantic.PositiveInt | None = None


class ScheduleSection(Section):
    """The arguments of a `TemperatureSchedule`."""

    start: float = pydantic.Field(2.0, gt=0, allow_inf_nan=False)
    end: float = pydantic.Field(1.0, gt=0, allow_inf_nan=False)
    steps: pydantic.PositiveInt | None = None


class Recipe(Section):
    """Everything that a training run needs."""

    model: ModelSection
    data: DataSection
    tune: Literal["connections", "lora", "full"] = "full"
    lora: dict[str, Any] = {}
    connection_lr: dict[str, float] = {}
    temperature_schedule: ScheduleSection | None = None
    diagnostics: bool = False
    training: dict[str, Any] = {}

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if not isinstance(self.training.get("output_dir"), str):
            raise ValueError("Set training.output_dir to the folder for the result.")
        if self.tune == "connections" and not self.model.mhc_enabled:
            raise ValueError("With tune: connections and mHC off, nothing would train. Set model.mhc.enabled to true.")
        if self.tune != "full" and self.model.config is not None:
            raise ValueError(f"With tune: {self.tune}, a model from scratch would stay random. Use tune: full.")
        self._check_with_libraries()
        return self

    def _check_with_libraries(self) -> None:
        """Last, because these imports take seconds."""
        from peft import LoraConfig
        from transformers import TrainingArguments

        from hf_mhc.connections import registry
        from hf_mhc.integrations import optim

        kind = registry.resolve(self.model.mhc_options)["connection"]
        optim.check_rates(self.connection_lr, optim.known_roles(kind).values())
        self.lora = _as_fields(self.lora, LoraConfig, "lora")
        self.training = _as_fields(self.training, TrainingArguments, "training")
        rate = self.training.get("learning_rate", 0)
        if not 0 <= rate < math.inf:
            raise ValueError(f"training.learning_rate must be a number such as 1e-4, not {rate!r}.")
        if self.training.get("push_to_hub") and not self.model.mhc_enabled:
            raise ValueError("Only mHC models are pushed. Remove training.push_to_hub, and upload with `hf upload`.")

    def save(self, path: Path) -> None:
        """Write the recipe as YAML, without any access token."""
        recipe_file.write_values(path, self.model_dump(exclude_none=True, exclude={"training": {"hub_token"}}))

    def settings(self) -> dict[str, Any]:
        """All that decides the result. A data file counts by its contents, so it may move."""
        from hf_mhc.app.training import sources

        values = self.model_dump(exclude={"training": {"output_dir", "hub_token", "resume_from_checkpoint"}})
        values["data"] |= {key: sources.identity(values["data"][key]) for key in ("train", "eval")}
        return values


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read and check a recipe. Each override is `dotted.key=value`."""
    values = recipe_file.read_values(path, overrides)
    if "compare" in values:
        raise ValueError(f"{path} describes a comparison. Run hf-mhc compare, or remove the key compare.")
    return validate(Recipe, values, str(path))


def validate(section: type[_AnySection], values: Any, where: str) -> _AnySection:
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        problems = (
            ": ".join(filter(None, [".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")]))
            for e in error.errors()
        )
        raise ValueError(f"{where}: {'; '.join(problems)}") from None


def _as_fields(values: dict[str, Any], target: Any, section: str) -> dict[str, Any]:
    """Give numbers and switches the types of `target`, which checks none: it would take the text `no` for true."""
    kinds = {field.name: field.type for field in dataclasses.fields(target)}
    _refuse_unknown(values, kinds, f"key of {section}")
    typed = dict(values)
    for name, value in values.items():
        for kind, adapter in _SCALARS.items():
            # LoraConfig's annotations are text.
            if kinds[name] in (kind, kind.__name__) or (kinds[name] == kind | None and value is not None):
                try:
                    typed[name] = value if (kind, type(value)) == (float, int) else adapter.validate_python(value)
                except pydantic.ValidationError as error:
                    raise ValueError(f"{section}.{name} is {value!r}. {error.errors()[0]['msg']}.") from None
    return typed


def _refuse_unknown(keys: Iterable[str], known: Iterable[str], kind: str = "key") -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            raise options.unknown(kind, key, known)
