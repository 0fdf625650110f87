"""What goes in and out of the ops. There are n streams of width C, and the manifold takes R logits."""

from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    """One connection's parameters: those for `pre` and `post`, then those for the mixing matrix.

    Without `phi` and `alpha`, the connection is the same for every token. Without `bias_res`, H_res is the identity.
    """

    phi: Tensor | None  # [2n, nC]
    alpha: Tensor | None  # [2]
    bias: Tensor  # [2n]
    phi_res: Tensor | None  # [R, nC]
    alpha_res: Tensor | None  # [1]
    bias_res: Tensor | None  # [R]


class Route(NamedTuple):
    """What a read leaves for the write that follows the sublayer. Only that write may use `streams`."""

    streams: Tensor  # [..., n, C]
    gates: Tensor  # [..., 2n + n * n]: pre, post and, if there is one, the mixing matrix
    unit_sums: bool
    backend: str

    def without_mixing(self, written: Tensor) -> "Route":
        """The route by which to add a second update to the result of this one's write."""
        return self._replace(streams=written, gates=self.gates[..., : 2 * written.shape[-2]].contiguous())

    @property
    def pre(self) -> Tensor:
        return self.gates[..., : self.streams.shape[-2]]

    @property
    def post(self) -> Tensor:
        n = self.streams.shape[-2]
        return self.gates[..., n : 2 * n]

    @property
    def mix(self) -> Tensor | None:
        """`[..., n, n]`, from stream (rows) to stream (columns): the transpose of H_res."""
        n = self.streams.shape[-2]
        return self.gates[..., 2 * n :].unflatten(-1, (n, n)) if self.gates.shape[-1] > 2 * n else None
