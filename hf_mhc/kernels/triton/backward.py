"""The backward kernels.

The backward pass of a read has these steps:

1. `through_gates` computes the gradient of each token's logits.
2. Two calls of `torch.mm` take that on to `phi`, and through `phi` to the streams.
3. `through_streams` completes the gradient of the streams.
4. `add_up` reduces the partial sums that the other steps have left.

No kernel here uses atomics, so repeated runs are bit-identical.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hf_mhc.core.mhc_reference import StreamsAndWrites, Weights
from hf_mhc.kernels.triton import sinkhorn
from hf_mhc.kernels.triton.gates import MIX, POST, PRE, alpha_of, logits_of, sigmoid
from hf_mhc.kernels.triton.tiles import (
    Block,
    Blocks,
    Constants,
    Tile,
    load_hidden,
    load_per_token,
    load_source,
    load_streams,
    load_tile,
    program_tile,
    store_hidden,
    store_pieces,
    store_streams,
    store_tile,
    thread_sums,
    token_block,
    zeros,
)
from hf_mhc.kernels.types import Downstream, Gradients


class Scratch(NamedTuple):
    """The scratch tensors that the kernels of one backward pass hand to each other. One that is not needed is None."""

    grad_product: Block  # [tokens, PIECES, PADDED], in the streams' dtype: the gradient of `phi @ vec(X)`
    rms_multiples: Block  # [tokens]: the streams' gradient through the RMS is this multiple of X
    sinkhorn_sums: Block  # [tokens, 2 * iters * SLOTS]: the row and column sums of Sinkhorn's rounds
    small_partials: Block  # [SIZE + 3, tokens]: each token's term of the gradients of the biases and the three alphas
    post_partials: Block  # [tiles of a row, tokens, N]: each tile's term of the gradient of the source's `post`
    grad_projected: Block  # [tokens, 2N]: the gradient of `weights.projected`, in a grouped layer's later read


@triton.jit(do_not_specialize=["tokens"])
def write_backward(
    inputs: StreamsAndWrites,
    grad_gates: Block,
    grad_update: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute and store the gradients of a write's `post` and of its update. A program covers one token.

    `inputs` has the write's gates and update, and in place of the streams the gradient of the written streams. The
    other gates get zeros, since the backward pass of the read differentiates the mixing.
    """
    t, k = token_block(tl.program_id(0), 1), tl.arange(0, 2 * S.SLOTS * max(2, S.SLOTS))
    grad_post = zeros(S.N, 1, COLUMNS // S.VECTOR)
    for first in range(0, width, COLUMNS):
        tile = Tile(t, tokens, first + tl.arange(0, COLUMNS), width)
        grad, update = load_streams(inputs.streams, tile, S), load_hidden(inputs.update, width, tile)
        total, sums = tl.zeros_like(update), ()
        for i in tl.static_range(S.N):
            total += load_per_token(inputs.gates + S.N + i, S.FIRST_GATES, tile) * grad[i]
            sums += (grad_post[i] + thread_sums(grad[i] * update, S),)
        grad_post = sums
        store_hidden(grad_update, width, tile, total)
    store_tile(grad_gates, S.FIRST_GATES, Tile(t, tokens, k, S.FIRST_GATES), _sums_as_columns(grad_post, k - S.N, S.N))


@triton.jit(do_not_specialize=["tokens"])
def mixing_gradient(
    source: StreamsAndWrites,
    grad: Block,
    out: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store the gradient of the mixing matrix, for a manifold that runs in PyTorch. A program covers one token.

    It loads the source and `grad`, the gradient of the mixed streams, and takes the dot product of each pair of
    streams.
    """
    t, k = token_block(tl.program_id(0), 1), tl.arange(0, S.SLOTS * S.SLOTS)
    _, mix_terms = _gate_products(source, grad, None, None, t, tokens, width, S, COLUMNS)
    store_tile(out, S.N * S.N, Tile(t, tokens, k, S.N * S.N), _sums_as_columns(mix_terms, k, S.N * S.N))


@triton.jit(do_not_specialize=["iters", "tokens"])
def through_gates(
    source: StreamsAndWrites,
    weights: Weights,
    constants: Constants,
    iters: Block,
    downstream: Downstream,
    work: Scratch,
    written: Block,
    out: Gradients,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Take the gradients of a read's results back through the gates, to the logits. A program covers one token.

    It passes over the source once, for the gradients of `pre` and of the mixing matrix. It then differentiates the
    sigmoids and Sinkhorn's rounds, and stores what follows for the later steps in `work`. If `written` is not None, it
    stores the source's written streams there, for the product that gives the gradient of `phi`.
    """
    t, i = token_block(tl.program_id(0), 1), tl.arange(0, S.SLOTS)
    grad_mixed = downstream.grad_mixed if S.SINKHORN else None
    if S.ONE_PASS and out.streams is not None:
        pre_terms = _in_one_pass(source, downstream, work, out, t, tokens, width, S, COLUMNS)
    else:
        products = _gate_products(source, grad_mixed, downstream.grad_hidden, written, t, tokens, width, S, COLUMNS)
        pre_terms, mix_terms = products

    gate_tile = Tile(t, tokens, i, S.N)
    gate = sigmoid(_logits(weights, downstream, gate_tile, PRE, S))
    grad = load_tile(downstream.grad_gates, S.GATES, gate_tile) + _sums_as_columns(pre_terms, i, S.N)
    through_rms = _store_section_gradients(
        weights, downstream, work, gate_tile, grad * gate * (1 - gate) * (0.0 if S.READS_WHOLE else 1.0), PRE, S
    )
    gate = sigmoid(_logits(weights, downstream, gate_tile, POST, S))
    grad = load_tile(downstream.grad_gates + S.N, S.GATES, gate_tile)
    through_rms += _store_section_gradients(
        weights, downstream, work, gate_tile, grad * gate * (1 - gate) * constants.post_scale, POST, S
    )
    if S.SINKHORN:
        entry, exists = sinkhorn.entries(S)
        mix_tile = Tile(t, tokens, tl.where(exists, entry, S.LOGITS), S.LOGITS)
        grad_mix = load_tile(downstream.grad_gates + 2 * S.N, S.GATES, mix_tile) + _sums_as_columns(
            mix_terms, mix_tile.columns, S.LOGITS
        )
        sinkhorn_sums, logits = (
            work.sinkhorn_sums + t * (2 * S.SLOTS) * iters,
            _logits(weights, downstream, mix_tile, MIX, S),
        )
        grad_logits = sinkhorn.backward(logits, grad_mix, sinkhorn_sums, iters, constants.sinkhorn_eps, S)
        through_rms += _store_section_gradients(
            weights, downstream, work, mix_tile, tl.where(exists[None, :], grad_logits, 0.0), MIX, S
        )
    elif S.LOGITS > 0:
        # These logits' gradient is given: by a manifold that runs in PyTorch, or by a grouped layer's later reads.
        extra_tile = Tile(t, tokens, tl.arange(0, S.ROWS), S.LOGITS)
        through_rms += _store_section_gradients(
            weights, downstream, work, extra_tile, load_tile(downstream.grad_logits, S.LOGITS, extra_tile), MIX, S
        )
    if weights.phi is not None:
        inverse_rms = load_per_token(downstream.projection + S.SIZE, S.SIZE + 1, gate_tile)
        multiple = -through_rms[:, None] * inverse_rms * inverse_rms / (S.N * width)
        tl.store(work.rms_multiples + t[:, None], multiple, (t < tokens)[:, None])
        # The matrix products also read the padding after the logits, so it must be zero.
        padding, stride = Tile(t, tokens, S.SIZE + tl.arange(0, 8), S.PADDED), S.PIECES * S.PADDED
        store_pieces(work.grad_product, stride, S.PADDED, padding, tl.zeros((1, 8), tl.float32), S)


@triton.jit(do_not_specialize=["tokens"])
def through_streams(
    source: StreamsAndWrites,
    downstream: Downstream,
    work: Scratch,
    out: Gradients,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Complete and store the gradients of the source's streams and update. A program covers COLUMNS of one token.

    With a `phi`, `out.streams` already holds the part of the gradient that came through it. If the source has a write,
    the program also stores its tile's term of the gradient of that write's `post`.
    """
    tile = program_tile(tokens, width, COLUMNS)
    post_terms = _store_source_gradients(source, downstream, work, out, tile, S)
    if S.FIRST_GATES > 0:
        tile_index = tl.program_id(0) % tl.cdiv(width, COLUMNS)
        for j in tl.static_range(S.N):
            tl.store(
                work.post_partials + (tile_index.to(tl.int64) * tokens + tile.rows) * S.N + j, tl.sum(post_terms[j], 1)
            )


@triton.jit
def _in_one_pass(
    source: StreamsAndWrites,
    downstream: Downstream,
    work: Scratch,
    out: Gradients,
    t: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Blocks:
    """Do the work of `through_streams` for one token, and return the terms of `pre`'s gradient from the same pass."""
    pre_terms, grad_post = zeros(S.N, 1, COLUMNS // S.VECTOR), zeros(S.N, 1, COLUMNS // S.VECTOR)
    for first in range(0, width, COLUMNS):
        tile = Tile(t, tokens, first + tl.arange(0, COLUMNS), width)
        x, grad_input = load_source(source, tile, S), load_hidden(downstream.grad_hidden, width, tile)
        post_terms, pre_sums, post_sums = _store_source_gradients(source, downstream, work, out, tile, S), (), ()
        for j in tl.static_range(S.N):
            pre_sums += (pre_terms[j] + thread_sums(x[j] * grad_input, S),)
            post_sums += (grad_post[j] + thread_sums(post_terms[j], S),)
        pre_terms, grad_post = pre_sums, post_sums
    if S.FIRST_GATES > 0:
        i = tl.arange(0, S.SLOTS)
        store_tile(work.post_partials, S.N, Tile(t, tokens, i, S.N), _sums_as_columns(grad_post, i, S.N))
    return pre_terms


@triton.jit
def _store_source_gradients(
    source: StreamsAndWrites, downstream: Downstream, work: Scratch, out: Gradients, tile: Tile, S: tl.constexpr
) -> Blocks:
    """Store one tile of the gradients of the source's streams and update. Return the terms of its `post`'s gradient.

    The streams' gradient is the sum of those through `pre @ X`, through `phi`, through the RMS and through the mixing.
    """
    width = tile.width
    grad_hidden, grad_mixed = (
        load_hidden(downstream.grad_hidden, width, tile),
        load_streams(downstream.grad_mixed, tile, S),
    )
    if work.grad_product is not None:
        x, through_phi, multiple = (
            load_source(source, tile, S),
            load_streams(out.streams, tile, S),
            load_per_token(work.rms_multiples, 1, tile),
        )
    grad_x = ()
    for j in tl.static_range(S.N):
        values = load_per_token(downstream.gates + j, S.GATES, tile) * grad_hidden
        if work.grad_product is not None:
            values += through_phi[j] + multiple * x[j]
        if not S.MIXES:
            values += grad_mixed[j]
        for i in tl.static_range(S.N if S.MIXES else 0):
            values += load_per_token(downstream.gates + (2 + j) * S.N + i, S.GATES, tile) * grad_mixed[i]
        grad_x += (values,)
    post_terms = zeros(S.N, 1, tile.columns.shape[0])
    if S.FIRST_GATES > 0:
        update, grad_update, post_terms = load_hidden(source.update, width, tile), tl.zeros_like(grad_hidden), ()
        for j in tl.static_range(S.N):
            grad_update += load_per_token(source.gates + S.N + j, S.FIRST_GATES, tile) * grad_x[j]
            post_terms += (grad_x[j] * update,)
        store_hidden(out.update, width, tile, grad_update)
    store_streams(out.streams, tile, grad_x, S)
    return post_terms


@triton.jit(do_not_specialize=["post_count", "tokens"])
def add_up(
    work: Scratch,
    post_count: Block,
    phi_partials: Block,
    out: Gradients,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add up the partial sums, and store the gradients of the biases, the alphas, the source's gates and `phi`.

    Each of the first SIZE + 3 programs sums one element of a bias or an alpha over the tokens. Each of the next sums
    COLUMNS elements of `post` over the tiles. Each of the rest sums 8 * COLUMNS elements of `phi` over the pieces.
    """
    index, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    first_phi_program = S.SIZE + 3 + tl.cdiv(tokens * S.N, COLUMNS)
    if index < S.SIZE + 3:
        _add_small(work.small_partials + index * tokens, tokens, index, out, S)
    elif index < first_phi_program:
        if work.post_partials is not None:
            flat_index = (index - (S.SIZE + 3)) * COLUMNS + offsets
            grad_post = _add_rows(work.post_partials, post_count, flat_index, tokens * S.N)
            pointers, exists = (
                out.gates + flat_index // S.N * S.FIRST_GATES + flat_index % S.N,
                flat_index < tokens * S.N,
            )
            # In rows of N, `post` is the second row of a token's gates. The other rows get zeros.
            for row in tl.static_range(S.FIRST_GATES // S.N):
                tl.store(pointers + row * S.N, grad_post if row == 1 else 0.0, exists)
    elif phi_partials is not None:
        phi_index = (index - first_phi_program) * (8 * COLUMNS) + tl.arange(0, 8 * COLUMNS)
        total_size, phi_size = S.SIZE * S.N * width, 2 * S.N * S.N * width
        grad_phi = _add_rows(phi_partials, S.PIECES, phi_index, S.PADDED * S.N * width)
        tl.store(out.phi + phi_index, grad_phi, phi_index < phi_size)
        if S.LOGITS > 0:
            grad_extra_phi = out.phi_res if S.MIXES else out.phi_later
            tl.store(
                grad_extra_phi + phi_index - phi_size, grad_phi, (phi_index >= phi_size) & (phi_index < total_size)
            )


@triton.jit
def _add_rows(partials: Block, count: Block, c: Block, length: Block) -> Block:
    """Return the sum of the columns `c` over the rows of a matrix `[count, length]`."""
    total = tl.zeros(c.shape, tl.float32)
    for row in range(count):
        total += tl.load(partials + tl.cast(row, tl.int64) * length + c, c < length, 0.0)
    return total


@triton.jit
def _add_small(partials: Block, count: Block, index: Block, out: Gradients, S: tl.constexpr) -> None:
    """Sum `count` values, and store the total as the gradient of the bias or alpha element number `index`.

    If the connection lacks that alpha, its values were never written, and the meaningless total is not stored.
    """
    offsets, sums = tl.arange(0, 2048), tl.zeros((2048,), tl.float32)
    for first in range(0, count, 2048):
        sums += tl.load(partials + first + offsets, first + offsets < count, 0.0)
    total = tl.sum(sums)
    tl.store(out.bias + index, total, index < 2 * S.N)
    if S.MIXES:
        tl.store(out.bias_res + index - 2 * S.N, total, (index >= 2 * S.N) & (index < S.SIZE))
    if out.alpha is not None:
        tl.store(out.alpha + index - S.SIZE, total, (index >= S.SIZE) & (index < S.SIZE + 2))
    if out.alpha_res is not None:
        tl.store(out.alpha_res, total, index == S.SIZE + 2)


@triton.jit
def _gate_products(
    source: StreamsAndWrites,
    grad_mixed: Block,
    grad_hidden: Block,
    written: Block,
    t: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[Blocks, Blocks]:
    """Pass over the tokens' columns, and return the terms of the gradients of `pre` and of the mixing matrix.

    Each entry is a dot product of a stream with `grad_hidden`, or with a stream of `grad_mixed`, and is returned as a
    block of per-thread sums for `_sums_as_columns`. Either gradient may be None. If `written` is not None, the source's
    written streams are stored there.
    """
    pre_terms, mix_terms = (
        zeros(S.N, t.shape[0], COLUMNS // S.VECTOR),
        zeros(S.N * S.N, t.shape[0], COLUMNS // S.VECTOR),
    )
    for first in range(0, width, COLUMNS):
        tile = Tile(t, tokens, first + tl.arange(0, COLUMNS), width)
        x = load_source(source, tile, S)
        if grad_hidden is not None:
            grad_input, pre_sums = load_hidden(grad_hidden, width, tile), ()
            for j in tl.static_range(S.N):
                pre_sums += (pre_terms[j] + thread_sums(x[j] * grad_input, S),)
            pre_terms = pre_sums
        if grad_mixed is not None:
            grad, mix_sums = load_streams(grad_mixed, tile, S), ()
            for j in tl.static_range(S.N):
                for i in tl.static_range(S.N):
                    # With unit sums, the write mixes the differences from stream 0, so that stream's weights get zero.
                    if S.UNIT_SUMS and j == 0:
                        mix_sums += (mix_terms[i],)
                    else:
                        mix_sums += (
                            mix_terms[j * S.N + i] + thread_sums((x[j] - x[0] if S.UNIT_SUMS else x[j]) * grad[i], S),
                        )
            mix_terms = mix_sums
        if written is not None:
            store_streams(written, tile, x, S)
    return pre_terms, mix_terms


@triton.jit
def _projected(weights: Weights, downstream: Downstream, tile: Tile, SECTION: tl.constexpr, S: tl.constexpr) -> Block:
    """Load a section of the forward pass's `phi @ vec(X) / rms(X)`, or return zeros for a static connection."""
    if weights.phi is not None:
        values = load_tile(downstream.projection + SECTION * S.N, S.SIZE + 1, tile)
    elif weights.projected is not None:
        values = load_tile(weights.projected + SECTION * S.N, 2 * S.N, tile)
    else:
        values = tl.zeros((tile.rows.shape[0], tile.columns.shape[0]), tl.float32)
    return values


@triton.jit
def _logits(weights: Weights, downstream: Downstream, tile: Tile, SECTION: tl.constexpr, S: tl.constexpr) -> Block:
    """Recompute a section's logits from the saved projection."""
    return logits_of(
        weights, _projected(weights, downstream, tile, SECTION, S), tile.columns, tile.columns < tile.width, SECTION, S
    )


@triton.jit
def _store_section_gradients(
    weights: Weights,
    downstream: Downstream,
    work: Scratch,
    tile: Tile,
    grad_logits: Block,
    SECTION: tl.constexpr,
    S: tl.constexpr,
) -> Block:
    """Store the gradients of a section's biases, alpha and projection in `work`, given that of its logits.

    Return the section's term of the gradient of `log(1 / rms(X))`.
    """
    small, stride = work.small_partials + tl.program_id(0), tl.num_programs(0).to(tl.int64)
    tl.store(small + (SECTION * S.N + tile.columns) * stride, tl.sum(grad_logits, 0), tile.columns < tile.width)
    grad_alpha = grad_logits * _projected(weights, downstream, tile, SECTION, S)
    if weights.alpha is not None:
        tl.store(small + (S.SIZE + SECTION) * stride, tl.sum(grad_alpha))
    if weights.projected is not None:
        store_tile(work.grad_projected + SECTION * S.N, 2 * S.N, tile, grad_logits * alpha_of(weights, SECTION))
    if weights.phi is not None:
        alpha, inverse_rms = (
            alpha_of(weights, SECTION),
            load_per_token(downstream.projection + S.SIZE, S.SIZE + 1, tile),
        )
        grad_product = grad_logits * alpha * inverse_rms
        store_pieces(work.grad_product + SECTION * S.N, S.PIECES * S.PADDED, S.PADDED, tile, grad_product, S)
        grad_alpha *= alpha
    return tl.sum(grad_alpha, 1)


@triton.jit
def _sums_as_columns(values: Blocks, k: Block, COUNT: tl.constexpr) -> Block:
    """Return a tile whose column `m` is the row sums of `values[k[m]]`, or 0 where `k[m]` is outside `range(COUNT)`."""
    result = tl.zeros((values[0].shape[0], k.shape[0]), tl.float32)
    for index in tl.static_range(COUNT):
        result = tl.where((k == index)[None, :], tl.sum(values[index], 1)[:, None], result)
    return result
