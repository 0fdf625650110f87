"""The loads, stores and types that the Triton kernels share.

A tile is a block of shape `[tokens, columns]`. The streams are a tuple of N tiles, so that mixing them is elementwise.
Loads outside a tensor give 0. Token indices are 64-bit, and so are all offsets computed from them.

In all kernels, `S` is the `KernelSpec`, `t` is a block of token indices, `c` is a block of column indices, `i` and `j`
index streams, and `k` indexes logits. A source is a `StreamsAndWrites`: streams with up to two writes that are applied
as they are loaded. A token's gates are `pre`, `post` and, if the streams mix, the transpose of H_res.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from hf_mhc.core.mhc_reference import StreamsAndWrites

Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class KernelSpec(NamedTuple):
    """The compile-time constants of a kernel, which describe one connection."""

    N: int  # The number of streams.
    SLOTS: int  # N, rounded up to a power of two.
    VECTOR: int  # The number of a stream's values in one 128-bit load.
    PIECES: int  # The number of values in the streams' dtype that represent one fp32 operand of a product: 1 or 2.
    LOGITS: int  # The number of logits beyond the first 2N, for the mixing matrix or for a grouped layer's later reads.
    SIZE: int  # The number of all logits, 2N + LOGITS.
    ROWS: int  # SIZE, rounded up to a power of two.
    PADDED: int  # SIZE plus one for the sum of squares, rounded up to a multiple of 8 for fast matrix products.
    GATES: int  # The number of this connection's gates for each token.
    FIRST_GATES: int  # The same for the source's first write, or 0 if it has none.
    SECOND_GATES: int  # The same for the source's second write.
    MIXES: bool  # Whether this connection has a mixing matrix.
    ONE_PASS: bool  # Without `phi` and mixing, one pass over a token does all of a read, or of its backward pass.
    UNIT_SUMS: bool  # Whether the weights that make up each new stream sum to 1.
    READS_WHOLE: bool  # Whether `pre` is the constant 1.
    SINKHORN: bool  # Whether the kernels compute the mixing matrix. Any other manifold is left to PyTorch.
    SINKHORN_HAS_EPS: bool  # Whether each of Sinkhorn's steps adds an epsilon.


class Constants(NamedTuple):
    """The floating-point constants of a `Formula`, which kernels take as run-time arguments."""

    eps: float
    pre_eps: float
    post_scale: float
    post_eps: float
    sinkhorn_eps: float


class Tile(NamedTuple):
    """The indices of a tile in a matrix, with the matrix's bounds for masking. The rows are usually tokens."""

    rows: Block
    row_count: Block
    columns: Block
    width: Block


@triton.jit
def token_block(index: Block, TOKENS: tl.constexpr) -> Block:
    """Return the 64-bit indices of the `index`-th block of TOKENS tokens."""
    return tl.cast(index, tl.int64) * TOKENS + tl.arange(0, TOKENS)


@triton.jit
def program_tile(tokens: Block, width: Block, COLUMNS: tl.constexpr) -> Tile:
    """Return this program's tile: COLUMNS columns of one token. Neighbouring programs get neighbouring memory."""
    index, tiles_per_row = tl.program_id(0), tl.cdiv(width, COLUMNS)
    return Tile(
        token_block(index // tiles_per_row, 1), tokens, index % tiles_per_row * COLUMNS + tl.arange(0, COLUMNS), width
    )


@triton.jit
def _pointers_and_mask(tensor: Block, stride: Block, tile: Tile) -> tuple[Block, Block]:
    return tensor + tile.rows[:, None] * stride + tile.columns[None, :], (tile.rows < tile.row_count)[:, None] & (
        tile.columns < tile.width
    )[None, :]


@triton.jit
def load_tile(tensor: Block, stride: Block, tile: Tile) -> Block:
    """Load a tile of gates, weights or another small tensor, whose rows are `stride` elements apart."""
    pointers, mask = _pointers_and_mask(tensor, stride, tile)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_tile(tensor: Block, stride: Block, tile: Tile, values: Block) -> None:
    """Store a tile of gates, weights or another small tensor."""
    pointers, mask = _pointers_and_mask(tensor, stride, tile)
    tl.store(pointers, values, mask)


@triton.jit
def load_hidden(tensor: Block, stride: Block, tile: Tile) -> Block:
    """Load a tile of one stream, or of another tensor of its width, and return it in fp32.

    A test checks that this function and `store_hidden` compile to 128-bit accesses, so small tensors must not use them.
    """
    pointers, mask = _pointers_and_mask(tensor, stride, tile)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def store_hidden(tensor: Block, stride: Block, tile: Tile, values: Block) -> None:
    """Round a tile of fp32 values to the tensor's dtype, and store it."""
    pointers, mask = _pointers_and_mask(tensor, stride, tile)
    tl.store(pointers, rounded(values, tensor), mask)


@triton.jit
def store_pieces(tensor: Block, stride: Block, piece_offset: Block, tile: Tile, values: Block, S: tl.constexpr) -> None:
    """Store fp32 values in the tensor's dtype. With two pieces, also store the rounding error, at `piece_offset`."""
    high = rounded(values, tensor)
    store_tile(tensor, stride, tile, high)
    if S.PIECES == 2:
        store_tile(tensor + piece_offset, stride, tile, rounded(values - high.to(tl.float32), tensor))


@triton.jit
def load_per_token(tensor: Block, stride: Block, tile: Tile) -> Block:
    """Load one number for each of the tile's tokens, as a block `[tokens, 1]`."""
    return tl.load(tensor + tile.rows[:, None] * stride, (tile.rows < tile.row_count)[:, None], 0.0)


@triton.jit
def load_streams(tensor: Block, tile: Tile, S: tl.constexpr) -> Blocks:
    """Load the same tile of each of the N streams, in fp32."""
    x = ()
    for j in tl.static_range(S.N):
        x += (load_hidden(tensor + j * tile.width, S.N * tile.width, tile),)
    return x


@triton.jit
def store_streams(tensor: Block, tile: Tile, x: Blocks, S: tl.constexpr) -> None:
    """Store the same tile of each of the N streams."""
    for j in tl.static_range(S.N):
        store_hidden(tensor + j * tile.width, S.N * tile.width, tile, x[j])


@triton.jit
def rounded(values: Block, like: Block) -> Block:
    """Round fp32 values to the dtype that `like` points to, with ties to even."""
    if _IS_INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        # Triton's interpreter truncates where a GPU rounds, so round the bits first. The low bits are cleared too,
        # since zero would otherwise become a subnormal, which the interpreter's cast garbles.
        bits = values.to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return values.to(like.dtype.element_ty)


@triton.jit
def thread_sums(values: Block, S: tl.constexpr) -> Block:
    """Sum each run of VECTOR neighbouring columns, which one thread holds.

    This needs no exchange between threads. A loop accumulates these sums, and reduces across threads once, after it.
    """
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // S.VECTOR, S.VECTOR)), 2)


@triton.jit
def zeros(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Blocks:
    """Return a tuple of COUNT tiles of fp32 zeros."""
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    return values


@triton.jit
def load_source(source: StreamsAndWrites, tile: Tile, S: tl.constexpr) -> Blocks:
    """Load a tile of each stream, and return the tiles with the source's writes applied."""
    x = load_streams(source.streams, tile, S)
    if S.FIRST_GATES > 0:
        x = _apply_write(x, source.gates, source.update, source.streams, tile, S.FIRST_GATES, S)
    if S.SECOND_GATES > 0:
        x = _apply_write(x, source.second_gates, source.second_update, source.streams, tile, S.SECOND_GATES, S)
    return x


@triton.jit
def _apply_write(
    x: Blocks, gates: Block, update: Block, like: Block, tile: Tile, GATES: tl.constexpr, S: tl.constexpr
) -> Blocks:
    """Return `H_res @ X + outer(post, update)`, rounded as if it had been stored in `like`."""
    written, added = (), load_hidden(update, tile.width, tile)
    for i in tl.static_range(S.N):
        if GATES == 2 * S.N:
            values = x[i]
        elif S.UNIT_SUMS:
            # The weights sum to 1, so mixing the differences from stream 0 gives the same result. Unlike the plain sum,
            # it keeps equal streams bit-identical.
            values = x[0]
            for j in tl.static_range(1, S.N):
                values += load_per_token(gates + (2 + j) * S.N + i, GATES, tile) * (x[j] - x[0])
        else:
            values = tl.zeros_like(added)
            for j in tl.static_range(S.N):
                values += load_per_token(gates + (2 + j) * S.N + i, GATES, tile) * x[j]
        values += load_per_token(gates + S.N + i, GATES, tile) * added
        written += (rounded(values, like).to(tl.float32),)
    return written
