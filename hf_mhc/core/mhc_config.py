"""The config of an mHC model: its family's config, with the mHC options beside it, and its stored form."""

import copy
import json
import os
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from .mhc_connection import BaseConnection, connection_modules
from .mhc_kinds import KINDS, RUN_TIME, changed_options
from .mhc_manifolds import MANIFOLDS
from .mhc_mixins import with_mixin

FORMAT_VERSION = 1
STORED_TYPE = "mhc"
CODE_MODULE = "modeling_mhc"
# A family's own class would find the base's config and load the base without its connections. It stops at a
# weights file that it cannot read, and prints that file's name.
PLAIN_LOAD_GUARD = {"transformers_weights": "(this is an mHC checkpoint: load it with hf_mhc.MHCForCausalLM)"}
HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

# No stored tensor depends on these options, so a live model follows a change.
ADJUSTABLE = ("gating_init", "sinkhorn_iters", "mixing_temperature", "identity_floor")
# These decide which tensors exist, or what they mean.
STRUCTURAL = (
    *("connection", "channel_gains", "first_layer", "expansion_rate", "manifold", "boundary", "dynamic"),
    *("full_prec_under_bitnet", "history_size"),
)


class BaseConfig:
    """Goes in front of the class of a family's config. In memory, `model_type` and the class's name stay the family's.

    The family's settings are the instance's `__dict__`, and what mHC adds is in slots beside it.
    """

    __slots__ = ("base_model_name", "has_plain_base", "model_class_name", "option_values", "stacks")

    base_model_name: str | None  # The pretrained model that was retrofitted, for the model card.
    has_plain_base: bool  # Whether the weights come from a checkpoint without connections.
    model_class_name: str | None  # For `architectures` in the stored form. None until a model has had this config.
    option_values: dict[str, Any]  # A change replaces the dictionary, so copies of a config can share it.
    stacks: list[dict[str, Any]] | None  # None stands for the layers of the language model.

    host_class: ClassVar[Any]
    # The mHC counterpart of each Auto class, by its name.
    model_classes: ClassVar[dict[str, Any]]

    def __new__(cls, text_config: Any = None, base_model_name: str | None = None, **kwargs: Any) -> Any:
        if hasattr(cls, "host_class"):
            return cls.from_dict({"model_type": cls.host_class.model_type} | kwargs)
        config = cls.around(_family_config(kwargs.pop("base_config", text_config)))
        config.base_model_name = base_model_name
        config.set_options(config.pop_options(kwargs))
        config.refuse_unknown(kwargs)
        for name, value in kwargs.items():
            setattr(config, f"_{name}" if name.endswith("_implementation") else name, value)
        return config

    def __init__(self, text_config: Any = None, base_model_name: str | None = None, **kwargs: Any) -> None:
        """Do nothing, since `__new__` had to choose the class."""

    @classmethod
    def around(cls, base: PreTrainedConfig, like: Any = None) -> Any:
        """Return an mHC config that shares its settings with `base`, and has the options of the config `like`."""
        public = cls._mixed[0] if hasattr(cls, "host_class") else cls  # type: ignore[attr-defined]
        mixed = with_mixin(public, type(base))
        # Transformers has made a dataclass of the new class, with methods that know nothing of mHC.
        mixed.__init__, mixed.__eq__ = public.__init__, public.__eq__
        # An Auto class would otherwise go by the name of the config's class, and build a plain model.
        # Its `register` will not do: in Transformers 5.17, that passes over a class that has the family's module.
        for model_class in cls.model_classes.values():
            if config_class_in(model_class.auto_class, mixed):
                model_class.auto_class._model_mapping._extra_content[mixed] = model_class
        config = object.__new__(mixed)
        object.__setattr__(config, "__dict__", vars(base))
        empty = {"option_values": cls.default_options(), "has_plain_base": False}
        for name in BaseConfig.__slots__:
            object.__setattr__(config, name, empty.get(name) if like is None else getattr(like, name))
        return config

    @property
    def base_config(self) -> Any:
        """Return the family's plain config. It shares its settings with this one."""
        base = object.__new__(self.host_class)
        object.__setattr__(base, "__dict__", vars(self))
        return base

    @property
    def mhc_options(self) -> dict[str, Any]:
        """Return every mHC option, by name."""
        return dict(self.option_values)

    def get_text_config(self, *args: Any, **kwargs: Any) -> Any:
        base = self.base_config
        text = base.get_text_config(*args, **kwargs)
        return self if text is base else text

    def __getattr__(self, name: str) -> Any:
        # A language model's config is its own text config.
        if name == "text_config" and self.stacks is None:
            return self
        # TRL reads this for any architecture that it does not find in Transformers. There is no code to fetch here.
        if name == "auto_map":
            return {}
        # A family's own class stops at this, where it would load a checkpoint without its connections.
        if name in PLAIN_LOAD_GUARD and self.model_class_name is not None and not self.has_plain_base:
            return PLAIN_LOAD_GUARD[name]
        if name not in BaseConfig.__slots__ and name in self.option_values:
            return self.option_values[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.option_values and name not in vars(self):
            object.__setattr__(self, "option_values", self.with_changes({name: value}))
        else:
            super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseConfig) and self.to_diff_dict() == other.to_diff_dict()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        own = SimpleNamespace(**{name: getattr(self, name) for name in BaseConfig.__slots__})
        return self._mixed[0].around, (copy.copy(self.base_config), own)

    # The package overrides the next six methods, to validate the options and to find kinds that users have registered.

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Return the options of a new config. A checkpoint's config names all of them, so none are needed here."""
        return {}

    def pop_options(self, values: dict[str, Any]) -> dict[str, Any]:
        """Take the mHC options out of `values`."""
        return {name: values.pop(name) for name in (*STRUCTURAL, *ADJUSTABLE, *RUN_TIME) if name in values}

    def with_changes(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Return the options as they would be with those that are `chosen`."""
        return self.option_values | chosen

    def set_options(self, chosen: dict[str, Any]) -> None:
        """Change some options."""
        self.option_values = self.with_changes(chosen)

    def refuse_unknown(self, settings: dict[str, Any]) -> None:
        """Raise a ValueError for a key that is neither an option nor a setting of the base."""

    def kind_and_options(self) -> tuple[type[BaseConnection], Any]:
        """Return the class of the connections, and the object that their sites hold as `options`."""
        for sort, built_in in (("connection", KINDS), ("manifold", (*MANIFOLDS, "softmax"))):
            if self.option_values[sort] not in built_in:
                raise ValueError(
                    f"This folder has no code for the {sort} {self.option_values[sort]!r}. Install hf-mhc from its "
                    f"repository (it is not on PyPI), and run the code that registers the model's own {sort}."
                )
        return KINDS[self.option_values["connection"]], SimpleNamespace(**self.option_values)

    def pass_options_to(self, owner: Any) -> None:
        """Give the connections of a stack's owner the options that may change on a live model."""
        owner.mhc_followed = values = self.option_values
        changes = {name: values[name] for name in ADJUSTABLE}
        for _, module in connection_modules(owner):
            if module.follows_config:
                module.move_to(module.site._replace(options=changed_options(module.site.options, changes)))
        if problem := self.contradiction(owner):
            warnings.warn(problem, stacklevel=1)

    def contradiction(self, owner: Any) -> str | None:
        """Say which option has been changed although the connections cannot follow, if one has."""
        for name, value in vars(owner.mhc_stacks[0].site.options).items():
            if name not in (*ADJUSTABLE, *RUN_TIME) and self.option_values.get(name) != value:
                return (
                    f"The config now says {name}={self.option_values.get(name)!r}, but the connections were built with "
                    f"{name}={value!r}, and cannot follow. Set it back, or retrofit the plain model with it."
                )
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return the family's dictionary, with what mHC adds under the key "mhc"."""
        return dict(self.base_config.to_dict(), mhc=self._own_entries())

    def to_diff_dict(self) -> dict[str, Any]:
        """Return what config.json holds: the options, and the base's config within them."""
        base, usual = self.base_config, PreTrainedConfig().to_dict()
        values = base.to_dict()
        left_out = ("_name_or_path", "architectures", "transformers_version")
        nested = {name: value for name, value in values.items() if name not in left_out}
        # A part's config must get no keys that its family's own file would lack.
        if base.sub_configs:
            nested |= {name: value for name, value in base.to_diff_dict().items() if name in base.sub_configs}
        if base._auto_class is None:
            nested.pop("auto_map", None)
        # Loaders look for the settings that every config has, such as the dtype, at the top.
        shared = {*usual, "quantization_config"}.difference(left_out)
        stored = {name: value for name, value in values.items() if name in shared and value != usual.get(name)}
        stored["transformers_version"] = transformers.__version__
        stored |= self._own_entries() | {"model_type": STORED_TYPE, "format_version": FORMAT_VERSION}
        stored["base_config" if hasattr(base, "text_config") else "text_config"] = nested | PLAIN_LOAD_GUARD
        stored["auto_map"] = {"AutoConfig": f"{CODE_MODULE}.MHCConfig"}
        for name, model_class in self.model_classes.items():
            if config_class_in(model_class.auto_class, type(self)):
                stored["auto_map"][model_class.auto_class.__name__] = f"{CODE_MODULE}.{name}"
        return stored

    def _own_entries(self) -> dict[str, Any]:
        entries = self.option_values | {"base_model_name": self.base_model_name}
        if self.model_class_name is not None:
            entries["architectures"] = [self.model_class_name]
        return entries if self.stacks is None else entries | {"stacks": self.stacks}

    def to_json_string(self, use_diff: bool = True) -> str:
        """Return the stored form. No other may reach a file, where it would load as a plain model."""
        return super().to_json_string(use_diff=True)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write `config.json`, and the files that `trust_remote_code=True` imports."""
        super().save_pretrained(save_directory)  # type: ignore[misc]
        for file in code_files():
            Path(save_directory, file.name).write_bytes(file.read_bytes())
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).resolve().name), **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Read an mHC config, or put mHC options around a plain one."""
        hub = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
        is_trusted = kwargs.pop("trust_remote_code", None)
        stored, rest = PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, **kwargs)
        base = stored_base(stored) or stored
        if is_trusted and base.get("model_type") not in CONFIG_MAPPING and "AutoConfig" in base.get("auto_map", ()):
            remote = get_class_from_dynamic_module(base["auto_map"]["AutoConfig"], pretrained_model_name_or_path, **hub)
            remote.register_for_auto_class()
            rest["family"] = remote
        return cls.from_dict(stored, **rest)

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> Any:
        return cls.from_dict(json.loads(Path(json_file).read_bytes()))

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], family: Any = None, **kwargs: Any) -> Any:
        """Read the stored form, the result of `to_dict`, or a plain config's dictionary."""
        values = dict(config_dict)
        check_format(values.pop("format_version", FORMAT_VERSION))
        if (nested := stored_base(values)) is not None:
            own = {name: value for name, value in values.items() if value is not nested}
            own = {name: value for name, value in own.items() if name not in ("model_type", "auto_map")}
            values = {name: value for name, value in nested.items() if name not in PLAIN_LOAD_GUARD}
        else:
            own = dict(values.pop("mhc", {}))
        hosted = getattr(cls, "host_class", None)
        family = family or (hosted if getattr(hosted, "model_type", "") == values.get("model_type") else None)
        family = family or _config_class(values.get("model_type"))

        first = cls.around(family.from_dict(copy.deepcopy(values)))
        first.base_model_name, first.stacks = own.pop("base_model_name", None), own.pop("stacks", None)
        first.model_class_name = (own.get("architectures") or [None])[0]
        first.set_options(first.pop_options(own))
        first.set_options(first.pop_options(kwargs))
        first.refuse_unknown(own)
        # The other keys at the top are the base's, as is one that a user adds to the file, such as `rope_scaling`.
        result = family.from_dict(copy.deepcopy(values | own), **kwargs)
        return (cls.around(result[0], first), result[1]) if isinstance(result, tuple) else cls.around(result, first)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, since `save_pretrained` copies the code already."""


def code_files() -> list[Path]:
    """Return the Python files that a checkpoint carries."""
    folder = Path(__file__).parent
    return [folder / f"{CODE_MODULE}.py", *sorted(folder.glob("mhc_*.py"))]


def stored_base(stored: dict[str, Any]) -> dict[str, Any] | None:
    """Return the base's config within the content of an mHC model's config.json, or None for a plain model's."""
    if stored.get("model_type") != STORED_TYPE:
        return None
    return stored.get("base_config") or stored.get("text_config") or {}


def config_class_in(auto_class: Any, config_class: type) -> type | None:
    """Return the plain class, among `config_class` and those that it extends, for which `auto_class` has a model."""
    plain = (base for base in config_class.__mro__ if not hasattr(base, "host_class"))
    return next((base for base in plain if base in auto_class._model_mapping), None)


def check_format(version: Any) -> None:
    """Refuse a stored format that is newer than this code."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has mHC format version {version!r}, and this hf-mhc reads up to version "
            f"{FORMAT_VERSION}. Upgrade hf-mhc."
        )


def _config_class(model_type: Any) -> Any:
    if model_type not in CONFIG_MAPPING or model_type == STORED_TYPE:
        raise ValueError(
            f"The base model's type is {model_type!r}, which this version of transformers does not know. Give a "
            "model_type such as 'llama', or upgrade transformers. For a model with remote code, pass "
            "trust_remote_code=True to an mHC class, such as MHCForCausalLM.from_pretrained."
        )
    return CONFIG_MAPPING[model_type]


def _family_config(base: Any) -> PreTrainedConfig:
    if base is None:
        return transformers.LlamaConfig()
    if isinstance(base, dict):
        return _config_class(base.get("model_type"))(**{k: v for k, v in base.items() if k not in PLAIN_LOAD_GUARD})
    if isinstance(base, BaseConfig):
        raise ValueError("This config already has mHC. Use it as it is, or pass its `base_config`.")
    if not isinstance(base, PreTrainedConfig):
        raise ValueError(
            f"text_config must be a config such as LlamaConfig(...), not {base!r}. "
            "To start from a checkpoint, use MHCForCausalLM.from_pretrained."
        )
    return base
