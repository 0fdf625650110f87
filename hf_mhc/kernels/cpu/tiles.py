"""Bring a tile of tokens into scratch space.

A row there is vec(X), with each stream padded with zeros to whole vectors, so that no inner loop has a tail.
"""

from hf_mhc.kernels.cpu.algebra import Upcoming
from hf_mhc.kernels.cpu.compiler import allocating_helper, helper, inlined, pasted
from hf_mhc.kernels.cpu.jobs import Job
from hf_mhc.kernels.cpu.memory import Matrix, Rows, fetch, matrix, padded, registers, round_to_bf16, scratch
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
def as_update(job: Job, address: int) -> Rows:
    """Describe the first update or its gradient, which may be in bf16 beside streams in fp32."""
    return Rows(address, job.size.width, job.size.is_bf16 | job.size.has_bf16_update, 1)


@inlined
def as_second_update(job: Job, address: int) -> Rows:
    return Rows(address, job.size.width, job.size.is_bf16 | job.size.has_bf16_second_update, 1)


@inlined
def next_tile(job: Job, address: int, first: int) -> Upcoming:
    row = job.size.n * job.size.width * (2 if job.size.is_bf16 else 4)
    return Upcoming(address + (first + TILE) * row, address + min(first + 2 * TILE, job.size.tokens) * row)


@allocating_helper
def flat_rows(job: Job, count: int, block: int = 4) -> Matrix:
    """Fill each row before its use."""
    # One more cache line a row spreads a column over the cache's sets.
    return scratch(count, job.size.n * pitch(job) + LANES, block, count)


@helper
def load_source(job: Job, token: int, x: Matrix, row: int) -> None:
    """One token's streams after the source's write, into a row of `x`."""
    own, spare, step = registers(), registers(), pitch(job)
    streams, update = as_streams(job, job.source.streams), as_update(job, job.source.update)
    gates, unit_sums = gates_of(job, job.source.gates, job.size.gate_count, token), job.formula.unit_sums
    for c in range(0, job.size.width, SPAN):
        fetch_streams(job, streams, token, c, own)
        if update.address:
            apply_write(job, own, spare, gates, unit_sums, fetch(update, token, c))
            round_as_stored(job, own)
        for j in range(job.size.n):
            store(x, row, j * step + c, load(own, j, 0))


@pasted
def gates_of(job: Job, address: int, count: int, token: int) -> Matrix:
    """The rows `pre`, `post` and, if the streams mix, H_res."""
    return matrix(address + 4 * token * count, count // job.size.n, job.size.n)


@inlined
def fetch_streams(job: Job, streams: Rows, token: int, c: int, out: Matrix) -> None:
    for j in range(job.size.n):
        store(out, j, 0, fetch(streams, token * job.size.n + j, c))


@inlined
def apply_write(job: Job, x: Matrix, spare: Matrix, gates: Matrix, unit_sums: bool, update: Vector) -> None:
    """`H_res @ X + outer(post, update)` on a vector of each stream, in place."""
    n = job.size.n
    if len(gates) > 2:
        # Where the weights sum to 1, any origin cancels. Taking a stream leaves equal streams equal to the bit.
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
    """A write that is applied on the fly gives the bits of one that went through memory."""
    for j in range(job.size.n if job.size.is_bf16 else 0):
        store(x, j, 0, round_to_bf16(load(x, j, 0)))
