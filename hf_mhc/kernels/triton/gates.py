"""From projections to gates. A connection's logits are three sections: `pre`, `post` and the mixing matrix."""

import triton
import triton.language as tl

from hf_mhc.kernels.triton import sinkhorn
from hf_mhc.kernels.triton.tiles import Block, Constants, Place, store_tile
from hf_mhc.kernels.types import Reading, Weights

PRE, POST, MIX = (tl.constexpr(index) for index in range(3))


@triton.jit
def alpha_of(weights: Weights, SECTION: tl.constexpr) -> Block:
    return tl.load(weights.alpha_res if SECTION == MIX else weights.alpha + SECTION)


@triton.jit
def logits_of(
    weights: Weights, projected: Block, k: Block, exists: Block, SECTION: tl.constexpr, S: tl.constexpr
) -> Block:
    """The section's logits at the places `k`."""
    bias = tl.load((weights.bias_res if SECTION == MIX else weights.bias + SECTION * S.N) + k, exists, 0.0)[None, :]
    if weights.phi is not None:
        projected *= alpha_of(weights, SECTION)
    return projected + bias


@triton.jit
def sigmoid(z: Block) -> Block:
    # Correctly rounded division keeps the start's `post` at exactly 1.
    return tl.div_rn(tl.full(z.shape, 1.0, tl.float32), 1.0 + tl.exp(-z))


@triton.jit
def _sum_shares(
    partial: Block, shares: Block, t: Block, tokens: Block, k: Block, exists: Block, S: tl.constexpr
) -> Block:
    total = tl.zeros((t.shape[0], k.shape[0]), tl.float32)
    if partial is not None:
        for share in range(shares):
            places = partial + (t[:, None] * shares + share) * (S.SIZE + 1) + k[None, :]
            # In decoding, other programs of the same launch have stored these.
            total += tl.load(places, (t < tokens)[:, None] & exists[None, :], 0.0, cache_modifier=".cg")
    return total


@triton.jit
def store_gates(
    partial: Block,
    shares: Block,
    weights: Weights,
    constants: Constants,
    iters: Block,
    out: Reading,
    at: Place,
    S: tl.constexpr,
) -> Block:
    """Add up the shares of the projection, and store it and the gates. Returns `pre`."""
    t, tokens, i, k = at.t, at.tokens, tl.arange(0, S.SLOTS), tl.arange(0, S.ROWS)
    last = tl.full((1,), S.SIZE, tl.int32)
    squares = _sum_shares(partial, shares, t, tokens, last, last > 0, S)
    inverse_rms = tl.rsqrt(squares / (S.N * at.width) + constants.eps) if partial is not None else squares
    if out.projection is not None:
        projected = _sum_shares(partial, shares, t, tokens, k, k < S.SIZE, S) * inverse_rms
        store_tile(out.projection, S.SIZE + 1, Place(t, tokens, k, S.SIZE), projected)
        store_tile(out.projection, S.SIZE + 1, Place(t, tokens, last, S.SIZE + 1), inverse_rms)

    z = logits_of(weights, _sum_shares(partial, shares, t, tokens, i, i < S.N, S) * inverse_rms, i, i < S.N, PRE, S)
    pre = tl.full(z.shape, 1.0, tl.float32) if S.READS_WHOLE else sigmoid(z) + constants.pre_eps
    store_tile(out.gates, S.GATES, Place(t, tokens, i, S.N), pre)
    z = logits_of(
        weights, _sum_shares(partial, shares, t, tokens, S.N + i, i < S.N, S) * inverse_rms, i, i < S.N, POST, S
    )
    store_tile(
        out.gates + S.N, S.GATES, Place(t, tokens, i, S.N), constants.post_scale * sigmoid(z) + constants.post_eps
    )
    if S.SINKHORN:
        entry, exists = sinkhorn.entries(S)
        projected_mix = _sum_shares(partial, shares, t, tokens, 2 * S.N + entry, exists, S) * inverse_rms
        mix = sinkhorn.forward(
            logits_of(weights, projected_mix, entry, exists, MIX, S), iters, constants.sinkhorn_eps, S
        )
        tl.store(
            out.gates + t[:, None] * S.GATES + 2 * S.N + entry[None, :], mix, (t < tokens)[:, None] & exists[None, :]
        )
    elif S.LOGITS > 0:  # The caller fills it.
        room = Place(t, tokens, tl.arange(0, S.SLOTS * S.SLOTS), S.N * S.N)
        store_tile(out.gates + 2 * S.N, S.GATES, room, tl.zeros((t.shape[0], S.SLOTS * S.SLOTS), tl.float32))
    return pre
