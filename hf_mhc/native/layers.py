"""Which layers have hyper-connections of their own, and their forward pass on our kernels."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hf_mhc import kernels
from hf_mhc._upstream.transformers import is_checkpointed
from hf_mhc.config import has_mhc
from hf_mhc.kernels import recompute
from hf_mhc.mixins import mix_into, unmix
from hf_mhc.models.layout import RESULTS, Call, Compute, argument_names, steps
from hf_mhc.native import connections

_Model = TypeVar("_Model", bound=nn.Module)


class Native(NamedTuple):
    """One layer. A sublayer is the name of its connection, and its branch."""

    sublayers: tuple[tuple[str, Compute], ...]
    connection: type[connections.NativeConnection]
    argument_names: tuple[str, ...]
    prepare: Callable[[Any, Tensor, Call], Tensor] | None = None
    finish: Callable[[Tensor, Call], Any] | None = None


class FusedLayer(nn.Module):
    mhc_native: Native

    def forward(self, hidden_states: Tensor, *args: Any, **call: Any) -> Any:
        native, state = self.mhc_native, hidden_states
        call.update(zip(native.argument_names, args, strict=False))
        if native.prepare is not None:
            state = native.prepare(self, state, call)
        pending: Any = state
        for name, compute in native.sublayers:
            hidden, route = getattr(self, name)(pending)
            pending = kernels.Unwritten(route, compute(self, hidden, call))
        state = kernels.write(pending)
        return state if native.finish is None else native.finish(state, call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return super().__call__(*args, **kwargs)
        with recompute.around_layer(self.training and is_checkpointed(self)):
            return super().__call__(*args, **kwargs)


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
def fused_meanwhile(model: nn.Module) -> Iterator[None]:
    changed = _fuse(model)
    try:
        yield
    finally:
        for module in changed:
            unmix(module)
            vars(module).pop("mhc_native", None)


def is_native(model_type: str) -> bool:
    return model_type.removesuffix("_text") in _FAMILIES


def _fuse(model: Any) -> list[nn.Module]:
    """Returns the modules that have changed. None does, unless all can."""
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
    plans = {layer: _FAMILIES[_family(layer)](layer) for layer in layers if not isinstance(layer, FusedLayer)}
    mixins: dict[nn.Module, type] = dict.fromkeys(plans, FusedLayer)
    for layer, native in plans.items():
        # PEFT may hold several copies of a connection.
        for module in (each for name, _ in native.sublayers for each in getattr(layer, name).modules()):
            own = dict(module.named_parameters(recurse=False)) | dict(module.named_children())
            if "input_norm" in own or "hc_norm" in own:
                _family(module)
                mixins[module] = native.connection
            elif "weight" in own and type(module).__name__.endswith("RMSNorm"):
                mixins[module] = connections.StreamNorm
    for layer, native in plans.items():
        layer.mhc_native = native  # type: ignore[assignment]
    for module, mixin in mixins.items():
        mix_into(module, mixin)
    return list(mixins)


def _family(module: nn.Module) -> str:
    """By where its `forward` was written: a class of the same name elsewhere may compute something else."""
    home = inspect.unwrap(type(module).forward).__module__
    family = home.removeprefix("transformers.models.").partition(".")[0]
    if family not in _FAMILIES or not home.startswith("transformers.models."):
        raise ValueError(
            f"hf-mhc cannot fuse {type(module).__name__}, whose code is in {home}. It knows Transformers' own "
            f"{', '.join(_FAMILIES)}. Load the model with those classes, without remote code."
        )
    return family


def _deepseek(layer: Any) -> Native:
    attention = steps(layer, "input_layernorm", "self_attn", renames={"input_ids": None})
    sublayers = ("attn_hc", attention), ("ffn_hc", _ffn_routed_by_token)
    return Native(sublayers, connections.SinkhornConnection, argument_names(layer))


def _ffn_routed_by_token(layer: Any, hidden: Tensor, call: Call) -> Tensor:
    return layer.mlp(layer.post_attention_layernorm(hidden), input_ids=call.get("input_ids"))


def _with_indexer(connection: type[connections.NativeConnection], layer: Any) -> Native:
    """Each layer hands on the keys that its sparse attention has chosen."""
    is_linear = getattr(layer, "block_type", None) == "linear_attention"
    unused = ("position_ids", "use_cache", "position_embeddings", "prev_topk_indices") if is_linear else ()
    attention = steps(layer, "input_layernorm", "self_attn", renames=dict.fromkeys(unused))
    sublayers = ("attn_hc", attention), ("ffn_hc", steps(layer, "post_attention_layernorm", "mlp", takes_call=False))
    return Native(sublayers, connection, argument_names(layer), finish=_with_indices)


def _with_indices(state: Tensor, call: Call) -> tuple[Tensor, Tensor | None]:
    return state, call[RESULTS][2] if RESULTS in call else None


def _qwen(layer: Any) -> Native:
    is_linear = layer.layer_type == "linear_attention"
    linear = {"conv_mask": "attention_mask", "attention_mask": None, "position_embeddings": None}
    renames = (linear if is_linear else {"conv_mask": None}) | {"ple_input_ids": None}
    attention = steps(layer, None, "linear_attn" if is_linear else "self_attn", renames=renames)
    ffn = steps(layer, None, "mlp", takes_call=False)
    sublayers = ("attn_hyper_connection", attention), ("mlp_hyper_connection", ffn)
    prepare = None if getattr(layer, "ple", None) is None else _with_layer_embedding
    return Native(sublayers, connections.GatedConnection, argument_names(layer), prepare, _flattened)


def _with_layer_embedding(layer: Any, state: Tensor, call: Call) -> Tensor:
    others = {name: value for name, value in call.items() if name not in layer.mhc_native.argument_names}
    cache = call.get("cache", call.get("past_key_values"))
    return state + layer.ple(state, call.get("ple_input_ids"), cache, conv_mask=call.get("conv_mask"), **others)


def _flattened(state: Tensor, call: Call) -> Tensor:
    return state.flatten(-2)


_FAMILIES: dict[str, Callable[[Any], Native]] = {
    "deepseek_v4": _deepseek,
    "glm5_next": partial(_with_indexer, connections.SinkhornConnection),
    **dict.fromkeys(("hy_v4", "hy_v4_vl"), partial(_with_indexer, connections.UnmixedConnection)),
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), _qwen),
}
