"""FSDP2's private names. FSDP itself is not imported here, because that takes a second."""

from typing import Any

from torch import nn

from hf_mhc._upstream.patches import using_private_api


def is_sharded_class(module_class: type) -> bool:
    """Tell whether `fully_shard` has made this class."""
    return any(base.__name__ == "FSDPModule" for base in module_class.__mro__)


@using_private_api("torch")
def sharding_settings(model: nn.Module) -> dict[str, Any]:
    """Return the arguments of `fully_shard` that shard another module like those of `model`, or {} if none is."""
    for module in model.modules():
        if is_sharded_class(type(module)) and (group := module._get_fsdp_state()._fsdp_param_group):  # type: ignore[operator]
            return {"mesh": group.mesh_info.mesh, "offload_policy": group.offload_policy}
    return {}


@using_private_api("torch")
def gather_around(scope: nn.Module, member: Any) -> None:
    """Move FSDP's hooks for the group of `member` from the group's modules to `scope`, which calls those.

    FSDP's own hooks for several modules count on each to run once. PEFT's unused copies never run, and activation
    checkpointing stops its recomputation early.
    """
    state = member._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    # This hook comes after the one of the scope's own group, so in the backward pass this group is reduced first.
    # Each reduce-scatter waits for the one before it, and in the other order would wait for the scope's large one.
    state._pre_forward_hook_handle = scope.register_forward_pre_hook(state._pre_forward, with_kwargs=True)
    state._post_forward_hook_handle = scope.register_forward_hook(state._post_forward)
    # A group that is added after the model's first call becomes a root, and FSDP lets a root have only one module.
    state._modules = (member,)


@using_private_api("torch")
def exclude_from_prefetching(member: Any) -> None:
    """Keep the group of `member` off the list by which each group's backward pass prefetches the previous group."""
    member._get_fsdp_state()._fsdp_param_group._record_post_forward = lambda: None
