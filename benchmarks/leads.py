"""Kinds of connection that the study screens and hf-mhc does not ship. A comparison takes this file as `--plugin`."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import hf_mhc
from hf_mhc.connections.streams import GroupedConnection
from hf_mhc.core.mhc_kinds import LearnedExit

SUBLAYERS_A_BLOCK = 2


class WithExit(GroupedConnection):
    """The head reads a projection of the streams, beside their mean."""

    @classmethod
    def boundaries(cls, options: Any) -> dict[str, type[hf_mhc.ConnectionModule]]:
        return {"exit": LearnedExit}


class AttentionResidual(hf_mhc.Connection):
    """arXiv 2603.15031: each sublayer, and the head, attends to the embedding and to each layer's summed outputs."""

    roles: ClassVar = {"query": hf_mhc.Role("query", in_pretraining=1.0)}

    def start(self) -> dict[str, Tensor]:
        return {"query": torch.zeros(self.site.width)}

    @staticmethod
    def enter(hidden: Tensor, options: Any) -> Tensor:
        return hidden.unsqueeze(-2)

    def read(self, blocks: Tensor) -> tuple[Tensor, tuple[Tensor, bool]]:
        keys = functional.rms_norm(blocks, [self.site.width], eps=self.site.eps)
        shares = (keys * self.query).sum(-1, keepdim=True).softmax(-2)
        return (shares * blocks).sum(-2), (blocks, self.site.position % SUBLAYERS_A_BLOCK == 0)

    @staticmethod
    def write(pending: tuple[Tensor, bool], update: Tensor) -> Tensor:
        (blocks, opens_block), update = pending, update.unsqueeze(-2)
        return torch.cat([blocks, update] if opens_block else [blocks[..., :-1, :], blocks[..., -1:, :] + update], -2)

    @staticmethod
    def exit(state: Tensor) -> Tensor:
        return state.sum(-2)

    @classmethod
    def boundaries(cls, options: Any) -> dict[str, type[hf_mhc.ConnectionModule]]:
        return {"exit": cls}


hf_mhc.register_connection("with_exit", WithExit)
hf_mhc.register_connection("attention_residual", AttentionResidual)
