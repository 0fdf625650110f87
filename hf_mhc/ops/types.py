"""What goes in and out of the ops. There are n streams of width C."""

from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    """One connection's parameters: those for `pre` and `post`, then those for the mixing matrix."""

    phi: Tensor  # [2n, nC]
    alpha: Tensor  # [2]
    bias: Tensor  # [2n]
    phi_res: Tensor  # [n * n, nC]
    alpha_res: Tensor  # [1]
    bias_res: Tensor  # [n * n]


class Route(NamedTuple):
    """What a read leaves for the write that follows the sublayer."""

    streams: Tensor  # [..., n, C]
    post: Tensor  # [..., n]
    mix: Tensor  # [..., n, n], from stream (rows) to stream (columns): the transpose of H_res
