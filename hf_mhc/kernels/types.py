"""The named tuples that the kernels take and return, beyond those of `core/mhc_reference.py`.

There are n streams X of width C, and R logits beyond the 2n of `pre` and `post`.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

# A function that runs one op's kernels. Its first argument lists the addresses of the input and result tensors that are
# not None, in order. The others are the named tuples of the op's inputs, and its result.
Launch = Callable[..., None]


class Reading(NamedTuple):
    """The results of a read."""

    hidden: Tensor  # [..., C]: the sublayer's input
    gates: Tensor  # [..., 2n or 2n + n * n]: `pre`, `post` and, if the streams mix, the transpose of H_res
    # Kept for the backward pass. A backend may shift each row of Sinkhorn's logits in it, which changes no result.
    projection: Tensor | None  # [..., 2n + R + 1]: `phi @ vec(X) / rms(X)`, then `1 / rms(X)`
    later: Tensor | None  # [..., R]: the projection's part for the later reads of a grouped layer


class Downstream(NamedTuple):
    """The inputs of a read's backward pass: what the read saved, and the gradients of its results."""

    gates: Tensor
    projection: Tensor | None
    grad_mixed: Tensor  # The gradient of `H_res @ X`, which equals that of the written streams.
    grad_hidden: Tensor
    grad_gates: Tensor
    grad_logits: Tensor | None  # [..., R]: of the mixing logits if PyTorch runs the manifold, or of `Reading.later`


class Gradients(NamedTuple):
    """The results of a backward pass. A gradient that does not exist or is not needed is None.

    `streams` is the gradient of the streams after the source's write, and `gates` and `update` are those of that write.
    The other fields are the gradients of the fields of `Weights`.
    """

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
    """Which of the costly gradients a read's backward pass must compute."""

    source: bool  # Those of the streams, and of the source's write.
    phi: bool  # Those of `phi`, `phi_res` and `phi_later`.


class Operands(NamedTuple):
    """The inputs of a kernel of Qwen4's gated read."""

    streams: Tensor  # [..., n, C]
    second: Tensor  # the norm's weight `[n, C]` in fp32, or the gates' logits, in the streams' shape and dtype
    grad: Tensor | None = None  # the gradient of the result, in the backward pass


class OperandGradients(NamedTuple):
    """The results of a backward kernel of Qwen4's gated read: the gradients of its two operands."""

    streams: Tensor
    second: Tensor
