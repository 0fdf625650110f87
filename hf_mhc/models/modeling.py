"""The public model classes.

An instance's class combines one of these with the base family's class, so masks, caches, heads, losses and
generation are the family's own.
"""

import os
from typing import Any, ClassVar, Self

from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    GenerationMixin,
    PreTrainedModel,
)

from hf_mhc.config import MHCConfig
from hf_mhc.connections import StreamConnection, collapse
from hf_mhc.integrations import hub, slow_rate_warning
from hf_mhc.mixins import combine, mix_into
from hf_mhc.models import loading
from hf_mhc.models.families import layout_of
from hf_mhc.models.layer import MHCLayer, add_connections
from hf_mhc.options import validate


class MHCPreTrainedModel(PreTrainedModel):
    """What the mHC classes share: construction, loading and publishing."""

    config_class = MHCConfig
    config: MHCConfig
    family_classes: ClassVar[Any]
    host_class: ClassVar[type[PreTrainedModel]]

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
        add_connections(self.base_model, config)
        self._finish(config)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: loading.Source, **kwargs: Any) -> Any:
        """Load an mHC checkpoint, or retrofit a plain one.

        Takes the mHC options, and the arguments of `PreTrainedModel.from_pretrained`.
        """
        source = pretrained_model_name_or_path
        with_report = kwargs.pop("output_loading_info", False)
        config, has_connections = loading.resolve_config(source, kwargs)
        model, report = loading.load_family_model(cls._family_class(config), source, config, has_connections, **kwargs)
        if not has_connections:
            add_connections(model.base_model, config)
        cls._take_over(model, config)
        return (model, report) if with_report else model

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registration would make every later save copy this package's source."""

    @classmethod
    def _family_class(cls, config: MHCConfig) -> type[PreTrainedModel]:
        layout_of(config.text_config.model_type)
        return cls.family_classes[type(config.text_config)]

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
        if self.base_model is not self:
            MHCModel._take_over(self.base_model, config)
            return
        slow_rate_warning.watch(self)
        if config.checkpoint:
            self.activation_checkpointing_enable({"use_reentrant": False})
            # Only reentrant checkpointing needs this hook, which does not pickle.
            self.disable_input_require_grads()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, StreamConnection):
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

    def forward(self, *args: Any, output_streams: bool = False, **kwargs: Any) -> Any:
        return_dict = kwargs.pop("return_dict", None)
        if output_streams:
            kwargs["output_hidden_states"] = True
        outputs = self.host_class.forward(self, *args, return_dict=True, **kwargs)
        if outputs.hidden_states is not None and not output_streams:
            outputs.hidden_states = tuple(_collapsed(state) for state in outputs.hidden_states)
        return outputs if (self.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()


class MHCForCausalLM(MHCPreTrainedModel, GenerationMixin):
    """A causal language model with mHC. Its `forward` and `generate` are the base family's."""

    family_classes = MODEL_FOR_CAUSAL_LM_MAPPING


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
    config = MHCConfig(model.config, loading.public_name(model.name_or_path), **validate(options))
    for public in (MHCForCausalLM, MHCModel):
        if type(model) is public._family_class(config):
            add_connections(model.base_model, config)
            public._take_over(model, config)
            return model
    raise ValueError(
        f"retrofit does not support {type(model).__name__}. Load the model with AutoModelForCausalLM or AutoModel."
    )


def _collapsed(state: Tensor | None) -> Tensor | None:
    return collapse(state) if state is not None and state.ndim == 4 else state


AutoConfig.register(MHCConfig.model_type, MHCConfig)
AutoModel.register(MHCConfig, MHCModel)
AutoModelForCausalLM.register(MHCConfig, MHCForCausalLM)
