"""Which layers have hyper-connections of their own, and their forward pass on our kernels."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from torch import Tensor, nn

from hf_mhc.config import has_mhc
from hf_mhc.connections import StreamConnection
from hf_mhc.mixins import mix_into, unmix
from hf_mhc.models.layer import MHCLayer, Wiring
from hf_mhc.models.layout import RESULTS, Branch, Call, Layer, Plan, argument_names, in_sequence, steps
from hf_mhc.native import connections
from hf_mhc.options import Options

_Model = TypeVar("_Model", bound=nn.Module)
# A layer's plan, and what goes in front of the class of its connections.
Native = tuple[Plan, type[connections.NativeConnection]]


class FusedLayer(MHCLayer):
    """Its connections are the model's own. The model makes the streams before the first layer, and merges them."""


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
            vars(module).pop("mhc_wiring", None)


def is_native(model_type: str) -> bool:
    return model_type.removesuffix("_text") in _FAMILIES


def _fuse(model: nn.Module) -> list[nn.Module]:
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
    for layer, (plan, connection) in plans.items():
        holders = (getattr(layer, branch.name + plan.suffix) for [branch] in plan.sublayers)
        # PEFT may hold several copies of a connection.
        for module in (each for holder in holders for each in holder.modules()):
            own = dict(module.named_parameters(recurse=False)) | dict(module.named_children())
            if "input_norm" in own or "hc_norm" in own:
                _family(module)
                mixins[module] = connection
            elif "weight" in own and type(module).__name__.endswith("RMSNorm"):
                mixins[module] = connections.StreamNorm
    for layer, (plan, _) in plans.items():
        # The streams are written as in a retrofit.
        layer.mhc_wiring = Wiring(StreamConnection, Options.model_construct(), plan, argument_names(layer))  # type: ignore[assignment]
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


def _deepseek(layer: Layer) -> Native:
    attention = steps(layer, "input_layernorm", "self_attn", renames={"input_ids": None})
    return in_sequence(attention, _ffn_routed_by_token), connections.SinkhornConnection


def _ffn_routed_by_token(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return layer.mlp(layer.post_attention_layernorm(hidden), input_ids=call.get("input_ids"))


def _with_indexer(connection: type[connections.NativeConnection], layer: Layer) -> Native:
    """Each layer hands on the keys that its sparse attention has chosen."""
    is_linear = getattr(layer, "block_type", None) == "linear_attention"
    unused = ("position_ids", "use_cache", "position_embeddings", "prev_topk_indices") if is_linear else ()
    attention = steps(layer, "input_layernorm", "self_attn", renames=dict.fromkeys(unused))
    ffn = steps(layer, "post_attention_layernorm", "mlp", takes_call=False)
    return in_sequence(attention, ffn, finish=_with_indices), connection


def _with_indices(layer: nn.Module, state: Tensor, call: Call) -> tuple[Tensor, Tensor | None]:
    return state, call[RESULTS][2] if RESULTS in call else None


def _qwen(layer: Layer) -> Native:
    is_linear = layer.layer_type == "linear_attention"
    linear = {"conv_mask": "attention_mask", "attention_mask": None, "position_embeddings": None}
    renames = (linear if is_linear else {"conv_mask": None}) | {"ple_input_ids": None}
    attention = steps(layer, None, "linear_attn" if is_linear else "self_attn", renames=renames)
    ffn = steps(layer, None, "mlp", takes_call=False)
    sublayers = (Branch("attn", attention),), (Branch("mlp", ffn),)
    plan = Plan(sublayers, prepare=_as_streams, finish=_flattened, suffix="_hyper_connection")
    return plan, connections.GatedConnection


def _as_streams(layer: Layer, flat: Tensor, call: Call) -> Tensor:
    """Some layers first add an embedding of their own."""
    if getattr(layer, "ple", None) is not None:
        others = {name: value for name, value in call.items() if name not in layer.mhc_wiring.argument_names}
        cache = call.get("cache", call.get("past_key_values"))
        flat = flat + layer.ple(flat, call.get("ple_input_ids"), cache, conv_mask=call.get("conv_mask"), **others)
    return flat.unflatten(-1, (layer.attn_hyper_connection.hc_count, -1))


def _flattened(layer: nn.Module, state: Tensor, call: Call) -> Tensor:
    return state.flatten(-2)


_FAMILIES: dict[str, Callable[[Layer], Native]] = {
    "deepseek_v4": _deepseek,
    "glm5_next": partial(_with_indexer, connections.SinkhornConnection),
    **dict.fromkeys(("hy_v4", "hy_v4_vl"), partial(_with_indexer, connections.UnmixedConnection)),
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), _qwen),
}
