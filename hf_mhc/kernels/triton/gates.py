"""From projections to gates. A connection's logits are three sections: `pre`, `post` and the mixing matrix."""

from typing import NamedTuple

import triton
import triton.language as tl

from hf_mhc.core.mhc_reference import Weights
from hf_mhc.kernels.triton import sinkhorn
from hf_mhc.kernels.triton.tiles import Block, Constants, Place, load_tile, store_tile
from hf_mhc.kernels.types import Reading

PRE, POST, MIX = (tl.constexpr(index) for index in range(3))


class Shares(NamedTuple):
    """The projection and the sum of squares, as the terms of a sum."""

    sums: Block  # [tokens, number, PADDED]
    number: Block


@triton.jit
def alpha_of(weights: Weights, SECTION: tl.constexpr) -> Block:
    if SECTION == MIX and weights.alpha_res is None:
        return 1.0  # Later reads apply their own.
    else:
        return tl.load(weights.alpha_res if SECTION == MIX else weights.alpha + SECTION)


@triton.jit
def logits_of(
    weights: Weights, projected: Block, k: Block, exists: Block, SECTION: tl.constexpr, S: tl.constexpr
) -> Block:
    """The section's logits at the places `k`."""
    bias = tl.load((weights.bias_res if SECTION == MIX else weights.bias + SECTION * S.N) + k, exists, 0.0)[None, :]
    if weights.alpha is not None:
        projected *= alpha_of(weights, SECTION)
    return projected + bias


@triton.jit
def sigmoid(z: Block) -> Block:
    # Correctly rounded division keeps the start's `post` at exactly 1.
    return tl.div_rn(tl.full(z.shape, 1.0, tl.float32), 1.0 + tl.exp(-z))


@triton.jit
def _sum_shares(shares: Shares, at: Place, k: Block, exists: Block, S: tl.constexpr, SHARES: tl.constexpr) -> Block:
    if shares.sums is None:
        return tl.zeros((at.t.shape[0], k.shape[0]), tl.float32)
    else:
        t, share = at.t[:, None, None], tl.arange(0, SHARES)[None, :, None]
        places = shares.sums + (t * shares.number + share) * S.PADDED + k[None, None, :]
        mask = (t < at.tokens) & (share < shares.number) & exists[None, None, :]
        # In decoding, other programs of the same launch have stored these.
        return tl.sum(tl.load(places, mask, 0.0, cache_modifier=".cg"), 1)


@triton.jit
def inverse_rms_of(squares: Block, width: Block, constants: Constants, S: tl.constexpr) -> Block:
    return tl.rsqrt(squares / (S.N * width) + constants.eps)


@triton.jit
def inverse_rms_from(shares: Shares, constants: Constants, at: Place, S: tl.constexpr, SHARES: tl.constexpr) -> Block:
    last = tl.full((1,), S.SIZE, tl.int32)
    squares = _sum_shares(shares, at, last, last > 0, S, SHARES)
    return squares if shares.sums is None else inverse_rms_of(squares, at.width, constants, S)


@triton.jit
def _own_logits(
    shares: Shares,
    inverse_rms: Block,
    weights: Weights,
    at: Place,
    SECTION: tl.constexpr,
    S: tl.constexpr,
    SHARES: tl.constexpr,
) -> Block:
    """Of `pre` or of `post`."""
    i = tl.arange(0, S.SLOTS)
    if weights.projected is not None:
        projected = load_tile(weights.projected + SECTION * S.N, 2 * S.N, Place(at.t, at.tokens, i, S.N))
    else:
        projected = _sum_shares(shares, at, i + SECTION * S.N, i < S.N, S, SHARES) * inverse_rms
    return logits_of(weights, projected, i, i < S.N, SECTION, S)


@triton.jit
def find_pre(
    shares: Shares,
    inverse_rms: Block,
    weights: Weights,
    constants: Constants,
    at: Place,
    S: tl.constexpr,
    SHARES: tl.constexpr,
) -> Block:
    z = _own_logits(shares, inverse_rms, weights, at, PRE, S, SHARES)
    return tl.full(z.shape, 1.0, tl.float32) if S.READS_WHOLE else sigmoid(z) + constants.pre_eps


@triton.jit
def store_gates(
    shares: Shares,
    inverse_rms: Block,
    weights: Weights,
    constants: Constants,
    iters: Block,
    out: Reading,
    at: Place,
    S: tl.constexpr,
    SHARES: tl.constexpr,
) -> Block:
    """Add up the shares of the projection, and store it and the gates. Returns `pre`."""
    t, tokens, i, k = at.t, at.tokens, tl.arange(0, S.SLOTS), tl.arange(0, S.ROWS)
    entry, exists = sinkhorn.entries(S)
    # All loads come before any store, so that they overlap.
    pre = find_pre(shares, inverse_rms, weights, constants, at, S, SHARES)
    z = _own_logits(shares, inverse_rms, weights, at, POST, S, SHARES)
    if S.SINKHORN:
        projected = _sum_shares(shares, at, 2 * S.N + entry, exists, S, SHARES) * inverse_rms
        mix = sinkhorn.forward(logits_of(weights, projected, entry, exists, MIX, S), iters, constants.sinkhorn_eps, S)
    else:  # The caller fills it.
        mix = tl.zeros((t.shape[0], S.SLOTS * S.SLOTS), tl.float32)
    if out.later is not None:
        later = _sum_shares(shares, at, 2 * S.N + k, k < S.LOGITS, S, SHARES) * inverse_rms
        store_tile(out.later, S.LOGITS, Place(t, tokens, k, S.LOGITS), later)
    if out.projection is not None:
        whole = _sum_shares(shares, at, k, k < S.SIZE, S, SHARES) * inverse_rms
        store_tile(out.projection, S.SIZE + 1, Place(t, tokens, k, S.SIZE), whole)
        store_tile(out.projection + S.SIZE, S.SIZE + 1, Place(t, tokens, tl.arange(0, 1), 1), inverse_rms)
    each = Place(t, tokens, i, S.N)
    store_tile(out.gates, S.GATES, each, pre)
    store_tile(out.gates + S.N, S.GATES, each, constants.post_scale * sigmoid(z) + constants.post_eps)
    if S.MIXES:
        store_tile(out.gates + 2 * S.N, S.GATES, Place(t, tokens, tl.where(exists, entry, S.N * S.N), S.N * S.N), mix)
    return pre
