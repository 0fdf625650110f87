"""The figures of one sublayer. Arguments have the tokens on their first axis, and each figure is a mean over them."""

import torch
from torch import Tensor

Figures = dict[str, Tensor]

# These are the worst over the tokens instead.
WORST = ("row_error", "column_error")


def of_streams(streams: Tensor, gates: Tensor, product: Tensor | None) -> tuple[Figures, Tensor]:
    """From streams `[T, n, C]`, their gates, and the product of the earlier H_res. Also returns the new product."""
    tokens, n, _ = streams.shape
    identity = torch.eye(n, device=gates.device).expand(tokens, n, n)
    h_res = gates[:, 2 * n :].unflatten(1, (n, n)).mT if gates.shape[1] > 2 * n else identity
    product = h_res if product is None else h_res @ product.to(h_res.device)
    inner = streams.float() @ streams.float().mT
    norms = inner.diagonal(dim1=1, dim2=2).sqrt()
    figures = _of_mixing(h_res, identity, product) | {
        "pre": gates[:, :n].mean(0),
        "post": gates[:, n : 2 * n].mean(0),
        "column_error": (h_res.sum(1) - 1).abs().amax(),
        "stream_norms": norms.mean(0),
    }
    if n > 1:
        lengths = norms.unsqueeze(1) * norms.unsqueeze(2)
        cosines = torch.where(lengths == 0, 1, inner / lengths)
        figures["similarity"] = (cosines.sum((1, 2)).mean() - n) / (n * (n - 1))
    return figures, product


def of_history(state: Tensor, weights: Tensor, size: int, paths: Tensor | None) -> tuple[Figures, Tensor]:
    """From the latest state `[T, C]`, the weights, and how much of the embedding the skips carry into each state."""
    paths = weights.new_ones(1) if paths is None else paths.to(weights.device)
    paths = torch.cat([(weights @ paths)[None], paths])[:size]
    row, plain = torch.nn.functional.pad(weights, (0, size - len(weights))), torch.eye(1, size, device=weights.device)
    figures = _of_mixing(row[None, None], plain[None], paths[0].view(1, 1, 1)) | {
        "pre": weights.new_ones(1),
        "post": weights.new_ones(1),
        "zero_share": (weights == 0).float().mean(),
        "stream_norms": state.float().norm(dim=1).mean()[None],
    }
    return figures, paths


def _of_mixing(h_res: Tensor, identity: Tensor, product: Tensor) -> Figures:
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
