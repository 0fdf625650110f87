"""Bring a tile of tokens, and `phi`, into scratch space.

A row there is vec(X), with each stream padded with zeros to whole vectors, so that no inner loop has a tail.
"""

from hf_mhc.kernels.cpu.algebra import Upcoming
from hf_mhc.kernels.cpu.compiler import allocating_helper, helper, inlined
from hf_mhc.kernels.cpu.jobs import Job
from hf_mhc.kernels.cpu.memory import Matrix, Rows, fetch, matrix, padded, put, round_to_bf16, scratch
from hf_mhc.kernels.cpu.vectors import LANES, SPAN, TILE, Vector, element, fma, load, splat, store


@inlined
def pitch(job: Job) -> int:
    """From one stream to the next, in a row."""
    return padded(job.size.width, SPAN)


@inlined
def as_streams(job: Job, address: int) -> Rows:
    return Rows(address, job.size.width, job.size.is_bf16, job.size.n)


@inlined
def as_hidden(job: Job, address: int) -> Rows:
    return Rows(address, job.size.width, job.size.is_bf16, 1)


@inlined
def next_tile(job: Job, address: int, first: int) -> Upcoming:
    row = job.size.n * job.size.width * (2 if job.size.is_bf16 else 4)
    return Upcoming(address + (first + TILE) * row, address + min(first + 2 * TILE, job.size.tokens) * row)


@allocating_helper
def flat_rows(job: Job, count: int) -> Matrix:
    # One more cache line a row spreads a column over the cache's sets.
    return scratch(count, job.size.n * pitch(job) + LANES)


@inlined
def phi_row(job: Job, weights: Job, k: int) -> Rows:
    """Row k of `phi` stacked on `phi_res`, or of their gradients, as n rows."""
    n, width = job.size.n, job.size.width
    address = weights.phi + 4 * k * n * width if k < 2 * n else weights.phi_res + 4 * (k - 2 * n) * n * width
    return Rows(address, width, 0, 1)


@helper
def load_phi(job: Job, out: Matrix) -> None:
    for k in range(2 * job.size.n + job.size.logits):
        rows = phi_row(job, job.weights, k)
        for j in range(job.size.n):
            for c in range(0, job.size.width, SPAN):
                store(out, k, j * pitch(job) + c, fetch(rows, j, c))


@helper
def load_source(job: Job, token: int, x: Matrix, row: int, spare: Matrix, out: int) -> None:
    """One token's streams after the source's writes: into a row of `x`, or into the tensor `out` if there is one."""
    size, source, n = job.size, job.source, job.size.n
    streams, written, step = as_streams(job, source.streams), as_streams(job, out), SPAN if out else pitch(job)
    gates = matrix(source.gates + 4 * token * size.gate_count, size.gate_count // n, n)
    second_gates = matrix(source.second_gates + 4 * token * size.second_gate_count, size.second_gate_count // n, n)
    for c in range(0, size.width, SPAN):
        at = 0 if out else c
        for j in range(n):
            store(x, row, at + j * step, fetch(streams, token * n + j, c))
        if source.update:
            _write(job, x, row, at, step, gates, fetch(as_hidden(job, source.update), token, c), spare)
        if source.second_update:
            _write(job, x, row, at, step, second_gates, fetch(as_hidden(job, source.second_update), token, c), spare)
        for j in range(n if out else 0):
            put(written, token * n + j, c, load(x, row, j * step))


@inlined
def _write(job: Job, x: Matrix, row: int, at: int, step: int, gates: Matrix, update: Vector, spare: Matrix) -> None:
    """`H_res @ X + outer(post, update)` on SPAN channels, in place. `gates` has the rows `pre`, `post`, H_res."""
    n, mixes, first = job.size.n, len(gates) > 2, job.formula.unit_sums
    # Where the weights sum to 1, any origin cancels. Taking a stream leaves equal streams equal to the bit.
    origin = load(x, row, at) if first else splat(0)
    for j in range(first, n if mixes else 0):
        store(spare, j, 0, load(x, row, at + j * step) - origin)
    for i in range(n):
        values = origin if mixes else load(x, row, at + i * step)
        for j in range(first, n if mixes else 0):
            values = fma(element(gates, 2 + j, i), load(spare, j, 0), values)
        values = fma(element(gates, 1, i), update, values)
        store(x, row, at + i * step, round_to_bf16(values) if job.size.is_bf16 else values)
