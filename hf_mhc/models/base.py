"""An mHC model is an instance of its family's class, with this in front.

So masks, caches, heads, losses, generation and checkpoint conversions are all the family's own.
"""

import copy
import os
from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import MODEL_MAPPING, PreTrainedModel

from hf_mhc._upstream import transformers as upstream
from hf_mhc.config import MHCConfig
from hf_mhc.connections import ConnectionModule, is_connection_key
from hf_mhc.connections.base import SUFFIX, connection_modules
from hf_mhc.mixins import combine, mix_behind, mix_into
from hf_mhc.models import loading, obstacles, token_ids, wiring
from hf_mhc.models.decoder import MHCDecoder, decoder_of
from hf_mhc.models.families import WRAPPERS, layout_of
from hf_mhc.models.layer import ENTRY
from hf_mhc.models.layout import first_present
from hf_mhc.models.origin import Origin, origin_of_loaded, origin_of_retrofitted


class Retrofitted(upstream.FamilyModel):
    """Construction, loading and saving."""

    config_class = MHCConfig
    config: MHCConfig
    family_classes: ClassVar[Any]
    has_new_head: ClassVar[bool] = False
    # The checkpoint that the base's weights came from.
    origin: Origin | None = None

    def __init__(self, config: MHCConfig, *args: Any, **kwargs: Any) -> None:
        if not isinstance(config, MHCConfig):
            raise ValueError(
                f"{type(self).__name__} takes an MHCConfig, not a {type(config).__name__}. "
                "Pass MHCConfig(text_config=...), or use from_pretrained for a checkpoint."
            )
        # A schedule changes a model's options, so no two models share them.
        config = copy.copy(loading.narrowed(config, self.family_classes))
        self.__class__ = self.class_for(config)
        # The family builds the base first, so it gets the weights that a plain model would from the same seed.
        super().__init__(config.base_config, *args, **kwargs)
        _add_connections(self, config)
        self.complete(config)
        if config.has_plain_base:
            upstream.expect_missing(self, rf"{SUFFIX}\.")

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: loading.Source, *args: Any, **kwargs: Any) -> Any:
        source, with_report = pretrained_model_name_or_path, kwargs.pop("output_loading_info", False)
        config, has_connections = loading.resolve_config(source, kwargs, cls.family_classes)
        # A user's constructor must run, and a pipeline must be cut after the connections have taken their places.
        if has_connections or cls.is_users_class() or loading.asks_for_pipeline(kwargs):
            config.has_plain_base = not has_connections
            load = super(Retrofitted, cls.class_for(config)).from_pretrained
            model, report = loading.read(load, source, config, *args, **kwargs)
        else:
            load = cls.family_class(config).from_pretrained
            model, report = loading.read(load, source, config.base_config, *args, **kwargs)
            config.base_config = model.config
            cls.public_class().retrofit(model, config)
        loading.refuse_incomplete(source, model, report, model.new_among(report["missing_keys"]))
        model.origin = origin_of_loaded(model, source, kwargs)
        _note_checksums(model)
        return (model, report) if with_report else model

    @classmethod
    def retrofit(cls, model: PreTrainedModel, config: MHCConfig) -> None:
        """Turn a family's model into an instance of this class."""
        _add_connections(model, config)
        mix_into(model, cls, cls.__name__)
        upstream.register_recorders(model)
        config.has_plain_base = True
        model.complete(config)
        model.origin = origin_of_retrofitted(model)
        _note_checksums(model)

    def new_among(self, keys: Collection[str]) -> set[str]:
        """Those tensors that a checkpoint may lack: of a new head, or of what a subclass has added."""
        new = {key for key in keys if self.has_new_head and not key.startswith(f"{self.base_model_prefix}.")}
        if keys and self.is_users_class():
            with torch.device("meta"):
                usual = self.family_class(self.config)(copy.deepcopy(self.config.base_config)).state_dict()
            new |= {key for key in keys if key not in usual and not is_connection_key(key)}
        return new

    def complete(self, config: MHCConfig) -> None:
        """The last step of making a model, once its layers have their connections."""
        backbone, stack = _backbone(self), _stack(self)
        # Llama 4's backbone is only its language model, which has a config of its own.
        if backbone is not self and type(backbone.config) is type(config.base_config):
            named, backbone.config = MODEL_MAPPING[MHCConfig], config
            mix_into(backbone, named, named.__name__)
        self.config = config
        if not isinstance(stack, MHCDecoder):
            _make_decoder(stack)
        stack.mhc_config, stack.mhc_followed = config, config.option_values
        stack.mhc_layers_name = layout_of(config.base_config).layers
        for part in (self, backbone, stack):
            token_ids.pass_down(part, stack, config.base_config)
            upstream.register_recorders(part)
            upstream.keep_in_fp32(part, wiring.connection_names(stack))
        if config.checkpoint:
            upstream.enable_checkpointing(self)
            # Only reentrant checkpointing needs this hook, which does not pickle.
            self.disable_input_require_grads()

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """As in Transformers, but by default under the keys of `state_dict()`, the only ones that Trainer resumes."""
        decoder_of(self).make_storable(with_layers=not upstream.has_native_adapter(self))
        kwargs.setdefault("save_original_format", getattr(self, "is_quantized", False))
        return super().save_pretrained(save_directory, *args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        embeddings, first_layer = super().resize_token_embeddings(*args, **kwargs), decoder_of(self).mhc_layers[0]
        if first_layer.mhc_wiring.needs_token_ids and hasattr(first_layer, ENTRY):
            wiring.fit_entry(first_layer, self.config.get_text_config().vocab_size)
        return embeddings

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registration would make every later save copy this package's source."""

    @classmethod
    def public_class(cls) -> Any:
        return next(base for base in cls.__mro__ if issubclass(base, Retrofitted) and not hasattr(base, "host_class"))

    @classmethod
    def class_for(cls, config: MHCConfig) -> Any:
        """This class, in front of the family's."""
        family = cls.family_class(config)
        if hasattr(cls, "host_class") and issubclass(cls, family):
            return cls
        return combine(cls.public_class(), family, cls.public_class().__name__)

    @classmethod
    def family_class(cls, config: MHCConfig) -> type[PreTrainedModel]:
        base = config.base_config
        layout_of(base)
        if (family := loading.class_for(base, cls.family_classes)) is None:
            usual = "MHCForImageTextToText" if base.model_type in WRAPPERS else "MHCForCausalLM"
            raise ValueError(
                f"Transformers has no class like {cls.__name__} for the model type {base.model_type!r}. "
                f"Use {usual}, or put your own head on MHCModel."
            )
        return family

    def start_module(self, module: nn.Module) -> bool:
        if isinstance(module, ConnectionModule):
            module.reset_parameters()
        return isinstance(module, ConnectionModule)


def _backbone(model: PreTrainedModel) -> Any:
    # Llama 4's base_model_prefix names no attribute of its text model.
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def _stack(model: PreTrainedModel) -> Any:
    """The module that holds the layers."""
    return _backbone(_backbone(model).get_decoder())


def _make_decoder(stack: nn.Module) -> None:
    """A user's own `forward` stays outermost, and gets the family's outputs from `super()`, with one stream."""
    family = obstacles.overridden_by_user(type(stack))
    if family is None:
        mix_into(stack, MHCDecoder)
    else:
        mix_behind(stack, MHCDecoder, family)


def _add_connections(model: PreTrainedModel, config: MHCConfig) -> None:
    # Options that were set one by one have not been checked as a whole.
    config.set_options({})
    base, stack = config.base_config, _stack(model)
    if upstream.is_pipelined(model):
        raise ValueError(
            "This model is one stage of a pipeline, and connections depend on all of its layers. "
            "Pass the distributed_config to MHCForCausalLM.from_pretrained instead."
        )
    quantization = dict(getattr(base, "quantization_config", None) or {})
    if not config.full_prec_under_bitnet and "bitnet" not in (base.model_type, quantization.get("quant_method")):
        raise ValueError(
            f"full_prec_under_bitnet=False is for BitNet models, and this is a {base.model_type}. Leave it out."
        )
    layout = layout_of(base)
    layers = getattr(stack, first_present(stack, layout.layers))
    obstacles.refuse_own_layers(base.model_type, list(layers)[config.first_layer :])
    wiring.add_connections(layers, layout, config)


def _note_checksums(model: nn.Module) -> None:
    for _, module in connection_modules(model):
        module.checksum_as_loaded = module.checksum()
