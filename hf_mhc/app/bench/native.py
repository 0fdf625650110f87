"""A model's own connections, eager against fused: one of its layers, with sublayers that do nothing."""

import copy
import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from hf_mhc._upstream.torch import count_operations
from hf_mhc.app import pretrained
from hf_mhc.app.bench.measure import Figure, memory_figures, race
from hf_mhc.app.bench.settings import Settings
from hf_mhc.app.bench.sublayer import forward_and_backward
from hf_mhc.native import fuse

_DECODING_STEPS = 16
Run = Callable[[Tensor], Tensor]


class _Hollow(nn.Module):
    def __init__(self, results: int = 1) -> None:
        super().__init__()
        self.others = (None,) * (results - 1)

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor | tuple[Tensor | None, ...]:
        return (hidden_states, *self.others) if self.others else hidden_states


def connections(settings: Settings) -> list[Figure]:
    """A layer has two connections, each with its write."""
    eager, shape = _hollow_layer(settings)
    layers = {"eager": eager, "fused": fuse(copy.deepcopy(eager))}
    runs: dict[str, Run] = {name: functools.partial(_run, layer) for name, layer in layers.items()}

    def streams(tokens: int) -> Tensor:
        return torch.randn((settings.batch_size, tokens, *shape), dtype=settings.dtype, device=settings.device)

    many, one = streams(settings.tokens), streams(1)
    training = {name: forward_and_backward(runs[name], many, layer.parameters()) for name, layer in layers.items()}
    decoding = {name: functools.partial(_decode, run, one) for name, run in runs.items()}
    figures = race("two connections, forward and backward", training, settings.rounds, settings.device)
    figures += race(f"two connections, {_DECODING_STEPS} steps", decoding, settings.rounds, settings.device)
    figures += memory_figures("two connections, kept", {name: _kept(run, many) for name, run in runs.items()})
    counts = {name: _launches(run, many) for name, run in runs.items()}
    return figures + [
        Figure("two connections, forward", name, count, "launches", *[count / counts["eager"]] * 3)
        for name, count in counts.items()
    ]


def _hollow_layer(settings: Settings) -> tuple[nn.Module, tuple[int, ...]]:
    """Return a layer whose sublayers do nothing, and the shape of one token's state."""
    config = AutoConfig.from_pretrained(settings.model, trust_remote_code=False)
    with torch.device("meta"):
        model = pretrained.auto_class(settings.model).from_config(config, dtype=settings.dtype, trust_remote_code=False)
    text, layer = config.get_text_config(), model.get_decoder().layers[-1]
    results = 3 if "prev_topk_indices" in inspect.signature(layer.forward).parameters else 2
    for name, child in list(layer.named_children()):
        if not name.endswith(("_hc", "_hyper_connection")):
            is_attention = name == "self_attn" and "Linear" not in type(child).__name__
            setattr(layer, name, None if name == "ple" else _Hollow(results if is_attention else 1))
    is_flat = hasattr(layer, "attn_hyper_connection")
    # These models keep their connections in fp32, but for Qwen4.
    layer.to_empty(device=settings.device).to(settings.dtype if is_flat else torch.float32)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return layer, (text.hc_count * text.hidden_size,) if is_flat else (text.hc_mult, text.hidden_size)


def _run(layer: nn.Module, streams: Tensor) -> Tensor:
    output = layer(streams, position_embeddings=None)
    return output[0] if isinstance(output, tuple) else output


@torch.no_grad()
def _decode(run: Run, streams: Tensor) -> None:
    for _ in range(_DECODING_STEPS):
        run(streams)


def _kept(run: Run, streams: Tensor) -> int:
    """The bytes that the graph holds on to, with its input and without its output."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        output = run(streams.detach().clone().requires_grad_())
    return sum(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]") - output.nbytes


@torch.no_grad()
def _launches(run: Run, streams: Tensor) -> int:
    """On a GPU, our read of many tokens is several launches, and counts as one here."""
    return count_operations(lambda: run(streams))
