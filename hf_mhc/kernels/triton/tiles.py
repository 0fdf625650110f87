"""Loads and stores that the kernels share.

A tile is `[tokens, columns]`, and the streams are a tuple of N tiles, so that mixing them is elementwise. Values
outside a tensor are 0. Token indices are 64-bit, and so are all offsets made from them.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from hf_mhc.kernels.types import Source

Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    N: int
    SLOTS: int  # N, rounded up to a power of two
    LOGITS: int  # of the mixing matrix
    SIZE: int  # all the logits
    ROWS: int  # SIZE, rounded up for a matrix product
    GATES: int  # of this connection
    FIRST_GATES: int  # of the source's writes
    SECOND_GATES: int
    UNIT_SUMS: bool
    READS_WHOLE: bool
    SINKHORN: bool
    SINKHORN_HAS_EPS: bool
    SELECTS_POINTERS: bool  # On AMD's targets, that crashes Triton 3.6.


class Constants(NamedTuple):
    """The numbers of a `Formula`."""

    eps: float
    pre_eps: float
    post_scale: float
    post_eps: float
    sinkhorn_eps: float


class Place(NamedTuple):
    """A tile's tokens and columns, and where each ends."""

    t: Block
    tokens: Block
    c: Block
    width: Block


@triton.jit
def token_block(index: Block, TOKENS: tl.constexpr) -> Block:
    return tl.cast(index, tl.int64) * TOKENS + tl.arange(0, TOKENS)


@triton.jit
def load_tile(tensor: Block, stride: Block, at: Place) -> Block:
    mask = (at.t < at.tokens)[:, None] & (at.c < at.width)[None, :]
    return tl.load(tensor + at.t[:, None] * stride + at.c[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def store_tile(tensor: Block, stride: Block, at: Place, values: Block) -> None:
    mask = (at.t < at.tokens)[:, None] & (at.c < at.width)[None, :]
    tl.store(tensor + at.t[:, None] * stride + at.c[None, :], rounded(values, tensor), mask)


@triton.jit
def load_each(tensor: Block, stride: Block, at: Place) -> Block:
    """One number for each token, `[tokens, 1]`."""
    return tl.load(tensor + at.t[:, None] * stride, (at.t < at.tokens)[:, None], 0.0)


@triton.jit
def load_streams(tensor: Block, at: Place, S: tl.constexpr) -> Blocks:
    x = ()
    for j in tl.static_range(S.N):
        x += (load_tile(tensor + j * at.width, S.N * at.width, at),)
    return x


@triton.jit
def rounded(values: Block, like: Block) -> Block:
    """To the dtype that `like` points to, with ties to even."""
    if _IS_INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        # The interpreter's cast truncates, where a GPU's rounds. It also garbles subnormals, so zero must stay zero.
        bits = values.to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return values.to(like.dtype.element_ty)


@triton.jit
def as_operand(values: Block) -> Block:
    """For a product in bf16, which the interpreter lacks. The values must be exact in bf16."""
    return values.to(tl.float32 if _IS_INTERPRETED else tl.bfloat16)


@triton.jit
def in_two_pieces(values: Block) -> tuple[Block, Block]:
    """Both are exact in bf16, and their sum holds 16 bits of the values."""
    high = values.to(tl.bfloat16).to(tl.float32)
    return high, (values - high).to(tl.bfloat16).to(tl.float32)


@triton.jit
def sums_of_eight(values: Block) -> Block:
    """A thread holds eight neighbouring columns. Summing only those in a loop leaves threads to meet once, after it."""
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 8, 8)), 2)


@triton.jit
def zeros(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Blocks:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    return values


@triton.jit
def load_source(source: Source, at: Place, S: tl.constexpr) -> Blocks:
    """The streams after the source's writes."""
    x = load_streams(source.streams, at, S)
    if S.FIRST_GATES > 0:
        x = _written(x, source.gates, source.update, at, S.FIRST_GATES, S)
    if S.SECOND_GATES > 0:
        x = _written(x, source.second_gates, source.second_update, at, S.SECOND_GATES, S)
    return x


@triton.jit
def _written(x: Blocks, gates: Block, update: Block, at: Place, GATES: tl.constexpr, S: tl.constexpr) -> Blocks:
    """`H_res @ X + outer(post, update)`."""
    written, added = (), load_tile(update, at.width, at)
    for i in tl.static_range(S.N):
        if GATES == 2 * S.N:
            values = x[i]
        elif S.UNIT_SUMS:
            # Any origin cancels. Taking a stream leaves equal streams equal to the bit.
            values = x[0]
            for j in tl.static_range(1, S.N):
                values += load_each(gates + (2 + j) * S.N + i, GATES, at) * (x[j] - x[0])
        else:
            values = tl.zeros_like(added)
            for j in tl.static_range(S.N):
                values += load_each(gates + (2 + j) * S.N + i, GATES, at) * x[j]
        values += load_each(gates + S.N + i, GATES, at) * added
        written += (rounded(values, update).to(tl.float32),)
    return written


@triton.jit
def column(values: Block, index: tl.constexpr) -> Block:
    """`values[:, index : index + 1]`."""
    return tl.sum(tl.where((tl.arange(0, values.shape[1]) == index)[None, :], values, 0.0), 1, keep_dims=True)
