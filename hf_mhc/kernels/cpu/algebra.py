"""The two matrix products that all the kernels are made of, blocked for the registers.

They are several times faster than a BLAS call on shapes this thin. All matrices are C-contiguous fp32.
"""

import numpy as np

from hf_mhc.kernels.cpu.jobs import helper, summing_helper
from hf_mhc.kernels.cpu.vectors import GROUP, LANES, SPAN, Pack, fma, load, load_down, load_repeated, splat, store, total

Matrix = np.ndarray

_STRETCH = 1152  # Four rows of this many values stay in the first-level cache.


@helper
def combine(out: Matrix, a: Matrix, first: int, b: Matrix, add: bool) -> None:
    """`out = a[:, first : first + len(b)] @ b`, or with `add`, `out += ...`."""
    rows, width = out.shape
    whole_rows, whole_width, zero = rows - rows % 4, width - width % SPAN, splat(0)
    for c in range(0, whole_width, SPAN):
        for i in range(0, whole_rows, 4):
            s0 = s1 = s2 = s3 = zero
            if add:
                s0, s1, s2, s3 = load(out, i, c), load(out, i + 1, c), load(out, i + 2, c), load(out, i + 3, c)
            for k in range(len(b)):
                row, at = load(b, k, c), np.uintp(first + k)
                s0 = fma(splat(a[i, at]), row, s0)
                s1 = fma(splat(a[i + 1, at]), row, s1)
                s2 = fma(splat(a[i + 2, at]), row, s2)
                s3 = fma(splat(a[i + 3, at]), row, s3)
            store(out, i, c, s0)
            store(out, i + 1, c, s1)
            store(out, i + 2, c, s2)
            store(out, i + 3, c, s3)
        for i in range(whole_rows, rows):
            s0 = load(out, i, c) if add else zero
            for k in range(len(b)):
                s0 = fma(splat(a[i, np.uintp(first + k)]), load(b, k, c), s0)
            store(out, i, c, s0)
    if whole_width < width:
        for i in range(rows):
            rest = out[i, whole_width:]
            if not add:
                rest[:] = 0
            for k in range(len(b)):
                add_multiple(rest, a[i, first + k], b[k, whole_width:])


@helper
def dots(out: Matrix, first: int, a: Matrix, b: Matrix) -> None:
    """`out[:, first : first + len(b)] = a @ b.T`."""
    rows, width = a.shape
    whole_rows, whole_width, zero = rows - rows % 4, width - width % LANES, splat(0)
    out[:rows, first : first + len(b)] = 0
    for start in range(0, whole_width, _STRETCH):
        stop = min(start + _STRETCH, whole_width)
        for i in range(0, whole_rows, 4):
            for k in range(0, len(b), GROUP):
                s0 = s1 = s2 = s3 = zero
                for c in range(start, stop, LANES):
                    block = load_down(b, k, c)
                    s0 = fma(load_repeated(a, i, c), block, s0)
                    s1 = fma(load_repeated(a, i + 1, c), block, s1)
                    s2 = fma(load_repeated(a, i + 2, c), block, s2)
                    s3 = fma(load_repeated(a, i + 3, c), block, s3)
                _add_totals(out, i, first + k, len(b) - k, s0)
                _add_totals(out, i + 1, first + k, len(b) - k, s1)
                _add_totals(out, i + 2, first + k, len(b) - k, s2)
                _add_totals(out, i + 3, first + k, len(b) - k, s3)
    for i in range(whole_rows, rows):
        for k in range(0, len(b), GROUP):
            s0 = zero
            for c in range(0, whole_width, LANES):
                s0 = fma(load_repeated(a, i, c), load_down(b, k, c), s0)
            _add_totals(out, i, first + k, len(b) - k, s0)
    if whole_width < width:
        for i in range(rows):
            for k in range(len(b)):
                out[i, first + k] += dot(a[i, whole_width:], b[k, whole_width:])


@helper
def _add_totals(out: Matrix, row: int, first: int, count: int, sums: Pack) -> None:
    totals = total(sums)
    for index in range(GROUP):
        if index < count:
            out[row, first + index] += totals[index]


@summing_helper
def dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    result = np.float32(0)
    for index in range(len(a)):
        result += a[index] * b[index]
    return result


@helper
def add_multiple(out: np.ndarray, factor: np.float32, a: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] += factor * a[index]
