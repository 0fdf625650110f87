"""What goes in and out of the kernels. There are n streams of width C, and the manifold takes R logits.

A token's gates are `pre`, `post` and, if the streams mix, the transpose of H_res: 2n or 2n + n * n values in fp32.
"""

from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    """One connection's parameters, in fp32: those for `pre` and `post`, then those for the mixing matrix.

    Without `phi` and `alpha`, the connection is the same for every token. Without `bias_res`, H_res is the identity.

    In a grouped layer, the first read has a `phi_res` alone, whose rows are those of the later reads. Each of these
    gets its part of the result as `projected`, in place of a `phi`.
    """

    phi: Tensor | None  # [2n, nC]
    alpha: Tensor | None  # [2]
    bias: Tensor  # [2n]
    phi_res: Tensor | None  # [R, nC]
    alpha_res: Tensor | None  # [1]
    bias_res: Tensor | None  # [R]
    projected: Tensor | None = None  # [..., 2n]

    @property
    def further_rows(self) -> int:
        """R, whether they are for the mixing or for later reads."""
        rows = self.phi_res if self.bias_res is None else self.bias_res
        return 0 if rows is None else rows.shape[0]


class Formula(NamedTuple):
    """A connection's constants. The last four are for models that were trained with hyper-connections of their own."""

    eps: float  # under the root of the RMS
    iters: int  # Sinkhorn's rounds, or 0 if the mixing matrix comes from a manifold outside the kernels
    unit_sums: bool  # whether the weights that make up each new stream sum to 1
    reads_whole: bool = False  # whether `pre` is the constant 1
    pre_eps: float = 0.0
    post_scale: float = 2.0
    post_eps: float = 0.0
    sinkhorn_eps: float = 0.0


class Source(NamedTuple):
    """Streams, and up to two writes to them that kernels apply on the fly."""

    streams: Tensor  # [..., n, C]
    gates: Tensor | None = None
    update: Tensor | None = None  # [..., C]
    second_gates: Tensor | None = None
    second_update: Tensor | None = None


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


class Origin:
    """What a read saw. It is no tuple, so that hooks which wrap a module's tensors, as FSDP's do, leave these alone."""

    __slots__ = ("backend", "formula", "source")

    def __init__(self, source: Source, formula: Formula, backend: str) -> None:
        self.source, self.formula, self.backend = source, formula, backend


class Route(NamedTuple):
    """What a read leaves for the write that follows the sublayer."""

    # It stands for `H_res @ X` in the autograd graph. Its values are not those, and nothing may use them.
    skip: Tensor
    gates: Tensor  # In an exported graph, only `post`, as `[..., n, 1]`.
    origin: Origin
    later: Tensor | None = None  # What has been projected for the layer's later reads, 2n values for each.

    @property
    def mix(self) -> Tensor | None:
        """`[..., n, n]`, from stream (rows) to stream (columns): the transpose of H_res."""
        n = self.skip.shape[-2]
        return self.gates[..., 2 * n :].unflatten(-1, (n, n)) if self.gates.shape[-1] > 2 * n else None

    def without_mixing(self, written: Tensor) -> "Route":
        """The route by which to add a second update to the result of this one's write."""
        origin = Origin(Source(written), self.origin.formula, self.origin.backend)
        is_post = self.origin.backend == "exported"
        gates = self.gates if is_post else self.gates[..., : 2 * written.shape[-2]].contiguous()
        return Route(written, gates, origin, self.later)


class Unwritten(NamedTuple):
    """The streams after a sublayer, before any memory has been written for them."""

    route: Route
    update: Tensor


class Operands(NamedTuple):
    """Of a kernel of the gated read: the streams, a second tensor, and in the backward pass their gradients."""

    streams: Tensor  # [..., n, C]
    second: Tensor  # the norm's weight `[n, C]` in fp32, or the gates' logits, which are like the streams
    grad: Tensor | None = None  # of the result
    grad_streams: Tensor | None = None
    grad_second: Tensor | None = None
