"""How near an exported model's greedy choices are to PyTorch's."""

import torch
from torch import Tensor

TOLERANCE = 1e-4


def max_logprob_error(actual: Tensor, expected: Tensor) -> float:
    """Of log-probabilities: the error at each token that `actual` chooses, and how far that is from the best one."""
    chosen = actual.argmax(-1, keepdim=True)
    errors = (actual - expected).gather(-1, chosen), expected.gather(-1, chosen) - expected.amax(-1, keepdim=True)
    return float(torch.cat(errors).abs().max())
