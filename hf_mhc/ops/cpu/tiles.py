"""Move a few tokens between their tensors and fp32 scratch space that stays in the cache."""

import numpy as np

from hf_mhc.ops.cpu.algebra import Matrix, add_multiple, combine
from hf_mhc.ops.cpu.jobs import Record, allocating_helper, bf16_matrix, helper, matrix, view_helper
from hf_mhc.ops.cpu.vectors import from_bf16, to_bf16

TILE = 16  # tokens


@view_helper
def reshaped(array: Matrix, first: int, rows: int, columns: int) -> Matrix:
    """The memory of `array` from row `first`, in another shape."""
    return matrix(np.int64(array.ctypes.data) + 4 * first * array.shape[1], rows, columns)


@allocating_helper
def scratch(rows: int, columns: int) -> Matrix:
    """Aligned to a cache line, since a vector that straddles two is slow."""
    memory = np.empty(rows * columns + 16, np.float32)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skip : skip + rows * columns].reshape(rows, columns)


@helper
def fetch(job: Record, out: Matrix, tensor: int, token: int) -> None:
    """Fill `out` with one token of a tensor that has the streams' dtype."""
    size, values = out.size, reshaped(out, 0, 1, out.size)[0]
    if job.is_bf16:
        bits = bf16_matrix(tensor + 2 * token * size, 1, size)[0]
        for index in range(size):
            values[index] = from_bf16(bits[index])
    else:
        stored = matrix(tensor + 4 * token * size, 1, size)[0]
        for index in range(size):
            values[index] = stored[index]


@helper
def put(job: Record, tensor: int, token: int, source: Matrix) -> None:
    """The reverse of `fetch`."""
    size, values = source.size, reshaped(source, 0, 1, source.size)[0]
    if job.is_bf16:
        bits = bf16_matrix(tensor + 2 * token * size, 1, size)[0]
        for index in range(size):
            bits[index] = to_bf16(values[index])
    else:
        stored = matrix(tensor + 4 * token * size, 1, size)[0]
        for index in range(size):
            stored[index] = values[index]


@helper
def fetch_source(job: Record, out: Matrix, token: int, work: Matrix, weights: Matrix) -> None:
    """One token's streams, with any update written. `work` is `[n + 1, C]` and `weights` is `[n, n + 1]`."""
    if not job.update:
        fetch(job, out, job.streams, token)
        return
    apply_write(job, out, token, work, weights)
    if job.is_bf16:
        values = reshaped(out, 0, 1, out.size)[0]
        for index in range(out.size):
            values[index] = from_bf16(to_bf16(values[index]))


@helper
def apply_write(job: Record, out: Matrix, token: int, work: Matrix, weights: Matrix) -> None:
    """`H_res @ X + outer(post, update)`, unrounded. The update stays in `work[n]`."""
    n, gates = job.n, matrix(job.earlier, job.tokens, job.gate_count)[token]
    fetch(job, work[n:], job.update, token)
    if job.gate_count == 2 * n:
        fetch(job, out, job.streams, token)
        for i in range(n):
            add_multiple(out[i], gates[n + i], work[n])
        return
    fetch(job, work[:n], job.streams, token)
    for i in range(n):
        for j in range(n):
            weights[i, j] = gates[2 * n + j * n + i]
        weights[i, n] = gates[n + i]
        if job.unit_sums:
            weights[i, 0] = 1
    if job.unit_sums:
        subtract_first(work[:n])
    combine(out, weights, np.intp(0), work, np.bool_(False))


@helper
def subtract_first(streams: Matrix) -> None:
    """Make the other streams relative to the first."""
    for j in range(1, len(streams)):
        add_multiple(streams[j], np.float32(-1), streams[0])
