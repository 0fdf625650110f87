"""The kernels of a gated read, forward and backward."""

import triton
import triton.language as tl

from hf_mhc.kernels.triton.tiles import (
    Block,
    Place,
    load_each,
    load_hidden,
    own_tile,
    store_hidden,
    store_tile,
    token_block,
)
from hf_mhc.kernels.types import OperandGradients, Operands


@triton.jit(do_not_specialize=["tokens"])
def norm_streams(
    given: Operands, out: Block, eps: Block, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program takes one stream of one token, whole."""
    at, start = Place(token_block(tl.program_id(0), 1), tokens, tl.arange(0, COLUMNS), width), tl.program_id(1) * width
    x = load_hidden(given.streams + start, N * width, at)
    store_hidden(out + start, N * width, at, x * tl.rsqrt(tl.sum(x * x) / width + eps) * _gain(given, start, at))


@triton.jit(do_not_specialize=["tokens"])
def norm_streams_backward(
    given: Operands,
    out: OperandGradients,
    noted_rms: Block,
    eps: Block,
    tokens: Block,
    width: Block,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The streams' gradient. It notes each inverse RMS for `norm_weight_backward`."""
    at, start = Place(token_block(tl.program_id(0), 1), tokens, tl.arange(0, COLUMNS), width), tl.program_id(1) * width
    x, grad = load_hidden(given.streams + start, N * width, at), load_hidden(given.grad + start, N * width, at)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / width + eps)
    unit, scaled = x * inverse_rms, grad * _gain(given, start, at)
    store_hidden(out.streams + start, N * width, at, (scaled - unit * tl.sum(scaled * unit) / width) * inverse_rms)
    tl.store(noted_rms + tl.program_id(0).to(tl.int64) * N + tl.program_id(1), inverse_rms)


@triton.jit(do_not_specialize=["tokens"])
def norm_weight_backward(
    given: Operands, noted_rms: Block, out: Block, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program sums some columns of one stream over its share of the tokens."""
    share, shares, stream = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    c, start, total = (
        tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS),
        stream * width,
        tl.zeros((1, COLUMNS), tl.float32),
    )
    for token in range(share, tokens, shares):
        at = Place(token_block(token, 1), tokens, c, width)
        x, grad = load_hidden(given.streams + start, N * width, at), load_hidden(given.grad + start, N * width, at)
        total += grad * x * load_each(noted_rms + stream, N, at)
    store_tile(out + start, N * width, Place(token_block(share, 1), shares, c, width), total)


@triton.jit(do_not_specialize=["tokens"])
def gated_mean(
    given: Operands, out: Block, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    at, sums = own_tile(tokens, width, COLUMNS), tl.zeros((1, COLUMNS), tl.float32)
    for j in tl.static_range(N):
        gate = tl.sigmoid(load_hidden(given.second + j * width, N * width, at))
        sums += gate * load_hidden(given.streams + j * width, N * width, at)
    store_hidden(out, width, at, sums / N)


@triton.jit(do_not_specialize=["tokens"])
def gated_mean_backward(
    given: Operands, out: OperandGradients, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    at = own_tile(tokens, width, COLUMNS)
    grad = load_hidden(given.grad, width, at) / N
    for j in tl.static_range(N):
        gate = tl.sigmoid(load_hidden(given.second + j * width, N * width, at))
        x = load_hidden(given.streams + j * width, N * width, at)
        store_hidden(out.streams + j * width, N * width, at, grad * gate)
        store_hidden(out.second + j * width, N * width, at, grad * gate * (1 - gate) * x)


@triton.jit
def _gain(given: Operands, start: Block, at: Place) -> Block:
    return 1 + tl.load(given.second + start + at.c[None, :], (at.c < at.width)[None, :], 0.0)
