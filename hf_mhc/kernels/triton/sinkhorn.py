"""Sinkhorn's iteration and its gradient, in registers.

Each token's N x N matrix is padded to a block `[tokens, SLOTS, SLOTS]`. The padding is an identity matrix, so it never
mixes with the real entries.
"""

import triton
import triton.language as tl

from hf_mhc.kernels.triton.tiles import Block


@triton.jit
def entries(S: tl.constexpr) -> tuple[Block, Block]:
    """Return, for each entry of a flattened padded matrix, the index of its mixing logit, and whether it has one."""
    flat = tl.arange(0, S.SLOTS * S.SLOTS)
    row, column = flat // S.SLOTS, flat % S.SLOTS
    return row * S.N + column, (row < S.N) & (column < S.N)


@triton.jit
def first_round(logits: Block, eps: Block, S: tl.constexpr) -> tuple[Block, Block, Block]:
    """Run the first round on flattened logits, in the log domain.

    Return the softmax of the rows, the matrix after its columns are normalised too, and the column sums that were used.
    """
    row, column = tl.arange(0, S.SLOTS)[None, :, None], tl.arange(0, S.SLOTS)[None, None, :]
    exists = (row < S.N) & (column < S.N)
    z = tl.where(
        exists, tl.reshape(logits, (logits.shape[0], S.SLOTS, S.SLOTS)), tl.where(row == column, 0.0, float("-inf"))
    )
    z -= tl.max(z, 2, keep_dims=True)
    log_rows = z - tl.log(tl.sum(tl.exp(z), 2, keep_dims=True))
    softmax = tl.exp(log_rows)
    if S.SINKHORN_HAS_EPS:
        matrix = softmax + tl.where(exists, eps, 0.0)
    else:
        # A whole column could underflow, so each is divided by its maximum. The normalisation cancels that factor.
        matrix = tl.exp(log_rows - tl.max(log_rows, 1, keep_dims=True))
    sums = tl.sum(matrix, 1, keep_dims=True) + eps
    return softmax, matrix / sums, sums


@triton.jit
def forward(logits: Block, iters: Block, eps: Block, S: tl.constexpr) -> Block:
    """Return the flattened matrix after `iters` rounds, each of which normalises the rows and then the columns."""
    _, matrix, _ = first_round(logits, eps, S)
    for _round in range(iters - 1):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + eps
        matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
    return tl.reshape(matrix, (logits.shape[0], S.SLOTS * S.SLOTS))


@triton.jit
def backward(logits: Block, flat_grad: Block, saved_sums: Block, iters: Block, eps: Block, S: tl.constexpr) -> Block:
    """Return the gradient of the flattened logits, given that of the matrix.

    It runs the rounds again, and stores each round's row and column sums in `saved_sums`, which points to each token's
    room for `2 * iters * SLOTS` values. It then goes backwards, and restores each earlier matrix by multiplying by
    them.
    """
    pointers = saved_sums[:, None] + tl.arange(0, S.SLOTS)[None, :]
    softmax, matrix, first_sums = first_round(logits, eps, S)
    for index in range(iters - 1):
        row_sums = tl.sum(matrix, 2) + eps
        matrix /= row_sums[:, :, None]
        column_sums = tl.sum(matrix, 1) + eps
        matrix /= column_sums[:, None, :]
        tl.store(pointers + 2 * index * S.SLOTS, row_sums)
        tl.store(pointers + (2 * index + 1) * S.SLOTS, column_sums)
    tl.debug_barrier()  # Another thread may load what this one has stored.
    grad = tl.reshape(flat_grad, (logits.shape[0], S.SLOTS, S.SLOTS))
    for undone in range(iters - 1):
        round_pointers = pointers + 2 * (iters - 2 - undone) * S.SLOTS
        saved_column_sums, saved_row_sums = (
            tl.load(round_pointers + S.SLOTS)[:, None, :],
            tl.load(round_pointers)[:, :, None],
        )
        grad = (grad - tl.sum(grad * matrix, 1, keep_dims=True)) / saved_column_sums
        matrix *= saved_column_sums
        grad = (grad - tl.sum(grad * matrix, 2, keep_dims=True)) / saved_row_sums
        matrix *= saved_row_sums
    grad = (grad - tl.sum(grad * matrix, 1, keep_dims=True)) * (softmax / first_sums if S.SINKHORN_HAS_EPS else matrix)
    return tl.reshape(grad - softmax * tl.sum(grad, 2, keep_dims=True), (logits.shape[0], S.SLOTS * S.SLOTS))
