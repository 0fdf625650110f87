"""The error by which an exported model's greedy generation is compared with PyTorch's."""

import torch
from torch import Tensor

TOLERANCE = 1e-4


def max_logprob_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest error between two sets of log-probabilities, at the tokens that `actual` ranks first.

    An error is the difference at such a token, or how far below its own best token `expected` puts it.
    """
    chosen = actual.argmax(-1, keepdim=True)
    difference = (actual - expected).gather(-1, chosen)
    below_best = expected.gather(-1, chosen) - expected.amax(-1, keepdim=True)
    return float(torch.cat([difference, below_best]).abs().max())
