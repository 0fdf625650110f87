"""`fuse`: find the layers that have native hyper-connections, and run their forward pass on the fused kernels."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hf_mhc import kernels
from hf_mhc._upstream.transformers import renamed_arguments
from hf_mhc.config import has_mhc
from hf_mhc.core.mhc_mixins import add_mixin, set_class
from hf_mhc.core.mhc_reference import Unwritten
from hf_mhc.models.stacks import recomputing
from hf_mhc.native import connections

_Model = TypeVar("_Model", bound=nn.Module)
# A call holds the arguments that a layer got after the streams, by their names.
Call = dict[str, Any]

# Transformers' layers hold their connections under these names.
_CONNECTIONS = ("attn_hc", "ffn_hc", "attn_hyper_connection", "mlp_hyper_connection")


class Family(NamedTuple):
    """The forward pass of one family's layers, and the mixin for their connections."""

    forward: Callable[[Any, Tensor, Call], Any]
    connection: type[connections.NativeConnection]


class FusedLayer(nn.Module):
    """A mixin for a layer with native connections, which replaces its forward pass by one on the kernels."""

    mhc_family: Family
    mhc_argument_names: tuple[str, ...]
    # This gives the attention's name for each of the layer's arguments that has another there, or None if it has none.
    mhc_renamed: dict[str, str | None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return super().__call__(*args, **kwargs)
        with recomputing(self):
            return super().__call__(*args, **kwargs)

    def around_forward(self, forward: Any, /, hidden_states: Tensor, *args: Any, **call: Any) -> Any:
        call.update(zip(self.mhc_argument_names, args, strict=False))
        return self.mhc_family.forward(self, hidden_states, call)


def fuse(model: _Model) -> _Model:
    """Run a model's own hyper-connections on the fused kernels, forward and backward.

    Its class, config and state dict stay as they are, so what it saves loads without hf-mhc.

    Args:
        model: A loaded DeepSeek-V4, GLM-5.3, Hunyuan V4 or Qwen4, which PEFT may have wrapped.

    Returns:
        The same model.
    """
    _fuse(model)
    return model


@contextlib.contextmanager
def temporarily_fused(model: nn.Module) -> Iterator[None]:
    """Fuse a model until the block ends. Layers that were fused before stay so."""
    changed = _fuse(model)
    try:
        yield
    finally:
        for module in changed:
            set_class(module, module.host_class)  # type: ignore[arg-type]
            for name in FusedLayer.__annotations__:
                vars(module).pop(name, None)


def is_native(model_type: str) -> bool:
    """Tell whether models of this type have hyper-connections that `fuse` knows."""
    return model_type.removesuffix("_text") in _FAMILIES


def _fuse(model: nn.Module) -> list[nn.Module]:
    """Fuse a model, and return the modules that have changed. If any layer cannot be fused, nothing changes."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"fuse takes a loaded model, not {model!r:.60}. Load it with Transformers first.")
    if has_mhc(model):
        raise ValueError("This is an mHC model, whose connections run on the fused kernels already. Use it as it is.")
    layers = [each for each in model.modules() if hasattr(each, "attn_hc") or hasattr(each, "attn_hyper_connection")]
    if not layers:
        name = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        raise ValueError(
            f"The model {name!r} has no hyper-connections that hf-mhc can fuse. It knows those of "
            f"{', '.join(_FAMILIES)}. To give a plain model connections, use hf_mhc.retrofit."
        )
    families = {layer: _FAMILIES[_family(layer)] for layer in layers if not isinstance(layer, FusedLayer)}
    mixins: dict[nn.Module, type] = dict.fromkeys(families, FusedLayer)
    for layer, family in families.items():
        holders = [getattr(layer, name) for name in _CONNECTIONS if hasattr(layer, name)]
        # PEFT wraps a connection together with a copy for each adapter, and every one of them needs the mixin.
        for module in (each for holder in holders for each in holder.modules()):
            members = dict(module.named_parameters(recurse=False)) | dict(module.named_children())
            if "input_norm" in members or "hc_norm" in members:
                _family(module)  # This refuses a connection whose `forward` a subclass has changed.
                mixins[module] = family.connection
            elif "weight" in members and type(module).__name__.endswith("RMSNorm"):
                mixins[module] = connections.StreamNorm
    for layer, family in families.items():
        # The first two parameters are `self` and the streams.
        names = tuple(inspect.signature(type(layer).forward).parameters)[2:]
        renamed = renamed_arguments(_attention_of(layer), names)
        vars(layer).update(mhc_family=family, mhc_argument_names=names, mhc_renamed=renamed)
    for module, mixin in mixins.items():
        add_mixin(module, mixin)
    return list(mixins)


def _family(module: nn.Module) -> str:
    """Return the family in whose file the module's `forward` is defined. Raise a ValueError if it is not known.

    The class's name would not do, because remote code may use the same name for another formula.
    """
    source = inspect.unwrap(type(module).forward).__module__
    family = source.removeprefix("transformers.models.").partition(".")[0]
    if family not in _FAMILIES or not source.startswith("transformers.models."):
        raise ValueError(
            f"hf-mhc cannot fuse {type(module).__name__}, whose code is in {source}. It knows Transformers' own "
            f"{', '.join(_FAMILIES)}. Load the model with those classes, without remote code."
        )
    return family


def _attention_of(layer: Any) -> nn.Module:
    return layer.linear_attn if getattr(layer, "linear_attn", None) is not None else layer.self_attn


def _attend(layer: Any, hidden: Tensor, call: Call, renamed: dict[str, str | None]) -> tuple[Any, ...]:
    """Call a layer's attention with the layer's arguments, without those that `renamed` maps to None."""
    renamed = layer.mhc_renamed | renamed
    passed = {}
    for name, value in call.items():
        if (new_name := renamed.get(name, name)) is not None:
            passed[new_name] = value
    results = _attention_of(layer)(hidden_states=hidden, **passed)
    return results if isinstance(results, tuple) else (results,)


def _deepseek_forward(layer: Any, streams: Tensor, call: Call) -> Tensor:
    """Run a layer of DeepSeek-V4, whose experts may be chosen by the token ids."""
    hidden, route = layer.attn_hc(streams)
    update = _attend(layer, layer.input_layernorm(hidden), call, {"input_ids": None})[0]
    hidden, route = layer.ffn_hc(Unwritten(route, update))
    update = layer.mlp(layer.post_attention_layernorm(hidden), input_ids=call.get("input_ids"))
    return kernels.write(Unwritten(route, update))


def _sparse_attention_forward(layer: Any, streams: Tensor, call: Call) -> tuple[Tensor, Tensor | None]:
    """Run a layer of GLM-5.3 or Hunyuan V4, which also returns the keys that its sparse attention has chosen."""
    is_linear = getattr(layer, "block_type", None) == "linear_attention"
    unused = ("position_ids", "use_cache", "position_embeddings", "prev_topk_indices") if is_linear else ()
    hidden, route = layer.attn_hc(streams)
    results = _attend(layer, layer.input_layernorm(hidden), call, dict.fromkeys(unused))
    hidden, route = layer.ffn_hc(Unwritten(route, results[0]))
    update = layer.mlp(layer.post_attention_layernorm(hidden))
    chosen_keys = results[2] if len(results) > 2 else None
    return kernels.write(Unwritten(route, update)), chosen_keys


def _qwen_forward(layer: Any, flat: Tensor, call: Call) -> Tensor:
    """Run a layer of Qwen4, whose streams lie side by side in the last axis. Some first add a per-layer embedding."""
    if getattr(layer, "ple", None) is not None:
        others = {name: value for name, value in call.items() if name not in layer.mhc_argument_names}
        cache = call.get("cache", call.get("past_key_values"))
        flat = flat + layer.ple(flat, call.get("ple_input_ids"), cache, conv_mask=call.get("conv_mask"), **others)
    renamed: dict[str, str | None] = {"ple_input_ids": None, "conv_mask": None}
    if layer.layer_type == "linear_attention":
        renamed |= {"conv_mask": "attention_mask", "attention_mask": None, "position_embeddings": None}
    hidden, route = layer.attn_hyper_connection(flat.unflatten(-1, (layer.attn_hyper_connection.hc_count, -1)))
    update = _attend(layer, hidden, call, renamed)[0]
    hidden, route = layer.mlp_hyper_connection(Unwritten(route, update))
    return kernels.write(Unwritten(route, layer.mlp(hidden).view_as(hidden))).flatten(-2)


_FAMILIES = {
    "deepseek_v4": Family(_deepseek_forward, connections.SinkhornConnection),
    "glm5_next": Family(_sparse_attention_forward, connections.SinkhornConnection),
    "hy_v4": Family(_sparse_attention_forward, connections.UnmixedConnection),
    "hy_v4_vl": Family(_sparse_attention_forward, connections.UnmixedConnection),
    "qwen4": Family(_qwen_forward, connections.GatedConnection),
    "qwen4_exp": Family(_qwen_forward, connections.GatedConnection),
    "qwen4_moe": Family(_qwen_forward, connections.GatedConnection),
}
