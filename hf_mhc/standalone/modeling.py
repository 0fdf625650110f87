"""A model with manifold-constrained hyper-connections (mHC, arXiv 2512.24880), for PyTorch and Transformers alone.

hf-mhc made this file from its own source, with the parts that one kind of connection and one family of models need.
The connections come first, then the layer that uses them, and last the classes that load and save a checkpoint.
"""

# This module is the end of a checkpoint's `modeling_mhc.py`. It has no arithmetic: that comes with what it imports.

import copy
import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from hf_mhc._upstream.transformers import expose, keep_in_fp32
from hf_mhc.config import AUTO_CLASSES, CODE_FILE, CODE_MODULE, PLAIN_LOAD_GUARD, stored_form, without_usual
from hf_mhc.connections.base import ConnectionModule, is_connection_key
from hf_mhc.connections.registry import CONNECTIONS
from hf_mhc.kernels import reference
from hf_mhc.kernels.types import Formula, Origin, Route, Source, Unwritten, Weights
from hf_mhc.manifolds.base import MANIFOLDS, Manifold
from hf_mhc.mixins import mix_into
from hf_mhc.models import loading, token_ids, wiring
from hf_mhc.models.base import _backbone, _stack
from hf_mhc.models.decoder import MHCDecoder
from hf_mhc.models.families import FAMILIES

_Part = TypeVar("_Part")
# A checkpoint's file has its kind's options here, and those whose code it lacks. Its three tables have one entry each.
DEFAULTS: dict[str, object] = {}
LEFT_OUT: tuple[str, ...] = ()


def read_streams(
    state: Tensor | Unwritten, weights: Weights, formula: Formula, manifold: Manifold
) -> tuple[Tensor, Route]:
    streams = state if isinstance(state, Tensor) else write_streams(state)
    hidden, gates = reference.read(streams, weights, formula, manifold)
    later = reference.project_for_later(streams, weights, formula)
    return hidden, Route(streams, gates, Origin(Source(streams), formula, "reference"), later)


def write_streams(state: Unwritten) -> Tensor:
    return reference.write(state.route.skip, state.route.gates, state.update, state.route.origin.formula)


def missing(what: str) -> ValueError:
    return ValueError(
        f"This folder has no code for {what}. Install hf-mhc from its repository (it is not on PyPI), "
        "and run any code that registers the model's own connection, manifold or layout."
    )


def part(table: Mapping[str, _Part], sort: str, name: str) -> _Part:
    if name not in table:
        raise missing(f"the {sort} {name!r}")
    return table[name]


def manifold_named(name: str) -> type[Manifold]:
    return part(MANIFOLDS, "manifold", name)


class StoredOptions(SimpleNamespace):
    def model_copy(self, update: Mapping[str, object]) -> "StoredOptions":
        return StoredOptions(**{**vars(self), **update})


@functools.cache
def in_front(mixin: Any, host: Any, name: str | None = None) -> Any:
    """Transformers knows a family by the name and the module of its class, so the result keeps both."""
    namespace = {"__module__": host.__module__, "host_class": host}
    if hasattr(mixin, "own_forward"):
        namespace["forward"] = functools.wraps(host.forward)(lambda *args, **kwargs: mixin.own_forward(*args, **kwargs))
    return type(name or host.__name__, (mixin, host), namespace)


class MHCConfig:
    """Goes in front of the base's config. `mhc` holds the rest of config.json."""

    mhc: dict[str, Any]
    auto_map: ClassVar = {auto: f"{CODE_MODULE}.{name}" for auto, name in AUTO_CLASSES.items()}
    auto_map["AutoModelForMultimodalLM"] = auto_map["AutoModelForImageTextToText"]

    @classmethod
    def from_pretrained(cls, source: loading.Source, **kwargs: Any) -> Any:
        stored, kwargs = PreTrainedConfig.get_config_dict(source, **kwargs)
        own = {name: stored.pop(name, default) for name, default in (DEFAULTS | {"base_model_name": None}).items()}
        base = stored.pop("base_config", None) or stored.pop("text_config")
        ours = ("auto_map", "format_version", *PLAIN_LOAD_GUARD)
        values = {name: value for name, value in (base | stored).items() if name not in (*ours, "model_type")}
        result = part(CONFIG_MAPPING, "layout", base["model_type"]).from_dict(values, **kwargs)
        cls.put_around(result[0] if isinstance(result, tuple) else result, own)
        for public in MHCPreTrainedModel.__subclasses__():
            expose(public)
        return result

    @staticmethod
    def put_around(base: PreTrainedConfig, own: dict[str, Any]) -> Any:
        base.mhc, base.__class__ = own, in_front(MHCConfig, base.__class__, "MHCConfig")
        return base

    def to_diff_dict(self: PreTrainedConfig) -> dict[str, Any]:
        base = copy.copy(self)
        base.__class__ = self.host_class
        own = vars(base).pop("mhc")
        return without_usual(stored_form(base, own))

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        shutil.copyfile(__file__, Path(save_directory, CODE_FILE))

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """`save_pretrained` copies this file already."""


class MHCPreTrainedModel(PreTrainedModel):
    """An instance is the family's own model, with connections in its layers."""

    config_class = MHCConfig
    family_classes: ClassVar[Any]

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        part(CONNECTIONS, "connection", config.mhc["connection"])
        if changed := [name for name in LEFT_OUT if config.mhc[name] != DEFAULTS[name]]:
            raise missing(f"the option {changed[0]}")
        self.__class__, config = self.class_for(config)
        # Meanwhile the config is the base's, by which a family may look up its backbone.
        ours, config.__class__ = type(config), config.host_class
        super().__init__(config, *args, **kwargs)
        config.__class__ = ours
        config.mhc = config.mhc | {"architectures": [type(self).__mro__[1].__name__]}
        stack, layout = _stack(self), part(FAMILIES, "layout", config.get_text_config().model_type)
        described = SimpleNamespace(mhc_options=StoredOptions(**config.mhc), base_config=config)
        wiring.add_connections(getattr(stack, layout.layers), layout, described)  # type: ignore[arg-type]
        mix_into(stack, MHCDecoder)
        stack.mhc_layers_name = layout.layers
        if config.mhc["boundary"] == "tables":
            token_ids.pass_down(_backbone(self), stack, config)
        keep_in_fp32(self, wiring.connection_names(stack))

    @classmethod
    def class_for(cls, config: Any) -> tuple[Any, Any]:
        if hasattr(cls, "host_class"):
            return cls, config
        family = cls.family_classes[config.host_class]
        # A class that takes only a multimodal model's text config gets that.
        if family.config_class is config.sub_configs.get("text_config"):
            text = MHCConfig.put_around(copy.deepcopy(config.get_text_config()), config.mhc)
            text.update({name: value for name in ("dtype", "quantization_config") if (value := vars(config).get(name))})
            config = text
        return in_front(cls, family), config  # type: ignore[arg-type]

    @classmethod
    def from_pretrained(cls, source: loading.Source, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        if not hasattr(config, "mhc"):
            hub = {name: kwargs[name] for name in loading.HUB_ARGUMENTS if name in kwargs}
            config = MHCConfig.from_pretrained(config or source, **hub)
        (kind, config), with_report = cls.class_for(config), kwargs.pop("output_loading_info", False)
        load = super(MHCPreTrainedModel, kind).from_pretrained
        model, report = load(source, *args, config=config, output_loading_info=True, **kwargs)
        is_new = not model.can_generate() and model.base_model is not model
        lacking = [key for key in report["missing_keys"] if not is_new or key.startswith(f"{model.base_model_prefix}.")]
        if wrong := sorted([*lacking, *filter(is_connection_key, report["unexpected_keys"])]):
            raise ValueError(f"{source} has weights that do not fit its config.json: {wrong[:4]}. Copy it again.")
        return (model, report) if with_report else model

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("save_original_format", getattr(self, "is_quantized", False))
        return super().save_pretrained(*args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        wiring.fit_entry(_stack(self).mhc_layers[0], self.config.get_text_config().vocab_size)
        return embeddings

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ConnectionModule):
            return module.reset_parameters()
        return super()._init_weights(module)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """The config's `save_pretrained` copies this file already."""


class MHCModel(MHCPreTrainedModel):
    family_classes = transformers.MODEL_MAPPING


class MHCForCausalLM(MHCPreTrainedModel):
    family_classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING


class MHCForImageTextToText(MHCPreTrainedModel):
    family_classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


class MHCForSequenceClassification(MHCPreTrainedModel):
    family_classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


class MHCForTokenClassification(MHCPreTrainedModel):
    family_classes = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
