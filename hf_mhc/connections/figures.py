"""The figures for `inspect` that the built-in kinds and the native connections share."""

import torch
from torch import Tensor

from hf_mhc import kernels
from hf_mhc.connections.base import Figures, Mappings, Select


def mappings(gates: Tensor, n: int) -> Mappings:
    """Split the gates of n streams, as the kernels lay them out, into each token's `pre`, `post` and `H_res`."""
    if gates.shape[-1] > 2 * n:
        h_res = gates[..., 2 * n :].unflatten(-1, (n, n)).mT
    else:
        h_res = torch.eye(n, dtype=gates.dtype, device=gates.device).expand(*gates.shape[:-1], n, n)
    return Mappings(gates[..., :n], gates[..., n : 2 * n], h_res)


def mappings_of(route: kernels.Route) -> Mappings:
    """Return each token's `pre`, `post` and `H_res` in the read that returned `route`."""
    return mappings(route.gates, route.skip.shape[-2])


def of_streams(route: kernels.Route, select: Select, carried: Tensor | None) -> tuple[Figures, Tensor]:
    """Return the figures of one read, and each token's product of H_res over the sublayers so far."""
    streams = select(kernels.streams_of(route)).float()
    tokens, n, _ = streams.shape
    identity = torch.eye(n, device=streams.device).expand(tokens, n, n)
    pre, post, h_res = mappings(select(route.gates).float(), n)
    product = h_res if carried is None or carried.shape != h_res.shape else h_res @ carried.to(h_res.device)
    inner_products = streams @ streams.mT
    norms = inner_products.diagonal(dim1=1, dim2=2).sqrt()
    found = of_mixing(h_res, identity, product) | {
        "pre": pre.mean(0),
        "post": post.mean(0),
        "column_error": (h_res.sum(1) - 1).abs().amax(),
        "stream_norms": norms.mean(0),
    }
    if n > 1:
        norm_products = norms.unsqueeze(1) * norms.unsqueeze(2)
        cosines = torch.where(norm_products == 0, 1, inner_products / norm_products)
        # The diagonal holds each stream's cosine with itself, which is 1 and must not count.
        found["similarity"] = (cosines.sum((1, 2)).mean() - n) / (n * (n - 1))
    return found, product


def of_mixing(h_res: Tensor, identity: Tensor, product: Tensor) -> Figures:
    """Return the figures of `h_res` and of its `product` over the sublayers so far. Both have the tokens first."""
    shares = torch.nn.functional.normalize(h_res.abs(), p=1, dim=2)
    return {
        "h_res": h_res.mean(0),
        "row_error": (h_res.sum(2) - 1).abs().amax(),
        "identity_distance": (h_res - identity).norm(dim=(1, 2)).mean(),
        "entropy": torch.special.entr(shares).sum(2).mean(),
        "zero_share": (h_res == 0).float().mean(),
        "forward_gain": product.sum(2).abs().amax(1).mean(),
        "backward_gain": product.sum(1).abs().amax(1).mean(),
    }


def since_initialisation(current: Mappings, initial: Mappings) -> Figures:
    """Return the initial coefficients, and the movement: each token's largest change from them, in the mean.

    `current` has the tokens on its first axis, and `initial` has no such axis.
    """
    changes = [(now - then.to(now.device)).flatten(1) for now, then in zip(current, initial, strict=True)]
    return {
        "movement": torch.cat(changes, 1).abs().amax(1).mean(),
        "initial_pre": initial.pre,
        "initial_post": initial.post,
        "initial_h_res": initial.H_res,
    }
