"""From projections to gates and back, for a tile of tokens at once. Each matrix has a column for each token."""

import numpy as np

from hf_mhc.kernels.cpu.compiler import helper, inlined
from hf_mhc.kernels.cpu.jobs import Job
from hf_mhc.kernels.cpu.memory import Matrix, matrix
from hf_mhc.kernels.cpu.vectors import TILE, Vector, exp, fma, load_tokens, maximum, splat_tokens, store


@inlined
def get(values: Matrix, row: int) -> Vector:
    return load_tokens(values, row, 0)


@inlined
def alpha_of(job: Job, k: int) -> np.float32:
    n = job.size.n
    if not job.weights.alpha:
        return np.float32(0)
    if k < 2 * n:
        return matrix(job.weights.alpha, 1, 2)[0, k // n]
    # Later reads apply their own.
    return matrix(job.weights.alpha_res, 1, 1)[0, 0] if job.weights.alpha_res else np.float32(1)


@inlined
def own_logits(job: Job) -> int:
    return 2 * job.size.n + (job.size.logits if job.weights.bias_res else 0)


@inlined
def own_gates(job: Job) -> int:
    return job.size.n * (job.size.n + 2 if job.weights.bias_res else 2)


@helper
def set_logits(job: Job, projection: Matrix, logits: Matrix) -> None:
    n = job.size.n
    bias, bias_res = matrix(job.weights.bias, 1, 2 * n), matrix(job.weights.bias_res, 1, job.size.logits)
    for k in range(own_logits(job)):
        store(
            logits, k, 0, fma(alpha_of(job, k), get(projection, k), bias[0, k] if k < 2 * n else bias_res[0, k - 2 * n])
        )


@inlined
def sigmoid(z: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - z))


@helper
def sinkhorn(job: Job, block: Matrix, row_softmax: Matrix, sums: Matrix) -> None:
    """Replace the logits, rows 2n on of `block`, by the matrix.

    `row_softmax` gets the rows' softmax. `sums` gets each half round's sums, if it has room for more than one's.
    """
    n, eps, top = job.size.n, job.formula.sinkhorn_eps, 2 * job.size.n
    for row in range(0, n * n, n):
        largest, total = get(block, top + row), splat_tokens(0)
        for entry in range(row, row + n):
            largest = maximum(largest, get(block, top + entry))
        for entry in range(row, row + n):
            store(block, top + entry, 0, get(block, top + entry) - largest)
            store(row_softmax, entry, 0, exp(get(block, top + entry)))
            total = total + get(row_softmax, entry)
        store(sums, row // n, 0, total)
        for entry in range(row, row + n):
            store(row_softmax, entry, 0, get(row_softmax, entry) / total)
    for column in range(n):
        largest = get(block, top + column)
        for k in range(n):
            largest = maximum(largest, get(block, top + k * n + column))
        for k in range(n):
            entry = k * n + column
            # Without an epsilon a whole column could underflow. Its scale cancels in the next half round.
            value = get(row_softmax, entry) + eps if eps else exp(get(block, top + entry) - largest) / get(sums, k)
            store(block, top + entry, 0, value)
    step = n if len(sums) >= 2 * job.formula.iters * n else 0
    _normalise(n, block, sums, step, 1, n, eps)
    for half_round in range(2, 2 * job.formula.iters, 2):
        _normalise(n, block, sums, half_round * step, n, 1, eps)
        _normalise(n, block, sums, (half_round + 1) * step, 1, n, eps)


@inlined
def _normalise(n: int, block: Matrix, sums: Matrix, at: int, between: int, within: int, eps: float) -> None:
    """The rows or the columns, by the strides between those lines and within one."""
    for line in range(n):
        first, total = 2 * n + line * between, splat_tokens(eps)
        for k in range(n):
            total = total + get(block, first + k * within)
        store(sums, at + line, 0, total)
        inverse = 1.0 / total
        for k in range(n):
            store(block, first + k * within, 0, get(block, first + k * within) * inverse)


@inlined
def _undo(n: int, block: Matrix, sums: Matrix, at: int, between: int, within: int, grad: Matrix) -> None:
    """Multiplying by a half round's sums restores the matrix before it."""
    for line in range(n):
        first, inner, total = 2 * n + line * between, splat_tokens(0), get(sums, at + line)
        for k in range(n):
            inner = fma(get(grad, first + k * within), get(block, first + k * within), inner)
        inverse = 1.0 / total
        for k in range(n):
            entry = first + k * within
            store(grad, entry, 0, (get(grad, entry) - inner) * inverse)
            store(block, entry, 0, get(block, entry) * total)


@helper
def sinkhorn_backward(job: Job, block: Matrix, row_softmax: Matrix, sums: Matrix, grad: Matrix) -> None:
    """Take `grad` back through `sinkhorn`."""
    n, top = job.size.n, 2 * job.size.n
    for half_round in range(2 * job.formula.iters - 1, 1, -2):
        _undo(n, block, sums, half_round * n, 1, n, grad)
        _undo(n, block, sums, (half_round - 1) * n, n, 1, grad)
    _undo(n, block, sums, n, 1, n, grad)
    for entry in range(n * n):  # On to the logarithm of the rows' softmax.
        factor = get(row_softmax, entry) if job.formula.sinkhorn_eps else get(block, top + entry)
        store(grad, top + entry, 0, get(grad, top + entry) * factor)
    for row in range(0, n * n, n):
        total = splat_tokens(0)
        for entry in range(row, row + n):
            total = total + get(grad, top + entry)
        for entry in range(row, row + n):
            store(grad, top + entry, 0, get(grad, top + entry) - get(row_softmax, entry) * total)


@helper
def gather(out: Matrix, top: int, tensor: int, size: int, first: int, count: int) -> None:
    """From rows of `size` values a token, into columns from row `top`. Tokens past `count` get zeros."""
    rows = matrix(tensor + 4 * first * size, count, size)
    for t in range(TILE):
        for k in range(size):
            out[top + k, t] = rows[t, k] if t < count else 0


@helper
def scatter(tensor: int, size: int, first: int, count: int, columns: Matrix, top: int) -> None:
    rows = matrix(tensor + 4 * first * size, count, size)
    for t in range(count):
        for k in range(size):
            rows[t, k] = columns[top + k, t]
