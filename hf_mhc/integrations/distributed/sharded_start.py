"""Start a model that no single process could hold, with the weights that it would have if one could."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from hf_mhc._upstream.torch import TorchDispatchMode
from hf_mhc._upstream.transformers import mark_initialised


def build_sharded(
    build: Callable[[], nn.Module], shard: Callable[[Any], object], device: torch.device | str
) -> nn.Module:
    """Build a model on the meta device, shard it, and give each shard its part of the usual start.

    A process holds its shards and one whole tensor at a time. Give every process the same seed.

    Args:
        build: Makes the model, as in `lambda: MHCForCausalLM(config)`.
        shard: Changes the model in place, with `fully_shard`, `pipeline_stage` or the like.
        device: Where this process keeps its shards.
    """
    with init_empty_weights(include_buffers=False), _Recorder() as recorder:
        model = build()
    # accelerate gives each module its own parameter, which unties those that share their storage.
    first: dict[torch.UntypedStorage, Tensor] = {}
    for (module, name), parameter in _tensors(model, "named_parameters"):
        setattr(module, name, first.setdefault(parameter.untyped_storage(), parameter))
    starts = {place: (p, recorder.writes[p.untyped_storage()]) for place, p in _tensors(model, "named_parameters")}
    buffers = dict(_tensors(model, "named_buffers"))
    shard(model)
    held = dict(_tensors(model, "named_parameters"))
    model.to_empty(device=device)
    with torch.no_grad(), torch.random.fork_rng([]):
        filled: dict[Tensor, nn.Parameter] = {}
        for (module, name), before in held.items():
            if before not in filled:
                filled[before] = getattr(module, name)
                _fill(filled[before], _replayed(*starts[module, name]))
            elif getattr(module, name) is not filled[before]:  # Leaving the meta device unties weights.
                setattr(module, name, filled[before])
        for place, buffer in _tensors(model, "named_buffers"):
            _fill(buffer, buffers[place])
    model.apply(mark_initialised)
    return model


class _Write(NamedTuple):
    operation: Callable[..., Tensor]
    target: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: Tensor

    def apply(self, whole: Tensor) -> None:
        part = whole.as_strided(self.target.shape, self.target.stride(), self.target.storage_offset())
        self.operation(part, *self.args, **self.kwargs)


class _Recorder(TorchDispatchMode):
    """Notes each change in place of a tensor on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        self.writes: dict[torch.UntypedStorage, list[_Write]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.endswith("_") and args[0].is_meta:
            target = args[0]
            write = _Write(func, target, args[1:], kwargs or {}, torch.get_rng_state())
            self.writes[target.untyped_storage()].append(write)
            # The numbers that later weights draw depend on how many this one has drawn.
            if torch.Tag.nondeterministic_seeded in func.tags:
                write.apply(_storage_like(target))
        return func(*args, **kwargs or {})


def _replayed(weight: Tensor, writes: list[_Write]) -> Tensor:
    if not writes or any(isinstance(each, Tensor) and each.is_meta for write in writes for each in write.args):
        raise ValueError(
            f"A weight of shape {list(weight.shape)} gets its start in a way that cannot be repeated. Set it in "
            "_init_weights, or build the model whole."
        )
    whole = _storage_like(weight)
    for write in writes:
        torch.set_rng_state(write.random_state)
        write.apply(whole)
    return whole.as_strided(weight.shape, weight.stride())


def _storage_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.untyped_storage().size() // tensor.element_size(), dtype=tensor.dtype, device="cpu")


def _fill(target: Tensor, whole: Tensor) -> None:
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)


def _tensors(model: nn.Module, listing: str) -> list[tuple[tuple[nn.Module, str], Tensor]]:
    """By their module and attribute, which sharding and wrapping leave as they are."""
    return [((part, name), each) for part in model.modules() for name, each in getattr(part, listing)(recurse=False)]
