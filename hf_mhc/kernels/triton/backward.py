"""The backward kernels. That of a read is `through_gates`, `through_streams` and `add_up`.

None uses atomics, so a run repeats to the bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hf_mhc.kernels.triton import sinkhorn, stacked
from hf_mhc.kernels.triton.gates import MIX, POST, PRE, alpha_of, logits_of, sigmoid
from hf_mhc.kernels.triton.tiles import (
    Block,
    Blocks,
    Constants,
    Place,
    as_operand,
    in_two_pieces,
    load_each,
    load_source,
    load_streams,
    load_tile,
    store_tile,
    sums_of_eight,
    token_block,
    zeros,
)
from hf_mhc.kernels.types import Downstream, Source, Weights


class Work(NamedTuple):
    """What the kernels of one backward pass hand to each other."""

    factors: Block  # [tokens, SIZE]: the gradient of `phi @ vec(X)`. For bf16 streams, its high piece in bf16
    low_factors: Block  # and then its low piece
    multiples: Block  # [tokens]: of X, through the RMS
    notes: Block  # Sinkhorn's sums
    small_shares: Block  # [SIZE + 3, programs]: of the gradients of the biases, then of the three alphas
    phi_shares: Block  # [shares, SIZE, N * width]
    post_shares: Block  # [programs, tokens, N]


@triton.jit
def write_backward(
    given: Source,
    grad_gates: Block,
    grad_update: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALL_GATES: tl.constexpr,
) -> None:
    """The given streams are the gradient of the written ones."""
    t, k = token_block(tl.program_id(0), TOKENS), tl.arange(0, ALL_GATES)
    by_post = zeros(S.N, TOKENS, COLUMNS // 8)
    for first in range(0, width, COLUMNS):
        at = Place(t, tokens, first + tl.arange(0, COLUMNS), width)
        grad, update = load_streams(given.streams, at, S), load_tile(given.update, width, at)
        by_update, sums = tl.zeros_like(update), ()
        for i in tl.static_range(S.N):
            by_update += load_each(given.gates + S.N + i, S.FIRST_GATES, at) * grad[i]
            sums += (by_post[i] + sums_of_eight(grad[i] * update),)
        by_post = sums
        store_tile(grad_update, width, at, by_update)
    store_tile(grad_gates, S.FIRST_GATES, Place(t, tokens, k, S.FIRST_GATES), _side_by_side(by_post, k - S.N, S.N))


@triton.jit
def mixing_gradient(
    source: Source,
    grad: Block,
    out: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    t, k = token_block(tl.program_id(0), TOKENS), tl.arange(0, S.SLOTS * S.SLOTS)
    _, by_mix = _gate_products(source, grad, None, t, tokens, width, S, COLUMNS)
    store_tile(out, S.N * S.N, Place(t, tokens, k, S.N * S.N), _side_by_side(by_mix, k, S.N * S.N))


@triton.jit(do_not_specialize=["iters"])
def through_gates(
    source: Source,
    weights: Weights,
    constants: Constants,
    iters: Block,
    given: Downstream,
    work: Work,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From the gradients of what a read returned to those of its logits, for a few tokens."""
    t, i = token_block(tl.program_id(0), TOKENS), tl.arange(0, S.SLOTS)
    grad_mixed = given.grad_mixed if S.SINKHORN else None
    by_pre, by_mix = _gate_products(source, grad_mixed, given.grad_hidden, t, tokens, width, S, COLUMNS)

    gates = Place(t, tokens, i, S.N)
    share = sigmoid(_logits(weights, given, gates, PRE, S))
    grad = load_tile(given.grad_gates, S.GATES, gates) + _side_by_side(by_pre, i, S.N)
    through_rms = _onward(
        weights, given, work, gates, grad * share * (1 - share) * (0.0 if S.READS_WHOLE else 1.0), PRE, S
    )
    share = sigmoid(_logits(weights, given, gates, POST, S))
    grad = load_tile(given.grad_gates + S.N, S.GATES, gates)
    through_rms += _onward(weights, given, work, gates, grad * share * (1 - share) * constants.post_scale, POST, S)
    if S.SINKHORN:
        entry, exists = sinkhorn.entries(S)
        mix = Place(t, tokens, tl.where(exists, entry, S.LOGITS), S.LOGITS)
        grad_mix = load_tile(given.grad_gates + 2 * S.N, S.GATES, mix) + _side_by_side(by_mix, mix.c, S.LOGITS)
        notes, logits = work.notes + t * (2 * S.SLOTS) * iters, _logits(weights, given, mix, MIX, S)
        by_logits = sinkhorn.backward(logits, grad_mix, notes, iters, constants.sinkhorn_eps, S)
        through_rms += _onward(weights, given, work, mix, tl.where(exists[None, :], by_logits, 0.0), MIX, S)
    elif S.LOGITS > 0:
        outside = Place(t, tokens, tl.arange(0, S.ROWS), S.LOGITS)
        through_rms += _onward(weights, given, work, outside, load_tile(given.grad_logits, S.LOGITS, outside), MIX, S)
    if weights.phi is not None:
        inverse_rms = load_each(given.projection + S.SIZE, S.SIZE + 1, gates)
        multiple = -through_rms[:, None] * inverse_rms * inverse_rms / (S.N * width)
        tl.store(work.multiples + t[:, None], multiple, (t < tokens)[:, None])


@triton.jit
def through_streams(
    source: Source,
    weights: Weights,
    given: Downstream,
    work: Work,
    out: Source,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program keeps its columns of `phi`, and of its gradient, while its share of the tokens goes by."""
    first, k, j = tl.program_id(0) * COLUMNS, tl.arange(0, S.ROWS), tl.arange(0, S.SLOTS)
    by_phi = tl.zeros((S.ROWS, S.SLOTS * COLUMNS), tl.float32)
    if weights.phi is not None:
        phi = stacked.load_phi(weights, first, width, S, COLUMNS)
    if work.low_factors is not None:
        phi, low_phi = in_two_pieces(phi)
        phi, low_phi = as_operand(phi), as_operand(low_phi)
    for block in tl.range(tl.program_id(1), tl.cdiv(tokens, TOKENS), tl.num_programs(1), num_stages=STAGES):
        at = Place(token_block(block, TOKENS), tokens, first + tl.arange(0, COLUMNS), width)
        if weights.phi is not None:
            x, logits = stacked.load_source(source, at, S), Place(at.t, tokens, k, S.SIZE)
            factors = load_tile(work.factors, S.SIZE, logits)
        if work.low_factors is not None:
            factors, low = as_operand(factors), as_operand(load_tile(work.low_factors, S.SIZE, logits))
        if work.phi_shares is not None:
            flat = tl.reshape(x, (TOKENS, S.SLOTS * COLUMNS))
            if work.low_factors is not None:
                # Loaded again, the pieces arrive transposed, and threads need not exchange them.
                places, exists = at.t[None, :] * S.SIZE + k[:, None], (at.t < tokens)[None, :] & (k < S.SIZE)[:, None]
                by_phi = tl.dot(as_operand(tl.load(work.low_factors + places, exists, 0.0)), as_operand(flat), by_phi)
                by_phi = tl.dot(as_operand(tl.load(work.factors + places, exists, 0.0)), as_operand(flat), by_phi)
            else:
                by_phi = tl.dot(tl.trans(factors), flat, by_phi, input_precision=PRECISION)
        if out.streams is not None:
            by_x = stacked.load_gates(given.gates, S.GATES, 1, at, S) * stacked.load_row(given.grad_hidden, width, at)
            if weights.phi is not None:
                by_x += load_each(work.multiples, 1, at)[:, :, None] * x
                if work.low_factors is not None:
                    through_phi = tl.dot(factors, phi, tl.dot(factors, low_phi, tl.dot(low, phi)))
                else:
                    through_phi = tl.dot(factors, phi, input_precision=PRECISION)
                by_x += tl.reshape(through_phi, (TOKENS, S.SLOTS, COLUMNS))
            if S.LOGITS == 0:
                by_x += stacked.load(given.grad_mixed, at, S)
            for i in tl.static_range(S.N if S.LOGITS > 0 else 0):
                grad = stacked.load_row(given.grad_mixed + i * width, S.N * width, at)
                by_x += stacked.load_gates(given.gates + 2 * S.N + i, S.GATES, S.N, at, S) * grad
            stacked.store(out.streams, at, by_x, S)
            if S.FIRST_GATES > 0:
                post = stacked.load_gates(source.gates + S.N, S.FIRST_GATES, 1, at, S)
                store_tile(out.update, width, at, tl.sum(post * by_x, 1))
                by_post = tl.sum(by_x * stacked.load_row(source.update, width, at), 2)
                own = work.post_shares + tl.program_id(0).to(tl.int64) * tokens * S.N
                store_tile(own, S.N, Place(at.t, tokens, j, S.N), by_post)
    if work.phi_shares is not None:
        rows = tl.program_id(1).to(tl.int64) * S.SIZE + k
        offsets, exists = stacked.flat_columns(first, width, S, COLUMNS)
        tl.store(
            work.phi_shares + rows[:, None] * S.N * width + offsets[None, :],
            by_phi,
            (k < S.SIZE)[:, None] & exists[None, :],
        )


@triton.jit(do_not_specialize=["small_count", "phi_count", "post_count"])
def add_up(
    work: Work,
    small_count: Block,
    phi_count: Block,
    post_count: Block,
    grad_gates: Block,
    out: Weights,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum the shares. The first programs take a small weight each, the next `post`, and the rest `phi`."""
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    first_of_phi = S.SIZE + 3 + tl.cdiv(tokens * S.N, COLUMNS)
    if index < S.SIZE + 3:
        _add_small(work.small_shares + index * small_count, small_count, index, out, S)
    elif index < first_of_phi:
        if work.post_shares is not None:
            own = (index - (S.SIZE + 3)) * COLUMNS + lanes
            by_post = _add_rows(work.post_shares, post_count, own, tokens * S.N, 32)
            places, exists = grad_gates + own // S.N * S.FIRST_GATES + own % S.N, own < tokens * S.N
            for row in tl.static_range(S.FIRST_GATES // S.N):
                tl.store(places + row * S.N, by_post if row == 1 else 0.0, exists)
    elif work.phi_shares is not None:
        wide = (index - first_of_phi) * (8 * COLUMNS) + tl.arange(0, 8 * COLUMNS)
        whole, of_phi = S.SIZE * S.N * width, 2 * S.N * S.N * width
        by_phi = _add_rows(work.phi_shares, phi_count, wide, whole, 4)
        tl.store(out.phi + wide, by_phi, wide < of_phi)
        if S.LOGITS > 0:
            tl.store(out.phi_res + wide - of_phi, by_phi, (wide >= of_phi) & (wide < whole))


@triton.jit
def _add_rows(shares: Block, count: Block, c: Block, length: Block, ROWS: tl.constexpr) -> Block:
    total = tl.zeros((ROWS, c.shape[0]), tl.float32)
    for block in range(tl.cdiv(count, ROWS)):
        total += load_tile(shares, length, Place(token_block(block, ROWS), count, c, length))
    return tl.sum(total, 0)


@triton.jit
def _add_small(shares: Block, count: Block, index: Block, out: Weights, S: tl.constexpr) -> None:
    """The shares of an alpha that the connection lacks were never written, and go nowhere."""
    lanes, sums = tl.arange(0, 2048), tl.zeros((2048,), tl.float32)
    for first in range(0, count, 2048):
        sums += tl.load(shares + first + lanes, first + lanes < count, 0.0)
    total = tl.sum(sums)
    tl.store(out.bias + index, total, index < 2 * S.N)
    if S.LOGITS > 0:
        tl.store(out.bias_res + index - 2 * S.N, total, (index >= 2 * S.N) & (index < S.SIZE))
    if out.alpha is not None:
        tl.store(out.alpha + index - S.SIZE, total, (index >= S.SIZE) & (index < S.SIZE + 2))
    if out.alpha_res is not None:
        tl.store(out.alpha_res, total, index == S.SIZE + 2)


@triton.jit
def _gate_products(
    source: Source,
    grad_mixed: Block,
    grad_hidden: Block,
    t: Block,
    tokens: Block,
    width: Block,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[Blocks, Blocks]:
    """The gradients of `pre` and of the mixing matrix, with each entry still to be summed along its tile."""
    by_pre, by_mix = zeros(S.N, t.shape[0], COLUMNS // 8), zeros(S.N * S.N, t.shape[0], COLUMNS // 8)
    for first in range(0, width, COLUMNS):
        at = Place(t, tokens, first + tl.arange(0, COLUMNS), width)
        x = load_source(source, at, S)
        if grad_hidden is not None:
            incoming, pre_sums = load_tile(grad_hidden, width, at), ()
            for j in tl.static_range(S.N):
                pre_sums += (by_pre[j] + sums_of_eight(x[j] * incoming),)
            by_pre = pre_sums
        if grad_mixed is not None:
            grad, mix_sums = load_streams(grad_mixed, at, S), ()
            for j in tl.static_range(S.N):
                for i in tl.static_range(S.N):
                    if S.UNIT_SUMS and j == 0:
                        mix_sums += (by_mix[i],)
                    else:
                        mix_sums += (
                            by_mix[j * S.N + i] + sums_of_eight((x[j] - x[0] if S.UNIT_SUMS else x[j]) * grad[i]),
                        )
            by_mix = mix_sums
    return by_pre, by_mix


@triton.jit
def _projected(weights: Weights, given: Downstream, at: Place, SECTION: tl.constexpr, S: tl.constexpr) -> Block:
    if weights.phi is not None:
        values = load_tile(given.projection + SECTION * S.N, S.SIZE + 1, at)
    else:
        values = tl.zeros((at.t.shape[0], at.c.shape[0]), tl.float32)
    return values


@triton.jit
def _logits(weights: Weights, given: Downstream, at: Place, SECTION: tl.constexpr, S: tl.constexpr) -> Block:
    return logits_of(weights, _projected(weights, given, at, SECTION, S), at.c, at.c < at.width, SECTION, S)


@triton.jit
def _onward(
    weights: Weights, given: Downstream, work: Work, at: Place, by_logits: Block, SECTION: tl.constexpr, S: tl.constexpr
) -> Block:
    """Store what follows from the gradient of a section's logits. Returns its part of that of the RMS."""
    small, stride = work.small_shares + tl.program_id(0), tl.num_programs(0).to(tl.int64)
    tl.store(small + (SECTION * S.N + at.c) * stride, tl.sum(by_logits, 0), at.c < at.width)
    by_alpha = by_logits * _projected(weights, given, at, SECTION, S)
    if weights.phi is not None:
        tl.store(small + (S.SIZE + SECTION) * stride, tl.sum(by_alpha))
        alpha, inverse_rms = alpha_of(weights, SECTION), load_each(given.projection + S.SIZE, S.SIZE + 1, at)
        factors = by_logits * alpha * inverse_rms
        if work.low_factors is not None:
            factors, low = in_two_pieces(factors)
            store_tile(work.low_factors + SECTION * S.N, S.SIZE, at, low)
        store_tile(work.factors + SECTION * S.N, S.SIZE, at, factors)
        by_alpha *= alpha
    return tl.sum(by_alpha, 1)


@triton.jit
def _side_by_side(values: Blocks, k: Block, COUNT: tl.constexpr) -> Block:
    """The tile whose column is the sum of `values[k]`, and 0 where there is no such entry."""
    tile = tl.zeros((values[0].shape[0], k.shape[0]), tl.float32)
    for index in tl.static_range(COUNT):
        tile = tl.where((k == index)[None, :], tl.sum(values[index], 1)[:, None], tile)
    return tile
