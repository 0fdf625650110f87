"""Benchmarks of one connection alone, forward and backward, around a sublayer that does nothing."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from transformers import AutoConfig

from hf_mhc.app.bench.measure import Figure, Work, memory_figures, peak_bytes, time_interleaved
from hf_mhc.app.bench.settings import Settings, on_reference, perturb
from hf_mhc.connections import Site, registry
from hf_mhc.connections.streams import StreamConnection
from hf_mhc.modeling import MHCConfig

# It takes streams `[B, S, n, C]`, and returns a function that runs one forward and backward pass on them.
Contender = Callable[[Tensor], Work]


def sublayer(settings: Settings, peers: Mapping[str, Contender] | None = None) -> list[Figure]:
    """Time one connection against any peers and, if the settings ask, against the eager and compiled reference."""
    contenders = {"mHC": connections(settings)}
    if settings.with_reference:
        contenders["reference"] = on_reference(connections(settings))
        contenders["reference, compiled"] = on_reference(connections(settings, compiled=True))
    contenders |= {name: peer(random_streams(settings)) for name, peer in (peers or {}).items()}
    return time_interleaved("one sublayer", contenders, 4 * settings.rounds, settings.device, settings.repeats)


def scaling(settings: Settings) -> list[Figure]:
    """Compare one connection's time and memory with those for ten times the tokens."""
    sizes = (settings.tokens, 10 * settings.tokens)
    contenders = {f"{size} tokens": connections(dataclasses.replace(settings, tokens=size)) for size in sizes}
    times = time_interleaved("sublayer time", contenders, settings.rounds, settings.device, settings.repeats)
    peaks = {name: peak_bytes(work, settings.device) for name, work in contenders.items()}
    return times + memory_figures("sublayer memory", peaks)


def forward_and_backward(function: Callable[[Tensor], Tensor], streams: Tensor, parameters: Iterable[Tensor]) -> Work:
    """Return a function that runs `function`, and finds the gradients of the streams and the parameters."""
    leaves = [streams.requires_grad_(), *parameters]
    direction = torch.randn_like(streams)
    return lambda: torch.autograd.grad(function(streams), leaves, direction, allow_unused=True)


def connections(settings: Settings, count: int = 1, compiled: bool = False) -> Work:
    """Return a function that runs `count` connections in a row, forward and backward. A layer has two."""
    if settings.options.get("connection", "streams") != "streams":
        raise ValueError("The benchmarks sublayer and scaling need --connection streams. Leave them out of --only.")
    config = _config(settings)
    site = Site(registry.typed(config.mhc_options), config.hidden_size, 0, 1e-5)
    connection = StreamConnection(site, settings.device)
    perturb(connection)

    def connect(streams: Tensor) -> Tensor:
        hidden, route = connection(streams)
        for _ in range(count - 1):
            hidden, route = connection(connection.write(route, hidden))
        return connection.settle(connection.write(route, hidden))

    function = torch.compile(connect) if compiled else connect
    return forward_and_backward(function, random_streams(settings), connection.parameters())


def random_streams(settings: Settings) -> Tensor:
    """Return random streams `[B, S, n, C]` at the model's width."""
    config = _config(settings)
    shape = (settings.batch_size, settings.tokens, config.expansion_rate, config.hidden_size)
    return torch.randn(shape, dtype=settings.dtype, device=settings.device)


def _config(settings: Settings) -> MHCConfig:
    return MHCConfig(AutoConfig.from_pretrained(settings.model, trust_remote_code=False), **settings.options)
