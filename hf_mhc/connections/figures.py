"""The figures that the built-in kinds share."""

import torch
from torch import Tensor

from hf_mhc import kernels
from hf_mhc.connections.base import Figures, Select


def mappings(gates: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """Split the gates of n streams into each token's `pre`, `post` and H_res."""
    if gates.shape[-1] > 2 * n:
        h_res = gates[..., 2 * n :].unflatten(-1, (n, n)).mT
    else:
        h_res = torch.eye(n, dtype=gates.dtype, device=gates.device).expand(*gates.shape[:-1], n, n)
    return gates[..., :n], gates[..., n : 2 * n], h_res


def of_streams(route: kernels.Route, select: Select, carried: Tensor | None) -> tuple[Figures, Tensor]:
    """Return the figures of one read, and the product of H_res over the sublayers so far."""
    streams, gates = select(kernels.streams_of(route)).float(), select(route.gates).float()
    tokens, n, _ = streams.shape
    identity = torch.eye(n, device=gates.device).expand(tokens, n, n)
    pre, post, h_res = mappings(gates, n)
    product = h_res if carried is None or carried.shape != h_res.shape else h_res @ carried.to(h_res.device)
    inner = streams @ streams.mT
    norms = inner.diagonal(dim1=1, dim2=2).sqrt()
    found = of_mixing(h_res, identity, product) | {
        "pre": pre.mean(0),
        "post": post.mean(0),
        "column_error": (h_res.sum(1) - 1).abs().amax(),
        "stream_norms": norms.mean(0),
    }
    if n > 1:
        lengths = norms.unsqueeze(1) * norms.unsqueeze(2)
        cosines = torch.where(lengths == 0, 1, inner / lengths)
        found["similarity"] = (cosines.sum((1, 2)).mean() - n) / (n * (n - 1))
    return found, product


def of_mixing(h_res: Tensor, identity: Tensor, product: Tensor) -> Figures:
    """Each token's H_res comes on the first axis, as does its `product` over the sublayers so far."""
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


def movement(coefficients: Tensor, start: Tensor) -> Tensor:
    return (coefficients - start.to(coefficients.device)).abs().amax(-1).mean()
