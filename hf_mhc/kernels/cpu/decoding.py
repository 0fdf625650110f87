"""A short way to the forward kernels, for a few tokens without autograd.

Between two sublayers the base's weights flush the caches, so each line of Python costs several times what it would in
a loop. On the general way, the Python took four times as long as the kernels. Each function here returns None for
anything unusual, which the general way then handles or refuses.
"""

import struct

import torch
from torch import Tensor
from torch.nn import Parameter

from hf_mhc.kernels.cpu import forward
from hf_mhc.kernels.cpu.jobs import Job, compiled
from hf_mhc.kernels.types import Route, Weights

# The fields of a Job up to `gates`, and zeros for the rest. Threads claim parts in it, so each call packs its own.
_USED = Job.projection.offset // 8
_pack = struct.Struct(f"qd{_USED - 2}q{len(Job._fields_) * 8 - _USED * 8}x").pack
_FLOAT, _HALF = torch.float32, torch.bfloat16


def read(
    streams: Tensor, earlier: Tensor | None, update: Tensor | None, weights: Weights, eps: float, iters: int
) -> tuple[Tensor, Route] | None:
    """A read, or with an `update` a step, on the Sinkhorn manifold."""
    batch, length, n, width = streams.shape
    dtype, addresses = streams.dtype, []
    for weight, size in zip(weights, (2 * n * n * width, 2, 2 * n, n**3 * width, 1, n * n), strict=True):
        if type(weight) is not Parameter or weight.dtype is not _FLOAT or weight.numel() != size:
            return None
        if not (weight.is_cpu and weight.is_contiguous()):
            return None
        addresses.append(weight.data_ptr())
    written, source = streams, (0, 0)
    if earlier is not None and update is not None:
        if not _fits(update, streams) or earlier.shape[-1] != n * (n + 2):
            return None
        written, source = torch.empty_like(streams), (earlier.data_ptr(), update.data_ptr())
        hidden, gates = torch.empty_like(update), torch.empty_like(earlier)
    else:
        hidden = streams.new_empty((batch, length, width))
        gates = streams.new_empty((batch, length, n * (n + 2)), dtype=_FLOAT)
    job = _pack(
        0, eps, 1, batch * length, n, width, n * n, n * (n + 2), iters, dtype is _HALF, 1,
        streams.data_ptr(), *source, *addresses,
        0 if update is None else written.data_ptr(), hidden.data_ptr(), gates.data_ptr(),
    )  # fmt: skip
    compiled(forward.read)(job)
    return hidden, Route(written, gates, True, "cpu")


def write(route: Route, update: Tensor) -> Tensor | None:
    streams, gates, unit_sums, _ = route
    if not _fits(update, streams):
        return None
    batch, length, n, width = streams.shape
    written = torch.empty_like(streams)
    job = _pack(
        0, 0, 1, batch * length, n, width, 0, gates.shape[-1], 0, streams.dtype is _HALF, unit_sums,
        streams.data_ptr(), gates.data_ptr(), update.data_ptr(), 0, 0, 0, 0, 0, 0, written.data_ptr(), 0, 0,
    )  # fmt: skip
    compiled(forward.write)(job)
    return written


def _fits(update: Tensor, streams: Tensor) -> bool:
    batch, length, _, width = streams.shape
    return (
        type(update) is Tensor
        and update.dtype is streams.dtype
        and update.shape == (batch, length, width)
        and update.is_cpu
        and update.is_contiguous()
    )
