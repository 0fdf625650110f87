"""The backward kernels. That of a read is `through_gates`, two products, `through_streams` and `add_up`.

None uses atomics, so a run repeats to the bit.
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
    Place,
    load_each,
    load_hidden,
    load_source,
    load_streams,
    load_tile,
    own_tile,
    store_hidden,
    store_pieces,
    store_streams,
    store_tile,
    thread_sums,
    token_block,
    zeros,
)
from hf_mhc.kernels.types import Downstream, Gradients


class Work(NamedTuple):
    """What the kernels of one backward pass hand to each other."""

    factors: Block  # [tokens, PIECES, PADDED], in the streams' dtype: the gradient of `phi @ vec(X)`
    multiples: Block  # [tokens]: of X, through the RMS
    notes: Block  # Sinkhorn's sums
    small_shares: Block  # [SIZE + 3, tokens]: of the gradients of the biases, then of the three alphas
    post_shares: Block  # [tiles of a row, tokens, N]
    grad_projected: Block  # [tokens, 2N]: what a later read has in place of `factors`


@triton.jit(do_not_specialize=["tokens"])
def write_backward(
    given: StreamsAndWrites,
    grad_gates: Block,
    grad_update: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The given streams are the gradient of the written ones."""
    t, k = token_block(tl.program_id(0), 1), tl.arange(0, 2 * S.SLOTS * max(2, S.SLOTS))
    grad_post = zeros(S.N, 1, COLUMNS // S.VECTOR)
    for first in range(0, width, COLUMNS):
        at = Place(t, tokens, first + tl.arange(0, COLUMNS), width)
        grad, update = load_streams(given.streams, at, S), load_hidden(given.update, width, at)
        total, sums = tl.zeros_like(update), ()
        for i in tl.static_range(S.N):
            total += load_each(given.gates + S.N + i, S.FIRST_GATES, at) * grad[i]
            sums += (grad_post[i] + thread_sums(grad[i] * update, S),)
        grad_post = sums
        store_hidden(grad_update, width, at, total)
    store_tile(grad_gates, S.FIRST_GATES, Place(t, tokens, k, S.FIRST_GATES), _side_by_side(grad_post, k - S.N, S.N))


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
    t, k = token_block(tl.program_id(0), 1), tl.arange(0, S.SLOTS * S.SLOTS)
    _, mix_terms = _gate_products(source, grad, None, None, t, tokens, width, S, COLUMNS)
    store_tile(out, S.N * S.N, Place(t, tokens, k, S.N * S.N), _side_by_side(mix_terms, k, S.N * S.N))


@triton.jit(do_not_specialize=["iters", "tokens"])
def through_gates(
    source: StreamsAndWrites,
    weights: Weights,
    constants: Constants,
    iters: Block,
    given: Downstream,
    work: Work,
    written: Block,
    out: Gradients,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From the gradients of what a read returned to those of its logits. It also stores the written streams."""
    t, i = token_block(tl.program_id(0), 1), tl.arange(0, S.SLOTS)
    grad_mixed = given.grad_mixed if S.SINKHORN else None
    if S.ONE_PASS and out.streams is not None:
        pre_terms = _in_one_pass(source, given, work, out, t, tokens, width, S, COLUMNS)
    else:
        products = _gate_products(source, grad_mixed, given.grad_hidden, written, t, tokens, width, S, COLUMNS)
        pre_terms, mix_terms = products

    gates = Place(t, tokens, i, S.N)
    share = sigmoid(_logits(weights, given, gates, PRE, S))
    grad = load_tile(given.grad_gates, S.GATES, gates) + _side_by_side(pre_terms, i, S.N)
    through_rms = _onward(
        weights, given, work, gates, grad * share * (1 - share) * (0.0 if S.READS_WHOLE else 1.0), PRE, S
    )
    share = sigmoid(_logits(weights, given, gates, POST, S))
    grad = load_tile(given.grad_gates + S.N, S.GATES, gates)
    through_rms += _onward(weights, given, work, gates, grad * share * (1 - share) * constants.post_scale, POST, S)
    if S.SINKHORN:
        entry, exists = sinkhorn.entries(S)
        mix = Place(t, tokens, tl.where(exists, entry, S.LOGITS), S.LOGITS)
        grad_mix = load_tile(given.grad_gates + 2 * S.N, S.GATES, mix) + _side_by_side(mix_terms, mix.c, S.LOGITS)
        notes, logits = work.notes + t * (2 * S.SLOTS) * iters, _logits(weights, given, mix, MIX, S)
        grad_logits = sinkhorn.backward(logits, grad_mix, notes, iters, constants.sinkhorn_eps, S)
        through_rms += _onward(weights, given, work, mix, tl.where(exists[None, :], grad_logits, 0.0), MIX, S)
    elif S.LOGITS > 0:
        outside = Place(t, tokens, tl.arange(0, S.ROWS), S.LOGITS)
        through_rms += _onward(weights, given, work, outside, load_tile(given.grad_logits, S.LOGITS, outside), MIX, S)
    if weights.phi is not None:
        inverse_rms = load_each(given.projection + S.SIZE, S.SIZE + 1, gates)
        multiple = -through_rms[:, None] * inverse_rms * inverse_rms / (S.N * width)
        tl.store(work.multiples + t[:, None], multiple, (t < tokens)[:, None])
        padding, stride = Place(t, tokens, S.SIZE + tl.arange(0, 8), S.PADDED), S.PIECES * S.PADDED
        store_pieces(work.factors, stride, S.PADDED, padding, tl.zeros((1, 8), tl.float32), S)


@triton.jit(do_not_specialize=["tokens"])
def through_streams(
    source: StreamsAndWrites,
    given: Downstream,
    work: Work,
    out: Gradients,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Finish the streams' gradient in place. With a `phi`, it holds the part that came through the projection."""
    at = own_tile(tokens, width, COLUMNS)
    post_terms = _to_source(source, given, work, out, at, S)
    if S.FIRST_GATES > 0:
        tile = tl.program_id(0) % tl.cdiv(width, COLUMNS)
        for j in tl.static_range(S.N):
            tl.store(work.post_shares + (tile.to(tl.int64) * tokens + at.t) * S.N + j, tl.sum(post_terms[j], 1))


@triton.jit
def _in_one_pass(
    source: StreamsAndWrites,
    given: Downstream,
    work: Work,
    out: Gradients,
    t: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Blocks:
    """The work of `through_streams` too. Returns the gradient of `pre`, as `_gate_products` does."""
    pre_terms, grad_post = zeros(S.N, 1, COLUMNS // S.VECTOR), zeros(S.N, 1, COLUMNS // S.VECTOR)
    for first in range(0, width, COLUMNS):
        at = Place(t, tokens, first + tl.arange(0, COLUMNS), width)
        x, incoming = load_source(source, at, S), load_hidden(given.grad_hidden, width, at)
        post_terms, pre_sums, post_sums = _to_source(source, given, work, out, at, S), (), ()
        for j in tl.static_range(S.N):
            pre_sums += (pre_terms[j] + thread_sums(x[j] * incoming, S),)
            post_sums += (grad_post[j] + thread_sums(post_terms[j], S),)
        pre_terms, grad_post = pre_sums, post_sums
    if S.FIRST_GATES > 0:
        i = tl.arange(0, S.SLOTS)
        store_tile(work.post_shares, S.N, Place(t, tokens, i, S.N), _side_by_side(grad_post, i, S.N))
    return pre_terms


@triton.jit
def _to_source(
    source: StreamsAndWrites, given: Downstream, work: Work, out: Gradients, at: Place, S: tl.constexpr
) -> Blocks:
    """Store the gradients of the streams and of the update. Returns the terms of that of the source's `post`."""
    width = at.width
    grad_hidden, grad_mixed = load_hidden(given.grad_hidden, width, at), load_streams(given.grad_mixed, at, S)
    if work.factors is not None:
        x, so_far, multiple = (
            load_source(source, at, S),
            load_streams(out.streams, at, S),
            load_each(work.multiples, 1, at),
        )
    grad_x = ()
    for j in tl.static_range(S.N):
        values = load_each(given.gates + j, S.GATES, at) * grad_hidden
        if work.factors is not None:
            values += so_far[j] + multiple * x[j]
        if not S.MIXES:
            values += grad_mixed[j]
        for i in tl.static_range(S.N if S.MIXES else 0):
            values += load_each(given.gates + (2 + j) * S.N + i, S.GATES, at) * grad_mixed[i]
        grad_x += (values,)
    post_terms = zeros(S.N, 1, at.c.shape[0])
    if S.FIRST_GATES > 0:
        update, grad_update, post_terms = load_hidden(source.update, width, at), tl.zeros_like(grad_hidden), ()
        for j in tl.static_range(S.N):
            grad_update += load_each(source.gates + S.N + j, S.FIRST_GATES, at) * grad_x[j]
            post_terms += (grad_x[j] * update,)
        store_hidden(out.update, width, at, grad_update)
    store_streams(out.streams, at, grad_x, S)
    return post_terms


@triton.jit(do_not_specialize=["post_count", "tokens"])
def add_up(
    work: Work,
    post_count: Block,
    phi_shares: Block,
    out: Gradients,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum the shares. The first programs take a small weight each, the next `post`, and the rest `phi`."""
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    first_of_phi = S.SIZE + 3 + tl.cdiv(tokens * S.N, COLUMNS)
    if index < S.SIZE + 3:
        _add_small(work.small_shares + index * tokens, tokens, index, out, S)
    elif index < first_of_phi:
        if work.post_shares is not None:
            own = (index - (S.SIZE + 3)) * COLUMNS + lanes
            grad_post = _add_rows(work.post_shares, post_count, own, tokens * S.N)
            places, exists = out.gates + own // S.N * S.FIRST_GATES + own % S.N, own < tokens * S.N
            for row in tl.static_range(S.FIRST_GATES // S.N):
                tl.store(places + row * S.N, grad_post if row == 1 else 0.0, exists)
    elif phi_shares is not None:
        wide = (index - first_of_phi) * (8 * COLUMNS) + tl.arange(0, 8 * COLUMNS)
        whole, of_phi = S.SIZE * S.N * width, 2 * S.N * S.N * width
        grad_phi = _add_rows(phi_shares, S.PIECES, wide, S.PADDED * S.N * width)
        tl.store(out.phi + wide, grad_phi, wide < of_phi)
        if S.LOGITS > 0:
            further = out.phi_res if S.MIXES else out.phi_later
            tl.store(further + wide - of_phi, grad_phi, (wide >= of_phi) & (wide < whole))


@triton.jit
def _add_rows(shares: Block, count: Block, c: Block, length: Block) -> Block:
    total = tl.zeros(c.shape, tl.float32)
    for row in range(count):
        total += tl.load(shares + tl.cast(row, tl.int64) * length + c, c < length, 0.0)
    return total


@triton.jit
def _add_small(shares: Block, count: Block, index: Block, out: Gradients, S: tl.constexpr) -> None:
    """The shares of an alpha that the connection lacks were never written, and go nowhere."""
    lanes, sums = tl.arange(0, 2048), tl.zeros((2048,), tl.float32)
    for first in range(0, count, 2048):
        sums += tl.load(shares + first + lanes, first + lanes < count, 0.0)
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
    """The gradients of `pre` and of the mixing matrix, with each entry still to be summed along its tile."""
    pre_terms, mix_terms = (
        zeros(S.N, t.shape[0], COLUMNS // S.VECTOR),
        zeros(S.N * S.N, t.shape[0], COLUMNS // S.VECTOR),
    )
    for first in range(0, width, COLUMNS):
        at = Place(t, tokens, first + tl.arange(0, COLUMNS), width)
        x = load_source(source, at, S)
        if grad_hidden is not None:
            incoming, pre_sums = load_hidden(grad_hidden, width, at), ()
            for j in tl.static_range(S.N):
                pre_sums += (pre_terms[j] + thread_sums(x[j] * incoming, S),)
            pre_terms = pre_sums
        if grad_mixed is not None:
            grad, mix_sums = load_streams(grad_mixed, at, S), ()
            for j in tl.static_range(S.N):
                for i in tl.static_range(S.N):
                    if S.UNIT_SUMS and j == 0:
                        mix_sums += (mix_terms[i],)
                    else:
                        mix_sums += (
                            mix_terms[j * S.N + i] + thread_sums((x[j] - x[0] if S.UNIT_SUMS else x[j]) * grad[i], S),
                        )
            mix_terms = mix_sums
        if written is not None:
            store_streams(written, at, x, S)
    return pre_terms, mix_terms


@triton.jit
def _projected(weights: Weights, given: Downstream, at: Place, SECTION: tl.constexpr, S: tl.constexpr) -> Block:
    if weights.phi is not None:
        values = load_tile(given.projection + SECTION * S.N, S.SIZE + 1, at)
    elif weights.projected is not None:
        values = load_tile(weights.projected + SECTION * S.N, 2 * S.N, at)
    else:
        values = tl.zeros((at.t.shape[0], at.c.shape[0]), tl.float32)
    return values


@triton.jit
def _logits(weights: Weights, given: Downstream, at: Place, SECTION: tl.constexpr, S: tl.constexpr) -> Block:
    return logits_of(weights, _projected(weights, given, at, SECTION, S), at.c, at.c < at.width, SECTION, S)


@triton.jit
def _onward(
    weights: Weights,
    given: Downstream,
    work: Work,
    at: Place,
    grad_logits: Block,
    SECTION: tl.constexpr,
    S: tl.constexpr,
) -> Block:
    """Store what follows from the gradient of a section's logits. Returns its part of that of the RMS."""
    small, stride = work.small_shares + tl.program_id(0), tl.num_programs(0).to(tl.int64)
    tl.store(small + (SECTION * S.N + at.c) * stride, tl.sum(grad_logits, 0), at.c < at.width)
    grad_alpha = grad_logits * _projected(weights, given, at, SECTION, S)
    if weights.alpha is not None:
        tl.store(small + (S.SIZE + SECTION) * stride, tl.sum(grad_alpha))
    if weights.projected is not None:
        store_tile(work.grad_projected + SECTION * S.N, 2 * S.N, at, grad_logits * alpha_of(weights, SECTION))
    if weights.phi is not None:
        alpha, inverse_rms = alpha_of(weights, SECTION), load_each(given.projection + S.SIZE, S.SIZE + 1, at)
        factors = grad_logits * alpha * inverse_rms
        store_pieces(work.factors + SECTION * S.N, S.PIECES * S.PADDED, S.PADDED, at, factors, S)
        grad_alpha *= alpha
    return tl.sum(grad_alpha, 1)


@triton.jit
def _side_by_side(values: Blocks, k: Block, COUNT: tl.constexpr) -> Block:
    """The tile whose column is the sum of `values[k]`, and 0 where there is no such entry."""
    tile = tl.zeros((values[0].shape[0], k.shape[0]), tl.float32)
    for index in tl.static_range(COUNT):
        tile = tl.where((k == index)[None, :], tl.sum(values[index], 1)[:, None], tile)
    return tile
