"""Under FSDP2, each connection is a shard group of its own, because a group has one dtype and theirs is fp32."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from hf_mhc._upstream import torch as upstream
from hf_mhc.config import MHCConfig
from hf_mhc.connections import ConnectionModule
from hf_mhc.connections.base import connection_modules
from hf_mhc.models.base import Retrofitted


class Shardable(Retrofitted):
    def complete(self, config: MHCConfig) -> None:
        """A base that is sharded already, as by `distributed_config`, would leave new connections unsynchronised."""
        super().complete(config)
        if sharding := upstream.fsdp_settings(self):
            _shard([module for _, module in connection_modules(self)], **sharding)


def _shard(connections: Iterable[ConnectionModule], **settings: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    # A connection passes the streams on as a view, which nothing changes in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP\w+\) returned a view")
    for connection in connections:
        fully_shard(connection, reshard_after_forward=True, **settings)


def _connections_in(modules: Iterable[nn.Module]) -> list[ConnectionModule]:
    return [connection for module in modules for _, connection in connection_modules(module)]


def _without_casts(arguments: dict[str, Any]) -> bool:
    """Reset the precision of a group that holds only connections. Returns whether it is one."""
    own = {p for connection in _connections_in(arguments["modules"]) for p in connection.parameters()}
    if not own or any(p not in own for module in arguments["modules"] for p in module.parameters()):
        return False
    arguments["mp_policy"] = type(arguments["mp_policy"])(cast_forward_inputs=False)
    return True


def _on_state(init: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    arguments = inspect.signature(init).bind(*args, **kwargs).arguments
    _without_casts(arguments)
    init(**arguments)


def _on_group(init: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    arguments = inspect.signature(init).bind(*args, **kwargs).arguments
    if not _without_casts(arguments):
        claimed = set(arguments["params"])
        inside = [each for each in _connections_in(arguments["modules"]) if claimed.intersection(each.parameters())]
        own = {parameter for connection in inside for parameter in connection.parameters()}
        arguments["params"] = [parameter for parameter in arguments["params"] if parameter not in own]
        _shard(inside, mesh=arguments["mesh_info"].mesh, offload_policy=arguments["offload_policy"])
    init(**arguments)


upstream.intercept_fully_shard(_on_state, _on_group)
