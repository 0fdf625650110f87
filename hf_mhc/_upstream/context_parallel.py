"""accelerate's private names for context parallelism. The models must not import accelerate, hence this module."""

from accelerate import Accelerator, ParallelismConfig, big_modeling
from torch import nn


def divide_sequences(accelerator: Accelerator, sizes: ParallelismConfig, model: nn.Module) -> None:
    """Turn on context parallelism for a model that is sharded already.

    If the Accelerator were given `sizes` in its constructor, it would shard the model a second time.
    """
    accelerator.state.parallelism_config = sizes
    accelerator.state.device_mesh = sizes.get_device_mesh(accelerator.device.type)
    big_modeling._attach_context_parallel_hooks(model)
