"""The matrix products with `phi`, which are left to `torch.mm`, and the kernel that prepares their operand.

No kernel has a `tl.dot`. Released versions of Triton miscompile one in a loop whose tile also feeds a sum (on Hopper,
Triton's issue 6691), and two that share an accumulator (on Blackwell, its issue 10821).

`torch.mm` needs both operands in one dtype. With 16-bit streams, an fp32 operand is therefore split into two 16-bit
pieces: the rounded value, and its rounding error. Reading the streams dominates the time of these products, so the
second piece is free.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mhc.core.mhc_reference import Weights
from hf_mhc.kernels.triton.launcher import Kernel
from hf_mhc.kernels.triton.tiles import Block, KernelSpec, Tile, load_tile, store_pieces, token_block

_COLUMNS = 1024


def splitter(shape: KernelSpec, width: int) -> Callable[[Weights, Tensor], Tensor]:
    """Return a function that splits the weights into pieces of a tensor's dtype, `[PIECES * PADDED, nC]`.

    Each piece has the rows of `phi`, then those of `phi_res` or `phi_later`, then zeros.
    """
    length = shape.N * width
    rows = shape.PIECES * shape.PADDED
    split = Kernel(split_phi, (shape.PADDED, triton.cdiv(length, _COLUMNS)), 128, length, shape, _COLUMNS)

    def in_pieces(weights: Weights, like: Tensor) -> Tensor:
        pieces = like.new_empty(rows, length)
        split(weights, pieces)
        return pieces

    return in_pieces


def product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices of one dtype, with the sums and the result in fp32."""
    # cuBLAS refuses an fp32 result while fp16 accumulation is allowed.
    is_refused = left.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if left.dtype is not torch.float32 and not (left.is_cpu or is_refused):
        return torch.mm(left, right, out_dtype=torch.float32)
    # The CPU, where Triton's interpreter runs, has no `out_dtype`. Passing `out` keeps autocast from casting the
    # operands.
    left, right = left.float(), right.float()
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


@triton.jit
def split_phi(weights: Weights, pieces: Block, length: Block, S: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Load the fp32 weights, and store them as pieces in the streams' dtype. A program covers COLUMNS of one row."""
    tile = Tile(token_block(tl.program_id(0), 1), S.PADDED, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), length)
    store_pieces(pieces, length, S.PADDED * length, tile, load_phi(weights, 0, length, tile, S), S)


@triton.jit
def load_phi(weights: Weights, start: Block, length: Block, tile: Tile, S: tl.constexpr) -> Block:
    """Load a tile, shifted by `start` columns, of the matrix that has `phi` above `phi_res` or `phi_later`."""
    values = load_tile(weights.phi + start, length, Tile(tile.rows, 2 * S.N, tile.columns, tile.width))
    if S.LOGITS > 0:
        # The rows that belong to `phi` get an index out of bounds, and so load zeros.
        rows = tl.where(tile.rows < 2 * S.N, S.LOGITS, tile.rows - 2 * S.N)
        extra_phi = weights.phi_res if S.MIXES else weights.phi_later
        values += load_tile(extra_phi + start, length, Tile(rows, S.LOGITS, tile.columns, tile.width))
    return values
