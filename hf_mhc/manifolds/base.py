"""What every manifold provides."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from hf_mhc import options


class Manifold(ABC):
    """A map from a connection's logits `[..., size]` to its mixing matrix `[..., n, n]`, the transpose of H_res."""

    # Whether the weights that make up each new stream sum to 1.
    unit_sums: ClassVar[bool] = True
    # Multiplies the learning rates of the parameters that set the logits.
    rate_factor: ClassVar[float] = 1.0

    @abstractmethod
    def start(self, n: int) -> Tensor:
        """Logits near the identity, where the gradient is not zero. Their length is the manifold's size."""

    @abstractmethod
    def forward(self, logits: Tensor, n: int) -> Tensor:
        """The matrix."""

    @abstractmethod
    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        """The gradient of the logits, from that of the matrix. With unit sums, each column may be off by a constant."""

    def __call__(self, logits: Tensor, n: int) -> Tensor:
        """The matrix, in fp32 or wider. Autograd keeps only the logits."""
        return _OnManifold.apply(logits.to(torch.promote_types(logits.dtype, torch.float32)), n, self)


def create(chosen: Mapping[str, Any]) -> Manifold:
    """The manifold that these options name."""
    name = chosen["manifold"]
    kind = getattr(importlib.import_module(f"{__package__}.{name}"), name.title())
    return kind(*(chosen[argument] for argument in options.STREAM_MANIFOLDS[name].arguments))


class _OnManifold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, n: int, manifold: Manifold) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.manifold = manifold
        return manifold.forward(logits, n)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.manifold.backward(*ctx.saved_tensors, grad), None, None
