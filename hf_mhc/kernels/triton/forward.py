"""The forward kernels. A read is `project`, `read`, and then the manifold."""

import triton
import triton.language as tl

from hf_mhc.kernels.triton.tiles import (
    Block,
    load_rows,
    load_source,
    load_stacked,
    load_tile,
    phi_columns,
    store_rows,
    store_tile,
    token_block,
)


@triton.jit
def write(
    streams: Block, earlier: Block, update: Block, written: Block, tokens: Block, width: Block,
    N: tl.constexpr, SLOTS: tl.constexpr, GATES: tl.constexpr, UNIT_SUMS: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, c = token_block(tl.program_id(0), TOKENS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = load_source(streams, earlier, update, t, tokens, c, width, N, SLOTS, GATES, UNIT_SUMS)
    store_tile(written, t, tokens, c, width, x, N)


@triton.jit
def project(
    streams: Block, earlier: Block, update: Block, phi: Block, phi_res: Block, written: Block, partial: Block,
    tokens: Block, width: Block,
    N: tl.constexpr, SLOTS: tl.constexpr, GATES: tl.constexpr, UNIT_SUMS: tl.constexpr, LOGITS: tl.constexpr,
    ROWS: tl.constexpr, PRECISION: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write any update. Over this program's share of the columns, sum `vec(X) @ phi` and the squares."""
    t, k = token_block(tl.program_id(0), TOKENS), tl.arange(0, ROWS)
    products, squares = tl.zeros((TOKENS, ROWS), tl.float32), tl.zeros((TOKENS,), tl.float32)
    for first in range(tl.program_id(1) * COLUMNS, width, tl.num_programs(1) * COLUMNS):
        c = first + tl.arange(0, COLUMNS)
        x = load_source(streams, earlier, update, t, tokens, c, width, N, SLOTS, GATES, UNIT_SUMS)
        if update is not None:
            store_tile(written, t, tokens, c, width, x, N)
        flat = tl.reshape(x, (TOKENS, SLOTS * COLUMNS))
        offsets, exists = phi_columns(first, width, N, SLOTS, COLUMNS)
        weights = load_stacked(phi, phi_res, k[None, :], offsets[:, None], exists[:, None], N * width, N, LOGITS)
        products = tl.dot(flat, weights, products, input_precision=PRECISION)
        squares += tl.sum(flat * flat, 1)
    size: tl.constexpr = 2 * N + LOGITS
    share, stride = partial + tl.program_id(1) * (size + 1), tl.num_programs(1) * (size + 1)
    store_rows(share, stride, t, tokens, k, size, products)
    tl.store(share + t * stride + size, squares, t < tokens)


@triton.jit
def read(
    streams: Block, partial: Block, alpha: Block, bias: Block, alpha_res: Block, bias_res: Block, hidden: Block,
    gates: Block, projection: Block, tokens: Block, width: Block, shares: Block, eps: Block,
    N: tl.constexpr, SLOTS: tl.constexpr, GATES: tl.constexpr, LOGITS: tl.constexpr, ROWS: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Finish the projection, store `pre`, `post` and as many mixing logits as fit, and form `pre @ X`."""
    t, k, i = token_block(tl.program_id(0), TOKENS), tl.arange(0, ROWS), tl.arange(0, SLOTS)
    size: tl.constexpr = 2 * N + LOGITS
    z = tl.zeros((TOKENS, ROWS), tl.float32) + load_stacked(bias, bias_res, k, 0, k < size, 1, N, LOGITS)[None, :]
    if partial is not None:
        products, squares = tl.zeros((TOKENS, ROWS), tl.float32), tl.zeros((TOKENS,), tl.float32)
        for share in range(shares):
            products += load_rows(partial + share * (size + 1), shares * (size + 1), t, tokens, k, size)
            squares += tl.load(partial + (t * shares + share) * (size + 1) + size, t < tokens, 0.0)
        inverse_rms = tl.rsqrt(squares / (N * width) + tl.cast(eps, tl.float32))
        products *= inverse_rms[:, None]
        gain = tl.load(alpha + k // N, k < 2 * N, 0.0)
        if LOGITS > 0:
            gain = tl.where(k < 2 * N, gain, tl.load(alpha_res))
        z += gain[None, :] * products
        if projection is not None:
            store_rows(projection, size + 1, t, tokens, k, size, products)
            tl.store(projection + t * (size + 1) + size, inverse_rms, t < tokens)

    # Correctly rounded division keeps the start's `post` at exactly 1.
    sigmoid = tl.div_rn(tl.full((TOKENS, ROWS), 1.0, tl.float32), 1.0 + tl.exp(-z))
    values = tl.where((k < N)[None, :], sigmoid if N > 1 else 1.0, tl.where((k < 2 * N)[None, :], 2 * sigmoid, z))
    store_rows(gates, GATES, t, tokens, k, GATES, values)
    pre = tl.sum(tl.where((k[None, :] == i[:, None])[None, :, :], values[:, None, :], 0.0), 2)
    for first in range(0, width, COLUMNS):
        c = first + tl.arange(0, COLUMNS)
        x = load_tile(streams, t, tokens, c, width, N, SLOTS)
        store_rows(hidden, width, t, tokens, c, width, tl.sum(pre[:, :, None] * x, 1))
