"""What goes in and out of the kernels, beside the records of the core's reference."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

# Runs one op's kernels. It gets the addresses of the tensors that are present, in the order of the records, and then
# the records of the op's inputs and of its result.
Launch = Callable[..., None]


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


class Gradients(NamedTuple):
    """The results of a backward pass: for the source as written, for its write, and for each field of `Weights`."""

    streams: Tensor | None = None
    gates: Tensor | None = None
    update: Tensor | None = None
    phi: Tensor | None = None
    alpha: Tensor | None = None
    bias: Tensor | None = None
    phi_res: Tensor | None = None
    alpha_res: Tensor | None = None
    bias_res: Tensor | None = None
    phi_later: Tensor | None = None
    projected: Tensor | None = None


class Needs(NamedTuple):
    """Which gradients are wanted."""

    source: bool
    phi: bool


class Operands(NamedTuple):
    """What a kernel of the gated read takes."""

    streams: Tensor  # [..., n, C]
    second: Tensor  # the norm's weight `[n, C]` in fp32, or the gates' logits, which are like the streams
    grad: Tensor | None = None  # of the result, in the backward pass


class OperandGradients(NamedTuple):
    """The results of a backward kernel of the gated read."""

    streams: Tensor
    second: Tensor
