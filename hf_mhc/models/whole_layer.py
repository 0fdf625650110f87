"""In inference on a CPU, one call runs a layer's two connections, where nothing would notice their modules' calls."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from hf_mhc import kernels
from hf_mhc._upstream.torch import children, is_autocast_on, only_runs_forward, own_parameters
from hf_mhc.connections.gains import ChannelGain
from hf_mhc.connections.streams import StreamConnection
from hf_mhc.models.layout import Call, Compute, Plan


class Parts(NamedTuple):
    """What can be known of a layer beforehand."""

    # From its children: the two connections, and then any gains in the order of their use.
    find: Callable[[dict[str, Any]], tuple[Any, ...]]
    sublayers: tuple[Compute, Compute]


def parts_of(kind: type, options: Any, plan: Plan) -> Parts | None:
    """None unless the layer has streams, and two sublayers in sequence."""
    match plan.sublayers:
        case ((attention,), (ffn,)) if kind is StreamConnection:
            gains = (*attention.gain_names, *ffn.gain_names) if options.channel_gains else ()
            find = operator.itemgetter(f"{attention.name}_hc", f"{ffn.name}_hc", *gains)
            return Parts(find, (attention.compute, ffn.compute))
    return None


def attempt(layer: Any, parts: Parts, streams: Tensor, call: Call) -> Tensor | tuple[Tensor, ...]:
    """The streams after the layer. Or else the updates of those sublayers that have run, usually none."""
    # With autocast, the updates would come in another dtype.
    if not (short := kernels.short_way(streams)) or is_autocast_on():
        return ()
    find, sublayers = parts
    first, second, *gains = find(children(layer))
    first, second = _in_effect(first, StreamConnection), _in_effect(second, StreamConnection)
    if first is None or second is None or first.formula != second.formula:
        return ()
    log_gains = []
    for module in gains:
        if (gain := _in_effect(module, ChannelGain)) is None:
            return ()
        log_gains.append(own_parameters(gain).get("log_gain"))
    weights = first.stored_weights(), second.stored_weights()
    done = short.through_layer(streams, first.formula, weights, log_gains, sublayers, layer, call)
    if gains and isinstance(done, tuple):
        return tuple(gain(update) for gain, update in zip(gains[1::2], done, strict=False))
    return done


def _in_effect(module: Any, kind: type) -> Any:
    """The module of that kind which a call of this one would run, if it would do nothing else. Otherwise None."""
    if not only_runs_forward(module):
        return None
    if type(module) is kind:
        return module
    # PEFT keeps a copy for each adapter. Its class cannot be imported here, since PEFT is optional.
    if type(module).__name__ != "ModulesToSaveWrapper" or module.disable_adapters:
        return None
    copies, names = children(children(module)["modules_to_save"]), module.active_adapters
    return _in_effect(copies[names[0]], kind) if len(names) == 1 and names[0] in copies else None
