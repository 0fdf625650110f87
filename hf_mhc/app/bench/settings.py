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
    """What to measure, and how often. `model` is a plain checkpoint, or a config's JSON file for random weights."""

    model: str
    device: torch.device
    dtype: torch.dtype = torch.float32
    tokens: int = 512
    batch_size: int = 1
    memory_tokens: int = 2048
    new_tokens: int = 16
    rounds: int = 15
    repeats: int = 1  # How often each contender runs in a round.
    lora: bool = False
    autocast: bool = False  # Whether training runs under autocast to bf16, as with Trainer's `bf16=True`.
    with_reference: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    # A benchmark of a whole model has an mHC contender for each of these names, with these further options.
    variants: dict[str, dict[str, Any]] = field(default_factory=lambda: {"mHC": {}})

    @functools.cached_property
    def is_native(self) -> bool:
        """Tell whether the model has hyper-connections of its own, so that its fused form runs against the eager."""
        return native.is_native(pretrained.model_type(self.model))


def on_reference(work: Work) -> Work:
    """Return `work` as a function that runs with the reference backend."""
    return mock.patch.dict(os.environ, {BACKEND_VARIABLE: "reference"})(work)


@torch.no_grad()
def perturb(connection: nn.Module) -> None:
    """Move a connection's parameters away from their initial values, whose zeros could flatter a kernel."""
    for parameter in connection.parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.add_(torch.randn_like(parameter), alpha=scale)
