"""What the benchmarks share: their settings, and how mHC is set up for them."""

import functools
import os
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn

from hf_mhc import native
from hf_mhc.app import pretrained
from hf_mhc.app.bench.measure import Work
from hf_mhc.kernels.dispatch import BACKEND_VARIABLE


@dataclass(frozen=True)
class Settings:
    """`model` is a plain checkpoint, or a config's JSON file for random weights."""

    model: str
    device: torch.device
    dtype: torch.dtype = torch.float32
    tokens: int = 512
    batch_size: int = 1
    memory_tokens: int = 2048
    new_tokens: int = 16
    rounds: int = 15
    turns: int = 1  # of each contender in a round
    lora: bool = False
    autocast: bool = False  # to bf16 in training, as `bf16=True` has it
    with_reference: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    # The mHC contenders of a whole-model benchmark, each with options of its own.
    variants: dict[str, dict[str, Any]] = field(default_factory=lambda: {"mHC": {}})

    @functools.cached_property
    def is_native(self) -> bool:
        """Whether the model has hyper-connections of its own. The contenders are then the eager and the fused one."""
        return native.is_native(pretrained.model_type(self.model))


def on_reference(work: Work) -> Work:
    return mock.patch.dict(os.environ, {BACKEND_VARIABLE: "reference"})(work)


@torch.no_grad()
def move(connection: nn.Module) -> None:
    """Take a connection away from its start, where zeros could flatter a kernel."""
    for parameter in connection.parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.add_(torch.randn_like(parameter), alpha=scale)
