"""accelerate's private names for context parallelism. They stand apart, since the models must not import it."""

from accelerate import Accelerator, ParallelismConfig, big_modeling
from torch import nn


def divide_sequences(accelerator: Accelerator, sizes: ParallelismConfig, model: nn.Module) -> None:
    """Context parallelism for a sharded model. Given `sizes` at its start, accelerate would shard it again."""
    accelerator.state.parallelism_config = sizes
    accelerator.state.device_mesh = sizes.get_device_mesh(accelerator.device.type)
    big_modeling._attach_context_parallel_hooks(model)
