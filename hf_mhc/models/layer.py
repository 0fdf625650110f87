"""A family's decoder layer, with connections in place of its residual additions."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_mhc import ops
from hf_mhc.config import MHCConfig
from hf_mhc.connections import ChannelGain, HistoryConnection, StreamConnection, collapse, expand
from hf_mhc.connections.history import States
from hf_mhc.models.families import Layout


class MHCLayer(nn.Module):
    """Runs the sublayers by their layout. A parallel block is a single sublayer, and has only `attn_hc`."""

    mhc_layout: Layout
    mhc_config: MHCConfig
    mhc_index: int
    mhc_argument_names: tuple[str, ...]
    mhc_renamed: dict[str, str | None]
    mhc_has_gains: bool
    attn_read_hc: ChannelGain
    attn_write_hc: ChannelGain
    ffn_read_hc: ChannelGain
    ffn_write_hc: ChannelGain

    def _is_last(self) -> bool:
        # Read at each call, because generation with early exit lowers the number of layers.
        return bool(self.mhc_index == self.mhc_config.text_config.num_hidden_layers - 1)

    def _attention_update(self, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        layout: Any = self.mhc_layout
        if args:
            kwargs.update(zip(self.mhc_argument_names, args, strict=False))
        if self.mhc_renamed:
            kwargs = {new: value for name, value in kwargs.items() if (new := self.mhc_renamed.get(name, name))}
        steps = (layout.before_attention, layout.attention, layout.after_attention, kwargs)
        if self.mhc_has_gains:
            return self.attn_write_hc(self._update(self.attn_read_hc(hidden), *steps))
        return self._update(hidden, *steps)

    def _ffn_update(self, hidden: Tensor) -> Tensor:
        layout: Any = self.mhc_layout
        steps: Any = (layout.before_ffn, layout.ffn, layout.after_ffn, {})
        if self.mhc_has_gains:
            return self.ffn_write_hc(self._update(self.ffn_read_hc(hidden), *steps))
        return self._update(hidden, *steps)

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


class StreamLayer(MHCLayer):
    """Takes and returns streams `[B, S, n, C]`, but for the first layer's input and the last layer's output."""

    attn_hc: StreamConnection
    ffn_hc: StreamConnection

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        streams = hidden_states
        if self.mhc_index == 0:
            entry = getattr(self, "entry_hc", None)
            streams = expand(streams, self.mhc_config.expansion_rate) if entry is None else entry(streams)

        hidden, route = self.attn_hc(streams)
        update = self._attention_update(hidden, args, kwargs)
        if self.mhc_layout.parallel is None:
            hidden, route = self.ffn_hc(route, update)
            streams = ops.write(route, self._ffn_update(hidden))
        elif self.mhc_layout.parallel == "summed":
            streams = ops.write(route, update + self._ffn_update(hidden))
        else:
            # Two writes round as the base's two additions do.
            streams = ops.write(route.without_mixing(ops.write(route, update)), self._ffn_update(hidden))
        return getattr(self, "exit_hc", collapse)(streams) if self._is_last() else streams


class HistoryLayer(MHCLayer):
    """Takes and returns the last states, but for the first layer's input and the last layer's output.

    In training they are stacked as `[B, S, K, C]`, since reentrant checkpointing gives no gradient to a tuple.
    """

    attn_hc: HistoryConnection
    ffn_hc: HistoryConnection

    def forward(self, hidden_states: Tensor | States, *args: Any, **kwargs: Any) -> Tensor | States:
        states = hidden_states
        if isinstance(states, Tensor):
            states = (states,) if self.mhc_index == 0 else states.unbind(-2)

        hidden = states[0]
        update = self._attention_update(hidden, args, kwargs)
        if self.mhc_layout.parallel is None:
            states, _ = self.attn_hc(update, states)
            states, _ = self.ffn_hc(self._ffn_update(states[0]), states)
        elif self.mhc_layout.parallel == "summed":
            states, _ = self.attn_hc(update + self._ffn_update(hidden), states)
        else:
            states, _ = self.attn_hc(update, states)
            states = (states[0] + self._ffn_update(hidden), *states[1:])
        if self._is_last():
            return states[0]
        return torch.stack(states, -2) if self.training else states
