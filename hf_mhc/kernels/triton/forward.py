"""The forward kernels.

A read is a product with `phi`, then `read`, then `find_gates` if Sinkhorn's rounds are to run. In decoding, it is
`read_few` alone.
"""

import triton
import triton.language as tl

from hf_mhc.core.mhc_reference import StreamsAndWrites, Weights
from hf_mhc.kernels.triton.gates import Shares, find_pre, inverse_rms_from, inverse_rms_of, store_gates
from hf_mhc.kernels.triton.phi import load_phi
from hf_mhc.kernels.triton.tiles import (
    Block,
    Blocks,
    Constants,
    Place,
    load_source,
    own_tile,
    store_hidden,
    store_streams,
    token_block,
)
from hf_mhc.kernels.types import Reading


@triton.jit(do_not_specialize=["tokens"])
def write(
    source: StreamsAndWrites, out: Block, tokens: Block, width: Block, S: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    at = own_tile(tokens, width, COLUMNS)
    store_streams(out, at, load_source(source, at, S), S)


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
    """A program goes along one token twice, for the RMS and for `pre @ X`. The second time, the cache has it."""
    t, c, inverse_rms = token_block(tl.program_id(0), 1), tl.arange(0, COLUMNS), 0.0
    if sums is not None:
        squares = tl.zeros((1, COLUMNS), tl.float32)
        for first in range(0, width, COLUMNS):
            squares += _squares(load_source(source, Place(t, tokens, first + c, width), S), S)
        total = tl.sum(squares)
        tl.store(sums + tl.program_id(0).to(tl.int64) * (S.PIECES * S.PADDED) + S.SIZE, total)
        inverse_rms = inverse_rms_of(total, width, constants, S)
    shares, token = Shares(sums, S.PIECES), Place(t, tokens, c, width)
    if S.SINKHORN:
        pre = _one_by_one(find_pre(shares, inverse_rms, weights, constants, token, S, S.PIECES), S)
    else:
        of_token = tl.zeros((1, 1), tl.float32) + inverse_rms
        pre = _one_by_one(store_gates(shares, of_token, weights, constants, 0, out, token, S, S.PIECES), S)
    for first in range(0, width, COLUMNS):
        at = Place(t, tokens, first + c, width)
        store_hidden(out.hidden, width, at, _weighed(load_source(source, at, S), pre, S))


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
    """Apart from `read`, whose programs would leave the memory idle during Sinkhorn's rounds."""
    t = token_block(tl.program_id(0), TOKENS)
    shares, at = Shares(sums, S.PIECES), Place(t, tokens, t, width)
    inverse_rms = inverse_rms_from(shares, constants, at, S, S.PIECES)
    store_gates(shares, inverse_rms, weights, constants, iters, out, at, S, S.PIECES)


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
    SHARES: tl.constexpr,
    ROW: tl.constexpr,
) -> None:
    """Many programs share a token's projection, and the last to finish does the rest. None waits for another."""
    t, k = token_block(tl.program_id(0), 1), token_block(0, S.ROWS)
    products, squares = tl.zeros((S.ROWS, COLUMNS), tl.float32), tl.zeros((S.ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        c = first + tl.arange(0, COLUMNS)
        # Each row of `phi` gets the token's values from memory, so that threads exchange nothing.
        x = load_source(source, Place(tl.zeros_like(k) + tl.program_id(0), tokens, c, width), S)
        for j in tl.static_range(S.N):
            products += x[j] * load_phi(weights, j * width, S.N * width, Place(k, S.SIZE, c, width), S)
        squares += _squares(x, S)
    share = sums + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * S.PADDED
    tl.store(share + k, tl.sum(products, 1), k < S.SIZE)
    tl.store(share + S.SIZE + k, tl.sum(squares, 1), k == 0)
    tl.debug_barrier()  # Every thread has stored its part before one of them counts.
    counter = counters + first_counter + tl.program_id(0)
    if tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(1) - 1:
        tl.store(counter, 0)  # For the next launch that gets it, or the next replay of a CUDA graph.
        at = Place(t, tokens, tl.arange(0, ROW), width)
        row = load_source(source, at, S)  # It arrives during Sinkhorn's rounds.
        shares = Shares(sums, tl.num_programs(1))
        inverse_rms = inverse_rms_from(shares, constants, at, S, SHARES)
        pre = _one_by_one(store_gates(shares, inverse_rms, weights, constants, iters, out, at, S, SHARES), S)
        store_hidden(out.hidden, width, at, _weighed(row, pre, S))
        for first in range(ROW, width, ROW):
            rest = Place(t, tokens, first + at.c, width)
            store_hidden(out.hidden, width, rest, _weighed(load_source(source, rest, S), pre, S))


@triton.jit
def _squares(x: Blocks, S: tl.constexpr) -> Block:
    return _weighed(x, x, S)


@triton.jit
def _weighed(x: Blocks, factors: Blocks, S: tl.constexpr) -> Block:
    total = factors[0] * x[0]
    for j in tl.static_range(1, S.N):
        total += factors[j] * x[j]
    return total


@triton.jit
def _one_by_one(pre: Block, S: tl.constexpr) -> Blocks:
    """One token's `pre` as scalars. As a tile, it would impose its layout on the streams."""
    values = ()
    for j in tl.static_range(S.N):
        values += (tl.sum(tl.where((tl.arange(0, S.SLOTS) == j)[None, :], pre, 0.0)),)
    return values
