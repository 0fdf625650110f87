"""What every manifold provides, and their registry."""

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from hf_mhc import options
from hf_mhc._upstream.torch import is_transformed


class Manifold(ABC):
    """A map from a connection's logits `[..., size]` to its mixing matrix `[..., n, n]`, the transpose of H_res.

    A subclass needs `start` and `forward`. If it is a dataclass, each field gets the option of that name.

    Attributes:
        unit_sums: Whether each column of the matrix sums to 1. The start is then exact, whatever the logits.
        has_temperature: Whether `mixing_temperature` divides the logits.
        most_streams: The largest `expansion_rate` that it takes.
        rate_factor: Multiplies the learning rates of the parameters that set the logits.
    """

    unit_sums: ClassVar[bool] = False
    has_temperature: ClassVar[bool] = True
    most_streams: ClassVar[float] = math.inf
    rate_factor: ClassVar[float] = 1.0

    @abstractmethod
    def start(self, n: int) -> Tensor:
        """Logits near the identity, where the gradient is not zero. Their length is the manifold's size."""

    @abstractmethod
    def forward(self, logits: Tensor, n: int) -> Tensor:
        """The matrix."""

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        """The gradient of the logits, from that of the matrix. By default, autograd derives it from `forward`."""
        return torch.func.vjp(lambda values: self.forward(values, grad.shape[-1]), logits)[1](grad)[0]

    def __call__(self, logits: Tensor, n: int) -> Tensor:
        """The matrix, in fp32 or wider. Autograd keeps only the logits."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return self.forward(logits, n) if is_transformed() else _OnManifold.apply(logits, n, self)


MANIFOLDS: dict[str, type[Manifold]] = {}


def register_manifold(name: str, manifold: type[Manifold]) -> None:
    """Make `manifold=name` available in this process. It runs with the fused kernels as it is.

    Args:
        name: What configs and recipes call it.
        manifold: A subclass of `Manifold`.
    """
    if not (isinstance(manifold, type) and issubclass(manifold, Manifold)):
        raise ValueError(f"register_manifold takes a subclass of hf_mhc.Manifold, not {manifold!r}.")
    if name in MANIFOLDS and MANIFOLDS[name].__module__.startswith(f"{__package__}."):
        raise ValueError(f"The manifold {name!r} is built in, and checkpoints rely on it. Choose another name.")
    for argument in arguments(manifold):
        if argument not in options.StreamOptions.model_fields:
            raise options.unknown("option as a manifold's field", argument, options.StreamOptions.model_fields)
    MANIFOLDS[name] = manifold


def named(name: str) -> type[Manifold]:
    if name not in MANIFOLDS:
        remedy = "If it is a manifold of your own, register it first with hf_mhc.register_manifold, or pass --plugin."
        raise ValueError(f"{options.unknown('manifold', name, MANIFOLDS)} {remedy}")
    return MANIFOLDS[name]


def arguments(manifold: type[Manifold]) -> list[str]:
    return [field.name for field in dataclasses.fields(manifold)] if dataclasses.is_dataclass(manifold) else []


def create(chosen: options.StreamOptions) -> Manifold:
    manifold = named(chosen.manifold)
    return manifold(**{name: getattr(chosen, name) for name in arguments(manifold)})


class _OnManifold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, n: int, manifold: Manifold) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.manifold = manifold
        return manifold.forward(logits, n)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.manifold.backward(*ctx.saved_tensors, grad), None, None
