"""The forward kernels. Each thread runs one until no part of the job is left."""

from hf_mhc.kernels.cpu.algebra import dots
from hf_mhc.kernels.cpu.compiler import helper
from hf_mhc.kernels.cpu.gates import count_gates, gather, row_vector, scatter, set_logits, sigmoid, sinkhorn
from hf_mhc.kernels.cpu.jobs import Job, claim
from hf_mhc.kernels.cpu.memory import Matrix, fetch, put, registers, scratch
from hf_mhc.kernels.cpu.phi import pack_phi, packed_rows, phi_row, unpack_logits
from hf_mhc.kernels.cpu.tiles import (
    apply_write,
    as_hidden,
    as_second_update,
    as_streams,
    as_update,
    fetch_streams,
    flat_rows,
    gates_of,
    load_source,
    next_tile,
    pitch,
    round_as_stored,
)
from hf_mhc.kernels.cpu.vectors import SPAN, TILE, element, fma, load, root, splat, splat_tokens, store, total

# For fewer tokens than this, copying `phi` into scratch space costs more than it saves.
_LEAST_TOKENS_TO_PACK = 4


def write(job: Job) -> None:
    """Apply up to two writes to the streams, and store the result at `job.out`."""
    size, source = job.size, job.source
    unit_sums = job.formula.unit_sums
    x, spare = registers(), registers()
    streams, out = as_streams(job, source.streams), as_streams(job, job.out)
    update, second_update = as_update(job, source.update), as_second_update(job, source.second_update)
    for _ in range(size.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            gates = gates_of(job, source.gates, size.gate_count, token)
            second_gates = gates_of(job, source.second_gates, size.second_gate_count, token)
            for c in range(0, streams.width, SPAN):
                fetch_streams(job, streams, token, c, x)
                if update.address:
                    apply_write(job, x, spare, gates, unit_sums, fetch(update, token, c))
                if second_update.address:
                    round_as_stored(job, x)
                    apply_write(job, x, spare, second_gates, unit_sums, fetch(second_update, token, c))
                for j in range(size.n):
                    put(out, token * size.n + j, c, load(x, j, 0))


def read(job: Job) -> None:
    """Apply any pending write on the fly, and store the sublayer's input and the gates."""
    n = job.size.n
    rows = 2 * n + job.size.logits
    gate_count = count_gates(job)
    packs_phi = job.weights.phi != 0 and job.size.tokens >= _LEAST_TOKENS_TO_PACK
    x = flat_rows(job, min(TILE, job.size.tokens), 4 if packs_phi else 1)
    phi = flat_rows(job, packed_rows(job) if packs_phi else 0)
    projection, gates = scratch(rows + 1, TILE), scratch(max(rows, gate_count), TILE)
    row_softmax, sums = scratch(n * n, TILE), scratch(n, TILE)
    if packs_phi:
        pack_phi(job, phi)
    for _ in range(job.size.parts):
        _, start, stop = claim(job)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            for t in range(count):
                load_source(job, first + t, x, t)
            if packs_phi:
                upcoming = next_tile(job, job.source.streams, first)
                dots(projection, x, count, phi, packed_rows(job), n * pitch(job), upcoming)
                unpack_logits(job, projection)
            elif job.weights.phi:
                _project_few(job, projection, x, count)
            if job.weights.phi:
                _normalise(job, projection, x, count)
            elif job.weights.projected:
                gather(projection, 0, job.weights.projected, rows, first, count)
            if job.reading.projection:
                scatter(job.reading.projection, rows + 1, first, count, projection, 0)
            if job.reading.later:
                scatter(job.reading.later, job.size.logits, first, count, projection, 2 * n)
            set_logits(job, projection, gates)
            _apply_sigmoids(job, gates)
            if job.formula.iters and job.size.logits:
                sinkhorn(job, gates, row_softmax, sums)
            scatter(job.reading.gates, gate_count, first, count, gates, 0)
            _put_hidden(job, gates, x, first, count)


@helper
def _project_few(job: Job, projection: Matrix, x: Matrix, count: int) -> None:
    """Multiply a few tokens by `phi` without packing it first.

    `phi` then comes from main memory, which delivers four rows at once faster than one after another.
    """
    rows = 2 * job.size.n + job.size.logits
    step = pitch(job)
    for k in range(0, rows, 4):
        p0, p1 = phi_row(job, job.weights, k, 0), phi_row(job, job.weights, min(k + 1, rows - 1), 0)
        p2 = phi_row(job, job.weights, min(k + 2, rows - 1), 0)
        p3 = phi_row(job, job.weights, min(k + 3, rows - 1), 0)
        for t in range(count):
            s0 = s1 = s2 = s3 = splat(0)
            for j in range(job.size.n):
                for c in range(0, job.size.width, SPAN):
                    values = load(x, t, j * step + c)
                    s0, s1 = fma(fetch(p0, j, c), values, s0), fma(fetch(p1, j, c), values, s1)
                    s2, s3 = fma(fetch(p2, j, c), values, s2), fma(fetch(p3, j, c), values, s3)
            projection[k, t], projection[k + 1, t] = total(s0), total(s1)
            projection[k + 2, t], projection[k + 3, t] = total(s2), total(s3)


@helper
def _normalise(job: Job, projection: Matrix, x: Matrix, count: int) -> None:
    """Divide the projection by each token's RMS, and store the inverse of the RMS in the last row."""
    n = job.size.n
    last = 2 * n + job.size.logits
    step = pitch(job)
    store(projection, last, 0, splat_tokens(1))
    for t in range(count):
        squares = splat(0)
        for c in range(0, step, SPAN):
            channel_squares = splat(0)
            for j in range(n):
                channel_squares = fma(load(x, t, j * step + c), load(x, t, j * step + c), channel_squares)
            squares = squares + channel_squares
        projection[last, t] = total(squares)
    inverse_rms = 1.0 / root(row_vector(projection, last) / (n * job.size.width) + job.formula.eps)
    store(projection, last, 0, inverse_rms)
    for k in range(last):
        store(projection, k, 0, row_vector(projection, k) * inverse_rms)


@helper
def _apply_sigmoids(job: Job, gates: Matrix) -> None:
    """Replace the logits of `pre` and `post` by those gates."""
    n, formula = job.size.n, job.formula
    for j in range(n):
        store(gates, j, 0, splat_tokens(1) if formula.reads_whole else sigmoid(row_vector(gates, j)) + formula.pre_eps)
        store(gates, n + j, 0, fma(formula.post_scale, sigmoid(row_vector(gates, n + j)), formula.post_eps))


@helper
def _put_hidden(job: Job, gates: Matrix, x: Matrix, first: int, count: int) -> None:
    """Store the sublayer's input `pre @ X` for a tile of tokens."""
    hidden = as_hidden(job, job.reading.hidden)
    step = pitch(job)
    for t in range(count):
        for c in range(0, hidden.width, SPAN):
            values = splat(0)
            for j in range(job.size.n):
                values = fma(element(gates, j, t), load(x, t, j * step + c), values)
            put(hidden, first + t, c, values)
