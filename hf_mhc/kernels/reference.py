"""The core's reference with recomputation, and the reference for the gated read of Qwen4.

Autograd would keep copies of the streams in fp32. `recompute_in_backward` lets it keep none, with
bit-identical results.
"""

from functools import partial

import torch
from torch import Tensor

from hf_mhc.core import mhc_reference as core
from hf_mhc.core.mhc_reference import widen
from hf_mhc.kernels.recompute import recompute_in_backward

read = partial(core.read, recompute=recompute_in_backward)
read_state = partial(core.read_state, recompute=recompute_in_backward)
project_for_later = partial(core.project_for_later, recompute=recompute_in_backward)
mix = partial(core.mix, recompute=recompute_in_backward)
write = partial(core.write, recompute=recompute_in_backward)


def norm_streams(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise each stream by its own RMS, which is the first step of a gated read."""
    x = widen(streams)
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (1 + weight)).to(streams.dtype)


def gated_mean(streams: Tensor, logits: Tensor) -> Tensor:
    """Return the mean of the streams with a gate on each channel of each, which is the last step of a gated read."""
    return (widen(logits).sigmoid() * streams).mean(-2).to(streams.dtype)
