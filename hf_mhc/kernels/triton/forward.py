"""The forward kernels. A read is `project` and then `read`, or in decoding `read_few` alone."""

import triton
import triton.language as tl

from hf_mhc.kernels.triton import stacked
from hf_mhc.kernels.triton.gates import store_gates
from hf_mhc.kernels.triton.tiles import (
    Block,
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
    at = Place(token_block(tl.program_id(0), TOKENS), tokens, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), width)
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
) -> None:
    """Over this program's share of the columns, sum `phi @ vec(X)` and the squares."""
    t = token_block(tl.program_id(0), TOKENS)
    products, squares = tl.zeros((TOKENS, S.ROWS), tl.float32), tl.zeros((TOKENS,), tl.float32)
    span = tl.cdiv(tl.cdiv(width, COLUMNS), tl.num_programs(1))
    # Hoisted out of the loop, the gates would spill.
    for block in tl.range(span, disable_licm=True):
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


@triton.jit(do_not_specialize=["iters", "shares"])
def read(
    source: Source,
    weights: Weights,
    constants: Constants,
    iters: Block,
    partial: Block,
    shares: Block,
    out: Reading,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store the gates and `pre @ X`."""
    t = token_block(tl.program_id(0), TOKENS)
    pre = store_gates(partial, shares, weights, constants, iters, out, Place(t, tokens, t, width), S)
    shares_of_streams = ()
    for j in tl.static_range(S.N):
        shares_of_streams += (column(pre, j),)
    for first in range(0, width, COLUMNS):
        at = Place(t, tokens, first + tl.arange(0, COLUMNS), width)
        x, hidden = load_source(source, at, S), tl.zeros((TOKENS, COLUMNS), tl.float32)
        for j in tl.static_range(S.N):
            hidden += shares_of_streams[j] * x[j]
        store_tile(out.hidden, width, at, hidden)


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
        read(source, weights, constants, iters, partial, tl.num_programs(1), out, tokens, width, S, 1, 4096 // S.SLOTS)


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
