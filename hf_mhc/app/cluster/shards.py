"""A model that Transformers shards as it is built, with checkpoints that hold whole tensors.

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
        fsdp_size=sizes.dp_shard_size * sizes.cp_size,  # FSDP also joins the gradients of a sequence's parts.
        dp_replicate_size=sizes.dp_replicate_size,
        fsdp_mixed_precision=bool(recipe.training.get("bf16")),
    )


def from_scratch(build: Callable[[], PreTrainedModel], config: DistributedConfig) -> PreTrainedModel:
    config, device, meshes = PreTrainedModel.prepare_distribute_model(config)

    def shard(model: PreTrainedModel) -> None:
        # As in `from_pretrained`, whose plans count on weights that are tied last.
        for name in model.all_tied_weights_keys:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(model.get_parameter(name)))
        model.maybe_distribute_model(model, config, meshes)

    model = cast(PreTrainedModel, build_sharded(build, shard, device))
    model.tie_weights()
    return model


def load_whole_weights(model: PreTrainedModel, checkpoint: Path) -> None:
    """Trainer's next load gets this checkpoint's weights in the model's own layout and shards.

    By itself, it would pass over the experts of a family that stores them under other names.
    """

    def convert(_: object, stored: State, *__: object) -> None:
        hook.remove()
        own = model.state_dict()
        whole = dict(stored) if stored.keys() <= own.keys() else pretrained.load_any(str(checkpoint)).state_dict()
        stored.clear()
        stored.update({name: _sharded_as(own[name], value) for name, value in whole.items()})

    hook = model.register_load_state_dict_pre_hook(convert)


def load_whole_optimizer(optimizer: torch.optim.Optimizer) -> None:
    def spread(_: object, stored: State) -> State:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state = {
            index: {name: _sharded_as(parameters[index], value) for name, value in own.items()}
            for index, own in stored["state"].items()
        }
        return stored | {"state": state}

    optimizer.register_load_state_dict_pre_hook(spread)


def save_whole_optimizer(optimizer: torch.optim.Optimizer, args: TrainingArguments) -> None:
    """Every process calls this. The main one's next `state_dict` then holds what they have gathered."""
    whole: dict[int, State] = {}
    for index, own in optimizer.state_dict()["state"].items():
        for name, value in own.items():
            value = value.full_tensor() if isinstance(value, DTensor) else value
            if args.should_save:
                whole.setdefault(index, {})[name] = value.cpu() if isinstance(value, Tensor) else value

    def once(_: object, stored: State) -> State:
        hooks.pop().remove()
        return stored | {"state": whole}

    hooks = [optimizer.register_state_dict_post_hook(once)] if args.should_save else []


def _sharded_as(parameter: Tensor, value: object) -> object:
    if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.shape == parameter.shape:
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value
