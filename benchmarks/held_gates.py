"""Grouped connections in which one sublayer's write gate cannot learn. A comparison takes this file as `--plugin`."""

from typing import ClassVar

import torch

import hf_mhc
from hf_mhc.connections.streams import GroupedConnection
from hf_mhc.core.mhc_reference import Weights


class HeldAttentionGate(GroupedConnection):
    """Keeps `post` at 1 for attention. Every other coefficient learns as usual."""

    held_sublayer: ClassVar[str] = "attn"

    def weights(self) -> Weights:
        weights = super().weights()
        if self.site.sublayer != self.held_sublayer:
            return weights
        assert weights.alpha is not None
        # The second half of each of these is for `post`, which is 1 where its logit is 0.
        halves = torch.tensor([1.0, 0.0], device=weights.bias.device)
        bias = weights.bias * halves.repeat_interleave(self.site.options.expansion_rate)
        return weights._replace(alpha=weights.alpha * halves, bias=bias)


class HeldFFNGate(HeldAttentionGate):
    """Keeps `post` at 1 for the FFN instead."""

    held_sublayer = "ffn"


hf_mhc.register_connection("held_attention_gate", HeldAttentionGate)
hf_mhc.register_connection("held_ffn_gate", HeldFFNGate)
