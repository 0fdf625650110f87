"""Connections under FSDP2. They must stay in fp32, and FSDP gives all parameters of a group one dtype.

A layer that is not wholly in fp32 therefore gets a second group, which holds all of its connections. That group is
small, so it stays gathered from the forward to the backward pass, and FSDP's prefetching passes over it. The streams'
entry and exit always have a group each, because they may move to another layer, and a table is large.
"""

import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from hf_mhc._upstream import fsdp as upstream
from hf_mhc._upstream import patches
from hf_mhc.connections import ConnectionModule
from hf_mhc.core.mhc_connection import connection_modules
from hf_mhc.core.mhc_kinds import TableEntry


def require_fit(model_class: type) -> None:
    """Raise if `fully_shard` has made this subclass, and our monkeypatches do not fit this version of FSDP.

    The subclass is the only sign that FSDP is in use if none of the monkeypatches could be installed.
    """
    if upstream.is_sharded_class(model_class):
        patches.require("FSDP")


def shard_like_base(model: nn.Module) -> None:
    """Shard new connections if their base is sharded already. Their gradients would otherwise not be synchronised."""
    if settings := upstream.sharding_settings(model):
        for layer in model.modules():
            connections = [child for child in layer.children() if isinstance(child, ConnectionModule)]
            _shard(layer, [each for each in connections if list(each.parameters())], settings)


def on_state(call: patches.PatchedCall) -> None:
    """Run `FSDPState.init`, without casting the inputs of modules that hold only connections."""
    modules = call.arguments["modules"]
    if _parameters_of(modules) == _parameters_of(_connections_in(modules)):
        _turn_casts_off(call.arguments)
    call.proceed()


def on_group(call: patches.PatchedCall) -> None:
    """Run `FSDPParamGroup.__init__`, after moving into other groups the connections that cannot be in this one."""
    arguments = call.arguments
    modules, in_group = arguments["modules"], set(arguments["params"])
    if in_group <= _parameters_of(_connections_in(modules)):
        _turn_casts_off(arguments)
        return call.proceed()
    with patches.using_private_api("torch"):
        settings = {"mesh": arguments["mesh_info"].mesh, "offload_policy": arguments["offload_policy"]}
    is_fp32 = _stays_in_fp32(in_group, arguments["mp_policy"])
    for module in modules:
        connections = [each for each in _connections_in([module]) if in_group.intersection(each.parameters())]
        leaving = [each for each in connections if _is_boundary(each) or not is_fp32]
        in_group -= _parameters_of(leaving)
        _shard(module, leaving, settings)
    arguments["params"] = [parameter for parameter in arguments["params"] if parameter in in_group]
    return call.proceed()


def _shard(layer: nn.Module, connections: Sequence[ConnectionModule], settings: dict[str, Any]) -> None:
    """Give each boundary among these connections of `layer` a group, and all the others one group together."""
    for boundary in filter(_is_boundary, connections):
        _shard_group([boundary], boundary, settings)
    if others := [each for each in connections if not _is_boundary(each)]:
        _shard_group(others, layer, settings)


def _shard_group(connections: list[ConnectionModule], scope: nn.Module, settings: dict[str, Any]) -> None:
    """Make one group of `connections`, which is gathered whenever `scope` is called."""
    from torch.distributed.fsdp import fully_shard

    first: Any = connections[0]
    # A module that looks up token ids has a row for each of them, which is too much to keep gathered.
    fully_shard(list(connections), reshard_after_forward=first.needs_token_ids, **settings)
    upstream.gather_around(scope, first)
    upstream.exclude_from_prefetching(first)
    if type(first).forward is TableEntry.forward:
        # The gradient of a lookup does not depend on the table's values.
        first.set_unshard_in_backward(False)

    @torch.compiler.disable
    def reshard_unless_backward_follows(*_: Any) -> None:
        if not torch.is_grad_enabled():
            first.reshard()

    scope.register_forward_hook(reshard_unless_backward_follows)
    # FSDP warns about a result that is a view. If `scope` is a sharded layer, it has warned about that one already.
    name = re.escape(type(first).__name__)
    warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({name}\) returned a view")


def _is_boundary(connection: ConnectionModule) -> bool:
    return connection.site.sublayer in ("enter", "exit")


def _stays_in_fp32(parameters: Collection[nn.Parameter], policy: Any) -> bool:
    """Tell whether a group of these parameters is stored, gathered and reduced in fp32 under this precision policy."""
    dtypes = {parameter.dtype for parameter in parameters} | {policy.param_dtype, policy.reduce_dtype}
    return dtypes <= {torch.float32, None}


def _turn_casts_off(arguments: dict[str, Any]) -> None:
    arguments["mp_policy"] = type(arguments["mp_policy"])(cast_forward_inputs=False)


def _connections_in(modules: Iterable[nn.Module]) -> list[ConnectionModule]:
    return [connection for module in modules for _, connection in connection_modules(module)]


def _parameters_of(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}
