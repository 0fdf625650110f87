"""Into the streams before the first layer, and out of them after the last."""

import torch
from torch import Tensor

from hf_mhc.connections.base import Connection, constant


def expand(hidden: Tensor, n: int) -> Tensor:
    """`[..., C]` to `n` copies, `[..., n, C]`."""
    return hidden.unsqueeze(-2).expand(*hidden.shape[:-1], n, hidden.shape[-1])


def collapse(streams: Tensor) -> Tensor:
    """`[..., n, C]` to the mean, `[..., C]`."""
    return streams.mean(-2)


class _Projection(Connection):
    """An addition to the plain boundary, which starts at zero."""

    weight: Tensor

    def __init__(self, outputs: int, inputs: int, device: torch.device | None) -> None:
        super().__init__()
        self.shape = (outputs, inputs)
        self.create_parameters(device)

    def start(self) -> dict[str, Tensor]:
        return {"weight": constant(0, *self.shape)}

    def project(self, values: Tensor) -> Tensor:
        return torch.nn.functional.linear(values.to(self.weight.dtype), self.weight)


class LearnedEntry(_Projection):
    def __init__(self, n: int, width: int, device: torch.device | None = None) -> None:
        super().__init__(n * width, width, device)

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.unsqueeze(-2) + self.project(hidden).unflatten(-1, (-1, hidden.shape[-1]))).to(hidden.dtype)


class LearnedExit(_Projection):
    def __init__(self, n: int, width: int, device: torch.device | None = None) -> None:
        super().__init__(width, n * width, device)

    def forward(self, streams: Tensor) -> Tensor:
        return (collapse(streams) + self.project(streams.flatten(-2))).to(streams.dtype)
