"""The backward kernels. Each thread runs one until no part of the job is left."""

import numpy as np

from hf_mhc.ops.cpu.algebra import Matrix, add_multiple, combine, dot, dots
from hf_mhc.ops.cpu.jobs import Record, claim, helper, matrix
from hf_mhc.ops.cpu.tiles import TILE, fetch, fetch_source, put, reshaped, scratch, subtract_first


def write_backward(job: Record) -> None:
    grad, work = scratch(job.n, job.width), scratch(1, job.width)
    for _ in range(job.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            fetch(job, grad, job.grad, token)
            _to_update(job, token, grad, work)


def gate_gradients(job: Record) -> None:
    n, width, out = job.n, job.width, matrix(job.grad_gates, job.tokens, job.gate_count)
    x, work, weights = scratch(n, width), scratch(n + 1, width), scratch(n, n + 1)
    for _ in range(job.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            fetch_source(job, x, token, work, weights)
            fetch(job, work[:1], job.grad_hidden, token)
            dots(out[token:], np.intp(0), work[:1], x)
            if job.gate_count > 2 * n:
                fetch(job, work[:n], job.grad, token)
                by_mix = matrix(job.grad_gates + 4 * (token * job.gate_count + 2 * n), n, n)
                if job.unit_sums:
                    subtract_first(x)
                dots(by_mix, np.intp(0), x, work[:n])
                if job.unit_sums:
                    by_mix[0] = 0


def read_backward(job: Record) -> None:
    n, width, size = job.n, job.width, 2 * job.n + job.logits
    by_projection = matrix(job.grad_projection, job.tokens, size + 1)
    tile, by_tile, transposed = scratch(TILE, n * width), scratch(TILE, n * width), scratch(size, TILE)
    work, weights = scratch(n + 1, width), scratch(n, n + 1)
    for _ in range(job.parts):
        part, start, stop = claim(job)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            for t in range(count):
                if job.phi:
                    fetch_source(job, reshaped(tile, t, n, width), first + t, work, weights)
                if job.grad_streams:
                    _through_gates(job, first + t, reshaped(by_tile, t, n, width), work, weights)
                    if job.phi:
                        add_multiple(by_tile[t], by_projection[first + t, size], tile[t])
            if job.grad_phi:
                for k in range(size):
                    for t in range(count):
                        transposed[k, t] = by_projection[first + t, k]
                # Each part sums into a matrix of its own.
                by_phi = matrix(job.grad_phi + 4 * part * size * n * width, size, n * width)
                combine(by_phi, transposed, np.intp(0), tile[:count], np.bool_(True))
            if not job.grad_streams:
                continue
            if job.phi:
                rows, factors = by_tile[:count], by_projection[first:]
                combine(rows, factors, np.intp(0), matrix(job.phi, 2 * n, n * width), np.bool_(True))
                combine(rows, factors, 2 * n, matrix(job.phi_res, job.logits, n * width), np.bool_(True))
            for t in range(count):
                put(job, job.grad_streams, first + t, by_tile[t : t + 1])
                if job.update:
                    _to_update(job, first + t, reshaped(by_tile, t, n, width), work[:1])


@helper
def _through_gates(job: Record, token: int, out: Matrix, work: Matrix, weights: Matrix) -> None:
    """`M @ grad + outer(pre, grad_hidden)`."""
    n, gates = job.n, matrix(job.gates, job.tokens, job.gate_count)[token]
    fetch(job, work[n:], job.grad_hidden, token)
    if job.gate_count == 2 * n:
        fetch(job, out, job.grad, token)
        for j in range(n):
            add_multiple(out[j], gates[j], work[n])
        return
    fetch(job, work[:n], job.grad, token)
    for j in range(n):
        for i in range(n):
            weights[j, i] = gates[2 * n + j * n + i]
        weights[j, n] = gates[j]
    combine(out, weights, np.intp(0), work, np.bool_(False))


@helper
def _to_update(job: Record, token: int, grad: Matrix, row: Matrix) -> None:
    """From the gradient of one token's written streams, those of its update and its `post`."""
    n, by_gates = job.n, matrix(job.grad_earlier, job.tokens, job.gate_count)[token]
    fetch(job, row, job.update, token)
    for i in range(n):
        by_gates[n + i] = dot(grad[i], row[0])
    combine(row, matrix(job.earlier, job.tokens, job.gate_count)[token:], n, grad, np.bool_(False))
    put(job, job.grad_update, token, row)
