"""The config of an mHC model, and its stored form in config.json.

A family is a model type of Transformers, such as Llama, and the base is the plain model without connections. In memory,
an mHC config is the family's config with the mHC options as further attributes. In config.json, the model type is
"mhc", the options are at the top level, and the base's config is nested.
"""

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
# A plain class such as LlamaForCausalLM would find the nested config, and silently load the base without its
# connections. This entry names a weights file that Transformers refuses, so the load fails with this text in its error.
PLAIN_LOAD_GUARD = {"transformers_weights": "(this is an mHC checkpoint: load it with hf_mhc.MHCForCausalLM)"}
HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

# No stored tensor depends on these options, so they can be changed in the config of a model that is already built.
ADJUSTABLE = ("gating_init", "sinkhorn_iters", "mixing_temperature", "identity_floor")
# These options decide which tensors exist, or what they mean, so they are fixed once a model is built.
STRUCTURAL = (
    "connection",
    "channel_gains",
    "first_layer",
    "expansion_rate",
    "manifold",
    "boundary",
    "dynamic",
    "full_prec_under_bitnet",
    "history_size",
)


class BaseConfig:
    """A mixin that adds the mHC options to a family's config. In memory, `model_type` and the class's name are kept.

    The family's settings are in the instance's `__dict__`. What mHC adds is in slots, so that the `__dict__` can be
    shared with a plain config.
    """

    __slots__ = ("base_model_name", "has_plain_base", "model_class_name", "option_values", "stacks")

    base_model_name: str | None  # The pretrained model that was retrofitted, for the model card.
    has_plain_base: bool  # Whether the weights come from a checkpoint without connections.
    model_class_name: str | None  # Stored as `architectures`. None until a model is built from this config.
    option_values: dict[str, Any]  # A change replaces the dictionary, so copies of a config can share it.
    # Which layers have connections, as stored `StackSpec`s. None means those that `decoder_stack` gives.
    stacks: list[dict[str, Any]] | None

    host_class: ClassVar[Any]  # The family's config class. Only the classes that `around` generates have it.
    # The mHC counterpart of each Auto class, by its name.
    model_classes: ClassVar[dict[str, Any]]

    def __new__(cls, text_config: Any = None, base_model_name: str | None = None, **kwargs: Any) -> Any:
        # A generated class is called as its family's class would be, as in `type(config)(**settings)`.
        if hasattr(cls, "host_class"):
            return cls.from_dict({"model_type": cls.host_class.model_type} | kwargs)
        config = cls.around(_family_config(kwargs.pop("base_config", text_config)))
        config.base_model_name = base_model_name
        config.set_options(config.pop_options(kwargs))
        config.refuse_unknown(kwargs)
        for name, value in kwargs.items():
            # Transformers keeps arguments such as `attn_implementation` under a leading underscore.
            setattr(config, f"_{name}" if name.endswith("_implementation") else name, value)
        return config

    def __init__(self, text_config: Any = None, base_model_name: str | None = None, **kwargs: Any) -> None:
        """Do nothing: `__new__` builds the whole config, because the instance's class depends on the arguments."""

    @classmethod
    def around(cls, base: PreTrainedConfig, like: Any = None) -> Any:
        """Return an mHC config that shares its settings with the plain config `base`.

        Its options and other mHC attributes are those of the mHC config `like`, or the defaults if that is None.
        """
        public = cls._made_from[0] if hasattr(cls, "host_class") else cls  # type: ignore[attr-defined]
        mixed = with_mixin(public, type(base))
        # Transformers turns every config subclass into a dataclass, whose generated methods would ignore mHC.
        mixed.__init__, mixed.__eq__ = public.__init__, public.__eq__
        # Map the new class to the mHC models, or an Auto class would look it up by its name and build a plain model.
        # The public `register` cannot do this: in Transformers 5.17, it skips a class that has the family's module.
        for model_class in cls.model_classes.values():
            if config_class_in(model_class.auto_class, mixed):
                model_class.auto_class._model_mapping._extra_content[mixed] = model_class
        config = object.__new__(mixed)
        object.__setattr__(config, "__dict__", vars(base))
        defaults = {"option_values": cls.default_options(), "has_plain_base": False}
        for name in BaseConfig.__slots__:
            object.__setattr__(config, name, defaults.get(name) if like is None else getattr(like, name))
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
        """Return the language model's config, which for a text-only model is this mHC config itself."""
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
        # A plain class that is given this config fails on the guard, instead of loading without the connections.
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
        mhc_attributes = SimpleNamespace(**{name: getattr(self, name) for name in BaseConfig.__slots__})
        return self._made_from[0].around, (copy.copy(self.base_config), mhc_attributes)

    # The package overrides the next six methods, to validate the options and to find kinds that users have registered.

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Return the default options. The core needs none, because a checkpoint's config names every option."""
        return {}

    def pop_options(self, values: dict[str, Any]) -> dict[str, Any]:
        """Remove the mHC options from `values`, and return them."""
        return {name: values.pop(name) for name in (*STRUCTURAL, *ADJUSTABLE, *RUN_TIME) if name in values}

    def with_changes(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Return all options, updated with those in `chosen`. The config itself is not changed."""
        return self.option_values | chosen

    def set_options(self, chosen: dict[str, Any]) -> None:
        """Update the config's options with those in `chosen`."""
        self.option_values = self.with_changes(chosen)

    def refuse_unknown(self, settings: dict[str, Any]) -> None:
        """Raise a ValueError for a key that is neither an option nor a setting of the base."""

    def kind_and_options(self) -> tuple[type[BaseConnection], Any]:
        """Return the class of the connections, and the options object that a connection reads as `site.options`."""
        for option, built_in in (("connection", KINDS), ("manifold", (*MANIFOLDS, "softmax"))):
            if self.option_values[option] not in built_in:
                raise ValueError(
                    f"This checkpoint has no code for the {option} {self.option_values[option]!r}, which is not built "
                    "in. Install hf-mhc from its repository (it is not on PyPI), and run the code that registers "
                    f"that {option} before you load the model."
                )
        return KINDS[self.option_values["connection"]], SimpleNamespace(**self.option_values)

    def pass_options_to(self, owner: Any) -> None:
        """Copy the `ADJUSTABLE` options to the connections of a `StackOwner`, and warn of any other change."""
        owner.mhc_applied_options = values = self.option_values
        changes = {name: values[name] for name in ADJUSTABLE}
        for _, module in connection_modules(owner):
            if module.follows_config:
                module.move_to(module.site._replace(options=changed_options(module.site.options, changes)))
        if problem := self.describe_unfollowed_change(owner):
            warnings.warn(problem, stacklevel=1)

    def describe_unfollowed_change(self, owner: Any) -> str | None:
        """Return a message if an option that is fixed in the connections of `owner` has been changed in this config."""
        for name, value in vars(owner.mhc_stacks[0].site.options).items():
            if name not in (*ADJUSTABLE, *RUN_TIME) and self.option_values.get(name) != value:
                return (
                    f"The config now says {name}={self.option_values.get(name)!r}, but the connections were built with "
                    f"{name}={value!r}, and cannot change. Set it back, or retrofit the plain model with the new value."
                )
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return the family's dictionary, with what mHC adds under the key "mhc"."""
        return dict(self.base_config.to_dict(), mhc=self._mhc_entries())

    def to_diff_dict(self) -> dict[str, Any]:
        """Return the content of config.json: the mHC options, with the base's config nested among them."""
        base = self.base_config
        values = base.to_dict()
        left_out = ("_name_or_path", "architectures", "transformers_version")
        nested = {name: value for name, value in values.items() if name not in left_out}
        # Sub-configs, such as a vision tower's, are stored exactly as the family's own config.json has them.
        if base.sub_configs:
            nested |= {name: value for name, value in base.to_diff_dict().items() if name in base.sub_configs}
        if base._auto_class is None:
            nested.pop("auto_map", None)

        # Loaders look for the settings that every config has, such as the dtype, at the top level.
        common_defaults = PreTrainedConfig().to_dict()
        common = {*common_defaults, "quantization_config"}.difference(left_out)
        stored = {
            name: value for name, value in values.items() if name in common and value != common_defaults.get(name)
        }
        stored["transformers_version"] = transformers.__version__
        stored |= self._mhc_entries() | {"model_type": STORED_TYPE, "format_version": FORMAT_VERSION}
        stored["base_config" if hasattr(base, "text_config") else "text_config"] = nested | PLAIN_LOAD_GUARD
        stored["auto_map"] = {"AutoConfig": f"{CODE_MODULE}.MHCConfig"}
        for name, model_class in self.model_classes.items():
            if config_class_in(model_class.auto_class, type(self)):
                stored["auto_map"][model_class.auto_class.__name__] = f"{CODE_MODULE}.{name}"
        return stored

    def _mhc_entries(self) -> dict[str, Any]:
        """Return the entries that mHC adds to a config's dictionary."""
        entries = self.option_values | {"base_model_name": self.base_model_name}
        if self.model_class_name is not None:
            entries["architectures"] = [self.model_class_name]
        return entries if self.stacks is None else entries | {"stacks": self.stacks}

    def to_json_string(self, use_diff: bool = True) -> str:
        """Return the content of config.json. `use_diff` is ignored, as the other form would load as a plain model."""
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
        """Load the config of an mHC checkpoint, or load a plain checkpoint's config and add the mHC options."""
        hub = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
        is_trusted = kwargs.pop("trust_remote_code", None)
        stored, rest = PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, **kwargs)
        base = stored_base(stored) or stored
        # The base's own config class may be remote code.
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
        """Build a config from the content of config.json, the result of `to_dict`, or a plain config's dictionary.

        `family` is the base's config class. By default, it is looked up by the base's model type.
        """
        values = dict(config_dict)
        check_format(values.pop("format_version", FORMAT_VERSION))
        if (nested := stored_base(values)) is not None:
            mhc_values = {
                name: value
                for name, value in values.items()
                if value is not nested and name not in ("model_type", "auto_map")
            }
            values = {name: value for name, value in nested.items() if name not in PLAIN_LOAD_GUARD}
        else:
            mhc_values = dict(values.pop("mhc", {}))
        host = getattr(cls, "host_class", None)
        if family is None and getattr(host, "model_type", "") == values.get("model_type"):
            family = host
        family = family or _config_class(values.get("model_type"))

        # This draft collects and checks the mHC entries. The base is built again below, with the remaining keys.
        draft = cls.around(family.from_dict(copy.deepcopy(values)))
        draft.base_model_name = mhc_values.pop("base_model_name", None)
        draft.stacks = mhc_values.pop("stacks", None)
        draft.model_class_name = (mhc_values.get("architectures") or [None])[0]
        draft.set_options(draft.pop_options(mhc_values))
        draft.set_options(draft.pop_options(kwargs))
        draft.refuse_unknown(mhc_values)
        # The remaining top-level keys belong to the base, including any that a user has added, such as `rope_scaling`.
        result = family.from_dict(copy.deepcopy(values | mhc_values), **kwargs)
        if isinstance(result, tuple):  # The caller has asked for the unused keyword arguments too.
            return cls.around(result[0], draft), result[1]
        return cls.around(result, draft)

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
    """Return the nearest plain class in the MRO of `config_class` for which `auto_class` has a model, or None."""
    plain = (base for base in config_class.__mro__ if not hasattr(base, "host_class"))
    return next((base for base in plain if base in auto_class._model_mapping), None)


def check_format(version: Any) -> None:
    """Raise a ValueError unless this code can read the given version of the stored format."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has mHC format version {version!r}, and this hf-mhc reads up to version "
            f"{FORMAT_VERSION}. Upgrade hf-mhc."
        )


def _config_class(model_type: Any) -> Any:
    """Return the Transformers config class for a base's model type."""
    if model_type not in CONFIG_MAPPING or model_type == STORED_TYPE:
        raise ValueError(
            f"The base model's type is {model_type!r}, which this version of transformers does not know. Give a "
            "model_type such as 'llama', or upgrade transformers. For a model with remote code, pass "
            "trust_remote_code=True to an mHC class, such as MHCForCausalLM.from_pretrained."
        )
    return CONFIG_MAPPING[model_type]


def _family_config(base: Any) -> PreTrainedConfig:
    """Return the plain config for the constructor's `text_config`: a config, a dictionary, or None for Llama's."""
    if base is None:
        return transformers.LlamaConfig()
    if isinstance(base, dict):
        return _config_class(base.get("model_type"))(**{k: v for k, v in base.items() if k not in PLAIN_LOAD_GUARD})
    if isinstance(base, BaseConfig):
        raise ValueError("This config already has mHC. Use it as it is, or pass its `base_config`.")
    if not isinstance(base, PreTrainedConfig):
        raise ValueError(
            f"text_config must be a config such as LlamaConfig(...), not {base!r}. "
            "To load a checkpoint, use MHCForCausalLM.from_pretrained."
        )
    return base
