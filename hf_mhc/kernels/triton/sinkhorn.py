"""Sinkhorn's iteration and its gradient, in registers. A block is `[tokens, SLOTS, SLOTS]`.

The padding is an identity matrix, which the iteration leaves alone and apart from the real entries.
"""

import triton
import triton.language as tl

from hf_mhc.kernels.triton.tiles import Block, token_block


@triton.jit
def _places(
    stride: Block, tokens: Block, N: tl.constexpr, SLOTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[Block, Block]:
    t = token_block(tl.program_id(0), TOKENS)[:, None, None]
    row, column = tl.arange(0, SLOTS)[None, :, None], tl.arange(0, SLOTS)[None, None, :]
    return t * stride + row * N + column, (t < tokens) & (row < N) & (column < N)


@triton.jit
def _first_round(pointers: Block, mask: Block, SLOTS: tl.constexpr) -> tuple[Block, Block]:
    """In the log domain, where no column can underflow."""
    is_diagonal = tl.arange(0, SLOTS)[None, :, None] == tl.arange(0, SLOTS)[None, None, :]
    logits = tl.where(mask, tl.load(pointers, mask, 0.0), tl.where(is_diagonal, 0.0, float("-inf")))
    logits -= tl.max(logits, 2, keep_dims=True)
    log_rows = logits - tl.log(tl.sum(tl.exp(logits), 2, keep_dims=True))
    matrix = tl.exp(log_rows - tl.max(log_rows, 1, keep_dims=True))
    return log_rows, matrix / tl.sum(matrix, 1, keep_dims=True)


@triton.jit
def _later_rounds(matrix: Block, rounds: Block) -> Block:
    for _ in range(rounds):
        matrix /= tl.sum(matrix, 2, keep_dims=True)
        matrix /= tl.sum(matrix, 1, keep_dims=True)
    return matrix


@triton.jit(do_not_specialize=["iters"])
def normalise_gates(
    gates: Block, tokens: Block, iters: Block, N: tl.constexpr, SLOTS: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    """Replace the logits in the gates by their matrices."""
    offsets, mask = _places(2 * N + N * N, tokens, N, SLOTS, TOKENS)
    _, first = _first_round(gates + 2 * N + offsets, mask, SLOTS)
    tl.store(gates + 2 * N + offsets, _later_rounds(first, iters - 1), mask)


@triton.jit(do_not_specialize=["iters"])
def sinkhorn_backward(
    logits: Block, grad_mix: Block, grad_logits: Block, tokens: Block, iters: Block,
    N: tl.constexpr, SLOTS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Each round's matrices are recomputed from the first, which trades arithmetic for memory."""
    offsets, mask = _places(N * N, tokens, N, SLOTS, TOKENS)
    log_rows, first = _first_round(logits + offsets, mask, SLOTS)
    grad = tl.load(grad_mix + offsets, mask, 0.0)
    for undone in range(iters - 1):
        before = _later_rounds(first, iters - 2 - undone)
        row_sums = tl.sum(before, 2, keep_dims=True)
        by_rows = before / row_sums
        column_sums = tl.sum(by_rows, 1, keep_dims=True)
        grad = (grad - tl.sum(grad * by_rows, 1, keep_dims=True) / column_sums) / column_sums
        grad = (grad - tl.sum(grad * by_rows, 2, keep_dims=True)) / row_sums
    grad = first * (grad - tl.sum(grad * first, 1, keep_dims=True))
    tl.store(grad_logits + offsets, grad - tl.exp(log_rows) * tl.sum(grad, 2, keep_dims=True), mask)
