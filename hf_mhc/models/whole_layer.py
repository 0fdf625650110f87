"""In inference on a CPU, one call runs a layer's two connections, where nothing would notice their modules' calls."""

from typing import Any

from torch import Tensor

from hf_mhc import kernels
from hf_mhc._upstream.torch import children, is_autocast_on, only_runs_forward, own_parameters
from hf_mhc.connections.gains import ChannelGain
from hf_mhc.connections.streams import StreamConnection
from hf_mhc.models.layout import Call


def attempt(layer: Any, streams: Tensor, call: Call) -> Tensor | tuple[Tensor, ...]:
    """The streams after the layer. Or else the updates of those sublayers that have run, usually none."""
    # With autocast, the updates would come in another dtype.
    if not (short := kernels.short_way(streams)) or is_autocast_on():
        return ()
    wiring, modules = layer.mhc_wiring, children(layer)
    match wiring.plan.sublayers:
        case ((attention,), (ffn,)):
            first = _in_effect(modules[attention.name + "_hc"], StreamConnection)
            second = _in_effect(modules[ffn.name + "_hc"], StreamConnection)
        case _:
            return ()
    if first is None or second is None or first.formula != second.formula:
        return ()
    sublayers, gains, log_gains = (attention.compute, ffn.compute), [], []
    if wiring.options.channel_gains:
        gains = [_in_effect(modules[name], ChannelGain) for name in (*attention.gain_names, *ffn.gain_names)]
        if None in gains:
            return ()
        log_gains = [own_parameters(gain).get("log_gain") for gain in gains]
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
