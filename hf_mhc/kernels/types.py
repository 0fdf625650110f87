"""What goes in and out of the kernels, beside the records of the core's reference."""

from typing import NamedTuple

from torch import Tensor


class Reading(NamedTuple):
    hidden: Tensor  # [..., C]: the sublayer's input
    gates: Tensor
    # A backend may shift each row of Sinkhorn's logits here.
    projection: Tensor | None  # [..., 2n + R + 1]: `phi @ vec(X) / rms(X)`, then `1 / rms(X)`
    later: Tensor | None  # [..., R]: the projection's part for later reads


class Downstream(NamedTuple):
    """What the backward pass of a read starts from."""

    gates: Tensor
    projection: Tensor | None
    grad_mixed: Tensor  # of `H_res @ X`, which is that of the written streams
    grad_hidden: Tensor
    grad_gates: Tensor
    grad_logits: Tensor | None  # [..., R], from a manifold outside the kernels, or that of `Reading.later`


class Needs(NamedTuple):
    """Which gradients are wanted."""

    source: bool
    phi: bool


class Operands(NamedTuple):
    """Of a kernel of the gated read: the streams, a second tensor, and in the backward pass their gradients."""

    streams: Tensor  # [..., n, C]
    second: Tensor  # the norm's weight `[n, C]` in fp32, or the gates' logits, which are like the streams
    grad: Tensor | None = None  # of the result
    grad_streams: Tensor | None = None
    grad_second: Tensor | None = None
