"""Into the streams before the first layer, and out of them after the last."""

from torch import Tensor


def expand(hidden: Tensor, n: int) -> Tensor:
    """`[..., C]` to `n` copies, `[..., n, C]`."""
    return hidden.unsqueeze(-2).expand(*hidden.shape[:-1], n, hidden.shape[-1])


def collapse(streams: Tensor) -> Tensor:
    """`[..., n, C]` to the mean, `[..., C]`."""
    return streams.mean(-2)
