"""Device functions that turn a token's projection `phi @ vec(X)` into its gates.

A connection's logits have three sections: those of `pre`, of `post` and of the mixing matrix.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hf_mhc.core.mhc_reference import Weights
from hf_mhc.kernels.triton import sinkhorn
from hf_mhc.kernels.triton.tiles import Block, Constants, Tile, load_tile, store_tile
from hf_mhc.kernels.types import Reading

PRE, POST, MIX = (tl.constexpr(index) for index in range(3))


class PartialSums(NamedTuple):
    """Terms that add up to each token's projection, and at the index SIZE to its sum of squares.

    There is one term for each piece of `phi`, or in decoding one for each program that shares the token.
    """

    sums: Block  # [tokens, terms, PADDED], or None for a connection without `phi`
    terms: Block  # The number of terms for each token.


@triton.jit
def alpha_of(weights: Weights, SECTION: tl.constexpr) -> Block:
    """Load `alpha`, the scale of a section's projection."""
    if SECTION == MIX and weights.alpha_res is None:
        return 1.0  # This section is for the later reads of a grouped layer, which apply their own scales.
    else:
        return tl.load(weights.alpha_res if SECTION == MIX else weights.alpha + SECTION)


@triton.jit
def logits_of(
    weights: Weights, projected: Block, k: Block, exists: Block, SECTION: tl.constexpr, S: tl.constexpr
) -> Block:
    """Return `alpha * projected + bias` for the indices `k` of a section. `exists` masks those indices."""
    bias = tl.load((weights.bias_res if SECTION == MIX else weights.bias + SECTION * S.N) + k, exists, 0.0)[None, :]
    if weights.alpha is not None:
        projected *= alpha_of(weights, SECTION)
    return projected + bias


@triton.jit
def sigmoid(z: Block) -> Block:
    """Return the sigmoid, with a correctly rounded division, so that `post` is exactly 1 at initialisation."""
    return tl.div_rn(tl.full(z.shape, 1.0, tl.float32), 1.0 + tl.exp(-z))


@triton.jit
def _add_partials(
    partials: PartialSums, tile: Tile, k: Block, exists: Block, S: tl.constexpr, MAX_PARTS: tl.constexpr
) -> Block:
    """Load and add up the partial sums at the indices `k`, for each of the tile's tokens."""
    if partials.sums is None:
        return tl.zeros((tile.rows.shape[0], k.shape[0]), tl.float32)
    else:
        t, part = tile.rows[:, None, None], tl.arange(0, MAX_PARTS)[None, :, None]
        pointers = partials.sums + (t * partials.terms + part) * S.PADDED + k[None, None, :]
        mask = (t < tile.row_count) & (part < partials.terms) & exists[None, None, :]
        # In decoding, other programs of the same launch have stored these, so the load bypasses the L1 cache.
        return tl.sum(tl.load(pointers, mask, 0.0, cache_modifier=".cg"), 1)


@triton.jit
def inverse_rms_of(squares: Block, width: Block, constants: Constants, S: tl.constexpr) -> Block:
    """Return `1 / rms(X)`, given a token's sum of squares over all streams."""
    return tl.rsqrt(squares / (S.N * width) + constants.eps)


@triton.jit
def inverse_rms_from(
    partials: PartialSums, constants: Constants, tile: Tile, S: tl.constexpr, MAX_PARTS: tl.constexpr
) -> Block:
    """Return each token's `1 / rms(X)` from the partial sums, or 0 if there are none."""
    last = tl.full((1,), S.SIZE, tl.int32)
    squares = _add_partials(partials, tile, last, last > 0, S, MAX_PARTS)
    return squares if partials.sums is None else inverse_rms_of(squares, tile.width, constants, S)


@triton.jit
def _gate_logits(
    partials: PartialSums,
    inverse_rms: Block,
    weights: Weights,
    tile: Tile,
    SECTION: tl.constexpr,
    S: tl.constexpr,
    MAX_PARTS: tl.constexpr,
) -> Block:
    """Return the logits of `pre` or `post`, from the partial sums or from a grouped layer's first read."""
    i = tl.arange(0, S.SLOTS)
    if weights.projected is not None:
        projected = load_tile(weights.projected + SECTION * S.N, 2 * S.N, Tile(tile.rows, tile.row_count, i, S.N))
    else:
        projected = _add_partials(partials, tile, i + SECTION * S.N, i < S.N, S, MAX_PARTS) * inverse_rms
    return logits_of(weights, projected, i, i < S.N, SECTION, S)


@triton.jit
def find_pre(
    partials: PartialSums,
    inverse_rms: Block,
    weights: Weights,
    constants: Constants,
    tile: Tile,
    S: tl.constexpr,
    MAX_PARTS: tl.constexpr,
) -> Block:
    """Return `pre`, the weights with which the sublayer reads the streams, as a block `[tokens, SLOTS]`."""
    z = _gate_logits(partials, inverse_rms, weights, tile, PRE, S, MAX_PARTS)
    return tl.full(z.shape, 1.0, tl.float32) if S.READS_WHOLE else sigmoid(z) + constants.pre_eps


@triton.jit
def store_gates(
    partials: PartialSums,
    inverse_rms: Block,
    weights: Weights,
    constants: Constants,
    iters: Block,
    out: Reading,
    tile: Tile,
    S: tl.constexpr,
    MAX_PARTS: tl.constexpr,
) -> Block:
    """Compute the gates of the tile's tokens from the partial sums, store them, and return `pre`.

    If `out` has them, it also stores the normalised projection with `1 / rms(X)` for the backward pass, and the
    projection's part for the later reads of a grouped layer.
    """
    t, tokens, i, k = tile.rows, tile.row_count, tl.arange(0, S.SLOTS), tl.arange(0, S.ROWS)
    entry, exists = sinkhorn.entries(S)
    # The gates' loads come before any store, so that their latencies overlap.
    pre = find_pre(partials, inverse_rms, weights, constants, tile, S, MAX_PARTS)
    z = _gate_logits(partials, inverse_rms, weights, tile, POST, S, MAX_PARTS)
    if S.SINKHORN:
        projected = _add_partials(partials, tile, 2 * S.N + entry, exists, S, MAX_PARTS) * inverse_rms
        mix = sinkhorn.forward(logits_of(weights, projected, entry, exists, MIX, S), iters, constants.sinkhorn_eps, S)
    else:  # Any other manifold runs in PyTorch, which fills in the matrix afterwards.
        mix = tl.zeros((t.shape[0], S.SLOTS * S.SLOTS), tl.float32)
    if out.later is not None:
        later = _add_partials(partials, tile, 2 * S.N + k, k < S.LOGITS, S, MAX_PARTS) * inverse_rms
        store_tile(out.later, S.LOGITS, Tile(t, tokens, k, S.LOGITS), later)
    if out.projection is not None:
        projection = _add_partials(partials, tile, k, k < S.SIZE, S, MAX_PARTS) * inverse_rms
        store_tile(out.projection, S.SIZE + 1, Tile(t, tokens, k, S.SIZE), projection)
        store_tile(out.projection + S.SIZE, S.SIZE + 1, Tile(t, tokens, tl.arange(0, 1), 1), inverse_rms)
    gate_tile = Tile(t, tokens, i, S.N)
    store_tile(out.gates, S.GATES, gate_tile, pre)
    store_tile(out.gates + S.N, S.GATES, gate_tile, constants.post_scale * sigmoid(z) + constants.post_eps)
    if S.MIXES:
        store_tile(out.gates + 2 * S.N, S.GATES, Tile(t, tokens, tl.where(exists, entry, S.N * S.N), S.N * S.N), mix)
    return pre
