"""`MHCConfig`: the mHC options around a base model's config, and their stored form."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import CONFIG_MAPPING, AutoConfig, LlamaConfig, PreTrainedConfig

from hf_mhc import options
from hf_mhc.mixins import Alias

FORMAT_VERSION = 1

CODE_MODULE = "modeling_mhc"
CODE_FILE = f"{CODE_MODULE}.py"
AUTO_CLASSES = {
    "AutoConfig": "MHCConfig",
    "AutoModel": "MHCModel",
    "AutoModelForCausalLM": "MHCForCausalLM",
    "AutoModelForImageTextToText": "MHCForImageTextToText",
    "AutoModelForSequenceClassification": "MHCForSequenceClassification",
    "AutoModelForTokenClassification": "MHCForTokenClassification",
}
# A family's own class would find the base's config and load the base without its connections. It stops at a
# weights file that it cannot read, and prints that file's name.
PLAIN_LOAD_GUARD = {"transformers_weights": "(this is an mHC checkpoint: load it with hf_mhc.MHCForCausalLM)"}
_STATE = frozenset({"base_config", "base_model_name", "architectures", "has_plain_base", "is_loaded", "option_values"})
# Everything else is the base's.
_OWN = _STATE.union(
    ("mhc_options", "auto_map", "set_options", "update", "update_from_string", "register_for_auto_class"),
    ("to_dict", "to_diff_dict", "to_json_string", "to_json_file", "save_pretrained", "push_to_hub"),
    ("from_dict", "from_pretrained", "from_json_file"),
)
# Transformers passes these to any config, although a config need not have them as attributes.
_COMMON_ARGUMENTS = frozenset({"name_or_path", "attn_implementation", "experts_implementation", "quantization_config"})

# Called whenever a config is made or unpickled. An Auto class looks for a model only once it has a config, so the
# package registers the models here, and those who use none never import them.
before_use: list[Callable[[], object]] = []


class MHCConfig(PreTrainedConfig):
    """The config of an mHC model.

    Any attribute that is not an mHC option is read from, and written to, the base's config, `base_config`.

    Args:
        text_config: The base model's config, or its dictionary with a `model_type`.
        base_model_name: The pretrained model that was retrofitted, for the model card.
        **kwargs: The mHC options, and settings of the base's config.
    """

    model_type = "mhc"
    # TRL reads this of any class that Transformers lacks. Once this package is imported, there is no code to fetch.
    auto_map: ClassVar[dict[str, str]] = {}

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        for prepare in before_use:
            prepare()
        return super().__new__(cls)

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        base_model_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_format(kwargs.pop("format_version", FORMAT_VERSION))
        self.base_config = _as_config(kwargs.pop("base_config", text_config))
        self.base_model_name, self.architectures, self.has_plain_base = base_model_name, None, False
        # A checkpoint's config names its class. vLLM and accelerate build a model from it, and then load the weights.
        self.is_loaded, self.option_values = bool(kwargs.get("architectures")), options.defaults()
        self.set_options(options.pop_options(kwargs))
        for name, value in kwargs.items():
            if name in ("model_type", "auto_map", "transformers_version"):
                continue
            if not hasattr(self, name) and name not in _COMMON_ARGUMENTS:
                raise options.unknown("mHC option", name, self.option_values)
            setattr(self, f"_{name}" if name.endswith("_implementation") else name, _from_json(name, value))

    @property
    def mhc_options(self) -> dict[str, Any]:
        """Every mHC option, by name."""
        return dict(self.option_values)

    def set_options(self, chosen: dict[str, Any]) -> None:
        """Change some options, and check all of them as a whole."""
        from hf_mhc.connections import registry

        self.option_values = registry.resolve(_changed(self.option_values, chosen))

    def __getattribute__(self, name: str) -> Any:
        own = super(PreTrainedConfig, self)
        if name in _OWN or name.startswith("__"):
            return own.__getattribute__(name)
        base, values = own.__getattribute__("base_config"), own.__getattribute__("option_values")
        if name in values:
            return values[name]
        if name == "model_type":
            return Alias("mhc", base.model_type)
        return getattr(base, name, base) if name == "text_config" else getattr(base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STATE:
            object.__setattr__(self, name, value)
        elif name in options.names(self.connection):
            # A new dictionary, by which a live model notices the change.
            self.option_values = _changed(self.option_values, {name: value})
        elif name == "text_config" and not is_multimodal(self):
            self.base_config = _as_config(value)
        else:
            setattr(self.base_config, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __delattr__(self, name: str) -> None:
        delattr(self.base_config, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MHCConfig) and self.to_diff_dict() == other.to_diff_dict()

    def __iter__(self) -> Iterator[str]:
        yield from (*self.base_config, *self.option_values)

    def to_dict(self) -> dict[str, Any]:
        names = {"architectures": self.architectures, "base_model_name": self.base_model_name}
        return stored_form(self.base_config, self.option_values | names)

    def to_diff_dict(self) -> dict[str, Any]:
        return without_usual(self.to_dict())

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Read an mHC config or a plain one. Transformers would warn about the latter, as when PEFT saves."""
        stored, rest = cls.get_config_dict(pretrained_model_name_or_path, **kwargs)
        return cls.from_dict(stored, **rest)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Read a stored mHC config, or put mHC options around a plain one."""
        if config_dict.get("model_type", cls.model_type) != cls.model_type:
            config_dict = {"text_config": config_dict}
        chosen = options.pop_options(kwargs, config_dict.get("connection"))
        return super().from_dict(config_dict | chosen, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write `config.json`, and the module that `trust_remote_code=True` imports."""
        from hf_mhc import standalone

        super().save_pretrained(save_directory)
        Path(save_directory, CODE_FILE).write_text(standalone.code_for(self), encoding="utf-8")
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).resolve().name), **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registration would make every later save copy this package's source."""


def has_mhc(model: Any) -> bool:
    return isinstance(getattr(model, "config", None), MHCConfig)


def is_multimodal(config: MHCConfig) -> bool:
    return config.text_config is not config.base_config


def require_mhc(model: Any, subject: str = "This model") -> None:
    if not has_mhc(model):
        raise ValueError(f"{subject} has no mHC. Load it with MHCForCausalLM.from_pretrained, or retrofit it.")


def check_format(version: Any) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has mHC format version {version!r}, and this hf-mhc reads up to version "
            f"{FORMAT_VERSION}. Upgrade hf-mhc."
        )


def stored_form(base: PreTrainedConfig, own: dict[str, Any]) -> dict[str, Any]:
    """What config.json holds: the base's config, with our `own` entries around it."""
    values, has_towers = base.to_dict(), getattr(base, "text_config", base) is not base
    # Loaders look for the settings that every config has, such as the dtype, at the top.
    common = {name: values[name] for name in (*PreTrainedConfig().to_dict(), "quantization_config") if name in values}
    nested = {k: v for k, v in values.items() if k not in ("_name_or_path", "auto_map", "transformers_version")}
    # A part's config must get no keys that its family's own file would lack.
    if parts := base.sub_configs.keys():
        nested |= {name: value for name, value in base.to_diff_dict().items() if name in parts}
    classes = {auto: name for auto, name in AUTO_CLASSES.items() if has_towers or "Image" not in name}
    return common | own | {
        "model_type": "mhc",
        "base_config" if has_towers else "text_config": nested | PLAIN_LOAD_GUARD,
        "format_version": FORMAT_VERSION,
        "auto_map": {auto: f"{CODE_MODULE}.{name}" for auto, name in classes.items()},
    }  # fmt: skip


def without_usual(stored: dict[str, Any]) -> dict[str, Any]:
    usual = PreTrainedConfig().to_dict() | {"transformers_version": None, "_name_or_path": stored.get("_name_or_path")}
    return {name: value for name, value in stored.items() if name not in usual or value != usual[name]}


def _changed(current: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """Under a new kind, what was at the old kind's default takes the new kind's."""
    chosen, usual = options.validate(chosen, current["connection"]), options.defaults(current["connection"])
    new = options.defaults(chosen.get("connection", current["connection"]))
    return new | {name: value for name, value in current.items() if name in new and value != usual[name]} | chosen


def _from_json(name: str, value: Any) -> Any:
    if name == "id2label" and value:
        return {int(index): label for index, label in value.items()}
    return getattr(torch, value, value) if name == "dtype" and isinstance(value, str) else value


def _as_config(base: PreTrainedConfig | dict[str, Any] | None) -> PreTrainedConfig:
    if base is None:
        return LlamaConfig()
    if isinstance(base, dict):
        model_type = base.get("model_type")
        if model_type not in CONFIG_MAPPING:
            raise ValueError(
                f"The base model's type is {model_type!r}, which this version of transformers does not know. "
                "Give a model_type such as 'llama', or upgrade transformers."
            )
        fields = {name: value for name, value in base.items() if (name, value) not in PLAIN_LOAD_GUARD.items()}
        base = CONFIG_MAPPING[model_type](**fields)
    if isinstance(base, MHCConfig):
        raise ValueError("This config already has mHC. Use it as it is, or pass its `text_config`.")
    if not isinstance(base, PreTrainedConfig):
        raise ValueError(
            f"text_config must be a config such as LlamaConfig(...), not {base!r}. "
            "To start from a checkpoint, use MHCForCausalLM.from_pretrained."
        )
    options.validate({"use_mixture_of_depths": getattr(base, "use_mixture_of_depths", False)})
    return base


AutoConfig.register(MHCConfig.model_type, MHCConfig)
