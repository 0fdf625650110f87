"""Loads and stores that the kernels share.

A tile is `[tokens, SLOTS, columns]`, where SLOTS is the number of streams, N, rounded up to a power of two. Values
outside a tensor are 0. Token indices are 64-bit, and so are all offsets made from them.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Block: TypeAlias = tl.tensor

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def token_block(index: Block, TOKENS: tl.constexpr) -> Block:
    return tl.cast(index, tl.int64) * TOKENS + tl.arange(0, TOKENS)


@triton.jit
def load_rows(tensor: Block, stride: Block, t: Block, tokens: Block, c: Block, width: Block) -> Block:
    """`tensor[t * stride + c]`, `[tokens, columns]`."""
    mask = (t < tokens)[:, None] & (c < width)[None, :]
    return tl.load(tensor + t[:, None] * stride + c[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def store_rows(tensor: Block, stride: Block, t: Block, tokens: Block, c: Block, width: Block, values: Block) -> None:
    mask = (t < tokens)[:, None] & (c < width)[None, :]
    tl.store(tensor + t[:, None] * stride + c[None, :], rounded(values, tensor), mask)


@triton.jit
def _places(
    t: Block, tokens: Block, c: Block, width: Block, N: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[Block, Block]:
    i = tl.arange(0, SLOTS)[None, :, None]
    mask = (t < tokens)[:, None, None] & (i < N) & (c < width)[None, None, :]
    return (t[:, None, None] * N + i) * width + c[None, None, :], mask


@triton.jit
def load_tile(
    tensor: Block, t: Block, tokens: Block, c: Block, width: Block, N: tl.constexpr, SLOTS: tl.constexpr
) -> Block:
    offsets, mask = _places(t, tokens, c, width, N, SLOTS)
    return tl.load(tensor + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def store_tile(tensor: Block, t: Block, tokens: Block, c: Block, width: Block, values: Block, N: tl.constexpr) -> None:
    offsets, mask = _places(t, tokens, c, width, N, values.shape[1])
    tl.store(tensor + offsets, rounded(values, tensor), mask)


@triton.jit
def rounded(values: Block, like: Block) -> Block:
    """To the dtype that `like` points to, with ties to even."""
    if _IS_INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        # The interpreter's cast truncates, where a GPU's rounds.
        bits = values.to(tl.uint32, bitcast=True)
        values = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
    return values.to(like.dtype.element_ty)


@triton.jit
def load_source(
    streams: Block, earlier: Block, update: Block, t: Block, tokens: Block, c: Block, width: Block,
    N: tl.constexpr, SLOTS: tl.constexpr, GATES: tl.constexpr, UNIT_SUMS: tl.constexpr,
) -> Block:  # fmt: skip
    """A tile of the streams, with `update` written if there is one."""
    i = tl.arange(0, SLOTS)
    if update is None or GATES == 2 * N:
        x = load_tile(streams, t, tokens, c, width, N, SLOTS)
    else:
        first = load_rows(streams, N * width, t, tokens, c, width)
        if UNIT_SUMS:
            x = tl.where((i < N)[None, :, None], first[:, None, :], 0.0)
        else:
            x = load_rows(earlier + 2 * N, GATES, t, tokens, i, N)[:, :, None] * first[:, None, :]
        for j in tl.static_range(1, N):
            stream = load_rows(streams + j * width, N * width, t, tokens, c, width)
            if UNIT_SUMS:
                stream -= first
            x += load_rows(earlier + (2 + j) * N, GATES, t, tokens, i, N)[:, :, None] * stream[:, None, :]
    if update is not None:
        post = load_rows(earlier + N, GATES, t, tokens, i, N)
        x += post[:, :, None] * load_rows(update, width, t, tokens, c, width)[:, None, :]
        x = rounded(x, streams).to(tl.float32)
    return x


@triton.jit
def phi_columns(
    first: Block, width: Block, N: tl.constexpr, SLOTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[Block, Block]:
    """Where the values of a flattened tile lie in vec(X), and which of them exist."""
    flat = tl.arange(0, SLOTS * COLUMNS)
    i, c = flat // COLUMNS, first + flat % COLUMNS
    return i * width + c, (i < N) & (c < width)


@triton.jit
def load_stacked(
    top: Block,
    bottom: Block,
    k: Block,
    offsets: Block,
    mask: Block,
    stride: Block,
    N: tl.constexpr,
    LOGITS: tl.constexpr,
) -> Block:
    """Rows `k` of the 2N rows of `top` stacked on the LOGITS rows of `bottom`."""
    row = k.to(tl.int64)
    if LOGITS > 0:
        pointers = tl.where(k < 2 * N, top + row * stride, bottom + (row - 2 * N) * stride)
    else:
        pointers = top + row * stride
    return tl.load(pointers + offsets, mask & (k < 2 * N + LOGITS), 0.0)
