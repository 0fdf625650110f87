"""Sinkhorn's iteration and its gradient, in registers. A block is `[tokens, SLOTS, SLOTS]`.

The padding is an identity matrix, which the iteration leaves apart from the real entries.
"""

import triton
import triton.language as tl

from hf_mhc.kernels.triton.tiles import Block


@triton.jit
def entries(S: tl.constexpr) -> tuple[Block, Block]:
    """For each place of a flattened block, the index of its mixing logit, and whether there is one."""
    flat = tl.arange(0, S.SLOTS * S.SLOTS)
    row, column = flat // S.SLOTS, flat % S.SLOTS
    return row * S.N + column, (row < S.N) & (column < S.N)


@triton.jit
def first_round(logits: Block, eps: Block, S: tl.constexpr) -> tuple[Block, Block, Block]:
    """From flattened logits: the rows' softmax, the matrix after the columns' half, and the sums that it took."""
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
    else:  # A whole column could underflow. Its scale cancels.
        matrix = tl.exp(log_rows - tl.max(log_rows, 1, keep_dims=True))
    sums = tl.sum(matrix, 1, keep_dims=True) + eps
    return softmax, matrix / sums, sums


@triton.jit
def forward(logits: Block, iters: Block, eps: Block, S: tl.constexpr) -> Block:
    _, matrix, _ = first_round(logits, eps, S)
    for _round in range(iters - 1):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + eps
        matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
    return tl.reshape(matrix, (logits.shape[0], S.SLOTS * S.SLOTS))


@triton.jit
def backward(logits: Block, flat_grad: Block, notes: Block, iters: Block, eps: Block, S: tl.constexpr) -> Block:
    """`notes` points to each token's room for `2 * iters * SLOTS` sums. Multiplying by them undoes a half round."""
    line = notes[:, None] + tl.arange(0, S.SLOTS)[None, :]
    softmax, matrix, first_sums = first_round(logits, eps, S)
    for index in range(iters - 1):
        row_sums = tl.sum(matrix, 2) + eps
        matrix /= row_sums[:, :, None]
        column_sums = tl.sum(matrix, 1) + eps
        matrix /= column_sums[:, None, :]
        tl.store(line + 2 * index * S.SLOTS, row_sums)
        tl.store(line + (2 * index + 1) * S.SLOTS, column_sums)
    tl.debug_barrier()  # Another thread may load what this one has stored.
    grad = tl.reshape(flat_grad, (logits.shape[0], S.SLOTS, S.SLOTS))
    for undone in range(iters - 1):
        noted = line + 2 * (iters - 2 - undone) * S.SLOTS
        of_columns, of_rows = tl.load(noted + S.SLOTS)[:, None, :], tl.load(noted)[:, :, None]
        grad = (grad - tl.sum(grad * matrix, 1, keep_dims=True)) / of_columns
        matrix *= of_columns
        grad = (grad - tl.sum(grad * matrix, 2, keep_dims=True)) / of_rows
        matrix *= of_rows
    grad = (grad - tl.sum(grad * matrix, 1, keep_dims=True)) * (softmax / first_sums if S.SINKHORN_HAS_EPS else matrix)
    return tl.reshape(grad - softmax * tl.sum(grad, 2, keep_dims=True), (logits.shape[0], S.SLOTS * S.SLOTS))
