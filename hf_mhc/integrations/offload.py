"""accelerate's offloading, which leaves weights on the meta device between calls."""

import torch
from torch import nn


def execution_device(module: nn.Module) -> torch.device:
    for part in module.modules():
        device = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(module.parameters()).device
