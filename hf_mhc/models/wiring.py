"""Put connections into a family's layers, and keep them fitting when layers come and go."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from hf_mhc._upstream.accelerate import execution_device
from hf_mhc.config import MHCConfig
from hf_mhc.connections import ConnectionModule, Site, registry
from hf_mhc.connections.base import SUFFIX, connection_modules
from hf_mhc.connections.gains import ChannelGain
from hf_mhc.mixins import mix_into
from hf_mhc.models.families import norm_epsilon
from hf_mhc.models.layer import ENTRY, EXIT, MHCLayer, Wiring
from hf_mhc.models.layout import Layer, Layout, Plan, argument_names
from hf_mhc.options import Options

Wanted = dict[str, tuple[type[ConnectionModule], Site]]


def add_connections(layers: Sequence[Layer], layout: Layout, config: MHCConfig) -> None:
    """Give the layers their connections, at their initial values. Nothing changes unless all of them can."""
    options = registry.typed(config.mhc_options)
    if options.first_layer >= len(layers):
        raise ValueError(
            f"first_layer={options.first_layer} leaves no layer with connections. "
            f"This model has {len(layers)}, so use 0 to {len(layers) - 1}."
        )
    layers = list(layers)[options.first_layer :]
    plans = [layout.plan(layer) for layer in layers]
    built = [
        {name: module(site, execution_device(layer)).train(layer.training) for name, (module, site) in wanted.items()}
        for layer, wanted in zip(layers, _wanted(plans, options, config), strict=True)
    ]
    kind = registry.CONNECTIONS[options.connection]
    needs_token_ids = kind.boundaries(options).get("enter", ConnectionModule).needs_token_ids
    for layer, plan, modules in zip(layers, plans, built, strict=True):
        for name, module in modules.items():
            layer.add_module(name, module)
        plan = plan.with_gains() if options.channel_gains else plan
        layer.mhc_wiring = Wiring(kind, options, plan, argument_names(layer), layer is layers[-1], needs_token_ids)
        # The class keeps its name, by which device maps and FSDP recognise a layer.
        mix_into(layer, MHCLayer)


@torch.no_grad()
def refit(layers: Sequence[Layer], options: Options, config: MHCConfig) -> None:
    """Give the layers the tensors that a model loaded with them in this order will expect."""
    plans = [layer.mhc_wiring.plan for layer in layers]
    for layer, wanted in zip(layers, _wanted(plans, options, config), strict=True):
        for name in (ENTRY, EXIT):
            if name in wanted and not hasattr(layer, name):
                module, site = wanted[name]
                layer.add_module(name, module(site, execution_device(layer)))
            elif name not in wanted and hasattr(layer, name):
                delattr(layer, name)
        for name, (_, site) in wanted.items():
            for _, connection in connection_modules(getattr(layer, name)):
                # An adapter's copy may have a temperature of its own.
                moved = site._replace(options=connection.site.options, eps=connection.site.eps)
                if connection.site != moved:
                    _move(connection, moved)


@torch.no_grad()
def fit_entry(first_layer: Layer, vocab_size: int) -> None:
    """Give an entry that looks tokens up a row for each of a new vocabulary."""
    for _, entry in connection_modules(getattr(first_layer, ENTRY)):
        _move(entry, entry.site._replace(vocab_size=vocab_size))


def _move(connection: ConnectionModule, site: Site) -> None:
    connection.move_to(site)
    for name, start in connection.initial_values().items():
        if (parameter := getattr(connection, name)).shape != start.shape:
            setattr(connection, name, nn.Parameter(connection.resized(name, start.shape), parameter.requires_grad))


def _wanted(plans: Sequence[Plan], options: Options, config: MHCConfig) -> Iterator[Wanted]:
    """Each layer's modules. Their order is that of a stored optimizer's state."""
    kind, text = registry.CONNECTIONS[options.connection], config.base_config.get_text_config()
    total, boundaries = sum(len(plan.sublayers) for plan in plans), kind.boundaries(options)
    site = Site(options, text.hidden_size, 0, norm_epsilon(text), total, vocab_size=text.vocab_size)
    for index, plan in enumerate(plans):
        site = site._replace(layer=options.first_layer + index, total_in_layer=len(plan.sublayers))
        first, wanted = site._replace(sublayer="enter", position_in_layer=0), Wanted()
        for branch in (branch for branches in plan.sublayers for branch in branches if options.channel_gains):
            wanted |= dict.fromkeys(branch.gain_names, (ChannelGain, first._replace(sublayer=branch.name)))
        for in_layer, (branch, *_) in enumerate(plan.sublayers):
            wanted[branch.name + SUFFIX] = (kind, site._replace(sublayer=branch.name, position_in_layer=in_layer))
            site = site._replace(position=site.position + 1)
        if index == 0 and "enter" in boundaries:
            wanted[ENTRY] = (boundaries["enter"], first)
        if index == len(plans) - 1 and "exit" in boundaries:
            wanted[EXIT] = (boundaries["exit"], site._replace(sublayer="exit", position_in_layer=site.total_in_layer))
        yield wanted


def connection_names(model: nn.Module) -> list[str]:
    """The attributes of the model's layers that hold connections."""
    layers = (module for module in model.modules() if isinstance(module, MHCLayer))
    return list(dict.fromkeys(name for layer in layers for name, _ in layer.named_children() if name.endswith(SUFFIX)))
