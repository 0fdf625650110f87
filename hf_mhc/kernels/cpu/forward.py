"""The forward kernels. Each thread runs one until no part of the job is left."""

import numpy as np

from hf_mhc.kernels.cpu.algebra import Matrix, combine, dot, dots
from hf_mhc.kernels.cpu.jobs import Record, claim, helper, matrix
from hf_mhc.kernels.cpu.sinkhorn import normalise_gates
from hf_mhc.kernels.cpu.tiles import TILE, fetch_source, mixing_weights, put, reshaped, scratch
from hf_mhc.kernels.cpu.vectors import SPAN


def write(job: Record) -> None:
    nowhere, weights = matrix(0, 0, 0), mixing_weights(job.n)
    for _ in range(job.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            fetch_source(job, nowhere, token, weights)


def read(job: Record) -> None:
    n, width, gates = job.n, job.width, matrix(job.gates, job.tokens, job.gate_count)
    tile, raw = scratch(min(TILE, job.tokens), n * width), scratch(min(TILE, job.tokens), 2 * n + job.logits)
    row, weights = scratch(1, width), mixing_weights(n)
    for _ in range(job.parts):
        _, start, stop = claim(job)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            for t in range(count):
                fetch_source(job, reshaped(tile, t, n, width), first + t, weights)
            if job.phi:
                dots(raw, np.intp(0), tile[:count], matrix(job.phi, 2 * n, n * width))
                dots(raw, 2 * n, tile[:count], matrix(job.phi_res, job.logits, n * width))
            for t in range(count):
                _set_gates(job, first + t, tile[t], raw[t])
                combine(row, gates[first + t :], np.intp(0), reshaped(tile, t, n, width), np.bool_(False))
                put(job, job.hidden, first + t, row)
        if job.iters and job.logits:
            normalise_gates(job, start, stop, scratch(n * n, SPAN), scratch(n, SPAN))


@helper
def _set_gates(job: Record, token: int, flat: Matrix, z: Matrix) -> None:
    """From the token's raw projection in `z`: `pre`, `post`, and for Sinkhorn the mixing logits."""
    n, gates = job.n, matrix(job.gates, job.tokens, job.gate_count)[token]
    if job.phi:
        inverse_rms = np.float32(1 / np.sqrt(dot(flat, flat) / len(flat) + job.eps))
        for k in range(len(z)):
            z[k] *= inverse_rms
        if job.projection:
            kept = matrix(job.projection, job.tokens, len(z) + 1)[token]
            for k in range(len(z)):
                kept[k] = z[k]
            kept[len(z)] = inverse_rms
        for k in range(len(z)):
            z[k] *= matrix(job.alpha, 1, 2)[0, k // n] if k < 2 * n else matrix(job.alpha_res, 1, 1)[0, 0]
    else:
        z[:] = 0
    bias, bias_res = matrix(job.bias, 1, 2 * n)[0], matrix(job.bias_res, 1, job.logits)[0]
    for k in range(2 * n):
        gates[k] = np.float32(1 + k // n) / (np.float32(1) + np.exp(-(z[k] + bias[k])))
    if n == 1:
        gates[0] = 1
    for k in range(job.gate_count - 2 * n):
        gates[2 * n + k] = z[2 * n + k] + bias_res[k] if job.iters else 0
