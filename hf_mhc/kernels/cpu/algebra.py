"""The products with `phi`, blocked for the registers. They are several times faster than BLAS on shapes this thin.

All matrices are scratch space. While they compute, they ask the cache for the next tile of tokens.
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

_STRETCH = 1152  # Four rows of this many values stay in the first-level cache.
_LINE = 64


class Upcoming(NamedTuple):
    """The bytes that will be read next."""

    start: int
    stop: int


@inlined
def _pace(upcoming: Upcoming, turns: int, at_hand: Matrix) -> tuple[int, int]:
    """What to ask for first, and the bytes for each turn. All at once, they would fill the queue and stall the sums."""
    if upcoming.stop <= upcoming.start:  # Asking for an address that is not mapped is slow.
        return int(np.int64(at_hand.ctypes.data)), 0
    return upcoming.start, min(_LINE, (upcoming.stop - upcoming.start + turns - 1) // turns)


@helper
def dots(out: Matrix, a: Matrix, a_rows: int, b: Matrix, b_rows: int, length: int, upcoming: Upcoming) -> None:
    """`out[k, i] = b[k] @ a[i]`."""
    asked, pace = _pace(upcoming, (a_rows + 3) // 4 * ((b_rows + GROUP - 1) // GROUP) * length // LANES, out)
    for k in range(b_rows):
        for i in range(a_rows):
            out[k, i] = 0
    for start in range(0, length, _STRETCH):
        for i in range(0, a_rows, 4):
            for k in range(0, b_rows, GROUP):
                s0 = s1 = s2 = s3 = splat(0)
                for c in range(start, min(start + _STRETCH, length), LANES):
                    prefetch(asked)
                    asked += pace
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
    """`sum(factors[k, i] * b[k])` is added to `out[i]`, or else replaces it."""
    asked, pace = _pace(upcoming, (rows + 3) // 4 * b_rows * length // SPAN, out)
    for c in range(0, length, SPAN):
        for i in range(0, rows, 4):
            s0 = s1 = s2 = s3 = splat(0)
            if adds:
                s0, s1, s2, s3 = load(out, i, c), load(out, i + 1, c), load(out, i + 2, c), load(out, i + 3, c)
            for k in range(b_rows):
                prefetch(asked)
                asked += pace
                row = load(b, k, c)
                s0 = fma(element(factors, k, i), row, s0)
                s1 = fma(element(factors, k, i + 1), row, s1)
                s2 = fma(element(factors, k, i + 2), row, s2)
                s3 = fma(element(factors, k, i + 3), row, s3)
            store(out, i, c, s0)
            store(out, i + 1, c, s1)
            store(out, i + 2, c, s2)
            store(out, i + 3, c, s3)
