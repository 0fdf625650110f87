"""Bring a tile of tokens into scratch space.

A row there is vec(X), with each stream padded with zeros to whole vectors, so that no inner loop has a tail.
"""

from hf_mhc.kernels.cpu.algebra import Upcoming
from hf_mhc.kernels.cpu.compiler import allocating_helper, helper, inlined, inlined_by_numba
from hf_mhc.kernels.cpu.jobs import Job
from hf_mhc.kernels.cpu.memory import Matrix, Rows, fetch, matrix, padded, registers, round_to_bf16, scratch
from hf_mhc.kernels.cpu.vectors import LANES, SPAN, TILE, Vector, element, fma, load, splat, store


@inlined
def pitch(job: Job) -> int:
    """Return the distance from one stream to the next within a row of scratch space."""
    return padded(job.size.width, SPAN)


@inlined
def as_streams(job: Job, address: int) -> Rows:
    return Rows(address, job.size.width, job.size.is_bf16, job.size.n)


@inlined
def as_hidden(job: Job, address: int) -> Rows:
    return Rows(address, job.size.width, job.size.is_bf16, 1)


@inlined
def as_update(job: Job, address: int) -> Rows:
    """Describe the first update or its gradient, which may be in bf16 beside streams in fp32."""
    return Rows(address, job.size.width, job.size.is_bf16 | job.size.has_bf16_update, 1)


@inlined
def as_second_update(job: Job, address: int) -> Rows:
    return Rows(address, job.size.width, job.size.is_bf16 | job.size.has_bf16_second_update, 1)


@inlined
def next_tile(job: Job, address: int, first: int) -> Upcoming:
    """Return the addresses of the tile of streams after the one that begins at token `first`."""
    row = job.size.n * job.size.width * (2 if job.size.is_bf16 else 4)
    return Upcoming(address + (first + TILE) * row, address + min(first + 2 * TILE, job.size.tokens) * row)


@allocating_helper
def flat_rows(job: Job, count: int, block: int = 4) -> Matrix:
    """Allocate scratch space for `count` rows of vec(X). The caller must fill a row before it reads it."""
    # An extra cache line in each row keeps a column's entries from competing for the same sets of the cache.
    return scratch(count, job.size.n * pitch(job) + LANES, block, count)


@helper
def load_source(job: Job, token: int, x: Matrix, row: int) -> None:
    """Load one token's streams into a row of `x`, and apply the source's pending write on the way."""
    vectors, spare = registers(), registers()
    step = pitch(job)
    streams, update = as_streams(job, job.source.streams), as_update(job, job.source.update)
    gates = gates_of(job, job.source.gates, job.size.gate_count, token)
    unit_sums = job.formula.unit_sums
    for c in range(0, job.size.width, SPAN):
        fetch_streams(job, streams, token, c, vectors)
        if update.address:
            apply_write(job, vectors, spare, gates, unit_sums, fetch(update, token, c))
            round_as_stored(job, vectors)
        for j in range(job.size.n):
            store(x, row, j * step + c, load(vectors, j, 0))


@inlined_by_numba
def gates_of(job: Job, address: int, count: int, token: int) -> Matrix:
    """Return one token's gates as the rows `pre`, `post` and, if the streams mix, the transpose of H_res."""
    return matrix(address + 4 * token * count, count // job.size.n, job.size.n)


@inlined
def fetch_streams(job: Job, streams: Rows, token: int, c: int, out: Matrix) -> None:
    """Load one vector of each of a token's streams, from channel `c` on."""
    for j in range(job.size.n):
        store(out, j, 0, fetch(streams, token * job.size.n + j, c))


@inlined
def apply_write(job: Job, x: Matrix, spare: Matrix, gates: Matrix, unit_sums: bool, update: Vector) -> None:
    """Replace one vector of each stream by that of `H_res @ X + outer(post, update)`."""
    n = job.size.n
    if len(gates) > 2:
        # Where the weights sum to 1, any offset cancels. With a stream as the offset, equal streams stay bit-identical.
        origin = load(x, 0, 0) if unit_sums else splat(0)
        for j in range(n):
            store(spare, j, 0, load(x, j, 0) - origin)
        for i in range(n):
            values = origin
            for j in range(n):
                values = fma(element(gates, 2 + j, i), load(spare, j, 0), values)
            store(x, i, 0, values)
    for i in range(n):
        store(x, i, 0, fma(element(gates, 1, i), update, load(x, i, 0)))


@inlined
def round_as_stored(job: Job, x: Matrix) -> None:
    """Round to the streams' dtype, so that a write on the fly is bit-identical to one that went through memory."""
    if job.size.is_bf16:
        for j in range(job.size.n):
            store(x, j, 0, round_to_bf16(load(x, j, 0)))
