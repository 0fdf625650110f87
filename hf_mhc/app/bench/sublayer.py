"""One connection alone, forward and backward, around a sublayer that does nothing."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from transformers import AutoConfig

from hf_mhc.app.bench.measure import Figure, Work, memory_figures, peak_bytes, race
from hf_mhc.app.bench.settings import Settings, move, on_reference
from hf_mhc.connections import Site, registry
from hf_mhc.connections.streams import StreamConnection
from hf_mhc.modeling import MHCConfig

# From streams `[B, S, n, C]`, makes the work of one forward and backward pass.
Contender = Callable[[Tensor], Work]


def sublayer(settings: Settings, peers: Mapping[str, Contender] | None = None) -> list[Figure]:
    """Against the reference, eager and compiled, and any peers."""
    contenders = {"mHC": connections(settings)}
    if settings.with_reference:
        contenders["reference"] = on_reference(connections(settings))
        contenders["reference, compiled"] = on_reference(connections(settings, compiled=True))
    contenders |= {name: peer(random_streams(settings)) for name, peer in (peers or {}).items()}
    return race("one sublayer", contenders, 4 * settings.rounds, settings.device, settings.turns)


def scaling(settings: Settings) -> list[Figure]:
    """Against ten times the tokens."""
    sizes = (settings.tokens, 10 * settings.tokens)
    contenders = {f"{size} tokens": connections(dataclasses.replace(settings, tokens=size)) for size in sizes}
    times = race("sublayer time", contenders, settings.rounds, settings.device, settings.turns)
    peaks = {name: peak_bytes(work, settings.device) for name, work in contenders.items()}
    return times + memory_figures("sublayer memory", peaks)


def forward_and_backward(function: Callable[[Tensor], Tensor], streams: Tensor, parameters: Iterable[Tensor]) -> Work:
    leaves, direction = [streams.requires_grad_(), *parameters], torch.randn_like(streams)
    return lambda: torch.autograd.grad(function(streams), leaves, direction, allow_unused=True)


def connections(settings: Settings, count: int = 1, compiled: bool = False) -> Work:
    """Forward and backward through some connections in a row. Two are a layer."""
    if settings.options.get("connection", "streams") != "streams":
        raise ValueError("The benchmarks sublayer and scaling are for stream connections. Leave them out of --only.")
    config = _config(settings)
    site = Site(registry.typed(config.mhc_options), config.hidden_size, 0, 1e-5)
    connection = StreamConnection(site, settings.device)
    move(connection)

    def connect(streams: Tensor) -> Tensor:
        hidden, route = connection(streams)
        for _ in range(count - 1):
            hidden, route = connection(connection.write(route, hidden))
        return connection.settle(connection.write(route, hidden))

    function = torch.compile(connect) if compiled else connect
    return forward_and_backward(function, random_streams(settings), connection.parameters())


def random_streams(settings: Settings) -> Tensor:
    config = _config(settings)
    shape = (settings.batch_size, settings.tokens, config.expansion_rate, config.hidden_size)
    return torch.randn(shape, dtype=settings.dtype, device=settings.device)


def _config(settings: Settings) -> MHCConfig:
    return MHCConfig(AutoConfig.from_pretrained(settings.model, trust_remote_code=False), **settings.options)
