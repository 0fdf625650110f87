"""The backward kernels. Each thread runs one until no part of the job is left."""

import numpy as np

from hf_mhc.kernels.cpu.algebra import Matrix, add_multiple, combine, dot, dots
from hf_mhc.kernels.cpu.jobs import Record, claim, helper, matrix
from hf_mhc.kernels.cpu.tiles import TILE, fetch, fetch_source, mix, mixing_weights, put, reshaped, scratch


def write_backward(job: Record) -> None:
    grad, work = scratch(job.n, job.width), scratch(1, job.width)
    for _ in range(job.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            fetch(job, grad, job.grad, token)
            _to_update(job, token, grad, work)


def gate_gradients(job: Record) -> None:
    n, width, out = job.n, job.width, matrix(job.grad_gates, job.tokens, job.gate_count)
    x, work, weights = scratch(n, width), scratch(n, width), mixing_weights(n)
    for _ in range(job.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            fetch_source(job, x, token, weights)
            fetch(job, work[:1], job.grad_hidden, token)
            dots(out[token:], np.intp(0), work[:1], x)
            if job.gate_count > 2 * n:
                fetch(job, work, job.grad, token)
                by_mix = matrix(job.grad_gates + 4 * (token * job.gate_count + 2 * n), n, n)
                for j in range(1, n if job.unit_sums else 0):
                    add_multiple(x[j], np.float32(-1), x[0])
                dots(by_mix, np.intp(0), x, work)
                if job.unit_sums:
                    by_mix[0] = 0


def read_backward(job: Record) -> None:
    n, width, size = job.n, job.width, 2 * job.n + job.logits
    by_projection = matrix(job.grad_projection, job.tokens, size + 1)
    tile, by_tile, transposed = scratch(TILE, n * width), scratch(TILE, n * width), scratch(size, TILE)
    row, weights = scratch(1, width), mixing_weights(n)
    for _ in range(job.parts):
        part, start, stop = claim(job)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            for t in range(count):
                if job.phi:
                    fetch_source(job, reshaped(tile, t, n, width), first + t, weights)
                if job.grad_streams:
                    _through_gates(job, first + t, reshaped(by_tile, t, n, width), weights)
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
                    _to_update(job, first + t, reshaped(by_tile, t, n, width), row)


@helper
def _through_gates(job: Record, token: int, out: Matrix, weights: Matrix) -> None:
    """`M @ grad + outer(pre, grad_hidden)`."""
    n, gates = job.n, matrix(job.gates, job.tokens, job.gate_count)[token]
    for j in range(n):
        weights[j, n] = gates[j]
        for i in range(job.gate_count // n - 2):
            weights[j, i] = gates[2 * n + j * n + i]
    no = np.int64(0)
    mix(job, out, no, job.grad, job.grad_hidden, token, weights, no, no)


@helper
def _to_update(job: Record, token: int, grad: Matrix, row: Matrix) -> None:
    """From the gradient of one token's written streams, those of its update and its `post`."""
    n, by_gates = job.n, matrix(job.grad_earlier, job.tokens, job.gate_count)[token]
    fetch(job, row, job.update, token)
    for i in range(n):
        by_gates[n + i] = dot(grad[i], row[0])
    combine(row, matrix(job.earlier, job.tokens, job.gate_count)[token:], n, grad, np.bool_(False))
    put(job, job.grad_update, token, row)
