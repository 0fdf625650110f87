"""The backward kernels. None uses atomics, so a run repeats to the bit."""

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
def _to_update(
    grad: Block, gates: Block, update: Block, grad_update: Block, t: Block, tokens: Block, c: Block, width: Block,
    N: tl.constexpr, GATES: tl.constexpr,
) -> Block:  # fmt: skip
    """From a tile of the written streams' gradient, store the update's, and return these columns' share of `post`'s."""
    post = load_rows(gates + N, GATES, t, tokens, tl.arange(0, grad.shape[1]), N)
    store_rows(grad_update, width, t, tokens, c, width, tl.sum(post[:, :, None] * grad, 1))
    return tl.sum(grad * load_rows(update, width, t, tokens, c, width)[:, None, :], 2)


@triton.jit
def write_backward(
    grad: Block, gates: Block, update: Block, grad_update: Block, grad_gates: Block, tokens: Block, width: Block,
    N: tl.constexpr, SLOTS: tl.constexpr, GATES: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, by_post = token_block(tl.program_id(0), TOKENS), tl.zeros((TOKENS, SLOTS), tl.float32)
    for first in range(0, width, COLUMNS):
        c = first + tl.arange(0, COLUMNS)
        tile = load_tile(grad, t, tokens, c, width, N, SLOTS)
        by_post += _to_update(tile, gates, update, grad_update, t, tokens, c, width, N, GATES)
    store_rows(grad_gates + N, GATES, t, tokens, tl.arange(0, SLOTS), N, by_post)


@triton.jit
def gate_gradients(
    streams: Block, earlier: Block, update: Block, grad: Block, grad_hidden: Block, grad_gates: Block, tokens: Block,
    width: Block,
    N: tl.constexpr, SLOTS: tl.constexpr, GATES: tl.constexpr, UNIT_SUMS: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, i = token_block(tl.program_id(0), TOKENS), tl.arange(0, SLOTS)
    by_pre, by_mix = tl.zeros((TOKENS, SLOTS), tl.float32), tl.zeros((TOKENS, SLOTS, SLOTS), tl.float32)
    for first in range(0, width, COLUMNS):
        c = first + tl.arange(0, COLUMNS)
        x = load_source(streams, earlier, update, t, tokens, c, width, N, SLOTS, GATES, UNIT_SUMS)
        by_pre += tl.sum(x * load_rows(grad_hidden, width, t, tokens, c, width)[:, None, :], 2)
        if GATES > 2 * N:
            if UNIT_SUMS:
                x -= tl.sum(tl.where((i == 0)[None, :, None], x, 0.0), 1)[:, None, :]
            for to in tl.static_range(N):
                column = tl.sum(x * load_rows(grad + to * width, N * width, t, tokens, c, width)[:, None, :], 2)
                by_mix += tl.where((i == to)[None, None, :], column[:, :, None], 0.0)
    store_rows(grad_gates, GATES, t, tokens, i, N, by_pre)
    if GATES > 2 * N:
        j, to = i[None, :, None], i[None, None, :]
        mask = (t < tokens)[:, None, None] & (j < N) & (to < N)
        tl.store(grad_gates + t[:, None, None] * GATES + (2 + j) * N + to, by_mix, mask)


@triton.jit
def read_backward(
    streams: Block, earlier: Block, update: Block, gates: Block, grad: Block, grad_hidden: Block, phi: Block,
    phi_res: Block, grad_projection: Block, grad_streams: Block, post_shares: Block, grad_update: Block,
    phi_shares: Block, tokens: Block, width: Block,
    N: tl.constexpr, SLOTS: tl.constexpr, GATES: tl.constexpr, UNIT_SUMS: tl.constexpr, LOGITS: tl.constexpr,
    ROWS: tl.constexpr, PRECISION: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps its columns of `phi`, and of its gradient, while its share of the tokens goes by."""
    first, k, i = tl.program_id(0) * COLUMNS, tl.arange(0, ROWS), tl.arange(0, SLOTS)
    c = first + tl.arange(0, COLUMNS)
    size: tl.constexpr = 2 * N + LOGITS
    offsets, exists = phi_columns(first, width, N, SLOTS, COLUMNS)
    by_phi = tl.zeros((ROWS, SLOTS * COLUMNS), tl.float32)
    if phi is not None:
        weights = load_stacked(phi, phi_res, k[:, None], offsets[None, :], exists[None, :], N * width, N, LOGITS)

    for block in range(tl.program_id(1), tl.cdiv(tokens, TOKENS), tl.num_programs(1)):
        t = token_block(block, TOKENS)
        if phi is not None:
            x = load_source(streams, earlier, update, t, tokens, c, width, N, SLOTS, GATES, UNIT_SUMS)
            by_projection = load_rows(grad_projection, size + 1, t, tokens, k, size)
        if phi_shares is not None:
            flat = tl.reshape(x, (TOKENS, SLOTS * COLUMNS))
            by_phi = tl.dot(tl.trans(by_projection), flat, by_phi, input_precision=PRECISION)
        if grad_streams is not None:
            pre = load_rows(gates, GATES, t, tokens, i, N)
            by_x = pre[:, :, None] * load_rows(grad_hidden, width, t, tokens, c, width)[:, None, :]
            if phi is not None:
                by_x += tl.load(grad_projection + t * (size + 1) + size, t < tokens, 0.0)[:, None, None] * x
                by_x += tl.reshape(tl.dot(by_projection, weights, input_precision=PRECISION), (TOKENS, SLOTS, COLUMNS))
            if GATES == 2 * N:
                by_x += load_tile(grad, t, tokens, c, width, N, SLOTS)
            else:
                for to in tl.static_range(N):
                    column = load_rows(gates + 2 * N + to, GATES, t, tokens, i * N, N * N)
                    by_x += (
                        column[:, :, None] * load_rows(grad + to * width, N * width, t, tokens, c, width)[:, None, :]
                    )
            store_tile(grad_streams, t, tokens, c, width, by_x, N)
            if update is not None:
                by_post = _to_update(by_x, earlier, update, grad_update, t, tokens, c, width, N, GATES)
                store_rows(post_shares + tl.program_id(0).to(tl.int64) * tokens * N, N, t, tokens, i, N, by_post)

    if phi_shares is not None:
        rows = tl.program_id(1).to(tl.int64) * size + k
        tl.store(
            phi_shares + rows[:, None] * N * width + offsets[None, :], by_phi, (k < size)[:, None] & exists[None, :]
        )
