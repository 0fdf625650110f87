"""A family's decoder layer, with connections in place of its residual additions."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_mhc import compat, ops
from hf_mhc.config import MHCConfig
from hf_mhc.connections import StreamConnection, collapse, expand
from hf_mhc.integrations.quantization import is_bitnet
from hf_mhc.mixins import mix_into
from hf_mhc.models.families import Layout, layout_of, norm_epsilon


class MHCLayer(nn.Module):
    """Takes and returns streams `[B, S, n, C]`, but for the first layer's input and the last layer's output.

    A parallel block is a single sublayer, and has only `attn_hc`.
    """

    attn_hc: StreamConnection
    ffn_hc: StreamConnection
    mhc_layout: Layout
    mhc_config: MHCConfig
    mhc_index: int
    mhc_argument_names: tuple[str, ...]
    mhc_renamed: dict[str, str | None]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args:
            kwargs.update(zip(self.mhc_argument_names, args, strict=False))
        streams = expand(hidden_states, self.mhc_config.expansion_rate) if self.mhc_index == 0 else hidden_states

        hidden, route = self.attn_hc(streams)
        update = self._attention_update(hidden, kwargs)
        if self.mhc_layout.parallel is None:
            hidden, route = self.ffn_hc(route, update)
            streams = ops.write(route, self._ffn_update(hidden))
        elif self.mhc_layout.parallel == "summed":
            streams = ops.write(route, update + self._ffn_update(hidden))
        else:
            # Two writes round as the base's two additions do.
            streams = ops.write(route.without_mixing(ops.write(route, update)), self._ffn_update(hidden))

        # Read at each call, because generation with early exit lowers the number of layers.
        is_last = self.mhc_index == self.mhc_config.text_config.num_hidden_layers - 1
        return collapse(streams) if is_last else streams

    def _attention_update(self, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
        layout: Any = self.mhc_layout
        if self.mhc_renamed:
            kwargs = {new: value for name, value in kwargs.items() if (new := self.mhc_renamed.get(name, name))}
        return self._update(hidden, layout.before_attention, layout.attention, layout.after_attention, kwargs)

    def _ffn_update(self, hidden: Tensor) -> Tensor:
        layout = self.mhc_layout
        return self._update(hidden, layout.before_ffn, layout.ffn, layout.after_ffn, {})

    def _update(self, hidden: Tensor, before: str | None, core: str, after: str | None, kwargs: Any) -> Tensor:
        update = getattr(self, core)(hidden if before is None else getattr(self, before)(hidden), **kwargs)
        if isinstance(update, tuple):
            update = update[0]
        if update.ndim != hidden.ndim:  # Some mixtures of experts leave the tokens flattened.
            update = update.view_as(hidden)
        if after is not None:
            update = getattr(self, after)(update)
        scale = self.mhc_layout.scale
        return update if scale is None else update * getattr(self, scale)


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    # Llama 4's base_model_prefix names no attribute of its text model.
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def add_connections(model: PreTrainedModel, config: MHCConfig) -> None:
    """Give every decoder layer of `model` its connections, at their initial values."""
    backbone = backbone_of(model)
    model_type = config.text_config.model_type
    layout, eps = layout_of(model_type, config.text_config), norm_epsilon(config.text_config)
    if not config.full_prec_under_bitnet and not is_bitnet(config.text_config):
        raise ValueError(
            f"full_prec_under_bitnet=False is for BitNet models, and this is a {model_type}. Leave it out."
        )
    layers = getattr(backbone, _first_present(backbone, layout.layers, model_type))
    # Every layer is checked before any is changed.
    layouts = [_resolve(layout, layer, model_type) for layer in layers]
    names = ("attn_hc",) if layout.parallel else ("attn_hc", "ffn_hc")
    for index, layer in enumerate(layers):
        device = _execution_device(layer)
        for offset, name in enumerate(names):
            connection = StreamConnection(config, len(names) * index + offset, eps, device)
            layer.add_module(name, connection.train(layer.training))
        layer.mhc_layout, layer.mhc_config, layer.mhc_index = layouts[index], config, index
        layer.mhc_argument_names = tuple(inspect.signature(type(layer).forward).parameters)[2:]
        attention = getattr(layer, str(layouts[index].attention))
        layer.mhc_renamed = compat.renamed_arguments(attention, layer.mhc_argument_names)
        # The class keeps its name, by which device maps and FSDP recognise a layer.
        mix_into(layer, MHCLayer)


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


def _execution_device(layer: nn.Module) -> torch.device:
    # An offloaded layer's weights are on the meta device. Its connections stay where it runs.
    for module in layer.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(layer.parameters()).device
