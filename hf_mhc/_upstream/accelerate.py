"""accelerate's private names."""

import torch
from accelerate import Accelerator, ParallelismConfig, big_modeling
from torch import nn


def execution_device(module: nn.Module) -> torch.device:
    """Where `module` computes. Offloading leaves its weights on the meta device between calls."""
    for part in module.modules():
        device = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(module.parameters()).device


def divide_sequences(accelerator: Accelerator, sizes: ParallelismConfig, model: nn.Module) -> None:
    """Context parallelism for a sharded model. Given `sizes` at its start, accelerate would shard it again."""
    accelerator.state.parallelism_config = sizes
    accelerator.state.device_mesh = sizes.get_device_mesh(accelerator.device.type)
    big_modeling._attach_context_parallel_hooks(model)
