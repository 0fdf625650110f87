"""The Triton kernels for Qwen4's gated read: an RMS norm of each stream, and a gated mean of the streams."""

import triton
import triton.language as tl

from hf_mhc.kernels.triton.tiles import (
    Block,
    Tile,
    load_hidden,
    load_per_token,
    program_tile,
    store_hidden,
    store_tile,
    token_block,
)
from hf_mhc.kernels.types import OperandGradients, Operands


@triton.jit(do_not_specialize=["tokens"])
def norm_streams(
    operands: Operands, out: Block, eps: Block, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Load a stream, and store `x / rms(x) * (1 + weight)`. A program covers one whole stream of one token."""
    tile, offset = (
        Tile(token_block(tl.program_id(0), 1), tokens, tl.arange(0, COLUMNS), width),
        tl.program_id(1) * width,
    )
    x = load_hidden(operands.streams + offset, N * width, tile)
    store_hidden(
        out + offset, N * width, tile, x * tl.rsqrt(tl.sum(x * x) / width + eps) * _norm_scale(operands, offset, tile)
    )


@triton.jit(do_not_specialize=["tokens"])
def norm_streams_backward(
    operands: Operands,
    out: OperandGradients,
    saved_inverse_rms: Block,
    eps: Block,
    tokens: Block,
    width: Block,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Load a stream and its result's gradient, and store the stream's gradient. A program covers one stream of a token.

    It also stores that stream's `1 / rms(x)`, for `norm_weight_backward`.
    """
    tile, offset = (
        Tile(token_block(tl.program_id(0), 1), tokens, tl.arange(0, COLUMNS), width),
        tl.program_id(1) * width,
    )
    x, grad = (
        load_hidden(operands.streams + offset, N * width, tile),
        load_hidden(operands.grad + offset, N * width, tile),
    )
    inverse_rms = tl.rsqrt(tl.sum(x * x) / width + eps)
    normed, scaled = x * inverse_rms, grad * _norm_scale(operands, offset, tile)
    store_hidden(
        out.streams + offset, N * width, tile, (scaled - normed * tl.sum(scaled * normed) / width) * inverse_rms
    )
    tl.store(saved_inverse_rms + tl.program_id(0).to(tl.int64) * N + tl.program_id(1), inverse_rms)


@triton.jit(do_not_specialize=["tokens"])
def norm_weight_backward(
    operands: Operands,
    saved_inverse_rms: Block,
    out: Block,
    tokens: Block,
    width: Block,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store partial sums of the gradient of the norm's weight in `out`, `[parts, N, width]`, for the caller to add up.

    The grid is (parts, streams, blocks of columns). A program sums `grad * x / rms(x)` over every `parts`-th token.
    """
    part, parts, stream = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    c, offset, total = (
        tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS),
        stream * width,
        tl.zeros((1, COLUMNS), tl.float32),
    )
    for token in range(part, tokens, parts):
        tile = Tile(token_block(token, 1), tokens, c, width)
        x, grad = (
            load_hidden(operands.streams + offset, N * width, tile),
            load_hidden(operands.grad + offset, N * width, tile),
        )
        total += grad * x * load_per_token(saved_inverse_rms + stream, N, tile)
    store_tile(out + offset, N * width, Tile(token_block(part, 1), parts, c, width), total)


@triton.jit(do_not_specialize=["tokens"])
def gated_mean(
    operands: Operands, out: Block, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Store the mean over the streams of `sigmoid(logits) * x`. A program covers COLUMNS of one token."""
    tile, sums = program_tile(tokens, width, COLUMNS), tl.zeros((1, COLUMNS), tl.float32)
    for j in tl.static_range(N):
        gate = tl.sigmoid(load_hidden(operands.second + j * width, N * width, tile))
        sums += gate * load_hidden(operands.streams + j * width, N * width, tile)
    store_hidden(out, width, tile, sums / N)


@triton.jit(do_not_specialize=["tokens"])
def gated_mean_backward(
    operands: Operands, out: OperandGradients, tokens: Block, width: Block, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Store the gradients of the streams and of the logits, from the mean's. A program covers COLUMNS of one token."""
    tile = program_tile(tokens, width, COLUMNS)
    grad = load_hidden(operands.grad, width, tile) / N
    for j in tl.static_range(N):
        gate = tl.sigmoid(load_hidden(operands.second + j * width, N * width, tile))
        x = load_hidden(operands.streams + j * width, N * width, tile)
        store_hidden(out.streams + j * width, N * width, tile, grad * gate)
        store_hidden(out.second + j * width, N * width, tile, grad * gate * (1 - gate) * x)


@triton.jit
def _norm_scale(operands: Operands, offset: Block, tile: Tile) -> Block:
    """Load the norm's weight for the tile's columns of the stream at `offset`, and return `1 + weight`."""
    return 1 + tl.load(operands.second + offset + tile.columns[None, :], (tile.columns < tile.width)[None, :], 0.0)
