"""Initialise a model that is too large for one process, with the same weights that one process would give it."""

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
    """Build a model on the meta device, shard it, and give each shard its part of the usual initialisation.

    A process holds its shards and one whole tensor at a time. Give every process the same seed.

    Args:
        build: Makes the model, as in `lambda: MHCForCausalLM(config)`.
        shard: Changes the model in place, with `fully_shard`, `pipeline_stage` or the like.
        device: Where this process keeps its shards.
    """
    with init_empty_weights(include_buffers=False), _Recorder() as recorder:
        model = build()
    # accelerate has given each module a separate parameter, so those that share their storage must be tied again.
    by_storage: dict[torch.UntypedStorage, Tensor] = {}
    for (module, name), parameter in _tensors(model, "named_parameters"):
        setattr(module, name, by_storage.setdefault(parameter.untyped_storage(), parameter))
    unsharded = dict(_tensors(model, "named_parameters"))
    writes = {place: recorder.writes[weight.untyped_storage()] for place, weight in unsharded.items()}
    module_names = {module: name for name, module in model.named_modules()}
    buffers = dict(_tensors(model, "named_buffers"))
    shard(model)
    meta_shards = dict(_tensors(model, "named_parameters"))
    model.to_empty(device=device)
    with torch.no_grad(), torch.random.fork_rng([]):
        filled: dict[Tensor, nn.Parameter] = {}
        for (module, name), meta_shard in meta_shards.items():
            if meta_shard not in filled:
                filled[meta_shard] = getattr(module, name)
                full_name = f"{module_names[module]}.{name}".lstrip(".")
                _fill(filled[meta_shard], _replayed(full_name, unsharded[module, name], writes[module, name]))
            elif getattr(module, name) is not filled[meta_shard]:
                # `to_empty` has untied this weight.
                setattr(module, name, filled[meta_shard])
        for place, buffer in _tensors(model, "named_buffers"):
            _fill(buffer, buffers[place])
    model.apply(mark_initialised)
    return model


class _Write(NamedTuple):
    """An in-place operation on a weight, with the state of the random generator before it."""

    operation: Callable[..., Tensor]
    target: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: Tensor

    def apply(self, whole: Tensor) -> None:
        """Repeat the operation on `whole`, a real tensor that stands for the weight's entire storage."""
        part = whole.as_strided(self.target.shape, self.target.stride(), self.target.storage_offset())
        self.operation(part, *self.args, **self.kwargs)


class _Recorder(TorchDispatchMode):
    """A context that records each in-place operation on a tensor on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        self.writes: dict[torch.UntypedStorage, list[_Write]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.endswith("_") and args[0].is_meta:
            target = args[0]
            write = _Write(func, target, args[1:], kwargs or {}, torch.get_rng_state())
            self.writes[target.untyped_storage()].append(write)
            # The meta device draws no random numbers. Drawing them here gives later weights their usual values.
            if torch.Tag.nondeterministic_seeded in func.tags:
                write.apply(_storage_like(target))
        return func(*args, **kwargs or {})


def _replayed(name: str, weight: Tensor, writes: list[_Write]) -> Tensor:
    """Return the initial value of a meta weight, by repeating its recorded operations on the CPU."""
    if not writes or any(isinstance(each, Tensor) and each.is_meta for write in writes for each in write.args):
        raise ValueError(
            f"The initialisation of {name} cannot be repeated for its shards, because the weight is not filled in "
            "place, or is computed from another weight. Fill it in place in _init_weights, as with torch.nn.init, "
            "or build the model without build_sharded."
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
    """List the parameters or buffers by their module and attribute, which sharding and wrapping do not change."""
    return [((part, name), each) for part in model.modules() for name, each in getattr(part, listing)(recurse=False)]
