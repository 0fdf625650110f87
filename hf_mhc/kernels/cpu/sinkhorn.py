"""Sinkhorn's iteration and its gradient, with tokens along the vector axis: a block is `[n * n, SPAN]`."""

import numpy as np

from hf_mhc.kernels.cpu.algebra import Matrix
from hf_mhc.kernels.cpu.jobs import Record, claim, helper, matrix
from hf_mhc.kernels.cpu.tiles import scratch
from hf_mhc.kernels.cpu.vectors import SPAN, fma, load, splat, store


@helper
def normalise_gates(job: Record, start: int, stop: int, block: Matrix, sums: Matrix) -> None:
    """Replace the logits in these tokens' gates by their matrices."""
    n, gates = job.n, matrix(job.gates, job.tokens, job.gate_count)
    for first in range(start, stop, SPAN):
        rows = gates[first : min(first + SPAN, stop)]
        _gather(block, rows, 2 * n)
        _first_round(block, block, n, len(rows))
        for half_round in range(2, 2 * job.iters):
            _normalise(block, sums, n, half_round)
        _scatter(rows, 2 * n, block)


def backward(job: Record) -> None:
    n, size = job.n, job.n * job.n
    by_rows, block, grad = scratch(size, SPAN), scratch(size, SPAN), scratch(size, SPAN)
    sums = scratch(2 * job.iters * n, SPAN)
    for _ in range(job.parts):
        _, start, stop = claim(job)
        for first in range(start, stop, SPAN):
            last = min(first + SPAN, stop)
            _gather(block, matrix(job.mixing_logits, job.tokens, size)[first:last], np.intp(0))
            _gather(grad, matrix(job.grad, job.tokens, size)[first:last], np.intp(0))
            _first_round(block, by_rows, n, last - first)
            for half_round in range(2, 2 * job.iters):
                _normalise(block, sums[half_round * n :], n, half_round)
            for half_round in range(2 * job.iters - 1, 0, -1):
                _undo(block, sums[half_round * n :], grad, n, half_round)
            _undo_log_rows(by_rows, grad, n)
            _scatter(matrix(job.grad_logits, job.tokens, size)[first:last], np.intp(0), grad)


@helper
def _first_round(block: Matrix, by_rows: Matrix, n: int, count: int) -> None:
    """In the log domain, where no column can underflow. `by_rows` gets the matrix after the rows' half."""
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
        for column in range(n):
            largest, total = block[column, t], np.float32(0)
            for k in range(n):
                largest = max(largest, block[k * n + column, t])
            scale = np.exp(largest)
            for k in range(n):
                value = np.exp(block[k * n + column, t] - largest)
                by_rows[k * n + column, t] = value * scale
                block[k * n + column, t] = value
                total += value
            for k in range(n):
                block[k * n + column, t] /= total


@helper
def _strides(n: int, half_round: int) -> tuple[int, int]:
    """Between the lines that a half round normalises, and within one. Even half rounds take the rows."""
    return (1, n) if half_round % 2 else (n, 1)


@helper
def _normalise(block: Matrix, sums: Matrix, n: int, half_round: int) -> None:
    between, within = _strides(n, half_round)
    for line in range(n):
        total = splat(0)
        for k in range(n):
            total = total + load(block, line * between + k * within, 0)
        store(sums, line, 0, total)
        inverse = splat(1) / total
        for k in range(n):
            entry = line * between + k * within
            store(block, entry, 0, load(block, entry, 0) * inverse)


@helper
def _undo(block: Matrix, sums: Matrix, grad: Matrix, n: int, half_round: int) -> None:
    """Take the gradient back through a half round. Multiplying by its sums restores the matrix before it."""
    between, within = _strides(n, half_round)
    for line in range(n):
        inner, total = splat(0), load(sums, line, 0) if half_round > 1 else splat(1)
        for k in range(n):
            entry = line * between + k * within
            inner = fma(load(grad, entry, 0), load(block, entry, 0), inner)
        inverse = splat(1) / total
        for k in range(n):
            entry = line * between + k * within
            value = load(block, entry, 0)
            # The first round's columns are a softmax.
            store(grad, entry, 0, (load(grad, entry, 0) - inner) * (inverse if half_round > 1 else value))
            store(block, entry, 0, value * total)


@helper
def _undo_log_rows(by_rows: Matrix, grad: Matrix, n: int) -> None:
    for row in range(0, n * n, n):
        total = splat(0)
        for entry in range(row, row + n):
            total = total + load(grad, entry, 0)
        for entry in range(row, row + n):
            store(grad, entry, 0, load(grad, entry, 0) - load(by_rows, entry, 0) * total)


@helper
def _gather(block: Matrix, rows: Matrix, first: int) -> None:
    for entry in range(len(block)):
        for t in range(SPAN):
            block[entry, t] = rows[t, first + entry] if t < len(rows) else 1


@helper
def _scatter(rows: Matrix, first: int, block: Matrix) -> None:
    for t in range(len(rows)):
        for entry in range(len(block)):
            rows[t, first + entry] = block[entry, t]
