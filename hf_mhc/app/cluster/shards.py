"""Build, save and resume a model that Transformers shards as it is built, with checkpoints that hold whole tensors.

Trainer itself saves no optimizer for such a model. With whole tensors, any other layout can resume the run.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, TrainingArguments
from transformers.distributed import DistributedConfig

from hf_mhc.app import pretrained
from hf_mhc.app.recipe import Recipe
from hf_mhc.integrations.distributed.sharded_start import build_sharded

State = dict[str, Any]


def distributed_config(recipe: Recipe) -> DistributedConfig:
    sizes = recipe.parallelism
    return DistributedConfig(
        tp_size=sizes.tp_size,
        fsdp_size=sizes.dp_shard_size * sizes.cp_size,  # FSDP also reduces the gradients of context-parallel ranks.
        dp_replicate_size=sizes.dp_replicate_size,
        fsdp_mixed_precision=bool(recipe.training.get("bf16")),
    )


def from_scratch(build: Callable[[], PreTrainedModel], config: DistributedConfig) -> PreTrainedModel:
    """Initialise the model that `build` makes directly in shards, so that no process holds all of it."""
    config, device, meshes = PreTrainedModel.prepare_distribute_model(config)

    def shard(model: PreTrainedModel) -> None:
        # The sharding plans expect untied weights, as in `from_pretrained`, which also ties them last.
        for name in model.all_tied_weights_keys:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(model.get_parameter(name)))
        model.maybe_distribute_model(model, config, meshes)

    model = cast(PreTrainedModel, build_sharded(build, shard, device))
    model.tie_weights()
    return model


def load_whole_weights(model: PreTrainedModel, checkpoint: Path) -> None:
    """Hook the next `load_state_dict`, so that it gets the checkpoint's weights in the model's own names and shards.

    Trainer by itself would skip the experts of a family that stores them under other names.
    """

    def convert(_: object, stored: State, *__: object) -> None:
        hook.remove()
        current = model.state_dict()
        whole = dict(stored) if stored.keys() <= current.keys() else pretrained.load_any(str(checkpoint)).state_dict()
        stored.clear()
        stored.update({name: _sharded_as(current[name], value) for name, value in whole.items()})

    hook = model.register_load_state_dict_pre_hook(convert)


def load_whole_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Hook the optimizer's `load_state_dict`, so that it shards each whole tensor as its parameter is sharded."""

    def shard_state(_: object, stored: State) -> State:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state = {
            index: {name: _sharded_as(parameters[index], value) for name, value in parameter_state.items()}
            for index, parameter_state in stored["state"].items()
        }
        return stored | {"state": state}

    optimizer.register_load_state_dict_pre_hook(shard_state)


def save_whole_optimizer(optimizer: torch.optim.Optimizer, args: TrainingArguments) -> None:
    """Gather the optimizer's state, for the main process's next `state_dict` to return. Every process calls this."""
    whole: dict[int, State] = {}
    for index, parameter_state in optimizer.state_dict()["state"].items():
        for name, value in parameter_state.items():
            value = value.full_tensor() if isinstance(value, DTensor) else value
            if args.should_save:
                whole.setdefault(index, {})[name] = value.cpu() if isinstance(value, Tensor) else value

    def replace_state(_: object, stored: State) -> State:
        hooks.pop().remove()
        return stored | {"state": whole}

    hooks = [optimizer.register_state_dict_post_hook(replace_state)] if args.should_save else []


def _sharded_as(parameter: Tensor, value: object) -> object:
    if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.shape == parameter.shape:
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value
