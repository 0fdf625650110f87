"""The products with `phi`, blocked for the registers. They are several times faster than BLAS on shapes this thin.

All of their matrices are in scratch space. While the products compute, they prefetch the next tile of tokens.
"""

from typing import NamedTuple

import numpy as np

from hf_mhc.kernels.cpu.compiler import helper, inlined
from hf_mhc.kernels.cpu.memory import Matrix, prefetch
from hf_mhc.kernels.cpu.vectors import (
    GROUP,
    LANES,
    SPAN,
    add_totals,
    element,
    fma,
    load,
    load_down,
    load_repeated,
    splat,
    store,
)

_BLOCK_LENGTH = 1152  # Four rows of this many values stay in the first-level cache.
_LINE = 64  # A cache line has this many bytes.


class Upcoming(NamedTuple):
    """The range of addresses that the kernel will read next."""

    start: int
    stop: int


@inlined
def _prefetch_pace(upcoming: Upcoming, iterations: int, mapped: Matrix) -> tuple[int, int]:
    """Return the first address to prefetch, and how many bytes to advance in each iteration.

    Prefetching everything at once would fill the memory queue and stall the arithmetic.
    """
    if upcoming.stop <= upcoming.start:  # Prefetching an unmapped address is slow, so use one that is mapped.
        return int(np.int64(mapped.ctypes.data)), 0
    return upcoming.start, min(_LINE, (upcoming.stop - upcoming.start + iterations - 1) // iterations)


@helper
def dots(out: Matrix, a: Matrix, a_rows: int, b: Matrix, b_rows: int, length: int, upcoming: Upcoming) -> None:
    """Set `out[k, i] = b[k] @ a[i]`."""
    prefetched, pace = _prefetch_pace(
        upcoming, (a_rows + 3) // 4 * ((b_rows + GROUP - 1) // GROUP) * length // LANES, out
    )
    for k in range(b_rows):
        for i in range(a_rows):
            out[k, i] = 0
    for start in range(0, length, _BLOCK_LENGTH):
        for i in range(0, a_rows, 4):
            for k in range(0, b_rows, GROUP):
                s0 = s1 = s2 = s3 = splat(0)
                for c in range(start, min(start + _BLOCK_LENGTH, length), LANES):
                    prefetch(prefetched)
                    prefetched += pace
                    block = load_down(b, k, c)
                    s0 = fma(load_repeated(a, i, c), block, s0)
                    s1 = fma(load_repeated(a, i + 1, c), block, s1)
                    s2 = fma(load_repeated(a, i + 2, c), block, s2)
                    s3 = fma(load_repeated(a, i + 3, c), block, s3)
                add_totals(out, k, i, (s0, s1, s2, s3))


@helper
def product(
    out: Matrix, adds: bool, rows: int, factors: Matrix, b: Matrix, b_rows: int, length: int, upcoming: Upcoming
) -> None:
    """Add `sum(factors[k, i] * b[k])` to `out[i]` if `adds` is set, and otherwise store it there."""
    prefetched, pace = _prefetch_pace(upcoming, (rows + 3) // 4 * b_rows * length // SPAN, out)
    for c in range(0, length, SPAN):
        for i in range(0, rows, 4):
            s0 = s1 = s2 = s3 = splat(0)
            if adds:
                s0, s1, s2, s3 = load(out, i, c), load(out, i + 1, c), load(out, i + 2, c), load(out, i + 3, c)
            for k in range(b_rows):
                prefetch(prefetched)
                prefetched += pace
                row = load(b, k, c)
                s0 = fma(element(factors, k, i), row, s0)
                s1 = fma(element(factors, k, i + 1), row, s1)
                s2 = fma(element(factors, k, i + 2), row, s2)
                s3 = fma(element(factors, k, i + 3), row, s3)
            store(out, i, c, s0)
            store(out, i + 1, c, s1)
            store(out, i + 2, c, s2)
            store(out, i + 3, c, s3)
