"""The products with `phi`, which are left to `torch.mm`.

No kernel has a `tl.dot`. Released Tritons miscompile one in a loop whose tile also feeds a sum (on Hopper, Triton's
issue 6691), and two that share an accumulator (on Blackwell, its issue 10821).

Beside 16-bit streams, an fp32 operand goes in as two 16-bit pieces, side by side. The streams' bytes set the time of
these products, so the second piece is free.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mhc.core.mhc_reference import Weights
from hf_mhc.kernels.triton.launcher import Kernel
from hf_mhc.kernels.triton.tiles import Block, Place, Shape, load_tile, store_pieces, token_block

_COLUMNS = 1024


def splitter(shape: Shape, width: int) -> Callable[[Weights, Tensor], Tensor]:
    """Return a function that splits the weights into pieces of a tensor's dtype, `[PIECES * PADDED, nC]`.

    Each piece has the rows of `phi`, then those of `phi_res` or `phi_later`, then zeros.
    """
    length, rows = shape.N * width, shape.PIECES * shape.PADDED
    split = Kernel(split_phi, (shape.PADDED, triton.cdiv(length, _COLUMNS)), 128, length, shape, _COLUMNS)

    def in_pieces(weights: Weights, like: Tensor) -> Tensor:
        pieces = like.new_empty(rows, length)
        split(weights, pieces)
        return pieces

    return in_pieces


def product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices of one dtype, with the sums and the result in fp32."""
    # cuBLAS refuses a result in fp32 while it may sum fp16 products in fp16.
    is_refused = left.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if left.dtype is not torch.float32 and not (left.is_cpu or is_refused):
        return torch.mm(left, right, out_dtype=torch.float32)
    # A CPU, where the interpreter runs, has no `out_dtype`. Autocast leaves a product with `out` alone.
    left, right = left.float(), right.float()
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


@triton.jit
def split_phi(weights: Weights, pieces: Block, length: Block, S: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    at = Place(token_block(tl.program_id(0), 1), S.PADDED, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), length)
    store_pieces(pieces, length, S.PADDED * length, at, load_phi(weights, 0, length, at, S), S)


@triton.jit
def load_phi(weights: Weights, start: Block, length: Block, at: Place, S: tl.constexpr) -> Block:
    """Load the rows `at.t` and the columns `start + at.c` of `phi`, stacked on `phi_res` or `phi_later`."""
    values = load_tile(weights.phi + start, length, Place(at.t, 2 * S.N, at.c, at.width))
    if S.LOGITS > 0:
        rows = tl.where(at.t < 2 * S.N, S.LOGITS, at.t - 2 * S.N)
        further = weights.phi_res if S.MIXES else weights.phi_later
        values += load_tile(further + start, length, Place(rows, S.LOGITS, at.c, at.width))
    return values
