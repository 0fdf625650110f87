"""The figures that the built-in kinds share."""

import torch
from torch import Tensor

from hf_mhc.connections.base import Figures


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
