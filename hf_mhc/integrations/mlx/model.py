"""A model with manifold-constrained hyper-connections (mHC, arXiv 2512.24880), for mlx-lm. hf-mhc wrote this file.

The sublayers are mlx-lm's own. Around each, a connection reads n residual streams `[..., n, C]`, mixes and writes them.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache
from mlx_lm.models.rope_utils import initialize_rope

# This maps each model type to the module of mlx-lm that has its sublayers.
FAMILIES = {
    "gemma2": "gemma2",
    "gemma3_text": "gemma3_text",
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "llama",
}
SLIDING = "sliding_attention"


class ModelArgs(SimpleNamespace):
    """The base's config, with the connections' options as `mhc`."""

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "ModelArgs":
        return cls(**config | {"mhc": SimpleNamespace(**config["mhc"])})


def square(logits: mx.array, n: int) -> mx.array:
    return logits.reshape(*logits.shape[:-1], n, n)


def sinkhorn(logits: mx.array, n: int, options: SimpleNamespace) -> mx.array:
    logits = square(logits, n)
    # In the log domain no column can underflow. Afterwards every sum is at least 1 / n^2, so division is safe.
    matrix = mx.softmax((logits - mx.logsumexp(logits, -1, keepdims=True)).swapaxes(-1, -2), -1)
    for axis in (-2, -1) * (options.sinkhorn_iters - 1):
        matrix = matrix / matrix.sum(axis, keepdims=True)
    return matrix


def permutations(logits: mx.array, n: int, options: SimpleNamespace) -> mx.array:
    vertices = mx.eye(n)[mx.array(list(itertools.permutations(range(n))))].reshape(-1, n * n)
    return square(mx.softmax(logits, -1) @ vertices, n).swapaxes(-1, -2)


def simplex(logits: mx.array, n: int, options: SimpleNamespace) -> mx.array:
    reserved = options.identity_floor * mx.eye(n)
    free = square(logits, n) - reserved
    free = free - free.max(-1, keepdims=True)
    thresholds = ((-mx.sort(-free)).cumsum(-1) - (1 - options.identity_floor)) / mx.arange(1, n + 1)
    return reserved + mx.maximum(free - thresholds.max(-1, keepdims=True), 0)


def unconstrained(logits: mx.array, n: int, options: SimpleNamespace) -> mx.array:
    return square(logits, n).swapaxes(-1, -2)


# Each gives H_res, whose rows make up the new streams. With the identity, the streams do not mix.
MANIFOLDS = {each.__name__: each for each in (sinkhorn, permutations, simplex, unconstrained)} | {"identity": None}


class Tensors(nn.Module):
    """A holder of fp32 parameters. It is not a kind of layer that MLX quantises."""

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        super().__init__()
        for name, shape in shapes.items():
            self[name] = mx.zeros(shape)


def connection(options: SimpleNamespace, width: int) -> Tensors:
    """Return one connection's parameters, whose rows give the logits for reading, writing and mixing.

    The export has multiplied alpha into `phi`.
    """
    n = options.expansion_rate
    rows = 2 * n + {"identity": 0, "permutations": math.factorial(n)}.get(options.manifold, n * n)
    return Tensors(bias=(rows,), phi=(rows, n * width)) if options.dynamic else Tensors(bias=(rows,))


def read(
    options: SimpleNamespace, eps: float, weights: dict[str, mx.array], streams: mx.array, seen: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    """Return the sublayer's input, its write gates and the mixed streams. The gates are computed from `seen`."""
    n = options.expansion_rate
    x = streams.astype(mx.float32)
    logits = weights["bias"]
    if options.dynamic:
        flat = seen.astype(mx.float32).flatten(-2)
        logits = logits + (flat @ weights["phi"].T) * mx.rsqrt(flat.square().mean(-1, keepdims=True) + eps)
    pre, post, mixing = mx.split(logits, [n, 2 * n], -1)
    hidden = (x if n == 1 else mx.sigmoid(pre)[..., None, :] @ x).squeeze(-2).astype(streams.dtype)
    manifold = MANIFOLDS[options.manifold]
    return hidden, 2 * mx.sigmoid(post[..., None]), x if manifold is None else manifold(mixing, n, options) @ x


@mx.compile
def write(mixed: mx.array, post: mx.array, update: mx.array) -> mx.array:
    """Return the streams after the sublayer, whose output is `update`."""
    streams = mixed + post * update[..., None, :]
    # Gemma 3's residual outgrows fp16, so mlx-lm clips it. The clip changes nothing that would have been finite.
    if update.dtype == mx.float16:
        streams = mx.clip(streams, mx.finfo(mx.float16).min, mx.finfo(mx.float16).max)
    return streams.astype(update.dtype)


def gained(values: mx.array, gain: Tensors | None) -> mx.array:
    """Scale each channel by its gain, if the model has channel gains."""
    return values if gain is None else (values * mx.exp(gain.log_gain)).astype(values.dtype)


class Layer(nn.Module):
    """A mixin for mlx-lm's layer. The first layer with connections takes `[B, S, C]`, and the last returns it.

    Entry and exit happen within the layers, because mlx-lm's tools for activation checkpointing and for calibration
    call the layers one by one.
    """

    def __call__(self, state: mx.array, mask: Any = None, cache: Any = None, ids: mx.array | None = None) -> mx.array:
        if "attn_hc" not in self:
            return super().__call__(state, mask, cache)
        entered = streams = self.enter(state, ids) if state.ndim == 3 else state
        for name in ("attn", "ffn"):
            # In a grouped layer, all gates come from the streams as they enter it.
            seen = entered if self.options.connection == "grouped" else streams
            hidden, post, mixed = self.read(dict(self[f"{name}_hc"]), streams, seen)
            update = self.sublayer(name, gained(hidden, self.get(f"{name}_read_hc")), mask, cache)
            streams = write(mixed, post, gained(update, self.get(f"{name}_write_hc")))
        return self.exit(streams) if self.is_last else streams

    def enter(self, hidden: mx.array, ids: mx.array | None) -> mx.array:
        """Return the first streams, from the hidden state `[B, S, C]`."""
        streams = mx.repeat(hidden[..., None, :], self.options.expansion_rate, -2)
        if "entry_hc" not in self:
            return streams
        if "table" not in self.entry_hc:
            addition = hidden @ self.entry_hc.weight.T
        elif ids is not None and ids.shape == hidden.shape[:-1]:
            addition = self.entry_hc.table[mx.stop_gradient(ids)]
        else:
            raise ValueError("boundary='tables' needs each token's id. Call the whole model, with the prompt's tokens.")
        return (streams + addition.reshape(streams.shape)).astype(hidden.dtype)

    def exit(self, streams: mx.array) -> mx.array:
        """Return the streams as one hidden state `[B, S, C]`."""
        hidden = streams.astype(mx.float32).mean(-2)
        if "exit_hc" in self:
            hidden = hidden + streams.flatten(-2) @ self.exit_hc.weight.T
        return hidden.astype(streams.dtype)

    def sublayer(self, name: str, hidden: mx.array, mask: Any, cache: Any) -> mx.array:
        """Run the attention or the feed-forward network, with its norms."""
        is_gemma = "pre_feedforward_layernorm" in self
        if name == "attn":
            update = self.self_attn(self.input_layernorm(hidden), mask, cache)
            return self.post_attention_layernorm(update) if is_gemma else update
        if is_gemma:
            return self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(hidden)))
        return self.mlp(self.post_attention_layernorm(hidden))


class Model(nn.Module):
    """The causal language model, under the name that mlx-lm looks for."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.model_type = args.model_type
        options, width = args.mhc, args.hidden_size
        family = importlib.import_module(f"mlx_lm.models.{FAMILIES[args.model_type]}")
        # mlx-lm's own windows and rotary positions are left out, and are set below as Transformers has them.
        sizes = family.ModelArgs.from_dict(vars(args) | {"layer_types": None, "rope_parameters": None, "rope_theta": 1})
        self.model = family.Model(sizes).model
        self.is_gemma = args.model_type.startswith("gemma")
        if not args.tie_word_embeddings:
            self.lm_head = nn.Linear(width, args.vocab_size, bias=False)
        layer_class = type(type(self.layers[0]).__name__, (Layer, type(self.layers[0])), {})
        compiled_read = mx.compile(functools.partial(read, options, args.rms_norm_eps))
        for index, layer in enumerate(self.layers):
            layer.__class__ = layer_class
            layer.self_attn.rope = self.rope(index)
            layer.options = options
            layer.read = compiled_read
            layer.is_last = index == len(self.layers) - 1
        for layer, name in itertools.product(self.layers[options.first_layer :], ("attn", "ffn")):
            layer[f"{name}_hc"] = connection(options, width)
            if options.channel_gains:
                layer[f"{name}_read_hc"] = Tensors(log_gain=(width,))
                layer[f"{name}_write_hc"] = Tensors(log_gain=(width,))
        if options.boundary == "learned":
            self.layers[options.first_layer].entry_hc = Tensors(weight=(options.expansion_rate * width, width))
            self.layers[-1].exit_hc = Tensors(weight=(width, options.expansion_rate * width))
        if options.boundary == "tables":
            self.layers[options.first_layer].entry_hc = Tensors(table=(args.vocab_size, options.expansion_rate * width))

    def rope(self, index: int) -> Callable[..., mx.array]:
        """Return the rotary positions of the layer with this index."""
        args = self.args
        if hasattr(args, "no_rope_layers") and not args.no_rope_layers[index]:
            return lambda values, offset=0: values
        settings = args.rope_parameters.get(args.layer_types[index], args.rope_parameters)
        return initialize_rope(args.head_dim, settings["rope_theta"], False, settings, args.max_position_embeddings)

    def __call__(self, inputs: mx.array, cache: Any = None, input_embeddings: mx.array | None = None) -> mx.array:
        args = self.args
        cache = cache or [None] * len(self.layers)
        state = self.model.embed_tokens(inputs) if input_embeddings is None else input_embeddings
        state = state * args.hidden_size**0.5 if self.is_gemma else state
        masks = {kind: self.mask(state, kind, cache[args.layer_types.index(kind)]) for kind in set(args.layer_types)}
        for layer, kind, layer_cache in zip(self.layers, args.layer_types, cache, strict=True):
            state = layer(state, masks[kind], layer_cache, ids=inputs)
        hidden = self.model.norm(state)
        logits = self.model.embed_tokens.as_linear(hidden) if args.tie_word_embeddings else self.lm_head(hidden)
        cap = getattr(args, "final_logit_softcapping", None)
        return cap * mx.tanh(logits / cap) if cap else logits

    def mask(self, hidden: mx.array, kind: str, cache: Any) -> Any:
        window = self.args.sliding_window if kind == SLIDING else None
        is_gemma2 = self.model_type == "gemma2"
        mask = create_attention_mask(hidden, cache, window_size=window, return_array=is_gemma2)
        # Gemma 2's attention has a further axis for the heads that share their keys.
        has_groups = is_gemma2 and self.args.num_attention_heads > self.args.num_key_value_heads
        return mask[:, None] if has_groups and mask is not None and mask.ndim == 4 else mask

    @property
    def layers(self) -> list[nn.Module]:
        return self.model.layers

    @staticmethod
    def cast_predicate(key: str) -> bool:
        """Tell mlx-lm whether it may cast this parameter. Those of connections stay in fp32."""
        return "_hc." not in key

    def make_cache(self) -> list[KVCache | RotatingKVCache]:
        kinds = self.args.layer_types
        return [RotatingKVCache(self.args.sliding_window) if kind == SLIDING else KVCache() for kind in kinds]
