"""accelerate's private names."""

import torch
from torch import nn


def execution_device(module: nn.Module) -> torch.device:
    """Where `module` computes. Offloading leaves its weights on the meta device between calls."""
    for part in module.modules():
        device = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(module.parameters()).device
