"""Move a few tokens between their tensors and fp32 scratch space that stays in the cache."""

from typing import Any

import numpy as np

from hf_mhc.kernels.cpu.algebra import Matrix
from hf_mhc.kernels.cpu.jobs import Record, allocating_helper, helper, inlined, matrix
from hf_mhc.kernels.cpu.storage import load_stored, round_to_bf16, store_stored
from hf_mhc.kernels.cpu.vectors import SPAN, Pack, fma, splat

TILE = 16  # tokens


@inlined
def address(array: Matrix) -> Any:
    return np.int64(array.ctypes.data)


@inlined
def reshaped(array: Matrix, first: int, rows: int, columns: int) -> Matrix:
    """The memory of `array` from row `first`, in another shape."""
    return matrix(address(array) + 4 * first * array.shape[1], rows, columns)


@allocating_helper
def scratch(rows: int, columns: int) -> Matrix:
    """Aligned to a cache line, since a vector that straddles two is slow."""
    memory = np.empty(rows * columns + 16, np.float32)
    skip = -address(memory) % 64 // 4
    return memory[skip : skip + rows * columns].reshape(rows, columns)


@helper
def fetch(job: Record, out: Matrix, tensor: int, token: int) -> None:
    """Fill `out` with one token of a tensor that has the streams' dtype."""
    size, is_bf16 = out.size, job.is_bf16
    for c in range(0, size, SPAN):
        store_stored(address(out), 0, c, size - c, load_stored(tensor, is_bf16, token * size + c, size - c))


@helper
def put(job: Record, tensor: int, token: int, source: Matrix) -> None:
    """The reverse of `fetch`."""
    size, is_bf16 = source.size, job.is_bf16
    for c in range(0, size, SPAN):
        values = load_stored(address(source), 0, c, size - c)
        store_stored(tensor, is_bf16, token * size + c, size - c, round_to_bf16(values) if is_bf16 else values)


@helper
def fetch_source(job: Record, out: Matrix, token: int, weights: Matrix) -> None:
    """One token's streams, with any update written. They also go to `job.written`, if there is one."""
    if not job.update:
        fetch(job, out, job.streams, token)
        return
    n, gates = job.n, matrix(job.earlier, job.tokens, job.gate_count)[token]
    for i in range(n):
        weights[i, n] = gates[n + i]
        for j in range(job.gate_count // n - 2):
            weights[i, j] = gates[2 * n + j * n + i]
    mix(job, out, job.written, job.streams, job.update, token, weights, job.unit_sums, job.is_bf16)


@allocating_helper
def mixing_weights(n: int) -> Matrix:
    """Space for the weights of `mix`, which takes four rows at a time."""
    return np.zeros((n + 3, n + 1), np.float32)


@helper
def mix(
    job: Record, out: Matrix, copy: int, streams: int, extra: int, token: int, weights: Matrix,
    unit_sums: int, rounded: int,
) -> None:  # fmt: skip
    """`weights @ [streams; extra]` for one token, into `out` if it has rows, and into the tensor `copy` if given.

    Without a mixing matrix in the gates, the streams' weights are the identity.
    """
    n, width, is_bf16, mixes = job.n, job.width, job.is_bf16, job.gate_count > 2 * job.n
    first, kept = token * n * width, address(out) if len(out) else 0
    for c in range(0, width, SPAN):
        left = width - c
        # Where the weights sum to 1, any origin cancels. Taking a stream leaves equal streams equal to the bit.
        origin = load_stored(streams, is_bf16, first + c, left) if unit_sums else splat(0)
        for i in range(0, n, 4):
            s0 = s1 = s2 = s3 = origin
            if mixes:
                for j in range(unit_sums, n):
                    row, at = load_stored(streams, is_bf16, first + j * width + c, left) - origin, np.uintp(j)
                    s0, s1, s2, s3 = _add_row(weights, i, at, row, s0, s1, s2, s3)
            else:
                s0 = load_stored(streams, is_bf16, first + i * width + c, left)
                s1 = load_stored(streams, is_bf16, first + min(i + 1, n - 1) * width + c, left)
                s2 = load_stored(streams, is_bf16, first + min(i + 2, n - 1) * width + c, left)
                s3 = load_stored(streams, is_bf16, first + min(i + 3, n - 1) * width + c, left)
            row = load_stored(extra, is_bf16, token * width + c, left)
            s0, s1, s2, s3 = _add_row(weights, i, np.uintp(n), row, s0, s1, s2, s3)
            for at_row in range(i, min(i + 4, n)):
                values = round_to_bf16(s0) if rounded else s0
                if kept:
                    store_stored(kept, 0, at_row * width + c, left, values)
                if copy:
                    store_stored(copy, is_bf16, first + at_row * width + c, left, values)
                s0, s1, s2 = s1, s2, s3


@inlined
def _add_row(weights: Matrix, i: int, j: int, row: Pack, s0: Pack, s1: Pack, s2: Pack, s3: Pack) -> tuple[Pack, ...]:
    return (
        fma(splat(weights[i, j]), row, s0),
        fma(splat(weights[i + 1, j]), row, s1),
        fma(splat(weights[i + 2, j]), row, s2),
        fma(splat(weights[i + 3, j]), row, s3),
    )
