"""Under FSDP2, each connection is a shard group of its own, because a group has one dtype and theirs is fp32."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from hf_mhc._upstream import patches
from hf_mhc._upstream import torch as upstream
from hf_mhc.connections import ConnectionModule
from hf_mhc.core.mhc_connection import connection_modules


def require_fit(model_class: type) -> None:
    """Check our patches once `fully_shard` has made this subclass. It shows FSDP at work, even if none of them fits."""
    if upstream.is_sharded_class(model_class):
        patches.require("FSDP")


def shard_like_base(model: nn.Module) -> None:
    """Shard new connections if their base is sharded already. They would otherwise go unsynchronised."""
    if sharding := upstream.fsdp_settings(model):
        _shard([module for _, module in connection_modules(model)], **sharding)


def _shard(connections: Iterable[ConnectionModule], **settings: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    for connection in connections:
        fully_shard(connection, reshard_after_forward=True, **settings)
        # A connection passes the streams on as a view, which nothing changes in place.
        name = re.escape(type(connection).__name__)
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({name}\) returned a view")


def _connections_in(modules: Iterable[nn.Module]) -> list[ConnectionModule]:
    return [connection for module in modules for _, connection in connection_modules(module)]


def _without_casts(arguments: dict[str, Any]) -> bool:
    """Reset the precision of a group that holds only connections. Returns whether it is one."""
    own = {p for connection in _connections_in(arguments["modules"]) for p in connection.parameters()}
    if not own or any(p not in own for module in arguments["modules"] for p in module.parameters()):
        return False
    arguments["mp_policy"] = type(arguments["mp_policy"])(cast_forward_inputs=False)
    return True


def on_state(call: patches.PatchedCall) -> None:
    _without_casts(call.arguments)
    call.proceed()


def on_group(call: patches.PatchedCall) -> None:
    arguments = call.arguments
    if not _without_casts(arguments):
        claimed = set(arguments["params"])
        inside = [each for each in _connections_in(arguments["modules"]) if claimed.intersection(each.parameters())]
        own = {parameter for connection in inside for parameter in connection.parameters()}
        arguments["params"] = [parameter for parameter in arguments["params"] if parameter not in own]
        with patches.using_private_api("torch"):
            mesh = arguments["mesh_info"].mesh
        _shard(inside, mesh=mesh, offload_policy=arguments["offload_policy"])
    call.proceed()
