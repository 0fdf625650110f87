"""Put connections into a family's model."""

import inspect
from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_mhc import compat, options
from hf_mhc.config import MHCConfig
from hf_mhc.connections import (
    GAIN_NAMES,
    SUBLAYER_NAMES,
    ChannelGain,
    Connection,
    HistoryConnection,
    LearnedEntry,
    LearnedExit,
    StreamConnection,
)
from hf_mhc.integrations.offload import execution_device
from hf_mhc.integrations.quantization import is_bitnet
from hf_mhc.mixins import mix_into
from hf_mhc.models.families import Layout, layout_of, norm_epsilon
from hf_mhc.models.layer import HistoryLayer, StreamLayer


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    # Llama 4's base_model_prefix names no attribute of its text model.
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def add_connections(model: PreTrainedModel, config: MHCConfig) -> None:
    """Give every decoder layer of `model` its connections, at their initial values."""
    # Options that were set one by one have not been checked as a whole.
    config.update(options.merge(options.DEFAULTS, config.mhc_options))
    backbone, model_type = backbone_of(model), config.text_config.model_type
    layout = layout_of(model_type, config.text_config)
    if not config.full_prec_under_bitnet and not is_bitnet(config.text_config):
        raise ValueError(
            f"full_prec_under_bitnet=False is for BitNet models, and this is a {model_type}. Leave it out."
        )
    layers = getattr(backbone, _first_present(backbone, layout.layers, model_type))
    # Every layer is checked before any is changed.
    layouts = [_resolve(layout, layer, model_type) for layer in layers]
    for index, layer in enumerate(layers):
        for name, connection in _connections(config, layout, index, len(layers), execution_device(layer)).items():
            layer.add_module(name, connection.train(layer.training))
        layer.mhc_layout, layer.mhc_config, layer.mhc_index = layouts[index], config, index
        layer.mhc_has_gains = config.channel_gains
        layer.mhc_argument_names = tuple(inspect.signature(type(layer).forward).parameters)[2:]
        attention = getattr(layer, str(layouts[index].attention))
        layer.mhc_renamed = compat.renamed_arguments(attention, layer.mhc_argument_names)
        # The class keeps its name, by which device maps and FSDP recognise a layer.
        mix_into(layer, HistoryLayer if config.connection == "history" else StreamLayer)


def _connections(
    config: MHCConfig, layout: Layout, layer: int, layers: int, device: torch.device
) -> dict[str, Connection]:
    names = SUBLAYER_NAMES[:1] if layout.parallel else SUBLAYER_NAMES
    sublayers = enumerate(names, len(names) * layer)
    found: dict[str, Connection] = {}
    if config.channel_gains:
        found |= {name: ChannelGain(config.hidden_size, device) for name in GAIN_NAMES}
    if config.connection == "history":
        return found | {name: HistoryConnection(config, index, device) for index, name in sublayers}
    eps = norm_epsilon(config.text_config)
    found |= {name: StreamConnection(config, index, eps, device) for index, name in sublayers}
    if config.boundary == "learned" and layer == 0:
        found["entry_hc"] = LearnedEntry(config.expansion_rate, config.hidden_size, device)
    if config.boundary == "learned" and layer == layers - 1:
        found["exit_hc"] = LearnedExit(config.expansion_rate, config.hidden_size, device)
    return found


def _resolve(layout: Layout, layer: nn.Module, model_type: str) -> Layout:
    """The layout with this layer's own attention."""
    steps = (layout.before_attention, layout.after_attention, layout.before_ffn, layout.ffn, layout.after_ffn)
    for name in filter(None, (*steps, layout.scale)):
        _first_present(layer, name, model_type)
    return replace(layout, attention=_first_present(layer, layout.attention, model_type))


def _first_present(module: nn.Module, names: str | tuple[str, ...], model_type: str) -> str:
    for name in (names,) if isinstance(names, str) else names:
        if getattr(module, name, None) is not None:
            return name
    raise ValueError(
        f"The layout of the model type {model_type!r} names {names!r}, but {type(module).__name__} has only "
        f"{', '.join(dict(module.named_children()))}. Correct it with hf_mhc.register_layout."
    )
