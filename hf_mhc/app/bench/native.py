"""Benchmarks of a model's native connections, eager against fused, in one layer whose sublayers do nothing."""

import copy
import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from hf_mhc._upstream.torch import count_operations
from hf_mhc.app import pretrained
from hf_mhc.app.bench.measure import Figure, memory_figures, single_figures, time_interleaved
from hf_mhc.app.bench.settings import Settings
from hf_mhc.app.bench.sublayer import forward_and_backward
from hf_mhc.native import fuse

_DECODING_STEPS = 16
Run = Callable[[Tensor], Tensor]


class _PassThrough(nn.Module):
    """A sublayer that returns its input, followed by None for each further result of the one that it replaces."""

    def __init__(self, results: int = 1) -> None:
        super().__init__()
        self.others = (None,) * (results - 1)

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor | tuple[Tensor | None, ...]:
        return (hidden_states, *self.others) if self.others else hidden_states


def connections(settings: Settings) -> list[Figure]:
    """Measure the time, the memory and the operations of a layer's two connections, each with its write."""
    eager, shape = _layer_without_sublayers(settings)
    layers = {"eager": eager, "fused": fuse(copy.deepcopy(eager))}
    runs: dict[str, Run] = {name: functools.partial(_run, layer) for name, layer in layers.items()}

    def streams(tokens: int) -> Tensor:
        return torch.randn((settings.batch_size, tokens, *shape), dtype=settings.dtype, device=settings.device)

    many, one = streams(settings.tokens), streams(1)
    training = {name: forward_and_backward(runs[name], many, layer.parameters()) for name, layer in layers.items()}
    decoding = {name: functools.partial(_decode, run, one) for name, run in runs.items()}
    figures = time_interleaved("two connections, forward and backward", training, settings.rounds, settings.device)
    figures += time_interleaved(f"two connections, {_DECODING_STEPS} steps", decoding, settings.rounds, settings.device)
    figures += memory_figures("two connections, kept", {name: _saved_bytes(run, many) for name, run in runs.items()})
    counts = {name: _operations(run, many) for name, run in runs.items()}
    return figures + single_figures("two connections, forward", "launches", counts)


def _layer_without_sublayers(settings: Settings) -> tuple[nn.Module, tuple[int, ...]]:
    """Return a layer whose sublayers do nothing, and the shape of one token's state."""
    config = AutoConfig.from_pretrained(settings.model, trust_remote_code=False)
    with torch.device("meta"):
        model = pretrained.auto_class(settings.model).from_config(config, dtype=settings.dtype, trust_remote_code=False)
    text = config.get_text_config()
    layer = model.get_decoder().layers[-1]
    results = 3 if "prev_topk_indices" in inspect.signature(layer.forward).parameters else 2
    for name, child in list(layer.named_children()):
        if not name.endswith(("_hc", "_hyper_connection")):
            is_attention = name == "self_attn" and "Linear" not in type(child).__name__
            setattr(layer, name, None if name == "ple" else _PassThrough(results if is_attention else 1))
    is_flat = hasattr(layer, "attn_hyper_connection")
    # Qwen4 has flat streams and connections in the model's dtype. The others keep their connections in fp32.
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


def _saved_bytes(run: Run, streams: Tensor) -> int:
    """Return the bytes that autograd keeps for the backward pass, with the input and without the output."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        output = run(streams.detach().clone().requires_grad_())
    return sum(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]") - output.nbytes


@torch.no_grad()
def _operations(run: Run, streams: Tensor) -> int:
    """Count the operations of a forward pass. A fused read counts as one, though on a GPU it is several launches."""
    return count_operations(lambda: run(streams))
