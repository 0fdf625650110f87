"""Compute the gates and their gradients for a tile of tokens at once. Each matrix has a column for each token."""

import numpy as np

from hf_mhc.kernels.cpu.compiler import helper, inlined
from hf_mhc.kernels.cpu.jobs import Job
from hf_mhc.kernels.cpu.memory import Matrix, matrix
from hf_mhc.kernels.cpu.vectors import TILE, Vector, exp, fma, load_tokens, maximum, splat_tokens, store


@inlined
def row_vector(values: Matrix, row: int) -> Vector:
    """Return a row as a vector, with one value for each token of the tile."""
    return load_tokens(values, row, 0)


@inlined
def alpha_of(job: Job, k: int) -> np.float32:
    """Return the factor of logit k's projection, which is 0 in a static connection."""
    n = job.size.n
    if not job.weights.alpha:
        return np.float32(0)
    if k < 2 * n:
        return matrix(job.weights.alpha, 1, 2)[0, k // n]
    # What is projected for a later read stays unscaled, because that read applies its own alpha.
    return matrix(job.weights.alpha_res, 1, 1)[0, 0] if job.weights.alpha_res else np.float32(1)


@inlined
def count_logits(job: Job) -> int:
    """Return the number of this read's logits, without those that it projects for later reads."""
    return 2 * job.size.n + (job.size.logits if job.weights.bias_res else 0)


@inlined
def count_gates(job: Job) -> int:
    """Return the number of gates that this read stores for each token."""
    return job.size.n * (job.size.n + 2 if job.weights.bias_res else 2)


@helper
def set_logits(job: Job, projection: Matrix, logits: Matrix) -> None:
    """Set `logits = alpha * projection + bias`."""
    n = job.size.n
    bias, bias_res = matrix(job.weights.bias, 1, 2 * n), matrix(job.weights.bias_res, 1, job.size.logits)
    for k in range(count_logits(job)):
        offset = bias[0, k] if k < 2 * n else bias_res[0, k - 2 * n]
        store(logits, k, 0, fma(alpha_of(job, k), row_vector(projection, k), offset))


@inlined
def sigmoid(z: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - z))


@helper
def sinkhorn(job: Job, block: Matrix, row_softmax: Matrix, sums: Matrix) -> None:
    """Replace the mixing logits, which are the rows of `block` from 2n on, by Sinkhorn's matrix.

    For the backward pass, `row_softmax` gets the softmax of each row of logits. `sums` gets the sums of every half
    round if it is large enough, and is otherwise only workspace.
    """
    n = job.size.n
    eps = job.formula.sinkhorn_eps
    top = 2 * n
    for row in range(0, n * n, n):
        largest = row_vector(block, top + row)
        total = splat_tokens(0)
        for entry in range(row, row + n):
            largest = maximum(largest, row_vector(block, top + entry))
        for entry in range(row, row + n):
            store(block, top + entry, 0, row_vector(block, top + entry) - largest)
            store(row_softmax, entry, 0, exp(row_vector(block, top + entry)))
            total = total + row_vector(row_softmax, entry)
        store(sums, row // n, 0, total)
        for entry in range(row, row + n):
            store(row_softmax, entry, 0, row_vector(row_softmax, entry) / total)
    for column in range(n):
        largest = row_vector(block, top + column)
        for k in range(n):
            largest = maximum(largest, row_vector(block, top + k * n + column))
        for k in range(n):
            entry = k * n + column
            # Without an epsilon a whole column could underflow, so it is rescaled. The next half round cancels that.
            value = (
                row_vector(row_softmax, entry) + eps
                if eps
                else exp(row_vector(block, top + entry) - largest) / row_vector(sums, k)
            )
            store(block, top + entry, 0, value)
    step = n if len(sums) >= 2 * job.formula.iters * n else 0
    _normalise(n, block, sums, step, 1, n, eps)
    for half_round in range(2, 2 * job.formula.iters, 2):
        _normalise(n, block, sums, half_round * step, n, 1, eps)
        _normalise(n, block, sums, (half_round + 1) * step, 1, n, eps)


@inlined
def _normalise(n: int, block: Matrix, sums: Matrix, at: int, between: int, within: int, eps: float) -> None:
    """Normalise the matrix's rows or its columns, and store their sums from row `at` of `sums` on.

    `between` is the stride from one such line to the next, and `within` is the stride along a line.
    """
    for line in range(n):
        first = 2 * n + line * between
        total = splat_tokens(eps)
        for k in range(n):
            total = total + row_vector(block, first + k * within)
        store(sums, at + line, 0, total)
        inverse = 1.0 / total
        for k in range(n):
            store(block, first + k * within, 0, row_vector(block, first + k * within) * inverse)


@inlined
def _normalise_backward(n: int, block: Matrix, sums: Matrix, at: int, between: int, within: int, grad: Matrix) -> None:
    """Propagate `grad` back through one `_normalise`, and multiply by its sums to restore the matrix before it."""
    for line in range(n):
        first = 2 * n + line * between
        total = row_vector(sums, at + line)
        inner = splat_tokens(0)
        for k in range(n):
            inner = fma(row_vector(grad, first + k * within), row_vector(block, first + k * within), inner)
        inverse = 1.0 / total
        for k in range(n):
            entry = first + k * within
            store(grad, entry, 0, (row_vector(grad, entry) - inner) * inverse)
            store(block, entry, 0, row_vector(block, entry) * total)


@helper
def sinkhorn_backward(job: Job, block: Matrix, row_softmax: Matrix, sums: Matrix, grad: Matrix) -> None:
    """Turn `grad` from the gradient of Sinkhorn's matrix into that of its logits."""
    n = job.size.n
    top = 2 * n
    for half_round in range(2 * job.formula.iters - 1, 1, -2):
        _normalise_backward(n, block, sums, half_round * n, 1, n, grad)
        _normalise_backward(n, block, sums, (half_round - 1) * n, n, 1, grad)
    _normalise_backward(n, block, sums, n, 1, n, grad)
    # These two loops propagate the gradient to the logarithm of the rows' softmax, and then to the logits.
    for entry in range(n * n):
        factor = row_vector(row_softmax, entry) if job.formula.sinkhorn_eps else row_vector(block, top + entry)
        store(grad, top + entry, 0, row_vector(grad, top + entry) * factor)
    for row in range(0, n * n, n):
        total = splat_tokens(0)
        for entry in range(row, row + n):
            total = total + row_vector(grad, top + entry)
        for entry in range(row, row + n):
            store(grad, top + entry, 0, row_vector(grad, top + entry) - row_vector(row_softmax, entry) * total)


@helper
def gather(out: Matrix, top: int, tensor: int, size: int, first: int, count: int) -> None:
    """Transpose a tile of `tensor`, which has `size` values a token, into `out` from row `top` on.

    The columns past `count` get zeros.
    """
    rows = matrix(tensor + 4 * first * size, count, size)
    for t in range(TILE):
        for k in range(size):
            out[top + k, t] = rows[t, k] if t < count else 0


@helper
def scatter(tensor: int, size: int, first: int, count: int, columns: Matrix, top: int) -> None:
    """Transpose `size` rows of `columns`, from row `top` on, into a tile of `tensor`. It reverses `gather`."""
    rows = matrix(tensor + 4 * first * size, count, size)
    for t in range(count):
        for k in range(size):
            rows[t, k] = columns[top + k, t]
