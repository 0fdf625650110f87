"""For the kernels with a matrix product: a tile `[tokens, SLOTS, columns]` of all the streams.

Each thread then holds values of few streams, and so needs few of the gates. With a tuple of tiles, they spill.
"""

import triton
import triton.language as tl

from hf_mhc.kernels.triton.tiles import Block, Place, rounded
from hf_mhc.kernels.types import Source, Weights


@triton.jit
def _places(at: Place, S: tl.constexpr) -> tuple[Block, Block]:
    t, j, c = at.t[:, None, None], tl.arange(0, S.SLOTS)[None, :, None], at.c[None, None, :]
    return (t * S.N + j) * at.width + c, (t < at.tokens) & (j < S.N) & (c < at.width)


@triton.jit
def load(tensor: Block, at: Place, S: tl.constexpr) -> Block:
    offsets, mask = _places(at, S)
    return tl.load(tensor + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def store(tensor: Block, at: Place, values: Block, S: tl.constexpr) -> None:
    offsets, mask = _places(at, S)
    tl.store(tensor + offsets, rounded(values, tensor), mask)


@triton.jit
def load_row(tensor: Block, stride: Block, at: Place) -> Block:
    """`[tokens, 1, columns]`."""
    t, c = at.t[:, None, None], at.c[None, None, :]
    return tl.load(tensor + t * stride + c, (t < at.tokens) & (c < at.width), 0.0).to(tl.float32)


@triton.jit
def load_gates(gates: Block, GATES: tl.constexpr, STEP: tl.constexpr, at: Place, S: tl.constexpr) -> Block:
    """One for each stream, `[tokens, SLOTS, 1]`."""
    t, j = at.t[:, None, None], tl.arange(0, S.SLOTS)[None, :, None]
    return tl.load(gates + t * GATES + j * STEP, (t < at.tokens) & (j < S.N), 0.0)


@triton.jit
def load_source(source: Source, at: Place, S: tl.constexpr) -> Block:
    """As `tiles.load_source`, for one write at most."""
    if S.FIRST_GATES <= 2 * S.N:
        x = load(source.streams, at, S)
    else:
        origin = load_row(source.streams, S.N * at.width, at)
        if S.UNIT_SUMS:
            x = tl.where((tl.arange(0, S.SLOTS) < S.N)[None, :, None], origin, 0.0)
        else:
            x = load_gates(source.gates + 2 * S.N, S.FIRST_GATES, 1, at, S) * origin
        for j in tl.static_range(1, S.N):
            stream = load_row(source.streams + j * at.width, S.N * at.width, at)
            x += load_gates(source.gates + (2 + j) * S.N, S.FIRST_GATES, 1, at, S) * (
                stream - origin if S.UNIT_SUMS else stream
            )
    if S.FIRST_GATES > 0:
        x += load_gates(source.gates + S.N, S.FIRST_GATES, 1, at, S) * load_row(source.update, at.width, at)
        x = rounded(x, source.update).to(tl.float32)
    return x


@triton.jit
def flat_columns(first: Block, width: Block, S: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Block, Block]:
    """Where the values of a flattened tile lie in vec(X), and which of them exist."""
    flat = tl.arange(0, S.SLOTS * COLUMNS)
    j, c = flat // COLUMNS, first + flat % COLUMNS
    return j * width + c, (j < S.N) & (c < width)


@triton.jit
def load_phi(weights: Weights, first: Block, width: Block, S: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """Of `phi` stacked on `phi_res`, the part that meets a flattened tile: `[ROWS, SLOTS * COLUMNS]`."""
    k, stride = tl.arange(0, S.ROWS), S.N * tl.cast(width, tl.int64)
    offsets, exists = flat_columns(first, width, S, COLUMNS)
    rows, mask = weights.phi + k * stride, (k < S.SIZE)[:, None] & exists[None, :]
    if S.LOGITS == 0:
        phi = tl.load(rows[:, None] + offsets[None, :], mask, 0.0)
    elif S.SELECTS_POINTERS:
        rows = tl.where(k < 2 * S.N, rows, weights.phi_res + (k - 2 * S.N) * stride)
        phi = tl.load(rows[:, None] + offsets[None, :], mask, 0.0)
    else:
        is_first, later_rows = (k < 2 * S.N)[:, None], weights.phi_res + (k - 2 * S.N) * stride
        phi = tl.load(rows[:, None] + offsets[None, :], mask & is_first, 0.0)
        phi += tl.load(later_rows[:, None] + offsets[None, :], mask & ~is_first, 0.0)
    return phi
