"""A family's decoder layer, with connections in place of its two residual additions."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_mhc import ops
from hf_mhc.config import MHCConfig
from hf_mhc.connections import StreamConnection, collapse, expand
from hf_mhc.mixins import mix_into
from hf_mhc.models.families import Layout, layout_of


class MHCLayer(nn.Module):
    """Takes and returns streams `[B, S, n, C]`, but for the first layer's input and the last layer's output."""

    attn_hc: StreamConnection
    ffn_hc: StreamConnection
    mhc_layout: Layout
    mhc_config: MHCConfig
    mhc_index: int

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        layout = self.mhc_layout
        streams = expand(hidden_states, self.mhc_config.expansion_rate) if self.mhc_index == 0 else hidden_states

        hidden, route = self.attn_hc(streams)
        hidden = getattr(self, layout.attention_norm)(hidden)
        update = getattr(self, layout.attention)(hidden_states=hidden, **kwargs)[0]

        hidden, route = self.ffn_hc(route, update)
        update = getattr(self, layout.ffn)(getattr(self, layout.ffn_norm)(hidden))
        streams = ops.write(route, update)

        # Read at each call, because generation with early exit lowers the number of layers.
        is_last = self.mhc_index == self.mhc_config.text_config.num_hidden_layers - 1
        return collapse(streams) if is_last else streams


def add_connections(backbone: PreTrainedModel, config: MHCConfig) -> None:
    """Give every decoder layer of `backbone` its two connections, at their initial values."""
    layout = layout_of(config.text_config.model_type)
    eps = getattr(config.text_config, layout.norm_eps)
    for index, layer in enumerate(backbone.get_submodule(layout.layers)):
        # The class keeps its name, by which device maps and FSDP recognise a layer.
        mix_into(layer, MHCLayer)
        layer.mhc_layout, layer.mhc_config, layer.mhc_index = layout, config, index
        device = _execution_device(layer)
        layer.attn_hc = StreamConnection(config, 2 * index, eps, device).train(layer.training)
        layer.ffn_hc = StreamConnection(config, 2 * index + 1, eps, device).train(layer.training)


def _execution_device(layer: nn.Module) -> torch.device:
    # An offloaded layer's weights are on the meta device. Its connections stay where it runs.
    for module in layer.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(layer.parameters()).device
