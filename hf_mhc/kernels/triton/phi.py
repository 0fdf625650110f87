"""The products with `phi`, which are left to `torch.mm`.

No kernel has a `tl.dot`. Released Tritons miscompile one in a loop whose tile also feeds a sum (on Hopper, Triton's
issue 6691), and two that share an accumulator (on Blackwell, its issue 10821).

Beside 16-bit streams, an fp32 operand goes in as two 16-bit pieces, side by side. The streams' bytes set the time of
these products, so the second piece is free.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mhc.core.mhc_reference import Weights
from hf_mhc.kernels.triton import launcher
from hf_mhc.kernels.triton.tiles import Block, Place, Shape, load_tile, store_pieces, token_block

_COLUMNS = 1024


def in_pieces(weights: Weights, like: Tensor, shape: Shape) -> Tensor:
    """`[PIECES * PADDED, nC]`: each piece is `phi` on `phi_res` on rows of zeros."""
    length = shape.N * like.shape[-1]
    pieces, grid = like.new_empty((shape.PIECES * shape.PADDED, length)), (shape.PADDED, triton.cdiv(length, _COLUMNS))
    launcher.launch(split_phi, grid, 128, like, weights, pieces, length, shape, _COLUMNS)
    return pieces


def product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype is not torch.float32 and not left.is_cpu:
        return torch.mm(left, right, out_dtype=torch.float32)
    # A CPU, where the interpreter runs, has no `out_dtype`. Autocast leaves a product with `out` alone.
    return torch.mm(left.float(), right.float(), out=left.new_empty((len(left), right.shape[1]), dtype=torch.float32))


@triton.jit
def split_phi(weights: Weights, pieces: Block, length: Block, S: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    at = Place(token_block(tl.program_id(0), 1), S.PADDED, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), length)
    store_pieces(pieces, length, S.PADDED * length, at, load_phi(weights, 0, length, at, S), S)


@triton.jit
def load_phi(weights: Weights, start: Block, length: Block, at: Place, S: tl.constexpr) -> Block:
    """Of `phi` stacked on `phi_res`, the rows `at.t`, and the columns `start + at.c`."""
    values = load_tile(weights.phi + start, length, Place(at.t, 2 * S.N, at.c, at.width))
    if S.LOGITS > 0:
        rows = tl.where(at.t < 2 * S.N, S.LOGITS, at.t - 2 * S.N)
        values += load_tile(weights.phi_res + start, length, Place(rows, S.LOGITS, at.c, at.width))
    return values
