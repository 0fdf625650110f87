"""The schema of a recipe, and its validation."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import pydantic

from hf_mhc import migrations, options
from hf_mhc.app import recipe_file
from hf_mhc.app.ignored_keys import ignored_keys, value_at

DEFAULT_TEMPLATE = "{text}"
_FLAT_PREFIX = "mhc_"
_LEAST_VOCABULARY = 257  # A byte-level tokenizer needs the 256 bytes and an end token.
_LOGGER = logging.getLogger(__name__)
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
        """Move the flat spellings, such as `use_mhc` and `mhc_expansion_rate`, under `mhc`."""
        values = super()._normalise(values)
        nested = values.get("mhc", {})
        if not isinstance(nested, dict):
            raise ValueError(f"mhc holds options, as in `mhc: {{enabled: true}}`; it cannot be {nested!r}.")
        nested = dict(nested)
        flat = {"use_mhc": "enabled", "use_mixture_of_depths": "use_mixture_of_depths"}
        kind = nested.get("connection", values.get("mhc_connection"))
        flat |= {_FLAT_PREFIX + name: name for name in options.names(kind)}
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
            size = self.config.get("vocab_size")
            if type(size) is not int or size < _LEAST_VOCABULARY:
                raise ValueError(
                    "Training from scratch needs a tokenizer. Give its Hub name or folder as model.tokenizer, or set "
                    f"model.config.vocab_size to {_LEAST_VOCABULARY} or more to train one on the data."
                )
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


class DataSource(Section):
    """A file, a glob, a folder or a Hub data set. Keys that an entry of a list leaves out are taken from `data`."""

    source: str
    subset: str | None = None
    split: str = "test"
    template: str = DEFAULT_TEMPLATE
    documents: Literal["lines", "paragraphs", "files"] = "lines"
    weight: float | None = pydantic.Field(None, gt=0, allow_inf_nan=False)


class DataSection(Section):
    """The data and how it becomes sequences. `train` and `eval` are each a source, or a list of them."""

    train: str | list[str | dict[str, Any]]
    eval: str | list[str | dict[str, Any]] | None = None
    subset: str | None = None
    train_split: str = "train"
    eval_split: str = "test"
    template: str = DEFAULT_TEMPLATE
    documents: Literal["lines", "paragraphs", "files"] = "lines"
    chat_template: str | None = None
    loss_on: Literal["all", "replies"] = "all"
    max_length: int = pydantic.Field(512, ge=2)
    pack: bool = False
    isolate_documents: bool = False
    streaming: bool = False
    shuffle_buffer: pydantic.PositiveInt = 1000
    max_eval_rows: pydantic.PositiveInt | None = None

    @classmethod
    def _normalise(cls, values: dict[str, Any]) -> dict[str, Any]:
        return migrations.data_section(super()._normalise(values))

    def chat_template_text(self) -> str | None:
        """Return the chat template's Jinja, reading it from a file if `chat_template` names one."""
        given = self.chat_template
        if given is None or "{%" in given or "{{" in given:
            return given
        if not (path := Path(given).expanduser()).is_file():
            raise ValueError(f"The chat template {given!r} is neither Jinja nor a file. Give one or the other.")
        return path.read_text(encoding="utf-8-sig")

    def sources(self, part: str) -> list[DataSource]:
        """Return the sources of `part`, which is "train" or "eval", with the section's shared keys filled in."""
        given = getattr(self, part) or []
        split = getattr(self, f"{part}_split")
        shared = self.model_dump(include={"subset", "template", "documents"}) | {"split": split}
        listed = [given] if isinstance(given, str) else given
        entries = ({"source": each} if isinstance(each, str) else each for each in listed)
        return [validate(DataSource, shared | entry, part) for entry in entries]

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        weights = [source.weight for source in self.sources("train")]
        if not weights:
            raise ValueError("train is empty. Give a file, a folder or a data set.")
        if any(source.weight for source in self.sources("eval")):
            raise ValueError("Held-out data is read whole, so its sources take no weight. Remove it.")
        if any(weights) and not self.streaming:
            raise ValueError("Sources can be mixed by weight only when streaming. Set data.streaming to true.")
        if any(weights) and not all(weights):
            raise ValueError("Some sources have a weight, and some have none. Give one to each.")
        if self.isolate_documents and not self.pack:
            raise ValueError("isolate_documents is for packed data. Set data.pack to true, or remove it.")
        return self


class ScheduleSection(Section):
    """The arguments of a `TemperatureSchedule`."""

    start: float = pydantic.Field(2.0, gt=0, allow_inf_nan=False)
    end: float = pydantic.Field(1.0, gt=0, allow_inf_nan=False)
    steps: pydantic.PositiveInt | None = None


class Parallelism(Section):
    """`training.parallelism_config`, with the names that accelerate gives the sizes."""

    dp_replicate_size: pydantic.PositiveInt = 1
    dp_shard_size: pydantic.PositiveInt = 1
    tp_size: pydantic.PositiveInt = 1
    cp_size: pydantic.PositiveInt = 1

    @property
    def data_size(self) -> int:
        return self.dp_replicate_size * self.dp_shard_size

    @property
    def processes(self) -> int:
        return self.data_size * self.tp_size * self.cp_size


class Recipe(Section):
    """Everything that a training run needs."""

    model: ModelSection
    data: DataSection
    tune: Literal["connections", "lora", "full"] = "full"
    lora: dict[str, Any] = {}
    connection_lr: dict[str, float] | Literal["pretraining"] = {}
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
        """Check the keys that belong to PEFT and Transformers. This comes last, because the imports take seconds."""
        from peft import LoraConfig
        from transformers import TrainingArguments

        from hf_mhc.connections import registry
        from hf_mhc.integrations.trainer import optim

        kind = registry.resolve(self.model.mhc_options)["connection"]
        if isinstance(self.connection_lr, dict):
            optim.check_rates(self.connection_lr, optim.known_roles(kind).values())
        self.lora = _as_fields(self.lora, LoraConfig, "lora")
        self.training = _as_fields(self.training, TrainingArguments, "training", max_tokens=int | None)
        self._check_length()
        self._check_parallelism()
        rate = self.training.get("learning_rate", 0)
        if not 0 <= rate < math.inf:
            raise ValueError(f"training.learning_rate must be a number such as 1e-4, not {rate!r}.")
        if self.training.get("push_to_hub") and not self.model.mhc_enabled:
            raise ValueError("Only mHC models are pushed. Remove training.push_to_hub, and upload with `hf upload`.")

    @property
    def parallelism(self) -> Parallelism:
        return validate(Parallelism, self.training.get("parallelism_config") or {}, "training.parallelism_config")

    def _check_parallelism(self) -> None:
        sizes = self.parallelism
        data = self.data
        if sizes.tp_size > 1 and self.tune == "lora":
            raise ValueError(
                "Transformers' tensor parallelism does not go with LoRA. In training.parallelism_config, "
                "give those processes to dp_shard_size."
            )
        if sizes.cp_size > 1 and (not data.pack or data.isolate_documents or data.max_length % (2 * sizes.cp_size)):
            raise ValueError(
                "Context parallelism needs packed sequences under a plain causal mask. Set data.pack, leave "
                f"isolate_documents off, and make data.max_length a multiple of {2 * sizes.cp_size}."
            )

    def _check_length(self) -> None:
        budget = self.training.get("max_tokens")
        has_steps = self.training.get("max_steps", -1) > 0
        if budget is not None and budget < 1:
            raise ValueError(f"training.max_tokens must be 1 or more, not {budget}.")
        for other in ("max_steps", "num_train_epochs"):
            if budget and self.training.get(other, -1) > 0:
                raise ValueError(
                    f"training.max_tokens and {other} both set the run's length. Remove one, as with "
                    f"training.{other}=null."
                )
        if self.data.streaming and not (budget or has_steps):
            raise ValueError("A streaming dataset has no known length. Set training.max_tokens, or training.max_steps.")

    def save(self, path: Path) -> None:
        """Write the recipe as YAML, without an access token, a checkpoint to resume, or a key that has no effect."""
        values = self.model_dump(exclude_none=True, exclude={"training": {"hub_token", "resume_from_checkpoint"}})
        for key in ignored_keys(values):
            recipe_file.set_value(values, key, None)
        recipe_file.write_values(path, {key: value for key, value in values.items() if (key, value) != ("lora", {})})

    def settings(self, identify: Callable[[DataSource, bool], str]) -> dict[str, Any]:
        """Return all that determines the result, with each source replaced by `identify(source, is_streaming)`."""
        values = self.model_dump(exclude={"training": {"output_dir", "hub_token", "resume_from_checkpoint"}})
        for part in ("train", "eval"):
            sources = self.data.sources(part)
            identities = [identify(source, self.data.streaming) for source in sources]
            if isinstance(values["data"][part], list):
                pairs = zip(sources, identities, strict=True)
                values["data"][part] = [source.model_dump() | {"source": identity} for source, identity in pairs]
            elif identities:
                [values["data"][part]] = identities
        return values


def load_recipe(path: Path, overrides: Sequence[str] = (), may_compare: bool = False) -> Recipe:
    """Read and check a recipe. Each override is `dotted.key=value`."""
    values = recipe_file.read_values(path, overrides)
    if (is_comparison := "compare" in values) and not may_compare:
        raise ValueError(f"{path} describes a comparison. Run hf-mhc compare, or remove the key compare.")
    values.pop("compare", None)
    recipe = validate(Recipe, values, str(path))
    if not is_comparison:
        _refuse_ignored_keys(values, path)
    return recipe


def _refuse_ignored_keys(values: dict[str, Any], path: Path) -> None:
    """Refuse a key without effect, unless an override such as tune=full has switched it off, or a run has stored it."""
    in_file = recipe_file.read_values(path, ())
    stored = migrations.values_of_stored_runs(path, in_file, values["training"]["output_dir"])
    for key, remedy in ignored_keys(values).items():
        if any(value_at(each, key) == value_at(values, key) for each in stored):
            _LOGGER.warning("%s: %s is ignored. %s, or remove it.", path, key, remedy)
        elif key in ignored_keys(in_file) or value_at(in_file, key) != value_at(values, key):
            raise ValueError(f"{path}: {key} would be ignored. {remedy}, or remove it.")


def validate(section: type[_AnySection], values: Any, where: str) -> _AnySection:
    """Build `section` from `values`, turning pydantic's errors into one `ValueError` that begins with `where`."""
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            problems.append(f"{key}: {message}" if key else message)
        raise ValueError(f"{where}: {'; '.join(problems)}") from None


def _as_fields(values: dict[str, Any], target: Any, section: str, **extra_fields: Any) -> dict[str, Any]:
    """Check `values` against the fields of the dataclass `target`, and convert numbers and booleans to their types.

    The dataclass itself checks no types, so it would take the text `no` for true.
    """
    kinds = {field.name: field.type for field in dataclasses.fields(target)} | extra_fields
    _refuse_unknown(values, kinds, f"key of {section}")
    typed = dict(values)
    for name, value in values.items():
        for kind, adapter in _SCALARS.items():
            # LoraConfig's annotations are strings, so the type's name is compared too.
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
