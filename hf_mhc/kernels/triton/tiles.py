"""Loads and stores that the kernels share.

A tile is `[tokens, columns]`, and the streams are a tuple of N tiles, so that mixing them is elementwise. Values
outside a tensor are 0. Token indices are 64-bit, and so are all offsets made from them.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from hf_mhc.core.mhc_reference import StreamsAndWrites

Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    N: int
    SLOTS: int  # N, rounded up to a power of two
    VECTOR: int  # values of a stream in one load
    PIECES: int  # of the streams' dtype, that stand for an fp32 operand of a product
    LOGITS: int  # beyond the first 2N: of the mixing matrix, or for later reads
    SIZE: int  # all the logits
    ROWS: int  # SIZE, rounded up to a power of two
    PADDED: int  # SIZE and a place for the sum of squares, rounded up to what matrix products run well with
    GATES: int  # of this connection
    FIRST_GATES: int  # of the source's writes
    SECOND_GATES: int
    MIXES: bool
    ONE_PASS: bool  # Without `phi` and mixing, one pass over a token does all of a read, or of its backward pass.
    UNIT_SUMS: bool
    READS_WHOLE: bool
    SINKHORN: bool
    SINKHORN_HAS_EPS: bool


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
def own_tile(tokens: Block, width: Block, COLUMNS: tl.constexpr) -> Place:
    """Some columns of one token. Neighbouring programs take neighbouring memory."""
    index, across = tl.program_id(0), tl.cdiv(width, COLUMNS)
    return Place(token_block(index // across, 1), tokens, index % across * COLUMNS + tl.arange(0, COLUMNS), width)


@triton.jit
def _places(tensor: Block, stride: Block, at: Place) -> tuple[Block, Block]:
    return tensor + at.t[:, None] * stride + at.c[None, :], (at.t < at.tokens)[:, None] & (at.c < at.width)[None, :]


@triton.jit
def load_tile(tensor: Block, stride: Block, at: Place) -> Block:
    """Of gates, weights and other small tensors."""
    places, exists = _places(tensor, stride, at)
    return tl.load(places, exists, 0.0)


@triton.jit
def store_tile(tensor: Block, stride: Block, at: Place, values: Block) -> None:
    places, exists = _places(tensor, stride, at)
    tl.store(places, values, exists)


@triton.jit
def load_hidden(tensor: Block, stride: Block, at: Place) -> Block:
    """Of a stream, or another tensor of its width and dtype. A test holds these loads and stores to 128 bits."""
    places, exists = _places(tensor, stride, at)
    return tl.load(places, exists, 0.0).to(tl.float32)


@triton.jit
def store_hidden(tensor: Block, stride: Block, at: Place, values: Block) -> None:
    places, exists = _places(tensor, stride, at)
    tl.store(places, rounded(values, tensor), exists)


@triton.jit
def store_pieces(tensor: Block, stride: Block, apart: Block, at: Place, values: Block, S: tl.constexpr) -> None:
    """The values in the tensor's dtype and, with two pieces, what the rounding lost."""
    high = rounded(values, tensor)
    store_tile(tensor, stride, at, high)
    if S.PIECES == 2:
        store_tile(tensor + apart, stride, at, rounded(values - high.to(tl.float32), tensor))


@triton.jit
def load_each(tensor: Block, stride: Block, at: Place) -> Block:
    """One number for each token, `[tokens, 1]`."""
    return tl.load(tensor + at.t[:, None] * stride, (at.t < at.tokens)[:, None], 0.0)


@triton.jit
def load_streams(tensor: Block, at: Place, S: tl.constexpr) -> Blocks:
    x = ()
    for j in tl.static_range(S.N):
        x += (load_hidden(tensor + j * at.width, S.N * at.width, at),)
    return x


@triton.jit
def store_streams(tensor: Block, at: Place, x: Blocks, S: tl.constexpr) -> None:
    for j in tl.static_range(S.N):
        store_hidden(tensor + j * at.width, S.N * at.width, at, x[j])


@triton.jit
def rounded(values: Block, like: Block) -> Block:
    """To the dtype that `like` points to, with ties to even."""
    if _IS_INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        # The interpreter's cast truncates, where a GPU's rounds. It also garbles subnormals, so zero must stay zero.
        bits = values.to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return values.to(like.dtype.element_ty)


@triton.jit
def thread_sums(values: Block, S: tl.constexpr) -> Block:
    """A thread holds neighbouring columns. Summing only those in a loop leaves threads to meet once, after it."""
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // S.VECTOR, S.VECTOR)), 2)


@triton.jit
def zeros(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Blocks:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    return values


@triton.jit
def load_source(source: StreamsAndWrites, at: Place, S: tl.constexpr) -> Blocks:
    """The streams after the source's writes."""
    x = load_streams(source.streams, at, S)
    if S.FIRST_GATES > 0:
        x = _written(x, source.gates, source.update, source.streams, at, S.FIRST_GATES, S)
    if S.SECOND_GATES > 0:
        x = _written(x, source.second_gates, source.second_update, source.streams, at, S.SECOND_GATES, S)
    return x


@triton.jit
def _written(
    x: Blocks, gates: Block, update: Block, like: Block, at: Place, GATES: tl.constexpr, S: tl.constexpr
) -> Blocks:
    """Return `H_res @ X + outer(post, update)`, rounded as if it had been stored in `like`."""
    written, added = (), load_hidden(update, at.width, at)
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
        written += (rounded(values, like).to(tl.float32),)
    return written
