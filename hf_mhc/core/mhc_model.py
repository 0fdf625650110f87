"""The base class of the mHC models, which is used as a mixin on a family's class such as `LlamaForCausalLM`.

An mHC model is an instance of its family's class, so masks, caches, heads, losses, generation and checkpoint
conversions are all the family's own.
"""

import copy
import os
import re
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

# The names under which configs keep the epsilon of their norms. The connections use the same value.
_EPSILON_NAMES = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
# These arguments also name settings of a config, but must reach the `from_pretrained` of Transformers as arguments.
_LOADER_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


class BaseModel(PreTrainedModel):
    """A mixin that builds, loads and saves a model with connections. It has one subclass for each Auto class."""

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
        config = self.config_for_class(config)
        self.__class__ = self.class_for(config)
        # The family builds the base first, so it gets the weights that a plain model would from the same seed.
        super().__init__(config.base_config, *args, **kwargs)
        self.connect(self, config)
        # A plain checkpoint has no connections, so their absence is not worth a warning.
        if config.has_plain_base:
            self._keys_to_ignore_on_load_missing = {*(self._keys_to_ignore_on_load_missing or ()), rf"{SUFFIX}\."}

    @classmethod
    def connect(cls, model: PreTrainedModel, config: Any) -> None:
        """Add connections to a plain model in place, give it the mHC config, and make it an instance of this class."""
        plain_config = model.config
        text_config = plain_config.get_text_config()
        backbone = backbone_of(model)
        # Each model gets its own config, since a temperature schedule changes the options during training.
        config = config.around(plain_config, config)
        config.set_options({})
        kind, options = config.kind_and_options()
        eps = next((float(value) for name in _EPSILON_NAMES if (value := getattr(text_config, name, None))), 1e-6)
        site = Site(options, 0, 0, eps, vocab_size=getattr(text_config, "vocab_size", None) or 0)
        owners = add_connections(backbone, stack_specs(backbone, config), kind, site, cls.layer_mixin)

        if not isinstance(model, BaseModel):
            add_mixin(model, cls)
        # Llama 4's backbone is only its language model, which has a config of its own.
        if backbone.config is plain_config and not isinstance(backbone, BaseModel):
            add_mixin(backbone, config.model_classes["MHCModel"])
        config.model_class_name = _stored_class_name(model)
        for module in model.modules():
            if vars(module).get("config") is plain_config:
                module.config = config
        for owner in owners:
            owner.mhc_config = config
            owner.mhc_applied_options = config.option_values
        parts: set[Any] = {model, backbone, *owners}
        for part in parts:
            part._keep_in_fp32_modules_strict = {*(part._keep_in_fp32_modules_strict or ()), *connection_names(part)}
            if part not in owners and text_config is not plain_config and owners[0].mhc_stacks[0].needs_token_ids:
                part.register_forward_pre_hook(_pass_on_token_ids, with_kwargs=True)
        if options.checkpoint and model.supports_gradient_checkpointing:
            enable_checkpointing(model)
            # Transformers has added a hook that cannot be pickled, and that only reentrant checkpointing needs.
            model.disable_input_require_grads()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint as Transformers does, but refuse one whose tensors do not fit its config."""
        source = pretrained_model_name_or_path
        config = kwargs.pop("config", None)
        if not isinstance(config, BaseConfig):
            hub = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
            config = cls.config_class.from_pretrained(config or source, **hub)
        config = cls.config_for_class(copy.deepcopy(config))
        config.model_class_name = None  # This disarms the config's PLAIN_LOAD_GUARD.
        apply_config_overrides(config, kwargs)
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
        """Replace the embeddings, and resize the tables of `boundary="tables"` to match.

        Trained tables have a row for each token, so the tokens that remain must keep their ids and embeddings.
        """
        tables = _token_tables(self)
        if any(parameter.is_meta or parameter.any() for table in tables for parameter in table.parameters()):
            old, new = self.get_input_embeddings().weight, value.weight
            rows = min(len(old), len(new))
            if not old.is_meta and not torch.equal(old[:rows], new[:rows].to(old)):
                raise ValueError(
                    "The trained tables of this model (boundary='tables') have a row for each token, and cannot tell "
                    "which tokens the new embeddings stand for. Use resize_token_embeddings, or replace the "
                    "embeddings before the retrofit."
                )
        super().set_input_embeddings(value)
        for table in tables:
            move(table, table.site._replace(vocab_size=value.num_embeddings))

    def around_prepare_inputs_for_generation(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Attach the token ids to `inputs_embeds`. Given both, `generate` drops the ids, which the tables need."""
        inputs = prepare(self, *args, **kwargs)
        ids = args[0] if args else kwargs.get("input_ids")
        if (embeddings := inputs.get("inputs_embeds")) is not None and ids is not None and ids.numel():
            # The attribute goes on a view, so that the caller's tensor is left alone.
            inputs["inputs_embeds"] = embeddings.view_as(embeddings)
            setattr(inputs["inputs_embeds"], TOKEN_IDS, ids[:, -embeddings.shape[1] :])
        return inputs

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Count the parameters as Transformers does. The tables of `boundary="tables"` count as embeddings."""
        tables = [each for table in _token_tables(self) for each in table.parameters()] if exclude_embeddings else []
        in_tables = sum(each.numel() for each in tables if each.requires_grad or not only_trainable)
        return super().num_parameters(only_trainable, exclude_embeddings) - in_tables

    @classmethod
    def public_class(cls) -> Any:
        """Return the mHC class without the family's, such as `MHCForCausalLM` or a user's subclass of that."""
        return next(base for base in cls.__mro__ if issubclass(base, BaseModel) and not hasattr(base, "host_class"))

    @classmethod
    def is_users_class(cls) -> bool:
        """Tell whether a user has subclassed this class or the family's."""
        libraries = ("hf_mhc.", "transformers", "torch.", "builtins", "abc", "typing")
        return any(not base.__module__.startswith(libraries) for base in cls.__mro__)

    @classmethod
    def class_for(cls, config: Any) -> Any:
        """Return the class to instantiate for `config`: a subclass of this class and of the family's."""
        family = cls.family_class(config)
        public = cls.public_class()
        if hasattr(cls, "host_class") and issubclass(cls, family):
            return cls
        return with_mixin(public, family, public.__name__ if public.is_users_class() else None)

    @classmethod
    def family_class(cls, config: Any) -> Any:
        """Return the plain counterpart of this class for `config`, such as `LlamaForCausalLM`."""
        # A user's subclass may name the family's class among its bases.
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
    def config_for_class(cls, config: Any) -> Any:
        """Return `config`, or its text config alone if this class takes only that, as an Auto class does."""
        text_class = config.sub_configs.get("text_config")
        if text_class is None or cls.family_class(config).config_class is not text_class:
            return config
        text_config = config.around(copy.deepcopy(config.get_text_config()), config)
        text_config.dtype = text_config.dtype or config.dtype
        if quantization := getattr(config, "quantization_config", None):
            text_config.quantization_config = quantization
        return text_config

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, since the config's `save_pretrained` copies the code already."""

    def _initialize_weights(self, module: nn.Module, is_custom_code: bool = False) -> None:
        # A user's `_init_weights` often writes to `.data`. The flag stops it from overwriting weights that were loaded.
        super()._initialize_weights(module, is_custom_code or self.is_users_class())


def define_model_classes(base: type[BaseModel]) -> dict[str, Any]:
    """Define a subclass of `base` for each Auto class that has none yet, and return all of them by name.

    For example, `AutoModelForCausalLM` gets `MHCForCausalLM`.
    """
    classes = {each.__name__: each for each in base.__subclasses__()}
    for auto_name, auto_class in vars(modeling_auto).items():
        if auto_name.startswith("Auto") and getattr(auto_class, "_model_mapping", None) is not None:
            name = "MHC" + auto_name.removeprefix("AutoModel" if "For" in auto_name else "Auto")
            namespace = {"auto_class": auto_class, "__module__": base.__module__}
            namespace["__doc__"] = f"The mHC counterpart of `{auto_name}`. Its `forward` is that of the base's family."
            classes[name] = classes.get(name) or type(name, (base,), namespace)
    base.config_class.model_classes = classes
    # Monkeypatch the classes into the transformers package, where `transformers serve`, TRL and vLLM look up a
    # checkpoint's architecture. That package replaces its own module object when its processors are imported, so the
    # classes go on the type that the old and the new object share.
    for name, each in classes.items():
        if not hasattr(type(transformers), name):
            setattr(type(transformers), name, each)
    return classes


def stack_specs(backbone: Any, config: Any) -> list[StackSpec]:
    """Return the config's stacks that `backbone` has. An encoder-only class, for one, lacks the decoder's stack."""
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
    """Prepare a model for saving, so that it computes the same after loading, or else raise a ValueError.

    Options may have been changed, and layers removed or reordered, since the model was built. `with_layers` says that
    the layers are saved too, and not only an adapter. The config and the connections are then updated to match them.
    """
    config = model.config
    specs = []
    names = {module: name for name, module in backbone_of(model).named_modules()}
    for owner in stack_owners(model):
        if not all(stack.has_entry and stack.has_exit for stack in owner.mhc_stacks):
            raise ValueError(
                "This model is one stage of a pipeline, and holds only some layers. Gather the stages' state_dict() "
                "into a whole model, and save that."
            )
        if problem := config.describe_unfollowed_change(owner):
            raise ValueError(problem)
        config.pass_options_to(owner)
        if not with_layers or owner.mhc_config is not config:
            continue
        for stack in owner.mhc_stacks:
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
    for table in _token_tables(model):
        if table.site.vocab_size != (size := config.get_text_config().vocab_size):
            raise ValueError(
                f"The tables have {table.site.vocab_size} rows (boundary='tables' has one for each token), but the "
                f"config now says vocab_size={size}. Change the vocabulary with resize_token_embeddings, which "
                "resizes the tables too."
            )


def enable_checkpointing(model: Any) -> None:
    """Turn on activation checkpointing, under either of the names that Transformers has had for it."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def apply_config_overrides(config: Any, kwargs: dict[str, Any]) -> None:
    """Move each `from_pretrained` argument that names a setting from `kwargs` to the config, as Transformers does."""
    names = [name for name in kwargs if hasattr(config, name) and name not in _LOADER_ARGUMENTS]
    config.update({name: kwargs.pop(name) for name in names})


def refuse_incomplete(source: Any, model: Any, report: dict[str, Any]) -> None:
    """Raise a ValueError if the loading report shows missing tensors, or connections that the model does not have."""
    misshapen = [key for key, *_ in report["mismatched_keys"] if is_connection_key(key)]
    if missing := [*_required_keys(model, report["missing_keys"]), *misshapen]:
        raise ValueError(
            f"{str(source)!r} lacks {_list_briefly(missing)}, which would silently be initialised afresh. "
            "Copy or download the whole checkpoint again."
        )
    # A model may be loaded with fewer layers than were saved, so only the connections of layers that it has count.
    layers = tuple(f".{name}" for name, _ in backbone_of(model).named_modules() if re.search(r"\.\d+$", name))
    unexpected = filter(is_connection_key, report["unexpected_keys"])
    if stray := [key for key in unexpected if re.sub(rf"\.\w+{SUFFIX}\..*", "", f".{key}").endswith(layers)]:
        raise ValueError(
            f"{str(source)!r} holds connections ({_list_briefly(stray)}) that its config.json does not call for. "
            "Restore the config.json that was saved with these weights."
        )


def _required_keys(model: Any, keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that a checkpoint must hold: not a new head's, a pooler's, or a user's own additions."""
    has_new_head = backbone_of(model) is not model and not model.can_generate()
    keys = [key for key in keys if key.startswith(f"{model.base_model_prefix}.") or not has_new_head]
    keys = [key for key in keys if "pooler" not in key.split(".")]
    if keys and model.is_users_class():
        with torch.device("meta"):
            family_keys = model.family_class(model.config)(copy.deepcopy(model.config.base_config)).state_dict()
        keys = [key for key in keys if key in family_keys or is_connection_key(key)]
    return keys


def _stored_class_name(model: Any) -> str:
    """Return the name to store in `architectures`.

    It is the mHC class's, unless the model is a user's subclass of the family's class with its own `forward`.
    """
    host = original_class(type(model))
    public = model.public_class()
    # The prefix also matches `transformers_modules`, where remote code is imported.
    has_stock_forward = host.forward.__module__.startswith(("transformers", "torch."))
    return str(public.__name__ if has_stock_forward or public.is_users_class() else host.__name__)


def _token_tables(model: nn.Module) -> list[ConnectionModule]:
    """Return the entry modules that look up token ids, such as the tables of `boundary="tables"`."""
    return [module for _, module in connection_modules(model) if module.needs_token_ids]


def _pass_on_token_ids(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Add the token ids to a multimodal model's keywords, since its language model otherwise gets only embeddings."""
    ids: Tensor | None = token_ids_in(args, kwargs)
    if ids is None:
        return args, kwargs
    # The id of an image's placeholder token may lie beyond the vocabulary, and so beyond the tables' rows.
    return args, {TOKEN_IDS: ids.where(ids < model.config.get_text_config().vocab_size, 0)} | kwargs


def _list_briefly(keys: Iterable[str], shown: int = 4) -> str:
    """Return the first few keys in sorted order, and the number of the others, for an error message."""
    names = sorted(keys)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
