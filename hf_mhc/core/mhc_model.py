"""An mHC model is an instance of its family's class, with `BaseModel` in front.

So masks, caches, heads, losses, generation and checkpoint conversions are all the family's own.
"""

import copy
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from .mhc_config import HUB_ARGUMENTS, BaseConfig, config_class_in
from .mhc_connection import SUFFIX, ConnectionModule, Site, connection_modules, is_connection_key
from .mhc_families import backbone_of, decoder_stack
from .mhc_kinds import changed_options
from .mhc_layer import TOKEN_IDS, MHCLayer
from .mhc_mixins import add_mixin, original_class, with_mixin
from .mhc_stack import StackSpec, add_connections, connection_names, move, stack_owners, token_ids_in

_EPSILON_NAMES = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
# These are settings of a config too, but `from_pretrained` must see them.
_LOADER_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


class BaseModel(PreTrainedModel):
    """Builds, loads and saves a model with connections. Each Auto class has a subclass that stands in for it."""

    config_class: ClassVar[Any]
    auto_class: ClassVar[Any]
    layer_mixin: ClassVar[type[MHCLayer]] = MHCLayer
    _keys_to_ignore_on_load_missing: Any

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(config, BaseConfig):
            raise ValueError(
                f"{type(self).__name__} takes an MHCConfig, not a {type(config).__name__}. "
                "Pass MHCConfig(text_config=...), or use from_pretrained for a checkpoint."
            )
        config = self.narrowed(config)
        self.__class__ = self.class_for(config)
        # The family builds the base first, so it gets the weights that a plain model would from the same seed.
        super().__init__(config.base_config, *args, **kwargs)
        self.connect(self, config)
        if config.has_plain_base:
            self._keys_to_ignore_on_load_missing = {*(self._keys_to_ignore_on_load_missing or ()), rf"{SUFFIX}\."}

    @classmethod
    def connect(cls, model: PreTrainedModel, config: Any) -> None:
        """Give a family's model its connections and its config, and make it an instance of this class."""
        plain, backbone, text = model.config, backbone_of(model), model.config.get_text_config()
        # A schedule changes a model's options, so no two models share them.
        config = config.around(plain, config)
        config.set_options({})
        kind, options = config.kind_and_options()
        eps = next((float(value) for name in _EPSILON_NAMES if (value := getattr(text, name, None))), 1e-6)
        site = Site(options, 0, 0, eps, vocab_size=getattr(text, "vocab_size", None) or 0)
        owners = add_connections(backbone, stack_specs(backbone, config), kind, site, cls.layer_mixin)

        if not isinstance(model, BaseModel):
            add_mixin(model, cls)
        # Llama 4's backbone is only its language model, which has a config of its own.
        if backbone.config is plain and not isinstance(backbone, BaseModel):
            add_mixin(backbone, config.model_classes["MHCModel"])
        config.model_class_name = _stored_class_name(model)
        for module in model.modules():
            if vars(module).get("config") is plain:
                module.config = config
        for owner in owners:
            owner.mhc_config, owner.mhc_followed = config, config.option_values
        parts: set[Any] = {model, backbone, *owners}
        for part in parts:
            part._keep_in_fp32_modules_strict = {*(part._keep_in_fp32_modules_strict or ()), *connection_names(part)}
            if part not in owners and text is not plain and owners[0].mhc_stacks[0].needs_token_ids:
                part.register_forward_pre_hook(_pass_on_token_ids, with_kwargs=True)
        if options.checkpoint and model.supports_gradient_checkpointing:
            enable_checkpointing(model)
            # Only reentrant checkpointing needs this hook, which cannot be pickled.
            model.disable_input_require_grads()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint as Transformers does, but refuse one whose tensors do not fit its config."""
        source, config = pretrained_model_name_or_path, kwargs.pop("config", None)
        if not isinstance(config, BaseConfig):
            hub = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
            config = cls.config_class.from_pretrained(config or source, **hub)
        config = cls.narrowed(copy.deepcopy(config))
        config.model_class_name = None
        take_settings(config, kwargs)
        with_report = kwargs.pop("output_loading_info", False)
        load = super(BaseModel, cls.class_for(config)).from_pretrained
        model, report = load(source, *args, config=config, output_loading_info=True, **kwargs)
        refuse_incomplete(source, model, report)
        return (model, report) if with_report else model

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Save as Transformers does, but by default under the keys of `state_dict()`, which Trainer resumes from."""
        make_storable(self, with_layers=not self._hf_peft_config_loaded)
        kwargs.setdefault("save_original_format", getattr(self, "is_quantized", False))
        return super().save_pretrained(save_directory, *args, **kwargs)

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        """Replace the embeddings. Tables follow a longer or a shorter vocabulary, and refuse another one."""
        tables = _token_entries(self)
        if any(parameter.is_meta or parameter.any() for table in tables for parameter in table.parameters()):
            old, new = self.get_input_embeddings().weight, value.weight
            rows = min(len(old), len(new))
            if not old.is_meta and not torch.equal(old[:rows], new[:rows].to(old)):
                raise ValueError(
                    "The trained tables of this model have a row for each token, and cannot tell which tokens the new "
                    "embeddings stand for. Use resize_token_embeddings, or replace the embeddings before the retrofit."
                )
        super().set_input_embeddings(value)
        for table in tables:
            move(table, table.site._replace(vocab_size=value.num_embeddings))

    def around_prepare_inputs_for_generation(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Given both ids and embeddings, `generate` passes on only the embeddings, and tables need the ids.
        inputs, ids = prepare(self, *args, **kwargs), args[0] if args else kwargs.get("input_ids")
        if (embeddings := inputs.get("inputs_embeds")) is not None and ids is not None and ids.numel():
            inputs["inputs_embeds"] = embeddings.view_as(embeddings)
            setattr(inputs["inputs_embeds"], TOKEN_IDS, ids[:, -embeddings.shape[1] :])
        return inputs

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Count the parameters as Transformers does. Tables count as embeddings."""
        tables = [each for table in _token_entries(self) for each in table.parameters()] if exclude_embeddings else []
        in_tables = sum(each.numel() for each in tables if each.requires_grad or not only_trainable)
        return super().num_parameters(only_trainable, exclude_embeddings) - in_tables

    @classmethod
    def public_class(cls) -> Any:
        """Return the class in front of the family's, such as `MHCForCausalLM` or a user's subclass."""
        return next(base for base in cls.__mro__ if issubclass(base, BaseModel) and not hasattr(base, "host_class"))

    @classmethod
    def is_users_class(cls) -> bool:
        """Tell whether a user has subclassed this class or the family's."""
        libraries = ("hf_mhc.", "transformers", "torch.", "builtins", "abc", "typing")
        return any(not base.__module__.startswith(libraries) for base in cls.__mro__)

    @classmethod
    def class_for(cls, config: Any) -> Any:
        """Return this class, in front of the family's."""
        family, public = cls.family_class(config), cls.public_class()
        if hasattr(cls, "host_class") and issubclass(cls, family):
            return cls
        return with_mixin(public, family, public.__name__ if public.is_users_class() else None)

    @classmethod
    def family_class(cls, config: Any) -> Any:
        """Return the plain class that this one stands in for, with this config."""
        for base in cls.public_class().__mro__:
            if base.__module__.startswith("transformers.models.") and "forward" in vars(base):
                return base
        if known := config_class_in(cls.auto_class, type(config)):
            found = cls.auto_class._model_mapping[known]
            return found[0] if isinstance(found, tuple | list) else found
        # The config's own class is remote code, so the user has trusted this checkpoint.
        if config._auto_class and (name := getattr(config, "auto_map", {}).get(cls.auto_class.__name__)):
            remote = get_class_from_dynamic_module(name, config.name_or_path)
            remote.register_for_auto_class(cls.auto_class)
            return remote
        others = [name for name, each in config.model_classes.items() if config_class_in(each.auto_class, type(config))]
        raise ValueError(
            f"Transformers has no class like {cls.public_class().__name__} for the model type {config.model_type!r}. "
            f"Use {' or '.join(others) or 'hf_mhc.retrofit on the loaded model'}, or put your own head on MHCModel."
        )

    @classmethod
    def narrowed(cls, config: Any) -> Any:
        """Return the config for this class. As in an Auto class, that may be a multimodal model's text config alone."""
        text_class = config.sub_configs.get("text_config")
        if text_class is None or cls.family_class(config).config_class is not text_class:
            return config
        narrow = config.around(copy.deepcopy(config.get_text_config()), config)
        narrow.dtype = narrow.dtype or config.dtype
        if quantization := getattr(config, "quantization_config", None):
            narrow.quantization_config = quantization
        return narrow

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, since the config's `save_pretrained` copies the code already."""

    def _initialize_weights(self, module: nn.Module, is_custom_code: bool = False) -> None:
        # The flag keeps loaded weights from an `_init_weights` that writes to `.data`, as users' own often do.
        super()._initialize_weights(module, is_custom_code or self.is_users_class())


def define_model_classes(base: type[BaseModel]) -> dict[str, Any]:
    """Give each Auto class a subclass of `base`, as `MHCForCausalLM` is for `AutoModelForCausalLM`. Return them all."""
    classes = {each.__name__: each for each in base.__subclasses__()}
    for auto_name, auto_class in vars(modeling_auto).items():
        if auto_name.startswith("Auto") and getattr(auto_class, "_model_mapping", None) is not None:
            name = "MHC" + auto_name.removeprefix("AutoModel" if "For" in auto_name else "Auto")
            namespace = {"auto_class": auto_class, "__module__": base.__module__}
            namespace["__doc__"] = f"What `{auto_name}` gives, with mHC. Its `forward` is that of the base's family."
            classes[name] = classes.get(name) or type(name, (base,), namespace)
    base.config_class.model_classes = classes
    # `transformers serve`, TRL and vLLM look a checkpoint's architecture up in the transformers package. That package
    # replaces its own module object while it is imported, so the server may hold an earlier one.
    server = sys.modules.get("transformers.cli.serving.model_manager")
    for package in (sys.modules["transformers"], getattr(server, "transformers", transformers)):
        vars(package).update({name: each for name, each in classes.items() if name not in vars(package)})
    return classes


def stack_specs(backbone: Any, config: Any) -> list[StackSpec]:
    """Return the stacks that a config calls for. A class may lack some, as an encoder lacks its decoder's."""
    if config.stacks is None:
        return [decoder_stack(backbone, config.option_values["first_layer"])]
    present = dict(backbone.named_modules())
    specs = [StackSpec.from_dict(stored) for stored in config.stacks if stored["layers"] in present]
    if not specs:
        raise ValueError(
            f"The config gives connections to {config.stacks[0]['layers']!r}, which {type(backbone).__name__} does not "
            "have. Load the checkpoint with the class that saved it."
        )
    return specs


def make_storable(model: Any, with_layers: bool) -> None:
    """Make the config, and any layers that are saved, describe what the model computes. Refuse if they cannot."""
    config, specs = model.config, []
    names = {module: name for name, module in backbone_of(model).named_modules()}
    for owner in stack_owners(model):
        if not all(stack.has_entry and stack.has_exit for stack in owner.mhc_stacks):
            raise ValueError(
                "This is one stage of a pipeline, and holds only some layers. Gather the stages' state_dict() into a "
                "whole model, and save that."
            )
        if problem := config.contradiction(owner):
            raise ValueError(problem)
        config.pass_options_to(owner)
        for stack in owner.mhc_stacks if with_layers and owner.mhc_config is config else ():
            if layers := owner.layers_of(stack):
                if config.stacks is None:
                    config.first_layer = min(layers)
                    options = changed_options(stack.site.options, {"first_layer": min(layers)})
                    stack.site = stack.site._replace(options=options)
                owner.refit(stack)
                sublayers = [layer.mhc_wiring.sublayers for layer in layers.values()]
                name = f"{names[owner]}.{stack.path}".lstrip(".")
                specs.append(StackSpec(name, min(layers), stack.site.width, sublayers, stack.ndim))
    if with_layers and not specs:
        raise ValueError("None of this model's layers has connections any more. Save a plain model, or retrofit one.")
    if with_layers and config.stacks is not None:
        config.stacks = [spec.to_dict() for spec in specs]
    for table in _token_entries(model):
        if table.site.vocab_size != (size := config.get_text_config().vocab_size):
            raise ValueError(
                f"The tables have {table.site.vocab_size} rows, and the config now says vocab_size={size}. "
                "Change the vocabulary with resize_token_embeddings, which the tables follow."
            )


def enable_checkpointing(model: Any) -> None:
    """Turn on activation checkpointing, under either of the names that Transformers has had for it."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def take_settings(config: Any, kwargs: dict[str, Any]) -> None:
    """Move the arguments of `from_pretrained` that name a setting of the config into it, as Transformers does."""
    names = [name for name in kwargs if hasattr(config, name) and name not in _LOADER_ARGUMENTS]
    config.update({name: kwargs.pop(name) for name in names})


def refuse_incomplete(source: Any, model: Any, report: dict[str, Any]) -> None:
    """Raise a ValueError if a checkpoint lacks tensors, or holds connections that the model has no place for."""
    misshapen = [key for key, *_ in report["mismatched_keys"] if is_connection_key(key)]
    if missing := [*_not_new(model, report["missing_keys"]), *misshapen]:
        raise ValueError(
            f"{str(source)!r} lacks {_some(missing)}, which would silently get fresh values. "
            "Copy or download the whole checkpoint again."
        )
    # A model may be loaded with fewer layers than were saved, and so without their connections.
    modules = tuple(f".{name}" for name, _ in backbone_of(model).named_modules() if re.search(r"\.\d+$", name))
    unexpected = filter(is_connection_key, report["unexpected_keys"])
    if stray := [key for key in unexpected if re.sub(rf"\.\w+{SUFFIX}\..*", "", f".{key}").endswith(modules)]:
        raise ValueError(
            f"{str(source)!r} holds connections ({_some(stray)}) that its config.json does not call for. "
            "Restore the config.json that was saved with these weights."
        )


def _not_new(model: Any, keys: Iterable[str]) -> list[str]:
    """Leave out the tensors that a checkpoint may lack: of a new head, or of what a user's subclass has added."""
    has_new_head = backbone_of(model) is not model and not model.can_generate()
    keys = [key for key in keys if key.startswith(f"{model.base_model_prefix}.") or not has_new_head]
    keys = [key for key in keys if "pooler" not in key.split(".")]
    if keys and model.is_users_class():
        with torch.device("meta"):
            usual = model.family_class(model.config)(copy.deepcopy(model.config.base_config)).state_dict()
        keys = [key for key in keys if key in usual or is_connection_key(key)]
    return keys


def _stored_class_name(model: Any) -> str:
    """Name the class that loads `model`. That is the user's, if a subclass of the family's has its own `forward`."""
    host, public = original_class(type(model)), model.public_class()
    is_remote_or_usual = host.forward.__module__.startswith(("transformers", "torch."))
    return str(public.__name__ if is_remote_or_usual or public.is_users_class() else host.__name__)


def _token_entries(model: nn.Module) -> list[ConnectionModule]:
    return [module for _, module in connection_modules(model) if module.needs_token_ids]


def _pass_on_token_ids(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Add the ids to the arguments of a multimodal model, which gives its language model only embeddings."""
    ids: Tensor | None = token_ids_in(args, kwargs)
    if ids is None:
        return args, kwargs
    # An image's placeholder may lie beyond the vocabulary.
    return args, {TOKEN_IDS: ids.where(ids < model.config.get_text_config().vocab_size, 0)} | kwargs


def _some(keys: Iterable[str], shown: int = 4) -> str:
    names = sorted(keys)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
