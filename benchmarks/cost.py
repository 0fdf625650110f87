"""Measure the time and the memory of a Llama against the plain model, with hf-mhc and with other implementations.

It runs on a CPU in fp32. The peers have four Sinkhorn streams, as hf-mhc has by default, and each runs eagerly and with
its connections under `torch.compile`. They need the extra `bench` and a C++ compiler.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from benchmarks import peers, tables
from hf_mhc.app.bench import Settings
from hf_mhc.app.bench.model import (
    build_models,
    copy_sharing_weights,
    decoding_work,
    prefill_work,
    time_models,
    training_memory,
    training_work,
)

VARIANTS = {"four streams": {}, "grouped": {"connection": "grouped"}}
STREAMS = 4


class PeerLayer(nn.Module):
    """A Llama layer whose `forward` is rewritten around a peer's connections, as the users of that peer do."""

    def __init__(self, layer: nn.Module, peer: type[peers.Peer], width: int) -> None:
        super().__init__()
        self.layer = layer
        self.attention, self.mlp = peer(STREAMS, width), peer(STREAMS, width)

    def forward(self, streams: Tensor, **arguments: Any) -> Tensor:
        hidden, pending = self.attention.read(streams)
        update, _ = self.layer.self_attn(self.layer.input_layernorm(hidden), **arguments)
        hidden, pending = self.mlp.read(self.attention.write(pending, update))
        return self.mlp.write(pending, self.layer.mlp(self.layer.post_attention_layernorm(hidden)))


def with_peer(plain: PreTrainedModel, peer: type[peers.Peer], is_compiled: bool) -> PreTrainedModel:
    """Return a model that shares the weights of `plain`, with a peer's connection around each sublayer."""
    model = copy_sharing_weights(plain)
    layers = model.get_decoder().layers
    for index, layer in enumerate(layers):
        layers[index] = PeerLayer(layer, peer, model.config.hidden_size)
    if is_compiled:
        for module in model.modules():
            if isinstance(module, peers.Peer):
                module.read = torch.compile(module.read, fullgraph=True, dynamic=False)
                module.write = torch.compile(module.write, fullgraph=True, dynamic=False)
    layers[0].register_forward_pre_hook(lambda _, args: peer.arrange(args[0].unsqueeze(-2).repeat(1, 1, STREAMS, 1)))
    layers[-1].register_forward_hook(lambda _, __, streams: peer.mean(streams, STREAMS))
    return model


def measure(settings: Settings, peer_names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the rows of a training step, a prefill, decoding and the peak memory of training."""
    models = build_models(settings)
    for name in peer_names:
        peer = peers.PEERS[name.removesuffix(peers.COMPILED)]
        models[name] = with_peer(models["plain"], peer, is_compiled=name.endswith(peers.COMPILED))
    stepwise = dataclasses.replace(settings, repeats=5)
    labels = {"model": settings.model, "tokens": settings.tokens}
    # Each peer compiles its read and its write for each kind of step, which comes near the compiler's default limit.
    with torch.compiler.config.patch(recompile_limit=32):
        yield from tables.rows(time_models("training step", settings, training_work, models), **labels)
        yield from tables.rows(time_models("prefill", settings, prefill_work, models), **labels)
        yield from tables.rows(time_models("decoding", stepwise, decoding_work, models), **labels)
        yield from tables.rows(training_memory("training memory", settings, models), **labels)


def main(argv: Sequence[str] | None = None) -> None:
    names = list(peers.peers())
    parser = tables.parser(__doc__, rounds=7)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a checkpoint, or a config's JSON file")
    parser.add_argument("--tokens", type=int, default=512, help="of a training step and of a prefill")
    parser.add_argument("--peers", nargs="*", choices=names, default=names, metavar="NAME", help=f"default: {names}")
    args = parser.parse_args(argv)
    sizes = {"tokens": args.tokens, "memory_tokens": args.tokens, "new_tokens": 1}
    settings = Settings(args.model, torch.device("cpu"), rounds=args.rounds, variants=VARIANTS, **sizes)
    tables.write_rows(measure(settings, args.peers), args.out)


if __name__ == "__main__":
    main()
