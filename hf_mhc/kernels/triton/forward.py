"""The forward kernels. A read is `project` and then `read`, or in decoding `read_few` alone."""

import triton
import triton.language as tl

from hf_mhc.kernels.triton import stacked
from hf_mhc.kernels.triton.gates import Shares, find_pre, store_gates
from hf_mhc.kernels.triton.tiles import (
    Block,
    Blocks,
    Constants,
    Place,
    as_operand,
    column,
    load_source,
    store_tile,
    token_block,
)
from hf_mhc.kernels.types import Reading, Source, Weights


@triton.jit
def write(
    source: Source,
    out: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = _tile(tl.program_id(0), tokens, width, TOKENS, COLUMNS)
    x = load_source(source, at, S)
    for j in tl.static_range(S.N):
        store_tile(out + j * width, S.N * width, at, x[j])


@triton.jit
def project(
    source: Source,
    weights: Weights,
    partial: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Over this program's share of the columns, sum `phi @ vec(X)` and the squares."""
    t = token_block(tl.program_id(0), TOKENS)
    products, squares = tl.zeros((TOKENS, S.ROWS), tl.float32), tl.zeros((TOKENS,), tl.float32)
    span = tl.cdiv(tl.cdiv(width, COLUMNS), tl.num_programs(1))
    # Hoisted out of the loop, the gates would spill.
    for block in tl.range(span, num_stages=STAGES, disable_licm=True):
        first = (tl.program_id(1) * span + block) * COLUMNS
        x = _load_flat(source, t, tokens, first, width, S, COLUMNS)
        phi = stacked.load_phi(weights, first, width, S, COLUMNS)
        if source.streams.dtype.element_ty == tl.bfloat16:
            # The streams are exact in bf16, and three pieces hold all of phi.
            for _piece in tl.static_range(2 if PRECISION == "tf32" else 3):
                piece = phi.to(tl.bfloat16)
                products = tl.dot(as_operand(x), tl.trans(as_operand(piece)), products)
                phi -= piece.to(tl.float32)
        else:
            products = tl.dot(x, tl.trans(phi), products, input_precision=PRECISION)
        squares += tl.sum(x * x, 1)
    _store_share(partial, t, tokens, products, squares, S)


@triton.jit(do_not_specialize=["iters", "share_count"])
def read(
    source: Source,
    weights: Weights,
    constants: Constants,
    iters: Block,
    partial: Block,
    share_count: Block,
    out: Reading,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    SHARES: tl.constexpr,
    GATE_TOKENS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first programs store the gates. The others each store a tile of `pre @ X`, and do not wait for Sinkhorn."""
    shares, index = Shares(partial, share_count), tl.program_id(0) - tl.cdiv(tokens, GATE_TOKENS)
    if index < 0:
        t = token_block(tl.program_id(0), GATE_TOKENS)
        store_gates(shares, weights, constants, iters, out, Place(t, tokens, t, width), S, SHARES)
    else:
        at = _tile(index, tokens, width, TOKENS, COLUMNS)
        # With the streams loaded first, Triton 3.6 gives them the layout of `pre`: whole rows in each thread.
        pre = find_pre(shares, weights, constants, at, S, SHARES)
        _store_hidden(load_source(source, at, S), pre, out, at, S)


@triton.jit(do_not_specialize=["iters", "first_counter"])
def read_few(
    source: Source,
    weights: Weights,
    constants: Constants,
    iters: Block,
    partial: Block,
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
    t = token_block(tl.program_id(0), 1)
    products, squares = tl.zeros((S.ROWS,), tl.float32), tl.zeros((1,), tl.float32)
    for first in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        x = _load_flat(source, t, tokens, first, width, S, COLUMNS)
        products += tl.sum(x * stacked.load_phi(weights, first, width, S, COLUMNS), 1)
        squares += tl.sum(x * x, 1)
    _store_share(partial, t, tokens, products[None, :], squares, S)
    tl.debug_barrier()  # Every thread has stored its part before one of them counts.
    counter = counters + first_counter + tl.program_id(0)
    if tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(1) - 1:
        tl.store(counter, 0)  # For the next launch that gets it, or the next replay of a CUDA graph.
        at = Place(t, tokens, tl.arange(0, ROW), width)
        row = load_source(source, at, S)  # It arrives during Sinkhorn's rounds.
        pre = store_gates(Shares(partial, tl.num_programs(1)), weights, constants, iters, out, at, S, SHARES)
        _store_hidden(row, pre, out, at, S)
        for first in range(ROW, width, ROW):
            rest = Place(t, tokens, first + at.c, width)
            _store_hidden(load_source(source, rest, S), pre, out, rest, S)


@triton.jit
def _tile(index: Block, tokens: Block, width: Block, TOKENS: tl.constexpr, COLUMNS: tl.constexpr) -> Place:
    """Neighbouring programs take neighbouring memory."""
    across = tl.cdiv(width, COLUMNS)
    return Place(token_block(index // across, TOKENS), tokens, index % across * COLUMNS + tl.arange(0, COLUMNS), width)


@triton.jit
def _store_hidden(x: Blocks, pre: Block, out: Reading, at: Place, S: tl.constexpr) -> None:
    hidden = tl.zeros_like(x[0])
    for j in tl.static_range(S.N):
        hidden += column(pre, j) * x[j]
    store_tile(out.hidden, at.width, at, hidden)


@triton.jit
def _load_flat(
    source: Source, t: Block, tokens: Block, first: Block, width: Block, S: tl.constexpr, COLUMNS: tl.constexpr
) -> Block:
    x = stacked.load_source(source, Place(t, tokens, first + tl.arange(0, COLUMNS), width), S)
    return tl.reshape(x, (t.shape[0], S.SLOTS * COLUMNS))


@triton.jit
def _store_share(partial: Block, t: Block, tokens: Block, products: Block, squares: Block, S: tl.constexpr) -> None:
    share, stride = partial + tl.program_id(1) * (S.SIZE + 1), tl.num_programs(1) * (S.SIZE + 1)
    store_tile(share, stride, Place(t, tokens, tl.arange(0, S.ROWS), S.SIZE), products)
    tl.store(share + t * stride + S.SIZE, squares, t < tokens)
