"""The kernels of a gated read, forward and backward."""

import triton
import triton.language as tl

from hf_mhc.kernels.triton.tiles import Block, Place, load_tile, store_tile, token_block
from hf_mhc.kernels.types import Operands


@triton.jit
def norm_streams(
    given: Operands, out: Block, eps: Block, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program takes one stream of one token, whole."""
    at, start = Place(token_block(tl.program_id(0), 1), tokens, tl.arange(0, COLUMNS), width), tl.program_id(1) * width
    x = load_tile(given.streams + start, N * width, at)
    gain = 1 + tl.load(given.second + start + at.c, at.c < width, 0.0)[None, :]
    store_tile(out + start, N * width, at, x * tl.rsqrt(tl.sum(x * x) / width + eps) * gain)


@triton.jit
def norm_streams_backward(
    given: Operands, partial: Block, eps: Block, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program takes one stream of its share of the tokens, and leaves its sum of the weight's gradient."""
    c, start, shares = tl.arange(0, COLUMNS), tl.program_id(1) * width, tl.num_programs(0)
    gain, by_weight = 1 + tl.load(given.second + start + c, c < width, 0.0)[None, :], tl.zeros((1, COLUMNS), tl.float32)
    for turn in range(tl.cdiv(tokens, shares)):
        at = Place(token_block(turn * shares + tl.program_id(0), 1), tokens, c, width)
        x, grad = load_tile(given.streams + start, N * width, at), load_tile(given.grad + start, N * width, at)
        inverse_rms = tl.where(tl.max(at.t) < tokens, tl.rsqrt(tl.sum(x * x) / width + eps), 0.0)
        unit, scaled = x * inverse_rms, grad * gain
        by_weight += grad * unit
        store_tile(
            given.by_streams + start, N * width, at, (scaled - unit * (tl.sum(scaled * unit) / width)) * inverse_rms
        )
    store_tile(partial + start, N * width, Place(token_block(tl.program_id(0), 1), shares, c, width), by_weight)


@triton.jit
def gated_mean(
    given: Operands, out: Block, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    at = Place(token_block(tl.program_id(0), 1), tokens, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), width)
    sums = tl.zeros((1, COLUMNS), tl.float32)
    for j in tl.static_range(N):
        gate = tl.sigmoid(load_tile(given.second + j * width, N * width, at))
        sums += gate * load_tile(given.streams + j * width, N * width, at)
    store_tile(out, width, at, sums / N)


@triton.jit
def gated_mean_backward(given: Operands, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    at = Place(token_block(tl.program_id(0), 1), tokens, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), width)
    grad = load_tile(given.grad, width, at) / N
    for j in tl.static_range(N):
        gate = tl.sigmoid(load_tile(given.second + j * width, N * width, at))
        x = load_tile(given.streams + j * width, N * width, at)
        store_tile(given.by_streams + j * width, N * width, at, grad * gate)
        store_tile(given.by_second + j * width, N * width, at, grad * gate * (1 - gate) * x)
