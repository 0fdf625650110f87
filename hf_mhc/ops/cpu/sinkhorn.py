"""Sinkhorn's iteration and its gradient, with tokens along the vector axis: a block is `[n * n, BLOCK]`."""

import numpy as np

from hf_mhc.ops.cpu.algebra import Matrix
from hf_mhc.ops.cpu.jobs import Record, claim, helper
from hf_mhc.ops.cpu.tiles import matrix, scratch

BLOCK = 32


@helper
def normalise_gates(job: Record, start: int, stop: int) -> None:
    """Replace the logits in these tokens' gates by their matrices."""
    n, gates = job.n, matrix(job.gates, job.tokens, job.gate_count)
    block, sums = scratch(n * n, BLOCK), scratch(n, BLOCK)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        _gather(block, gates[first : first + count], 2 * n)
        _log_rows(block, n, count)
        _softmax_columns(block, n, count)
        for half_round in range(2, 2 * job.iters):
            _normalise(block, sums, n, half_round)
        _scatter(gates[first : first + count], 2 * n, block)


def backward(job: Record) -> None:
    n, size = job.n, job.n * job.n
    logits, grads = matrix(job.mixing_logits, job.tokens, size), matrix(job.grad, job.tokens, size)
    log_rows, block, grad = scratch(size, BLOCK), scratch(size, BLOCK), scratch(size, BLOCK)
    sums, inner = scratch(2 * job.iters * n, BLOCK), np.empty(BLOCK, np.float32)
    for _ in range(job.parts):
        _, start, stop = claim(job)
        for first in range(start, stop, BLOCK):
            count = min(BLOCK, stop - first)
            _gather(log_rows, logits[first : first + count], np.intp(0))
            _gather(grad, grads[first : first + count], np.intp(0))
            _log_rows(log_rows, n, count)
            for entry in range(size):
                for t in range(BLOCK):
                    block[entry, t] = log_rows[entry, t]
            _softmax_columns(block, n, count)
            for half_round in range(2, 2 * job.iters):
                _normalise(block, sums[half_round * n :], n, half_round)

            # Each division is undone by a multiplication, so only the sums were kept.
            for half_round in range(2 * job.iters - 1, 0, -1):
                between, within = _strides(n, half_round)
                for line in range(n):
                    inner[:] = 0
                    for k in range(n):
                        g, m = grad[line * between + k * within], block[line * between + k * within]
                        for t in range(BLOCK):
                            inner[t] += g[t] * m[t]
                    divisor = sums[half_round * n + line]
                    for k in range(n):
                        g, m = grad[line * between + k * within], block[line * between + k * within]
                        if half_round == 1:
                            for t in range(BLOCK):
                                g[t] = (g[t] - inner[t]) * m[t]
                        else:
                            for t in range(BLOCK):
                                g[t] = (g[t] - inner[t]) / divisor[t]
                                m[t] *= divisor[t]
            _log_rows_backward(grad, log_rows, n, count)
            _scatter(matrix(job.grad_logits, job.tokens, size)[first : first + count], np.intp(0), grad)


@helper
def _strides(n: int, half_round: int) -> tuple[int, int]:
    """Between the lines that a half round normalises, and within one. Even half rounds take the rows."""
    return (1, n) if half_round % 2 else (n, 1)


@helper
def _normalise(block: Matrix, sums: Matrix, n: int, half_round: int) -> None:
    between, within = _strides(n, half_round)
    for line in range(n):
        total = sums[line]
        total[:] = 0
        for k in range(n):
            entry = block[line * between + k * within]
            for t in range(BLOCK):
                total[t] += entry[t]
        for k in range(n):
            entry = block[line * between + k * within]
            for t in range(BLOCK):
                entry[t] /= total[t]


@helper
def _log_rows(block: Matrix, n: int, count: int) -> None:
    for t in range(count):
        for row in range(0, n * n, n):
            largest, total = block[row, t], np.float32(0)
            for entry in range(row, row + n):
                largest = max(largest, block[entry, t])
            for entry in range(row, row + n):
                block[entry, t] -= largest
                total += np.exp(block[entry, t])
            shift = np.log(total)
            for entry in range(row, row + n):
                block[entry, t] -= shift


@helper
def _log_rows_backward(grad: Matrix, log_rows: Matrix, n: int, count: int) -> None:
    for t in range(count):
        for row in range(0, n * n, n):
            total = np.float32(0)
            for entry in range(row, row + n):
                total += grad[entry, t]
            for entry in range(row, row + n):
                grad[entry, t] -= np.exp(log_rows[entry, t]) * total


@helper
def _softmax_columns(block: Matrix, n: int, count: int) -> None:
    for t in range(count):
        for column in range(n):
            largest, total = block[column, t], np.float32(0)
            for k in range(n):
                largest = max(largest, block[k * n + column, t])
            for k in range(n):
                block[k * n + column, t] = np.exp(block[k * n + column, t] - largest)
                total += block[k * n + column, t]
            for k in range(n):
                block[k * n + column, t] /= total


@helper
def _gather(block: Matrix, rows: Matrix, first: int) -> None:
    for entry in range(len(block)):
        for t in range(BLOCK):
            block[entry, t] = rows[t, first + entry] if t < len(rows) else 1


@helper
def _scatter(rows: Matrix, first: int, block: Matrix) -> None:
    for t in range(len(rows)):
        for entry in range(len(block)):
            rows[t, first + entry] = block[entry, t]
