"""The public model classes.

An instance's class combines one of these with the base family's class, so masks, caches, heads, losses and
generation are the family's own.
"""

import os
from typing import Any, ClassVar, Self

from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    GenerationMixin,
    PreTrainedModel,
)

from hf_mhc import compat
from hf_mhc import options as mhc_options
from hf_mhc.config import MHCConfig
from hf_mhc.connections import CONNECTION_NAMES, Connection, collapse, set_temperature
from hf_mhc.integrations import adapter_files, hub, peft, serving, slow_rate_warning
from hf_mhc.mixins import combine, mix_into
from hf_mhc.models import loading
from hf_mhc.models.families import layout_of
from hf_mhc.models.layer import MHCLayer
from hf_mhc.models.wiring import add_connections, backbone_of


class MHCPreTrainedModel(PreTrainedModel):
    """What the mHC classes share: construction, loading and publishing."""

    config_class = MHCConfig
    config: MHCConfig
    family_classes: ClassVar[Any]
    host_class: ClassVar[type[PreTrainedModel]]
    peft_task_type: ClassVar[str]
    _no_split_modules: set[str] | None
    _keep_in_fp32_modules_strict: set[str] | None

    @property
    def name_or_path(self) -> str:
        # PEFT reads the instance's dictionary instead, where a retrofit keeps the guard against Auto classes.
        return str(self.config.name_or_path)

    @name_or_path.setter
    def name_or_path(self, value: str) -> None:
        self.config.name_or_path = self.__dict__["name_or_path"] = value

    def __new__(cls, config: MHCConfig | None = None, *args: Any, **kwargs: Any) -> Self:
        if hasattr(cls, "host_class"):
            return object.__new__(cls)
        if not isinstance(config, MHCConfig):
            raise ValueError(
                f"{cls.__name__} takes an MHCConfig, not a {type(config).__name__}. Pass MHCConfig(text_config=...), "
                "or use from_pretrained for a checkpoint."
            )
        return object.__new__(combine(cls, cls._family_class(config), cls.__name__))

    def __init__(self, config: MHCConfig) -> None:
        # Built as its family, the base gets the weights that a plain model would from the same seed.
        self.__dict__.update(vars(self.host_class(config.text_config)))
        add_connections(self, config)
        self._finish(config)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: loading.Source, **kwargs: Any) -> Any:
        """Load an mHC checkpoint, retrofit a plain one, or load an adapter on its base as a PeftModel.

        Takes the mHC options, the arguments of `PreTrainedModel.from_pretrained`, and for an adapter `is_trainable`.
        """
        source = pretrained_model_name_or_path
        # Given an adapter, an Auto class calls this with the adapter's base.
        from_auto = kwargs.pop("adapter_kwargs", None) or {}
        if "_adapter_model_path" in from_auto:
            source, kwargs["revision"] = from_auto["_adapter_model_path"], from_auto.get("revision")
        if source is not None and (base := adapter_files.describe_base(source, kwargs)):
            return cls._from_adapter(source, base, kwargs)
        with_report = kwargs.pop("output_loading_info", False)
        config, has_connections = loading.resolve_config(source, kwargs)
        family, new_head = cls._family_class(config), cls.peft_task_type.endswith("_CLS")
        model, report = loading.load_family_model(family, source, config, has_connections, new_head, **kwargs)
        if has_connections:
            cls._take_over(model, config)
        else:
            cls._retrofit(model, config)
        return (model, report) if with_report else model

    @classmethod
    def _from_adapter(cls, source: str | os.PathLike[str], base: dict[str, Any], kwargs: dict[str, Any]) -> Any:
        mhc_options.refuse_contradiction(source, base["options"], mhc_options.pop_options(dict(kwargs)))
        for_adapter = {name: kwargs[name] for name in (*adapter_files.HUB_ARGUMENTS, "is_trainable") if name in kwargs}
        for_base = {name: value for name, value in kwargs.items() if name not in ("subfolder", "is_trainable")}
        for_base = base["options"] | base["settings"] | for_base | {"revision": base["revision"]}
        # A schedule may have left the adapter at another temperature than its base.
        temperature = for_base.pop("mixing_temperature", None)
        model = cls.from_pretrained(base["base_model_name_or_path"], **for_base)
        if base.get("vocab_size", model.config.vocab_size) != model.config.vocab_size:
            model.resize_token_embeddings(base["vocab_size"])
        with loading.naming_damage(source):
            adapted = peft.load_adapter(model, source, **for_adapter)
        if temperature is not None and "mixing_temperature" in mhc_options.in_effect(model.config.mhc_options):
            set_temperature(adapted, temperature)
        return adapted

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """As in Transformers, but by default under the keys of `state_dict()`, the only ones that Trainer resumes."""
        kwargs.setdefault("save_original_format", getattr(self, "is_quantized", False))
        return super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registration would make every later save copy this package's source."""

    @classmethod
    def _family_class(cls, config: MHCConfig) -> type[PreTrainedModel]:
        base = config.text_config
        layout_of(base.model_type, base)
        if type(base) not in cls.family_classes:
            raise ValueError(
                f"Transformers has no class like {cls.__name__} for the model type {base.model_type!r}. "
                "Use MHCForCausalLM, or put your own head on MHCModel."
            )
        return cls.family_classes[type(base)]

    @classmethod
    def _retrofit(cls, model: PreTrainedModel, config: MHCConfig) -> None:
        add_connections(model, config)
        cls._take_over(model, config)
        vars(model)["name_or_path"] = adapter_files.PLAIN_BASE_GUARD

    # Transformers answers these two from the source of the class's module.
    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return bool(cls.host_class._can_set_attn_implementation())

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return bool(cls.host_class._can_set_experts_implementation())

    @classmethod
    def _take_over(cls, model: PreTrainedModel, config: MHCConfig) -> None:
        """Turn a family's model, whose layers have their connections, into an instance of this class."""
        public = next(base for base in cls.__mro__ if "host_class" not in vars(base))
        mix_into(model, public, public.__name__)
        model._finish(config)

    def _finish(self, config: MHCConfig) -> None:
        config.name_or_path = config.text_config.name_or_path
        # Transformers registers a class's output recorders in this constructor, which also clears the modules.
        state = dict(vars(self))
        PreTrainedModel.__init__(self, config)
        self.__dict__.update(state, config=config)
        self.add_model_tags(list(hub.TAGS))
        # accelerate makes each of these classes an FSDP shard group, which has a single dtype.
        connections = {type(module).__name__ for module in self.modules() if isinstance(module, Connection)}
        self._no_split_modules = {*(self._no_split_modules or ()), *connections}
        self._keep_in_fp32_modules_strict = {*(self._keep_in_fp32_modules_strict or ()), *CONNECTION_NAMES}
        if backbone_of(self) is not self:
            MHCModel._take_over(backbone_of(self), config)
            return
        slow_rate_warning.watch(self)
        if config.checkpoint:
            compat.enable_checkpointing(self)
            # Only reentrant checkpointing needs this hook, which does not pickle.
            self.disable_input_require_grads()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Connection):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        # Both `push_to_hub` and `save_pretrained(push_to_hub=True)` come through here, after writing their card.
        hub.update_card_file(working_dir, self.config, repo_id)
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)


class MHCModel(MHCPreTrainedModel):
    """A backbone with mHC. It returns the family's outputs, with the streams collapsed.

    With `output_streams=True`, the entries of `hidden_states` between layers are the streams, `[B, S, n, C]`.
    """

    family_classes = MODEL_MAPPING
    peft_task_type = "FEATURE_EXTRACTION"

    def forward(self, *args: Any, output_streams: bool = False, **kwargs: Any) -> Any:
        return_dict = kwargs.pop("return_dict", None)
        if output_streams:
            if self.config.connection == "history":
                raise ValueError("A history model has a single stream. Use output_hidden_states=True.")
            kwargs["output_hidden_states"] = True
        outputs = self.host_class.forward(self, *args, return_dict=True, **kwargs)
        if outputs.hidden_states is not None and not output_streams:
            outputs.hidden_states = tuple(self._as_one_state(state) for state in outputs.hidden_states)
        return outputs if (self.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()

    def _as_one_state(self, state: Tensor | None) -> Tensor | None:
        if state is None or state.ndim < 4:
            return state
        return state[..., 0, :] if self.config.connection == "history" else collapse(state)


class MHCForCausalLM(MHCPreTrainedModel, GenerationMixin):
    """A causal language model with mHC. Its `forward` and `generate` are the base family's."""

    family_classes = MODEL_FOR_CAUSAL_LM_MAPPING
    peft_task_type = "CAUSAL_LM"


class MHCForSequenceClassification(MHCPreTrainedModel):
    """The base family's sequence classifier with mHC. With `num_labels=1`, it is a reward model."""

    family_classes = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    peft_task_type = "SEQ_CLS"


class MHCForTokenClassification(MHCPreTrainedModel):
    """The base family's token classifier with mHC."""

    family_classes = MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    peft_task_type = "TOKEN_CLS"


def retrofit(model: PreTrainedModel, **options: Any) -> MHCPreTrainedModel:
    """Give a loaded model mHC, at an exact start.

    No weight is copied: `model` itself becomes the mHC model, and is returned. To keep a plain model as well,
    pass `copy.deepcopy(model)`.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"retrofit takes a loaded model. For {model!r}, use MHCForCausalLM.from_pretrained.")
    if any(isinstance(module, MHCLayer) for module in model.modules()):
        raise ValueError("This model already has mHC. Use it as it is, or load the plain base again to retrofit that.")
    if not isinstance(model, PreTrainedModel):
        raise ValueError(
            f"retrofit takes a Transformers model, not a {type(model).__name__}. Retrofit first, then wrap it."
        )
    config = MHCConfig(model.config, loading.public_name(model.name_or_path), **mhc_options.validate(options))
    layout_of(model.config.model_type, model.config)
    for public in (MHCForCausalLM, MHCModel, MHCForSequenceClassification, MHCForTokenClassification):
        if type(model) is public.family_classes.get(type(model.config), None):
            public._retrofit(model, config)
            return model
    raise ValueError(
        f"retrofit does not support {type(model).__name__}. Load the model with AutoModelForCausalLM, AutoModel, "
        "AutoModelForSequenceClassification or AutoModelForTokenClassification."
    )


AutoConfig.register(MHCConfig.model_type, MHCConfig)
AutoModel.register(MHCConfig, MHCModel)
AutoModelForCausalLM.register(MHCConfig, MHCForCausalLM)
AutoModelForSequenceClassification.register(MHCConfig, MHCForSequenceClassification)
AutoModelForTokenClassification.register(MHCConfig, MHCForTokenClassification)
serving.expose(MHCForCausalLM)
