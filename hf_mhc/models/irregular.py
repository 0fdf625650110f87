"""Decoder layers that the fields of a `Layout` cannot describe. Each function here makes one layer's plan.

Branches are partial applications of this module's functions, so that a model pickles.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import dropout

from hf_mhc._upstream.transformers import cache_argument
from hf_mhc.models.layout import RESULTS, Branch, Call, Compute, Layer, Layout, Plan, argument_names, in_sequence, steps


@dataclass(frozen=True, kw_only=True)
class Irregular(Layout):
    describe: Callable[[Layer], Plan]

    def plan(self, layer: nn.Module) -> Plan:
        return self.describe(layer)


@dataclass(frozen=True, kw_only=True)
class Returning(Layout):
    """The layer returns its state, and the attention's result at `index`."""

    index: int = 1

    def plan(self, layer: nn.Module) -> Plan:
        return super().plan(layer)._replace(finish=partial(_with_result, self.index))


def _with_result(index: int, layer: Layer, state: Tensor, call: Call) -> tuple[Tensor, object]:
    results = call.get(RESULTS, ())
    return state, results[index] if index < len(results) else None


def _dropped(compute: Compute, rate: float, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return dropout(compute(layer, hidden, call), rate, layer.training)


def one_mixer(layer: Layer) -> Plan:
    """Mamba and Nemotron-H: a layer is one sublayer, of any sort."""
    is_ffn = getattr(layer, "block_type", None) in ("mlp", "moe")
    unused = {} if "attention" in type(layer.mixer).__name__.lower() else {"position_ids": None, "use_cache": None}
    mixer = steps(layer, "norm", "mixer", takes_call=not is_ffn, renames=unused)
    branch = Branch("ffn" if is_ffn else "attn", partial(_in_dtype_of_norm, mixer))
    return Plan(((branch,),), prepare=_in_fp32 if getattr(layer, "residual_in_fp32", False) else None)


def _in_dtype_of_norm(compute: Compute, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return compute(layer, hidden.to(layer.norm.weight.dtype), call)


def _in_fp32(layer: Layer, state: Tensor, call: Call) -> Tensor:
    return state.float()


def falcon_h1(layer: Layer) -> Plan:
    """Mamba and attention side by side, as one sublayer."""
    unused = dict.fromkeys(("attention_mask", "position_ids", "position_embeddings", "use_cache"))
    masks = unused | {"mamba_attention_mask": "attention_mask"}
    mamba = steps(layer, None, "mamba", scale="ssm_out_multiplier", renames=masks)
    attention = steps(layer, None, "self_attn", scale="attn_out_multiplier", renames={"mamba_attention_mask": None})
    ffn = steps(layer, "pre_ff_layernorm", "feed_forward", takes_call=False)
    return in_sequence(partial(_mamba_beside_attention, mamba, attention), ffn, finish=_in_tuple)


def _mamba_beside_attention(mamba: Compute, attention: Compute, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    hidden = layer.input_layernorm(hidden)
    return mamba(layer, hidden, call) + attention(layer, hidden * layer.attention_in_multiplier, call)


def _in_tuple(layer: Layer, state: Tensor, call: Call) -> tuple[Tensor]:
    return (state,)


def granite_with_shared_experts(layer: Layer) -> Plan:
    attention = steps(layer, "input_layernorm", ("mamba", "self_attn"), scale="residual_multiplier")
    return in_sequence(attention, _both_experts)


def _both_experts(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    hidden = layer.post_attention_layernorm(hidden)
    parts = (getattr(layer, name, None) for name in ("block_sparse_moe", "shared_mlp"))
    first, *second = (part(hidden) for part in parts if part is not None)
    return sum(second, first) * layer.residual_multiplier


def olmo_hybrid(layer: Layer) -> Plan:
    """Its linear layers have their norms before the sublayers, and the others after."""
    if hasattr(layer, "linear_attn"):
        return Layout(attention="linear_attn").plan(layer)
    attention = steps(layer, None, "self_attn", "post_attention_layernorm")
    return in_sequence(attention, steps(layer, None, "mlp", "post_feedforward_layernorm", takes_call=False))


def gemma4(layer: Layer) -> Plan:
    """An embedding of the layer's own may come in as a third sublayer. Last, the whole state is scaled."""
    attention = steps(
        layer, "input_layernorm", "self_attn", "post_attention_layernorm", renames={"per_layer_input": None}
    )
    plan = in_sequence(attention, _gemma4_ffn, finish=_times_layer_scalar)
    if not getattr(layer, "hidden_size_per_layer_input", 0):
        return plan
    return plan._replace(sublayers=(*plan.sublayers, (Branch("embedding", _gemma4_embedding),)))


def _gemma4_ffn(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    update = layer.mlp(layer.pre_feedforward_layernorm(hidden))
    if getattr(layer, "enable_moe_block", False):
        tokens = hidden.flatten(0, -2)
        _, weights, chosen = layer.router(tokens)
        routed = layer.experts(layer.pre_feedforward_layernorm_2(tokens), chosen, weights).reshape(hidden.shape)
        update = layer.post_feedforward_layernorm_1(update) + layer.post_feedforward_layernorm_2(routed)
    return layer.post_feedforward_layernorm(update)


def _gemma4_embedding(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    gated = layer.act_fn(layer.per_layer_input_gate(hidden)) * call["per_layer_input"]
    return layer.post_per_layer_input_norm(layer.per_layer_projection(gated))


def _times_layer_scalar(layer: Layer, state: Tensor, call: Call) -> Tensor:
    return (state * layer.layer_scalar).to(state.dtype)


def falcon(layer: Layer) -> Plan:
    config, finish = layer.config, partial(_with_result, 1)
    if not (config.new_decoder_architecture or config.parallel_attn):
        attention = steps(layer, "input_layernorm", "self_attention")
        ffn = steps(layer, "post_attention_layernorm", "mlp", takes_call=False)
        return in_sequence(
            partial(_dropped, attention, config.attention_dropout),
            partial(_dropped, ffn, config.hidden_dropout),
            finish=finish,
        )
    before_attention, before_ffn = ("ln_attn", "ln_mlp") if hasattr(layer, "ln_attn") else ("input_layernorm",) * 2
    both = partial(
        _sum, steps(layer, before_attention, "self_attention"), steps(layer, before_ffn, "mlp", takes_call=False)
    )
    return Plan(((Branch("attn", partial(_dropped, both, config.hidden_dropout)),),), finish=finish)


def _sum(first: Compute, second: Compute, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return first(layer, hidden, call) + second(layer, hidden, call)


def gptj(layer: Layer) -> Plan:
    """Also CodeGen. In Transformers 5.17, the layer returns the attention's weights too."""
    kind = Returning if "output_attentions" in argument_names(layer) else Layout
    return kind(before_attention="ln_1", attention="attn", before_ffn="ln_1", parallel="summed").plan(layer)


def opt(layer: Layer) -> Plan:
    """Also BioGPT and XGLM. The FFN is no module of its own."""
    unused = dict.fromkeys(("encoder_hidden_states", "encoder_attention_mask", "use_cache"))
    attention = steps(layer, "self_attn_layer_norm", "self_attn", renames=unused)
    return in_sequence(partial(_dropped, attention, layer.dropout), partial(_dropped, _opt_ffn, layer.dropout))


def _opt_ffn(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    hidden = layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden)))
    return layer.fc2(dropout(hidden, getattr(layer, "activation_dropout", 0.0), layer.training))


def bloom(layer: Layer) -> Plan:
    """Its sublayers add the residual themselves, so they are given a zero."""
    attention = partial(_bloom_attention, steps(layer, "input_layernorm", "self_attention"))
    ffn = partial(_without_residual, "post_attention_layernorm", "mlp")
    return in_sequence(attention, ffn, finish=partial(_with_result, 1))


def _bloom_attention(attention: Compute, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    call["residual"] = hidden.new_zeros(())
    return attention(layer, hidden, call)


def _without_residual(norm: str, core: str, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return getattr(layer, core)(getattr(layer, norm)(hidden), hidden.new_zeros(()))


def mpt(layer: Layer) -> Plan:
    attention = steps(layer, "norm_1", "attn", "resid_attn_dropout", renames={"layer_past": cache_argument(layer.attn)})
    return in_sequence(attention, partial(_without_residual, "norm_2", "ffn"), finish=partial(_with_result, 1))


def dbrx(layer: Layer) -> Plan:
    attention = partial(_within, "norm_attn_norm", steps(layer.norm_attn_norm, "norm_1", "attn"))
    return in_sequence(partial(_dropped, attention, layer.resid_pdrop), partial(_dropped, _dbrx_ffn, layer.resid_pdrop))


def _within(part: str, compute: Compute, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return compute(getattr(layer, part), hidden, call)


def _dbrx_ffn(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return layer.ffn(layer.norm_attn_norm.norm_2(hidden).to(hidden.dtype))


def inkling(layer: Layer) -> Plan:
    """A short convolution follows each sublayer."""
    attention = steps(layer, "input_layernorm", "self_attn")
    ffn = steps(layer, "post_attention_layernorm", "mlp", takes_call=False)
    return in_sequence(partial(_convolved, attention, "attn_sconv"), partial(_convolved, ffn, "mlp_sconv"))


def _convolved(compute: Compute, name: str, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    passed = {key: call[key] for key in ("cache", "past_key_values", "conv_mask") if key in call}
    return getattr(layer, name)(compute(layer, hidden, call), **passed)


def longcat(layer: Layer) -> Plan:
    """Two blocks. The experts read with the first FFN, and write with the second."""
    first, second = (Branch(name, partial(_longcat_attention, index)) for index, name in enumerate(("attn", "attn2")))
    last = Branch("ffn2", _longcat_second_ffn), Branch("experts", _longcat_experts)
    return Plan(((first,), (Branch("ffn", _longcat_first_ffn),), (second,), last))


def _longcat_attention(index: int, layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    passed = {name: value for name, value in call.items() if name != RESULTS}
    return layer.self_attn[index](hidden_states=layer.input_layernorm[index](hidden), **passed)[0]


def _longcat_first_ffn(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    hidden = layer.post_attention_layernorm[0](hidden)
    call[RESULTS] = layer.mlp(hidden)
    return layer.mlps[0](hidden)


def _longcat_second_ffn(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return layer.mlps[1](layer.post_attention_layernorm[1](hidden))


def _longcat_experts(layer: Layer, hidden: Tensor, call: Call) -> Tensor:
    return call[RESULTS]
