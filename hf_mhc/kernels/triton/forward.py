"""The forward kernels, which read and write the streams.

A read is a `torch.mm` with `phi`, then `read`, and then `find_gates` if the manifold is Sinkhorn's. With few tokens, as
in decoding, `read_few` does all of that in one launch.
"""

import triton
import triton.language as tl

from hf_mhc.core.mhc_reference import StreamsAndWrites, Weights
from hf_mhc.kernels.triton.gates import PartialSums, find_pre, inverse_rms_from, inverse_rms_of, store_gates
from hf_mhc.kernels.triton.phi import load_phi
from hf_mhc.kernels.triton.tiles import (
    Block,
    Blocks,
    Constants,
    Tile,
    load_source,
    program_tile,
    store_hidden,
    store_streams,
    token_block,
)
from hf_mhc.kernels.types import Reading


@triton.jit(do_not_specialize=["tokens"])
def write(
    source: StreamsAndWrites, out: Block, tokens: Block, width: Block, S: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Load the streams, apply the source's writes, and store the result. A program covers COLUMNS of one token."""
    tile = program_tile(tokens, width, COLUMNS)
    store_streams(out, tile, load_source(source, tile, S), S)


@triton.jit(do_not_specialize=["tokens"])
def read(
    source: StreamsAndWrites,
    weights: Weights,
    constants: Constants,
    sums: Block,
    out: Reading,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute and store the sublayer's input `pre @ X`. A program covers one token.

    `sums` holds the product with `phi`, or is None for a connection without one. If it is there, a first pass over the
    streams stores their sum of squares in it. The pass that computes `pre @ X` then finds the streams in the cache.
    Unless `find_gates` follows, this kernel also stores the gates.
    """
    t, c, inverse_rms = token_block(tl.program_id(0), 1), tl.arange(0, COLUMNS), 0.0
    if sums is not None:
        squares = tl.zeros((1, COLUMNS), tl.float32)
        for first in range(0, width, COLUMNS):
            squares += _squares(load_source(source, Tile(t, tokens, first + c, width), S), S)
        total = tl.sum(squares)
        tl.store(sums + tl.program_id(0).to(tl.int64) * (S.PIECES * S.PADDED) + S.SIZE, total)
        inverse_rms = inverse_rms_of(total, width, constants, S)
    partials, token_tile = PartialSums(sums, S.PIECES), Tile(t, tokens, c, width)
    if S.SINKHORN:
        pre = _as_scalars(find_pre(partials, inverse_rms, weights, constants, token_tile, S, S.PIECES), S)
    else:
        inverse_rms_block = tl.zeros((1, 1), tl.float32) + inverse_rms
        pre = _as_scalars(
            store_gates(partials, inverse_rms_block, weights, constants, 0, out, token_tile, S, S.PIECES), S
        )
    for first in range(0, width, COLUMNS):
        tile = Tile(t, tokens, first + c, width)
        store_hidden(out.hidden, width, tile, _weighted_sum(load_source(source, tile, S), pre, S))


@triton.jit(do_not_specialize=["iters", "tokens"])
def find_gates(
    weights: Weights,
    constants: Constants,
    iters: Block,
    sums: Block,
    out: Reading,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Load the projections and sums of squares, run Sinkhorn's rounds, and store the gates. A program covers TOKENS.

    This is separate from `read`, whose programs would leave the memory bus idle during the rounds.
    """
    t = token_block(tl.program_id(0), TOKENS)
    partials, tile = PartialSums(sums, S.PIECES), Tile(t, tokens, t, width)
    inverse_rms = inverse_rms_from(partials, constants, tile, S, S.PIECES)
    store_gates(partials, inverse_rms, weights, constants, iters, out, tile, S, S.PIECES)


@triton.jit(do_not_specialize=["iters", "first_counter", "tokens"])
def read_few(
    source: StreamsAndWrites,
    weights: Weights,
    constants: Constants,
    iters: Block,
    sums: Block,
    counters: Block,
    first_counter: Block,
    out: Reading,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    ROW: tl.constexpr,
) -> None:
    """Do a whole read of a few tokens in one launch: project the streams, and store the gates and the sublayer's input.

    The grid is (tokens, parts). Each program multiplies its part of one token's columns by `phi`, stores the partial
    sums in `sums`, and increments that token's counter. The program that counts last adds up the parts, and does the
    rest of the read, ROW columns at a time. So no program waits for another.
    """
    t, k = token_block(tl.program_id(0), 1), token_block(0, S.ROWS)
    products, squares = tl.zeros((S.ROWS, COLUMNS), tl.float32), tl.zeros((S.ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        c = first + tl.arange(0, COLUMNS)
        # The token's values are loaded once for each row of `phi`. Broadcasting them would make threads exchange data.
        x = load_source(source, Tile(tl.zeros_like(k) + tl.program_id(0), tokens, c, width), S)
        for j in tl.static_range(S.N):
            products += x[j] * load_phi(weights, j * width, S.N * width, Tile(k, S.SIZE, c, width), S)
        squares += _squares(x, S)
    partial = sums + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * S.PADDED
    tl.store(partial + k, tl.sum(products, 1), k < S.SIZE)
    tl.store(partial + S.SIZE + k, tl.sum(squares, 1), k == 0)
    tl.debug_barrier()  # Every thread must have stored its sums before one of them increments the counter.
    counter = counters + first_counter + tl.program_id(0)
    if tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(1) - 1:
        tl.store(counter, 0)  # Reset it for the next launch that uses it, or the next replay of a CUDA graph.
        tile = Tile(t, tokens, tl.arange(0, ROW), width)
        row = load_source(source, tile, S)  # Issued early, so that its latency overlaps Sinkhorn's rounds.
        partials = PartialSums(sums, tl.num_programs(1))
        inverse_rms = inverse_rms_from(partials, constants, tile, S, MAX_PARTS)
        pre = _as_scalars(store_gates(partials, inverse_rms, weights, constants, iters, out, tile, S, MAX_PARTS), S)
        store_hidden(out.hidden, width, tile, _weighted_sum(row, pre, S))
        for first in range(ROW, width, ROW):
            next_tile = Tile(t, tokens, first + tile.columns, width)
            store_hidden(out.hidden, width, next_tile, _weighted_sum(load_source(source, next_tile, S), pre, S))


@triton.jit
def _squares(x: Blocks, S: tl.constexpr) -> Block:
    """Return the elementwise sum of the streams' squares."""
    return _weighted_sum(x, x, S)


@triton.jit
def _weighted_sum(x: Blocks, factors: Blocks, S: tl.constexpr) -> Block:
    """Return the sum over the streams of `factors[j] * x[j]`."""
    total = factors[0] * x[0]
    for j in tl.static_range(1, S.N):
        total += factors[j] * x[j]
    return total


@triton.jit
def _as_scalars(pre: Block, S: tl.constexpr) -> Blocks:
    """Split one token's `pre` into N scalars. As a block, it would impose its register layout on the streams' tiles."""
    values = ()
    for j in tl.static_range(S.N):
        values += (tl.sum(tl.where((tl.arange(0, S.SLOTS) == j)[None, :], pre, 0.0)),)
    return values
